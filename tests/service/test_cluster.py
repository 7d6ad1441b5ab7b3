"""`lsqfront serve --scheduler`, on a real scheduler with two workers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import lsqfront as lf
from lsqfront.launch import server_process
from lsqfront_server.service.command import main
from lsqfront_server.service.fair_queue import FairQueue, Flow
from stress.metrics import Metrics
from tests.dask_cluster import DaskCluster
from tests.servers import fetch, until
from tests.service.test_calls import shrinkage
from tests.service.test_faults import LARGE, WEIGHTS, B, assert_each_point_once, worker_held
from tests.service.test_limits import assert_no_time_is_regained

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.start_scheduler()
        cluster.add_worker()
        cluster.add_worker()
        flags = "--scheduler", cluster.address, "--workers", "2", "--warm-up", "0"
        cluster.metrics = Metrics()
        flags += "--metrics", cluster.metrics.address
        with server_process(*flags) as (cluster.front, cluster.server):
            yield cluster


@pytest.fixture
def client(cluster):
    with lf.connect(cluster.front, timeout=120) as solver:
        yield solver


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_small_and_large_solves_are_right(client):
    assert client.solve(shrinkage([2.0, 4.0])).x == pytest.approx([1, 2])
    np.testing.assert_allclose(client.solve(LARGE, {"size": 3}).x, B / 4)
    limited = shrinkage([6.0, 8.0]).extended(constraints={"disc": lf.NormLimit(np.eye(2), 1)})
    assert client.solve(limited).x == pytest.approx([0.6, 0.8])


def test_the_shares_of_a_sweep_keep_the_loss_and_its_groups(client):
    pairs = np.random.default_rng(0).normal(size=(1000, 2))
    identity, lengths = lf.ops.Identity(2000), np.linalg.norm(pairs, axis=1)
    size = lf.Term(identity, loss="l1", groups=np.arange(2000) // 2)
    problem = lf.Problem({"fit": lf.Term(identity, pairs.ravel()), "size": size})
    front = client.sweep(problem, "size", np.linspace(0.5, 4, 8)).front()
    expected = [np.maximum(lengths - w / 2, 0).sum() for w in front.weights["size"]]
    np.testing.assert_allclose(front.costs["size"], expected, rtol=1e-4)


def test_a_sweep_is_split_into_a_range_for_each_worker(cluster, client):
    frozen = cluster.solvers()[0]
    frozen.suspend()
    try:
        sweep = client.sweep(shrinkage(B[:2000]), "size", WEIGHTS)
        early = sorted(next(sweep).weights["size"] for _ in range(50))
    finally:
        frozen.resume()
    late = sorted(point.weights["size"] for point in sweep)
    assert sorted([early, late]) == [list(WEIGHTS[:50]), list(WEIGHTS[50:])]


def test_data_goes_once_to_the_server_and_once_to_each_worker(cluster, client):
    def moved():
        return np.array([cluster.metrics.counter(f"{k}_bytes") for k in ("uploaded", "fetched")])

    b, identity = -B, lf.ops.Identity(B.size)
    problem, before = lf.Problem({"fit": lf.Term(identity, b), "size": lf.Term(identity)}), moved()
    for scale in (1, 2):
        front = client.sweep(problem, "size", scale * WEIGHTS[:32], solutions=False).front()
        assert len(front) == 32
    np.testing.assert_allclose(client.solve(problem).x, b / 2)
    assert list(moved() - before) == [b.nbytes, 2 * b.nbytes]


def test_new_data_returns_to_the_worker_that_has_the_structure(cluster, client):
    scales = np.linspace(1, 2, B.size)
    problem = lf.Problem({"fit": lf.Term(lf.ops.Diagonal(scales), B)})
    with worker_held(client):  # So the problem goes to the worker that is not the first choice.
        client.solve(problem)
    until(lambda: not client.jobs())
    before = cluster.metrics.counter("fetched_bytes")
    np.testing.assert_allclose(client.solve(problem.with_data({"fit": 7 * B})).x, 7 * B / scales)
    assert cluster.metrics.counter("fetched_bytes") - before == B.nbytes


def test_a_split_grid_keeps_repeated_weights(client):
    axes = {"fit": [1, 2, 2, 3], "size": np.arange(1.0, 10.0)}
    seen = []
    for point in client.sweep(shrinkage(B[:2000]), axes):
        seen.append((fit := point.weights["fit"], size := point.weights["size"]))
        np.testing.assert_allclose(point.x, B[:2000] * fit / (fit + size), rtol=1e-7)
    assert sorted(seen) == sorted((fit, size) for fit in axes["fit"] for size in axes["size"])


@pytest.mark.filterwarnings("ignore::lsqfront.errors.SweepWarning")
def test_the_ranges_of_a_sweep_share_one_time_limit(client):
    assert_no_time_is_regained(client, lambda: client.solve(LARGE))


def test_a_multistart_is_merged_from_both_workers(client):
    problem = lf.NonlinearProblem("a**2 - 4", {"a": 1.0}, region=(-5, 5))
    minima = client.solve(problem, starts=16).minima
    assert sorted(minimum.x.item() for minimum in minima) == pytest.approx([-2, 2])
    assert sum(minimum.starts for minimum in minima) == 16


def test_a_bad_request_is_explained(client):
    with pytest.raises(lf.ProblemError, match="guesswork"):
        list(client.sweep(LARGE, "size", WEIGHTS, method="guesswork"))


def test_a_function_stays_with_the_client(client):
    problem = lf.NonlinearProblem(lambda p: p**2 - 9, [1.0])
    assert client.solve(problem).x == pytest.approx([3])


def test_a_stalled_reader_gives_up_the_workers_and_misses_nothing(client):
    sweep = client.sweep(LARGE, "size", WEIGHTS)
    first = next(sweep)
    with worker_held(client), worker_held(client):
        pass
    assert_each_point_once(first, sweep)


def test_cancelling_frees_both_workers(client):
    with client.sweep(LARGE, "size", np.arange(1.0, 20_000.0)) as sweep:
        next(sweep)
    meeting = threading.Barrier(2, timeout=60)

    def solve(target):
        waits = [meeting.wait]

        def residual(p):
            if waits:
                waits.pop()()
            return p - target

        return client.solve(lf.NonlinearProblem(residual, [0.0])).x[0]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(solve, [1, 2])) == pytest.approx([1, 2])


def test_a_solver_that_cannot_hear_a_cancel_is_killed(cluster, client):
    with client.sweep(LARGE, "size", np.arange(1.0, 20_000.0)) as sweep:
        next(sweep)
        deaf = cluster.solvers()
        for solver in deaf:
            solver.suspend()  # As in a long factorisation.
    until(lambda: all(map(has_ended, deaf)))
    with worker_held(client), worker_held(client):
        assert len(cluster.solvers()) == 2


def test_a_crashed_solver_is_replaced_and_its_points_are_redone(cluster, client):
    sweep = client.sweep(LARGE, "size", WEIGHTS)
    first = next(sweep)
    crashed = cluster.solvers()[0]
    crashed.kill()
    assert_each_point_once(first, sweep)
    until(lambda: len(set(cluster.solvers()) - {crashed}) == 2)


def test_a_killed_dask_worker_loses_no_point_and_a_new_one_is_used(cluster, client):
    sweep = client.sweep(LARGE, "size", WEIGHTS)
    first = next(sweep)
    victim = cluster.workers.pop()
    (orphan,) = victim.children()
    victim.kill()
    cluster.add_worker()
    assert_each_point_once(first, sweep)
    until(lambda: has_ended(orphan))
    with worker_held(client), worker_held(client):
        assert len(cluster.solvers()) == 2


def test_the_server_finds_a_restarted_scheduler_and_its_workers(cluster, client):
    cluster.scheduler.kill()
    cluster.scheduler.wait()
    for worker in cluster.workers:
        worker.kill()
    cluster.workers.clear()
    until(lambda: fetch(cluster.metrics.address, "/readyz") == (503, "no worker"))
    assert fetch(cluster.metrics.address, "/healthz")[0] == 200
    assert CliRunner().invoke(main, ["--check", "--listen", cluster.front]).exit_code == 1
    assert client.solve(shrinkage([2.0, 4.0])).x == pytest.approx([1, 2])
    cluster.start_scheduler(port=cluster.address.rpartition(":")[2])
    cluster.add_worker()
    np.testing.assert_allclose(client.solve(LARGE).x, B / 2)
    until(lambda: fetch(cluster.metrics.address, "/readyz")[0] == 200)


def test_a_killed_server_leaves_no_solver_on_the_cluster(cluster):
    assert cluster.solvers()
    cluster.server.kill()
    until(lambda: not cluster.solvers())
    assert not any(map(has_ended, cluster.workers))


def test_the_queue_follows_the_number_of_workers():
    async def scenario():
        queue, flow, running = FairQueue(2, 10), Flow("", "", False), []

        async def job():
            async with queue.slot(flow):
                running.append(done := asyncio.Event())
                await done.wait()

        async def started():
            for _ in range(10):
                await asyncio.sleep(0)
            return len(running)

        jobs = [asyncio.create_task(job()) for _ in range(5)]
        assert await started() == 2
        queue.resize(1)
        running[0].set()
        assert await started() == 2
        queue.resize(3)
        assert await started() == 4
        for task in jobs:
            task.cancel()

    asyncio.run(scenario())
