"""The executor that runs jobs in worker processes on this machine."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict
from functools import partial

import structlog

from lsqfront.arrays import Array
from lsqfront_server.service.access import TOKEN_VARIABLES
from lsqfront_server.service.frames import FrameSocket
from lsqfront_server.service.jobs import Job
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.supervisor import Worker, WorkerSupervisor

_SOCKET_BYTES = 4 << 20
# Idle BLAS threads would otherwise spin on the core that is delivering the last answer.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "16"}

log = structlog.get_logger()


@asynccontextmanager
async def worker_process(
    limits: Limits, threads: int, warm_up: bool, wait: float
) -> AsyncIterator[FrameSocket]:
    """Starts a worker, and kills it at the end of the block."""
    environment = _QUIET_THREADS | {"NUMBA_NUM_THREADS": str(threads)} | dict(os.environ)
    for secret in TOKEN_VARIABLES:
        environment.pop(secret, None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        loop = asyncio.get_running_loop()
        _, link = await loop.create_unix_connection(FrameSocket, sock=ours.dup())
        setup = {"descriptor": theirs.fileno(), "limits": asdict(limits)}
        setup |= {"warm_up": warm_up, "wait": wait}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lsqfront_server.service.worker", json.dumps(setup)],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[theirs.fileno()],
            env=environment,
            # Ctrl-C is for the server, which drains first. A session of its own would also get
            # Linux's scheduler to weigh each worker as much as the front end and its clients.
            process_group=0,
        )
    try:
        yield link
    finally:
        link.close()
        process.kill()
        await asyncio.to_thread(process.wait)
    log.info("worker replaced", pid=process.pid, exit_code=process.returncode)


class ProcessPool:
    """An `Executor` of killable processes, which prefers the one that knows a job's problem."""

    splits_sweeps = False  # One sweep already uses every core of this machine.

    def __init__(self, workers: int, threads: int, limits: Limits, warm_up_seconds: float) -> None:
        self.slots = workers
        self._threads, self._limits, self._warm_up_seconds = threads, limits, warm_up_seconds
        self._supervisors: list[WorkerSupervisor] = []  # The first is the express one.

    @property
    def has_worker(self) -> bool:
        return any(supervisor.is_alive for supervisor in self._supervisors[1:])

    async def start(self, resized: Callable[[int], None]) -> None:
        # Small problems load no kernels.
        for seconds in [0.0] + [self._warm_up_seconds] * self.slots:
            start = partial(worker_process, self._limits, self._threads, seconds > 0)
            self._supervisors.append(WorkerSupervisor(start, seconds))
        for supervisor in self._supervisors:
            await supervisor.ready()
        if self.slots:
            log.info("workers ready", workers=self.slots, engine=self._supervisors[0].description)

    def run(
        self, job: Job, arrays: Mapping[str, Array], express: bool
    ) -> AbstractAsyncContextManager[Worker]:
        if express:
            return self._supervisors[0].run(job, arrays, 1)
        free = [supervisor for supervisor in self._supervisors[1:] if not supervisor.busy]
        sharing = self._threads if job.small else self.slots - len(free) + 1
        supervisor = max(free, key=lambda supervisor: supervisor.affinity(job))
        return supervisor.run(job, arrays, max(self._threads // sharing, 1))

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors))
