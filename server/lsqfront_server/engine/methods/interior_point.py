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
from lsqfront_server.engine.bounded.columns import Restriction, magnitudes
from lsqfront_server.engine.bounded.faces import STEP_TOL, Face, Guess, Round
from lsqfront_server.engine.bounded.pivoting import Optimum, settle
from lsqfront_server.engine.bounded.rounds import BoundedMethod, Infeasible
from lsqfront_server.engine.chain import Chain
from lsqfront_server.engine.method import Goal, Unsuited
from lsqfront_server.engine.model import Part, Targets, norm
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
        reach = -room.min()
        self.slack = np.maximum(room, 0.0) + reach
        self.offset = room - self.slack
        self.force = self._typical_cost(reach) / self.slack
        self.multipliers: list[Array] = []

    def guesses(self) -> Iterator[Guess]:
        """The face that the path points to, whenever that has steadied at a new level."""
        sides = np.zeros(self.x.size, np.int8)
        next_gap, remaining = math.inf, 1.0
        for _ in range(MAX_STEPS):
            gap = float(self.slack @ self.force) / self.slack.size
            stiffness = self._gathered(self.force / self.slack)
            if not (0 < gap < math.inf and np.isfinite(stiffness).all()):
                return
            model = self.within.model
            barrier = Part("barrier", Identity(model.size), stiffness)
            chain = Chain(replace(model, terms=(*model.terms, barrier)))
            residuals = tuple(-misfit for misfit in self.round.misfits(self.x))

            _, slack, force = self._newton(chain, residuals, stiffness, 0.0)
            self._require_feasible()
            length = min(1.0, self._longest(slack, force))
            previous, sides = sides, self._sides(slack / self.slack < force / self.force)
            is_steady = np.count_nonzero(sides != previous) <= 1e-3 * np.count_nonzero(sides)
            if is_steady and remaining < 1e-4 and gap < next_gap:
                yield Guess(sides, self.round.clipped(self.x), self.multipliers)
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
        answer = chain.solve(Weights((*self.round.weights.values, 1.0)), targets, Goal(STEP_TOL))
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

    def _require_feasible(self) -> None:
        """Raises `Infeasible` if the multipliers prove it, as Farkas's lemma allows.

        With c = Cᵀz, every point that meets the constraints has the same cᵀx, which may be lower
        than any within the bounds. The proof holds for a C within 1e-12 of the given one.
        """
        round_, constraints = self.round, self.round.model.constraints
        norms = [magnitudes(part).rows for part in constraints]
        sizes = [np.abs(z) * rows for z, rows in zip(self.multipliers, norms, strict=True)]
        if not (largest := max((size.max(initial=0.0) for size in sizes), default=0.0)):
            return
        combined, noise = np.zeros(self.x.size), np.zeros(self.x.size)
        for part, z, rows in zip(constraints, self.multipliers, norms, strict=True):
            combined += part.operator.adjoint(z / largest)
            noise += 1e-12 * magnitudes(part).adjoint(1 / np.where(rows > 0, rows, np.inf))
        counted = np.abs(combined) > noise
        cheapest = np.where(combined > 0, round_.lower, round_.upper)[counted]
        margin = combined[counted] @ (cheapest - self.x[counted])
        if margin > 10 * norm(noise * self.x) + noise[counted] @ np.abs(cheapest):
            raise Infeasible(tuple(np.flatnonzero(size > 1e-9 * largest) for size in sizes))
