"""Enough right-hand sides to be solved and checked together."""

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from tests.solvers.direct.oracle import minimiser

COUNT = 12


def column_errors(x, right):
    return np.linalg.norm(x - right, axis=0) / np.linalg.norm(right, axis=0)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("is_complex", [(False, False), (False, True), (True, True)])
def test_a_sweep_recovers_each_column_and_adds_up_the_costs(solver, convert, is_complex):
    random = np.random.default_rng(0)

    def draw(shape, is_complex):
        return random.standard_normal(shape) + (1j * random.random(shape) if is_complex else 0)

    A, B = draw((90, 20), is_complex[0]), draw((90, COUNT), is_complex[1])
    B *= np.logspace(-12, 12, COUNT)
    shares, D, slopes = random.random(90), np.diff(np.eye(20), axis=0), random.random(19)
    terms = {"fit": lf.Term(convert(A), B, row_weights=shares), "slope": lf.Term(D, slopes)}
    for point in solver.sweep(lf.Problem(terms), "slope", [1e-3, 0.1, 10, 1e3]):
        roots = np.sqrt(np.r_[shares, np.full(19, point.weights["slope"])])[:, None]
        targets = np.vstack([B, np.tile(slopes[:, None], COUNT)])
        right = np.linalg.lstsq(roots * np.vstack([A, D]), roots * targets)[0]
        assert point.status.ok
        assert column_errors(point.x, right).max() < 1e-10
        assert point.costs["fit"] == pytest.approx(np.sum(shares @ abs(A @ right - B) ** 2))
        assert point.costs["slope"] == pytest.approx(np.sum(abs((D @ right).T - slopes) ** 2))


@pytest.mark.parametrize("seed", range(24))
def test_every_column_is_polished_at_any_condition(local, seed):
    random = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(random.standard_normal((14, 5)))
    A = left[:, :5] * np.logspace(0, -seed / 2.5, 5) @ right * 10.0 ** random.integers(-6, 7, 5)
    B = A @ random.standard_normal((5, COUNT))
    B[:, seed % COUNT] += left[:, -1] * np.linalg.norm(B)
    solution = local.solve(lf.Problem({"fit": lf.Term(A, B)}))
    exact = np.column_stack([minimiser([(A, b, 1.0, 1.0)]) for b in B.T])
    assert column_errors(solution.x, exact).max() <= 1e-11


def test_a_tiny_coefficient_is_right_in_every_column(local):
    minutes, rates = np.arange(10.0), np.arange(1.0, COUNT + 1)
    A = np.column_stack([np.ones(10), 1.7e9 + 60 * minutes])
    solution = local.solve(lf.Problem({"fit": lf.Term(A, 20 + np.outer(minutes, rates))}))
    np.testing.assert_allclose(solution.x, [20 - rates * 1.7e9 / 60, rates / 60], rtol=1e-11)


def test_blank_and_unexplained_columns_give_zero(local):
    A, B = [[1, 0], [1, 1], [1, 2], [1, 3]], np.zeros((4, COUNT))
    B[:, 0], B[:, 1] = [1, 3, 2, 5], [1, -1, -1, 1]
    for used in (B[:, :1], B[:, :2]):
        padded = np.pad(used, [(0, 0), (0, COUNT)])
        x = local.solve(lf.Problem({"fit": lf.Term(A, padded)})).x
        np.testing.assert_allclose(x[:, 0], 1.1, rtol=1e-12)
        np.testing.assert_allclose(x[:, 1:], 0, atol=1e-14)


def test_a_close_fit_keeps_its_small_cost_and_standard_errors(local):
    A, wiggle = np.column_stack([np.ones(8), np.arange(8) - 3.5]), np.tile([1, -1, -1, 1], 2)
    sizes = 2.0**-20 * np.arange(1, COUNT + 1)
    B = A @ np.ones((2, COUNT)) + np.outer(wiggle, sizes)
    solution = local.solve(lf.Problem({"fit": lf.Term(A, B)}), standard_errors=True)
    assert solution.costs["fit"] == pytest.approx(8 * sizes @ sizes, rel=1e-8)
    expected = np.outer([8**-0.5, 42**-0.5], sizes * (8 / 6) ** 0.5)
    np.testing.assert_allclose(solution.standard_errors, expected, rtol=1e-8)


def test_dependent_columns_of_the_matrix_give_the_least_norm(local):
    A, levels = np.outer(np.ones(20), [1, 2, 2]), np.arange(1.0, COUNT + 1)
    solution = local.solve(lf.Problem({"fit": lf.Term(A, np.outer(np.full(20, 9), levels))}))
    np.testing.assert_allclose(solution.x, np.outer([1, 2, 2], levels), rtol=1e-11)
    assert solution.rank == 1
