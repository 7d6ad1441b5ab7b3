"""Carries a request through the queue and the executor, over as many attempts as it takes."""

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
from lsqfront_server.service.fair_queue import FairQueue
from lsqfront_server.service.jobs import OUT_OF_TIME, Frame, Job, Kind, WorkerLostError, with_id
from lsqfront_server.service.preemption import Preemptor
from lsqfront_server.service.registry import Record, Registry
from lsqfront_server.service.relay import Attempt, Run
from lsqfront_server.service.unsolved import limit_frames
from lsqfront_server.service.validation import ValidatedRequest

WATCH_SECONDS = 0.015
"""Well under the time that a small job may take."""

log = structlog.get_logger()


class Dispatcher:
    def __init__(self, executor: Executor, queue: FairQueue, max_seconds: float) -> None:
        self.registry = Registry()
        self._executor, self._queue, self._max_seconds = executor, queue, max_seconds
        self._preemptor = Preemptor(queue, max_seconds)
        self._attempts: dict[Run, Attempt] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def serve(
        self, validated: ValidatedRequest, write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Writes the request's responses. Cancelling this frees the worker."""
        with (
            self._queue.admitted(validated.flow),
            self.registry.started(validated, self._work) as record,
        ):
            self._set_timer()
            while (message := await validated.outbox.take()) is not None:
                await write(message)
            if record.error is not None:
                raise record.error

    async def _work(self, record: Record) -> None:
        validated = record.validated
        try:
            await self._complete_all(record)
        except LimitError as limit:
            if validated.job.method == "Explain":  # It has no solution whose status could say so.
                raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, str(limit)) from None
            validated.limit = with_id(str(limit), validated.job.id)
            for frame in limit_frames(validated, validated.limit):
                await validated.outbox.put(frame)
                await asyncio.sleep(0)  # There may be thousands, and other calls are waiting.

    async def _complete_all(self, record: Record) -> None:
        validated = record.validated
        jobs = self._jobs(validated)
        is_multistart = len(jobs) > 1 and validated.job.method == "Solve"
        answers: list[list[Frame]] = [[] for _ in jobs]
        # Its uploads may be gone by the time that the shares are merged.
        outline = await asyncio.to_thread(shares.outline, validated) if is_multistart else None
        for job, kept in zip(jobs, answers, strict=True):
            record.runs.append(Run(validated, job, kept if is_multistart else None))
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
            await validated.outbox.put(
                *await asyncio.to_thread(shares.merged, validated, outline, answers)
            )

    def _jobs(self, validated: ValidatedRequest) -> list[Job]:
        if validated.is_pausable and self._executor.splits_sweeps:
            return shares.of_sweep(validated, self._queue.idle)
        return shares.of_multistart(validated, self._executor.slots)

    async def _complete(self, run: Run) -> None:
        with closing(run):
            while True:
                try:
                    outcome = await self._attempt(run)
                except WorkerLostError:
                    run.note_crash()
                else:
                    if outcome.kind is not Kind.STOPPED:
                        return _require_done(outcome, run.validated)
                    if run.worked > self._preemptor.last_second:
                        raise LimitError(OUT_OF_TIME)
                    metrics.PAUSES.inc()
                await run.caught_up()

    async def _attempt(self, run: Run) -> Frame:
        async with self._queue.slot(run.flow, run.lost, run.backoff_until) as express:
            job = run.remainder(self._max_seconds)
            try:
                async with self._executor.run(job, run.validated.arrays, express) as worker:
                    self._attempts[run] = Attempt(run, worker, express)
                    return await run.relay(self._attempts[run])
            finally:
                if (attempt := self._attempts.pop(run, None)) and express:
                    self._queue.charge_express(run.flow.tenant, time.monotonic() - attempt.began)

    def _set_timer(self) -> None:
        if self._timer is None and self.registry:
            self._timer = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        self._timer = None
        self._set_timer()
        self._preemptor.check(self._attempts.values())
        self.registry.bound_unread_answers()


def _require_done(outcome: Frame, validated: ValidatedRequest) -> None:
    text = outcome.body.decode()
    if outcome.kind is Kind.REFUSED:
        raise ProblemError(text)
    if outcome.kind is Kind.LIMIT:
        raise LimitError(text)
    if outcome.kind is Kind.FAILED:
        log.error("job failed", job=validated.job.id, traceback=text)
        raise CallError(grpc.StatusCode.INTERNAL, f"The job failed: {text.splitlines()[-1]}")
