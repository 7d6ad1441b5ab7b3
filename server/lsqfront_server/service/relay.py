"""Passes one job's frames between its worker and its client, and remembers how far it got."""

from __future__ import annotations

import asyncio
import math
import time
from dataclasses import replace

import grpc
import structlog

from lsqfront.errors import ProblemError
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import is_chunk, parse_known_chunk
from lsqfront_server.service import metrics
from lsqfront_server.service.errors import CallError, refuse_early_end
from lsqfront_server.service.inspection import Inspection
from lsqfront_server.service.jobs import FINAL, Frame, Job, Kind, WorkerLostError
from lsqfront_server.service.supervisor import Worker
from lsqfront_server.service.validation import ValidatedRequest

ATTEMPTS = 3
"""How many workers in a row may die on one solution."""
EVALUATION_SECONDS = 3600.0
"""The longest that a worker waits for a client's function."""
_EVALUATION_PARTS = 16

log = structlog.get_logger()


class Attempt:
    """One run of a job on a worker, until it ends or is preempted."""

    def __init__(self, run: Run, worker: Worker, express: bool) -> None:
        self.run, self.worker, self.express = run, worker, express
        self.began = self.last_solved = time.monotonic()
        self.first_solved = math.inf
        self.asked = math.inf
        """Since when the first question after a point has been open."""
        self.stopping: Kind | None = None
        """PAUSE or CANCEL, once the worker has been told."""
        self.woken = asyncio.Event()
        self._pending: list[asyncio.Task[None] | asyncio.TimerHandle] = []

    def pause(self) -> None:
        """Ends the attempt after the point in hand, whether or not the client is reading."""
        if self.stopping is None:
            self._tell(Kind.PAUSE)

    def interrupt(self, patience: float) -> None:
        """Ends it now. A worker that has not stopped after so many seconds is killed."""
        if self.stopping is not Kind.CANCEL:
            self._tell(Kind.CANCEL)
            self._pending.append(
                asyncio.get_running_loop().call_later(patience, self.worker.link.close)
            )

    def close(self) -> None:
        self.stopping = Kind.CANCEL
        for pending in self._pending:
            pending.cancel()

    def _tell(self, kind: Kind) -> None:
        async def tell() -> None:
            await self.worker.send(Frame(kind))
            self.run.validated.outbox.lift_bound(self.run)

        self.stopping = kind
        self._pending.append(asyncio.create_task(tell()))
        self.woken.set()


