"""The splitting method, against closed forms and Clarabel."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.fft
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import lsqfront as lf
from lsqfront_server.engine.backend.cosine_transform import cosine_transform
from tests.convex import loss_problems
from tests.convex.loss_problems import by_clarabel, cost_of, total_cost, violation
from tests.convex.splitting_problems import in_units, picture, random_problem

SLACK = 1e-9
"""For the reference's own error."""


def total(solution):
    return sum(solution.weights[name] * cost for name, cost in solution.costs.items())


def excess(problem, solution):
    best = by_clarabel(problem, solution.weights, tol=1e-10)
    costs = (total_cost(problem, x.ravel(), solution.weights) for x in (solution.x, best))
    return np.divide(*costs) - 1


def outcome(solver, problem, weights=None, **options):
    try:
        return solver.solve(problem, weights, method="splitting", **options)
    except lf.SolveError as error:
        return error.solution


def edge(rows, columns):
    return np.tile(1.0 * (np.arange(columns) >= columns // 3), (rows, 1))


def least_for_edge(rows, columns, weight):
    """Each side of width w moves by λ / 2w, until the two meet at their mean."""
    left, right = columns // 3, columns - columns // 3
    low, high = (
        min(weight / left / 2, right / columns),
        max(1 - weight / right / 2, right / columns),
    )
    return rows * (left * low**2 + right * (1 - high) ** 2 + weight * (high - low))


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(64, 128), (45, 202), (3, 37, 50), (409, 24), (2, 3000)])
def test_the_cosine_transform_is_scipys(shape, precision):
    values = np.random.default_rng(0).normal(size=shape).astype(precision)
    for inverse, theirs in (False, scipy.fft.dctn), (True, scipy.fft.idctn):
        ours = cosine_transform(values.copy(), range(len(shape)), inverse)
        assert abs(ours - theirs(values, norm="ortho")).max() < 100 * np.finfo(precision).eps


@pytest.mark.parametrize("unit, offset", [(1, 0), (65535, 0), (1e-9, 0), (1, 1e6)])
@pytest.mark.parametrize("weight", [1e-9, 1.0, 30.0, 1e12])
def test_a_straight_edge_loses_the_contrast_that_theory_gives(local, weight, unit, offset):
    problem = lf.models.restore_image(offset + unit * edge(210, 270), penalty="tv")
    solution = local.solve(problem, {"smooth": unit * weight})
    least = unit**2 * least_for_edge(210, 270, weight)
    assert solution.method == "splitting"
    assert -SLACK <= total(solution) / least - 1 <= solution.error + SLACK <= 1.01e-4


@pytest.mark.parametrize("weight", [1e-3, 0.1, 10])
def test_the_estimate_is_cautious_across_a_wide_hole(local, weight):
    """The edge crosses the hole, and the rows there follow those that are known."""
    known = np.ones((230, 240), bool)
    known[:, 120:220] = False
    problem = lf.models.restore_image(edge(230, 240), known, penalty="tv")
    solution = local.solve(problem, {"smooth": weight}, tol=1e-3)
    least = 230 * (weight - weight**2 / (4 * 80) - weight**2 / (4 * 60))
    assert -SLACK <= total(solution) / least - 1 <= solution.error <= 1e-3


def test_random_problems_are_within_their_error_of_clarabel(local):
    solved = 0
    for seed in range(99):
        problem, tol = random_problem(seed, cells=120), 10.0 ** -(2 + seed % 5)
        unit = (1, 65535, 1e-9, 1)[seed % 4]
        scaled = in_units(problem, unit)
        solution = outcome(local, scaled, tol=tol, max_iterations=1200)
        x, solved = solution.x.ravel(), solved + solution.status.ok
        least = total_cost(problem, by_clarabel(problem, tol=1e-10))
        assert total_cost(scaled, x) / least - 1 <= solution.error + SLACK, seed
        for name, term in scaled.terms.items():
            rounding = cost_of(replace(term, b=None), 1e-14 * x * (-1) ** np.arange(x.size))
            assert solution.costs[name] == pytest.approx(cost_of(term, x), 1e-7, 10 * rounding)
        if solution.status.ok:
            assert violation(scaled, x) <= tol * abs(x).sum(), seed
    assert solved >= 80


@pytest.mark.parametrize("seed", [0, 1, 3, 5])
def test_each_point_of_a_sweep_is_within_its_error(local, seed):
    problem = random_problem(9 + seed, cells=120)
    weights = problem.terms["smooth"].weight * np.logspace(-0.4, 0.4, 9)
    points = list(local.sweep(problem, "smooth", weights, method="splitting", tol=1e-3))
    assert len(points) == 9
    for point in points:
        assert excess(problem, point) - SLACK <= point.error <= 1e-3


def test_diagonal_differences_flatten_an_image_quickly(local):
    image = picture(np.random.default_rng(5), (90, 100))
    problem = lf.models.restore_image(image, diagonals=True, penalty="tv")
    solution = local.solve(problem, {"smooth": 300}, max_iterations=200)
    assert total(solution) / (image.size * image.var()) - 1 <= solution.error + SLACK


