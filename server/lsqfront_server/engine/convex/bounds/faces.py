"""The minimiser on one face of the box, and what its multipliers say about that face."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.monitor import LimitReached
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.bounds.box import Infeasible, Optimum, Stage
from lsqfront_server.engine.convex.bounds.columns import (
    ROUNDING,
    Restriction,
    is_explicit,
    magnitudes,
)
from lsqfront_server.engine.convex.bounds.penalty import Penalised
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal

STEP_TOL = 1e-4
"""How accurately a correction is needed, relative to itself."""
STEP_BACK = 2.0**-47
"""A correction starts this far short of x, since a step of zero has no relative accuracy."""


class Face:
    """The least-norm minimiser with the variables on a side held at that bound.

    `dual` holds the multipliers of their bounds, and `noise` their error bounds.
    Where the constraints cannot hold on this face, only `conflicts` is set.
    """

    def __init__(self, stage: Stage, sides: Array, goal: Goal) -> None:
        self.stage, self.sides = stage, sides
        self.pinned = (sides != 0) | stage.fixed
        values = np.where(sides > 0, stage.upper, stage.lower)
        # A penalty fails where constraints magnify a multiplier; dropping columns never does.
        is_penalised = stage.is_structured and self.pinned.any()
        for kind in (Penalised, Restriction) if is_penalised else (Restriction,):
            self._within = within = kind(stage.model, stage.rhs, self.pinned, values)
            self.conflicts = within.conflicts
            if self.conflicts is not None:
                return
            try:
                answer = self._solve(Goal(goal.tol / 2, goal.start, polish=goal.polish))
            except LimitReached as stop:
                if stop.answer is not None and stop.answer.x is not None:
                    x = stop.answer.x
                    stage.iterates["face"] = x if x.size == sides.size else within.widened(x)
                raise
            if answer.x is not None:
                self.x = within.widened(answer.x)
                self.error = self._relative(answer.x, answer.error)
                if self.error <= goal.tol:
                    break
        if answer.conflicts is not None:
            pairs = zip(within.model.constraints, answer.conflicts, strict=True)
            marks = tuple(np.isin(np.arange(part.rows), rows) for part, rows in pairs)
            self.conflicts = tuple(map(np.flatnonzero, within.all_rows(marks)))
            return
        if answer.x is None:
            raise Unsuited(answer.message)
        self._precision = 8 * min(max(answer.error, EPS), 1.0)
        self.multipliers = within.all_rows(answer.multipliers)
        if sides.size > SMALL and not self.pinned.any():  # No bound has a multiplier.
            self.dual = self.noise = np.zeros(sides.size)
            return
        self.x = within.widened(stage.flushed_to_zero(self.x)[within.free])
        misfits = stage.misfits(self.x)
        self._find_duals(misfits, misfits, self.x, answer.error)

    @property
    def wrong(self) -> Array:
        """Variables whose multiplier is clearly negative."""
        return np.asarray((self.dual < -self.noise) & (self.sides != 0) & ~self.stage.fixed)

    @property
    def strictly_active(self) -> Array:
        """With a positive multiplier, so at this bound in every minimiser if none is `wrong`."""
        return np.asarray(((self.dual > self.noise) & self.pinned) | self.stage.fixed)

    @property
    def is_strictly_complementary(self) -> bool:
        return bool(np.array_equal(self.strictly_active, self.pinned))

    @property
    def has_moved_targets(self) -> bool:
        """Whether rounding, as the pinned values joined the targets, may have been magnified."""
        return not isinstance(self._within, Penalised) and bool(self._within.base.any())

    def outside(self) -> Array:
        """Free variables beyond a bound; none if moving them back is lost in rounding."""
        excess = np.abs(self.x - self.stage.clipped(self.x))
        clear = excess > ROUNDING * np.abs(self.x).max()
        if clear.any() or not excess.any():
            return np.asarray(clear)
        matters = any(
            norm(magnitudes(part).apply(excess)) > ROUNDING * norm(magnitudes(part).apply(self.x))
            for part in self.stage.model.parts
        )
        return np.asarray((excess > 0) & matters)

    def as_optimum(self) -> Optimum | None:
        """For a face that pins only fixed variables: its minimiser, if that is within bounds."""
        if self.outside().any():
            return None
        x = self.stage.clipped(self.x)
        return Optimum(x, self.error, self.stage.fixed, self.multipliers, True, 1)

    def sharpen(self) -> None:
        """Refines x on residuals in extended precision, and gets the multipliers from the step.

        The gradient at a rounded x is mostly noise when a weight is large. The step also measures
        the rounding of the targets that came with moving the pinned variables over to them.
        """
        within, model, rhs = self._within, self.stage.model, self.stage.rhs
        pairs = zip(model.parts, rhs.terms + rhs.constraints, strict=True)
        origin = within.widened(self.x[within.free] * (1 - STEP_BACK))
        residuals = [_residual(part, target, origin) for part, target in pairs]
        leading = [residual.high for residual in residuals]
        trailing = [] if isinstance(within, Penalised) else [residual.low for residual in residuals]
        del residuals  # The step is the peak of a long trajectory's memory.
        answer = self._step(leading, self.x - origin)
        if answer.x is None or not answer.error < 0.1:
            return
        change = answer.x
        self.error = max(self.error, self._relative(change, answer.error))
        moved = self._relative(change - (self.x - origin)[within.free], 1.0)
        if moved > 1e-12 and trailing:
            # So sensitive an x feels the rounding of the residuals as well.
            rest = self._step(trailing, 0 * origin)
            change = change if rest.x is None else change + rest.x
        step = within.widened(change, np.zeros(model.size))
        self.x = within.widened(self.stage.flushed_to_zero(origin + step)[within.free])
        self.multipliers = within.all_rows(answer.multipliers)
        misfits = [term.misfit(step, r) for term, r in zip(model.terms, leading, strict=False)]
        self._find_duals(misfits, leading[: len(misfits)], step, answer.error)

    def _solve(self, goal: Goal, step: RightHandSide | None = None) -> Answer:
        return self._within.solve(self.stage.weights, goal, step)

    def _relative(self, free: Array, error: float) -> float:
        """An error relative to the free variables, made relative to all of x."""
        if not math.isfinite(error):
            return math.inf
        whole = self._within.widened(free, np.zeros(self.x.size))
        with np.errstate(over="ignore"):
            return max(EPS, error * min(1.0, self.stage.model.relative_error(whole, self.x)))

    def _step(self, residuals: list[Array], expected: Array) -> Answer:
        """The change of the free variables that takes up these residuals of all the parts."""
        count = len(self.stage.model.terms)
        goal = Goal(STEP_TOL, np.zeros(self.x.size), polish=True)
        terms = self._within.kept_term_rows(residuals[:count])
        unmet = self._within.kept_rows(residuals[count:])
        answer = self._solve(goal, RightHandSide(terms, unmet))
        if answer.conflicts is not None:  # Redundant rows round differently.
            images = [part.operator.apply(expected) for part in self.stage.model.constraints]
            answer = self._solve(goal, RightHandSide(terms, self._within.kept_rows(images)))
        return answer

    def _find_duals(
        self, misfits: list[Array], sizes: list[Array], solved: Array, error: float
    ) -> None:
        """`solved` is what the last solve found, and `sizes` bound its targets."""
        stage, free = self.stage, self._within.free
        self._gradient = stage.gradient(misfits)
        precision = 8 * min(max(error, EPS), 1.0)
        self._precision = min(self._precision, precision)
        spread = 8 * EPS * np.abs(solved)
        spread[free] = precision * _blurred(solved[free])
        spread += 16 * EPS**2 * np.abs(self.x)
        self._noise = np.zeros(solved.size)
        for (weight, term, _), size in zip(stage.terms, sizes, strict=True):
            rows = magnitudes(term).apply(spread) + 16 * EPS * np.abs(size)
            self._noise += weight * magnitudes(term).adjoint(term.weigh(rows))
        self.dual = -self.sides * (self._gradient + self._reaction(self.multipliers))
        self.noise = self._noise_with(self.multipliers)

    def _reaction(self, multipliers: list[Array]) -> Array | float:
        pairs = zip(self.stage.model.constraints, multipliers, strict=True)
        return sum(part.operator.adjoint(z) for part, z in pairs)

    def _noise_with(self, multipliers: list[Array]) -> Array:
        """The constraints pass on the free variables' noise, and add their own."""
        scales = [magnitudes(part) for part in self.stage.model.constraints]
        if not scales:
            return self._noise
        columns = np.sum([scale.adjoint(scale.per_row) for scale in scales], axis=0)
        coupled = ~self.pinned & (columns > 0)
        passed = (self._noise[coupled] / columns[coupled]).max(initial=0.0)
        own = sum(
            scale.adjoint(_blurred(z * scale.rows) * scale.per_row)
            for scale, z in zip(scales, multipliers, strict=True)
        )
        return np.asarray(self._noise + passed * columns + self._precision * own)


def unbounded_face(stage: Stage, goal: Goal) -> Face:
    """The face that pins only the fixed variables. Raises `Infeasible` if even that conflicts."""
    face = Face(stage, np.zeros(stage.model.size, np.int8), replace(goal, start=None))
    if face.conflicts is not None:
        raise Infeasible(face.conflicts)
    return face


def _residual(part: WeightedOperator, target: Array | None, x: Array) -> Pair:
    if not is_explicit(part):
        return Pair.of(-part.misfit(x, target))
    image = product(part.dense_or_csr(), Pair.of(-x))
    return image if target is None else image + target


def _blurred(values: Array) -> Array:
    """Each entry's size plus their root mean square: how a normwise error is likely to spread."""
    return np.asarray(np.abs(values) + norm(values) / math.sqrt(max(values.size, 1)))
