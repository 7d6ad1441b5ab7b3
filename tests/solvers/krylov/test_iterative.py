"""Conjugate gradients, LSQR and LSMR give the least-norm minimiser, or say that they cannot."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import lsqfront as lf

A0, B0 = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]]), np.array([1.0, 3, 2, 5])
DECAY = np.logspace(0, -4, 30)
every_method = pytest.mark.parametrize("method", ["cg", "lsqr", "lsmr"])


def fit(matrix, target, **more):
    return lf.Problem({"fit": lf.Term(matrix, target)}, **more)


def error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


@every_method
@pytest.mark.parametrize(
    ("matrix", "target", "expected"),
    [
        (1e-12 * A0, 1e-12 * B0, [1.1, 1.1]),
        (1e40 * A0, 1e-40 * B0, [1.1e-80, 1.1e-80]),
        (np.diag([1, 1e-7]), [1, 1e-7], [1, 1]),
        (np.diag([1, 1e-7]), [1, 1], [1, 1e7]),
        (np.diag(DECAY), DECAY, np.ones(30)),
    ],
)
def test_scale_does_not_matter(local, method, matrix, target, expected):
    np.testing.assert_allclose(local.solve(fit(matrix, target), method=method).x, expected, 1e-9)


@every_method
@pytest.mark.parametrize("start", [None, [5, -5], [1e30, 1]])
def test_a_start_does_not_move_a_ridge_fit(local, method, start):
    problem = fit(A0, B0).extended({"size": lf.Term(np.eye(2), weight=4)})
    solution = local.solve(problem, x0=start, method=method)
    np.testing.assert_allclose(solution.x, [11 / 18, 55 / 54], 1e-10)


@every_method
@pytest.mark.parametrize("start", [None, [1, 1]])
@pytest.mark.parametrize("target", [[0, 0, 0, 0], [1, -1, -1, 1]])
def test_zero_is_found(local, method, start, target):
    solution = local.solve(fit(A0, target), x0=start, method=method)
    np.testing.assert_allclose(solution.x, [0, 0], atol=1e-12)
    assert solution.costs["fit"] == pytest.approx(np.dot(target, target))


@pytest.mark.parametrize("method", ["lsqr", "lsmr"])
@pytest.mark.parametrize(("rows", "columns", "rank"), [(200, 3, 1), (20, 60, 20), (50, 40, 12)])
def test_bidiagonalisation_finds_the_least_norm(local, method, rows, columns, rank):
    normal = np.random.default_rng(rank).standard_normal
    matrix = normal((rows, rank)) @ normal((rank, columns)) * np.geomspace(1, 30, columns)
    target = normal(rows)
    solution = local.solve(fit(matrix, target), x0=normal(columns), method=method)
    assert error(solution.x, np.linalg.pinv(matrix, 1e-11) @ target) < 1e-8


def test_conjugate_gradients_decline_a_null_space(local):
    with pytest.raises(lf.SolveError, match="not unique"):
        local.solve(fit(np.outer(np.ones(200), [1, 2, 2]), np.tile([8, 10], 100)), method="cg")


@every_method
def test_solved_means_right_at_any_condition(local, method):
    """Integer data with a planted answer, so that the truth holds no rounding."""
    random, solved = np.random.default_rng(0), 0
    for _ in range(60):
        size = random.integers(2, 12)
        matrix = random.integers(-9, 10, (size + 3, size)).astype(float)
        matrix[:, -1] += 2.0 ** random.integers(0, 36) * matrix[:, 0]
        planted, units = random.integers(1, 9, size), 2.0 ** random.integers(-8, 8, size)
        try:
            solution = local.solve(fit(matrix * units, matrix @ planted), method=method)
        except lf.SolveError:
            continue
        solved += 1
        assert error(solution.x, planted / units) < 1e-8
    assert solved >= 10


@every_method
def test_constraints_and_multipliers(local, method):
    normal = np.random.default_rng(1).standard_normal
    matrix, target, rows, values = normal((30, 12)), normal(30), normal((3, 12)), normal(3)
    units = np.array([1e-6, 1, 1e6])
    problem = fit(
        matrix, target, constraints={"c": lf.Equality(units[:, None] * rows, units * values)}
    )
    for point in local.sweep(problem, "fit", [0.5, 3, 7], method=method):
        weight = point.weights["fit"]
        kkt = np.block([[weight * matrix.T @ matrix, rows.T], [rows, np.zeros((3, 3))]])
        expected = np.linalg.solve(kkt, np.r_[weight * matrix.T @ target, values])
        assert point.status is lf.Status.SOLVED
        assert error(point.x, expected[:12]) < 1e-8
        assert error(point.multipliers["c"] * units, expected[12:]) < 1e-7


@every_method
def test_redundant_constraints_are_met_and_conflicting_ones_reported(local, method):
    def solve(total):
        sums = lf.Equality([[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]], [1, 1, total])
        return local.solve(fit(np.eye(4), [1, 2, 3, 4], constraints={"sums": sums}), method=method)

    np.testing.assert_allclose(solve(2).x, [0, 1, 0, 1], atol=1e-10)
    with pytest.raises(lf.SolveError) as caught:
        solve(3)
    assert caught.value.solution.status is lf.Status.INFEASIBLE


@every_method
def test_constraints_that_fix_everything(local, method):
    problem = fit(A0, B0, constraints={"c": lf.Equality([[1, 1], [1, -1]], [3, 1])})
    np.testing.assert_allclose(local.solve(problem, method=method).x, [2, 1])


def test_a_mesh_with_few_readings_takes_few_iterations_at_any_weight(local):
    random = np.random.default_rng(2)
    edges = lf.ops.GridDifferences((56, 60)).to_sparse()
    edges = sp.diags_array(random.uniform(0.5, 2, edges.shape[0])) @ edges
    seen, readings = sp.eye_array(3360, format="csr")[:3360:97], random.random(35)
    problem = fit(seen, readings).extended({"smooth": lf.Term(edges)})
    for point in local.sweep(problem, "smooth", [1e-4, 1, 1e4, math.inf], method="cg"):
        weight, expected = point.weights["smooth"], np.full(3360, readings.mean())
        if weight < math.inf:
            expected = spsolve(
                (seen.T @ seen + weight * edges.T @ edges).tocsc(), seen.T @ readings
            )
        assert point.status is lf.Status.SOLVED
        assert error(point.x, expected) < 1e-8
        assert point.iterations < 50


def test_a_hole_among_strong_readings_takes_few_iterations(local):
    known = np.ones((160, 160), bool)
    known[20:140, 20:140] = False
    picks = sp.eye_array(known.size, format="csr")[known.ravel()]
    edges = lf.ops.GridDifferences(known.shape).to_sparse()
    x = np.random.default_rng(0).normal(size=known.size)
    terms = {"fit": lf.Term(picks, picks @ x), "smooth": lf.Term(edges, edges @ x, 0.01)}
    solution = local.solve(lf.Problem(terms), method="cg")
    assert solution.iterations < 50
    assert np.linalg.norm(solution.x - x) <= 1e-8 * np.linalg.norm(x)


def test_a_mesh_with_an_unread_island_is_declined(local):
    island = lf.ops.GridDifferences((40, 40)).to_sparse()
    problem = fit(sp.eye_array(3200, format="csr")[:1600], np.arange(1600))
    with pytest.raises(lf.SolveError, match="not unique"):
        local.solve(problem.extended({"smooth": lf.Term(sp.block_diag([island] * 2))}), method="cg")


@every_method
def test_a_matrix_big_enough_to_share_between_threads(local, method):
    random = np.random.default_rng(3)
    matrix = sp.random_array((30_000, 400), density=0.05, rng=random, format="csr")
    target, trust = random.random(30_000), random.random(30_000)
    solution = local.solve(lf.Problem({"fit": lf.Term(matrix, target, 1, trust)}), method=method)
    weighted = matrix.T @ sp.diags_array(trust)
    assert (
        error(solution.x, scipy.linalg.solve((weighted @ matrix).toarray(), weighted @ target))
        < 1e-8
    )


@every_method
def test_an_answer_of_rounding_dust_is_not_made_large(local, method):
    """The constraints' forces balance the misfit, so the answer is all but zero."""
    random = np.random.default_rng(4)
    for _ in range(10):
        rows = random.standard_normal((20, 24)) * np.logspace(0, 2, 24)
        dust = lf.Equality(rows, 1e-16 * random.standard_normal(20))
        problem = fit(np.eye(24), rows.T @ random.standard_normal(20), constraints={"c": dust})
        try:
            x = local.solve(problem, method=method, tol=1e-4).x
        except lf.SolveError as failure:
            x = failure.solution.x
        assert np.abs(x).max() < 1e-9


def test_a_feeble_column_does_not_hide_a_null_space_among_constraints(local):
    problem = lf.Problem(
        {"fit": lf.Term(np.outer([1, 2, 3, 4], [1, 2, -1, 1e-7]), [1, 0, 2, 5])},
        {"c": lf.Equality([[1, 1, 2, 1]], [3])},
    )
    with pytest.raises(lf.SolveError, match="not unique"):
        local.solve(problem, method="cg")


@every_method
def test_constraints_that_differ_only_in_a_feeble_column_are_not_redundant(local, method):
    rows = lf.Equality([[1, 1e-17, 0], [1, -1e-17, 0]], [2, 0])
    with pytest.raises(lf.ProblemError, match="rank"):
        local.solve(fit(np.eye(3), [1, 2, 3], constraints={"c": rows}), method=method)
