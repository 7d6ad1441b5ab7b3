import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from tests.solvers.direct.common import assert_close, differences, fit, grid_differences


def test_variances_do_not_depend_on_the_data(solver):
    A = np.vstack([2 * np.eye(3), np.eye(3)])
    solution = solver.solve(fit(A, [2, 4, 4, 1, 2, 2]), covariance=[(0, 0), (1, 1), (2, 2), (0, 1)])
    assert_close(solution.x, [1, 2, 2])
    assert_close(solution.covariance, [0.2, 0.2, 0.2, 0])


@pytest.mark.parametrize("size", [8, 1100])
def test_covariance_respects_constraints_and_row_weights(local, size):
    rng = np.random.default_rng(0)
    A = sp.vstack([differences(size), sp.eye_array(size)], format="csr")
    weights, C = rng.uniform(0.5, 2, A.shape[0]), np.ones((2, size))
    problem = lf.Problem({"fit": lf.Term(A, None, 3, weights)}, {"sum": lf.Equality(C)})
    pairs = rng.integers(size, size=(6, 2))
    free = scipy.linalg.null_space(C)
    H = 3 * A.T @ sp.diags_array(weights) @ A
    expected = free @ np.linalg.solve(free.T @ H @ free, free.T)
    assert_close(local.solve(problem, covariance=pairs).covariance, expected[tuple(pairs.T)], 1e-8)


def test_a_constraint_gives_back_a_degree_of_freedom(local):
    problem = fit(np.eye(3), [1, 2, 6], same=lf.Equality(differences(3)))
    errors = local.solve(problem, standard_errors=True).standard_errors
    assert_close(errors, np.full(3, np.std([1, 2, 6], ddof=1) / 3**0.5))


@pytest.mark.parametrize("shape", [(9, 4), (3, 5)])
def test_covariance_of_a_singular_fit_is_the_pseudoinverse(local, shape):
    A = np.random.default_rng(0).integers(-5, 6, shape)
    A[:, 0] = 3 * A[:, 1]
    pairs = np.argwhere(np.ones((shape[1],) * 2))
    found = local.solve(fit(A, np.ones(shape[0])), covariance=pairs).covariance
    assert_close(found, np.linalg.pinv(A.T @ A, 1e-12).ravel())


def test_standard_errors_of_a_large_sparse_fit(local):
    A = sp.vstack([grid_differences(25), sp.eye_array(625)])
    b = np.random.default_rng(0).standard_normal(A.shape[0])
    solution = local.solve(fit(A, b), standard_errors=True)
    noise = np.linalg.lstsq(A.toarray(), b)[1] / (A.shape[0] - 625)
    expected = np.sqrt(noise * np.linalg.inv((A.T @ A).toarray()).diagonal())
    assert_close(solution.standard_errors, expected)


@pytest.mark.parametrize("size", [5, 400])
def test_null_space_is_orthonormal_in_the_users_units(local, backend, size):
    units = 2.0 ** (np.arange(7 * size) % 5)
    A = sp.kron(sp.eye_array(7), differences(size)) @ sp.diags_array(units)
    basis = local.solve(fit(sp.vstack([A, A])), null_space=True).null_space
    expected = np.kron(np.eye(7), np.ones((size, 1))) / units[:, None]
    assert_close(basis.T @ basis, np.eye(7))
    assert_close(basis @ (basis.T @ expected), expected)


def errors_without(A, b, dropped):
    """By NumPy, with the redundant columns taken out."""
    kept = np.delete(A, dropped, axis=1)
    lengths = np.linalg.norm(kept, axis=0)
    rows = np.linalg.pinv(kept / lengths)
    noise = np.sum(abs(kept / lengths @ (rows @ b) - b) ** 2) / (len(b) - len(rows))
    return np.sqrt(noise) * np.linalg.norm(rows, axis=1) / lengths


