"""How a descent stopped, and what a run reports."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from lsqfront.arrays import Array
from lsqfront.solution import Status


class Ending(enum.Enum):
    CONVERGED = enum.auto()
    SETTLED = enum.auto()
    """The cost has stopped falling, though the undamped step is not within `tol`."""
    OUT_OF_STEPS = enum.auto()
    DIVERGED = enum.auto()


@dataclass
class Outcome:
    x: Array
    cost: float
    status: Status
    error: float
    iterations: int
    message: str
