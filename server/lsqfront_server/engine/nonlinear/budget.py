"""The steps and time of one start, shared by all its descents, and the best point so far."""

from __future__ import annotations

import math
from collections.abc import Callable

from lsqfront.arrays import Array
from lsqfront.nonlinear import OUT_OF_TIME
from lsqfront.solution import Progress
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.linalg.budget import SMALL

_SMALL_ITERATIONS, _LARGE_ITERATIONS = 2000, 300
"""Several times what NIST's slowest fit takes with restarts; fewer where each takes a factor."""


class SpentError(Exception):
    """Its text names the option that ran out."""


class Budget:
    def __init__(
        self, x: Array, max_iterations: int | None, progress: Callable[[Progress], None]
    ) -> None:
        default = _SMALL_ITERATIONS if x.size <= SMALL else _LARGE_ITERATIONS
        self._max_iterations, self._progress = max_iterations or default, progress
        self._monitor = current()
        self.iterations = 0
        self.best_x, self.best_length, self.first_length = x, math.inf, math.inf
        self.reports_best = False
        """Set once restarts are tried, since most of their iterates are thrown away."""

    def require_time(self) -> None:
        if self._monitor.is_out_of_time:
            raise SpentError(OUT_OF_TIME)

    def require_step(self) -> None:
        self.require_time()
        if self.iterations >= self._max_iterations:
            raise SpentError(f"No minimum within {self.iterations} steps; raise max_iterations.")

    def record(self, x: Array, length: float) -> None:
        """Notes and reports an iterate. `length` is the root of its cost."""
        if not self.iterations:
            self.first_length = length
        if length < self.best_length:
            self.best_x, self.best_length = x, length
        if self.reports_best:
            x, length = self.best_x, self.best_length
        shown = x.copy() if x.size <= SMALL else None
        self._progress(Progress("step", self.iterations, length * length, shown))
