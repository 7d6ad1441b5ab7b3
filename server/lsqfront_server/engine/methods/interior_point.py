"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by Mehrotra's predictor-corrector (1992).

Each Newton step is the problem without bounds plus a weighted identity term, so it runs on
whichever method suits the operators. The equality constraints hold at every iterate. The path
only has to show which bounds hold: pivoting then finds and proves the answer on that face.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.bounded.box import Guess, Round
from lsqfront_server.engine.bounded.columns import Restriction
from lsqfront_server.engine.bounded.faces import STEP_TOL, Face
from lsqfront_server.engine.bounded.farkas import conflicting_rows
from lsqfront_server.engine.bounded.pivoting import Optimum, settle
from lsqfront_server.engine.bounded.rounds import BoundedMethod, Infeasible
from lsqfront_server.engine.chain import Chain
from lsqfront_server.engine.method import Goal, Unsuited
from lsqfront_server.engine.model import Part, Targets
from lsqfront_server.engine.weights import Weights

MAX_STEPS = 120
MAX_GUESSES = 6
PATIENCE = 2


class InteriorPoint(BoundedMethod):
    def minimise(self, round_: Round, goal: Goal) -> Optimum:
        unbounded = Face(round_, np.zeros(round_.model.size, np.int8), replace(goal, start=None))
        if unbounded.conflicts is not None:
            raise Infeasible(unbounded.conflicts)
        if not unbounded.outside().any():
            x = round_.clipped(unbounded.x)
            return Optimum(x, unbounded.error, round_.fixed, unbounded.multipliers, True, 1)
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
    """Each finite bound of a variable that is not fixed has a slack and a force, both positive.

    A slack starts off its true value, sign · (x − bound), by its `offset`, which each step shrinks.
    """

    def __init__(self, round_: Round, start: Array) -> None:
        self.round, self.x = round_, start
        self.within = Restriction(round_.model, round_.targets, round_.fixed, round_.lower)
        lower, upper = round_.lower[self.within.free], round_.upper[self.within.free]
        below, above = np.flatnonzero(np.isfinite(lower)), np.flatnonzero(np.isfinite(upper))
        self.index = np.r_[below, above]
        self.sign = np.r_[np.ones(below.size), -np.ones(above.size)]
        room = self.sign * (start[self.within.free][self.index] - np.r_[lower[below], upper[above]])
        reach = max(-room.min(), 1e-6 * np.abs(start[self.within.free][self.index]).max())
        self.slack = np.maximum(room, 0.0) + reach
        self.offset = room - self.slack
        self.force = self._typical_cost(reach) / self.slack
        self.multipliers: list[Array] = []

    def guesses(self) -> Iterator[Guess]:
        """The face that the path points to, whenever that has steadied at a new level."""
        sides = np.zeros(self.x.size, np.int8)
        next_gap, remaining, steady, waited = math.inf, 1.0, 0, 0
        for _ in range(MAX_STEPS):
            gap = float(self.slack @ self.force) / self.slack.size
            with np.errstate(over="ignore"):
                stiffness = self._gathered(self.force / self.slack)
            if not (0 < gap < math.inf and np.isfinite(stiffness).all()):
                return
            model = self.within.model
            barrier = Part("barrier", Identity(model.size), stiffness)
            chain = Chain(replace(model, terms=(*model.terms, barrier)))
            residuals = tuple(-misfit for misfit in self.round.misfits(self.x))

            _, slack, force = self._newton(chain, residuals, stiffness, 0.0)
            if (rows := conflicting_rows(self.round, self.multipliers, self.x)) is not None:
                raise Infeasible(rows)
            length = min(1.0, self._longest(slack, force))
            # Near the end, this step takes all of an active bound's slack and none of another's.
            taken = -slack / self.slack
            previous, sides = sides, self._sides(taken > 0.5)
            few = 1e-4 * np.count_nonzero(sides)
            steady = steady + 1 if np.count_nonzero(sides != previous) <= few else 0
            is_clear = np.count_nonzero(np.abs(np.abs(taken - 0.5) - 0.5) > 0.2) <= few
            waited = waited + 1 if remaining < 1e-6 and length > 0.5 else waited
            if gap < next_gap and (is_clear or (waited and steady > 2) or waited > 12):
                x = self.round.clipped(self.x)
                yield Guess(sides, x, self.multipliers, self.round.route())
                next_gap = 1e-3 * gap

            reached = (self.slack + length * slack) @ (self.force + length * force) / slack.size
            aim = gap * min(1.0, reached / gap) ** 3 - length * slack * force
            step, slack, force = self._newton(chain, residuals, stiffness, aim)
            length = min(1.0, 0.995 * self._longest(slack, force))
            self.x = self.x + length * self.within.widened(step, np.zeros(self.x.size))
            self.slack, self.force = self.slack + length * slack, self.force + length * force
            self.offset *= 1 - length
            remaining *= 1 - length

    def _newton(
        self, chain: Chain, residuals: tuple[Array, ...], stiffness: Array, aim: Array | float
    ) -> tuple[Array, Array, Array]:
        """The changes in x, slack and force that would bring slack · force to `aim`."""
        push = self._gathered(self.sign * (aim - self.force * self.offset) / self.slack)
        target = push / np.where(stiffness > 0, stiffness, 1.0)
        targets = Targets((*residuals, target), (None,) * len(chain.model.constraints))
        goal = Goal(STEP_TOL, np.zeros(target.size))
        answer = chain.solve(Weights((*self.round.weights.values, 1.0)), targets, goal)
        if answer.x is None:
            raise Unsuited(answer.message)
        self.multipliers = self.within.all_rows(answer.multipliers)
        slack = self.sign * answer.x[self.index] + self.offset
        return answer.x, slack, (aim - self.force * slack) / self.slack - self.force

    def _longest(self, slack: Array, force: Array) -> float:
        """How far these changes can go before a slack or force reaches zero."""
        return 1 / float(max(-(slack / self.slack).min(), -(force / self.force).min(), 1e-9))

    def _gathered(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.within.free.size)

    def _sides(self, active: Array) -> Array:
        sides = np.zeros(self.x.size, np.int8)
        sides[self.within.free[self.index[active]]] = -self.sign[active]
        return sides

    def _typical_cost(self, reach: float) -> float:
        """The cost for each bound of moving x by `reach`; too high a start costs little."""
        round_, size = self.round, self.x.size
        moved = self.x + reach * np.random.default_rng(0).standard_normal(size)
        cost = round_.weights.array @ round_.model.costs(round_.targets, moved)
        return float(cost) / self.slack.size or reach**2
