"""A request that has been parsed and has passed the limits, and how far it has come."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from lsqfront.errors import ProblemError
from lsqfront.requests import require_few_points
from lsqfront.wire.fields import fields, nested
from lsqfront.wire.schema import part_messages
from lsqfront_server.service import inspection
from lsqfront_server.service.caller import Caller
from lsqfront_server.service.fair_queue import Flow
from lsqfront_server.service.jobs import Job
from lsqfront_server.service.outbox import Outbox
from lsqfront_server.service.uploads import Lease

SMALL_SIZE = 1000
SMALL_PARTS = 200
SMALL_BYTES = 1 << 20
_PROBLEM_FIELDS = (1, 2)


@dataclass(eq=False)
class ValidatedRequest:
    job: Job
    request: Any
    """The parsed message."""
    caller: Caller
    flow: Flow
    arrays: Lease
    replies: AsyncIterator[bytes] | None
    """The rest of an Exchange stream."""
    unknowns: int
    data_bytes: int
    points: int | None
    outbox: Outbox = field(default_factory=Outbox)
    began: float = math.inf
    """When any part of it first had a worker, on the clock of `time.monotonic`."""
    delivered: list[tuple[float, ...]] = field(default_factory=list)
    """The swept weights of each point of a sweep that has reached the outbox."""
    limit: str = ""
    """The message of a limit of the server's that it has reached."""
    report: bytes = b""
    """The latest response that holds a Progress."""

    @classmethod
    def of(
        cls,
        request: Any,
        serialized: bytes | memoryview,
        found: inspection.Inspection,
        arrays: Lease,
        caller: Caller,
        replies: AsyncIterator[bytes] | None,
    ) -> ValidatedRequest:
        kind = request.WhichOneof("problem_kind")
        if kind is None:
            raise ProblemError("The request needs a problem or a nonlinear_problem.")
        if sum(number in _PROBLEM_FIELDS for number, _ in fields(serialized)) > 1:
            serialized = request.SerializeToString()  # A later field may have replaced an earlier.
        has_callback = request.nonlinear_problem.HasField("callback")
        method = type(request).__name__.removesuffix("Request")
        if has_callback and replies is None and method != "Explain":
            raise ProblemError("A residual that is a function needs the Exchange call.")
        problem = nested(serialized, request.DESCRIPTOR.fields_by_name[kind].number)
        key = structure_key = _key(caller.tenant, kind, problem)
        if kind == "problem":
            structure_key = _key(caller.tenant, kind, _without_data(request.problem))
        unknowns = min(inspection.unknowns(request, arrays), inspection.BEYOND_ANY_LIMIT)
        data_bytes = len(serialized) + sum(array.nbytes for array in arrays.values())
        small = (
            max(found.largest_size, unknowns) <= SMALL_SIZE
            and found.parts <= SMALL_PARTS
            and data_bytes <= SMALL_BYTES
            and request.options.starts <= 1
            and not has_callback
            and (kind == "problem" or method in ("Solve", "Explain"))
        )
        job = Job(
            secrets.token_hex(4), method, caller.tenant, key, structure_key, serialized, small
        )
        flow = Flow(caller.tenant, caller.context.peer(), small)
        points = inspection.points(request, arrays)
        require_few_points(points or 0)
        return cls(job, request, caller, flow, arrays, replies, unknowns, data_bytes, points)

    @property
    def is_pausable(self) -> bool:
        """A nonlinear sweep starts each point from the last, so a pause may change its path."""
        return self.job.method == "Sweep" and self.request.HasField("problem")

    def was_stopped_by_server(self, solution: Any) -> bool:
        """Only a Solution message that tells of the server's own limits names the job."""
        return self.job.id in solution.message

    def point(self, solution: Any) -> tuple[float, ...]:
        """The swept weights of a Solution message."""
        weights = {entry.name: entry.value for entry in solution.weights}
        return tuple(weights[axis.term] for axis in self.request.axes)


def _key(tenant: str, kind: str, problem: bytes | memoryview) -> str:
    digest = hashlib.sha256(f"{tenant} {kind} ".encode())
    digest.update(problem)
    return digest.hexdigest()


def _without_data(problem: Any) -> bytes:
    structure = type(problem)()
    structure.CopyFrom(problem)
    for _, part, data in part_messages(structure):
        for name in data:
            part.ClearField(name)
    return bytes(structure.SerializeToString())
