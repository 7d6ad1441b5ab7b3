"""Pairs each message with the dataclass of the same name.

A dataclass field `f` travels in the message field `f.lower()`, or in one member of the oneof
`f_kind`. A repeated message with a `name` is an ordered dict. A message with no dataclass, such
as `Operator` or `NamedArray`, only wraps its one value. So a new operator needs a message and no
code here. A dict that holds several kinds travels in a field for each, as `_BY_KIND` lists.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from lsqfront import jobs, limits, nonlinear, ops, parts, problem, requests, rules, solution
from lsqfront.arrays import Array
from lsqfront.ops import dynamics
from lsqfront.v1 import operator_pb2, problem_pb2, service_pb2, solution_pb2

MESSAGES: dict[str, Any] = {
    name: getattr(module, name)
    for module in (operator_pb2, problem_pb2, solution_pb2, service_pb2)
    for name in module.DESCRIPTOR.message_types_by_name
}


@dataclass(frozen=True, eq=False)
class Evaluate:
    """The server's request for a callback's residuals at some points, or its Jacobian at one."""

    points: Array
    jacobian: bool = False
    probe: bool = False


CLASSES: dict[str, type] = {"Evaluate": Evaluate} | {
    name: value
    for module in (
        ops,
        dynamics,
        parts,
        limits,
        problem,
        nonlinear,
        rules,
        requests,
        solution,
        jobs,
    )
    for name, value in vars(module).items()
    if name in MESSAGES and isinstance(value, type) and dataclasses.is_dataclass(value)
}


_BY_KIND = {("Problem", "constraints"): ("constraints", "inequalities", "norm_limits")}


@dataclass(frozen=True)
class Field:
    """A field of a message, with what the codec asks of its descriptor worked out once."""

    name: str
    kind: str
    """The name of its message type, "enum", or "" for a number or text."""
    form: str
    """"single", "list", "map" or "named"."""
    has_presence: bool


@dataclass(frozen=True)
class Slot:
    """One attribute of a dataclass, and the fields in which it can travel."""

    attribute: str
    fields: dict[str, Field]
    oneof: str | None
    required: bool


@cache
def slots(name: str) -> tuple[Slot, ...]:
    """The layout of a message. A wrapper has one slot."""
    descriptor = MESSAGES[name].DESCRIPTOR
    if name not in CLASSES:
        last = descriptor.fields[-1]
        attribute = (last.containing_oneof or last).name.removesuffix("_kind")
        return (_slot(descriptor, attribute, required=True),)
    missing = dataclasses.MISSING
    return tuple(
        _slot(descriptor, field.name, field.default is missing and field.default_factory is missing)
        for field in dataclasses.fields(CLASSES[name])
        if field.name.lower() in descriptor.fields_by_name
        or f"{field.name}_kind" in descriptor.oneofs_by_name
    )


def is_beyond_first_release(stated: requests.AnyProblem) -> bool:
    """Whether it has parts that release 0.1, which ignores unknown fields, would leave out."""
    return isinstance(stated, problem.Problem) and (stated.has_losses or bool(stated.limits))


def part_messages(problem: Any) -> Iterator[tuple[int, Any, tuple[str, ...]]]:
    """The messages of `Problem.parts`, each with its field's number and its fields of data."""
    for name in ("terms", *_BY_KIND["Problem", "constraints"]):
        number = problem.DESCRIPTOR.fields_by_name[name].number
        for part in getattr(problem, name):
            kind: Any = CLASSES[type(part).__name__]
            yield number, part, kind.DATA


def _slot(descriptor: Any, attribute: str, required: bool) -> Slot:
    oneof = descriptor.oneofs_by_name.get(f"{attribute}_kind")
    names = _BY_KIND.get((descriptor.name, attribute), [attribute.lower()])
    members = oneof.fields if oneof else [descriptor.fields_by_name[name] for name in names]
    fields = {member.name: _field(member) for member in members}
    return Slot(attribute, fields, oneof.name if oneof else None, required)


def _field(descriptor: Any) -> Field:
    message = descriptor.message_type
    if not descriptor.is_repeated:
        form = "single"
    elif message and message.GetOptions().map_entry:
        form = "map"
    else:
        form = "named" if message and "name" in message.fields_by_name else "list"
    kind = message.name if message else "enum" if descriptor.enum_type else ""
    return Field(descriptor.name, kind, form, descriptor.has_presence)
