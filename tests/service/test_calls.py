"""The service as its own clients, and clients made from the stubs alone, see it."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import scipy.sparse as sp
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import lsqfront as lf
from lsqfront import aio
from lsqfront.v1 import service_pb2 as pb
from lsqfront.v1.service_pb2_grpc import SolverServiceStub

IDENTITY = {"identity": {"size": 2}}
FIT = {"name": "fit", "a": IDENTITY, "b": {"values": [2, 4]}}
SIZE = {"name": "size", "a": IDENTITY}


def shrinkage(b):
    """x = b / (1 + weight of "size")."""
    identity = sp.eye_array(len(b))
    return lf.Problem({"fit": lf.Term(identity, b), "size": lf.Term(identity)})


def sparse_term(indptr, indices, data):
    arrays = {"indptr": indptr, "indices": indices, "data": data}
    matrix = {"columns": 2} | {name: {"values": values} for name, values in arrays.items()}
    return {"name": "fit", "a": {"matrix": {"sparse": matrix}}}


def nested(depth):
    return IDENTITY if depth == 0 else {"scaled": {"operator": nested(depth - 1), "factor": 1}}


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code().name, caught.value.details()


@pytest.fixture
def channel(server_address):
    with grpc.insecure_channel(server_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return SolverServiceStub(channel)


def test_health_and_reflection(channel):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    assert "lsqfront.v1.SolverService" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_sweep_in_plain_numbers(stub):
    axes = [{"term": "size", "weights": {"values": [1, 3]}}]
    events = stub.Sweep(pb.SweepRequest(problem={"terms": [FIT, SIZE]}, axes=axes))
    points = {e.solution.weights[1].value: list(e.solution.x.values) for e in events}
    assert points == {1: pytest.approx([1, 2]), 3: pytest.approx([0.5, 1])}


@pytest.mark.parametrize(
    ("terms", "weights", "complaint"),
    [
        ([sparse_term([0, 1, 2], [0, 2], [1, 1])], {}, "Term 'fit': The matrix has broken sparse"),
        ([sparse_term([0, 1, 2], [0, -1], [1, 1])], {}, "broken sparse indices"),
        ([sparse_term([0, 9, 0], [], [])], {}, "broken sparse indices"),
        ([sparse_term([], [], [])], {}, "broken sparse indices"),
        ([sparse_term([0, 1], [0.5], [1])], {}, "broken sparse indices"),
        ([sparse_term([0, 1], [0], [np.nan])], {}, "Term 'fit': The matrix holds NaN"),
        ([FIT | {"b": {"values": [1, 2, 3]}}], {}, "Term 'fit': b has shape (3,)"),
        ([FIT | {"b": {"values": [1], "scalar": True}}], {}, "an entry for each row"),
        ([FIT], {"fit": -1}, "cannot be negative"),
        ([FIT], {"smooth": 1}, "Unknown term 'smooth'"),
        ([FIT], {"é" * 50_000: 1}, "Unknown term"),
        ([FIT, FIT], {}, "used twice"),
        ([{"name": "fit"}], {}, "Term 'fit': The Term message needs a"),
        ([{"name": "fit", "a": {"identity": {"size": 10**12}}}], {}, "--max-unknowns"),
        ([{"name": "fit", "a": {"grid_differences": {"grid": [10**6] * 2}}}], {}, "--max-unknowns"),
        ([{"name": "fit", "a": nested(40)}], {}, "nested more than"),
        ([], {}, "at least one term"),
    ],
)
def test_bad_input_is_named_and_the_server_lives_on(stub, terms, weights, complaint):
    request = pb.SolveRequest(problem={"terms": terms}, weights=weights)
    code, details = failure(lambda: stub.Solve(request))
    assert code == "INVALID_ARGUMENT"
    assert complaint in details
    (event,) = stub.Solve(pb.SolveRequest(problem={"terms": [FIT]}))
    assert list(event.solution.x.values) == pytest.approx([2, 4])


def test_bytes_that_are_no_request(channel):
    call = channel.unary_stream("/lsqfront.v1.SolverService/Solve")
    assert failure(lambda: call(b"\xff\xff"))[0] == "INVALID_ARGUMENT"
    assert "needs a problem" in failure(lambda: call(b""))[1]


def test_a_problem_in_several_parts_is_not_mistaken_for_another(channel):
    def solved(*parts):
        request = b"".join(pb.SolveRequest(**part).SerializeToString() for part in parts)
        (reply,) = channel.unary_stream("/lsqfront.v1.SolverService/Solve")(request)
        return list(pb.SolveResponse.FromString(reply).solution.x.values)

    fit, size = ({"problem": {"terms": [term]}} for term in (FIT, SIZE))
    assert solved(fit, size) == pytest.approx([1, 2])
    # The other member of the oneof clears what came before it.
    assert solved(fit, {"nonlinear_problem": {}}, size) == [0, 0]


def test_an_upload_is_checked_against_its_hash_and_then_known(stub):
    data = np.array([6.0, 8.5]).tobytes()
    handle = hashlib.sha256(data).hexdigest()
    request = pb.SolveRequest(problem={"terms": [FIT | {"b": {"handle": handle}}]})

    def upload(data, size=16):
        chunk = {"handle": handle, "size": size, "data": data}
        return [stub.Upload(iter([pb.UploadRequest(chunk=chunk)]))]

    assert "SHA-256" in failure(lambda: upload(bytes(16)))[1]
    assert "in the middle" in failure(lambda: upload(data[:8]))[1]
    assert "--max-upload-mb" in failure(lambda: upload(data, size=1 << 60))[1]
    assert failure(lambda: stub.Solve(request))[0] == "NOT_FOUND"
    upload(data)
    assert stub.FindMissing(pb.FindMissingRequest(handles=[handle, "other"])).handles == ["other"]
    assert list(next(stub.Solve(request)).solution.x.values) == pytest.approx([6, 8.5])


def test_arrays_above_the_default_message_size_go_both_ways(solver):
    b = np.arange(600_000.0)
    x = solver.solve(shrinkage(b), x0=b[::-1]).x
    np.testing.assert_allclose(x, b / 2, rtol=1e-10)
    x[0] = 1  # The answer is the caller's to change.


def test_a_small_problem_that_keeps_coming_is_uploaded(remote, stub):
    A = np.random.default_rng(7).normal(size=(100, 30))
    problem = lf.Problem({"fit": lf.Term(A, A.sum(axis=1))})
    question = pb.FindMissingRequest(handles=[hashlib.sha256(A).hexdigest()])
    missing = []
    for _ in range(12):
        np.testing.assert_allclose(remote.solve(problem).x, 1)
        missing.append(len(stub.FindMissing(question).handles))
    assert (missing[0], missing[-1]) == (1, 0)


def test_threads_share_a_solver(remote):
    def solve(value):
        return remote.solve(shrinkage([value, 1.0])).x[0]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(solve, range(64))) == pytest.approx(np.arange(64) / 2)


def test_a_function_with_large_residuals_stays_with_the_client(remote):
    t = np.linspace(0, 1, 200_000)
    problem = lf.NonlinearProblem(
        lambda p: p[0] + p[1] * t - (1 + 2 * t),
        [0.0, 0.0],
        lambda p: sp.csr_array(np.column_stack([np.ones_like(t), t])),
    )
    np.testing.assert_allclose(remote.solve(problem).x, [1, 2], rtol=1e-7)


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), grpc.RpcError("mine")])
def test_a_function_s_exception_reaches_the_caller_as_it_is(remote, error):
    def residual(_):
        raise error

    with pytest.raises(type(error)) as caught:
        remote.solve(lf.NonlinearProblem(residual, [1.0]))
    assert caught.value is error


def test_an_asyncio_front_outlives_its_solver(server_address):
    gains = np.logspace(0, -4, 3000)
    b = gains**1.3 + 1e-2 * np.random.default_rng(0).standard_normal(3000)
    terms = {"fit": lf.Term(sp.diags_array(gains), b), "size": lf.Term(sp.eye_array(3000))}

    async def scenario():
        async with aio.connect(server_address) as solver:
            sweep = solver.sweep(lf.Problem(terms), "size", np.logspace(-7, 0, 15))
            assert len([point async for point in sweep]) == 15
        front = await sweep.front()
        assert len(front) == 15 and front.knee.x is None
        assert await sweep.front() is front

    asyncio.run(scenario())


def test_the_asyncio_client(server_address):
    b = np.arange(1.0, 50_001.0)
    problem = shrinkage(b)

    async def scenario():
        async with aio.connect(server_address) as solver:
            first, second, root = await asyncio.gather(
                solver.solve(problem),
                solver.choose(shrinkage([3.0, 4.0]), "size", lf.Budget("size", 1.0)),
                solver.solve(lf.NonlinearProblem(lambda p: p**2 - 9, [1.0])),
            )
            np.testing.assert_allclose(first.x, b / 2)
            np.testing.assert_allclose(second.x, [0.6, 0.8], rtol=1e-5)
            np.testing.assert_allclose(root.x, [3])
            sweep = solver.sweep(problem, "size", [3, 1, 7])
            async for point in sweep:
                np.testing.assert_allclose(point.x, b / (1 + point.weights["size"]))
            assert list((await sweep.front()).weights["size"]) == [1, 3, 7]
            async with solver.sweep(problem, "size", np.arange(1, 500)) as sweep:
                await anext(sweep)
            assert len((await sweep.front()).weights["size"]) == 1
            with pytest.raises(lf.ProblemError, match="Unknown method"):
                await solver.solve(problem, method="guess")

    asyncio.run(scenario())