@pytest.mark.parametrize("spread", [0, 4, 12])
@pytest.mark.parametrize("seed", range(4))
def test_undetermined_unknowns_have_infinite_errors_in_any_units(solver, seed, spread):
    rng = np.random.default_rng(seed)
    A, b = rng.standard_normal((30, 9)), rng.standard_normal(30)
    A[:, 6:] = np.column_stack([A[:, 2] / 3, 0.1 * A[:, 3] + 1e-6 * A[:, 4] + A[:, 5], 0 * b])
    A *= 10 ** rng.uniform(-spread, spread, 9)
    found = solver.solve(fit(A, b), standard_errors=True, tol=1e-2)
    assert found.rank == 6
    assert np.isinf(found.standard_errors[2:]).all()
    np.testing.assert_allclose(found.standard_errors[:2], errors_without(A, b, [6, 7, 8])[:2])


def test_ill_conditioned_unknowns_are_not_taken_for_undetermined(local):
    rng = np.random.default_rng(0)
    twin, b = rng.standard_normal((2, 35))
    A = np.column_stack([np.vander(np.arange(1990.0, 2025), 4), twin, twin])
    errors = local.solve(fit(A, b), standard_errors=True).standard_errors
    np.testing.assert_allclose(errors, [*errors_without(A, b, 5)[:4], np.inf, np.inf], rtol=1e-6)


def test_a_slope_beside_many_fixed_effects(local):
    rng = np.random.default_rng(0)
    x, b = rng.standard_normal((2, 1100, 3))
    groups = sp.kron(sp.eye_array(1100), np.ones((3, 1)))
    A = sp.hstack([x.reshape(-1, 1), np.ones((3300, 1)), groups])
    found = local.solve(fit(A, b.ravel()), standard_errors=True)
    within = np.sum((x - x.mean(axis=1, keepdims=True)) ** 2)
    assert_close(found.standard_errors[0], np.sqrt(found.costs["fit"] / (3300 - 1101) / within))
    assert np.isinf(found.standard_errors[1:]).all()


@pytest.mark.parametrize("unit", [1, 1j])
def test_an_exact_fit_hides_no_undetermined_unknown(local, unit):
    A = unit * np.array([[1, 0, 0], [0, 1, 1]])
    found = local.solve(fit(A, [1, 2]), standard_errors=True)
    np.testing.assert_equal(found.standard_errors, [np.nan, np.inf, np.inf])


@pytest.mark.parametrize("is_formula", [True, False])
def test_redundant_nonlinear_parameters(local, is_formula):
    t = np.linspace(0, 3, 20)
    y = 2 * t + 1 + np.random.default_rng(0).normal(0, 0.1, 20)

    def residual(p, t, y):
        return p["a"] * np.exp(p["b"]) * t + p["c"] - y

    given = "a * exp(b) * t + c - y" if is_formula else residual
    problem = lf.NonlinearProblem(given, {"a": 1, "b": 0.3, "c": 0}, data={"t": t, "y": y})
    found = local.solve(problem, standard_errors=True)
    assert found.rank == 2
    expected = [np.inf, np.inf, errors_without(np.vander(t, 2), y, [])[1]]
    np.testing.assert_allclose(found.standard_errors, expected, rtol=1e-6)


@pytest.mark.parametrize("offset", [0, 2**31])
def test_a_tall_line_is_right_to_rounding(local, offset):
    # The residuals 1, −1, −1, 1, ... are orthogonal to every line, and all the data are exact.
    rows = 300_000
    t = np.arange(rows) - (rows - 1) / 2
    b = 3 + t / 8 + np.tile([1, -1, -1, 1], rows // 4)
    found = local.solve(fit(np.column_stack([t + offset, t**0]), b), standard_errors=True)
    np.testing.assert_allclose(found.x, [1 / 8, 3 - offset / 8], rtol=1e-15)
    variances = np.array([1 / (t @ t), 1 / rows + offset**2 / (t @ t)]) * rows / (rows - 2)
    np.testing.assert_allclose(found.standard_errors, variances**0.5, rtol=1e-7)
