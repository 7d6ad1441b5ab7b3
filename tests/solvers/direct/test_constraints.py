"""Constraints, limit weights and low rank, small and at sparse scale."""

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from tests.solvers.direct.common import assert_close, differences, fit, grid_differences, smoothing

REDUNDANT = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
METHODS = ["dense", "kkt", "qr"]
SIDE = 60


@pytest.fixture
def y():
    return 1 + np.random.default_rng(0).standard_normal(SIDE**2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("units", [[1, 1, 1], [1e-20, 1, 1e20]])
def test_redundant_rows_in_any_units(local, method, units):
    C, b = REDUNDANT * np.c_[units], np.array([1.0, 2, 3, 4])
    problem = fit(np.eye(4), b, sums=lf.Equality(C, np.multiply([1, 1, 2], units)))
    solution = local.solve(problem, {"fit": 5}, method=method)
    assert_close(solution.x, [0, 1, 0, 1])
    assert_close(C.T @ solution.multipliers["sums"], 5 * (b - [0, 1, 0, 1]))


@pytest.mark.parametrize("method", METHODS)
def test_only_the_conflicting_rows_are_named(solver, method):
    problem = fit(
        np.eye(6),
        np.arange(6),
        large=lf.Equality(np.eye(6)[[4, 4, 5]] * [[1], [3], [1]], [1e12 + 0.1, 3e12 + 0.3, 1]),
        sums=lf.Equality(np.pad(REDUNDANT, [(0, 0), (0, 2)]), [1, 1, 2.000001]),
    )
    with pytest.raises(lf.SolveError, match="'sums' rows 0, 1, 2") as raised:
        solver.solve(problem, method=method)
    assert raised.value.solution.status is lf.Status.INFEASIBLE
    assert list(raised.value.solution.conflicts) == ["sums"]


@pytest.mark.parametrize("method", ["dense", "qr"])
def test_constraints_alone_give_the_least_norm_point(local, method):
    problem = lf.Problem({}, {"plane": lf.Equality([[1, 2e8, 2e8]], [1 + 8e16])})
    assert_close(local.solve(problem, method=method).x, [1, 2e8, 2e8])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weight", [1e16, 1e40, np.inf])
def test_a_heavy_term_that_cannot_be_met_comes_first(local, method, weight):
    terms = {"fit": lf.Term(np.eye(3), [0, 4, 5]), "sum": lf.Term([[1, 1, 0], [3, 3, 0]], [20, 0])}
    assert_close(local.solve(lf.Problem(terms), {"sum": weight}, method=method).x, [-1, 3, 5])


@pytest.mark.parametrize("weight", [1e16, np.inf])
def test_heavy_smoothing_of_a_mesh_leaves_the_mean(local, backend, y, weight):
    solution = local.solve(smoothing(y, grid_differences(SIDE)), {"smooth": weight})
    assert_close(solution.x, np.full(y.size, y.mean()))


@pytest.mark.parametrize("size", [9, 901])
def test_zero_in_a_sweep_is_the_limit_but_in_a_solve_drops_the_term(local, size):
    ends = sp.eye_array(size, format="csr")[[0, -1]]
    problem = lf.Problem({"fit": lf.Term(ends, [1, 2]), "smooth": lf.Term(differences(size))})
    (limit,) = local.sweep(problem, "smooth", [0])
    assert_close(limit.x, np.linspace(1, 2, size))
    assert_close(local.solve(problem, {"smooth": 0}).x, ends.T @ [1, 2])
    assert_close(local.solve(problem, {"smooth": 1e-16}).x, np.linspace(1, 2, size))


def test_heights_from_inconsistent_slopes_have_zero_mean(local, backend, y):
    D = grid_differences(SIDE)
    line = differences(SIDE)
    swirl = sp.vstack(
        [sp.kron(sp.eye_array(SIDE - 1), line.T), -sp.kron(line.T, sp.eye_array(SIDE - 1))]
    )
    solution = local.solve(fit(D, D @ y + swirl @ y[: swirl.shape[1]]), method="qr")
    assert_close(solution.x, y - y.mean())
    assert solution.rank == y.size - 1


@pytest.mark.parametrize("anchored", [True, False])
def test_a_full_row_does_not_fill_the_factor_in(local, anchored):
    size = 60_000
    x = np.sin(np.arange(size) / 500) + 2
    rows = [differences(size), np.ones((1, size))] + [sp.eye_array(size)] * anchored
    A = sp.vstack(rows)
    assert_close(local.solve(fit(A, A @ x)).x, x, 1e-9)


def test_wide_sparse_rows_with_repeats(local, backend):
    rng = np.random.default_rng(0)
    A = sp.random_array((60, 20_000), density=0.004, rng=rng, format="csr")
    x = A.T @ rng.standard_normal(60)
    solution = local.solve(fit(sp.vstack([A, A]), np.r_[A @ x + 1, A @ x - 1]), method="qr")
    assert_close(solution.x, x)
    assert solution.rank == 60


def test_a_constrained_sweep_agrees_with_the_textbook_system(local, backend, y):
    D, y = grid_differences(20), y[:400]
    C = np.vstack([np.ones(400), np.eye(400)[[3, 77]]])
    problem = smoothing(y, D).extended(constraints={"pins": lf.Equality(C, [0, 1, 2])})
    for point in local.sweep(problem, "smooth", np.logspace(-2, 2, 9)):
        H = np.eye(400) + point.weights["smooth"] * (D.T @ D)
        both = np.linalg.solve(np.block([[H, C.T], [C, np.zeros((3, 3))]]), np.r_[y, 0, 1, 2])
        assert_close(point.x, both[:400], 1e-7)
        assert_close(point.multipliers["pins"], both[400:], 1e-6)


def test_an_unclear_rank_is_not_called_solved(local):
    hilbert = 1 / (1 + np.add.outer(np.arange(20), np.arange(20)))
    with pytest.raises(lf.SolveError) as raised:
        local.solve(fit(hilbert, np.cos(np.arange(20))))
    assert raised.value.solution.status in (lf.Status.INACCURATE, lf.Status.LIMIT)