def test_a_sweep_shares_its_work(local):
    image = np.random.default_rng(0).normal(picture(np.random.default_rng(1), (80, 80)), 0.05)
    problem, weights = (
        lf.models.restore_image(image, image > 0, penalty="tv"),
        np.logspace(-2, -1, 15),
    )
    shared = sum(point.iterations for point in local.sweep(problem, "smooth", weights))
    apart = sum(lf.local().solve(problem, {"smooth": weight}).iterations for weight in weights)
    assert shared < 0.75 * apart


@pytest.mark.parametrize("shared_edges", [True, False])
def test_channels_with_their_own_gaps(local, shared_edges):
    rng = np.random.default_rng(2)
    image, known = rng.random((9, 7, 3)), rng.random((9, 7, 3)) < 0.7
    problem = lf.models.restore_image(image, known, penalty="tv", shared_edges=shared_edges)
    solution = outcome(local, problem, {"smooth": 0.2})
    assert excess(problem, solution) <= solution.error <= 1e-4


def test_the_weight_zero_keeps_the_known_pixels_and_continues_the_edge(local):
    image, known = edge(70, 90), np.ones((70, 90), bool)
    known[25:40, 10:60] = False
    problem = lf.models.restore_image(image, known, penalty="tv")
    (point,) = local.sweep(problem, "smooth", [0])
    assert point.method == "splitting" and point.status.ok
    assert np.array_equal(point.x[known], image[known])
    assert point.costs["smooth"] <= 70 * (1 + point.error)


def test_multipliers_are_the_prices_of_the_constraints(local):
    image = np.random.default_rng(3).random((8, 9))
    plain = lf.models.restore_image(image, penalty="huber", penalty_scale=0.3)

    def limited(corner=2.0, mean=0.3, least=1.0, radius=0.2):
        picks = sp.eye_array(72, format="csr")
        constraints = {
            "corner": lf.Equality(3 * picks[:1], [corner]),
            "mean": lf.Equality(np.full((1, 72), 1 / 72), [mean]),
            "least": lf.Inequality(picks[20:21], lower=least),
            "radius": lf.NormLimit(picks[40:44], radius),
        }
        return plain.extended(constraints=constraints)

    solution = outcome(local, limited(), tol=1e-8)
    for name, value in {"corner": 2.0, "mean": 0.3, "least": 1.0, "radius": 0.2}.items():
        moved = (limited(**{name: value + step}) for step in (-1e-4, 1e-4))
        low, high = (total_cost(each, by_clarabel(each)) for each in moved)
        assert solution.multipliers[name] == pytest.approx([(low - high) / 4e-4], rel=1e-3)


@pytest.mark.parametrize("seed", [60, 70, 109])
def test_small_dense_problems_that_stall_are_not_called_solved_too_soon(local, seed):
    problem = loss_problems.random_problem(seed)
    solution = outcome(local, problem, max_iterations=800)
    least = total_cost(problem, by_clarabel(problem))
    assert not solution.status.ok or total(solution) <= least * (1 + solution.error) + SLACK


def test_a_fixed_total_shifts_the_whole_image(local):
    """Total variation does not see a constant, so the shift adds just its square to the cost."""
    image = edge(90, 90)
    flux = lf.Equality(np.ones((1, image.size)), [image.sum() + 0.1 * image.size])
    problem = lf.models.restore_image(image, penalty="tv").extended(constraints={"flux": flux})
    solution = outcome(local, problem, {"smooth": 1.0}, max_iterations=2000)
    assert solution.status.ok
    assert total(solution) == pytest.approx(least_for_edge(90, 90, 1.0) + 81, rel=solution.error)


def test_an_operator_without_entries_is_split_without_being_asked(local):
    """Two readings of three agree, so their value is the l1 fit."""
    rng = np.random.default_rng(4)
    A = sp.vstack([sp.eye_array(3000) + 0.5 * sp.eye_array(3000, k=7)] * 3)
    b = A @ rng.normal(size=3000) + np.repeat([0, 0, 5], 3000)
    solution = local.solve(lf.Problem({"fit": lf.Term(aslinearoperator(A), b, loss="l1")}))
    assert solution.method == "splitting"
    assert solution.costs["fit"] / 15_000 - 1 <= solution.error <= 1e-4


def test_a_limit_returns_the_best_so_far_with_an_honest_error(local):
    problem = lf.models.restore_image(edge(70, 90), penalty="tv")
    for steps in 1, 14, 30:
        solution = outcome(lf.local(), problem, {"smooth": 5.0}, tol=1e-12, max_iterations=steps)
        assert solution.status is lf.Status.LIMIT and solution.iterations == steps
        assert total(solution) / least_for_edge(70, 90, 5.0) - 1 <= solution.error


def test_a_flat_image_costs_nothing(local):
    solution = local.solve(lf.models.restore_image(np.full((250, 250), 0.1), penalty="tv"))
    assert solution.x == pytest.approx(0.1, rel=1e-14) and total(solution) < 1e-20


def test_small_images_and_strips_are_left_to_a_factor(local):
    for shape, method in ((40, 40), False), ((3, 5000), False), ((70, 90), True):
        problem = lf.models.restore_image(edge(*shape), penalty="tv")
        assert ("splitting" in str(local.explain(problem))) == method


def test_squared_costs_are_refused(local):
    with pytest.raises(lf.ProblemError, match="every cost is squared"):
        local.solve(lf.models.restore_image(edge(9, 9)), method="splitting")