class Run:
    """What outlasts the attempts at one job. A share's answer goes to `kept`, not the client."""

    def __init__(
        self, validated: ValidatedRequest, job: Job, kept: list[Frame] | None = None
    ) -> None:
        self.validated, self.flow = validated, validated.flow
        self.attempt: Attempt | None = None
        self.is_paused = False
        """It has no worker, and wants none until its client catches up."""
        self.lost = 0.0
        """The most seconds of work that one preemption has cost it."""
        self.backoff_until = 0.0
        """After its time slice, it leaves the last worker to others for as long as it had it."""
        self._job, self._outbox, self._kept = job, validated.outbox, kept
        self._delivered: list[tuple[float, ...]] = []
        self._crashes, self._has_crashed = 0, False
        self._worked = 0.0
        self._answering: asyncio.Task[None] | None = None

    @property
    def worked(self) -> float:
        """The seconds for which it has held a worker."""
        return self._worked + (time.monotonic() - self.attempt.began if self.attempt else 0.0)

    def remainder(self, max_seconds: float) -> Job:
        return replace(
            self._job,
            small=self.flow.small,
            delivered=tuple(self._delivered),
            spent=max(time.monotonic() - self.validated.began, 0.0),
            has_crashed=self._has_crashed,
            seconds_left=max(max_seconds - self.worked, 1e-9),
        )

    async def relay(self, attempt: Attempt) -> Frame:
        """Passes on one attempt's frames, and returns its final one."""
        self.attempt, worker = attempt, attempt.worker
        self.validated.began = min(self.validated.began, attempt.began)
        self._outbox.stage = "working"
        between_points = False
        chunks: list[Frame] = []
        try:
            while (frame := await worker.receive()).kind not in FINAL:
                self.validated.arrays.is_fetched = True
                if frame.kind is Kind.SOLUTION:
                    self._note_solution(frame, attempt)
                between_points |= frame.kind in (Kind.SOLUTION, Kind.EXPLANATION)
                if frame.kind is Kind.PROGRESS:
                    self.validated.report = frame.body
                    if self.validated.request.delivery.progress:
                        await self._outbox.put(frame, writer=self)
                elif frame.kind is Kind.CHUNK and self._job.part is not None:
                    chunks.append(frame)  # Ranges share the outbox, so each point goes in whole.
                elif self._kept is None:
                    await self._outbox.put(*chunks, frame, writer=self)
                    chunks.clear()
                else:
                    self._kept.append(frame)
                if frame.kind is Kind.QUESTION:
                    if not await self._answered_in_time(attempt, between_points):
                        return Frame(Kind.STOPPED)
                    between_points = False
        except WorkerLostError:
            if between_points and self._job.method != "Sweep":
                return Frame(Kind.DONE)
            if attempt.stopping is not Kind.CANCEL:
                raise
            return Frame(Kind.STOPPED)
        finally:
            self._worked, self.attempt = self.worked, None
            attempt.close()
        return frame

    async def caught_up(self) -> None:
        """Returns when the client is ready for another attempt."""
        self._outbox.stage, self.is_paused = "queued", True
        await self._outbox.restore_bound(self)
        if self._answering is not None:
            await self._answering
        self.is_paused = False

    def close(self) -> None:
        if self._answering is not None:
            self._answering.cancel()

    def note_crash(self) -> None:
        metrics.RETRIES.inc()
        self._crashes, self._has_crashed = self._crashes + 1, True
        log.warning("worker died during a job", job=self._job.id, attempt=self._crashes)
        if self._crashes >= ATTEMPTS:
            raise CallError(
                grpc.StatusCode.INTERNAL,
                f"The job's worker died {ATTEMPTS} times. If the machine ran out of memory, lower "
                "the server's --memory-mb or --workers.",
            )

    def _note_solution(self, frame: Frame, attempt: Attempt) -> None:
        metrics.SOLUTIONS.inc()
        self._crashes = 0
        attempt.last_solved = time.monotonic()
        attempt.first_solved = min(attempt.first_solved, attempt.last_solved)
        solution = pb.SweepResponse.FromString(frame.body).solution
        if self.validated.was_stopped_by_server(solution):
            self.validated.limit = solution.message
        if self._job.method == "Sweep":
            point = self.validated.point(solution)
            self._delivered.append(point)
            self.validated.delivered.append(point)

    async def _answered_in_time(self, attempt: Attempt, between_points: bool) -> bool:
        """A client that is busy with the last point of a sweep answers no question meanwhile."""
        self._answering = answering = asyncio.create_task(self._relay_answer())
        answering.add_done_callback(lambda _: attempt.woken.set())
        attempt.asked = time.monotonic() if between_points else math.inf
        stops = (Kind.CANCEL, Kind.PAUSE) if between_points else (Kind.CANCEL,)
        while not answering.done() and attempt.stopping not in stops:
            attempt.woken.clear()
            await attempt.woken.wait()
        attempt.asked = math.inf
        if answering.done():
            answering.result()
        return answering.done()

    async def _relay_answer(self) -> None:
        """Reads a whole answer even if the attempt is over, so that none is left for the next."""
        assert self.validated.replies is not None
        try:
            async with asyncio.timeout(EVALUATION_SECONDS):
                async for reply in self.validated.replies:
                    _require_known(reply)
                    if self.attempt is not None:
                        await self.attempt.worker.send(Frame(Kind.REPLY, reply))
                    if not is_chunk(reply):
                        return
        except TimeoutError:
            raise ProblemError(f"An evaluation took over {EVALUATION_SECONDS:.0f} s.") from None
        await refuse_early_end("The client closed its stream without answering an Evaluate.")


def _require_known(reply: bytes) -> None:
    if is_chunk(reply):
        parse_known_chunk(reply, "ExchangeRequest")
    else:
        Inspection(_EVALUATION_PARTS).visit(pb.ExchangeRequest.FromString(reply))
