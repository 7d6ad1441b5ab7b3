"""Large arrays travel in chunks, ahead of the message that names them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.v1.array_pb2 import Chunk
from lsqfront.wire.arrays import raw_bytes
from lsqfront.wire.fields import fields, head, nested, require_numbers

CHUNK_BYTES = 1 << 20
INLINE_BYTES = 1 << 20
"""The most array bytes in one message: far enough below gRPC's default limit of 4 MiB."""
LARGEST_INLINE = 1 << 18

_CHUNK_FIELD = 3  # In every stream's message.
_CHUNK_TAG = head(_CHUNK_FIELD, 0)[:1]
_NOTHING = memoryview(b"")
_PAGE_BYTES = 4096

Pieces: TypeAlias = tuple[bytes, memoryview]
"""A serialized message in two parts, so that its bulk need not be copied to put it together."""


class ChunkView(NamedTuple):
    """The fields of a `Chunk`, in their order."""

    handle: str
    size: int
    offset: int
    data: memoryview


def content_hash(array: Array) -> str:
    return hashlib.sha256(raw_bytes(array)).hexdigest()


def keep_message_memory() -> None:
    """glibc hands back each message's memory, and faults it in again for the next, until it has
    once freed a larger block."""
    np.empty(16 * CHUNK_BYTES, np.uint8)


class Parcel:
    """A `Store` that sends small arrays inline while there is room, and sets the rest aside."""

    def __init__(
        self, name: Callable[[Array], str] | None = None, largest: int = LARGEST_INLINE
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self._name, self._largest = name, largest
        self._room = INLINE_BYTES

    def __call__(self, array: Array) -> str | None:
        size = array.size * max(array.itemsize, 8)  # As plain numbers, an entry takes 8 bytes.
        if size <= min(self._room, self._largest):
            self._room -= size
            return None
        handle = self._name(array) if self._name else str(len(self.arrays))
        self.arrays[handle] = array
        return handle


def split(arrays: Mapping[str, Array]) -> Iterator[Pieces]:
    """The chunks of some arrays, each serialized as a message of any of the streams."""
    for handle, array in arrays.items():
        data = raw_bytes(array)
        for offset in range(0, len(data), CHUNK_BYTES):
            piece = data[offset : offset + CHUNK_BYTES]
            label = Chunk(handle=handle, size=len(data), offset=offset).SerializeToString()
            label += head(Chunk.DATA_FIELD_NUMBER, len(piece))
            yield head(_CHUNK_FIELD, len(label) + len(piece)) + label, piece


def serialized_chunks(arrays: Mapping[str, Array]) -> Iterator[bytes]:
    return (label + piece for label, piece in split(arrays))


def as_first_field(*parts: bytes) -> bytes:
    """A message whose field 1 is the message that these serialized parts make together."""
    return b"".join([head(1, sum(map(len, parts))), *parts])


def is_chunk(message: bytes) -> bool:
    """Whether a serialized message of any of the streams is a chunk."""
    return message.startswith(_CHUNK_TAG)


def parse_chunk(message: bytes) -> ChunkView:
    """The chunk in a serialized message of any of the streams. Its data is not copied."""
    found = dict(fields(nested(message, _CHUNK_FIELD)))
    match found.get(1, _NOTHING), found.get(2, 0), found.get(3, 0), found.get(4, _NOTHING):
        case memoryview() as handle, int(size), int(offset), memoryview() as data:
            return ChunkView(str(handle, errors="replace"), size, offset, data)
    raise DecodeError("A field of the chunk is of the wrong type.")


def parse_known_chunk(message: bytes, name: str) -> ChunkView:
    """As `parse_chunk`, for a message of this name that may hold nothing else."""
    require_numbers(message, name, [_CHUNK_FIELD])
    require_numbers(nested(message, _CHUNK_FIELD), "Chunk", Chunk.DESCRIPTOR.fields_by_number)
    return parse_chunk(message)


class Assembler:
    """Puts chunks together. `admit` is told each array's size before room is made for it."""

    def __init__(self, admit: Callable[[int], None] | None = None) -> None:
        self._admit = admit
        self._complete: dict[str, Array] = {}
        self._spare: dict[int, Array] = {}
        self._handle = ""
        self._array: Array = np.empty(0, np.uint8)
        self._filled = 0

    @property
    def midway(self) -> bool:
        return self._filled < self._array.size

    def expect(self, size: int) -> None:
        """Faults in the memory for an array now, while there is nothing else to do."""
        if size not in self._spare:
            self._spare[size] = np.empty(size, np.uint8)
            self._spare[size][::_PAGE_BYTES] = 0

    def add(self, chunk: Chunk | ChunkView) -> Array:
        """Copies a chunk into place, and returns that part of its array."""
        handle, size, offset, data = chunk.handle, chunk.size, chunk.offset, chunk.data
        if offset == 0:
            if self._admit is not None:
                self._admit(size)
            array = self._spare.pop(size) if size in self._spare else np.empty(size, np.uint8)
            self._handle, self._array, self._filled = handle, array, 0
        end = offset + len(data)
        if (handle, size, offset) != (self._handle, self._array.size, self._filled) or end > size:
            raise ProblemError(
                f"The chunk of {handle[:64]!r} at offset {offset} is out of order or too long; "
                "send one array at a time, from offset 0 to its size."
            )
        part = self._array[offset:end]
        part.data[:] = data
        self._filled = end
        if end == size:
            self._complete[handle] = self._array
            self._array, self._filled = np.empty(0, np.uint8), 0
        return part

    def take(self) -> dict[str, Array]:
        """Hands over the arrays that are complete."""
        arrays, self._complete = self._complete, {}
        return arrays


def loader(arrays: Mapping[str, Array]) -> Callable[[str], Array]:
    """A `Load` for arrays that came ahead of their message."""

    def load(handle: str) -> Array:
        if handle not in arrays:
            raise ProblemError(f"The chunks of {handle[:64]!r} must come before its message.")
        return arrays[handle]

    return load
