"""What the front end learns from a request, and refuses, without decoding it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from lsqfront.errors import ProblemError
from lsqfront.nonlinear import MAX_STARTS
from lsqfront.wire.arrays import MAX_AXES
from lsqfront_server.service.limits import MAX_NESTING, MAX_PARTS, Limits

_SIZES = frozenset({"size", "steps", "columns", "window", "count"})
_SHAPES = frozenset({"grid", "shape"})


@dataclass
class Survey:
    """What the front end learns from a request without decoding it."""

    handles: set[str] = field(default_factory=set)
    largest_size: int = 0
    parts: int = 0

    @classmethod
    def of(cls, request: Any, limits: Limits) -> Survey:
        survey = cls()
        survey._visit(request, 0)
        limits.require_unknowns(survey.largest_size)
        if request.options.starts > MAX_STARTS:
            raise ProblemError(f"A multistart has at most {MAX_STARTS} starts.")
        return survey

    def _visit(self, message: Any, nesting: int) -> None:
        self.parts += 1
        if self.parts > MAX_PARTS:
            raise ProblemError(
                f"The request has more than {MAX_PARTS} parts; join small terms into one matrix."
            )
        name = type(message).__name__
        if name == "Array":
            if message.handle:
                self.handles.add(message.handle)
            return
        if name == "Operator" and (nesting := nesting + 1) > MAX_NESTING:
            raise ProblemError(f"Operators are nested more than {MAX_NESTING} deep; use one Stack.")
        for descriptor, value in message.ListFields():
            if descriptor.message_type is None:
                self._note_size(descriptor.name, value)
            elif not descriptor.is_repeated:
                self._visit(value, nesting)
            elif not descriptor.message_type.GetOptions().map_entry:
                for part in value:
                    self._visit(part, nesting)

    def _note_size(self, name: str, value: Any) -> None:
        if name in _SIZES:
            self.largest_size = max(self.largest_size, value)
        elif name in _SHAPES:
            if len(value) > MAX_AXES:
                raise ProblemError(f"A {name} has {len(value)} axes; the limit is {MAX_AXES}.")
            self.largest_size = max(self.largest_size, math.prod(value))
