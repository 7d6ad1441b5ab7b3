"""Carries an order through the queue and the executor, over as many attempts as it takes.

A sweep gives up its worker when another job is waiting and either its reader has stalled or its
time is up. It then queues again for the points that are left, just as it does after a crash.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

import grpc
import structlog

from lsqfront.errors import ProblemError
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import is_chunk
from lsqfront_server.service import metrics, multistart
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.executor import (
    FINAL,
    Executor,
    Frame,
    Job,
    Kind,
    Task,
    WorkerLostError,
)
from lsqfront_server.service.order import Order
from lsqfront_server.service.outbox import Outbox
from lsqfront_server.service.turns import Turns

ATTEMPTS = 3
"""How many workers in a row may die on one solution."""
TURN_SECONDS = {True: 0.1, False: 10.0}
"""How long a sweep keeps a slot that is wanted: the express one, and any other."""
STALL_SECONDS = 0.5
WATCH_SECONDS = 0.1
EVALUATION_SECONDS = 3600.0
"""The longest that a worker waits for a client's function."""

log = structlog.get_logger()


class Dispatcher:
    def __init__(self, executor: Executor, queue_length: int) -> None:
        self._executor = executor
        self._turns = Turns(executor.slots, queue_length)
        self._working: set[asyncio.Task[None]] = set()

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
            jobs = multistart.shares(order, self._executor.slots)
            if len(jobs) == 1:
                await self._complete(_Run(order, order.job, outbox))
                return
            answers: list[list[Frame]] = [[] for _ in jobs]
            try:
                async with asyncio.TaskGroup() as group:
                    for job, kept in zip(jobs, answers, strict=True):
                        group.create_task(self._complete(_Run(order, job, outbox, kept)))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            for frame in await asyncio.to_thread(multistart.merged, order, answers):
                await outbox.put(frame)
        finally:
            outbox.close()

    async def _complete(self, run: _Run) -> None:
        while True:
            try:
                outcome = await self._attempt(run)
            except WorkerLostError:
                run.note_crash()
            else:
                if outcome.kind is not Kind.STOPPED:
                    return _require_done(outcome)
                metrics.PAUSES.inc()
            run.outbox.stage = "queued"
            await run.outbox.restore_bound()

    async def _attempt(self, run: _Run) -> Frame:
        order, loop = run.order, asyncio.get_running_loop()
        async with (
            self._turns.turn(order.lane) as express,
            self._executor.run(run.remainder(), order.arrays, express) as task,
        ):
            run.outbox.stage = "working"
            due, pausing = loop.time() + TURN_SECONDS[express], []

            alarm: asyncio.TimerHandle

            # A timer costs a small solve less than a task would.
            def watch() -> None:
                nonlocal alarm
                overdue = loop.time() >= due and order.job.method == "Sweep"
                stalled = run.outbox.stalled_for() > STALL_SECONDS
                if self._turns.wanted(express) and (overdue or stalled):
                    pausing.append(asyncio.create_task(_pause(task, run.outbox)))
                else:
                    alarm = loop.call_later(WATCH_SECONDS, watch)

            alarm = loop.call_later(WATCH_SECONDS, watch)
            try:
                return await run.relay(task)
            finally:
                alarm.cancel()
                for pause in pausing:
                    pause.cancel()


class _Run:
    """What outlasts the attempts at one job. A share's answer goes to `kept`, not the client."""

    def __init__(
        self, order: Order, job: Job, outbox: Outbox, kept: list[Frame] | None = None
    ) -> None:
        self.order, self.outbox = order, outbox
        self._job, self._kept = job, kept
        self._delivered: list[tuple[float, ...]] = []
        self._crashes = 0

    def remainder(self) -> Job:
        if not self._delivered:
            return self._job
        return replace(self._job, delivered=(*self._job.delivered, *self._delivered))

    async def relay(self, task: Task) -> Frame:
        """Passes on one attempt's frames, and returns its final one."""
        answered = False
        try:
            while (frame := await task.receive()).kind not in FINAL:
                if frame.kind is Kind.SOLUTION:
                    answered = self._job.method != "Sweep"
                    self._note_solution(frame)
                if self._kept is None or frame.kind is Kind.PROGRESS:
                    await self.outbox.put(frame)
                else:
                    self._kept.append(frame)
                if frame.kind is Kind.QUESTION:
                    await self._relay_answer(task)
        except WorkerLostError:
            if not answered:
                raise
            return Frame(Kind.DONE)
        return frame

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
        if self._job.method == "Sweep":
            solution = pb.SweepResponse.FromString(frame.body).solution
            self._delivered.append(self.order.point(solution))

    async def _relay_answer(self, task: Task) -> None:
        """Reads a whole answer even if the worker has died, so that none is left for a retry."""
        assert self.order.replies is not None
        try:
            async with asyncio.timeout(EVALUATION_SECONDS):
                async for reply in self.order.replies:
                    await task.send(Frame(Kind.REPLY, reply))
                    if not is_chunk(reply):
                        return
        except TimeoutError:
            raise ProblemError(f"An evaluation took over {EVALUATION_SECONDS:.0f} s.") from None
        raise ProblemError("The client closed its stream without answering an Evaluate.")


async def _pause(task: Task, outbox: Outbox) -> None:
    await task.send(Frame(Kind.PAUSE))
    outbox.lift_bound()


def _require_done(outcome: Frame) -> None:
    text = outcome.body.decode()
    if outcome.kind is Kind.REFUSED:
        raise ProblemError(text)
    if outcome.kind is Kind.FAILED:
        log.error("job failed", traceback=text)
        raise CallError(grpc.StatusCode.INTERNAL, f"The job failed: {text.splitlines()[-1]}")
