"""Public problems with published or independently computed answers."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import lsqfront as lf
from tests.reference_data import NIST_DEGREES, nist_linear, stored_matrix
from tests.solvers.direct.common import differences, fit
from tests.solvers.direct.oracle import solve_exactly

HARWELL_BOEING = {
    "illc1033": (0.75215787, 10302.3152),
    "well1033": (0.75215787, 10278.8223),
    "illc1850": (1.27813935, 16200.6437),
    "well1850": (1.27813935, 16184.1025),
}
RANKS_AND_NORMS = {
    "Maragal_1": (10, 1.462610335),
    "Maragal_2": (171, 3.973555954),
    "Maragal_3": (613, 3.107783284),
    "ash219": (85, 4.609772229),
    "ash958": (292, 8.544003745),
    "lp_e226": (223, 12.38007733),
    "lp_share1b": (117, 111.3900874),
    "Erdos971": (413, 191.8410504),
    "can_187": (184, 3.958114029),
    "n3c5-b3": (84, 4.298837052),
    "will199": (191, 10.95813012),
    "tomo_100": (98, 14.1380855),
}


@pytest.mark.parametrize("name", NIST_DEGREES)
def test_nist_coefficients_and_standard_errors(solver, data, name):
    A, y, coefficients, errors = nist_linear(data, name)
    solution = solver.solve(fit(A, y), standard_errors=True)
    # Rounding Filip's powers to float64 costs the other digits.
    tolerance = 1e-7 if name == "Filip" else 1e-12
    assert_allclose(solution.x, coefficients, rtol=tolerance)
    assert_allclose(solution.standard_errors, errors, rtol=max(tolerance, 1e-9), atol=1e-13)


@pytest.mark.parametrize("name", HARWELL_BOEING)
def test_harwell_boeing(local, data, name):
    solution = local.solve(fit(*stored_matrix(data / "lsq", name)))
    found = solution.costs["fit"] ** 0.5, np.linalg.norm(solution.x)
    assert_allclose(found, HARWELL_BOEING[name], rtol=1e-8)


@pytest.mark.parametrize("name", RANKS_AND_NORMS)
def test_rank_and_least_norm(local, data, name):
    solution = local.solve(fit(*stored_matrix(data / "rank_deficient", name)))
    rank, length = RANKS_AND_NORMS[name]
    assert solution.rank == rank
    assert np.linalg.norm(solution.x) == pytest.approx(length, rel=1e-9)


@pytest.mark.parametrize("name", RANKS_AND_NORMS)
def test_least_norm_by_sparse_factors(local, backend, data, name):
    solution = local.solve(fit(*stored_matrix(data / "rank_deficient", name)), method="qr")
    rank, length = RANKS_AND_NORMS[name]
    assert solution.rank in (rank, None)
    assert np.linalg.norm(solution.x) == pytest.approx(length, rel=1e-9)


@pytest.mark.parametrize("method", [None, "qr"])
def test_franz6(local, data, method):
    A = stored_matrix(data / "rank_deficient", "Franz6_id1959_aug")[0][:7576]
    x = A.T @ np.random.default_rng(0).standard_normal(7576)
    solution = local.solve(fit(A, A @ x), method=method, tol=1e-8 if method else 1e-11)
    assert solution.rank == 2327
    assert np.linalg.norm(solution.x - x) < 1e-12 * np.linalg.norm(x)


def test_a_million_hovercraft_steps_as_plain_matrices(local):
    steps = 1_000_000
    rng = np.random.default_rng(0)
    times = np.append(np.sort(rng.choice(np.arange(2, steps), 19, replace=False)), steps)
    places = 10 * rng.standard_normal(20)
    D, each = differences(steps + 1), sp.eye_array(steps + 1, format="csr")
    blocks = [
        [D, -each[:-1], None],
        [None, D, -sp.eye_array(steps)],
        [None, each[[0]], None],
        [each[np.r_[0, times]], None, None],
    ]
    motion = lf.Equality(sp.block_array(blocks), np.r_[np.zeros(2 * steps + 2), places])
    fuel = sp.eye_array(steps, 3 * steps + 2, k=2 * steps + 2)
    thrust = local.solve(fit(fuel, motion=motion)).x[-steps:]

    # A thrust at s moves the craft by (t − 1 − s) at time t, so the Gramian sums polynomials.
    def overlap(a, b):
        n, lead = int(min(a, b)), int(abs(a - b))
        return (n - 1) * n * (2 * n - 1) // 6 + lead * (n - 1) * n // 2

    gramian = np.array([[Fraction(overlap(a, b)) for a in times] for b in times])
    forces = solve_exactly(gramian, np.array([Fraction(place) for place in places]))
    sampled = np.arange(0, steps, steps // 500)
    exact = (np.maximum(times - 1 - sampled[:, None], 0).astype(object) @ forces).astype(float)
    assert np.linalg.norm(thrust[sampled] - exact) < 1e-11 * np.linalg.norm(exact)
