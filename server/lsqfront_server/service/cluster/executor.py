"""The executor that keeps a worker process on each worker of a Dask cluster.

The scheduler says which workers there are. Jobs and points go straight between them and the
front end, because a Dask task can neither stream nor ask the client a question.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial

import grpc
import structlog
from distributed import Client
from distributed.comm import connect

import lsqfront
from lsqfront.arrays import Array
from lsqfront_server.service.cluster import host
from lsqfront_server.service.cluster.channel import Channel
from lsqfront_server.service.errors import CallError, StartError
from lsqfront_server.service.jobs import Job, WorkerLostError
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.pool import ProcessPool
from lsqfront_server.service.supervisor import Worker, WorkerSupervisor

POLL_SECONDS = 0.5
EMPTY_SECONDS = 30.0
"""How long a job waits while the cluster has no worker at all."""
_RECHECK_SECONDS = 0.02

log = structlog.get_logger()


class Cluster:
    """An `Executor` with a slot for each Dask worker. The express worker stays on this machine."""

    splits_sweeps = True

    def __init__(self, address: str, awaited: int, limits: Limits, warm_up_seconds: float) -> None:
        self.slots = 1
        self._address, self._awaited = address, awaited
        self._limits, self._warm_up_seconds = limits, warm_up_seconds
        self._express = ProcessPool(0, 1, limits, 0.0)
        self._client: Client | None = None
        self._supervisors: dict[str, WorkerSupervisor] = {}
        self._threads: dict[str, int] = {}
        self._following: asyncio.Task[None] | None = None

    @property
    def has_worker(self) -> bool:
        return any(supervisor.is_alive for supervisor in self._supervisors.values())

    async def start(self, resized: Callable[[int], None]) -> None:
        try:
            await self._poll_scheduler()
        except (OSError, ValueError) as error:
            raise StartError(f"No Dask scheduler answers at {self._address}: {error}") from None
        self._following = asyncio.create_task(self._follow(resized))
        await self._express.start(resized)
        log.info("waiting for Dask workers", workers=self._awaited)
        while sum(supervisor.is_alive for supervisor in self._supervisors.values()) < self._awaited:
            await asyncio.sleep(_RECHECK_SECONDS)
        engines = [
            supervisor.description
            for supervisor in self._supervisors.values()
            if supervisor.is_alive
        ]
        log.info("workers ready", workers=len(engines), engine="; ".join(sorted(set(engines))))

    @asynccontextmanager
    async def run(
        self, job: Job, arrays: Mapping[str, Array], express: bool
    ) -> AsyncIterator[Worker]:
        if express:
            running = self._express.run(job, arrays, express)
        else:
            address = await self._free_worker(job)
            threads = 1 if job.small else self._threads[address]
            running = self._supervisors[address].run(job, arrays, threads)
        async with running as worker:
            yield worker

    async def close(self) -> None:
        if self._following is not None:
            self._following.cancel()
        await asyncio.gather(
            self._express.close(), *(s.close() for s in self._supervisors.values())
        )
        await self._disconnect()

    async def _free_worker(self, job: Job) -> str:
        """Waits only while a worker is starting, or its loss has yet to shorten `slots`."""
        last_seen = time.monotonic()
        while True:
            alive = {
                address: supervisor
                for address, supervisor in self._supervisors.items()
                if supervisor.is_alive
            }
            if free := [address for address, supervisor in alive.items() if not supervisor.busy]:
                return max(free, key=lambda address: alive[address].affinity(job))
            if alive:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > EMPTY_SECONDS:
                raise CallError(grpc.StatusCode.UNAVAILABLE, "The cluster has no workers.")
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _follow(self, resized: Callable[[int], None]) -> None:
        while True:
            self.slots = max(len(self._supervisors), 1)
            resized(self.slots)
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._poll_scheduler()
            except Exception as error:  # A Dask client that has closed raises errors of any type.
                log.warning("scheduler does not answer", error=repr(error))
                await self._disconnect()

    async def _poll_scheduler(self) -> None:
        if self._client is None:
            self._client = await Client(self._address, asynchronous=True, set_as_default=False)
        present = await self._client.nthreads()
        for address in self._supervisors.keys() - present.keys():
            log.warning("Dask worker left", address=address)
            await self._supervisors.pop(address).close()
        self._threads = present
        for address in present.keys() - self._supervisors.keys():
            log.info("Dask worker joined", address=address, threads=present[address])
            self._supervisors[address] = WorkerSupervisor(
                partial(self._hosted, address), self._warm_up_seconds
            )

    async def _disconnect(self) -> None:
        if (client := self._client) is not None:
            self._client = None
            await client.close()

    @asynccontextmanager
    async def _hosted(self, address: str, wait: float) -> AsyncIterator[Channel]:
        """Starts a worker process on a Dask worker, for the length of the block."""
        if (client := self._client) is None:
            raise WorkerLostError("The scheduler does not answer.")
        try:
            version = (await client.run(host.install, workers=[address]))[address]
        except Exception as error:  # Whatever the worker raised, such as an ImportError.
            raise WorkerLostError(f"{address} cannot run lsqfront: {error!r}") from None
        if version != lsqfront.__version__:
            raise WorkerLostError(f"{address} has lsqfront {version}, not {lsqfront.__version__}.")
        comm = await connect(address, **client.security.get_connection_args("client"))
        async with Channel.over(comm) as channel:
            setup = {"limits": asdict(self._limits), "warm_up": self._warm_up_seconds > 0}
            await comm.write({"op": host.OPERATION, "reply": False, "wait": wait, **setup})
            yield channel
