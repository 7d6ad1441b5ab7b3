"""Jobs as an operator sees them: ids, listings, cancels, time limits, logs and probes."""

import asyncio
import json
import math
import re

import numpy as np
import pytest
from click.testing import CliRunner

import lsqfront as lf
from lsqfront import aio, ops, wire
from lsqfront.cli.app import app
from lsqfront.requests import SolveRequest
from lsqfront_server.service import inspection
from tests.servers import CYCLE, ENDLESS, TOKENS, SharedServer, fetch, shared_server, until
from tests.service.test_faults import LARGE, SMALL, WEIGHTS, B, worker_held
from tests.service.test_wire import rich_problem

module_server, server = shared_server("--workers", 1)


def command(server, who, *arguments):
    environment = {"LSQFRONT_TOKEN": TOKENS[who], "LSQFRONT_ADDRESS": server.address}
    return CliRunner().invoke(app, arguments, env=environment)


def job_id(error):
    return re.search(r"job (\w{8})\b", " ".join([str(error), *getattr(error, "__notes__", [])]))[1]


def test_a_token_sees_and_cancels_its_own_jobs_and_an_operator_all(server):
    calls = server.hog(server.first, 2)
    until(lambda: [j for j in server.running("token-1") if j.progress and j.progress.iteration])
    running, waiting = sorted(server.first.jobs(), key=lambda job: job.state)
    assert (running.state, waiting.state) == ("running", "waiting")
    assert (running.kind, running.unknowns, running.points) == ("solve", 1, 1)
    assert running.age > running.worked > 0
    assert {job.id for job in server.operator.jobs()} == {running.id, waiting.id}
    assert server.second.jobs() == []
    for unseen in (running.id, "unknown"):
        with pytest.raises(lf.ServerError, match="no running or waiting job"):
            server.second.cancel(unseen)
    with pytest.raises(PermissionError):
        server.connect("wrong").jobs()
    server.first.cancel(waiting.id)
    server.operator.cancel(running.id)
    errors = {job_id(call.outcome()): call.outcome() for call in calls}
    assert all(isinstance(error, lf.ServerError) for error in errors.values())
    assert "its own token" in str(errors[waiting.id])
    assert "an operator" in str(errors[running.id])
    assert server.operator.jobs() == []
    assert server.logged(event="job started", job=running.id, tenant="token-1", unknowns=1)
    assert server.logged(event="job ended", job=running.id, code="ABORTED")
    np.testing.assert_allclose(server.first.solve(LARGE).x, B / 2)


def test_the_commands_list_and_cancel_a_sweep_whose_reader_has_stalled(server):
    assert "No job" in command(server, "first", "jobs").output
    sweep = server.first.sweep(LARGE, "size", WEIGHTS)
    next(sweep)
    server.second.solve(LARGE)
    (job,) = json.loads(command(server, "first", "jobs", "--json").output)
    assert (job["state"], job["unknowns"], job["points"]) == ("paused", B.size, 100)
    assert job["data_bytes"] > B.nbytes
    header, row = command(server, "operator", "jobs").output.splitlines()
    assert header.split()[:2] == ["ID", "OWNER"]
    assert row.split()[:5] == [job["id"], "token-1", "sweep", "paused", "100,000"]
    assert f"{job['points_done']}/100 points" in row
    assert command(server, "second", "cancel", job["id"]).exit_code == 1
    partly = command(server, "first", "cancel", "unknown", job["id"])
    assert (partly.exit_code, partly.stdout) == (1, f"Cancelled {job['id']}.\n")
    assert server.first.jobs() == []
    with pytest.raises(lf.ServerError, match=job["id"]):
        list(sweep)


def test_asyncio_lists_and_cancels(server):
    async def scenario():
        async with aio.connect(server.address, token=TOKENS["first"]) as solver:
            call = asyncio.ensure_future(solver.solve(CYCLE, **ENDLESS))
            while not (jobs := await solver.jobs()):
                await asyncio.sleep(0.01)
            await solver.cancel(jobs[0].id)
            with pytest.raises(lf.ServerError, match=jobs[0].id):
                await call

    asyncio.run(scenario())


