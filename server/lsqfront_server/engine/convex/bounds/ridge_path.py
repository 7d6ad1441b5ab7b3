"""Finds the face of a dense problem by following a ridge ε‖x‖² down to zero. It proves nothing.

The ridge makes the dual problem smooth, so Newton's method with a line search converges on it,
however wide the terms are. Each step solves on one face. Where nearly parallel columns slow that
down, the walk of Lawson and Hanson (1974) takes over, one variable at a time.
"""

from __future__ import annotations

import bisect

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.bounds.box import Guess, Stage
from lsqfront_server.engine.convex.bounds.dense_faces import DenseFaces

LEAST_RIDGE = 1e-13
"""Relative to the diagonal. Any less would be lost in the rounding of the normal equations."""
FEW = 0.05
"""On the way down, a face will do if no more than this share of its free variables is wrong."""
QUICK_STEPS, MAX_STEPS = 8, 60
"""Newton steps at one ridge: where the walk can take over, and where it cannot."""
WALK_UP_TO = 400
"""With more free variables, a factor for each one that moves would cost too much."""


def follow_ridge(stage: Stage, start: Array | None) -> Guess:
    with np.errstate(all="ignore"):
        path = _Path(stage)
        if start is not None:
            path.sides = stage.sides(start)
        if start is None or path.converge(LEAST_RIDGE, QUICK_STEPS) is None:
            path.descend()
    return Guess(path.sides, stage.clipped(path.x))


class _Path:
    """The dual variable is the residual at `x`. It puts each variable at its aim, clipped."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self.faces = stage, DenseFaces(stage)
        self.x, self.sides = np.zeros(stage.model.size), np.zeros(stage.model.size, np.int8)

    def descend(self) -> None:
        self.sides, ridge, shrink = 0 * self.sides, 0.1, 10.0
        while ridge > 10 * LEAST_RIDGE:
            is_patient = ridge > 1e-3 or not self._can_walk()
            steps = self.converge(ridge, MAX_STEPS if is_patient else QUICK_STEPS, FEW)
            if steps is None:
                break
            shrink = min(shrink**2, 1e4) if steps <= 2 else max(shrink**0.5, 10.0)
            ridge /= shrink
        can_walk = self._can_walk()
        steps = self.converge(LEAST_RIDGE, QUICK_STEPS if can_walk else MAX_STEPS)
        if steps is None and can_walk:
            self._walk()

    def converge(self, ridge: float, max_steps: int, wrong_share: float = 0.0) -> int | None:
        """Newton's method. Returns its steps; or None, and moves nothing, if they run out."""
        diagonal, stage = self.faces.diagonal(ridge), self._stage
        x, aim, sides = self.x, None, self.sides
        for step in range(1, max_steps + 1):
            stage.step("ridge", x)
            new_x, new_aim = self.faces.solve(sides, diagonal)
            if not np.isfinite(new_aim).all():
                break
            new_sides = stage.sides(new_aim)
            wrong = np.count_nonzero((new_sides != sides) & ~stage.fixed)
            if wrong <= wrong_share * np.count_nonzero(sides == 0):
                self.x, self.sides = new_x, new_sides
                return step
            if aim is not None:
                length = _line_search(stage, diagonal, x, aim, new_x - x, new_aim - aim)
                new_x, new_aim = x + length * (new_x - x), aim + length * (new_aim - aim)
            x, aim, sides = new_x, new_aim, stage.sides(new_aim)
        return None

    def _can_walk(self) -> bool:
        return int((self.sides == 0).sum()) <= WALK_UP_TO and not self.faces.is_wide(self.sides)

    def _walk(self) -> None:
        """Goes towards each face's minimiser as far as the bounds allow, so the cost only falls."""
        stage, diagonal = self._stage, self.faces.diagonal(LEAST_RIDGE)
        x, roots = stage.clipped(self.x), np.sqrt(diagonal)
        sides, freed, barred = stage.sides(x), None, stage.fixed.copy()
        for _ in range(5 * x.size):
            stage.step("ridge", x)
            target, aim = self.faces.solve(sides, diagonal)
            if not np.isfinite(aim).all():
                break
            inside = stage.clipped(target)
            if (outside := np.flatnonzero(inside != target)).size:
                lengths = (inside - x)[outside] / (target - x)[outside]
                first = outside[lengths.argmin()]
                x = stage.clipped(x + lengths.min() * (target - x))
                x[first], sides[first] = inside[first], np.sign(target[first] - inside[first])
                barred[first] |= first == freed and not lengths.min()  # Only rounding freed it.
                continue
            x, violations = target, sides * (target - aim) * roots * ~barred
            if not violations[freed := violations.argmax()] > 0:
                break
            sides[freed] = 0
        self.x, self.sides = x, sides


def _line_search(
    stage: Stage, diagonal: Array, x: Array, aim: Array, step: Array, turn: Array
) -> float:
    """The best length up to 1. The dual's slope is linear until an aim crosses a bound."""
    weighted = diagonal * turn

    def slope(length: float) -> float:
        return float(weighted @ (stage.clipped(aim + length * turn) - x - length * step))

    kinks = np.concatenate([(stage.lower - aim) / turn, (stage.upper - aim) / turn])
    lengths = [0.0, *np.sort(kinks[(kinks > 0) & (kinks < 1)]).tolist(), 1.0]
    after = bisect.bisect(lengths, 0.0, lo=1, key=slope)
    if after == len(lengths):
        return 1.0
    ends = lengths[after - 1 : after + 1]
    return float(np.interp(0.0, [slope(end) for end in ends], ends))
