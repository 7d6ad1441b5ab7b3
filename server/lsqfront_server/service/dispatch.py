"""Carries an order through the queue and the executor, over as many attempts as it takes.

A sweep gives up its worker when another job is waiting and either its reader has stalled or its
time is up. It then queues again for the points that are left, just as it does after a crash.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing

import grpc
import structlog

from lsqfront.errors import ProblemError
from lsqfront_server.service import metrics, shares
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.executor import Executor
from lsqfront_server.service.jobs import Frame, Job, Kind, WorkerLostError
from lsqfront_server.service.order import Order
from lsqfront_server.service.outbox import Outbox
from lsqfront_server.service.relay import Run
from lsqfront_server.service.seat import Worker
from lsqfront_server.service.turns import Turns

TURN_SECONDS = {True: 0.1, False: 10.0}
"""How long a sweep keeps a slot that is wanted: the express one, and any other."""
WATCH_SECONDS = 0.1

log = structlog.get_logger()


class Dispatcher:
    def __init__(self, executor: Executor, turns: Turns) -> None:
        self._executor, self._turns = executor, turns
        self._working: set[asyncio.Task[None]] = set()
        self._alarms: dict[Run, asyncio.TimerHandle] = {}

    async def serve(self, order: Order, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Writes the order's responses. Cancelling this frees the worker."""
        with self._turns.admitted(order.lane):
            outbox = Outbox()
            work = asyncio.create_task(self._work(order, outbox))
            self._working.add(work)  # It may outlive the call, while its worker stops.
            work.add_done_callback(self._forget)
            try:
                while (message := await outbox.take()) is not None:
                    await write(message)
                await work
            finally:
                work.cancel()

    def _forget(self, work: asyncio.Task[None]) -> None:
        self._working.discard(work)
        if not work.cancelled():
            work.exception()  # Marks it as seen, in case the client has left.

    async def _work(self, order: Order, outbox: Outbox) -> None:
        try:
            jobs = self._jobs(order)
            if len(jobs) == 1:
                await self._complete(Run(order, order.job, outbox))
                return
            is_multistart = order.job.method == "Solve"
            answers: list[list[Frame]] = [[] for _ in jobs]
            try:
                async with asyncio.TaskGroup() as group:
                    for job, kept in zip(jobs, answers, strict=True):
                        run = Run(order, job, outbox, kept if is_multistart else None)
                        group.create_task(self._complete(run))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            if is_multistart:
                await outbox.put(*await asyncio.to_thread(shares.merged, order, answers))
        finally:
            outbox.close()

    def _jobs(self, order: Order) -> list[Job]:
        if order.can_take_turns and self._executor.splits_sweeps:
            return shares.of_sweep(order, self._turns.idle)
        return shares.of_multistart(order, self._executor.slots)

    async def _complete(self, run: Run) -> None:
        with closing(run):
            while True:
                try:
                    outcome = await self._attempt(run)
                except WorkerLostError:
                    run.note_crash()
                else:
                    if outcome.kind is not Kind.STOPPED:
                        return _require_done(outcome)
                    metrics.PAUSES.inc()
                await run.caught_up()

    async def _attempt(self, run: Run) -> Frame:
        async with (
            self._turns.turn(run.order.lane) as express,
            self._executor.run(run.remainder(), run.order.arrays, express) as worker,
        ):
            self._watch(run, worker, express)
            try:
                return await run.relay(worker)
            finally:
                self._alarms.pop(run).cancel()

    def _watch(self, run: Run, worker: Worker, express: bool) -> None:
        """Looks from time to time whether to pause the run. A timer costs less than a task."""
        is_wanted = run in self._alarms and self._turns.wanted(express)
        if is_wanted and run.should_yield(TURN_SECONDS[express]):
            run.pause(worker)
        else:
            later = asyncio.get_running_loop().call_later
            self._alarms[run] = later(WATCH_SECONDS, self._watch, run, worker, express)


def _require_done(outcome: Frame) -> None:
    text = outcome.body.decode()
    if outcome.kind is Kind.REFUSED:
        raise ProblemError(text)
    if outcome.kind is Kind.FAILED:
        log.error("job failed", traceback=text)
        raise CallError(grpc.StatusCode.INTERNAL, f"The job failed: {text.splitlines()[-1]}")
