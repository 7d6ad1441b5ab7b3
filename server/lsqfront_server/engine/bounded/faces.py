"""The minimiser on one face of the box, and what its multipliers say about that face."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.bounded.columns import ROUNDING, Restriction, is_explicit, magnitudes
from lsqfront_server.engine.chain import Chain
from lsqfront_server.engine.linalg.extended import Pair, product
from lsqfront_server.engine.method import Answer, Goal, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

STEP_TOL = 1e-4
"""How accurately a correction is needed, relative to itself."""


@dataclass(frozen=True, eq=False)
class Round:
    """One minimisation within bounds. Every weight is positive and finite."""

    model: Model
    weights: Weights
    targets: Targets
    lower: Array
    upper: Array

    @property
    def fixed(self) -> Array:
        return np.asarray(self.lower == self.upper)

    def clipped(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def sides(self, x: Array) -> Array:
        """−1 where x is at or below its lower bound, 1 likewise for the upper, and else 0."""
        return np.where(x <= self.lower, np.int8(-1), x >= self.upper)

    def gradient(self, misfits: list[Array]) -> Array:
        gradient = np.zeros(self.model.size)
        for weight, term, misfit in zip(
            self.weights.values, self.model.terms, misfits, strict=True
        ):
            gradient += weight * term.pull_back(misfit)
        return gradient

    def misfits(self, x: Array) -> list[Array]:
        pairs = zip(self.model.terms, self.targets.terms, strict=True)
        return [term.misfit(x, target) for term, target in pairs]

    def is_flat(self, one: Array, other: Array) -> bool:
        """Whether two points differ only in directions that no term or constraint sees."""
        change = one - other
        scale = 1e-7 * np.abs(change) + ROUNDING * np.abs(one)
        return all(
            norm(part.weigh(part.operator.apply(change)))
            <= norm(part.weigh(magnitudes(part).apply(scale)))
            for part in self.model.parts
        )


@dataclass(frozen=True, eq=False)
class Guess:
    """A face to try. `sides` is as in `Round.sides`."""

    sides: Array
    x: Array | None = None
    """A point within the bounds that is nearly optimal."""
    multipliers: list[Array] | None = None
    """Nearly right, for the constraints. They matter where the face leaves them undetermined."""
    iterative: bool = False
    """Iteration found x quickly, so it can check it sooner than a factor would."""


class Face:
    """The least-norm minimiser with the variables on a side held at that bound.

    `force` is how hard each of them presses on its bound, and `noise` is its uncertainty.
    Where the constraints cannot hold on this face, only `conflicts` is set.
    """

    def __init__(self, round_: Round, sides: Array, goal: Goal, iterative: bool = False) -> None:
        self.round, self.sides, self._iterative = round_, sides, iterative
        self.pinned = (sides != 0) | round_.fixed
        self.is_sharp = False
        values = np.where(sides > 0, round_.upper, round_.lower)
        self._within = within = Restriction(round_.model, round_.targets, self.pinned, values)
        self._chain = Chain(within.model)
        self.conflicts = within.conflicts
        if self.conflicts is not None:
            return
        start = None if goal.start is None else goal.start[within.free]
        answer = self._solve(within.targets, Goal(goal.tol / 2, start, polish=goal.polish))
        if answer.conflicts is not None:
            pairs = zip(within.model.constraints, answer.conflicts, strict=True)
            marks = tuple(np.isin(np.arange(part.rows), rows) for part, rows in pairs)
            self.conflicts = tuple(map(np.flatnonzero, within.all_rows(marks)))
            return
        if answer.x is None:
            raise Unsuited(answer.message)
        self.x, self.iterations = within.widened(answer.x), answer.iterations
        self.error = self._relative(answer.x, answer.error)
        self.multipliers = within.all_rows(answer.multipliers)
        misfits = round_.misfits(self.x)
        self._weigh_forces(misfits, misfits, self.x, answer.error)

    @property
    def wrong(self) -> Array:
        """Variables that pull away from the bound that holds them."""
        return np.asarray((self.force < -self.noise) & (self.sides != 0) & ~self.round.fixed)

    @property
    def firm(self) -> Array:
        """Variables that are at this bound in every minimiser, if none is `wrong`."""
        return np.asarray(((self.force > self.noise) & self.pinned) | self.round.fixed)

    @property
    def is_firm(self) -> bool:
        return bool(np.array_equal(self.firm, self.pinned))

    def outside(self) -> Array:
        """Free variables beyond a bound; none if moving them back is lost in rounding."""
        excess = np.abs(self.x - self.round.clipped(self.x))
        clear = excess > ROUNDING * np.abs(self.x).max()
        if clear.any() or not excess.any():
            return np.asarray(clear)
        matters = any(
            norm(magnitudes(part).apply(excess)) > ROUNDING * norm(magnitudes(part).apply(self.x))
            for part in self.round.model.parts
        )
        return np.asarray((excess > 0) & matters)

    def sharpen(self) -> None:
        """Refines x on residuals in extended precision, and gets the forces from the step.

        The gradient at a rounded x is mostly noise when a weight is large. The step also measures
        the rounding of the targets that came with moving the pinned variables over to them.
        """
        self.is_sharp = True
        within, model, targets = self._within, self.round.model, self.round.targets
        residuals = [self._residual(*pair) for pair in zip(model.terms, targets.terms, strict=True)]
        pairs = zip(model.constraints, targets.constraints, strict=True)
        unmet = within.kept_rows([self._residual(*pair) for pair in pairs])
        answer = self._solve(Targets(tuple(residuals), unmet), Goal(STEP_TOL))
        if answer.conflicts is not None:  # Redundant rows round differently.
            answer = self._solve(Targets(tuple(residuals), (None,) * len(unmet)), Goal(STEP_TOL))
        if answer.x is None or not answer.error < 0.1:
            return
        step = within.widened(answer.x, np.zeros(model.size))
        self.x = self.x + step
        self.error = max(self.error, self._relative(answer.x, answer.error))
        self.multipliers = within.all_rows(answer.multipliers)
        misfits = [term.misfit(step, r) for term, r in zip(model.terms, residuals, strict=True)]
        self._weigh_forces(misfits, residuals, step, answer.error)

    def prefer(self, multipliers: list[Array]) -> None:
        """Of all the multipliers that balance the free variables, takes the nearest to these."""
        within = self._within
        if within.model.constraints and all(map(is_explicit, within.model.constraints)):
            stacked = sp.vstack([part.matrix for part in within.model.constraints])
            model = Model(stacked.shape[0], (Part("balance", Matrix(stacked.T)),))
            excess = (self._gradient + self._reaction(multipliers))[within.free]
            change = Chain(model).solve(Weights((1.0,)), Targets((-excess,)), Goal(STEP_TOL)).x
            if change is None:
                return
            ends = np.cumsum([part.rows for part in within.model.constraints])
            changes = within.all_rows(tuple(np.split(change, ends[:-1])))
            multipliers = [a + b for a, b in zip(multipliers, changes, strict=True)]
        balance = self._gradient + self._reaction(multipliers)
        noise = self._noise_with(multipliers)
        if (np.abs(balance[within.free]) <= 10 * noise[within.free].max(initial=0.0)).all():
            self.multipliers, self.force, self.noise = multipliers, -self.sides * balance, noise

    def _solve(self, targets: Targets, goal: Goal) -> Answer:
        if self._within.free.size == 0:
            return Answer(np.zeros(0), 0.0)
        if self._iterative and self.pinned.any():
            answer = self._chain.solve(self.round.weights, targets, goal, forced="cg")
            if answer.error <= goal.tol:
                return answer
            self._iterative = False
            goal = replace(goal, start=None)
        return self._chain.solve(self.round.weights, targets, goal)

    def _relative(self, free: Array, error: float) -> float:
        """An error relative to the free variables, made relative to all of x."""
        if not math.isfinite(error):
            return math.inf
        whole = self._within.widened(free, np.zeros(self.x.size))
        return max(EPS, error * self.round.model.relative_error(whole, self.x))

    def _residual(self, part: Part, target: Array | None) -> Array:
        if not is_explicit(part):
            return -part.misfit(self.x, target)
        image = product(part.dense() if part.is_dense else part.matrix, Pair.of(self.x))
        return -(image if target is None else image + -target).high

    def _weigh_forces(
        self, misfits: list[Array], sizes: list[Array], solved: Array, error: float
    ) -> None:
        """`solved` is what the last solve found, and `sizes` bound its targets."""
        round_, free = self.round, self._within.free
        self._gradient = round_.gradient(misfits)
        self._precision = 8 * min(max(error, EPS), 1.0)
        spread = 8 * EPS * np.abs(solved)
        spread[free] = self._precision * _blurred(solved[free])
        self._noise = np.zeros(solved.size)
        for weight, term, size in zip(
            round_.weights.values, round_.model.terms, sizes, strict=True
        ):
            rows = magnitudes(term).apply(spread) + 16 * EPS * np.abs(size)
            self._noise += weight * magnitudes(term).adjoint(term.weigh(rows))
        self.force = -self.sides * (self._gradient + self._reaction(self.multipliers))
        self.noise = self._noise_with(self.multipliers)

    def _reaction(self, multipliers: list[Array]) -> Array | float:
        pairs = zip(self.round.model.constraints, multipliers, strict=True)
        return sum(part.operator.adjoint(z) for part, z in pairs)

    def _noise_with(self, multipliers: list[Array]) -> Array:
        """The constraints pass on the free variables' noise, and add their own."""
        noise = self._noise.copy()
        passed = self._noise[self._within.free].max(initial=0.0)
        for part, z in zip(self.round.model.constraints, multipliers, strict=True):
            scale = magnitudes(part)
            rows = np.where(scale.rows > 0, scale.rows, 1.0)
            noise += scale.adjoint((self._precision * _blurred(z * rows) + passed) / rows)
        return noise


def _blurred(values: Array) -> Array:
    """Each entry's size plus their root mean square: how a normwise error is likely to spread."""
    return np.asarray(np.abs(values) + norm(values) / math.sqrt(max(values.size, 1)))
