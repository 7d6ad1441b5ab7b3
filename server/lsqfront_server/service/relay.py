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
from lsqfront.wire.chunks import is_chunk
from lsqfront_server.service import metrics
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.jobs import FINAL, Frame, Job, Kind, WorkerLostError
from lsqfront_server.service.order import Order
from lsqfront_server.service.outbox import Outbox
from lsqfront_server.service.seat import Worker

ATTEMPTS = 3
"""How many workers in a row may die on one solution."""
STALL_SECONDS = 0.5
EVALUATION_SECONDS = 3600.0
"""The longest that a worker waits for a client's function."""

log = structlog.get_logger()


class Run:
    """What outlasts the attempts at one job. A share's answer goes to `kept`, not the client."""

    def __init__(
        self, order: Order, job: Job, outbox: Outbox, kept: list[Frame] | None = None
    ) -> None:
        self.order = order
        self._job, self._outbox, self._kept = job, outbox, kept
        self._delivered: list[tuple[float, ...]] = []
        self._crashes = 0
        self._worker: Worker | None = None
        self._began = self._first_solved = self._asked = math.inf
        self._pausing: asyncio.Task[None] | None = None
        self._answering: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()

    def remainder(self) -> Job:
        spent = max(time.monotonic() - self.order.began, 0.0)
        return replace(self._job, delivered=tuple(self._delivered), spent=spent)

    async def relay(self, worker: Worker) -> Frame:
        """Passes on one attempt's frames, and returns its final one."""
        self._worker, self._began, self._first_solved = worker, time.monotonic(), math.inf
        self.order.began = min(self.order.began, self._began)
        self._outbox.stage = "working"
        between_points = False
        chunks: list[Frame] = []
        try:
            while (frame := await worker.receive()).kind not in FINAL:
                if frame.kind is Kind.SOLUTION:
                    self._note_solution(frame)
                    between_points = True
                if frame.kind is Kind.PROGRESS and not self.order.request.delivery.progress:
                    continue
                if frame.kind is Kind.CHUNK and self._job.part is not None:
                    chunks.append(frame)  # Ranges share the outbox, so each point goes in whole.
                elif self._kept is None or frame.kind is Kind.PROGRESS:
                    await self._outbox.put(*chunks, frame, writer=self)
                    chunks.clear()
                else:
                    self._kept.append(frame)
                if frame.kind is Kind.QUESTION:
                    if not between_points:
                        await self._relay_answer()
                    elif not await self._answered_before_pause():
                        return Frame(Kind.STOPPED)
                    between_points = False
        except WorkerLostError:
            if self._job.method == "Sweep" or not between_points:
                raise
            return Frame(Kind.DONE)
        finally:
            self._worker = None
            if self._pausing is not None:
                self._pausing.cancel()
                self._pausing = None
        return frame

    def should_yield(self, turn_seconds: float) -> bool:
        """Whether the client has stalled, or the job has had its turn."""
        now = time.monotonic()
        if max(self._outbox.stalled_for(), now - self._asked) > STALL_SECONDS:
            return True
        # A resumed sweep repeats the work before its first point, so a turn must outweigh that.
        turn_seconds = max(turn_seconds, self._first_solved - self._began)
        return self.order.can_take_turns and now - self._first_solved > turn_seconds

    def pause(self, worker: Worker) -> None:
        """Ends the attempt after the point in hand, whether or not the client is reading."""

        async def ask() -> None:
            await worker.send(Frame(Kind.PAUSE))
            self._outbox.lift_bound(self)

        self._pausing = asyncio.create_task(ask())
        self._woken.set()

    async def caught_up(self) -> None:
        """Returns when the client is ready for another attempt."""
        self._outbox.stage = "queued"
        await self._outbox.restore_bound(self)
        if self._answering is not None:
            await self._answering

    def close(self) -> None:
        if self._answering is not None:
            self._answering.cancel()

    def note_crash(self) -> None:
        metrics.RETRIES.inc()
        self._crashes += 1
        log.warning("worker died during a job", method=self._job.method, attempt=self._crashes)
        if self._crashes >= ATTEMPTS:
            raise CallError(
                grpc.StatusCode.INTERNAL,
                f"The job's worker died {ATTEMPTS} times. If it ran out of memory, lower the "
                "server's --memory-mb so that the planner picks a leaner method.",
            )

    def _note_solution(self, frame: Frame) -> None:
        metrics.SOLUTIONS.inc()
        self._crashes = 0
        self._first_solved = min(self._first_solved, time.monotonic())
        if self._job.method == "Sweep":
            solution = pb.SweepResponse.FromString(frame.body).solution
            self._delivered.append(self.order.point(solution))

    async def _answered_before_pause(self) -> bool:
        """A client that is busy with the last point of a sweep answers no question meanwhile."""
        self._answering = answering = asyncio.create_task(self._relay_answer())
        answering.add_done_callback(lambda _: self._woken.set())
        self._asked = time.monotonic()
        while not answering.done() and self._pausing is None:
            self._woken.clear()
            await self._woken.wait()
        self._asked = math.inf
        if answering.done():
            answering.result()
        return answering.done()

    async def _relay_answer(self) -> None:
        """Reads a whole answer even if the attempt is over, so that none is left for the next."""
        assert self.order.replies is not None
        try:
            async with asyncio.timeout(EVALUATION_SECONDS):
                async for reply in self.order.replies:
                    if self._worker is not None:
                        await self._worker.send(Frame(Kind.REPLY, reply))
                    if not is_chunk(reply):
                        return
        except TimeoutError:
            raise ProblemError(f"An evaluation took over {EVALUATION_SECONDS:.0f} s.") from None
        raise ProblemError("The client closed its stream without answering an Evaluate.")
