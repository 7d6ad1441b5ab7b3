"""The worker's side of a job: decode the request, run the engine, encode what it finds."""

from __future__ import annotations

import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lsqfront import __version__
from lsqfront.arrays import Array
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront.requests import ExplainRequest, Request, SweepRequest
from lsqfront.solution import Progress, Solution, Status
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import Encoder, decode
from lsqfront.wire.chunks import (
    LARGEST_INLINE,
    Assembler,
    Parcel,
    is_chunk,
    loader,
    parse_chunk,
    split,
)
from lsqfront.wire.schema import MESSAGES, Evaluate
from lsqfront_server.engine import Engine
from lsqfront_server.engine.backend.memory import lacked_bytes, usual_bytes
from lsqfront_server.service.jobs import OUT_OF_TIME, Frame, Job, Kind, with_id
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.link import Cancelled, Link, Outgoing
from lsqfront_server.service.memory import MemoryLimit
from lsqfront_server.service.problems import DecodedProblems
from lsqfront_server.shortage import NoRoomError, shortage_message

REPORT_SECONDS = 0.25
"""How often the front end hears of a job whose client wants no reports."""

Result = TypeVar("Result")

_EVENTS = {Kind.SOLUTION: "solution", Kind.PROGRESS: "progress", Kind.QUESTION: "evaluate"}


class Runner:
    """Runs one job at a time."""

    def __init__(self, limits: Limits, memory_limit: MemoryLimit) -> None:
        self.setting = limits.memory_setting
        self.engine = Engine(limits.memory_bytes, limits.cache_bytes, host=self)
        self._limits, self._memory_limit = limits, memory_limit
        self._was_short = False
        self._problems = DecodedProblems(limits)

    def run(self, job: Job, link: Link, threads: int) -> None:
        """Sends the job's frames, ending with a final one whatever happens."""
        try:
            with self._memory_limit.enforced(threads):
                last = self._solve(job, link)
        except Cancelled:
            last = [(Kind.STOPPED, [])]
        except MemoryError as shortage:
            last = self._out_of_memory(lacked_bytes(shortage, self._limits.memory_bytes))
        except ProblemError as error:
            last = self._refusal(error)
        except Exception:
            last = [(Kind.FAILED, [traceback.format_exc().encode(errors="replace")])]
        if self._was_short:
            while len(last) > 1:  # The answer is let go first, or it would count as a leak.
                link.send([last.pop(0)])
            link.flush()
            self.make_room()
            self._was_short = False
            if self._memory_limit.needs_restart(len(job.request)):
                last.insert(0, (Kind.RETIRE, []))
        link.send(last)

    def make_room(self) -> bool:
        self._was_short = True
        self.engine.clear()
        self._problems.clear()
        return self._memory_limit.make_room()

    def _refusal(self, error: ProblemError) -> list[Outgoing]:
        cause: BaseException | None = error
        while isinstance(cause, ProblemError):  # Each part that encloses it adds its name.
            if isinstance(cause, NoRoomError):
                return self._out_of_memory(cause.needed, str(error))
            cause = cause.__context__
        return [(Kind.REFUSED, [str(error).encode(errors="replace")])]

    def _out_of_memory(self, needed: float, detail: str = "") -> list[Outgoing]:
        text = shortage_message(needed, self._limits.memory_bytes, self.setting, detail)
        return [(Kind.LIMIT, [text.encode()])]

    def _with_room(self, work: Callable[[], Result]) -> Result:
        """Work that may be done twice, the second time without the caches."""
        with suppress(MemoryError):
            return work()
        self.make_room()
        return work()

    def _solve(self, job: Job, link: Link) -> list[Outgoing]:
        """Returns the last frames, so that a single answer and its end go in one write."""
        message = MESSAGES[f"{job.method}Request"].FromString(job.request)
        is_capped = _cap_time_limit(message.options, job)
        client = _Client(link, message.delivery, self._limits, self._memory_limit, job.small)
        request = _share(self._with_room(lambda: self._decoded(job, message, client)), job)
        if isinstance(request, ExplainRequest):
            response = pb.ExplainResponse()
            response.explanation.SetInParent()
            explanation = self._with_room(partial(self.engine.explain, request, job.tenant))
            Encoder().write(response.explanation, explanation)
            return [(Kind.EXPLANATION, [response.SerializeToString()]), (Kind.DONE, [])]
        self._memory_limit.expect(usual_bytes(request.problem), is_retry=job.has_crashed)
        with closing(self.engine.run(request, client.report, job.spent, job.tenant)) as found:
            solutions = (_explained(solution, job, is_capped, self.setting) for solution in found)
            if not isinstance(request, SweepRequest):
                (solution,) = solutions
                frames = self._with_room(partial(client.frames, Kind.SOLUTION, solution))
                return [*frames, (Kind.DONE, [])]
            for solution in solutions:
                link.send(self._with_room(partial(client.frames, Kind.SOLUTION, solution)))
                if client.wants_pause():
                    return [(Kind.STOPPED, [])]
        return [(Kind.DONE, [])]

    def _decoded(self, job: Job, message: Any, client: _Client) -> Request:
        return self._problems.request(job, message, client.link.fetch, partial(_Function, client))


