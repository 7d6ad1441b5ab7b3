"""Uploaded arrays, by token and content hash."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import grpc

from lsqfront.arrays import Array, frozen
from lsqfront.errors import ProblemError
from lsqfront.wire.chunks import Assembler, ChunkView
from lsqfront_server.service import metrics
from lsqfront_server.service.errors import CallError, busy

FRESH_SECONDS = 10.0
"""For this long after its last use an array may overfill the cache: its request is on the way."""
SILENCE_SECONDS = 60.0
"""An upload that stalls for this long loses the room that was set aside for it."""
_OVERHEAD_BYTES = 1024


@dataclass
class _Entry:
    array: Array
    used: float = 0.0
    users: int = 0


class Uploads:
    """Holds at most `max_bytes`, and of arrays that no call is using about `cache_bytes`."""

    def __init__(self, max_bytes: int, cache_bytes: int) -> None:
        self._max_bytes, self._cache_bytes = max_bytes, cache_bytes
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._bytes = 0
        metrics.STORED_BYTES.set_function(lambda: self._bytes)

    def missing(self, tenant: str, handles: Iterable[str]) -> list[str]:
        return [handle for handle in handles if self._touch(tenant, handle) is None]

    @contextmanager
    def using(self, tenant: str, handles: Collection[str]) -> Iterator[dict[str, Array]]:
        """The arrays behind some handles, which stay in the store meanwhile."""
        if missing := self.missing(tenant, handles):
            message = f"The array {missing[0][:64]!r} is not here; upload it and call again."
            raise CallError(grpc.StatusCode.NOT_FOUND, message)
        entries = {handle: self._entries[tenant, handle] for handle in handles}
        for entry in entries.values():
            entry.users += 1
        try:
            yield {handle: entry.array for handle, entry in entries.items()}
        finally:
            for handle, entry in entries.items():
                entry.users -= 1
                self._touch(tenant, handle)

    async def receive(self, tenant: str, chunks: AsyncIterator[ChunkView]) -> None:
        """Stores the arrays of one Upload call."""
        total = reserved = 0

        def admit(size: int) -> None:
            nonlocal total, reserved
            if assembler.midway:
                raise ProblemError("An array began before the last one was complete.")
            total += size + _OVERHEAD_BYTES
            if total > self._max_bytes:
                raise ProblemError(
                    f"The upload has at least {total >> 20} MiB; this server's limit is "
                    f"{self._max_bytes >> 20} MiB (--max-upload-mb)."
                )
            self._reserve(size + _OVERHEAD_BYTES)
            reserved = size + _OVERHEAD_BYTES

        assembler, digest = Assembler(admit), hashlib.sha256()
        try:
            with ExitStack() as held:
                while (chunk := await _next_in_time(chunks)) is not None:
                    part = assembler.add(chunk)
                    digest.update(part.data)
                    metrics.UPLOADED_BYTES.inc(part.size)
                    for handle, array in assembler.take().items():
                        if handle != digest.hexdigest():
                            raise ProblemError(f"{handle[:64]!r} is not its array's SHA-256.")
                        if (tenant, handle) in self._entries:
                            self._bytes -= reserved
                        self._entries.setdefault((tenant, handle), _Entry(frozen(array)))
                        reserved, digest = 0, hashlib.sha256()
                        held.enter_context(self.using(tenant, [handle]))
            if assembler.midway:
                raise ProblemError("The upload ended in the middle of an array.")
        finally:
            self._bytes -= reserved

    def _touch(self, tenant: str, handle: str) -> _Entry | None:
        if entry := self._entries.get((tenant, handle)):
            self._entries.move_to_end((tenant, handle))
            entry.used = time.monotonic()
        return entry

    def _reserve(self, size: int) -> None:
        stale, needed, evicted = time.monotonic() - FRESH_SECONDS, self._bytes + size, []
        for key, entry in self._entries.items():
            if needed <= self._max_bytes and (needed <= self._cache_bytes or entry.used > stale):
                break
            if not entry.users:
                evicted.append(key)
                needed -= entry.array.nbytes + _OVERHEAD_BYTES
        if needed > self._max_bytes:
            raise busy("The room for uploads is taken by calls under way.", 0.5)
        for key in evicted:
            del self._entries[key]
        self._bytes = needed


async def _next_in_time(chunks: AsyncIterator[ChunkView]) -> ChunkView | None:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await anext(chunks, None)
    except TimeoutError:
        raise CallError(grpc.StatusCode.UNAVAILABLE, "The upload stalled.") from None
