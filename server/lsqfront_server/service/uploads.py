"""Uploaded arrays, by token and content hash.

A worker keeps what it has fetched, and a client uploads again what the server has lost. So room
can always be taken back, and the only question is from whom.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import grpc

from lsqfront.arrays import Array, frozen
from lsqfront.errors import ProblemError
from lsqfront.wire.chunks import Assembler, ChunkView
from lsqfront_server.service import metrics
from lsqfront_server.service.errors import CallError, busy, missing_array, refuse_early_end

FRESH_SECONDS = 10.0
"""For this long after its last use an array may overfill the cache: its request is on the way."""
SILENCE_SECONDS = 60.0
"""An upload that stalls for this long loses the room that was set aside for it."""
_OVERHEAD_BYTES = 1024
_NO_ROOM = "The room for uploads (--max-upload-mb) is taken by jobs that have yet to start."


class Lease(dict[str, Array]):
    """The arrays of one call, by handle. The store takes out any that it evicts."""

    is_fetched = False
    """A worker has them, so they are needed again only if the job moves."""

    def __missing__(self, handle: str) -> NoReturn:
        raise missing_array(handle)


@dataclass(eq=False)
class _Entry:
    tenant: str
    handle: str
    array: Array
    stored: float = field(default_factory=time.monotonic)
    used: float = 0.0
    is_awaited: bool = True
    """It was uploaded or asked after, and no request has named it since."""
    leases: dict[int, Lease] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes + _OVERHEAD_BYTES


@dataclass(eq=False)
class _Reservation:
    """The room for an array that is on its way."""

    tenant: str
    timer: asyncio.Timeout
    nbytes: int = 0
    wanted: int = 0
    is_revoked: bool = False


class Uploads:
    """Holds at most `max_bytes`, and of arrays that no call is using about `cache_bytes`."""

    def __init__(self, max_bytes: int, cache_bytes: int) -> None:
        self._max_bytes, self._cache_bytes = max_bytes, cache_bytes
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._reservations: list[_Reservation] = []
        self._bytes = 0
        metrics.STORED_BYTES.set_function(lambda: self._bytes)

    def missing(self, tenant: str, handles: Iterable[str]) -> list[str]:
        return [handle for handle in handles if not self._touch(tenant, handle, is_awaited=True)]

    @contextmanager
    def using(
        self, tenant: str, handles: Collection[str], is_awaited: bool = False
    ) -> Iterator[Lease]:
        if missing := self.missing(tenant, handles):
            raise missing_array(missing[0])
        lease = Lease()
        for handle in handles:
            entry = self._entries[tenant, handle]
            entry.leases[id(lease)], entry.is_awaited, lease[handle] = lease, False, entry.array
        try:
            yield lease
        finally:
            for handle in lease:
                del self._entries[tenant, handle].leases[id(lease)]
                self._touch(tenant, handle, is_awaited)
            lease.clear()

    async def receive(self, tenant: str, chunks: AsyncIterator[ChunkView]) -> None:
        """Stores the arrays of one Upload call."""
        room = _Reservation(tenant, asyncio.timeout(SILENCE_SECONDS))
        self._reservations.append(room)
        try:
            async with room.timer:
                await self._assemble(room, chunks)
        except CallError:
            self._release_awaited(room)
            raise
        except TimeoutError:
            if not room.is_revoked:
                raise CallError(grpc.StatusCode.UNAVAILABLE, "The upload stalled.") from None
            raise busy(_NO_ROOM, 0.5) from None
        finally:
            self._reservations.remove(room)
            self._bytes -= room.nbytes

    async def _assemble(self, room: _Reservation, chunks: AsyncIterator[ChunkView]) -> None:
        tenant, total = room.tenant, 0

        def admit(size: int) -> None:
            nonlocal total
            if assembler.midway:
                raise ProblemError("An array began before the last one was complete.")
            total += size + _OVERHEAD_BYTES
            if total > self._max_bytes:
                raise ProblemError(
                    f"The upload has at least {total >> 20} MiB; this server's limit is "
                    f"{self._max_bytes >> 20} MiB (--max-upload-mb)."
                )
            room.wanted = size + _OVERHEAD_BYTES
            self._make_room(tenant, room.wanted)
            room.nbytes = room.wanted
            self._bytes += room.nbytes

        assembler, digest = Assembler(admit), hashlib.sha256()
        with ExitStack() as held:
            async for chunk in chunks:
                if room.is_revoked or room.timer.expired():
                    raise TimeoutError
                room.timer.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
                part = assembler.add(chunk)
                digest.update(part.data)
                metrics.UPLOADED_BYTES.inc(part.size)
                for handle, array in assembler.take().items():
                    if handle != digest.hexdigest():
                        raise ProblemError(f"{handle[:64]!r} is not its array's SHA-256.")
                    if (tenant, handle) in self._entries:
                        self._bytes -= room.nbytes
                    self._entries.setdefault(
                        (tenant, handle), _Entry(tenant, handle, frozen(array))
                    )
                    room.nbytes, digest = 0, hashlib.sha256()
                    held.enter_context(self.using(tenant, [handle], is_awaited=True))
        if assembler.midway:
            await refuse_early_end("The upload ended in the middle of an array.")

    def _release_awaited(self, refused: _Reservation) -> None:
        """Half a problem must not keep others out. If the whole cannot fit, that half goes, so
        that the client sends all of it at once and hears of the limit."""
        entries = self._entries.values()
        own = [e for e in entries if e.tenant == refused.tenant and e.is_awaited and not e.leases]
        cannot_fit = refused.wanted + sum(entry.nbytes for entry in own) > self._max_bytes
        for entry in own:
            entry.is_awaited = False
            if cannot_fit:
                self._evict(entry)

    def _touch(self, tenant: str, handle: str, is_awaited: bool) -> bool:
        if entry := self._entries.get((tenant, handle)):
            self._entries.move_to_end((tenant, handle))
            entry.used = time.monotonic()
            entry.is_awaited |= is_awaited
        return entry is not None

    def _make_room(self, tenant: str, size: int) -> None:
        stale, needed = time.monotonic() - FRESH_SECONDS, self._bytes + size
        evicted: dict[_Entry | _Reservation, None] = {}
        for entry in self._entries.values():
            if needed <= self._cache_bytes or entry.used > stale:
                break
            if not entry.leases:
                evicted[entry] = None
                needed -= entry.nbytes
        candidates = self._evictable(tenant, size, stale)
        while needed > self._max_bytes:
            if (holder := next(candidates, None)) is None:
                raise busy(_NO_ROOM, 0.5)
            if holder not in evicted:
                evicted[holder] = None
                needed -= holder.nbytes
        for holder in evicted:
            self._evict(holder)

    def _evictable(self, tenant: str, size: int, stale: float) -> Iterator[_Entry | _Reservation]:
        """What `tenant` may displace for `size` bytes, in the order of least harm."""
        needed: list[_Entry | _Reservation] = []
        fetched = []
        for entry in self._entries.values():
            is_awaited = entry.is_awaited and entry.used > stale
            if is_awaited or not all(lease.is_fetched for lease in entry.leases.values()):
                needed.append(entry)
            elif entry.leases:
                fetched.append(entry)
            else:
                yield entry
        yield from fetched
        needed += (room for room in self._reservations if room.nbytes)
        held = Counter({tenant: size})
        for holder in needed:
            held[holder.tenant] += holder.nbytes
        share = self._max_bytes / len(held)
        for holder in reversed(needed):
            # Two tokens that each need more than a share get the room alternately.
            stored = holder.stored if isinstance(holder, _Entry) else math.inf
            has_claim = holder.tenant != tenant and (held[tenant] <= share or stored < stale)
            if has_claim and held[holder.tenant] > share:
                held[holder.tenant] -= holder.nbytes
                yield holder

    def _evict(self, holder: _Entry | _Reservation) -> None:
        self._bytes -= holder.nbytes
        if isinstance(holder, _Entry):
            del self._entries[holder.tenant, holder.handle]
            for lease in holder.leases.values():
                del lease[holder.handle]
        else:
            holder.nbytes, holder.is_revoked = 0, True
            if not holder.timer.expired():
                holder.timer.reschedule(0)
