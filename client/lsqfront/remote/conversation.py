"""One request's side of the protocol, with no I/O: what to send, and what each reply means."""

from __future__ import annotations

import itertools
import math
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import grpc

from lsqfront.arrays import Array
from lsqfront.remote.endpoint import RETRY_HINT, Endpoint
from lsqfront.remote.failures import UNREACHABLE, explain_status, explained, require_plain
from lsqfront.remote.packing import SMALL_UNKNOWNS, Packer
from lsqfront.requests import Request, SweepRequest
from lsqfront.solution import Solution
from lsqfront.solver import OnProgress
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import Encoder, decode
from lsqfront.wire.chunks import (
    Assembler,
    Parcel,
    as_first_field,
    content_hash,
    is_chunk,
    keep_message_memory,
    loader,
    parse_chunk,
    serialized_chunks,
)
from lsqfront.wire.schema import MESSAGES, Evaluate

FIRST_CONTACT_SECONDS = 2.0
"""A server that has never answered is more likely a wrong address than a restart."""
BUSY_SECONDS = 600.0
LARGE_UNKNOWNS = range(1 << 20, 1 << 26)
"""Sizes of x for which fresh memory is a good part of the time of delivery."""
MAX_UPLOADS = 10
"""How often to upload again, with no answer in between, before giving up."""


class Session:
    """What the requests of one client share."""

    def __init__(self, endpoint: Endpoint) -> None:
        keep_message_memory()
        self.endpoint = endpoint
        self.has_answered = False
        self.closed = False
        self.packer = Packer()


