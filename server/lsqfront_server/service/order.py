"""A request that has been parsed and has passed the limits."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront_server.service.executor import Job
from lsqfront_server.service.limits import Limits, Survey
from lsqfront_server.service.turns import Lane

SMALL_SIZE = 1000
SMALL_PARTS = 200
SMALL_BYTES = 1 << 20


@dataclass
class Order:
    job: Job
    request: Any
    """The parsed message."""
    lane: Lane
    handles: set[str]
    replies: AsyncIterator[bytes] | None
    """The rest of an Exchange stream."""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    """The uploads behind the handles."""

    @classmethod
    def of(
        cls,
        request: Any,
        tenant: str,
        connection: str,
        limits: Limits,
        replies: AsyncIterator[bytes] | None,
    ) -> Order:
        kind = request.WhichOneof("problem_kind")
        if kind is None:
            raise ProblemError("The request needs a problem or a nonlinear_problem.")
        has_callback = request.nonlinear_problem.HasField("callback")
        if has_callback and replies is None:
            raise ProblemError("A residual that is a function needs the Exchange call.")
        survey, serialized = Survey.of(request, limits), request.SerializeToString()
        key = hashlib.sha256(f"{tenant} {kind} ".encode())
        key.update(getattr(request, kind).SerializeToString())
        small = (
            not survey.handles
            and survey.largest_size <= SMALL_SIZE
            and survey.parts <= SMALL_PARTS
            and len(serialized) <= SMALL_BYTES
            and request.options.starts <= 1
            and not has_callback
        )
        job = Job(type(request).__name__.removesuffix("Request"), key.hexdigest(), serialized)
        return cls(job, request, Lane(tenant, connection, small), survey.handles, replies)

    def point(self, solution: Any) -> tuple[float, ...]:
        """The swept weights of a Solution message."""
        weights = {entry.name: entry.value for entry in solution.weights}
        return tuple(weights[axis.term] for axis in self.request.axes)
