"""Solves a problem as rounds of minimisation, each keeping what the earlier ones achieved.

Constraints, an infinite weight, the finite weights, a vanishing weight and ‖x‖ each make a round.
A round minimises its own rows subject to A x = A x_previous on the earlier rows. All rounds are
refined together in extended precision, so the steps of the last x show the errors of them all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal
from lsqfront_server.engine.solvers.direct.rows import Rows, Tier, normalised
from lsqfront_server.engine.solvers.direct.saddle import Saddle, SaddleSolver

MAX_PASSES = 60
State = list[tuple[Pair, Pair]]
"""x and y of each round."""


@dataclass(frozen=True)
class Round:
    saddle: Saddle
    solver: SaddleSolver
    fixed: Array
    """Which of the stacked rows are its constraints."""
    tier: Tier | None
    """What it minimises; None is ‖x‖."""
    loose: Array | None = None
    """A mask of dependent rows that the solver weighs too lightly, if there are any."""


def saddle_for(rows: Rows, fixed: Array, tier: Tier | None) -> Saddle:
    """The augmented system that minimises a tier, or ‖x‖, while holding the `fixed` rows."""
    chosen = fixed if tier is None else np.concatenate([fixed, np.arange(tier.start, tier.stop)])
    matrix = rows.matrix if chosen.size == rows.matrix.shape[0] else rows.matrix[chosen]
    if tier is None:
        return Saddle(matrix, fixed.size, Pair.of(np.zeros(0)), rows.curvature)
    return Saddle(matrix, fixed.size, tier.weights)


def is_polished(error: Array | float, x: Array) -> bool:
    """Whether each component, in balanced units, is right to rounding or is itself negligible."""
    sizes = np.abs(x)
    negligible = (EPS if x.size <= 10_000 else 1e-6) * sizes.max()
    return bool((error <= EPS * np.maximum(sizes, negligible)).all())


class Rounds:
    """`condition` is given for a lone well-conditioned round, whose progress it predicts."""

    def __init__(
        self, rows: Rows, rounds: list[Round], rank: int | None, condition: float | None = None
    ) -> None:
        self.rows, self.rounds, self.rank, self.condition = rows, rounds, rank, condition
        self._units = np.ldexp(1.0, rows.column_exponents - rows.column_exponents.max())
        self._main = {k: r.tier for k, r in enumerate(rounds) if r.tier and r.tier.is_main}

    @property
    def nbytes(self) -> int:
        held = sum(round.solver.nbytes for round in self.rounds)
        return held + self.rows.nbytes * len(self.rounds)

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        rows = self.rows
        target, exponent = rows.target(rhs)
        with np.errstate(all="ignore"):
            state, error, passes = self._refine(target, None, goal)
            x, multipliers = self._unscaled(state, exponent)
            if not np.isfinite(x).all():
                return Answer(None, np.inf, message="the answer overflowed")
            answer = Answer(x, error, None, multipliers, rank=self.rank, iterations=passes)
            if self.condition is None:
                answer.costs = rows.costs(rhs, target, exponent, state[-1][0])
                self._judge(answer, target, state)
        return answer

    def respond(self, gradient: Array, goal: Goal) -> Answer:
        """The least-norm solution of H x + Cᵀ z = gradient and C x = 0, which must have one."""
        if len(self._main) != 1:
            raise Unsuited("it has no single round for the finite weights")
        (tier,) = self._main.values()
        scaled, exponent = normalised(gradient, self.rows.column_exponents - tier.exponent)
        with np.errstate(all="ignore"):
            state, error, _ = self._refine(np.zeros(self.rows.matrix.shape[0]), scaled, goal)
            x, multipliers = self._unscaled(state, exponent)
        return Answer(x, error, None, multipliers)

    def project(self, vector: Array, goal: Goal) -> Array:
        """The part of a vector that lies in the null space, where the last round is for ‖x‖."""
        last = Rounds(self.rows, self.rounds[-1:], self.rank)
        image = self.rows.matrix @ (vector / self._units)
        with np.errstate(all="ignore"):
            state = last._refine(image, None, goal)[0]
        return np.asarray(vector - state[0][0].high * self._units)

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        """Adds what refinement does not show: errors in its residuals, and conflicts."""
        step = np.zeros(self._units.size)
        for index, round in enumerate(self.rounds):
            gap, force = self._doubts(index, state, target)
            gap[: round.fixed.size] += (round.saddle.matrix @ step)[: round.fixed.size]
            step = round.solver.solve(gap, force)[0]
        doubt = self._relative(step, state[-1][0].high, self._expected_size(target, None))
        answer.error = max(answer.error, doubt)
        first = self.rounds[0].tier
        if first is not None and first.start < self.rows.constraint_rows:
            violated = self.rows.violated(target, state[0][0])
            if violated.any():
                answer.conflicts = tuple(map(np.flatnonzero, self.rows.by_constraint(violated)))

    def _doubts(self, index: int, state: State, target: Array) -> tuple[Array, Array]:
        """Right-hand sides as large as what a round's residuals may miss."""
        round, (x, y) = self.rounds[index], state[index]
        sizes = abs(round.saddle.matrix)
        random = np.random.default_rng(index).standard_normal
        gap = 4 * EPS**2 * (sizes @ np.abs(x.high)) * random(y.high.size)
        force = 4 * EPS**2 * (np.abs(y.high) @ sizes) * random(x.high.size)
        if round.loose is not None:
            # The solver shares out any misfit among these rows by the wrong weights.
            missed = self._residual(index, state, target, None)[0]
            gap += 100 * round.loose * missed * random(gap.size)
        if index in self._main and index - 1 in self._main:
            # Heavy terms are held as constraints here, but would give way by y over their weight.
            heavy, light = self._main[index - 1], self._main[index]
            held = np.flatnonzero(round.fixed >= heavy.start)
            give = y.high[held] / heavy.weights.high[round.fixed[held] - heavy.start]
            gap[held] += 4 * np.ldexp(give, light.exponent - heavy.exponent)
        return gap, force

    def _refine(
        self, target: Array, gradient: Array | None, goal: Goal
    ) -> tuple[State, float, int]:
        state = [round.saddle.zeros() for round in self.rounds]
        previous = np.abs(self._advance(state, target, gradient)[0])
        floor = self._expected_size(target, gradient)
        sizes = [np.inf] * 4
        while len(sizes) < MAX_PASSES:
            current().check()
            earlier = list(state)
            step, y_step = self._advance(state, target, gradient)
            x, latest = state[-1][0].high, np.abs(step)
            if self.condition is None:
                # One small step can be luck: an error in y shows in x only a pass later.
                remaining, previous = 2 * np.maximum(latest, previous), latest
            else:
                pull = norm(y_step / np.sqrt(self.rounds[0].saddle.weights.high))
                bound = 8 * EPS * self.condition * (norm(step) + self.condition * pull)
                remaining = latest = np.full(x.size, bound)
            error = self._relative(remaining, x, floor)
            sizes.append(norm(step))
            is_exact = error <= goal.tol / 10 and (not goal.polish or is_polished(latest, x))
            if is_exact and self._multipliers_settled(earlier, state, 100 * goal.tol):
                break
            if not 0 < sizes[-1] < sizes[-4] / 4 and not sizes[-1] == 0 < sizes[-2]:
                break
        return state, max(error, EPS), len(sizes) - 3

    def _multipliers_settled(self, earlier: State, state: State, tol: float) -> bool:
        """Where the terms are light beside the constraints, x is right long before they are."""
        for index in self._main:
            y, rows = state[index][1].high, slice(self.rows.constraint_rows)
            if norm(y[rows] - earlier[index][1].high[rows]) > tol * norm(y[rows]) + EPS * norm(y):
                return False
        return True

    def _advance(
        self,
        state: State,
        target: Array,
        gradient: Array | None,
    ) -> tuple[Array, Array]:
        """Takes one refinement step in each round, and returns those of the last."""
        for index, round in enumerate(self.rounds):
            gap, force = self._residual(index, state, target, gradient)
            step, y_step = round.solver.solve(gap, force)
            x, y = state[index]
            state[index] = x + step, y + y_step
        return step, y_step

    def _residual(
        self, index: int, state: State, target: Array, gradient: Array | None
    ) -> tuple[Array, Array]:
        round = self.rounds[index]
        saddle, tier = round.saddle, round.tier
        wanted = Pair.of(target[tier.start : tier.stop] if tier else np.zeros(0))
        if index:
            wanted = Pair.joined(
                product(saddle.matrix, state[index - 1][0])[: saddle.fixed], wanted
            )
        elif saddle.fixed:
            wanted = Pair.joined(Pair.of(target[round.fixed]), wanted)
        if gradient is None or index not in self._main:
            gradient = np.zeros(self._units.size)
        return saddle.residual(*state[index], wanted, gradient)

    def _relative(self, change: Array, x: Array, floor: float) -> float:
        return self.rows.model.relative_error(change * self._units, x * self._units, floor)

    def _expected_size(self, target: Array, gradient: Array | None) -> float:
        """The least size of x that the data suggest, by which an x of zero is judged."""
        pulls = [target[: self.rows.constraint_rows], np.zeros(0) if gradient is None else gradient]
        pulls += [target[tier.start : tier.stop] * tier.weights.high for tier in self.rows.tiers]
        sizes = [size for pull in pulls if (size := np.abs(pull).max(initial=0.0))]
        return float(min(sizes, default=0.0) * self._units.min())

    def _unscaled(self, state: State, exponent: int) -> tuple[Array, tuple[Array, ...]]:
        rows = self.rows
        x = np.ldexp(state[-1][0].high, rows.column_exponents + exponent)
        if not rows.model.constraints:
            return x, ()
        multipliers = np.zeros(rows.matrix.shape[0])
        for index, tier in self._main.items():
            fixed = self.rounds[index].fixed
            shift = rows.row_exponents[fixed] + exponent + tier.exponent
            multipliers[fixed] += np.ldexp(state[index][1].high[: fixed.size], shift)
        return x, rows.by_constraint(multipliers)
