"""Picks the way to solve one grid equation, and keeps its work arrays for the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.linalg.cg import Outcome, conjugate_gradients
from lsqfront_server.engine.solvers.grid.multigrid.bordered import Bordered
from lsqfront_server.engine.solvers.grid.multigrid.cycle import Cycle
from lsqfront_server.engine.solvers.grid.multigrid.equation import Equation, Sums
from lsqfront_server.engine.solvers.grid.multigrid.iteration import GridIteration
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout
from lsqfront_server.engine.solvers.grid.multigrid.strip import Strip

MAX_ITERATIONS = 200
"""Ten times the usual number."""
SINGLE_PRECISION_SPAN = 16_384
"""The condition number is the square of the distance over which cells feel each other."""


@dataclass
class Found:
    outcome: Outcome
    sums: Sums | None = None
    multipliers: Array = field(default_factory=lambda: np.zeros(0))
    """These two are those of `Bordered`, where there are general rows."""
    schur_inverse: Array = field(default_factory=lambda: np.zeros((0, 0)))


Solve = Callable[[Array | None, float, float], Found]
"""Takes `start`, `tol` and `smallest` as `conjugate_gradients` does. x is in the model's order."""


class GridSolver:
    def __init__(self, layout: GridLayout) -> None:
        self._layout = layout
        self._idle: dict[tuple[Any, ...], list[Any]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(work.nbytes for idle in self._idle.values() for work in idle)

    @contextmanager
    def prepared(self, equation: Equation, rows: Sparse, sides: Array) -> Iterator[Solve]:
        """Solves the equation subject to rows · x = sides, as often as need be."""
        if not sides.size:
            yield partial(self._solve_free, equation)
            return
        layout = self._layout
        work = self._borrowed(Strip) if layout.is_thin else self._borrowed(Cycle, np.float64)
        with work as preconditioner:
            bordered = Bordered(layout, equation, rows, sides, preconditioner.inverse)
            yield partial(self._solve_bordered, bordered)

    def _solve_free(
        self, equation: Equation, start: Array | None, tol: float, smallest: float
    ) -> Found:
        """Tries elimination or single precision, and falls back on double and its own start."""
        if self._layout.is_thin:
            with self._borrowed(Strip) as strip:
                x, error, sums = strip.solve(equation)
            first = Found(Outcome(self._layout.flatten(x), error, None, 0, False), sums)
        else:
            first = self._descend(equation, start, tol, smallest, self._precision(equation))
        if first.outcome.error <= tol or current().limit:
            return first
        again = self._descend(equation, None, tol, smallest, np.float64)
        again.outcome.iterations += first.outcome.iterations
        return first if first.outcome.error <= again.outcome.error else again

    def _solve_bordered(
        self, bordered: Bordered, start: Array | None, tol: float, smallest: float
    ) -> Found:
        """Tries the given start, and falls back on its own."""
        cells = None if start is None else self._layout.spread(start).ravel()
        outcome = bordered.solve(cells, tol, smallest, MAX_ITERATIONS)
        if start is not None and not outcome.error <= tol and not current().limit:
            outcome = bordered.solve(None, tol, smallest, MAX_ITERATIONS)
        multipliers = bordered.multipliers(outcome.x)
        is_start = start is not None and outcome.x is cells
        outcome.x = np.asarray(start) if is_start else self._layout.flatten(outcome.x)
        return Found(outcome, None, multipliers, bordered.schur_inverse)

    def _precision(self, equation: Equation) -> type:
        is_short = max(self._layout.shape) <= SINGLE_PRECISION_SPAN
        is_held = equation.mean_mass > SINGLE_PRECISION_SPAN**-2
        return np.float32 if is_short or is_held else np.float64

    def _descend(
        self, equation: Equation, start: Array | None, tol: float, smallest: float, precision: type
    ) -> Found:
        start = self._layout.flatten(equation.guess()) if start is None else start
        with self._borrowed(GridIteration, precision) as iteration:
            iteration.pose(equation)
            outcome = conjugate_gradients(iteration, start, tol, smallest, MAX_ITERATIONS)
            return Found(outcome, iteration.sums)

    @contextmanager
    def _borrowed(self, kind: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        """Work arrays that no other thread is using. Fresh memory costs as much as a solve."""
        idle = self._idle[kind, *arguments]
        try:
            work = idle.pop()
        except IndexError:
            work = kind(self._layout, *arguments)
        yield work
        idle.append(work)
