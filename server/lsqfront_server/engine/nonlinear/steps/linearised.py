"""One step's problem: minimise ‖Jp + r‖² + damping ‖Dp‖², with Cp = 0 and x + p within bounds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.residual import Matrix

_ACTIVE_SET_ROUNDS = 4
"""Each takes a factor, and the next step corrects what they leave."""
_MOST_ACCELERATION = 0.5
"""As a share of the step. Beyond it the second-order expansion does not hold."""


@dataclass(frozen=True)
class Domain:
    """Where x may go from a feasible point."""

    bounds: tuple[Array, Array] | None = None
    constraints: Sparse = None

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else np.clip(x, *self.bounds)


@dataclass(frozen=True)
class Point:
    x: Array
    residuals: Array
    jacobian: Matrix
    scale: Array
    """D, which makes the steps independent of the parameters' units."""

    @cached_property
    def gradient(self) -> Array:
        """Half the gradient of the cost."""
        return np.asarray(self.residuals @ self.jacobian)


class Step(NamedTuple):
    x: Array
    """Where the step ends."""
    change: Array
    gain: float
    """The fall in cost that the linear model predicts."""
    damping: float


class Linearised(ABC):
    """The problem at one point, to be solved for any damping."""

    def __init__(self, point: Point, domain: Domain) -> None:
        self.point, self.domain = point, domain
        self._steps: dict[float, Step] = {}

    @abstractmethod
    def solve(self, damping: float, held: Array | None) -> Array:
        """The step that leaves the `held` unknowns alone and ignores other bounds."""

    def respond(self, residuals: Array, damping: float) -> Array | None:
        """The step that other residuals would call for, where that takes no new factor."""
        return None

    def curved(self, step: Step, reached: Array) -> Array | None:
        """The end of a step that also undoes what the residuals `reached` show of curvature.

        This is geodesic acceleration (Transtrum and Sethna, 2012), from the trial point's values.
        """
        point = self.point
        acceleration = self.respond(
            reached - point.residuals - point.jacobian @ step.change, step.damping
        )
        longest = _MOST_ACCELERATION * norm(point.scale * step.change)
        if acceleration is None or not norm(point.scale * acceleration) <= longest:
            return None
        return self.domain.clip(step.x + acceleration)

    def unresolved(self) -> float:
        """The share of the undamped step that lies in directions too weak for this solver."""
        return 0.0

    @cached_property
    def held(self) -> Array | None:
        """The unknowns on a bound with a multiplier of the right sign."""
        return self._blocked(-self.point.gradient) if self.domain.bounds else None

    def step(self, damping: float) -> Step:
        if damping not in self._steps:
            self._steps[damping] = self._find_step(damping)
        return self._steps[damping]

    def _find_step(self, damping: float) -> Step:
        held = self.held
        change = self.solve(damping, held)
        if held is None:
            return self._judged(change, damping)
        for _ in range(_ACTIVE_SET_ROUNDS):
            blocked = self._blocked(change) & (change != 0)
            if not blocked.any():
                break
            held = held | blocked
            change = self.solve(damping, held)
        target = self.point.x + change
        allowed = self.domain.clip(target)
        crossing = allowed != target
        if not crossing.any():
            return self._judged(change, damping)
        # Clipping can spoil a step, but stopping at the first bound always gains.
        first = ((allowed - self.point.x)[crossing] / change[crossing]).min() * (1 + 1e-12)
        shares = [share for share in (1.0, 0.5, 0.2, 0.05, 0.01) if share > first] + [first]
        return max((self._judged(s * change, damping) for s in shares), key=lambda s: s.gain)

    def _blocked(self, direction: Array) -> Array:
        assert self.domain.bounds is not None
        (lower, upper), x = self.domain.bounds, self.point.x
        return np.asarray((x <= lower) & (direction <= 0) | (x >= upper) & (direction >= 0))

    def _judged(self, change: Array, damping: float) -> Step:
        point = self.point
        end = point.x + change
        if self.domain.bounds is not None:
            target, end = end, self.domain.clip(end)
            change = np.where(end == target, change, end - point.x)
        image = point.jacobian @ change
        return Step(end, change, -float(2 * (point.residuals @ image) + image @ image), damping)


def column_norms(matrix: Matrix) -> Array:
    if isinstance(matrix, np.ndarray):
        return np.asarray(np.sqrt(np.einsum("ij,ij->j", matrix, matrix)))
    squares = type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), shape=matrix.shape)
    return np.asarray(np.sqrt(np.ones(matrix.shape[0]) @ squares))


def unit_rows(matrix: Array) -> Array:
    lengths = column_norms(matrix.T)
    return np.asarray(matrix / np.where(lengths > 0, lengths, 1.0)[:, None])


def as_dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())
