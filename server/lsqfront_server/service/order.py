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
    arrays: Mapping[str, Array] = field(default_factory=dict)
    """The uploads behind the handles."""
    replies: AsyncIterator[bytes] | None = None
    """The rest of an Exchange stream."""

    @classmethod
    def of(
        cls, request: Any, serialized: bytes, tenant: str, connection: str, limits: Limits
    ) -> Order:
        kind = request.WhichOneof("problem_kind")
        if kind is None:
            raise ProblemError("The request needs a problem or a nonlinear_problem.")
        survey = Survey.of(request, limits)
        key = hashlib.sha256(f"{tenant} {kind} ".encode())
        key.update(getattr(request, kind).SerializeToString())
        small = (
            not survey.handles
            and survey.largest_size <= SMALL_SIZE
            and survey.parts <= SMALL_PARTS
            and len(serialized) <= SMALL_BYTES
            and request.options.starts <= 1
            and not request.nonlinear_problem.HasField("callback")
        )
        job = Job(type(request).__name__.removesuffix("Request"), key.hexdigest(), serialized)
        return cls(job, request, Lane(tenant, connection, small), survey.handles)

    @property
    def has_callback(self) -> bool:
        return bool(self.request.nonlinear_problem.HasField("callback"))

    def point(self, solution: Any) -> tuple[float, ...]:
        """The swept weights of a Solution message."""
        weights = {entry.name: entry.value for entry in solution.weights}
        return tuple(weights[axis.term] for axis in self.request.axes)
