"""A worker process: `python -m lsqfront_server.service.worker SETUP`, started by the pool."""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from threadpoolctl import ThreadpoolController

from lsqfront.arrays import Array
from lsqfront_server import engine
from lsqfront_server.service.executor import Frame, Job, Kind
from lsqfront_server.service.frames import HEADER
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.process import die_with_parent, reuse_freed_memory
from lsqfront_server.service.runner import Cancelled, Outgoing, Runner

_MAX_BUFFERS = 1000  # The kernel takes 1024 in one call.


class SocketLink:
    """A `Link` over the socket to the pool."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._sender = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None
        self._held: deque[Frame] = deque()

    def send(self, frames: Sequence[Outgoing]) -> None:
        buffers: list[bytes | memoryview] = []
        for kind, pieces in frames:
            buffers += [HEADER.pack(kind, sum(map(len, pieces))), *pieces]
        if self._sending is not None:
            self._sending.result()
            self._sending = None
        if frames[-1][0] is not Kind.SOLUTION or len(frames) == 1:
            self._write(buffers)
            return
        # A large point goes out while the next is computed. It must be under way before this
        # returns, since a factorisation may then keep the GIL for a long time.
        started = threading.Event()
        self._sending = self._sender.submit(self._write, buffers, started)
        started.wait()

    def receive(self, wait: bool) -> Frame | None:
        if self._held:
            return self._held.popleft()
        if not wait and not self._poll.poll(0):
            return None
        kind, body = self._read()
        return Frame(kind, body.tobytes())

    def fetch(self, handle: str) -> Array:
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
        head, _, request = frame[1].tobytes().partition(b"\n")
        fields = json.loads(head)
        threads = fields.pop("threads")
        return Job(request=request, **fields), threads

    def _read(self) -> tuple[Kind, Array]:
        kind, length = HEADER.unpack(self._read_exactly(HEADER.size).data)
        return Kind(kind), self._read_exactly(length)

    def _read_exactly(self, length: int) -> Array:
        body = np.empty(length, np.uint8)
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


def main(descriptor: int, limits: dict[str, int], warm_up: bool, wait: float) -> None:
    """`wait` is the most seconds for which the warm-up may delay the first job."""
    die_with_parent()
    reuse_freed_memory()
    # A supervisor may signal the whole group; the server drains, then stops its workers itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link, runner = SocketLink(socket.socket(fileno=descriptor)), Runner(Limits(**limits))
    description = engine.describe()
    if warm_up:
        # A replacement, which does not wait, lets the job that is queued for it go first.
        warming = threading.Timer(0.0 if wait else 1.0, runner.engine.warm_up)
        warming.daemon = True
        warming.start()
        warming.join(wait)
    libraries, modules, threads = ThreadpoolController(), len(sys.modules), 0
    gc.freeze()  # Collections need not walk the imported modules.
    with suppress(ConnectionError):
        link.send([(Kind.READY, [description.encode()])])
        while True:
            job, share = link.next_job()
            if modules != len(sys.modules):  # An import may have brought another BLAS.
                libraries, modules, threads = ThreadpoolController(), len(sys.modules), 0
            if threads != share:
                libraries.limit(limits=(threads := share))
            runner.run(job, link)
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
