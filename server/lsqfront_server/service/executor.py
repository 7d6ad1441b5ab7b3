"""What the front end asks of whatever runs its jobs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lsqfront.arrays import Array

PROBLEMS_KEPT = 32
"""The most problems that a worker keeps decoded."""


class Kind(enum.IntEnum):
    """What a frame between the front end and a worker means."""

    # From the worker. The body of these four is a serialized response, ready for the client.
    CHUNK = enum.auto()
    SOLUTION = enum.auto()
    PROGRESS = enum.auto()
    QUESTION = enum.auto()
    # From the worker, exactly one of them, last. The last two explain themselves in UTF-8.
    DONE = enum.auto()
    STOPPED = enum.auto()
    REFUSED = enum.auto()
    FAILED = enum.auto()
    # To the worker: a serialized ExchangeRequest; stop after this point; stop now.
    REPLY = enum.auto()
    PAUSE = enum.auto()
    CANCEL = enum.auto()
    # Between the process pool and its workers only.
    READY = enum.auto()
    JOB = enum.auto()
    FETCH = enum.auto()
    ARRAY = enum.auto()


FINAL = frozenset({Kind.DONE, Kind.STOPPED, Kind.REFUSED, Kind.FAILED})


class Frame(NamedTuple):
    kind: Kind
    body: bytes = b""


@dataclass(frozen=True)
class Job:
    """A request, or a part of one. It is plain data, and running it twice does no harm."""

    method: str
    """"Solve", "Sweep" or "Choose"."""
    problem_key: str
    """The same for the same problem from the same token."""
    request: bytes
    """The serialized request."""
    small: bool = False
    """A second thread would only slow it down."""
    delivered: tuple[tuple[float, ...], ...] = ()
    """Points of a sweep to leave out, beyond those that the request names."""
    starts: tuple[int, int] | None = None
    """A share of a multistart: the first start, and how many."""
    part: tuple[int, int] | None = None
    """A range of a sweep's sorted points: which one, and of how many."""


class WorkerLostError(Exception):
    """The worker died before the job's final frame."""


class Task(Protocol):
    """One attempt at a job, which a `Runner` carries out somewhere."""

    async def receive(self) -> Frame:
        """The runner's next frame. A runner whose frames are not taken must soon block."""

    async def send(self, frame: Frame) -> None:
        """Passes a REPLY or a PAUSE to the runner."""


class Executor(Protocol):
    """Runs jobs. Queueing, retries and the splitting of jobs are done before it sees them."""

    slots: int
    """How many jobs it takes at once. It takes one express job as well."""

    splits_sweeps: bool
    """Whether a sweep gains from several workers."""

    async def start(self, resized: Callable[[int], None]) -> None:
        """Returns when jobs can run. Calls `resized` whenever `slots` changes."""

    def run(
        self, job: Job, arrays: Mapping[str, Array], express: bool
    ) -> AbstractAsyncContextManager[Task]:
        """Starts a job, given its uploads by handle. Leaving the context stops the job."""

    async def close(self) -> None:
        """Stops every worker."""
