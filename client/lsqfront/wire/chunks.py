"""Large arrays travel in chunks, ahead of the message that names them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.v1.array_pb2 import Chunk
from lsqfront.v1.service_pb2 import UploadRequest
from lsqfront.wire.arrays import raw_bytes

CHUNK_BYTES = 1 << 20
INLINE_BYTES = 1 << 20
"""The most array bytes in one message: far enough below gRPC's default limit of 4 MiB."""
LARGEST_INLINE = 1 << 18

_CHUNK_TAG = b"\x1a"  # Field 3, which is the chunk in every stream's message.
_DATA_TAG = b"\x22"  # Field 4 of a Chunk.
_HEAD_TAGS = b"\x0a\x10\x18"  # Its handle, size and offset.
_HEAD_BYTES = 1024
_PAGE_BYTES = 4096

Pieces: TypeAlias = tuple[bytes, memoryview]
"""A serialized message in two parts, so that its bulk need not be copied to put it together."""


def content_hash(array: Array) -> str:
    return hashlib.sha256(raw_bytes(array)).hexdigest()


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
            head = Chunk(handle=handle, size=len(data), offset=offset).SerializeToString()
            head += _DATA_TAG + _varint(len(piece))
            yield _CHUNK_TAG + _varint(len(head) + len(piece)) + head, piece


def serialized_chunks(arrays: Mapping[str, Array]) -> Iterator[bytes]:
    return (head + piece for head, piece in split(arrays))


def as_first_field(*parts: bytes) -> bytes:
    """A message whose field 1 is the message that these serialized parts make together."""
    return b"".join([b"\x0a", _varint(sum(map(len, parts))), *parts])


def is_chunk(message: bytes) -> bool:
    """Whether a serialized message of any of the streams is a chunk."""
    return message.startswith(_CHUNK_TAG)


def parse_chunk(message: bytes) -> tuple[Chunk, bytes | memoryview]:
    """A chunk from a server, and its data: without a copy, where `split` laid it out."""
    if len(message) > _HEAD_BYTES:
        _, start = _read_varint(message, 1)
        end = start
        while message[end] in _HEAD_TAGS:
            number, after = _read_varint(message, end + 1)
            end = after + (number if message[end] == _HEAD_TAGS[0] else 0)
        length, after = _read_varint(message, end + 1)
        if message[end] == _DATA_TAG[0] and after + length == len(message):
            return Chunk.FromString(message[start:end]), memoryview(message)[after:]
    chunk = UploadRequest.FromString(message).chunk
    return chunk, chunk.data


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

    def add(self, chunk: Any, data: bytes | memoryview | None = None) -> Array:
        """Copies a chunk into place, and returns that part of its array."""
        handle, size, offset = chunk.handle, chunk.size, chunk.offset
        data = chunk.data if data is None else data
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


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    end = next(i for i in itertools.count(start) if message[i] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[start:end])), end


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])
