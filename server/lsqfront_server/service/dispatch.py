"""Carries an order through the queue and the executor, over as many attempts as it takes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing

import grpc
import structlog

from lsqfront.errors import ProblemError
from lsqfront_server.service import metrics, shares
from lsqfront_server.service.errors import CallError, LimitError
from lsqfront_server.service.executor import Executor
from lsqfront_server.service.jobs import OUT_OF_TIME, Frame, Job, Kind, WorkerLostError, with_id
from lsqfront_server.service.order import Order
from lsqfront_server.service.registry import Record, Registry
from lsqfront_server.service.relay import Attempt, Run
from lsqfront_server.service.supervisor import Supervisor
from lsqfront_server.service.turns import Turns
from lsqfront_server.service.unanswered import limit_frames

WATCH_SECONDS = 0.015
"""Well under the time that a small job may take."""

log = structlog.get_logger()


class Dispatcher:
    def __init__(self, executor: Executor, turns: Turns, max_seconds: float) -> None:
        self.registry = Registry()
        self._executor, self._turns, self._max_seconds = executor, turns, max_seconds
        self._supervisor = Supervisor(turns, max_seconds)
        self._attempts: dict[Run, Attempt] = {}
        self._alarm: asyncio.TimerHandle | None = None

    async def serve(self, order: Order, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Writes the order's responses. Cancelling this frees the worker."""
        with self._turns.admitted(order.lane), self.registry.started(order, self._work) as record:
            self._set_alarm()
            while (message := await order.outbox.take()) is not None:
                await write(message)
            if record.error is not None:
                raise record.error

    async def _work(self, record: Record) -> None:
        order = record.order
        try:
            await self._complete_all(record)
        except LimitError as limit:
            if order.job.method == "Explain":  # It has no solution whose status could say so.
                raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, str(limit)) from None
            order.limit = with_id(str(limit), order.job.id)
            for frame in limit_frames(order, order.limit):
                await order.outbox.put(frame)
                await asyncio.sleep(0)  # There may be thousands, and other calls are waiting.

    async def _complete_all(self, record: Record) -> None:
        order = record.order
        jobs = self._jobs(order)
        is_multistart = len(jobs) > 1 and order.job.method == "Solve"
        answers: list[list[Frame]] = [[] for _ in jobs]
        # Its uploads may be gone by the time that the shares are merged.
        outline = await asyncio.to_thread(shares.outline, order) if is_multistart else None
        for job, kept in zip(jobs, answers, strict=True):
            record.runs.append(Run(order, job, kept if is_multistart else None))
        if len(jobs) == 1:
            await self._complete(record.runs[0])
            return
        try:
            async with asyncio.TaskGroup() as group:
                for run in record.runs:
                    group.create_task(self._complete(run))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if outline is not None:
            await order.outbox.put(*await asyncio.to_thread(shares.merged, order, outline, answers))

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
                        return _require_done(outcome, run.order)
                    if run.worked > self._supervisor.last_second:
                        raise LimitError(OUT_OF_TIME)
                    metrics.PAUSES.inc()
                await run.caught_up()

    async def _attempt(self, run: Run) -> Frame:
        async with self._turns.turn(run.lane, run.lost, run.rests_until) as express:
            job = run.remainder(self._max_seconds)
            try:
                async with self._executor.run(job, run.order.arrays, express) as worker:
                    self._attempts[run] = Attempt(run, worker, express)
                    return await run.relay(self._attempts[run])
            finally:
                if (attempt := self._attempts.pop(run, None)) and express:
                    self._turns.charge_express(run.lane.tenant, time.monotonic() - attempt.began)

    def _set_alarm(self) -> None:
        if self._alarm is None and self.registry:
            self._alarm = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        self._alarm = None
        self._set_alarm()
        self._supervisor.look(self._attempts.values())
        self.registry.bound_unread_answers()


def _require_done(outcome: Frame, order: Order) -> None:
    text = outcome.body.decode()
    if outcome.kind is Kind.REFUSED:
        raise ProblemError(text)
    if outcome.kind is Kind.LIMIT:
        raise LimitError(text)
    if outcome.kind is Kind.FAILED:
        log.error("job failed", job=order.job.id, traceback=text)
        raise CallError(grpc.StatusCode.INTERNAL, f"The job failed: {text.splitlines()[-1]}")
