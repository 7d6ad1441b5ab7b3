"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by Mehrotra's predictor-corrector (1992).

Each Newton step is the problem without bounds plus a weighted identity term, so it runs on
whichever method suits the operators. The equality constraints hold at every iterate. The path
only has to show which bounds hold: pivoting then finds and proves the answer on that face.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.box import Guess, Infeasible, Optimum, Stage
from lsqfront_server.engine.convex.columns import Restriction
from lsqfront_server.engine.convex.faces import STEP_TOL, unbounded_face
from lsqfront_server.engine.convex.farkas import conflicting_rows
from lsqfront_server.engine.convex.lexicographic import BoundedMethod
from lsqfront_server.engine.convex.penalty import with_penalty
from lsqfront_server.engine.convex.pivoting import settle
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal

MAX_STEPS = 120
"""Several times the 10 to 30 that the method usually takes."""
MAX_GUESSES, PATIENCE = 6, 2
"""Each guess follows a thousandfold fall in the gap, so six span float64. A poor guess is dropped
after two pivots that gain little, since a few more Newton steps give a better one."""
JAMMED = 0.1
"""A shorter step, while the bounds are not yet met, shows an iterate too near the boundary."""


class InteriorPoint(BoundedMethod):
    def minimise(self, stage: Stage, goal: Goal) -> Optimum:
        unbounded = unbounded_face(stage, goal)
        if inside := unbounded.as_optimum():
            return inside
        best = None
        for _, guess in zip(range(MAX_GUESSES), _Path(stage, unbounded.x).guesses(), strict=False):
            optimum = settle(stage, guess, goal, PATIENCE)
            if optimum is None:
                continue
            if best is not None or optimum.error <= goal.tol:
                return optimum if best is None or optimum.error < best.error else best
            best = optimum
        if best is None:
            raise Unsuited("the set of active bounds did not settle")
        return best


class _Path:
    """Each finite bound of a variable that is not fixed has a slack and a multiplier of one sign.

    A slack starts off its true value, x − bound, by its `offset`, which each step shrinks.
    `complementarity` is slack times multiplier. Changes are held as shares of what they change.
    """

    def __init__(self, stage: Stage, start: Array) -> None:
        self.stage, self.x = stage, start.copy()
        self.within = Restriction(stage.model, stage.rhs, stage.fixed, stage.lower)
        lower, upper = stage.lower[self.within.free], stage.upper[self.within.free]
        below, above = np.flatnonzero(np.isfinite(lower)), np.flatnonzero(np.isfinite(upper))
        self.index = np.r_[below, above]
        self.side = np.repeat(np.array([-1, 1], np.int8), [below.size, above.size])
        bounded = start[self.within.free][self.index]
        room = bounded - np.r_[lower[below], upper[above]]
        distance = max((self.side * room).max(), 1e-6 * np.abs(bounded).max())
        self.slack = -self.side * (np.maximum(-self.side * room, 0.0) + distance)
        self.offset = room - self.slack
        self.complementarity = np.full(room.size, self._typical_cost(distance))
        self.multipliers: list[Array] = []
        self._chain = Chain(with_penalty(self.within.model, np.zeros(self.within.free.size)))

    def guesses(self) -> Iterator[Guess]:
        """The face that the path points to, whenever that has steadied at a new level."""
        start, active = self.x.copy(), np.zeros(self.index.size, bool)
        next_gap, remaining, steady, waited = math.inf, 1.0, 0, 0
        for _ in range(MAX_STEPS):
            self.stage.step("barrier", self.x)
            gap = float(self.complementarity.mean())
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                curvatures = self.complementarity / self.slack / self.slack
                diagonal = self._gathered(curvatures)
                curvatures *= self.offset
                downhill = -self._gathered(curvatures)
            if not (
                0 < gap < math.inf and diagonal.max() < math.inf and np.isfinite(downhill).all()
            ):
                return
            newton = self._newton(diagonal)

            _, slack = newton(downhill)
            if (rows := conflicting_rows(self.stage, self.multipliers, self.x)) is not None:
                raise Infeasible(rows)
            length = 1 / max(-slack.min(), 1 + slack.max(), 1.0)
            # Near the end, this step takes all of an active bound's slack and none of another's.
            previous, active = active, slack < -0.5
            few = 1e-4 * np.count_nonzero(active)
            steady = steady + 1 if np.count_nonzero(active != previous) <= few else 0
            second_order = slack * (1 + slack)
            is_clear = np.count_nonzero((second_order < -0.16) | (second_order > 0.24)) <= few
            waited = waited + 1 if remaining < 1e-6 and length > 0.5 else waited
            is_ready = is_clear or (waited and steady > 2) or waited > 12
            # With no bound active, only a tie can make this point as good as the start.
            if gap < next_gap and is_ready and (active.any() or self.stage.is_flat(start, self.x)):
                yield Guess(self._sides(active), self.stage.clipped(self.x), self.multipliers)
                next_gap = 1e-3 * gap

            second_order *= length * self.complementarity
            reached = 1 - length - length * second_order.mean() / gap
            aim = np.add(second_order, gap * min(1.0, reached) ** 3, out=second_order)
            step, slack = newton(downhill + self._gathered(aim / self.slack))
            dual = aim / self.complementarity - slack - 1
            length = 1 / max(-slack.min() / 0.995, -dual.min() / 0.995, 1.0)
            self.x[self.within.free] += length * step
            slack = length * slack + 1
            self.slack *= slack
            self.complementarity *= slack * (length * dual + 1)
            self.offset *= 1 - length
            remaining *= 1 - length
            if length < JAMMED and remaining > 1e-6:  # The multipliers began far too small.
                self.complementarity *= 100

    def _newton(self, diagonal: Array) -> Callable[[Array], tuple[Array, Array]]:
        """A map from minus the barrier's gradient to the changes in x and the slacks."""
        chain = self._chain.with_row_weights(-1, diagonal)
        weights = Weights((*self.stage.weights.values, 1.0))
        residuals = self.within.kept_term_rows([-misfit for misfit in self.stage.misfits(self.x)])
        divisor = np.where(diagonal > 0, diagonal, 1.0)

        def changes(downhill: Array) -> tuple[Array, Array]:
            rhs = RightHandSide(
                (*residuals, downhill / divisor), (None,) * len(chain.model.constraints)
            )
            answer = chain.solve(weights, rhs, Goal(STEP_TOL, np.zeros(downhill.size)))
            if answer.x is None:
                raise Unsuited(answer.message)
            self.multipliers = self.within.all_rows(answer.multipliers)
            return answer.x, (answer.x.take(self.index) + self.offset) / self.slack

        return changes

    def _gathered(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.within.free.size)

    def _sides(self, active: Array) -> Array:
        sides = np.zeros(self.x.size, np.int8)
        sides[self.within.free[self.index[active]]] = self.side[active]
        return sides

    def _typical_cost(self, distance: float) -> float:
        """The cost for each bound of moving x by `distance`; too high a start costs little."""
        stage, size = self.stage, self.x.size
        moved = self.x + distance * np.random.default_rng(0).standard_normal(size)
        cost = stage.weights.array @ stage.model.costs(stage.rhs, moved)
        return float(cost) / self.slack.size or distance**2
