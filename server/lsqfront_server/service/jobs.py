"""What passes between the front end and a worker: jobs, and the frames that follow them."""

from __future__ import annotations

import enum
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

PROBLEMS_KEPT = 32
"""The most structures that a worker keeps decoded."""
HEADER = struct.Struct("<BQ")
"""What goes before a frame's body on a socket: its kind and its length."""
OUT_OF_TIME = "The job reached the server's limit on its time (--max-job-seconds)."


def with_id(message: str, job_id: str) -> str:
    return f"{message} (job {job_id})"


class Kind(enum.IntEnum):
    """What a frame between the front end and a worker means."""

    # From the worker. The body of these five is a serialized response, ready for the client.
    CHUNK = enum.auto()
    SOLUTION = enum.auto()
    PROGRESS = enum.auto()
    QUESTION = enum.auto()
    EXPLANATION = enum.auto()
    # From the worker, exactly one of them, last. The last three explain themselves in UTF-8.
    DONE = enum.auto()
    STOPPED = enum.auto()
    LIMIT = enum.auto()
    REFUSED = enum.auto()
    FAILED = enum.auto()
    # To the worker: a serialized ExchangeRequest; stop after this point; stop now.
    REPLY = enum.auto()
    PAUSE = enum.auto()
    CANCEL = enum.auto()
    # Between the process pool and its workers only.
    READY = enum.auto()
    JOB = enum.auto()
    REQUEST = enum.auto()
    FETCH = enum.auto()
    ARRAY = enum.auto()
    RETIRE = enum.auto()


FINAL = frozenset({Kind.DONE, Kind.STOPPED, Kind.LIMIT, Kind.REFUSED, Kind.FAILED})
"""After LIMIT, the front end answers each point that is left with that status and the text."""


class Frame(NamedTuple):
    kind: Kind
    body: bytes = b""


@dataclass(frozen=True)
class Job:
    """A request, or a part of one. It is plain data, and running it twice does no harm."""

    id: str
    """The request's name in logs, errors and listings."""
    method: str
    """"Solve", "Sweep", "Choose" or "Explain"."""
    tenant: str
    problem_key: str
    """The same for the same problem from the same token."""
    structure_key: str
    """The same, whatever its b and d."""
    request: bytes | memoryview
    """The serialized request."""
    small: bool = False
    """A second thread would only slow it down."""
    delivered: tuple[tuple[float, ...], ...] = ()
    """Points of a sweep to leave out, beyond those that the request names."""
    starts: tuple[int, int] | None = None
    """A share of a multistart: the first start, and how many."""
    part: tuple[int, int] | None = None
    """A range of a sweep's sorted points: which one, and of how many."""
    spent: float = 0.0
    """The seconds since the request first had a worker, which count against its `time_limit`."""
    has_crashed: bool = False
    """A worker has died on it."""
    seconds_left: float = math.inf
    """Of the server's own limit on the time of a job."""


class WorkerLostError(Exception):
    """The worker died before the job's final frame."""
