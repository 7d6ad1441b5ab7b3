"""Walks dataclasses and messages side by side, as `schema` pairs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.ops import Operator
from lsqfront.parts import Term
from lsqfront.solution import Explanation, MethodReason, Status
from lsqfront.wire.arrays import Load, Store, read_array, read_sparse, write_array, write_sparse
from lsqfront.wire.schema import CLASSES, MESSAGES, Field, Slot, slots

_SUBJECTS = {"Term": "Term", "Block": "Block", "Datum": "Data"} | dict.fromkeys(
    ("Equality", "Inequality", "NormLimit"), "Constraint"
)
_SHAPES: dict[str, Any] = {
    "": (str, int),
    "Array": np.ndarray,
    "SparseMatrix": (sp.sparray, sp.spmatrix),
    "Operator": Operator,
    "Parameters": Mapping,
    "Callback": Callback,
}
"""The Python types that pick a member of a oneof, where no dataclass has its name."""
_LATER_FIELDS = ("loss", "squared"), ("loss_scale", 1.0)
"""Left out at these defaults, since a server from before them would refuse the term."""


def encode(value: Any, store: Store | None = None) -> Any:
    """The message for a problem, request or solution. Without a `store` every array is inline."""
    message = MESSAGES[type(value).__name__]()
    Encoder(store).write(message, value)
    return message


def decode(message: Any, load: Load | None = None) -> Any:
    """The checked problem, request or solution that a message describes."""
    return Decoder(load, writable=True).read(message)


class Encoder:
    """`plain` writes inline arrays as numbers, for clients in other languages."""

    def __init__(self, store: Store | None = None, plain: bool = False) -> None:
        self._store, self._plain = store, plain

    def write(self, message: Any, value: Any, without: str | None = None) -> None:
        """Fills an empty message, leaving out the attribute `without`."""
        name = type(message).__name__
        if name == "Array":
            write_array(message, value, self._store, self._plain)
        elif name == "SparseMatrix":
            write_sparse(message, value, self._store, self._plain)
        elif name == "Bounds":
            self.write(message.lower, value[0])
            self.write(message.upper, value[1])
        elif name == "MethodReason":
            message.method, message.reason = value
        elif name == "Callback":
            message.has_jacobian = value.has_jacobian
        elif name not in CLASSES:
            self._write_slot(message, slots(name)[0], value)
        else:
            message.SetInParent()
            parts = vars(value)
            if isinstance(value, NonlinearProblem) and value.callback is not None:
                parts = parts | {"residual": value.callback, "data": None}
            if isinstance(value, Term):
                parts = parts | {k: None for k, usual in _LATER_FIELDS if parts[k] == usual}
            for slot in slots(name):
                if (part := parts[slot.attribute]) is not None and slot.attribute != without:
                    self._write_slot(message, slot, part)

    def _write_slot(self, message: Any, slot: Slot, value: Any) -> None:
        field = _member_for(slot, value) if slot.oneof else next(iter(slot.fields.values()))
        if field.form == "single" and field.kind in ("", "enum"):
            try:
                setattr(message, field.name, value.value if field.kind else value)
            except (TypeError, ValueError) as error:
                raise ProblemError(f"{slot.attribute} cannot be {value!r}: {error}.") from None
            return
        target = getattr(message, field.name)
        if field.form == "single":
            self.write(target, value)
        elif field.form == "map":
            target.update(value)
        elif field.kind == "NamedNumber":
            for name, number in value.items():
                target.add(name=name, value=number)
        elif field.form == "named":
            for name, part in value.items():
                if len(slot.fields) > 1:
                    field = _member_for(slot, part)
                try:
                    self.write(getattr(message, field.name).add(name=name), part)
                except ProblemError as error:
                    raise _named(error, field, name) from None
        elif field.kind:
            for part in value:
                self.write(target.add(), part)
        else:
            target.extend(value)


class Decoder:
    """`callback` makes the stand-in for a client's function, given whether it has a Jacobian.

    `inspect` sees each object as it is made, innermost first, and may refuse it. Without
    `writable`, inline arrays are read-only, which spares a problem two copies of them.
    """

    def __init__(
        self,
        load: Load | None = None,
        callback: Callable[[bool], Callback] | None = None,
        inspect: Callable[[Any], None] | None = None,
        writable: bool = False,
    ) -> None:
        self._load, self._callback, self._inspect = load, callback, inspect
        self._writable = writable

    def read(self, message: Any, **known: Any) -> Any:
        """`known` gives attributes that are decoded already."""
        name = type(message).__name__
        if name == "Array":
            return read_array(message, self._load, self._writable)
        if name == "SparseMatrix":
            return read_sparse(message, self._load, self._writable)
        if name == "Bounds":
            given = {field.name: self.read(side) for field, side in message.ListFields()}
            return given.get("lower"), given.get("upper")
        if name == "MethodReason":
            return MethodReason(message.method, message.reason)
        if name == "Explanation":
            return Explanation(map(self.read, message.methods))
        if name == "Callback":
            if self._callback is None:
                raise ProblemError("A residual that is a function needs its client, in Exchange.")
            return self._callback(message.has_jacobian)
        for slot in slots(name):
            if slot.attribute not in known:
                value = self._read_slot(message, slot)
                if value is not None:
                    known[slot.attribute] = value
                elif slot.required:
                    if name != "Solution":  # It holds no x in a sweep of costs only.
                        raise ProblemError(f"The {name} message needs {' or '.join(slot.fields)}.")
                    known[slot.attribute] = None
        if name not in CLASSES:
            return known.popitem()[1]
        result = CLASSES[name](**known)
        if self._inspect is not None:
            self._inspect(result)
        return result

    def _read_slot(self, message: Any, slot: Slot) -> Any:
        """None where the message says nothing, so that the dataclass's default holds."""
        name = message.WhichOneof(slot.oneof) if slot.oneof else next(iter(slot.fields))
        if name is None:
            return None
        field = slot.fields[name]
        if field.has_presence and not message.HasField(name):
            return None
        value = getattr(message, name)
        if field.form == "single":
            if field.kind == "enum":
                return Status(value)
            return self.read(value) if field.kind else value
        if field.form == "named" and field.kind != "NamedNumber":
            parts = self._read_named(message, slot)
            return parts if parts or slot.required else None
        if not value and not slot.required:
            return None
        if field.form == "map":
            return dict(value)
        if field.kind == "NamedNumber":
            return {entry.name: entry.value for entry in value}
        return tuple(map(self.read, value) if field.kind else value)

    def _read_named(self, message: Any, slot: Slot) -> dict[str, Any]:
        parts = {}
        for field in slot.fields.values():
            for entry in getattr(message, field.name):
                try:
                    if entry.name in parts:
                        raise ProblemError("The name is used twice; rename one.")
                    parts[entry.name] = self.read(entry)
                except ProblemError as error:
                    raise _named(error, field, entry.name) from None
        return parts


def _member_for(slot: Slot, value: Any) -> Field:
    for field in slot.fields.values():
        if type(value) is CLASSES.get(field.kind) or isinstance(value, _SHAPES.get(field.kind, ())):
            return field
    kind = type(getattr(value, "wrapped", value)).__name__
    raise ProblemError(
        f"A {kind} is code, which is never sent to a server or saved. Give a dense or sparse "
        "matrix or an lf.ops operator in its place, or solve with lf.local()."
    )


def _named(error: ProblemError, field: Field, name: str) -> ProblemError:
    return ProblemError(f"{_SUBJECTS.get(field.kind, 'Array')} {name!r}: {error}")
