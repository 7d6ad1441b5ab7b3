"""`time_limit`, `max_iterations` and `progress` through a server."""

import asyncio
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import lsqfront as lf
from lsqfront import aio
from lsqfront.launch import server_process
from tests.method_cases import ITERATIVE
from tests.service.test_faults import FLAGS, LARGE, WEIGHTS

pytestmark = pytest.mark.filterwarnings("ignore::lsqfront.errors.SweepWarning")
SECONDS = 0.5


def assert_no_time_is_regained(solver, interrupt):
    """The sweep stalls on its reader until its time is up, and is then made to start again."""
    sweep = solver.sweep(LARGE, "size", WEIGHTS, time_limit=SECONDS)
    points = [next(sweep)]
    time.sleep(SECONDS)
    interrupt()
    points += sweep
    assert sorted(point.weights["size"] for point in points) == list(WEIGHTS)
    # The buffers on the way hold at most half of the points. With new time, the rest would follow.
    assert any("time_limit" in point.message for point in points)


def test_limits_and_reports_are_those_of_a_local_solve(local, remote, server_address):
    case, reports = ITERATIVE["cg"], ([], [], [])

    async def awaited():
        async with aio.connect(server_address) as solver:
            with pytest.raises(lf.SolveError) as failure:
                await case.run(solver, max_iterations=10, progress=reports[2].append)
        return failure.value.solution

    here = case.run(local, max_iterations=10, progress=reports[0].append)
    there = case.run(remote, max_iterations=10, progress=reports[1].append)
    for solution in there, asyncio.run(awaited()):
        assert (solution.status, solution.iterations) == (lf.Status.LIMIT, 10)
        np.testing.assert_allclose(solution.x, here.x, atol=1e-10)
    for heard in reports:
        assert {("cg", 0), ("cg", 1), ("cg", 3), ("cg", 7)} <= {
            (report.stage, report.iteration) for report in heard
        }
    assert "time_limit" in case.run(remote, time_limit=1e-9).message
    assert case.run(remote, time_limit=1000).status.ok


def test_a_sweep_that_is_paused_or_retried_or_resumed_gets_no_more_time():
    def kill_workers():
        for worker in psutil.Process(process.pid).children():
            worker.kill()

    def restart():
        process.kill()
        process.wait()
        stack.enter_context(server_process(*FLAGS, "--listen", address))

    with ExitStack() as stack:
        address, process = stack.enter_context(server_process(*FLAGS))
        solver = stack.enter_context(lf.connect(address))
        assert_no_time_is_regained(solver, lambda: solver.solve(LARGE))
        assert_no_time_is_regained(solver, kill_workers)
        assert_no_time_is_regained(solver, restart)
