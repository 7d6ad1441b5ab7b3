"""The top level of a serialized message, so that its bulk is passed on without a copy."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from lsqfront.errors import ProblemError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class UnknownFieldError(ProblemError):
    """To ignore a field of a newer contract would be to solve another problem."""

    def __init__(self, message_name: str, number: int) -> None:
        super().__init__(f"Field {number} of the message {message_name} is unknown")


def require_known(message: Any) -> Any:
    """Returns a parsed message that has only fields of this contract, at its own level."""
    if unknown := UnknownFieldSet(message):
        raise UnknownFieldError(type(message).__name__, unknown[0].field_number)
    return message


def require_numbers(message: bytes | memoryview, name: str, known: Container[int]) -> None:
    """The same for a serialized message."""
    for number, _ in fields(message):
        if number not in known:
            raise UnknownFieldError(name, number)


def head(number: int, length: int) -> bytes:
    """What goes before a field that holds so many bytes."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def fields(message: bytes | memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number, with its value if that is a whole number, or else its bytes."""
    view, start = memoryview(message), 0
    while start < len(view):
        tag, start = _read_varint(view, start)
        number, form = tag >> 3, tag & 7
        if form in _FIXED_BYTES:
            value = _FIXED_BYTES[form]
        else:
            value, start = _read_varint(view, start)
        if form == _VARINT:
            yield number, value
        elif (form == _DELIMITED or form in _FIXED_BYTES) and start + value <= len(view):
            yield number, view[start : start + value]
            start += value
        else:
            raise DecodeError("A field is cut short, or is of an unknown form.")


def nested(message: bytes | memoryview, number: int) -> memoryview:
    """The message in a field. One that came in several parts is joined, which merges them."""
    parts = [value for n, value in fields(message) if n == number and not isinstance(value, int)]
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _read_varint(view: memoryview, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    number = 0
    for place, byte in enumerate(view[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise DecodeError("A number is cut short.")


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])
