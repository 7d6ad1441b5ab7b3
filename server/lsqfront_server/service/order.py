"""A request that has been parsed and has passed the limits."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.wire.fields import fields, nested
from lsqfront_server.service.jobs import Job
from lsqfront_server.service.survey import Survey
from lsqfront_server.service.turns import Lane

SMALL_SIZE = 1000
SMALL_PARTS = 200
SMALL_BYTES = 1 << 20
_PROBLEM_FIELDS = (1, 2)


@dataclass
class Order:
    job: Job
    request: Any
    """The parsed message."""
    lane: Lane
    arrays: Mapping[str, Array]
    """Its uploads, by handle."""
    replies: AsyncIterator[bytes] | None
    """The rest of an Exchange stream."""
    began: float = math.inf
    """When any part of it first had a worker, on the clock of `time.monotonic`."""

    @classmethod
    def of(
        cls,
        request: Any,
        serialized: bytes | memoryview,
        survey: Survey,
        arrays: Mapping[str, Array],
        caller: tuple[str, str],
        replies: AsyncIterator[bytes] | None,
    ) -> Order:
        """`caller` is the tenant and the connection."""
        kind = request.WhichOneof("problem_kind")
        if kind is None:
            raise ProblemError("The request needs a problem or a nonlinear_problem.")
        if sum(number in _PROBLEM_FIELDS for number, _ in fields(serialized)) > 1:
            serialized = request.SerializeToString()  # A later field may have replaced an earlier.
        has_callback = request.nonlinear_problem.HasField("callback")
        if has_callback and replies is None:
            raise ProblemError("A residual that is a function needs the Exchange call.")
        method = type(request).__name__.removesuffix("Request")
        key = hashlib.sha256(f"{caller[0]} {kind} ".encode())
        key.update(nested(serialized, request.DESCRIPTOR.fields_by_name[kind].number))
        small = (
            survey.largest_size <= SMALL_SIZE
            and survey.parts <= SMALL_PARTS
            and len(serialized) + sum(array.nbytes for array in arrays.values()) <= SMALL_BYTES
            and request.options.starts <= 1
            and not has_callback
            and (kind == "problem" or method == "Solve")
        )
        job = Job(secrets.token_hex(4), method, key.hexdigest(), serialized, small)
        return cls(job, request, Lane(*caller, small), arrays, replies)

    @property
    def can_take_turns(self) -> bool:
        """A nonlinear sweep starts each point from the last, so a pause may change its path."""
        return self.job.method == "Sweep" and self.request.HasField("problem")

    def point(self, solution: Any) -> tuple[float, ...]:
        """The swept weights of a Solution message."""
        weights = {entry.name: entry.value for entry in solution.weights}
        return tuple(weights[axis.term] for axis in self.request.axes)
