"""Frames on the socket between the front end and a worker: a kind, a length, then the body."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from lsqfront.wire.chunks import CHUNK_BYTES
from lsqfront_server.service.jobs import HEADER, Frame, Kind, WorkerLostError

_BUFFER_BYTES = CHUNK_BYTES + 4096


class FrameSocket(asyncio.BufferedProtocol):
    """The front end's end. Unlike asyncio's streams, it copies a frame's body only once."""

    def __init__(self) -> None:
        self.lost = asyncio.Event()
        self._transport: Any = None
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0
        self._wanted = len(self._buffer)
        self._frames: deque[Frame] = deque()
        self._queued_bytes = 0
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def closing(self) -> bool:
        return bool(self._transport.is_closing())

    async def receive(self) -> Frame:
        while not self._frames:
            if self.lost.is_set():
                raise WorkerLostError
            self._readable.clear()
            if not self.closing:
                self._transport.resume_reading()
            await self._readable.wait()
        frame = self._frames.popleft()
        self._queued_bytes -= len(frame.body)
        return frame

    def send(self, kind: Kind, *pieces: bytes | memoryview) -> None:
        """Never blocks or fails: `receive` is what reports a dead worker."""
        if not self.closing:
            self._transport.writelines([HEADER.pack(kind, sum(map(len, pieces))), *pieces])

    async def drain(self) -> None:
        await self._writable.wait()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        for event in (self.lost, self._readable, self._writable):
            event.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._wanted > len(self._buffer):
            self._buffer = memoryview(bytearray(self._buffer).ljust(self._wanted))
        return self._buffer[self._filled : self._wanted]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        start, self._wanted = 0, _BUFFER_BYTES
        while self._filled - start >= HEADER.size:
            kind, length = HEADER.unpack_from(self._buffer, start)
            end = start + HEADER.size + length
            if end > self._filled:
                # Reading only as far as the next header leaves little to move to the front.
                self._wanted = end - start + HEADER.size
                break
            self._frames.append(Frame(Kind(kind), self._buffer[end - length : end].tobytes()))
            self._queued_bytes += length
            start = end
        if start:
            self._filled -= start
            self._buffer[: self._filled] = self._buffer[start : start + self._filled]
            self._readable.set()
            if self._queued_bytes > CHUNK_BYTES:
                self._transport.pause_reading()
