"""The messages of one call, on their way from its workers to the client."""

from __future__ import annotations

import asyncio
import time
from collections import deque

from lsqfront.v1 import service_pb2 as pb
from lsqfront_server.service.jobs import Frame, Kind

ROOM_BYTES = 2 << 20
HEARTBEAT_SECONDS = 5.0
_OVERHEAD_BYTES = 256


class Outbox:
    """A queue bounded in bytes. The bound is lifted for a writer that hands back its worker."""

    def __init__(self) -> None:
        self.stage = "queued"
        self._frames: deque[Frame] = deque()
        self._bytes = 0
        self._closed = False
        self._last_kind = Kind.PROGRESS
        self._last_taken = time.monotonic()
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()
        self._lifted: set[object] = set()

    @property
    def full(self) -> bool:
        return self._bytes > ROOM_BYTES

    @property
    def nbytes(self) -> int:
        return self._bytes

    def stalled_for(self) -> float:
        """For how many seconds the reader has held up the writer."""
        return time.monotonic() - self._last_taken if self.full else 0.0

    async def put(self, *frames: Frame, writer: object = None) -> None:
        """No other writer's frame comes between these."""
        if frames[0].kind is Kind.PROGRESS and self.full:
            return
        self._frames.extend(frames)
        self._bytes += sum(len(frame.body) + _OVERHEAD_BYTES for frame in frames)
        self._filled.set()
        await self._room(writer)

    def lift_bound(self, writer: object) -> None:
        self._lifted.add(writer)
        self._emptied.set()

    async def restore_bound(self, writer: object) -> None:
        """Returns when the reader has caught up."""
        self._lifted.discard(writer)
        await self._room(writer)

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    def discard(self) -> None:
        """Drops what is unsent."""
        self._frames.clear()
        self._bytes = 0

    async def take(self) -> bytes | None:
        """The next message, a heartbeat after a long silence, or None at the end."""
        while not self._frames:
            if self._closed:
                return None
            self._filled.clear()
            timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._filled.set)
            await self._filled.wait()
            timer.cancel()
            # Nothing may come between chunks and the message that names them.
            if not self._frames and not self._closed and self._last_kind is not Kind.CHUNK:
                return pb.SolveResponse(progress={"stage": self.stage}).SerializeToString()
        self._last_kind, body = self._frames.popleft()
        self._last_taken = time.monotonic()
        self._bytes -= len(body) + _OVERHEAD_BYTES
        self._emptied.set()
        return body

    async def _room(self, writer: object) -> None:
        while self.full and writer not in self._lifted:
            self._emptied.clear()
            await self._emptied.wait()
