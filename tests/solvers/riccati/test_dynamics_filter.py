import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsqfront as lf
from lsqfront.models import Target, trajectory
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.solvers.riccati import method as riccati
from tests.exact_dynamics import precise_solution
from tests.solvers.riccati.test_dynamics_trajectory import (
    PUSH,
    SLIDE,
    assert_matches_eighty_digits,
    random_problem,
    worst_block,
)


@pytest.fixture
def only_filter(monkeypatch):
    """Sends even short trajectories to the filter, and leaves it no fallback."""

    def decline(*_):
        raise Unsuited("the filter declined")

    monkeypatch.setattr(riccati, "FILTER_FROM", 0)
    monkeypatch.setattr(riccati.LinearQuadratic, "_at_knots", decline)
    return lf.local()


@pytest.mark.parametrize("varying", [False, True], ids=["constant", "varying"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"state_cost": [1, 0, 2], "growth": 3},
        {"state_cost": 1, "reference": [1, 2, 3], "drift": [0, 0.1, 0]},
        {"units": [1e-9, 1, 1e7]},
    ],
    ids=["inputs", "unstable", "tracking", "units"],
)
def test_matches_eighty_digits(only_filter, varying, options):
    problem = random_problem(1, varying=varying, **options)
    assert_matches_eighty_digits(only_filter, problem, 1e-10)


@pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
@pytest.mark.parametrize("growth", [0.3, 1, 5])
def test_extreme_weights_are_solved_or_refused(only_filter, growth):
    problem = random_problem(2, growth, varying=True, state_cost=[1, 0, 0])
    axes = {"state": [1e-16, 1, 1e16], "gates": [1e-16, 1e16]}
    points = list(only_filter.sweep(problem, axes, method="riccati"))
    solved = [point for point in points if point.status.ok]
    assert solved
    for point in solved:
        x = precise_solution(problem, dict(point.weights))[0]
        assert worst_block(problem, point.x, x) <= point.error


def test_a_target_that_no_input_reaches_must_hold_by_itself(only_filter):
    def leaving(position):
        return trajectory(SLIDE, PUSH, 11, targets=Target([1, 11], [position, 385], [1, 0]))

    thrust = only_filter.solve(leaving(0), method="riccati")["input"]
    assert_allclose(thrust[:, 0], np.arange(10, -1, -1), atol=1e-12)
    with pytest.raises(lf.SolveError):
        only_filter.solve(leaving(1e-3), method="riccati")


def test_a_waypoint_at_every_step_is_a_smoothing_problem(solver):
    route = np.cumsum(np.random.default_rng(0).normal(size=3000))
    flight = solver.solve(lf.models.hovercraft(2 + np.arange(3000), route, exact=False))
    at_rest = np.r_[1e20, 1e20, np.ones(3000)]
    curve = solver.solve(lf.models.smooth(np.r_[0, 0, route], sample_weights=at_rest)).x
    assert_allclose(flight["position"][:, 0], curve, atol=1e-11)


def test_many_states_follow_the_riccati_recursion(local):
    rng, states, steps = np.random.default_rng(0), 40, 15
    A, B = rng.normal(size=(states, states)) / 6, rng.normal(size=(states, 5))
    start, P = rng.normal(size=states), np.eye(states)
    for _ in range(steps):
        gain = np.linalg.solve(np.eye(5) + B.T @ P @ B, B.T @ P @ A)
        P = np.eye(states) + A.T @ P @ (A - B @ gain)
    solution = local.solve(trajectory(A, B, steps, start=start, state_cost=1))
    assert_allclose(solution["input"][0], -gain @ start, rtol=1e-9)
    assert sum(solution.costs.values()) == pytest.approx(start @ P @ start, rel=1e-11)
