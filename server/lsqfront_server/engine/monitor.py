"""Counts the iterations of one solve, reports them, and says when a limit is reached.

Iterations nest deep inside methods, set-up included, so the monitor is ambient: a loop asks
`current()` for it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from lsqfront.solution import Progress


@dataclass
class Monitor:
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    max_iterations: float = math.inf
    report: Callable[[Progress], None] = lambda _: None
    iterations: int = 0

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def current() -> Monitor:
    return _current.get() or Monitor()
