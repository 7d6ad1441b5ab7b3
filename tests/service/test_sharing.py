"""No token keeps others from the workers, the small jobs' worker or the room for uploads."""

import asyncio
import hashlib
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import lsqfront as lf
from lsqfront.wire.chunks import ChunkView
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.fair_queue import FairQueue, Flow
from lsqfront_server.service.uploads import Uploads
from tests.servers import CYCLE, ENDLESS, Background, SharedServer, shared_server, until
from tests.service.test_faults import LARGE, SMALL, WEIGHTS, B, assert_each_point_once, worker_held

module_server, server = shared_server("--workers", 2, "--max-upload-mb", 32)
MEGABYTE = 1 << 20


def test_a_token_with_every_worker_gives_one_back_and_keeps_the_other(server):
    server.hog(server.first, 3)
    until(lambda: len(server.running("token-1")) == 2)
    assert server.second.solve(SMALL).x == pytest.approx([1, 2])
    sweep = server.second.sweep(LARGE, "size", WEIGHTS)
    assert_each_point_once(next(sweep), sweep)
    preempted = {record["job"] for record in server.logged(event="job preempted")}
    assert len(server.first.jobs()) == 3
    assert {job.id for job in server.running("token-1")} - preempted
    until(lambda: len(server.running("token-1")) == 2)


def test_a_function_that_does_not_return_is_preempted_and_ends_right(server):
    with worker_held(server.first), worker_held(server.first):
        np.testing.assert_allclose(server.second.solve(LARGE).x, B / 2)


def test_with_more_tokens_than_workers_they_take_turns(tmp_path):
    with SharedServer(tmp_path, "--workers", 1) as server:
        server.hog(server.first, 2)
        for weight in (1, 3):
            np.testing.assert_allclose(
                server.second.solve(LARGE, {"size": weight}).x, B / (1 + weight)
            )
        until(lambda: server.running("token-1"))


def test_a_nonlinear_sweep_takes_turns_too(tmp_path):
    problem = lf.NonlinearProblem(
        "exp(x) - 2", {"x": np.zeros(2000)}, terms={"size": lf.Term(lf.ops.Identity(2000))}
    )
    with SharedServer(tmp_path, "--workers", 1) as server:
        sweep = server.first.sweep(problem, "size", np.arange(1.0, 100_000), solutions=False)
        reading = Background(list, sweep)
        until(lambda: server.running("token-1"))
        np.testing.assert_allclose(server.second.solve(LARGE).x, B / 2)
        assert reading.is_alive()
        sweep.cancel()


def test_a_formula_with_many_unknowns_is_not_small(server):
    problem = lf.NonlinearProblem("x**3 - 2*x + 2", {"x": np.zeros(100_000)})
    with worker_held(server.first), worker_held(server.first):
        call = Background(server.first.solve, problem, **ENDLESS)
        (job,) = until(lambda: [job for job in server.first.jobs() if job.unknowns > 1])
        assert server.first.solve(SMALL).x == pytest.approx([1, 2])
        assert [j.worked for j in server.first.jobs() if j.id == job.id] == [0]
        server.first.cancel(job.id)
    assert isinstance(call.outcome(), lf.ServerError)


def test_a_job_that_proves_long_makes_way_for_a_small_one_of_the_same_token(server):
    with worker_held(server.first), worker_held(server.first):
        Background(server.first.solve, CYCLE, **ENDLESS)
        until(lambda: len(server.running("token-1")) == 3)
        assert server.first.solve(SMALL).x == pytest.approx([1, 2])
        assert [job.state for job in server.first.jobs()] == ["running", "running", "waiting"]


def test_a_function_may_call_the_server_for_a_small_job_that_proves_long(server):
    def residual(p):
        if not statuses:
            with pytest.raises(lf.SolveError) as stop:
                server.first.solve(CYCLE, **ENDLESS, time_limit=1)
            statuses.append(stop.value.solution.status)
        return p - 1

    statuses = []
    with worker_held(server.first):
        assert server.first.solve(lf.NonlinearProblem(residual, [0.0])).x == pytest.approx([1])
    assert statuses == [lf.Status.LIMIT]


