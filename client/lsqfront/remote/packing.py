"""Serializes problems for a server. No array can change, so each is hashed only once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from lsqfront.arrays import Array, changed
from lsqfront.problem import Part, Problem, without_data
from lsqfront.requests import AnyProblem
from lsqfront.structure import Structure
from lsqfront.v1 import problem_pb2
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import Encoder
from lsqfront.wire.chunks import LARGEST_INLINE, Parcel, content_hash
from lsqfront.wire.fields import head
from lsqfront.wire.schema import MESSAGES, part_messages

SMALL_UNKNOWNS = 1000
INLINE_USES = 8
"""A small problem travels inline to spare an upload, until the upload would be the cheaper."""
ALWAYS_INLINE_BYTES = 16 << 10


class Packed(NamedTuple):
    pieces: list[bytes]
    """Joined, they are a serialized message. Problems of one structure share most of them."""
    arrays: dict[str, Array]
    """Those that it names by handle."""

    def as_field(self, number: int) -> Packed:
        return Packed([head(number, sum(map(len, self.pieces))), *self.pieces], self.arrays)


@dataclass
class _Template:
    """A structure's messages, which lack the data."""

    parts: list[tuple[int, Packed]]
    """Each term and then each constraint, with the number of its field in Problem."""
    rest: Packed
    sides: dict[tuple[int, str], tuple[Array, Packed]] = field(default_factory=dict)
    """By part and field, the latest array of data that went by handle."""


class Packer:
    """Gives requests that hold only a problem. Serialized messages merge when they are joined."""

    def __init__(self) -> None:
        self._uses: WeakKeyDictionary[Structure | AnyProblem, int] = WeakKeyDictionary()
        self._templates: WeakKeyDictionary[Structure, _Template] = WeakKeyDictionary()
        self._packed: WeakKeyDictionary[AnyProblem, Packed] = WeakKeyDictionary()
        self._new: WeakSet[AnyProblem] = WeakSet()

    def __contains__(self, problem: AnyProblem) -> bool:
        return problem in self._packed

    def packed(self, problem: AnyProblem) -> Packed:
        key = problem.structure if isinstance(problem, Problem) else problem
        uses = self._uses[key] = self._uses.get(key, 0) + 1
        is_small = problem.size <= SMALL_UNKNOWNS
        is_due = is_small and uses == INLINE_USES
        if not is_due and (packed := self._packed.get(problem)):
            return packed
        # A server knows a structure by its bytes, so those of a large one never change.
        goes_inline = (is_small or key is problem) and not is_due
        parcel = Parcel(content_hash, LARGEST_INLINE if goes_inline else ALWAYS_INLINE_BYTES)
        if isinstance(problem, Problem):
            template = None if is_due else self._templates.get(problem.structure)
            template = template or _template(problem, parcel)
            packed = self._filled(template, problem, is_repeat=uses > 1)
        else:
            request = pb.SolveRequest()
            Encoder(parcel).write(request.nonlinear_problem, problem)
            packed = Packed([request.SerializeToString()], parcel.arrays)
        # Most small problems are sent only once, and are not worth a copy in memory.
        if uses > 1 or packed.arrays or not is_small:
            self._packed[problem] = packed
            if isinstance(problem, Problem) and template:
                self._templates[problem.structure] = template
        return packed

    def take_is_new(self, problem: AnyProblem) -> bool:
        """True once for new data by handle, which a request would only find missing."""
        is_new = problem in self._new
        self._new.discard(problem)
        return is_new

    def _filled(self, template: _Template, problem: Problem, is_repeat: bool) -> Packed:
        parcel, parts = Parcel(content_hash), []
        for index, part in enumerate(problem.parts):
            number, blank = template.parts[index]
            pieces = [blank]
            for name in part.DATA:
                if (side := getattr(part, name)) is None:
                    continue
                latest, packed = template.sides.get((index, name), (None, blank))
                if side is not latest and (packed := _side(part, name, parcel)).arrays:
                    template.sides[index, name] = side, packed
                    if is_repeat:
                        self._new.add(problem)
                pieces.append(packed)
            parts.append(_joined(pieces).as_field(number))
        return _joined([*parts, template.rest]).as_field(pb.SolveRequest.PROBLEM_FIELD_NUMBER)


def _template(problem: Problem, parcel: Parcel) -> _Template:
    message: Any = problem_pb2.Problem()
    terms, constraints = map(without_data, (problem.terms, problem.constraints))
    Encoder(parcel).write(message, changed(problem, terms=terms, constraints=constraints))
    parts = [(n, Packed([part.SerializeToString()], {})) for n, part, _ in part_messages(message)]
    for number in {number for number, _ in parts}:
        message.ClearField(message.DESCRIPTOR.fields_by_number[number].name)
    return _Template(parts, Packed([message.SerializeToString()], parcel.arrays))


def _side(part: Part, name: str, parcel: Parcel) -> Packed:
    """The part's message, with only this array of its data."""
    message = MESSAGES[type(part).__name__]()
    array = getattr(message, name)
    Encoder(parcel).write(array, getattr(part, name))
    handle = array.handle
    return Packed([message.SerializeToString()], {handle: parcel.arrays[handle]} if handle else {})


def _joined(messages: list[Packed]) -> Packed:
    pieces = [piece for message in messages for piece in message.pieces]
    return Packed(pieces, {h: array for message in messages for h, array in message.arrays.items()})
