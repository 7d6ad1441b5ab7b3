"""The jobs that a server holds: it logs their starts and ends, lists them, and cancels them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import structlog

from lsqfront.requests import MAX_POINTS
from lsqfront.v1 import service_pb2 as pb
from lsqfront_server.service.caller import Caller
from lsqfront_server.service.errors import CallError, busy, code_of
from lsqfront_server.service.relay import Run
from lsqfront_server.service.validation import ValidatedRequest

UNREAD_BYTES = 256 << 20
"""Of one token's answers that wait for readers who have stalled."""
UNREAD_SECONDS = 2.0

log = structlog.get_logger()


class Record:
    """A request, and the task that works on it."""

    def __init__(
        self, validated: ValidatedRequest, work: Callable[[Record], Coroutine[Any, Any, None]]
    ) -> None:
        self.validated = validated
        self.runs: list[Run] = []
        self.error: BaseException | None = None
        self.task = asyncio.create_task(work(self))
        self.task.add_done_callback(self._end)
        self._left_with: grpc.StatusCode | None = None

    def abort(self, error: CallError) -> None:
        self.error = self.error or error
        self.task.cancel()
        self.validated.outbox.discard()

    def leave(self) -> None:
        """The call is over, so the work is of no more use."""
        if self.task.cancel():
            self._left_with = self.validated.caller.code_on_leaving()

    @property
    def is_live(self) -> bool:
        return not (self.task.done() or self.task.cancelling())

    def describe(self) -> pb.Job:
        validated, runs = self.validated, self.runs
        is_paused = bool(runs) and all(run.is_paused for run in runs)
        is_running = any(run.attempt for run in runs)
        job = pb.Job(
            id=validated.job.id,
            owner=validated.flow.tenant,
            kind=validated.job.method.lower(),
            state="running" if is_running else "paused" if is_paused else "waiting",
            unknowns=validated.unknowns,
            data_bytes=validated.data_bytes,
            age=time.monotonic() - validated.caller.began,
            worked=self._worked,
            points_done=len(validated.delivered) + _resumed_after(validated),
            points=validated.points,
        )
        if validated.report:
            job.progress.CopyFrom(pb.SolveResponse.FromString(validated.report).progress)
            job.progress.ClearField("x")
        return job

    @property
    def _worked(self) -> float:
        return max((run.worked for run in self.runs), default=0.0)

    def _end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.error = task.exception() or self.error
        self.validated.outbox.close()
        code = code_of(self.error) if self.error else self._left_with or grpc.StatusCode.OK
        if self.validated.limit:
            log.warning(
                "job reached a limit", job=self.validated.job.id, reason=self.validated.limit
            )
        ended = {"job": self.validated.job.id, "code": code.name, "worked": round(self._worked, 6)}
        # The answer goes out first.
        asyncio.get_running_loop().call_later(0, lambda: log.info("job ended", **ended))


class Registry:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_check = 0.0

    def __len__(self) -> int:
        return len(self._records)

    @contextmanager
    def started(
        self, validated: ValidatedRequest, work: Callable[[Record], Coroutine[Any, Any, None]]
    ) -> Iterator[Record]:
        job, caller = validated.job, validated.caller
        caller.job_id = job.id
        record = self._records[job.id] = Record(validated, work)
        self._tasks.add(record.task)  # It may outlive the call, while its worker stops.
        record.task.add_done_callback(self._tasks.discard)
        started: dict[str, Any] = {
            "job": job.id,
            "tenant": caller.tenant,
            "kind": job.method.lower(),
        }
        started |= {"unknowns": validated.unknowns, "data_bytes": validated.data_bytes}
        # The worker gets the job first.
        asyncio.get_running_loop().call_soon(lambda: log.info("job started", **started))
        try:
            yield record
        finally:
            record.leave()
            del self._records[job.id]

    def visible(self, caller: Caller) -> list[Record]:
        return [
            record
            for record in self._records.values()
            if record.is_live
            and (caller.is_operator or record.validated.flow.tenant == caller.tenant)
        ]

    def cancel(self, job_id: str, caller: Caller) -> None:
        record = next((r for r in self.visible(caller) if r.validated.job.id == job_id), None)
        if record is None:
            message = f"This token has no running or waiting job {job_id[:64]!r}."
            raise CallError(grpc.StatusCode.NOT_FOUND, message)
        log.info("job cancelled", job=job_id, by=caller.tenant)
        by = "its own token" if caller.tenant == record.validated.flow.tenant else "an operator"
        record.abort(CallError(grpc.StatusCode.ABORTED, f"The job was cancelled by {by}."))

    def bound_unread_answers(self) -> None:
        """Ends the calls stalled longest. Their clients ask again for the points that they lack."""
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + UNREAD_SECONDS / 4
        stalled = {r: r.validated.outbox.stalled_for() for r in self._records.values()}
        unread: Counter[str] = Counter()
        for record in sorted(stalled, key=stalled.__getitem__):
            tenant = record.validated.flow.tenant
            if stalled[record] < UNREAD_SECONDS:
                continue
            if unread[tenant] > UNREAD_BYTES:
                record.abort(busy("Too many of this token's answers lay unread.", 0.0))
            unread[tenant] += record.validated.outbox.nbytes


def _resumed_after(validated: ValidatedRequest) -> int:
    """The points that a sweep's client had before this call."""
    shape = validated.request.delivered.shape if validated.job.method == "Sweep" else ()
    return min(shape[0], validated.points or MAX_POINTS) if shape else 0
