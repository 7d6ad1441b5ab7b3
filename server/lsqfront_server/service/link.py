"""The worker's end of its socket to the front end."""

from __future__ import annotations

import json
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.service.jobs import HEADER, Frame, Job, Kind

Outgoing: TypeAlias = tuple[Kind, Sequence[bytes | memoryview]]
"""A frame whose body is still in pieces."""

_MAX_BUFFERS = 1000  # The kernel takes 1024 in one call.


class Cancelled(BaseException):
    """Unwinds the engine. It is no `Exception`, so that no fallback in there catches it."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._sender = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None
        self._held: deque[Frame] = deque()
        self._spare = np.empty(1 << 16, np.uint8)

    def send(self, frames: Sequence[Outgoing]) -> None:
        """Sends in order. It may return early, but blocks while an earlier batch is unsent."""
        buffers: list[bytes | memoryview] = []
        for kind, pieces in frames:
            buffers += [HEADER.pack(kind, sum(map(len, pieces))), *pieces]
        self.flush()
        if frames[-1][0] is not Kind.SOLUTION or len(frames) == 1:
            self._write(buffers)
            return
        # A large point goes out while the next is computed. It must be under way before this
        # returns, since a factorisation may then keep the GIL for a long time.
        started = threading.Event()
        self._sending = self._sender.submit(self._write, buffers, started)
        started.wait()

    def flush(self) -> None:
        if self._sending is not None:
            self._sending.result()
            self._sending = None

    def receive(self, wait: bool) -> Frame | None:
        """The next REPLY, PAUSE or CANCEL; None if there is none and `wait` is false."""
        if self._held:
            return self._held.popleft()
        if not wait and not self._poll.poll(0):
            return None
        kind, body = self._read()
        return Frame(kind, body.tobytes())

    def stays_idle(self, seconds: float) -> bool:
        """Waits so long for a frame, and says whether none came."""
        return not self._poll.poll(1000 * seconds)

    def fetch(self, handle: str) -> Array:
        """The bytes of one of the job's uploads."""
        self.send([(Kind.FETCH, [handle.encode()])])
        while True:
            kind, body = self._read()
            if kind is Kind.ARRAY:
                return body
            if kind is Kind.CANCEL:
                raise Cancelled
            self._held.append(Frame(kind, body.tobytes()))

    def next_job(self) -> tuple[Job, int]:
        """The next job and its share of the threads. Frames meant for the last one are skipped."""
        self._held.clear()
        while (frame := self._read())[0] is not Kind.JOB:
            pass
        fields = json.loads(frame[1].tobytes())
        threads = fields.pop("threads")
        return Job(request=self._read()[1].data, **fields), threads

    def _read(self) -> tuple[Kind, Array]:
        kind, length = HEADER.unpack(self._fill(self._spare[: HEADER.size]).data)
        try:
            body = np.empty(length, np.uint8)
        except MemoryError:
            for start in range(0, length, len(self._spare)):  # Or the next frame would be lost.
                self._fill(self._spare[: length - start])
            raise
        return Kind(kind), self._fill(body)

    def _fill(self, body: Array) -> Array:
        left = body.data
        while left:
            if not (count := self._socket.recv_into(left, 0, socket.MSG_WAITALL)):
                os._exit(0)  # The server has gone.
            left = left[count:]
        return body

    def _write(
        self, buffers: list[bytes | memoryview], started: threading.Event | None = None
    ) -> None:
        if started is not None:
            started.set()
        while buffers:
            sent = self._socket.sendmsg(buffers[:_MAX_BUFFERS])
            while buffers and sent >= len(buffers[0]):
                sent -= len(buffers.pop(0))
            if sent:
                buffers[0] = buffers[0][sent:]
