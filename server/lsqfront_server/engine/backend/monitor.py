"""Counts the iterations of one solve, reports them, and says when a limit is reached.

Iterations nest deep inside methods, set-up included, so the monitor is ambient: a loop asks
`current()` for it. A loop that holds an iterate of x stops when `step` says so, and its method
returns that iterate. All other work is ended by `LimitReached`, so it records no result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from lsqfront.solution import Progress

TIME, ITERATIONS = "time_limit", "max_iterations"
ESTIMATE_MARGIN = 2.0
"""Estimates of time are rough, so a step is refused only if it is this far over the time left."""
BRIEF_SECONDS = 0.1
"""A step this short is never refused: its answer is worth more than the delay."""
REPORT_SECONDS = 0.1
"""About as often as a person can read a progress line."""


class LimitReached(Exception):  # noqa: N818 - an outcome, not a fault
    """Ends a solve. It is no `Unsuited`, since it says nothing about the method."""

    def __init__(self, answer: Any = None) -> None:
        self.answer = answer
        """From a nested `Chain.solve`: how far that got, in its own unknowns."""


@dataclass
class Monitor:
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    max_iterations: float = math.inf
    report: Callable[[Progress], None] = lambda _: None
    iterations: int = 0
    limit: str = ""
    """The option that stopped the solve, once one has."""
    depth: int = 0
    """How many `interruptible` blocks are open. Outside them all, nothing is stopped."""
    _method: str = ""
    _is_probing: bool = False

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def is_stopped(self) -> bool:
        if not self.limit and self.depth and self.is_out_of_time:
            self.limit = TIME
        return bool(self.limit and self.depth)

    def allows(self, iterations: float, seconds_each: float) -> bool:
        """Whether so many more iterations are well within both limits."""
        seconds = ESTIMATE_MARGIN * iterations * seconds_each
        has_time = time.monotonic() + seconds < self.deadline
        return has_time and self.iterations + iterations <= self.max_iterations

    def announce(self, method: str) -> None:
        """Reports that a method starts. Those nested in it go by its name."""
        if self.depth <= 1:
            self._method = method
            self.report(Progress(method, self.iterations))

    def step(self) -> bool:
        """Counts and reports an iteration that is about to start; False if it must not."""
        if not self.depth:
            return True
        if self._is_probing:
            self.check()
            self.report(Progress("probe", self.iterations))
            return True
        if not self.is_stopped and self.iterations >= self.max_iterations:
            self.limit = ITERATIONS
        if self.limit:
            return False
        self.iterations += 1
        self.report(Progress(self._method, self.iterations))
        return True

    def require_step(self) -> None:
        """`step`, for a loop that has no way to stop but `LimitReached`."""
        if not self.step():
            raise LimitReached

    def check(self) -> None:
        if self.is_stopped:
            raise LimitReached

    def require_time(self, seconds: float) -> None:
        """Comes before work that cannot be interrupted, with an estimate of its time."""
        if self.depth and seconds > max(
            ESTIMATE_MARGIN * (self.deadline - time.monotonic()), BRIEF_SECONDS
        ):
            self.limit = self.limit or TIME
            raise LimitReached

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Work whose caller handles `LimitReached`. The outermost block counts from zero."""
        if not self.depth:
            self.iterations, self.limit = 0, ""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Iterations that measure the matrix. They are not counted, and never end half done."""
        was_probing, self._is_probing = self._is_probing, True
        try:
            yield
        finally:
            self._is_probing = was_probing


class Throttled:
    """Passes on the 1st, 2nd, 4th, 8th, ... report of a request, and one each `REPORT_SECONDS`."""

    def __init__(self, report: Callable[[Progress], None]) -> None:
        self._report, self._count, self._due = report, 0, -math.inf

    def __call__(self, progress: Progress) -> None:
        self._count += 1
        if self._count.bit_count() == 1 or time.monotonic() >= self._due:
            self._report(progress)
            self._due = time.monotonic() + REPORT_SECONDS


def limit_message(limit: str) -> str:
    return f"{limit} was too small to bring the error within tol; raise it, or loosen tol."


_current: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def current() -> Monitor:
    return _current.get() or Monitor()