@pytest.mark.parametrize(("who", "megabytes"), [("second", 12), ("second", 24), ("first", 12)])
def test_an_abandoned_sweep_gives_up_its_uploads_and_can_still_go_on(server, who, megabytes):
    random = np.random.default_rng([megabytes, len(who)])
    held, sent = (random.normal(size=size * MEGABYTE // 8) for size in (24, megabytes))
    identity = lf.ops.Identity(held.size)
    problem = lf.Problem({"fit": lf.Term(identity, held), "size": lf.Term(identity)})
    sweep = server.first.sweep(problem, "size", WEIGHTS[:6])
    weights = [next(sweep).weights["size"]]
    other = lf.Problem({"fit": lf.Term(lf.ops.Identity(sent.size), sent)})
    np.testing.assert_allclose(getattr(server, who).solve(other).x, sent)
    for worker in server.process.children():
        worker.kill()  # So that none has the problem.
    for point in sweep:
        weights.append(point.weights["size"])
        np.testing.assert_allclose(point.x[::997], held[::997] / (1 + weights[-1]))
    assert sorted(weights) == list(WEIGHTS[:6])


def test_unread_answers_are_dropped_and_computed_again(tmp_path):
    grid = lf.ops.GridDifferences((3000, 4000))  # With it, each answer is one cosine transform.
    problem = lf.Problem({"size": lf.Term(lf.ops.Identity(grid.shape[1])), "smooth": lf.Term(grid)})
    with SharedServer(tmp_path, "--workers", 1) as server:
        sweeps = [server.first.sweep(problem, "size", [1, 2, 3, 4]) for _ in range(5)]
        seen = [[next(sweep).weights["size"]] for sweep in sweeps]
        assert server.logged(event="job ended", code="RESOURCE_EXHAUSTED")
        seen[0] += [point.weights["size"] for point in sweeps[0]]
        assert sorted(seen[0]) == [1, 2, 3, 4]


async def upload(store, tenant, megabytes, stall=None):
    data = tenant.encode().ljust(megabytes * MEGABYTE)
    handle = hashlib.sha256(data).hexdigest()

    async def chunks():
        yield ChunkView(handle, len(data), 0, memoryview(data)[:1])
        if stall is not None:
            await stall.wait()
        yield ChunkView(handle, len(data), 1, memoryview(data)[1:])

    await store.receive(tenant, chunks())
    return handle


def test_a_waiting_job_keeps_its_uploads_up_to_its_token_s_share():
    async def scenario():
        store = Uploads(32 * MEGABYTE, 0)
        with ExitStack() as waiting:
            greedy = waiting.enter_context(store.using("a", [await upload(store, "a", 24)]))
            with pytest.raises(CallError, match="--max-upload-mb"):
                await upload(store, "b", 20)
            assert len(greedy) == 1
            modest = waiting.enter_context(store.using("b", [await upload(store, "b", 12)]))
            assert len(greedy) == 0
            with pytest.raises(CallError, match="--max-upload-mb"):
                await upload(store, "a", 24)
            assert len(modest) == 1

    asyncio.run(scenario())


def test_an_upload_displaces_an_abandoned_job_before_the_rest_of_its_own_problem():
    async def scenario():
        store = Uploads(32 * MEGABYTE, 32 * MEGABYTE)
        stored = await upload(store, "b", 5)
        with store.using("a", [await upload(store, "a", 24)]) as abandoned:
            abandoned.is_fetched = True
            assert store.missing("b", [stored, await upload(store, "b", 6)]) == []

    asyncio.run(scenario())


def test_a_problem_past_the_limit_is_refused_though_half_of_it_is_stored(server):
    gains, target = np.random.default_rng(1).uniform(1, 2, (2, 20 * MEGABYTE // 8))
    server.first.solve(lf.Problem({"fit": lf.Term(lf.ops.Identity(gains.size), gains)}))
    with pytest.raises(lf.ProblemError, match="--max-upload-mb"):
        server.first.solve(lf.Problem({"fit": lf.Term(lf.ops.Diagonal(gains), target)}))


def test_a_capped_token_is_kept_only_from_the_last_free_slot():
    async def scenario():
        queue, flow = FairQueue(slots=2, length=10), Flow("a", "", small=False)
        queue.cap("a", 0, 100)
        async with asyncio.timeout(0.5), queue.slot(flow):
            second = asyncio.create_task(queue.slot(flow).__aenter__())
            await asyncio.sleep(0)
            assert queue.held("a") == 1
            second.cancel()

    asyncio.run(scenario())


def test_an_upload_that_dawdles_past_its_share_is_told_to_come_back():
    async def scenario():
        store = Uploads(32 * MEGABYTE, 0)
        slow = asyncio.create_task(upload(store, "a", 30, stall=asyncio.Event()))
        await asyncio.sleep(0)
        assert store.missing("b", [await upload(store, "b", 12)]) == []
        with pytest.raises(CallError) as refusal:
            await slow
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        await upload(store, "a", 19)

    asyncio.run(scenario())


def test_a_free_slot_goes_to_the_token_that_holds_fewest():
    async def scenario():
        queue, running = FairQueue(slots=3, length=10), []

        async def job(tenant):
            async with queue.slot(Flow(tenant, "", small=False)):
                running.append((tenant, done := asyncio.Event()))
                await done.wait()

        jobs = [asyncio.create_task(job(tenant)) for tenant in "aaaab"]
        await asyncio.sleep(0.01)
        running[0][1].set()
        await asyncio.sleep(0.01)
        for task in jobs:
            task.cancel()
        return [tenant for tenant, _ in running]

    assert asyncio.run(scenario()) == list("aaab")


def test_a_token_that_overruns_the_express_slot_is_barred_while_others_use_it():
    async def scenario():
        queue, served = FairQueue(slots=0, length=10), []

        async def job(tenant, seconds):
            async with queue.slot(Flow(tenant, "", small=True)):
                served.append(tenant)
                await asyncio.sleep(0)
                queue.charge_express(tenant, seconds)

        jobs = [asyncio.create_task(job("a", 1.0)) for _ in range(2)]
        await asyncio.gather(*(job("b", 0.001) for _ in range(3)))
        assert served == list("abbb")
        assert list(queue.claims()) == ["a"]
        await asyncio.sleep(1.1)
        queue.grant()
        await asyncio.gather(*jobs)

    asyncio.run(scenario())
