"""What a server says of the work that it holds."""

from __future__ import annotations

from dataclasses import dataclass

from lsqfront.solution import Progress


@dataclass(frozen=True)
class Job:
    """A solve, sweep or choice that a server has accepted and not finished."""

    id: str
    owner: str
    """The token that sent it, as the server's log names it."""
    kind: str
    """One of "solve", "sweep", "choose" and "explain"."""
    state: str
    """It is "running"; "waiting" for a worker; or "paused" until its client catches up."""
    unknowns: int
    data_bytes: int
    age: float
    worked: float
    """The seconds of its age for which it has held a worker."""
    points_done: int
    points: int | None = None
    """None where the solver picks the weights."""
    progress: Progress | None = None
