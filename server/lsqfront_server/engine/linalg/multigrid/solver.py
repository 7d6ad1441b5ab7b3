"""Picks the way to solve one grid equation, and keeps its work arrays for the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.linalg.cg import Outcome, conjugate_gradients
from lsqfront_server.engine.linalg.multigrid.bordered import Bordered
from lsqfront_server.engine.linalg.multigrid.cycle import Cycle
from lsqfront_server.engine.linalg.multigrid.field import Equation, Sums
from lsqfront_server.engine.linalg.multigrid.iteration import GridIteration
from lsqfront_server.engine.linalg.multigrid.layout import GridLayout
from lsqfront_server.engine.linalg.multigrid.strip import Strip, whole_band

MAX_ITERATIONS = 200
SINGLE_PRECISION_SPAN = 16_384
"""The condition number is the square of the distance over which cells feel each other."""


class GridSolver:
    """Starts and results are in the model's order. `smallest` is as for `conjugate_gradients`."""

    def __init__(self, layout: GridLayout) -> None:
        self._layout = layout
        self._idle: dict[tuple[Any, ...], list[Any]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(work.nbytes for idle in self._idle.values() for work in idle)

    def solve(
        self, equation: Equation, start: Array | None, tol: float, smallest: float
    ) -> tuple[Outcome, Sums]:
        """Tries elimination or single precision, and falls back on double and its own start."""
        if self._layout.is_thin:
            with self._borrowed(Strip) as strip:
                x, error, sums = strip.solve(equation)
            first = Outcome(x, error, None, 0, False), sums
        else:
            first = self._descend(equation, start, tol, smallest, self._precision(equation))
        if first[0].error <= tol:
            return first
        again = self._descend(equation, None, tol, smallest, np.float64)
        again[0].iterations += first[0].iterations
        return first if first[0].error <= again[0].error else again

    def solve_bordered(
        self,
        equation: Equation,
        rows: tuple[Sparse, Array],
        start: Array | None,
        tol: float,
        smallest: float,
    ) -> tuple[Outcome, Array]:
        """The same subject to `rows`, which are G and d. Also gives their multipliers."""
        layout, (matrix, sides) = self._layout, rows
        work = self._borrowed(whole_band) if layout.is_thin else self._borrowed(Cycle, np.float64)
        with work as preconditioner:
            bordered = Bordered(layout, equation, matrix, preconditioner.inverse)
            for given in (None,) if start is None else (start, None):
                cells = (equation.field.target if given is None else layout.spread(given)).ravel()
                outcome = bordered.solve(sides, cells, tol, smallest, MAX_ITERATIONS)
                if outcome.error <= tol:
                    break
        multipliers = bordered.multipliers(outcome.x)
        outcome.x = given if given is not None and outcome.x is cells else layout.flatten(outcome.x)
        return outcome, multipliers

    def _precision(self, equation: Equation) -> type:
        is_short = max(self._layout.shape) <= SINGLE_PRECISION_SPAN
        is_held = equation.mean_mass > SINGLE_PRECISION_SPAN**-2
        return np.float32 if is_short or is_held else np.float64

    def _descend(
        self, equation: Equation, start: Array | None, tol: float, smallest: float, precision: type
    ) -> tuple[Outcome, Sums]:
        start = self._layout.flatten(equation.guess()) if start is None else start
        with self._borrowed(GridIteration, precision) as iteration:
            iteration.pose(equation)
            outcome = conjugate_gradients(iteration, start, tol, smallest, MAX_ITERATIONS)
            return outcome, iteration.sums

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
