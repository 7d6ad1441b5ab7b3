"""The executor that runs jobs in worker processes on this machine."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict

import structlog
from cachetools import LRUCache

from lsqfront.arrays import Array
from lsqfront.wire.arrays import raw_bytes
from lsqfront_server.service import metrics
from lsqfront_server.service.executor import FINAL, PROBLEMS_KEPT, Frame, Job, Kind, WorkerLostError
from lsqfront_server.service.frames import FrameSocket
from lsqfront_server.service.limits import Limits

CANCEL_SECONDS = 0.2
"""How long a cancelled job has to stop by itself, which keeps its worker's caches."""
_SOCKET_BYTES = 4 << 20
# Idle BLAS threads would otherwise spin on the core that is delivering the last answer.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "16"}

log = structlog.get_logger()


class _Worker:
    """One process, and a `Task` for whichever job it holds."""

    def __init__(self, process: subprocess.Popen[bytes], link: FrameSocket) -> None:
        self.process, self.link = process, link
        self.problems: LRUCache[str, bool] = LRUCache(PROBLEMS_KEPT)
        self._arrays: Mapping[str, Array] = {}
        self._running = False

    def begin(self, job: Job, arrays: Mapping[str, Array], threads: int) -> None:
        self._arrays, self._running = arrays, True
        self.problems[job.problem_key] = True
        fields = vars(job) | {"threads": threads}
        del fields["request"]
        self.link.send(Kind.JOB, json.dumps(fields).encode() + b"\n", job.request)

    async def receive(self) -> Frame:
        while (frame := await self.link.receive()).kind is Kind.FETCH:
            if (array := self._arrays.get(frame.body.decode())) is not None:
                self.link.send(Kind.ARRAY, raw_bytes(array))
        self._running = frame.kind not in FINAL
        return frame

    async def send(self, frame: Frame) -> None:
        self.link.send(frame.kind, frame.body)
        await self.link.drain()

    async def end(self) -> None:
        """Leaves the worker idle or dead."""
        self._arrays = {}
        if not self._running:
            return
        self.link.send(Kind.CANCEL)
        try:
            with suppress(TimeoutError, WorkerLostError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    while self._running:
                        await self.receive()
        finally:
            if self._running:
                self.link.close()


class _Seat:
    """Keeps one worker alive."""

    def __init__(self, limits: Limits, warm_up_seconds: float) -> None:
        self.busy = False
        self.worker: _Worker | None = None
        self.description = ""
        self._limits, self._warm_up_seconds = limits, warm_up_seconds
        self._changed = asyncio.Event()
        self._failures = 0

    async def ready(self) -> _Worker:
        failures = self._failures
        while self.worker is None or self.worker.link.closing:
            if self._failures > failures:
                raise WorkerLostError
            self._changed.clear()
            await self._changed.wait()
        return self.worker

    async def keep_filled(self) -> None:
        wait = self._warm_up_seconds
        while True:
            try:
                await self._live(wait)
            except (OSError, WorkerLostError) as error:
                log.error("worker did not start", error=repr(error))
                self._failures += 1
                self._changed.set()
                await asyncio.sleep(0.5)
            metrics.WORKER_RESTARTS.inc()
            wait = 0.0

    async def _live(self, wait: float) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            loop = asyncio.get_running_loop()
            _, link = await loop.create_unix_connection(FrameSocket, sock=ours.dup())
            process = self._spawn(theirs.fileno(), wait)
        try:
            self.description = (await link.receive()).body.decode()
            self.worker = _Worker(process, link)
            self._changed.set()
            await link.lost.wait()
        finally:
            self.worker = None
            link.close()
            process.kill()
            await asyncio.to_thread(process.wait)
        log.info("worker replaced", pid=process.pid, exit_code=process.returncode)

    def _spawn(self, descriptor: int, wait: float) -> subprocess.Popen[bytes]:
        setup = {"descriptor": descriptor, "limits": asdict(self._limits), "wait": wait}
        setup["warm_up"] = self._warm_up_seconds > 0
        environment = _QUIET_THREADS | dict(os.environ)
        environment.pop("LSQFRONT_TOKEN", None)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "lsqfront_server.service.worker", json.dumps(setup)],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[descriptor],
            env=environment,
            start_new_session=True,  # Ctrl-C is for the server, which drains first.
        )


class ProcessPool:
    """An `Executor` of killable processes, which prefers the one that knows a job's problem."""

    def __init__(self, workers: int, threads: int, limits: Limits, warm_up_seconds: float) -> None:
        self.slots = workers
        self._threads = threads
        self._seats = [_Seat(limits, warm_up_seconds) for _ in range(workers)]
        self._express = _Seat(limits, 0.0)  # Small problems load no kernels.
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        seats = [*self._seats, self._express]
        self._keepers = [asyncio.create_task(seat.keep_filled()) for seat in seats]
        for seat in seats:
            await seat.ready()
        log.info("workers ready", workers=self.slots, engine=self._express.description)

    @asynccontextmanager
    async def run(
        self, job: Job, arrays: Mapping[str, Array], express: bool
    ) -> AsyncIterator[_Worker]:
        seat = self._express if express else self._best_seat(job)
        seat.busy = True
        try:
            worker = await seat.ready()
            sharing = self._threads if job.small else sum(other.busy for other in self._seats)
            worker.begin(job, arrays, max(self._threads // sharing, 1))
            try:
                yield worker
            finally:
                await worker.end()
        finally:
            seat.busy = False

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _best_seat(self, job: Job) -> _Seat:
        def merit(seat: _Seat) -> int:
            return 0 if seat.worker is None else 1 + (job.problem_key in seat.worker.problems)

        return max((seat for seat in self._seats if not seat.busy), key=merit)
