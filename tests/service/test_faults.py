"""Queues, cancels, crashes and restarts, on servers of these tests' own."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest

import lsqfront as lf
from lsqfront import aio, wire
from lsqfront.launch import server_process
from lsqfront.remote import ServerError
from lsqfront.requests import SolveRequest
from lsqfront.v1.service_pb2_grpc import SolverServiceStub
from lsqfront_server.service.fair_queue import FairQueue, Flow
from tests.service.test_calls import shrinkage

FLAGS = ("--workers", "1", "--warm-up", "0")
B = np.arange(1.0, 100_001.0)
LARGE, SMALL = shrinkage(B), shrinkage([2.0, 4.0])
WEIGHTS = np.arange(1.0, 101.0)  # 80 MB of answers: more than all the buffers on the way hold.


@pytest.fixture(scope="module")
def server():
    with server_process(*FLAGS, "--queue", "1") as (address, process):
        yield address, psutil.Process(process.pid)


@pytest.fixture
def client(server):
    with lf.connect(server[0]) as solver:
        yield solver


def kill_workers(server):
    workers = server.children()
    for worker in workers:
        worker.kill()
    assert not psutil.wait_procs(workers, timeout=30)[1]


def assert_each_point_once(first, rest):
    seen = []
    for source in ([first], rest):
        for point in source:
            seen.append(point.weights["size"])
            np.testing.assert_allclose(point.x[::997], B[::997] / (1 + seen[-1]), rtol=1e-7)
    assert sorted(seen) == list(WEIGHTS)


@contextmanager
def worker_held(solver):
    """Occupies a worker with a function that does not return until the block ends."""
    called, released = threading.Event(), threading.Event()

    def residual(p):
        called.set()
        released.wait(60)
        return p - 1

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(solver.solve, lf.NonlinearProblem(residual, [0.0]))
        try:
            assert called.wait(60)
            yield
        finally:
            released.set()
        assert held.result().x == pytest.approx([1])


def test_a_small_solve_passes_a_long_job_and_a_full_queue_says_when_to_return(server, client):
    medium = shrinkage(B[:2000])
    request = wire.encode(SolveRequest(medium))
    with grpc.insecure_channel(server[0]) as channel, ThreadPoolExecutor(1) as thread:
        with worker_held(client):
            assert client.solve(SMALL).x == pytest.approx([1, 2])
            calls = [SolverServiceStub(channel).Solve(request) for _ in range(2)]
            ended = threading.Event()
            for call in calls:
                call.add_done_callback(lambda _: ended.set())
            assert ended.wait(60)
            refused, queued = sorted(calls, key=lambda call: not call.done())
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert int(dict(refused.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
            patient = thread.submit(client.solve, medium)
            assert next(queued).progress.stage == "queued"
        assert list(queued)[-1].solution.x.values[1] == pytest.approx(1)
        assert patient.result().x[1] == pytest.approx(1)


def test_a_silent_call_outlasts_five_keepalive_intervals(server, client):
    # A bare channel, because the client would hide a dropped connection by calling again.
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server[0], pings) as channel:
        with worker_held(client):
            call = SolverServiceStub(channel).Solve(wire.encode(SolveRequest(shrinkage(B[:2000]))))
            time.sleep(5.5)
            assert not call.done()
        assert list(call)[-1].solution.x.values[1] == pytest.approx(1)


def test_a_stalled_reader_holds_back_only_its_own_sweep(client):
    sweep = client.sweep(LARGE, "size", WEIGHTS)
    first = next(sweep)
    np.testing.assert_allclose(client.solve(shrinkage(-B)).x, -B / 2)
    assert_each_point_once(first, sweep)


def test_a_stalled_reader_of_a_function_s_sweep_holds_back_only_that(client):
    problem = lf.NonlinearProblem(lambda p: p - 6, [0.0], terms={"size": lf.Term([[1.0]])})
    sweep = client.sweep(problem, "size", [1, 2, 5])
    first = next(sweep)
    np.testing.assert_allclose(client.solve(LARGE).x, B / 2)
    points = {point.weights["size"]: point.x[0] for point in [first, *sweep]}
    assert points == pytest.approx({1: 3, 2: 2, 5: 1})


def test_a_waiting_sweep_is_cancelled_from_another_thread_or_task(server, client):
    async def scenario():
        async with aio.connect(server[0]) as solver:
            sweep = solver.sweep(LARGE, "size", WEIGHTS)
            reading = asyncio.ensure_future(anext(sweep, None))
            await asyncio.sleep(0.2)
            await sweep.cancel()
            return await reading

    with worker_held(client):
        sweep = client.sweep(LARGE, "size", WEIGHTS)
        threading.Timer(0.2, sweep.cancel).start()
        assert list(sweep) == []
        assert asyncio.run(scenario()) is None


def test_a_long_small_sweep_takes_turns_with_small_solves(client):
    seen = []
    with worker_held(client), ThreadPoolExecutor(1) as thread:
        sweep = client.sweep(SMALL, "size", np.arange(1, 50_000), solutions=False)
        seen.append(next(sweep))
        reading = thread.submit(seen.extend, sweep)
        assert client.solve(SMALL).x == pytest.approx([1, 2])
        assert not reading.done()
        sweep.cancel()
    assert len({point.weights["size"] for point in seen}) == len(seen)


def test_a_cancelled_sweep_frees_its_worker(client):
    with client.sweep(LARGE, "size", np.arange(1, 50_000), solutions=False) as sweep:
        next(sweep)
    np.testing.assert_allclose(client.solve(LARGE).x, B / 2)


def test_a_deadline_frees_a_worker_that_answers_nothing(server, client):
    client.solve(LARGE)
    workers = server[1].children()
    for worker in workers:
        worker.suspend()  # As deaf as one in the middle of a factorisation.
    with lf.connect(server[0], timeout=0.5) as hasty, pytest.raises(TimeoutError):
        hasty.solve(LARGE)
    np.testing.assert_allclose(client.solve(LARGE).x, B / 2)
    (express,) = [worker for worker in workers if worker.is_running()]
    express.resume()


def test_a_killed_worker_is_replaced_in_mid_sweep(server, client):
    sweep = client.sweep(LARGE, "size", WEIGHTS)
    first = next(sweep)
    kill_workers(server[1])
    assert_each_point_once(first, sweep)


def test_a_job_that_always_kills_its_worker_is_given_up(server, client):
    attempts = []

    def residual(p):
        attempts.append(kill_workers(server[1]))
        return p

    with pytest.raises(ServerError, match="died 3 times"):
        client.solve(lf.NonlinearProblem(residual, [1.0]))
    assert len(attempts) == 3
    assert client.solve(SMALL).x == pytest.approx([1, 2])


def test_a_sweep_outlives_a_killed_server_and_then_a_draining_one():
    with server_process(*FLAGS) as (address, process), lf.connect(address) as solver:
        sweep = solver.sweep(LARGE, "size", WEIGHTS)
        first = next(sweep)
        workers = psutil.Process(process.pid).children()
        process.kill()
        process.wait()
        _, left = psutil.wait_procs(workers, timeout=3)
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
        with server_process(*FLAGS, "--listen", address) as (_, successor):
            assert_each_point_once(first, sweep)
            sweep = solver.sweep(LARGE, "size", WEIGHTS)
            first = next(sweep)
            workers = psutil.Process(successor.pid).children()
            successor.terminate()
            assert_each_point_once(first, sweep)
            assert successor.wait(60) == 0
            assert not any(worker.is_running() for worker in workers)


def test_an_address_with_no_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        solver = lf.connect(address, reconnect=0.2)
        with solver, pytest.raises(ConnectionError, match=address):
            solver.solve(SMALL)


def test_tokens_take_turns_and_so_do_their_connections():
    served = []

    async def scenario():
        queue = FairQueue(slots=1, length=10)

        async def job(name):
            async with queue.slot(Flow(name[0], name, small=False)):
                served.append(name)
                await asyncio.sleep(0)

        await asyncio.gather(*map(job, ["a1", "a1", "a1", "a1", "a2", "b1", "b1"]))

    asyncio.run(scenario())
    assert served == ["a1", "a1", "b1", "a2", "b1", "a1", "a1"]
