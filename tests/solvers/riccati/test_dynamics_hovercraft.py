import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import lsqfront as lf
from lsqfront.models import block_bounds, hovercraft
from tests.exact_dynamics import exact_flight

TIMES, POINTS = [30, 7, 50, 8], [[1.0, 2], [-1, 0.5], [3, 3], [0, 1]]


def distance(x, reference):
    return np.linalg.norm(x - reference) / np.linalg.norm(reference)


def influence(times):
    """How far each thrust moves the position at each time."""
    return np.maximum(np.subtract.outer(times, 1.0 + np.arange(max(times))), 0)


def test_flight_matches_rational_arithmetic(solver):
    flight = solver.solve(hovercraft(TIMES, POINTS), {"fuel": 3})
    thrust, multipliers, fuel, _ = exact_flight(TIMES, POINTS)
    velocity = np.cumsum(np.pad(thrust, ((1, 0), (0, 0))), axis=0)
    assert flight.method == "riccati"
    assert distance(flight["thrust"], thrust) <= flight.error < 1e-12
    assert_allclose(flight["velocity"], velocity, atol=1e-13)
    assert_allclose(flight["position"], np.cumsum(velocity, axis=0) - velocity, atol=1e-12)
    assert_allclose(flight.multipliers["waypoints"], 3 * multipliers.ravel(), rtol=1e-12)
    assert flight.costs["fuel"] == pytest.approx(fuel, rel=1e-13)


@pytest.mark.parametrize(
    "times",
    [
        np.append(np.random.default_rng(0).integers(2, 10**6, 19), 10**6),
        [2, 3, 4, 500_000, 500_001, 500_002, 999_999, 10**6],
        np.geomspace(10**6, 2, 20).round(),
    ],
    ids=["irregular", "clustered", "geometric"],
)
def test_a_million_steps(local, times):
    points = np.random.default_rng(1).normal(size=(len(times), 2))
    flight = local.solve(hovercraft(times, points), tol=1e-10)
    assert distance(flight["thrust"], exact_flight(times, points)[0]) <= flight.error
    assert_allclose(flight["position"][np.array(times, int)], points, atol=1e-12)


def test_thousands_of_waypoints(local):
    rng = np.random.default_rng(2)
    times = 2 + rng.choice(12_000, 3000, replace=False)
    points = rng.normal(size=3000)
    flight = local.solve(hovercraft(times, points), method="riccati")
    assert_allclose(flight["position"][times, 0], points, atol=1e-11)
    assert_allclose(np.diff(flight["position"], 2, axis=0), flight["thrust"][:-1], atol=1e-11)
    # At the optimum the thrust is piecewise linear, and bends by each waypoint's multiplier.
    bends = np.zeros(times.max() + 1)
    bends[times] = -flight.multipliers["waypoints"]
    assert_allclose(np.diff(np.append(flight["thrust"], 0), 2), bends[2:], atol=1e-11)


def test_sweep_of_misses_with_both_limits(solver):
    times, points = [*TIMES, 30, 1], [*POINTS, [2, 2], [1, 0]]
    weights = [0, 1e-16, 1e-4, 1, 1e16, np.inf]
    sweep = solver.sweep(hovercraft(times, points, exact=False), "miss", weights)
    found = {point.weights["miss"]: point for point in sweep}
    assert not found[0].x.any()
    assert found[0].costs["miss"] == pytest.approx(np.square(points).sum())
    for weight in weights[1:]:
        thrust, _, fuel, miss = exact_flight(times, points, min(weight, 1e60))
        assert (found[weight].method, found[weight].status) == ("riccati", lf.Status.SOLVED)
        assert distance(found[weight]["thrust"], thrust) < 1e-13
        assert found[weight].costs == pytest.approx({"fuel": fuel, "miss": miss}, rel=1e-12, abs=0)


