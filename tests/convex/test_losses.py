"""Costs that are not squares, against Clarabel and closed forms."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import lsqfront as lf
from lsqfront.models import Limit, Target
from lsqfront_server.engine.convex.losses import blocking
from tests.convex.loss_problems import (
    by_clarabel,
    cost_of,
    in_other_units,
    random_problem,
    total_cost,
    violation,
)

pytestmark = pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
COUNT = 3 * int(os.environ.get("LSQFRONT_PROBLEMS", "100"))


def outcome(solver, problem, weights=None, **options):
    try:
        return solver.solve(problem, weights, **options)
    except lf.SolveError as failure:
        return failure.solution


def test_random_problems_against_clarabel(local):
    undecided = []
    # In the first, an exact fit lies just beyond a bound. In the others it can drift far out.
    for seed in {3439, 5851, 17547, *range(COUNT)}:
        problem, tol = random_problem(seed), [1e-8, 1e-8, 1e-8, 1e-4, 1e-6][seed % 5]
        posed, units = in_other_units(problem, seed) if seed % 2 else (problem, 1)
        solution, peer = outcome(local, posed, tol=tol), by_clarabel(problem)
        if solution.status is lf.Status.INFEASIBLE:
            assert peer is None, seed
        elif not solution.status.ok:
            undecided.append(seed)
        else:
            cost = total_cost(problem, solution.x * units)
            assert violation(problem, solution.x * units) <= 10 * tol, seed
            assert cost <= total_cost(problem, peer) * (1 + tol) + 1e-10, seed
            reported = sum(solution.weights[name] * c for name, c in solution.costs.items())
            assert cost < 1e-9 or reported == pytest.approx(total_cost(posed, solution.x)), seed
    assert len(undecided) <= COUNT / 100, undecided


def test_the_limits_of_random_sweeps_end_their_fronts(local):
    """The first term is at its own minimum, and no point near that has less of the second."""
    undecided = count = 0
    for seed in range(COUNT // 2):
        problem = random_problem(seed)
        if len(problem.terms) != 2 or by_clarabel(problem) is None:
            continue
        for point in local.sweep(problem, "other", [0, np.inf]):
            count += 1
            if not point.status.ok:
                undecided += 1
                continue
            first, second = ("other", "fit") if point.weights["other"] else ("fit", "other")
            best = by_clarabel(problem, {first: 1, second: 0})
            costs = {name: cost_of(term, point.x) for name, term in problem.terms.items()}
            assert violation(problem, point.x) < 1e-7, seed
            assert costs[first] <= cost_of(problem.terms[first], best) * (1 + 1e-7) + 1e-9, seed
            # The second cost rises as its weight falls, and 1e-7 is not always light enough.
            nearer = (by_clarabel(problem, {first: 1, second: weight}) for weight in (1e-7, 1e-9))
            reached = (cost_of(problem.terms[second], x) for x in nearer)
            assert any(costs[second] <= 1.01 * cost + 1e-6 for cost in reached), seed
            assert point.costs == pytest.approx(costs, abs=1e-9), seed
    assert undecided <= count / 30


@pytest.mark.parametrize("order", [1, 2])
def test_random_steps_and_kinks_against_clarabel(local, order):
    for seed in range(COUNT // 10):
        rng = np.random.default_rng(seed)
        size = int(rng.choice([4, 9, 40, 200]))
        t = np.sort(rng.choice(5 * size, size, replace=False)) / 8 if seed % 2 else None
        y = rng.integers(-2, 3, size) * 1.0 if seed % 3 else rng.normal(size=size).cumsum()
        y[3:][rng.random(size - 3) < 0.3 * (seed % 4 > 1)] = np.nan
        problem = lf.models.smooth(y, order=order, positions=t, penalty="l1")
        for point in local.sweep(problem, "smooth", 10 ** rng.uniform(-2, 3, 3), method="knots"):
            least = total_cost(problem, by_clarabel(problem, point.weights), point.weights)
            assert point.status.ok or least < 1e-12, seed
            assert total_cost(problem, point.x, point.weights) <= least * (1 + 1e-8) + 1e-10, seed
            assert point.costs["smooth"] == pytest.approx(
                cost_of(problem.terms["smooth"], point.x), abs=1e-10
            )


@pytest.mark.parametrize("method", ["knots", "interior-point"])
def test_flat_runs_are_exact(local, method):
    # Each level moves by the weight over twice its length, towards each neighbour.
    y = np.repeat([0.1, 3.3, 1.7], [10, 20, 5]) + np.resize([0.01, -0.01], 35) * (
        np.arange(35) < 30
    )
    problem = lf.models.smooth(y, order=1, penalty="l1")
    x = local.solve(problem, {"smooth": 2}, method=method).x
    assert_allclose(np.unique(x), [0.1 + 1 / 10, 1.7 + 1 / 5, 3.3 - 2 / 20], rtol=1e-14)


@pytest.mark.parametrize("groups", [None, 2])
def test_shrinking_leaves_exact_zeros(local, groups):
    y = np.array([3, 4, 0.3, -0.4, -12, 5])
    terms = {"fit": lf.Term(np.eye(6), y), "size": lf.Term(np.eye(6), loss="l1", groups=groups)}
    x = local.solve(lf.Problem(terms), {"size": 2}, method="interior-point").x
    lengths = abs(y) if groups is None else np.repeat([5, 0.5, 13], 2)
    assert_allclose(x, y * np.maximum(1 - 1 / lengths, 0), rtol=1e-14 if groups is None else 1e-4)


def test_zeros_are_exact_beside_a_least_peak(local):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(200, 10)), rng.normal(size=200)
    fit = lf.Term(A, b + A[:, 0], loss="max")
    problem = lf.Problem({"fit": fit, "size": lf.Term(np.eye(10), weight=0.6, loss="l1")})
    is_zero = np.abs(by_clarabel(problem)) < 1e-7
    assert 0 < is_zero.sum() < 10
    assert ((local.solve(problem).x == 0) == is_zero).all()


def test_complex_residuals_count_by_their_modulus(local):
    y = np.array([3 + 4j, 0.3 - 0.4j])
    terms = {"fit": lf.Term(np.eye(2), y), "size": lf.Term(np.eye(2), weight=2, loss="l1")}
    solution = local.solve(lf.Problem(terms), tol=1e-12)
    assert_allclose(solution.x, [0.8 * y[0], 0], rtol=1e-5)
    assert solution.costs["size"] == pytest.approx(4, rel=1e-5)


def test_each_column_has_its_own_median_and_midrange(local):
    b = np.random.default_rng(0).normal(size=(9, 20))
    for loss, expected in ("l1", np.median(b, axis=0)), ("max", (b.min(0) + b.max(0)) / 2):
        x = local.solve(lf.Problem({"fit": lf.Term(np.ones((9, 1)), b, loss=loss)})).x
        assert_allclose(x[0], expected, atol=1e-7)


@pytest.mark.parametrize("loss", ["l1", "huber"])
@pytest.mark.parametrize("outlier", [1e6, -1e13, 9.97e36])
def test_the_size_of_an_outlier_does_not_matter(local, loss, outlier):
    y = np.repeat([0.0, 1], 50) + np.random.default_rng(0).normal(0, 0.05, 100)
    y[20] = np.sign(outlier) * 5
    mild = lf.models.smooth(y, loss=loss, loss_scale=0.1 if loss == "huber" else None)
    y[20] = outlier
    solution = local.solve(wild := mild.with_data({"fit": y}), {"smooth": 10})
    assert_allclose(solution.x, by_clarabel(mild, {"smooth": 10}), atol=1e-6)
    assert solution.costs["fit"] == pytest.approx(cost_of(wild.terms["fit"], solution.x), rel=1e-12)


@pytest.mark.parametrize(
    "options",
    [{"loss": "huber", "penalty": "l1"}, {"loss": "l1"}, {"monotone": "increasing"}],
    ids=str,
)
@pytest.mark.parametrize("unit", [2.0**-36, 2.0**36])
def test_gaps_are_filled_alike_whatever_the_unit_of_time(local, options, unit):
    times = np.arange(120.0)
    y = np.random.default_rng(0).normal(5 + np.sqrt(times), 0.1)
    y[[20, *range(50, 70)]] = np.nan
    plain, other = (lf.models.smooth(y, positions=u * times, **options) for u in (1, unit))
    x = local.solve(other, {"smooth": 10 * unit ** (1 if "penalty" in options else 4)}).x
    least = total_cost(plain, by_clarabel(plain, {"smooth": 10}), {"smooth": 10})
    assert total_cost(plain, x, {"smooth": 10}) <= least * (1 + 1e-8)


@pytest.mark.parametrize("options", [{"loss": "huber"}, {"loss": "l1"}, {"penalty": "l1"}], ids=str)
@pytest.mark.parametrize("offset", [0, 2.0**30])
def test_a_rising_concave_curve_on_uneven_positions(local, options, offset):
    rng = np.random.default_rng(0)
    ages = np.sort(rng.uniform(0, 100, 300))
    y = np.round(1024 * rng.normal(np.log1p(ages), 0.3)) / 1024
    shape = {"positions": ages, "monotone": "increasing", "curvature": "concave", **options}
    plain = lf.models.smooth(y, **shape)
    costs = local.solve(plain.with_data({"fit": y + offset}), {"smooth": 0.1}).costs
    least = total_cost(plain, by_clarabel(plain, {"smooth": 0.1}), {"smooth": 0.1})
    assert costs["fit"] + 0.1 * costs["smooth"] == pytest.approx(least, rel=1e-6)


def test_vast_data_that_can_be_fitted_are_no_outliers(local):
    A = np.diag([1.0] * 9 + [1e9])
    assert_allclose(
        local.solve(lf.Problem({"fit": lf.Term(A, A @ np.arange(10), loss="l1")})).x, range(10)
    )


def test_data_on_a_vast_offset_have_the_same_steps(local):
    y = np.round(np.random.default_rng(0).normal(size=300).cumsum() * 8)
    plain, raised = (
        local.solve(lf.models.smooth(y + offset, order=1, penalty="l1", loss="l1"), {"smooth": 2.6})
        for offset in (0, 1e12)
    )
    assert raised.costs == pytest.approx(plain.costs, rel=1e-7)


@pytest.mark.parametrize("steps", [30, 3000])
def test_least_fuel_and_peak_to_one_waypoint(local, steps):
    # One burn at the start, or else a steady thrust.
    for loss, lever in ("l1", steps - 1), ("max", steps * (steps - 1) / 2):
        solution = local.solve(lf.models.hovercraft([steps], [[30, 40]], loss=loss))
        assert solution.costs["fuel"] == pytest.approx(50 / lever, rel=1e-8)
        assert_allclose(solution["position"][-1], [30, 40], rtol=1e-10)
        assert loss == "max" or np.count_nonzero(solution["thrust"]) == 2


@pytest.mark.parametrize("loss", ["l1", "max"])
def test_a_flight_on_a_line_is_a_linear_programme(local, loss):
    times, places = np.array([40, 90, 130, 200]), np.array([5.0, -3, 8, 2])
    levers = np.maximum(times[:, None] - 1 - np.arange(200), 0)
    spread = np.eye(200) if loss == "l1" else np.ones((200, 1))
    count = spread.shape[1]
    sides = np.block([[np.eye(200), -spread], [-np.eye(200), -spread]])
    reached = np.pad(levers, ((0, 0), (0, count)))
    peer = linprog(
        np.r_[np.zeros(200), np.ones(count)], sides, np.zeros(400), reached, places, (None, None)
    )
    solution = local.solve(lf.models.hovercraft(times, places[:, None], loss=loss))
    assert solution.costs["fuel"] == pytest.approx(peer.fun, rel=1e-8)


def long_plan(seed):
    """A slow oscillator that varies in time, with a few targets; and perhaps a limit or a wall."""
    rng, steps = np.random.default_rng(seed), 600
    spin = rng.normal(size=(3, 3))
    A = np.eye(3) + (spin - spin.T) / 200 * np.linspace(0.5, 1, steps)[:, None, None] ** (seed % 2)
    inputs, loss = 1 + seed % 3, ["l1", "max"][seed // 2 % 2]
    target = Target([150, 400, 600], rng.normal(size=(3, 2)), output=np.eye(2, 3), exact=seed < 8)
    limits = {"wall": Limit(upper=0.1, output=[[0, 0, 1]], times=[300])} if seed % 5 < 2 else {}
    cost = np.eye(inputs) + 0.3 * (seed % 4 != 1)
    if seed % 4 == 1:
        limits["cap"] = Limit(at_most=20, on="input")
    B = rng.normal(size=(3, inputs)) / 100
    return lf.models.trajectory(
        A,
        B,
        steps,
        start=rng.normal(size=3),
        targets=target,
        input_cost=cost,
        limits=limits,
        loss=loss,
    )


@pytest.mark.parametrize("seed", range(12))
def test_blocks_of_moves_against_clarabel(local, monkeypatch, seed):
    monkeypatch.setattr(blocking, "LEAST_GAIN", 1)
    problem, weights = long_plan(seed), {"input": 1e-3}
    solution = local.solve(problem, weights, method="move-blocking", tol=1e-7)
    cost = total_cost(problem, solution.x, weights)
    assert violation(problem, solution.x) < 1e-9
    assert cost <= total_cost(problem, by_clarabel(problem, weights), weights) * (1 + 1e-7)
    assert solution.costs["input"] == pytest.approx(cost_of(problem.terms["input"], solution.x))


def test_an_answer_does_not_depend_on_the_weights_before(local):
    for seed in {635, *range(COUNT // 3)}:  # In 635, two of the terms can be met exactly.
        problem = random_problem(seed)
        if len(problem.terms) < 3 or by_clarabel(problem) is None:
            continue
        for dropped in [None, *problem.terms]:
            weights = {dropped: 0} if dropped else {}
            if (solution := outcome(local, problem, weights)).status.ok:
                least = total_cost(problem, by_clarabel(problem, weights), weights)
                assert total_cost(problem, solution.x, weights) <= least * (1 + 1e-8) + 1e-10, seed


def test_a_squared_term_that_is_dropped_leaves_no_force(local):
    terms = {
        "fit": lf.Term(np.eye(2), [3, -1]),
        "size": lf.Term(np.eye(2), loss="l1"),
        "other": lf.Term(np.eye(2), [9, 9]),
    }
    problem = lf.Problem(terms)
    local.solve(problem, method="interior-point")
    assert_allclose(local.solve(problem, {"other": 0}, method="interior-point").x, [2.5, -0.5])


def test_a_loss_under_limits_that_conflict(local):
    problem = lf.models.hovercraft([100], [[4950, 0]], loss="l1", max_thrust=0.9)
    solution = outcome(local, problem)
    assert solution.status is lf.Status.INFEASIBLE
    assert "loosen 'max_thrust' by 0.1." in solution.message


def test_nothing_is_solved_past_the_weight_at_which_x_stops(local):
    y = np.random.default_rng(0).normal(size=50)
    last = 2 * abs(np.cumsum(y - y.mean())).max()
    problem, weights = lf.models.smooth(y, order=1, penalty="l1"), last * np.logspace(-1, 3, 22)
    points = list(local.sweep(problem, "smooth", weights, method="interior-point"))
    flat = [point for point in points if point.weights["smooth"] > last]
    assert all(point.x == pytest.approx(y.mean(), abs=1e-14) for point in flat)
    assert sum(point.iterations > 0 for point in flat) == 1


@pytest.mark.parametrize("method", ["knots", "interior-point"])
def test_running_out_of_iterations_is_honest(local, method):
    y = np.random.default_rng(0).normal(size=500).cumsum()
    problem = lf.models.smooth(y, penalty="l1")
    stopped = outcome(local, problem, {"smooth": 30}, method=method, max_iterations=3)
    assert stopped.status is lf.Status.LIMIT
    least = total_cost(problem, by_clarabel(problem, {"smooth": 30}), {"smooth": 30})
    assert stopped.error >= total_cost(problem, stopped.x, {"smooth": 30}) / least - 1 > 1e-8
    assert local.solve(problem, {"smooth": 30}, method=method).error < 1e-8
