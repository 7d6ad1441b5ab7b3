"""What the front end asks of whatever runs its jobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from lsqfront.arrays import Array
from lsqfront_server.service.jobs import Job
from lsqfront_server.service.supervisor import Worker


class Executor(Protocol):
    """Runs jobs. Queueing, retries and the splitting of jobs are done before it sees them."""

    slots: int
    """How many jobs it takes at once. It takes one express job as well."""

    splits_sweeps: bool
    """Whether a sweep gains from several workers."""

    @property
    def has_worker(self) -> bool:
        """Whether any worker but the express one is alive."""

    async def start(self, resized: Callable[[int], None]) -> None:
        """Returns when jobs can run. Calls `resized` whenever `slots` changes."""

    def run(
        self, job: Job, arrays: Mapping[str, Array], express: bool
    ) -> AbstractAsyncContextManager[Worker]:
        """Starts a job, given its uploads by handle. Leaving the context stops the job."""

    async def close(self) -> None:
        """Stops every worker."""
