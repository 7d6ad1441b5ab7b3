"""Frames over one of Dask's connections.

Dask's writes never wait for the reader, and it drops a connection that stays full for half a
minute. So each end always reads, and tells the other how much it has passed on.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from distributed.comm import Comm
from distributed.protocol import to_serialize

from lsqfront_server.service.jobs import Frame, Kind, WorkerLostError

WINDOW_BYTES = 4 << 20
"""A frame is sent only while less than this is on its way."""
_OVERHEAD_BYTES = 4096
_INLINE_BYTES = 1 << 16  # Larger bodies travel beside the message, which saves a copy.


class Channel:
    """A `Transport` between the front end and a Dask worker."""

    def __init__(self, comm: Comm) -> None:
        self.lost = asyncio.Event()
        self._comm = comm
        self._incoming: asyncio.Queue[Frame | None] = asyncio.Queue()
        self._outgoing: asyncio.Queue[tuple[Kind, bytes | memoryview]] = asyncio.Queue()
        self._unconfirmed = self._taken = 0
        self._moved = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def over(cls, comm: Comm) -> AsyncIterator[Channel]:
        channel = cls(comm)
        pumps = [asyncio.create_task(channel._read()), asyncio.create_task(channel._write())]
        for pump in pumps:
            pump.add_done_callback(lambda _: channel.close())
        try:
            yield channel
        finally:
            channel.close()
            for pump in pumps:
                pump.cancel()

    @property
    def closing(self) -> bool:
        return self.lost.is_set()

    def send(self, kind: Kind, *pieces: bytes | memoryview) -> None:
        if not self.closing:
            self._outgoing.put_nowait((kind, pieces[0] if len(pieces) == 1 else b"".join(pieces)))

    async def drain(self) -> None:
        while not self._outgoing.empty() and not self.closing:
            await self._movement()

    async def receive(self) -> Frame:
        if self._taken >= WINDOW_BYTES // 4:
            taken, self._taken = self._taken, 0
            with suppress(OSError):
                await self._comm.write({"taken": taken})
        if (frame := await self._incoming.get()) is None:
            self._incoming.put_nowait(None)
            raise WorkerLostError
        self._taken += len(frame.body) + _OVERHEAD_BYTES
        return frame

    def close(self) -> None:
        if not self.closing:
            self.lost.set()
            self._moved.set()
            self._incoming.put_nowait(None)
            self._comm.abort()

    async def _movement(self) -> None:
        self._moved.clear()
        await self._moved.wait()

    async def _read(self) -> None:
        with suppress(OSError):
            while True:
                message = await self._comm.read()
                if "taken" in message:
                    self._unconfirmed -= message["taken"]
                    self._moved.set()
                else:
                    self._incoming.put_nowait(Frame(Kind(message["kind"]), bytes(message["body"])))

    async def _write(self) -> None:
        with suppress(OSError):
            while True:
                await self._write_one(*await self._outgoing.get())
                while self._unconfirmed >= WINDOW_BYTES:
                    await self._movement()

    async def _write_one(self, kind: Kind, body: bytes | memoryview) -> None:
        self._unconfirmed += len(body) + _OVERHEAD_BYTES
        self._moved.set()
        packed = bytes(body) if len(body) < _INLINE_BYTES else to_serialize(memoryview(body))
        await self._comm.write({"kind": int(kind), "body": packed})
