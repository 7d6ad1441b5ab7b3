"""Clients and servers of different versions."""

import io
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest

import lsqfront as lf
from lsqfront import wire
from lsqfront.launch import running_server
from lsqfront.remote.endpoint import SERVICE, Endpoint, Stubs
from lsqfront.requests import Axis, SolveRequest, SweepRequest
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import as_first_field
from tests.service.test_faults import SMALL
from tests.service.test_wire import rich_problem

RELEASE = "7a8343f"
NEWER_FIELD = b"\xb8\x06\x01"  # Number 103, with the value 1.

OLD_PROGRAM = """
import asyncio, sys
import numpy as np
import lsqfront as lf
from lsqfront import aio

assert lf.__file__.startswith(sys.argv[2]), lf.__file__
b = np.arange(1.0, 100_001.0)
identity = lf.ops.Identity(b.size)
large = lf.Problem({"fit": lf.Term(identity, b), "size": lf.Term(identity)})
line = lf.Problem({"fit": lf.Term([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 2, 5])})
with lf.connect(sys.argv[1]) as solver:
    assert np.allclose(solver.solve(line, standard_errors=True).x, 1.1)
    reports = []
    for point in solver.sweep(large, "size", [0, 1, 3], progress=reports.append):
        assert np.allclose(point.x, b / (1 + point.weights["size"]))
    smooth = lf.models.smooth([0.0, 8.0, 0.0], order=1)
    assert len(solver.sweep(smooth, "smooth").front()) > 5
    assert np.allclose(solver.choose(smooth, "smooth", lf.Budget("fit", 24)).x, [2, 4, 2])
    assert solver.solve(lf.models.hovercraft([2, 5], [[1, 2], [3, 4]])).status.ok
    assert np.allclose(solver.solve(lf.NonlinearProblem(lambda p: p**2 - 9, [1.0])).x, 3)
    roots = lf.NonlinearProblem("a**2 - 4", {"a": 1.0}, region=(-5, 5))
    assert len(solver.solve(roots, starts=8).minima) == 2
    try:
        solver.solve(line, method="guesswork")
    except lf.ProblemError as error:
        assert "guesswork" in str(error)
    else:
        raise AssertionError("An unknown method was accepted.")


async def main():
    async with aio.connect(sys.argv[1]) as solver:
        assert np.allclose((await solver.solve(large)).x, b / 2)


asyncio.run(main())
"""


def unpack_release(tmp_path, *folders):
    command = ["git", "archive", RELEASE, *folders]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history back to {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(tmp_path)


def test_the_released_client_works_with_this_server(server_address, tmp_path):
    unpack_release(tmp_path, "client/lsqfront")
    client = tmp_path / "client"
    program = [sys.executable, "-c", OLD_PROGRAM, server_address, str(client)]
    subprocess.run(program, cwd=client, check=True, timeout=200)


def test_the_released_server_solves_squares_and_no_more(tmp_path, monkeypatch):
    unpack_release(tmp_path, "client/lsqfront", "server/lsqfront_server")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'client'}{os.pathsep}{tmp_path / 'server'}")
    mean = lf.Problem({"fit": lf.Term(np.ones((3, 1)), [1, 2, 9])})
    median = mean.extended({"fit": replace(mean.terms["fit"], loss="l1")})
    capped = mean.extended(constraints={"cap": lf.Inequality(np.eye(1), upper=1)})
    with running_server("--workers", "1", "--warm-up", "0") as address, lf.connect(address) as old:
        assert old.solve(mean).x == pytest.approx([4])
        for problem in (median, capped):
            with pytest.raises(lf.ServerError, match="knows no losses"):
                old.solve(problem)
            with pytest.raises(lf.ServerError, match="knows no losses"):
                next(old.sweep(problem, "fit", [1]))


def test_a_squared_term_has_no_field_that_an_older_server_would_refuse():
    (term,) = wire.encode(lf.Problem({"fit": lf.Term(np.eye(2), [1, 2])})).terms
    assert [field.name for field, _ in term.ListFields()] == ["name", "a", "b", "weight"]


@pytest.fixture
def stubs(server_address):
    with Endpoint(server_address).open(grpc) as channel:
        yield Stubs(channel)


def assert_refused(call, message_name):
    with pytest.raises(grpc.RpcError) as refusal:
        list(call())
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    details = refusal.value.details()
    assert f"Field 103 of the message {message_name} " in details
    assert details.count(f"lsqfront {lf.__version__}") == 2


def parts(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                yield from parts(part)


def test_an_unknown_field_is_refused_at_any_depth(stubs):
    request = wire.encode(SweepRequest(rich_problem(), (Axis("alpha", [1]),)))
    request.delivery.raw_bytes = True
    for part in list(parts(request)):
        part.MergeFromString(NEWER_FIELD)
        serialized = request.SerializeToString()
        assert_refused(lambda s=serialized: stubs.streams["Sweep"](s), type(part).__name__)
        part.DiscardUnknownFields()


def test_every_call_refuses_an_unknown_field(stubs):
    solve = wire.encode(SolveRequest(SMALL))
    once = as_first_field(solve.SerializeToString())
    assert_refused(lambda: stubs.solve_once(once + NEWER_FIELD), "SolveOnceRequest")
    assert_refused(lambda: stubs.find_missing(NEWER_FIELD), "FindMissingRequest")
    assert_refused(lambda: stubs.list_jobs(NEWER_FIELD), "ListJobsRequest")
    assert_refused(lambda: stubs.upload(iter([NEWER_FIELD])), "UploadRequest")
    assert_refused(lambda: stubs.exchange(iter([NEWER_FIELD])), "ExchangeRequest")
    chunk = pb.UploadRequest()
    chunk.chunk.MergeFromString(NEWER_FIELD)
    assert_refused(lambda: stubs.upload(iter([chunk.SerializeToString()])), "Chunk")
    opening = pb.ExchangeRequest(solve=wire.encode(SolveRequest(lf.NonlinearProblem(np.sin, [1]))))
    answer = pb.ExchangeRequest(evaluation={"dense": {"shape": [1, 1], "values": [1]}})
    answer.evaluation.MergeFromString(NEWER_FIELD)
    messages = [opening.SerializeToString(), answer.SerializeToString()]
    assert_refused(lambda: stubs.exchange(iter(messages)), "Evaluation")


def test_a_client_explains_a_status_and_a_missing_call_that_it_does_not_expect():
    answer = pb.SolveOnceResponse(solution={"status": 42, "message": "Unbounded."})
    answer.solution.x.values.extend([1, 2])
    answer.solution.MergeFromString(NEWER_FIELD)
    solve_once = grpc.unary_unary_rpc_method_handler(lambda *_: answer.SerializeToString())
    handler = grpc.method_handlers_generic_handler(SERVICE, {"SolveOnce": solve_once})
    other = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}"
    other.start()
    try:
        with lf.connect(address) as solver:
            with pytest.raises(lf.SolveError, match=r"status 42.*upgrade.*Unbounded") as failure:
                solver.solve(SMALL)
            assert failure.value.solution.x.tolist() == [1, 2]
            with pytest.raises(lf.ServerError, match="older than this client"):
                solver.jobs()
    finally:
        other.stop(0)
