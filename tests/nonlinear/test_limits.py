"""Limits on steps and time, and reports. Time is a clock that the residual itself advances."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsqfront as lf
from lsqfront.nonlinear import merge_starts
from lsqfront_server.engine.backend import monitor
from tests.nonlinear.test_fits import decay, failure
from tests.nonlinear.test_plateaus import cooling
from tests.nonlinear.test_steps import planted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DAY = 86_400.0


@pytest.fixture
def slow(monkeypatch):
    """Makes each call of a residual take a day, and notes the costs."""
    costs, real = [], monitor.time
    clock = SimpleNamespace(**vars(real))
    clock.monotonic = lambda: real.monotonic() + DAY * len(costs)
    monkeypatch.setattr(monitor, "time", clock)

    def slowed(residual):
        def timed(p):
            costs.append(np.sum((values := residual(p)) ** 2))
            return values

        return timed

    slowed.costs = costs
    return slowed


@pytest.mark.parametrize("calls", [1, 12, 30, 100, 200])
def test_time_runs_out_in_a_descent_a_probe_or_a_restart(local, slow, calls):
    stopped = failure(local, lf.NonlinearProblem(slow(cooling), [1, 1, 1]), time_limit=calls * DAY)
    assert stopped.status is lf.Status.LIMIT
    assert "time_limit" in stopped.message
    assert stopped.error == np.inf
    assert len(slow.costs) <= calls + 45  # A Jacobian by differences is not interrupted.
    assert stopped.costs["fit"] == pytest.approx(np.sum(cooling(stopped.x) ** 2))
    assert stopped.costs["fit"] <= slow.costs[0]


def test_a_multistart_stops_drawing_and_keeps_its_best(local, slow):
    problem = lf.NonlinearProblem(slow(lambda p: [*(p**2 - 4), *(p - 2)] * np.ones(2)), [3.0])
    stopped = failure(local, problem, starts=10_000, time_limit=200 * DAY)
    assert stopped.status is lf.Status.LIMIT
    assert "time_limit" in stopped.message
    assert stopped.x == pytest.approx([2])
    assert 1 < sum(minimum.starts for minimum in stopped.minima) < 50
    # One worker's share may finish while another's does not.
    finished = local.solve(problem, starts=2)
    assert merge_starts([finished, stopped], problem).status is lf.Status.LIMIT


def test_a_sweep_keeps_the_points_that_it_had_time_for(local, slow):
    problem = lf.NonlinearProblem(slow(decay), [1, 1, 1], terms={"size": lf.Term(np.eye(3))})
    with pytest.warns(UserWarning, match="time_limit"):
        points = list(local.sweep(problem, "size", np.logspace(-3, 1, 30), time_limit=300 * DAY))
    assert points[0].status is lf.Status.LOCAL_MINIMUM
    assert points[-1].status is lf.Status.LIMIT
    assert "time_limit" in points[-1].message
    assert len(slow.costs) < 400


def test_no_time_at_all(solver):
    stopped = failure(solver, planted(12, bounds=True, constraints=True)[0], time_limit=1e-9)
    assert stopped.status is lf.Status.LIMIT
    assert "time_limit" in stopped.message


def test_restarts_count_as_steps_and_are_reported(solver):
    problem, reports = lf.NonlinearProblem(cooling, [1, 1, 1]), []
    solution = solver.solve(problem, progress=reports.append)
    assert [report.iteration for report in reports] == list(range(solution.iterations + 1))
    assert (np.diff([report.cost for report in reports]) <= 1e-9).all()
    for most in 1, solution.iterations - 2:
        stopped = failure(solver, problem, max_iterations=most)
        assert (stopped.status, stopped.iterations) == (lf.Status.LIMIT, most)
        assert "max_iterations" in stopped.message
        assert stopped.costs["fit"] == pytest.approx(reports[most].cost)
        assert stopped.error >= np.abs(stopped.x / solution.x - 1).max()


def test_gauss_newton_stops_with_its_best_point_not_its_last(local):
    problem = lf.NonlinearProblem("a**2 - 2", {"a": 0.1})
    assert failure(local, problem, method="gauss-newton", max_iterations=2)["a"] == 0.1


def test_the_linear_solves_within_a_step_neither_count_nor_report(local):
    (problem, x, _), reports = planted(240, bounds=True, constraints=True), []
    steps = local.solve(problem).iterations
    solution = local.solve(problem, max_iterations=steps, progress=reports.append)
    assert_allclose(solution.x, x, atol=1e-7)
    assert [(each.stage, each.iteration) for each in reports] == [
        ("step", k) for k in range(steps + 1)
    ]
