"""What the server adds to a small solve: one at a time, and many at once."""

import asyncio
import time

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed
from lsqfront import aio

UNKNOWNS = 100
CLIENTS = 16


def ridge(seed):
    """A dense ridge problem, and its answer at a weight by NumPy's SVD solver."""
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(2 * UNKNOWNS, UNKNOWNS)), rng.normal(size=2 * UNKNOWNS)
    problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(lf.ops.Identity(UNKNOWNS))})
    stacked = np.vstack([A, np.eye(UNKNOWNS)]), np.concatenate([b, np.zeros(UNKNOWNS)])
    return problem, np.linalg.lstsq(*stacked)[0]


def small_solves(solver, count=300):
    """Every solve is of a problem that neither side has seen."""
    cases = [ridge(seed) for seed in range(count + 1)]

    def measure(backend):
        backend.solve(cases[0][0])
        seconds, answers = timed(lambda: [backend.solve(problem).x for problem, _ in cases[1:]])
        pairs = zip(answers, cases[1:], strict=True)
        return seconds / count, max(relative_error(x, right) for x, (_, right) in pairs)

    ours, our_error = measure(solver)
    with lf.local() as local:
        peer, peer_error = measure(local)
    work = f"One solve of {UNKNOWNS} unknowns, dense"
    yield Row(work, "the same by lf.local()", ours, peer, our_error, peer_error, must=1 / 3)


def concurrent_small_solves(solver, count=1600):
    """Both kinds of call come from one asyncio process, with the same number in flight."""
    cases = [ridge(seed) for seed in range(count + CLIENTS)]
    answers = {}

    async def seconds_each(call):
        async def client(first):
            for index in range(CLIENTS + first, CLIENTS + count, CLIENTS):
                await call(index)

        await asyncio.gather(*map(call, range(CLIENTS)))
        start = time.perf_counter()
        await asyncio.gather(*map(client, range(CLIENTS)))
        return (time.perf_counter() - start) / count

    async def measure():
        async with (
            aio.connect(solver.address) as ours,
            grpc.aio.insecure_channel(solver.address) as bare,
        ):
            check, empty = health_pb2_grpc.HealthStub(bare).Check, health_pb2.HealthCheckRequest()

            async def solve(index):
                answers[index] = (await ours.solve(cases[index][0])).x

            async def ask_nothing(_):
                await check(empty)

            return await seconds_each(solve), await seconds_each(ask_nothing)

    ours, peer = asyncio.run(measure())
    error = max(relative_error(x, cases[index][1]) for index, x in answers.items())
    work = f"Solves of {UNKNOWNS} unknowns, {CLIENTS} at once, per solve"
    note = f"{1 / ours:.0f} solves and {1 / peer:.0f} empty calls a second"
    yield Row(work, "empty gRPC calls", ours, peer, error, must=0.1, note=note)


CASES = {"small-solves": small_solves, "concurrent-small-solves": concurrent_small_solves}
