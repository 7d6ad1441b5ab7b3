"""Supervises one worker process, on this machine or another, and restarts it when it dies."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Protocol

import structlog
from cachetools import LRUCache

from lsqfront.arrays import Array
from lsqfront.wire.arrays import raw_bytes
from lsqfront_server.service import metrics
from lsqfront_server.service.jobs import FINAL, PROBLEMS_KEPT, Frame, Job, Kind, WorkerLostError

CANCEL_SECONDS = 0.2
"""How long a cancelled job has to stop by itself, which keeps its worker's caches."""

log = structlog.get_logger()


class Transport(Protocol):
    """Carries frames both ways. Closing it kills the worker at the other end."""

    lost: asyncio.Event

    @property
    def closing(self) -> bool: ...

    def send(self, kind: Kind, *pieces: bytes | memoryview) -> None: ...

    async def drain(self) -> None:
        """Returns when there is room to send more."""

    async def receive(self) -> Frame:
        """Raises `WorkerLostError` after the last frame."""

    def close(self) -> None: ...


class Worker:
    """One process, and whichever job it holds. If its frames are not taken, it soon blocks."""

    def __init__(self, link: Transport) -> None:
        self.link = link
        self.structures: LRUCache[str, bool] = LRUCache(PROBLEMS_KEPT)
        self._arrays: Mapping[str, Array] | None = None
        self._running = False
        self._is_retiring = False
        """It has asked to be replaced after this job."""

    def begin(self, job: Job, arrays: Mapping[str, Array], threads: int) -> None:
        self._arrays, self._running = arrays, True
        self.structures[job.structure_key] = True
        fields = vars(job) | {"threads": threads}
        del fields["request"]
        self.link.send(Kind.JOB, json.dumps(fields).encode())
        self.link.send(Kind.REQUEST, job.request)

    async def receive(self) -> Frame:
        while (frame := await self.link.receive()).kind in (Kind.FETCH, Kind.RETIRE):
            if frame.kind is Kind.RETIRE:
                self._is_retiring = True
            elif self._arrays is not None:
                array = self._arrays[frame.body.decode()]
                self.link.send(Kind.ARRAY, raw_bytes(array))
                metrics.FETCHED_BYTES.inc(array.nbytes)
        self._running = frame.kind not in FINAL
        if self._is_retiring and not self._running:
            self.link.close()
        return frame

    async def send(self, frame: Frame) -> None:
        """Passes on a REPLY, a PAUSE or a CANCEL."""
        self.link.send(frame.kind, frame.body)
        await self.link.drain()

    async def end(self) -> None:
        """Leaves the worker idle or dead."""
        self._arrays = None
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


class WorkerSupervisor:
    """Keeps one worker alive. `start` makes one, given the seconds it may spend warming up."""

    def __init__(
        self,
        start: Callable[[float], AbstractAsyncContextManager[Transport]],
        warm_up_seconds: float,
    ) -> None:
        self.busy = False
        self.worker: Worker | None = None
        self.description = ""
        self._start = start
        self._changed = asyncio.Event()
        self._failures = 0
        self._restarting = asyncio.create_task(self._restart_forever(warm_up_seconds))

    @property
    def is_alive(self) -> bool:
        return self.worker is not None and not self.worker.link.closing

    def affinity(self, job: Job) -> int:
        """Highest for a worker that knows the job's structure."""
        return 0 if self.worker is None else 1 + (job.structure_key in self.worker.structures)

    async def ready(self) -> Worker:
        failures = self._failures
        while self.worker is None or self.worker.link.closing:
            if self._failures > failures:
                raise WorkerLostError
            self._changed.clear()
            await self._changed.wait()
        return self.worker

    @asynccontextmanager
    async def run(
        self, job: Job, arrays: Mapping[str, Array], threads: int
    ) -> AsyncIterator[Worker]:
        self.busy = True
        try:
            worker = await self.ready()
            worker.begin(job, arrays, threads)
            try:
                yield worker
            finally:
                await worker.end()
        finally:
            self.busy = False

    async def close(self) -> None:
        self._restarting.cancel()
        await asyncio.wait([self._restarting])

    async def _restart_forever(self, wait: float) -> None:
        while True:
            try:
                await self._run_one(wait)
            except (OSError, WorkerLostError) as error:
                log.error("worker did not start", error=repr(error))
                self._failures += 1
                self._changed.set()
                await asyncio.sleep(0.5)
            metrics.WORKER_RESTARTS.inc()
            wait = 0.0

    async def _run_one(self, wait: float) -> None:
        async with self._start(wait) as link:
            self.description = (await link.receive()).body.decode()
            self.worker = Worker(link)
            self._changed.set()
            try:
                await link.lost.wait()
            finally:
                self.worker = None
