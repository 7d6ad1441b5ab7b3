"""What the front end learns from a request, and refuses, without decoding it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import MAX_STARTS
from lsqfront.ops.dynamics import Layout
from lsqfront.wire.arrays import MAX_AXES, entry_count
from lsqfront.wire.fields import require_known
from lsqfront.wire.schema import part_messages
from lsqfront_server.service.limits import MAX_NESTING, MAX_PARTS, Limits

BEYOND_ANY_LIMIT = 1 << 62

_OPERATOR_FIELD = 2  # In a term, and in every kind of constraint.
_SIZES = frozenset({"size", "steps", "columns", "window", "count"})
_SHAPES = frozenset({"grid", "shape"})


class TooManyPartsError(ProblemError):
    pass


@dataclass
class Inspection:
    most_parts: int
    handles: set[str] = field(default_factory=set)
    largest_size: int = 0
    parts: int = 0

    @classmethod
    def of(cls, request: Any, limits: Limits, most_parts: int = MAX_PARTS) -> Inspection:
        inspection = cls(most_parts)
        inspection.visit(request)
        limits.require_unknowns(inspection.largest_size)
        if request.options.starts > MAX_STARTS:
            raise ProblemError(f"A multistart has at most {MAX_STARTS} starts.")
        return inspection

    def visit(self, message: Any, nesting: int = 0) -> None:
        self.parts += 1
        if self.parts > self.most_parts:
            raise TooManyPartsError(
                f"The request has more than {self.most_parts} parts; join small terms into one "
                "matrix."
            )
        require_known(message)
        name = type(message).__name__
        if name == "Array":
            _require_few_axes("shape", message.shape)
            if message.handle:
                self.handles.add(message.handle)
            return
        if name == "Operator" and (nesting := nesting + 1) > MAX_NESTING:
            raise ProblemError(f"Operators are nested more than {MAX_NESTING} deep; use one Stack.")
        for descriptor, value in message.ListFields():
            if descriptor.message_type is None:
                self._note_size(descriptor.name, value)
            elif not descriptor.is_repeated:
                self.visit(value, nesting)
            elif not descriptor.message_type.GetOptions().map_entry:
                for part in value:
                    self.visit(part, nesting)

    def _note_size(self, name: str, value: Any) -> None:
        if name in _SIZES:
            self.largest_size = max(self.largest_size, value)
        elif name in _SHAPES:
            _require_few_axes(name, value)
            self.largest_size = max(self.largest_size, math.prod(value))


def _require_few_axes(name: str, sizes: Any) -> None:
    if len(sizes) > MAX_AXES:
        raise ProblemError(f"A {name} has {len(sizes)} axes; the limit is {MAX_AXES}.")


def unknowns(request: Any, arrays: Mapping[str, Array]) -> int:
    """The size of x, if the request proves valid."""
    if request.HasField("nonlinear_problem"):
        problem = request.nonlinear_problem
        starts = [entry.value for entry in problem.start.values] or [problem.start_array]
        return sum(entry_count(start, arrays) for start in starts)
    for _, part, _ in part_messages(request.problem):
        operator = part.DESCRIPTOR.fields_by_number[_OPERATOR_FIELD].name
        return _columns(getattr(part, operator), arrays)
    return 0


def points(request: Any, arrays: Mapping[str, Array]) -> int | None:
    """How many solutions a request asks for; None where the solver picks them."""
    axes = getattr(request, "axes", ())
    if not all(axis.HasField("weights") for axis in axes):
        return None
    count = 1
    for axis in axes:
        count = min(count * entry_count(axis.weights, arrays), BEYOND_ANY_LIMIT)
    return count


def _columns(operator: Any, arrays: Mapping[str, Array]) -> int:
    if (kind := operator.WhichOneof("value_kind")) is None:
        return 0
    part = getattr(operator, kind)
    match kind:
        case "matrix":
            return int(part.sparse.columns or math.prod(part.dense.shape[1:]))
        case "diagonal":
            return entry_count(part.values, arrays)
        case "scaled" | "channels":
            return _columns(part.operator, arrays) * getattr(part, "count", 1)
        case "product":
            return _columns(part.right, arrays)
        case "stack":
            return _columns(part.operators[0], arrays) if part.operators else 0
        case "dynamics":
            states, inputs = [1, 1, *part.b.shape][-2:]
            return Layout(part.steps, (states,), inputs).size
        case "outputs":
            return Layout(part.steps, tuple(part.groups), part.inputs).size
        case "lags":
            return int(part.window)
    return int(math.prod(part.grid) if hasattr(part, "grid") else getattr(part, "size", 0))