class _Client:
    """The client, as one job sees it."""

    def __init__(
        self, link: Link, delivery: Any, limits: Limits, memory_limit: MemoryLimit, is_small: bool
    ) -> None:
        self.link, self._memory_limit = link, memory_limit
        self._report_due = time.monotonic() + REPORT_SECONDS * is_small
        self._delivery, self._limits = delivery, limits
        self._pause = False

    def send(self, kind: Kind, event: Any) -> None:
        self.link.send(self.frames(kind, event))

    def frames(self, kind: Kind, event: Any) -> list[Outgoing]:
        response, parcel = pb.ExchangeResponse(), Parcel()
        Encoder(parcel, not self._delivery.raw_bytes).write(getattr(response, _EVENTS[kind]), event)
        if kind is Kind.SOLUTION:
            response.solution.server_version = __version__
        chunks: list[Outgoing] = [(Kind.CHUNK, pieces) for pieces in split(parcel.arrays)]
        return [*chunks, (kind, [response.SerializeToString()])]

    def report(self, progress: Progress) -> None:
        self.wants_pause()
        if self._delivery.progress:
            # The front end drops reports for a slow reader, so each must be one message.
            is_large = progress.x is not None and progress.x.nbytes > LARGEST_INLINE
            self.send(Kind.PROGRESS, replace(progress, x=None) if is_large else progress)
        elif (now := time.monotonic()) >= self._report_due:
            self._report_due = now + REPORT_SECONDS
            self.send(Kind.PROGRESS, replace(progress, x=None))

    def wants_pause(self) -> bool:
        while self._listen(wait=False):
            pass
        return self._pause

    def ask(self, question: Evaluate) -> Any:
        self.send(Kind.QUESTION, question)
        room = self._limits.memory_bytes

        def admit(size: int) -> None:
            nonlocal room
            if (room := room - max(size, 1024)) < 0:
                needed = 4 * (self._limits.memory_bytes - room)
                raise NoRoomError("The function's values alone are larger.", needed)

        assembler, replies = Assembler(admit), self._replies()
        try:
            for body in replies:
                if is_chunk(body):
                    assembler.add(parse_chunk(body))
            reply = pb.ExchangeRequest.FromString(body)
            return decode(reply.evaluation, loader(assembler.take()))
        except (MemoryError, NoRoomError):
            deque(replies, maxlen=0)  # Or the rest would pass for the answer to the next question.
            raise

    def _replies(self) -> Iterator[bytes]:
        """The chunks of one answer, and then its message."""
        while True:
            with self._memory_limit.suspended():  # A frame is small, and must not be lost.
                frame = self._listen(wait=True)
            if frame is not None and frame.kind is Kind.REPLY:
                yield frame.body
                if not is_chunk(frame.body):
                    return

    def _listen(self, wait: bool) -> Frame | None:
        frame = self.link.receive(wait)
        if frame is not None and frame.kind is Kind.CANCEL:
            raise Cancelled
        self._pause |= frame is not None and frame.kind is Kind.PAUSE
        return frame


class _Function(Callback):
    """Stands in for a function that stays with the client."""

    def __init__(self, client: _Client, has_jacobian: bool) -> None:
        self._client, self._has_jacobian = client, has_jacobian

    @property
    def has_jacobian(self) -> bool:
        return self._has_jacobian

    def residuals(self, points: Array) -> Any:
        return self.evaluate(points, jacobian=False, probe=False)

    def jacobian(self, x: Array) -> Any:
        return self.evaluate(x, jacobian=True, probe=False)

    def evaluate(self, points: Array, jacobian: bool, probe: bool) -> Any:
        values = self._client.ask(Evaluate(points, jacobian, probe))
        if probe and 0 in values.shape:
            return values
        if jacobian and (values.ndim != 2 or values.shape[1] != points.size):
            raise ProblemError(f"The Jacobian has shape {values.shape}, not {points.size} columns.")
        is_table = isinstance(values, np.ndarray) and values.ndim == 2
        if not jacobian and not (is_table and len(values) == len(points)):
            raise ProblemError(f"The residuals must be a dense array of {len(points)} rows.")
        return _inexact(values)


def _inexact(values: Any) -> Any:
    if values.dtype.kind not in "fc":
        raise ProblemError(f"An evaluation must hold real or complex numbers, not {values.dtype}.")
    return values


def _cap_time_limit(options: Any, job: Job) -> bool:
    """Lowers the request's own limit to the server's, and says whether it had to."""
    allowed = job.spent + job.seconds_left
    is_capped = allowed < (options.time_limit if options.HasField("time_limit") else math.inf)
    if is_capped:
        options.time_limit = allowed
    return is_capped


def _explained(solution: Solution, job: Job, is_capped: bool, memory_setting: str) -> Solution:
    """Names the server's setting, where that and not the request's option stopped the solve."""
    if solution.status is Status.LIMIT and is_capped and "time_limit" in solution.message:
        return replace(solution, message=with_id(OUT_OF_TIME, job.id))
    if solution.status is Status.LIMIT and memory_setting in solution.message:
        return replace(solution, message=with_id(solution.message, job.id))
    return solution


def _share(request: Request, job: Job) -> Request:
    if (job.delivered or job.part) and isinstance(request, SweepRequest):
        left_out = [*request.delivered_points().elements(), *job.delivered]
        if job.part is not None:
            index, count = job.part
            points = sorted(request.pending_points().tolist())
            del points[len(points) * index // count : len(points) * (index + 1) // count]
            left_out += points
        return replace(request, delivered=left_out or None)
    if job.starts is not None:
        first, count = job.starts
        return replace(request, options=replace(request.options, first_start=first, starts=count))
    return request