def test_costs_alone_need_no_path(local):
    times = [3 * 10**6, 10**7]
    tracemalloc.start()
    problem = hovercraft(times, [[1.0], [-2.0]], exact=False)
    (point,) = local.sweep(problem, "miss", [1e-20], solutions=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    fuel, miss = exact_flight(times, [[1.0], [-2.0]], 1e-20)[2:]
    assert point.costs == pytest.approx({"fuel": fuel, "miss": miss}, rel=1e-12, abs=0)
    assert peak < problem.size


def test_without_fuel_the_flight_has_least_norm(local):
    problem = hovercraft(TIMES, POINTS)
    parts = problem.constraints.values()
    C = np.vstack([part.C.to_sparse().toarray() for part in parts])
    d = np.append(np.zeros(len(C) - np.size(POINTS)), POINTS)
    flight = local.solve(problem, {"fuel": 0}, method="riccati")
    assert distance(flight.x, np.linalg.lstsq(C, d)[0]) < 1e-11


@pytest.mark.parametrize(
    ("times", "points", "rows", "named"),
    [
        ([9, 1], [[2, 2], [0, 1e-9]], [3], r"waypoints\[1\] at time 1;"),
        ([0, 9], [[1, 1], [2, 2]], [0, 1], r"waypoints\[0\] at time 0;"),
        ([5, 9, 5], [[1, 0], [2, 2], [1, 1]], [1, 5], r"\[0\] at time 5, waypoints\[2\] at time 5"),
        ([10**5, 10**6, 10**5], [1, 2, 1 + 1e-9], [0, 2], r"waypoints\[2\] at time 100000"),
    ],
)
def test_impossible_waypoints_are_named(solver, times, points, rows, named):
    with pytest.raises(lf.SolveError, match=named) as raised:
        solver.solve(hovercraft(times, points))
    assert raised.value.solution.status is lf.Status.INFEASIBLE
    assert {k: v.tolist() for k, v in raised.value.solution.conflicts.items()} == {
        "waypoints": rows
    }


def test_redundant_waypoints_change_nothing(solver):
    times = [*TIMES, 0, 1, 30]
    flight = solver.solve(hovercraft(times, [*POINTS, [0, 0], [0, 0], POINTS[0]]))
    assert distance(flight["thrust"], exact_flight(TIMES, POINTS)[0]) < 1e-13
    z = flight.multipliers["waypoints"].reshape(-1, 2)
    assert_allclose(-influence(times).T @ z, flight["thrust"], atol=1e-12)


def test_gcv_matches_the_hat_matrix(local):
    times = np.append(np.arange(10, 400, 10), [100, 1])
    points = np.sin(times / 60) ** 2 + 0.05 * np.random.default_rng(3).normal(size=len(times))
    chosen = local.choose(hovercraft(times, points, exact=False), "fuel", lf.GCV())
    gram = influence(times) @ influence(times).T

    def score(weight):
        unexplained = weight * np.linalg.inv(gram + weight * np.eye(len(times)))
        return np.sum((unexplained @ points) ** 2) / np.trace(unexplained) ** 2

    best = min(np.logspace(2, 7, 2001), key=score)
    assert chosen.weights["fuel"] == pytest.approx(best, rel=0.01)


def test_limited_thrust(solver):
    problem = hovercraft([10, 25], [4, -3], exact=False)
    flight = solver.solve(problem.extended(bounds=block_bounds(problem, thrust=(-0.1, 0.05))))
    stacked = np.vstack([influence([10, 25]), np.eye(25)])
    expected = lsq_linear(stacked, np.append([4, -3], np.zeros(25)), (-0.1, 0.05), "bvls").x
    assert (expected.min(), expected.max()) == pytest.approx((-0.1, 0.05))
    assert_allclose(flight["thrust"][:, 0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("times", "points", "words"),
    [
        ([2.5], [[1, 1]], "whole number"),
        ([-1, 4], [1, 1], "-1 at index 0"),
        ([np.nan], [1], "nan at index 0"),
        ([1e30], [1], "whole number"),
        ([], [], "at least one time"),
        ([0], [[0, 0]], "no flight"),
        ([3, 4], [[1, 1]], "there are 2 times"),
        ([3], [[np.inf, 1]], "waypoints holds inf"),
    ],
)
def test_bad_input_is_explained(times, points, words):
    with pytest.raises(lf.ProblemError, match=words):
        hovercraft(times, points)


def test_bad_bounds_are_explained():
    problem = hovercraft(TIMES, POINTS)
    with pytest.raises(lf.ProblemError, match="No block named 'fuel'"):
        block_bounds(problem, fuel=(0, 1))
    with pytest.raises(lf.ProblemError, match=r"pair \(lower, upper\)"):
        block_bounds(problem, thrust=1)