class Conversation:
    """A driver calls `opening`, passes each reply to `hear`, and on an error asks `recover`."""

    def __init__(self, session: Session, request: Request, progress: OnProgress | None) -> None:
        self.method = type(request).__name__.removesuffix("Request")
        is_evaluated = self.method != "Explain"
        self.callback = getattr(request.problem, "callback", None) if is_evaluated else None
        self._unknowns = math.prod(request.problem.x_shape)
        is_plain_solve = self.method == "Solve" and self.callback is None and progress is None
        self.is_small = self._unknowns <= SMALL_UNKNOWNS
        self.in_one_response = is_plain_solve and self.is_small
        returns_x = is_evaluated and getattr(request, "solutions", True)
        self.expects_bulk = returns_x and self._unknowns in LARGE_UNKNOWNS
        self.needs_upload = False
        self.finished = False
        """No more solutions are due, so an error in the rest of the call does not matter."""
        self._session, self._request, self._progress = session, request, progress
        timeout = session.endpoint.timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._arrays: dict[str, Array] = {}
        self._assembler = Assembler()
        self._delivered: list[list[float]] = []
        self._troubled_since: dict[grpc.StatusCode, float] = {}
        self._uploads = 0
        self._began: float | None = None
        """When the first call that a server may have worked on was made."""
        self._may_have_run = False

    def call_options(self) -> dict[str, Any]:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        return self._session.endpoint.call_options | {"timeout": left}

    def opening(self) -> bytes:
        """The request, less any points that have come already and the time that they took."""
        if self._session.closed:
            raise ConnectionError("The solver is closed.")
        request, now = self._request, time.monotonic()
        if self._began is None:
            self._began = now
        elif (limit := request.options.time_limit) is not None:
            left = max(limit - (now - self._began), sys.float_info.min)
            request = replace(request, options=replace(request.options, time_limit=left))
        if self._delivered and isinstance(request, SweepRequest):
            before = [] if request.delivered is None else request.delivered.tolist()
            request = replace(request, delivered=before + self._delivered)
        problem, parcel = self._session.packer.packed(request.problem), Parcel(content_hash)
        message = MESSAGES[type(request).__name__]()
        Encoder(parcel).write(message, request, without="problem")
        message.delivery.raw_bytes = True
        message.delivery.progress = self._progress is not None
        self._arrays = problem.arrays | parcel.arrays
        self.needs_upload |= self._session.packer.take_is_new(request.problem)
        if self.callback is None:
            parts = *problem.pieces, message.SerializeToString()
            return as_first_field(*parts) if self.in_one_response else b"".join(parts)
        message.MergeFromString(b"".join(problem.pieces))
        return pb.ExchangeRequest(**{self.method.lower(): message}).SerializeToString()

    def prepare(self) -> None:
        """Uses the wait for the first reply, where that `expects_bulk`."""
        self._assembler.expect(8 * self._unknowns)

    def inventory(self) -> bytes:
        """The FindMissing request for the last opening."""
        return pb.FindMissingRequest(handles=list(self._arrays)).SerializeToString()

    def uploads(self, missing: bytes) -> Iterator[bytes]:
        """The Upload stream that answers a FindMissing response."""
        handles = pb.FindMissingResponse.FromString(missing).handles
        return serialized_chunks({handle: self._arrays[handle] for handle in handles})

    def hear(self, reply: bytes) -> Solution | Evaluate | None:
        """Takes in one reply. An `Evaluate` needs an `answer`."""
        self._session.has_answered = self._may_have_run = True
        self.needs_upload = False
        response: Any
        if self.in_one_response:
            response, kind = pb.SolveOnceResponse.FromString(reply), "solution"
            for chunk in response.chunks:
                self._assembler.add(chunk)
        elif is_chunk(reply):
            self._assembler.add(parse_chunk(reply))
            return None
        else:
            events = pb.ExplainResponse if self.method == "Explain" else pb.ExchangeResponse
            response = events.FromString(reply)
            if (kind := response.WhichOneof("event")) is None:
                return None
        if kind == "solution":
            explain_status(response.solution)
            if not response.solution.server_version:
                require_plain(self._request.problem, self._session.endpoint)
        event = decode(getattr(response, kind), loader(self._assembler.take()))
        if kind == "evaluate":
            return event
        if kind == "explanation":
            self.finished = True
            return event
        if kind == "solution":
            self._record(event)
            return event
        if event.stage in ("queued", "working"):
            self._troubled_since.clear()
        if self._progress is not None:
            self._progress(event)
        return None

    def answer(self, question: Evaluate) -> Iterator[bytes]:
        """Runs the user's function, whose exceptions pass through as they are."""
        assert self.callback is not None
        values = self.callback.evaluate(question.points, question.jacobian, question.probe)
        message, parcel = pb.ExchangeRequest(), Parcel()
        Encoder(parcel).write(message.evaluation, values)
        return itertools.chain(serialized_chunks(parcel.arrays), [message.SerializeToString()])

    def recover(self, error: Any) -> float:
        """The seconds to wait before trying again. Raises where that is of no use."""
        code, now = error.code(), time.monotonic()
        if code in UNREACHABLE and self._session.has_answered:
            self._may_have_run = True
        if not self._may_have_run:
            self._began = None  # It was turned away, or the server has yet to start.
        if code == grpc.StatusCode.NOT_FOUND and self._uploads < MAX_UPLOADS:
            self._session.has_answered = self.needs_upload = True
            self._uploads += 1
            return 0.0
        troubled = now - self._troubled_since.setdefault(code, now)
        hint = dict(tuple(error.trailing_metadata() or ())).get(RETRY_HINT, "")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and hint.isdigit():
            pause, patience = int(hint) / 1000, BUSY_SECONDS
        elif code in UNREACHABLE:
            pause, patience = min(0.05 + troubled / 4, 1.0), self._session.endpoint.reconnect
            if not self._session.has_answered:
                patience = min(patience, FIRST_CONTACT_SECONDS)
        else:
            pause = patience = 0.0
        if troubled >= patience:
            raise explained(error, self._session.endpoint) from None
        pause *= random.uniform(1, 1.5)  # Clients that failed together should not return together.
        return pause if self._deadline is None else max(min(pause, self._deadline - now), 0.0)

    def _record(self, solution: Solution) -> None:
        self._troubled_since.clear()
        self._uploads = 0
        if isinstance(self._request, SweepRequest):
            self._delivered.append([solution.weights[term] for term in self._request.terms])
            self.finished |= len(self._delivered) == self._request.count
        else:
            self.finished = True
