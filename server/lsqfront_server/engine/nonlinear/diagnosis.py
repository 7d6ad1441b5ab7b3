"""Finds and words the cause when a run cannot start or cannot go on."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised

_MOST_PROBED = 20
_MOST_NAMED = 5


class BadStartError(ProblemError):
    def __init__(self, obstacle: str) -> None:
        super().__init__(f"{obstacle[:-1]} at the start; every entry must be finite there.")


class Probe:
    """Tells a minimum from a saddle or a plateau, in the directions that have no slope."""

    def __init__(self, objective: Objective, model: Linearised, norms: Array, noise: float) -> None:
        self._objective, self._model = objective, model
        x, values, domain = model.point.x, model.point.residuals, model.domain
        self._cost = cost = float(values @ values)
        self._margin = max(1e-9 * cost, 10 * noise * math.sqrt(cost))
        self.lower: Array | None = None
        """A point of lower cost."""
        self.idle: list[int] = []
        """The unknowns that have an effect elsewhere, but none here."""
        self.saw_change = False
        directions = model.free_directions()
        self.has_low_rank = bool(directions)
        start = np.abs(objective.problem.flat_start)
        typical = np.maximum(np.abs(x), np.where(start == 0, 1.0, start))
        self.sizes = sizes = np.maximum(np.abs(x), 1e-3 * typical)
        if cost <= 100 * noise**2:
            return
        slack = norms * sizes <= 1e-7 * math.sqrt(cost)
        if not (slack.any() or directions):
            return
        sizes = np.where(norms == 0, np.maximum(sizes, 1.0), sizes)
        if domain.constraints is not None:
            slack[domain.constraints.indices] = False
        for index in np.flatnonzero(slack)[:_MOST_PROBED]:
            along = sizes * (np.arange(x.size) == index)
            if self._is_plateau(along) or self.lower is not None:
                self.idle.append(int(index))
            if self.lower is not None:
                return
        for direction in directions:
            self._changes(direction / np.abs(direction / typical).max(), (0.01, -0.01))

    def _is_plateau(self, along: Array) -> bool:
        near = self._changes(along, (0.01, -0.01, 0.5, -0.5))
        if all(near[2:]) or self.lower is not None:
            return False
        # An unknown that the residual never uses is harmless.
        return any(near) or any(self._changes(along, (-1.0, -0.99, -2.0, 10.0, 1e3, -1e3)))

    def _changes(self, direction: Array, shares: tuple[float, ...]) -> list[bool]:
        """Whether the cost differs at each distance. A bound counts as a rise."""
        x, changes = self._model.point.x, []
        for share in shares:
            point = x + share * direction
            allowed = self._model.domain.clip(point)
            values = self._objective.values(allowed)
            rise = float(values @ values) - self._cost
            if rise < -self._margin and self.lower is None:
                self.lower = allowed
            changes.append(not abs(rise) <= self._margin or bool((allowed == x).all()))
        self.saw_change |= any(changes)
        return changes


def bad_residual(values: Array) -> str:
    if np.isfinite(values).all():
        return "The residual overflows when squared"
    row = int(np.argmin(np.isfinite(values)))
    return f"Entry {row} of the residual is {_kind(values[row])}"


def bad_jacobian(matrix: Matrix, problem: NonlinearProblem) -> str:
    entries = sp.coo_array(matrix)
    if np.isfinite(entries.data).all():
        return "The Jacobian overflows when squared"
    place = int(np.argmin(np.isfinite(entries.data)))
    row, column = (int(index[place]) for index in entries.coords)
    return (
        f"Entry ({row}, {column}) of the Jacobian, the derivative by "
        f"{unknowns(problem, [column])}, is {_kind(entries.data[place])}"
    )


def plateau(idle: list[int], problem: NonlinearProblem) -> str:
    names = unknowns(problem, idle) if idle else "any parameter"
    return (
        f"The fit stalled where the residual does not change with {names}. Start nearer the "
        'answer, try several starts, or use linearisation="sampled" if the residual has steps.'
    )


def stalled(obstacle: str, problem: NonlinearProblem) -> str:
    opening = "The fit stalled: the slope is not zero, yet no step lowers the cost."
    if obstacle:
        return f"{opening} {obstacle} Bounds can keep the parameters where the model holds."
    suspect = ""
    if problem.callback is not None and problem.callback.has_jacobian:
        suspect = " Check the Jacobian against the residual."
    elif problem.sparsity is not None:
        suspect = " Check that the sparsity covers every dependence."
    return f'{opening}{suspect} For a noisy or rough residual, use linearisation="sampled".'


def unknowns(problem: NonlinearProblem, indices: list[int]) -> str:
    """Names entries of the flat x as the user knows them."""

    def named(index: int) -> str:
        for name, block in problem.blocks.items():
            if index < block.span.stop:
                place = [int(k) for k in np.unravel_index(index - block.start, block.shape)]
                return f"{name}{place or ''}"
        return f"x[{index}]"

    more = " and others" if len(indices) > _MOST_NAMED else ""
    return ", ".join(map(named, indices[:_MOST_NAMED])) + more


def _kind(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