def test_a_refusal_and_a_passed_deadline_are_logged_as_such(server):
    with pytest.raises(lf.ProblemError, match="guesswork") as refusal:
        server.first.solve(SMALL, method="guesswork")
    assert server.logged(event="job ended", job=job_id(refusal.value), code="INVALID_ARGUMENT")
    hasty = server.connect(TOKENS["second"], timeout=1)
    with pytest.raises(TimeoutError):
        hasty.solve(CYCLE, **ENDLESS)
    (call,) = server.logged(event="call", code="DEADLINE_EXCEEDED")
    assert server.logged(event="job ended", job=call["job"], code="DEADLINE_EXCEEDED")
    with server.first.sweep(LARGE, "size", WEIGHTS) as sweep:
        next(sweep)
    assert server.logged(event="job ended", code="CANCELLED")


def test_ready_means_that_a_worker_is_alive(server):
    assert fetch(server.metrics, "/readyz") == (200, "ok")
    with worker_held(server.first):
        assert fetch(server.metrics, "/readyz") == (200, "ok")
    dead = server.process.children()
    for worker in dead:
        worker.kill()
    # The replacements are kept from starting.
    until(lambda: len(set(server.process.children()) - set(dead)) == len(dead))
    for worker in (new := server.process.children()):
        worker.suspend()
    try:
        until(lambda: fetch(server.metrics, "/readyz") == (503, "no worker"))
        assert fetch(server.metrics, "/healthz") == (200, "ok")
        assert command(server, "first", "serve", "--check", "--listen", server.address).exit_code
    finally:
        for worker in new:
            worker.resume()
    until(lambda: fetch(server.metrics, "/readyz") == (200, "ok"))


@pytest.mark.filterwarnings("ignore::lsqfront.errors.SweepWarning")
def test_the_server_s_time_limit_ends_a_job_even_if_its_worker_is_deaf(tmp_path):
    with SharedServer(tmp_path, "--workers", 1, "--max-job-seconds", 1.5) as server:
        for options in ({}, {"time_limit": 1000}):
            with pytest.raises(lf.SolveError, match=r"LIMIT.*--max-job-seconds") as stop:
                server.first.solve(CYCLE, **ENDLESS, **options)
            assert stop.value.solution.x.item() in (0, 1)
            assert server.logged(event="job reached a limit", job=job_id(stop.value))
        with pytest.raises(lf.SolveError, match="raise time_limit"):
            server.first.solve(CYCLE, **ENDLESS, time_limit=0.1)
        sweep = server.first.sweep(LARGE, "size", WEIGHTS, fixed={"fit": 2})
        points = [next(sweep)]
        for worker in server.process.children():
            worker.suspend()  # As in the middle of a factorisation.
        points += sweep
        assert sorted(point.weights["size"] for point in points) == list(WEIGHTS)
        last = points[-1]
        assert (last.status, last.x, last.weights["fit"]) == (lf.Status.LIMIT, None, 2)
        assert "--max-job-seconds" in last.message
        assert math.isnan(last.costs["fit"])
        with worker_held(server.first):  # The deaf worker has been replaced.
            pass


def test_the_size_of_a_job_is_known_before_it_is_decoded():
    stacked = rich_problem().terms["alpha"].A
    flight = lf.models.hovercraft([2, 5], [[1, 2], [3, 4]])
    operators = [stacked, *stacked.operators, np.ones((2, 5)), ops.Diagonal([1j, 2, 3])]
    operators += [term.A for term in flight.terms.values()]
    operators += [rows.C for rows in flight.constraints.values()]
    problems = [lf.Problem({"fit": lf.Term(operator)}) for operator in operators]
    problems += [lf.NonlinearProblem("a * b", {"a": 1, "b": np.ones((2, 3))})]
    problems += [lf.NonlinearProblem(np.sin, np.ones(7))]
    for problem in problems:
        assert inspection.unknowns(wire.encode(SolveRequest(problem)), {}) == problem.size
