"""The part that runs in a Dask worker: it hosts a worker process and passes its frames on.

Dask cannot stop a task's thread, and takes a worker for dead if a factorisation keeps the GIL.
A child process has neither fault. It lives as long as the front end's connection.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from types import MethodType
from typing import Any

from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status

import lsqfront
from lsqfront_server.service.cluster.channel import Channel
from lsqfront_server.service.jobs import WorkerLostError
from lsqfront_server.service.limits import JOB_MEMORY_SHARE, Limits
from lsqfront_server.service.pool import worker_process
from lsqfront_server.service.supervisor import Transport

OPERATION = "lsqfront"


def install(dask_worker: Worker) -> str:
    """Teaches a Dask worker the operation, and returns the version that it runs."""
    dask_worker.handlers[OPERATION] = MethodType(_host, dask_worker)
    return lsqfront.__version__


async def _host(
    worker: Worker, comm: Comm, limits: dict[str, Any], warm_up: bool, wait: float
) -> Status:
    allowed = Limits(**limits)
    budget = int(JOB_MEMORY_SHARE * (worker.memory_manager.memory_limit or 0))
    if 0 < budget < allowed.memory_bytes:
        setting = f"{JOB_MEMORY_SHARE:.0%} of the Dask worker's --memory-limit, below --memory-mb"
        allowed = replace(allowed, memory_bytes=budget, memory_setting=setting)
    async with (
        Channel.over(comm) as front,
        worker_process(allowed, worker.state.nthreads, warm_up, wait) as process,
    ):
        # Either copy may be waiting for room when the front end leaves, so `lost` is watched too.
        ends = [front.lost.wait(), _copy(front, process), _copy(process, front)]
        tasks = [asyncio.create_task(end) for end in ends]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
    return Status.dont_reply


async def _copy(source: Transport, target: Transport) -> None:
    with suppress(WorkerLostError):
        while True:
            target.send(*await source.receive())
            await target.drain()
