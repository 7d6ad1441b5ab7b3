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
from lsqfront_server.engine.convex.box import Guess, Infeasible, Optimum, Round
from lsqfront_server.engine.convex.columns import Restriction
from lsqfront_server.engine.convex.faces import STEP_TOL, unbounded_face
from lsqfront_server.engine.convex.farkas import conflicting_rows
from lsqfront_server.engine.convex.pivoting import settle
from lsqfront_server.engine.convex.rounds import BoundedMethod
from lsqfront_server.engine.convex.springs import with_springs
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal

MAX_STEPS = 120
MAX_GUESSES = 6
PATIENCE = 2
JAMMED = 0.1


class InteriorPoint(BoundedMethod):
    def minimise(self, round_: Round, goal: Goal) -> Optimum:
        unbounded = unbounded_face(round_, goal)
        if inside := unbounded.as_optimum():
            return inside
        best = None
        for _, guess in zip(range(MAX_GUESSES), _Path(round_, unbounded.x).guesses(), strict=False):
            optimum = settle(round_, guess, goal, PATIENCE)
            if optimum is None:
                continue
            if best is not None or optimum.error <= goal.tol:
                return optimum if best is None or optimum.error < best.error else best
            best = optimum
        if best is None:
            raise Unsuited("the set of active bounds did not settle")
        return best


class _Path:
    """Each finite bound of a variable that is not fixed has a slack and a force of one sign.

    A slack starts off its true value, x − bound, by its `offset`, which each step shrinks. `work`
    is slack times force. Their changes are held as shares of themselves.
    """

    def __init__(self, round_: Round, start: Array) -> None:
        self.round, self.x = round_, start.copy()
        self.within = Restriction(round_.model, round_.rhs, round_.fixed, round_.lower)
        lower, upper = round_.lower[self.within.free], round_.upper[self.within.free]
        below, above = np.flatnonzero(np.isfinite(lower)), np.flatnonzero(np.isfinite(upper))
        self.index = np.r_[below, above]
        self.side = np.repeat(np.array([-1, 1], np.int8), [below.size, above.size])
        bounded = start[self.within.free][self.index]
        room = bounded - np.r_[lower[below], upper[above]]
        reach = max((self.side * room).max(), 1e-6 * np.abs(bounded).max())
        self.slack = -self.side * (np.maximum(-self.side * room, 0.0) + reach)
        self.offset = room - self.slack
        self.work = np.full(room.size, self._typical_cost(reach))
        self.multipliers: list[Array] = []

    def guesses(self) -> Iterator[Guess]:
        """The face that the path points to, whenever that has steadied at a new level."""
        start, active = self.x.copy(), np.zeros(self.index.size, bool)
        next_gap, remaining, steady, waited = math.inf, 1.0, 0, 0
        for _ in range(MAX_STEPS):
            self.round.step("barrier", self.x)
            gap = float(self.work.mean())
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                springs = self.work / self.slack / self.slack
                stiffness = self._gathered(springs)
            if not (0 < gap < math.inf and stiffness.max() < math.inf):
                return
            newton = self._newton(stiffness)
            springs *= self.offset
            push = -self._gathered(springs)

            _, slack = newton(push)
            if (rows := conflicting_rows(self.round, self.multipliers, self.x)) is not None:
                raise Infeasible(rows)
            length = 1 / max(-slack.min(), 1 + slack.max(), 1.0)
            # Near the end, this step takes all of an active bound's slack and none of another's.
            previous, active = active, slack < -0.5
            few = 1e-4 * np.count_nonzero(active)
            steady = steady + 1 if np.count_nonzero(active != previous) <= few else 0
            doubt = slack * (1 + slack)
            is_clear = np.count_nonzero((doubt < -0.16) | (doubt > 0.24)) <= few
            waited = waited + 1 if remaining < 1e-6 and length > 0.5 else waited
            is_ready = is_clear or (waited and steady > 2) or waited > 12
            # With no bound active, only a tie can make this point as good as the start.
            if gap < next_gap and is_ready and (active.any() or self.round.is_flat(start, self.x)):
                yield Guess(self._sides(active), self.round.clipped(self.x), self.multipliers)
                next_gap = 1e-3 * gap

            doubt *= length * self.work
            reached = 1 - length - length * doubt.mean() / gap
            aim = np.add(doubt, gap * min(1.0, reached) ** 3, out=doubt)
            step, slack = newton(push + self._gathered(aim / self.slack))
            force = aim / self.work - slack - 1
            length = 1 / max(-slack.min() / 0.995, -force.min() / 0.995, 1.0)
            self.x[self.within.free] += length * step
            slack = length * slack + 1
            self.slack *= slack
            self.work *= slack * (length * force + 1)
            self.offset *= 1 - length
            remaining *= 1 - length
            if length < JAMMED and remaining > 1e-6:  # The forces began far too weak.
                self.work *= 100

    def _newton(self, stiffness: Array) -> Callable[[Array], tuple[Array, Array]]:
        """A map from the barrier's push on each variable to the changes in x and the slacks."""
        chain = Chain(with_springs(self.within.model, stiffness))
        weights = Weights((*self.round.weights.values, 1.0))
        residuals = self.within.kept_term_rows([-misfit for misfit in self.round.misfits(self.x)])
        divisor = np.where(stiffness > 0, stiffness, 1.0)

        def changes(push: Array) -> tuple[Array, Array]:
            rhs = RightHandSide(
                (*residuals, push / divisor), (None,) * len(chain.model.constraints)
            )
            answer = chain.solve(weights, rhs, Goal(STEP_TOL, np.zeros(push.size)))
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

    def _typical_cost(self, reach: float) -> float:
        """The cost for each bound of moving x by `reach`; too high a start costs little."""
        round_, size = self.round, self.x.size
        moved = self.x + reach * np.random.default_rng(0).standard_normal(size)
        cost = round_.weights.array @ round_.model.costs(round_.rhs, moved)
        return float(cost) / self.slack.size or reach**2
