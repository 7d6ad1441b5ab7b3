"""Lexicographic minimisation: a stage for each level, which keeps what the earlier ones achieved.

Constraints, an infinite weight, the finite weights, a vanishing weight and ‖x‖ each make a stage.
A stage minimises its own rows subject to A x = A x_previous on the earlier rows. All stages are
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
from lsqfront_server.engine.linalg.refinement import Progress, is_polished
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal
from lsqfront_server.engine.solvers.direct.augmented import (
    MAX_STEPS,
    AugmentedSolver,
    AugmentedSystem,
)
from lsqfront_server.engine.solvers.direct.rows import Level, StackedRows, normalised

RESOLVED_GAP = 93
"""Across a wider gap in log₂ of the weights, 1e28, rounding in the heavy term hides the light one.

Singular values of the heavy term that are only rounding then count as zero.
"""
State = list[tuple[Pair, Pair]]
"""x and y of each stage."""


@dataclass(frozen=True)
class Stage:
    system: AugmentedSystem
    solver: AugmentedSolver
    fixed: Array
    """Which of the stacked rows are its constraints."""
    level: Level | None
    """What it minimises; None is ‖x‖."""
    dependent: Array | None = None
    """A mask of dependent rows that the solver weighs too lightly, if there are any."""


def augmented_system(rows: StackedRows, fixed: Array, level: Level | None) -> AugmentedSystem:
    """The system that minimises a level, or ‖x‖, while holding the `fixed` rows."""
    chosen = fixed if level is None else np.concatenate([fixed, np.arange(level.start, level.stop)])
    matrix = rows.matrix if chosen.size == rows.matrix.shape[0] else rows.matrix[chosen]
    if level is None:
        return AugmentedSystem(matrix, fixed.size, Pair.of(np.zeros(0)), rows.curvature)
    return AugmentedSystem(matrix, fixed.size, level.weights)


class Stages:
    def __init__(self, rows: StackedRows, stages: list[Stage], rank: int | None) -> None:
        self.rows, self.stages, self.rank = rows, stages, rank
        self._units = np.ldexp(1.0, rows.column_exponents - rows.column_exponents.max())
        self._main = {k: s.level for k, s in enumerate(stages) if s.level and s.level.is_main}

    @property
    def nbytes(self) -> int:
        held = sum(stage.solver.nbytes for stage in self.stages)
        return held + self.rows.nbytes * len(self.stages)

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        target, exponent = self.rows.target(rhs)
        state, error, steps = self._refine(target, None, goal)
        x, multipliers = self._unscaled(state, exponent)
        if not np.isfinite(x).all():
            return Answer(None, np.inf, message="the answer overflowed")
        costs = self.rows.costs(rhs, target, exponent, state[-1][0])
        answer = Answer(x, error, costs, multipliers, rank=self.rank, iterations=steps)
        self._judge(answer, target, state)
        return answer

    @np.errstate(all="ignore")
    def solve_gradient(self, gradient: Array, tol: float) -> tuple[Array, tuple[Array, ...]]:
        """The least-norm x and z with H x + Cᵀ z = gradient and C x = 0, which must exist."""
        if len(self._main) != 1:
            raise Unsuited("it has no single stage for the finite weights")
        (level,) = self._main.values()
        scaled, exponent = normalised(gradient, self.rows.column_exponents - level.exponent)
        state = self._refine(np.zeros(self.rows.matrix.shape[0]), scaled, Goal(tol))[0]
        return self._unscaled(state, exponent)

    @np.errstate(all="ignore")
    def restoring_step(self, residuals: RightHandSide) -> Array:
        """As in `System`."""
        target, exponent = self.rows.target(residuals)
        return self._unscaled(self._refine(target, None, Goal(0.1), is_brief=True)[0], exponent)[0]

    @np.errstate(all="ignore")
    def project(self, vector: Array, tol: float) -> Array:
        """The part of a vector that lies in the null space, where the last stage is for ‖x‖."""
        last = Stages(self.rows, self.stages[-1:], self.rank)
        state = last._refine(self.rows.matrix @ (vector / self._units), None, Goal(tol))[0]
        return np.asarray(vector - state[0][0].high * self._units)

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        """Adds what refinement does not show: errors in its residuals, and conflicts."""
        step = np.zeros(self._units.size)
        for index, stage in enumerate(self.stages):
            in_rows, in_gradient = self._perturbations(index, state, target)
            in_rows[: stage.fixed.size] += (stage.system.matrix @ step)[: stage.fixed.size]
            step = stage.solver.solve(in_rows, in_gradient)[0]
        bound = self._relative(step, state[-1][0].high, self._expected_size(target, None))
        answer.error = max(answer.error, bound)
        first = self.stages[0].level
        if first is not None and first.start < self.rows.constraint_rows:
            violated = self.rows.violated(target, state[0][0])
            if violated.any():
                answer.conflicts = tuple(map(np.flatnonzero, self.rows.by_constraint(violated)))

    def _perturbations(self, index: int, state: State, target: Array) -> tuple[Array, Array]:
        """Right-hand sides, for the rows and the gradient, as large as a stage's may err by."""
        stage, (x, y) = self.stages[index], state[index]
        sizes = abs(stage.system.matrix)
        random = np.random.default_rng(index).standard_normal
        in_rows = 4 * EPS**2 * (sizes @ np.abs(x.high)) * random(y.high.size)
        in_gradient = 4 * EPS**2 * (np.abs(y.high) @ sizes) * random(x.high.size)
        is_unique = self.stages[-1].level is not None
        if stage.dependent is not None:
            # The solver shares out any misfit among these rows by the wrong weights.
            missed = self._residual(index, state, target, None)[0]
            in_rows += 100 * stage.dependent * missed * random(in_rows.size)
            if is_unique:
                # If they are dependent only to rounding, the misfit at its true weight moves x.
                weights = np.pad(stage.system.weights.high, (stage.fixed.size, 0))
                unseen = np.abs(stage.dependent * weights * missed) @ sizes
                in_gradient += 4 * EPS * unseen * random(in_gradient.size)
        if index in self._main and index - 1 in self._main:
            # Heavy terms are held as constraints here, but would give way by y over their weight.
            heavy, light = self._main[index - 1], self._main[index]
            held, gap = np.flatnonzero(stage.fixed >= heavy.start), heavy.exponent - light.exponent
            give = y.high[held] / heavy.weights.high[stage.fixed[held] - heavy.start]
            in_rows[held] += 4 * np.ldexp(give, -gap)
            # Where they are singular only to rounding, their gradient also moves the light terms.
            if is_unique and gap < RESOLVED_GAP:
                in_gradient += 4 * np.ldexp(
                    self._lasting_gradient(index - 1, state, target)[0], gap
                )
        elif not is_unique and list(self._main) == [index] and len(self.rows.log_weights) > 1:
            # Such a gradient leaves x open by as much as it can move the lightest term.
            lasting, is_rounding = self._lasting_gradient(index, state, target)
            if not is_rounding:
                in_gradient += norm(lasting) / lasting.size**0.5 * random(lasting.size)
        return in_rows, in_gradient

    def _lasting_gradient(self, index: int, state: State, target: Array) -> tuple[Array, bool]:
        """What no refinement of a stage removes, and whether it is as small as rounding in Ax.

        That rounding leaves a gradient in the row space. Any other part shows that A is only
        nearly singular.
        """
        stage, state, progress = self.stages[index], list(state), Progress(MAX_STEPS, window=3)
        (x, y), sizes = state[index], abs(stage.system.matrix)
        # A thousand rounding errors of Aᵀy, and of Ax as it shows in the gradient.
        in_y, in_x = (1e3 * EPS**2 * norm(abs(v) @ sizes) for v in (y.high, sizes @ abs(x.high)))
        while True:
            in_rows, gradient = self._residual(index, state, target, None)
            progress.record(size := norm(gradient))
            if size <= in_y + in_x or progress.is_over:
                return gradient * (size > in_y), size <= in_y + in_x
            current().check()
            step, y_step = stage.solver.solve(in_rows, gradient)
            state[index] = x, y = x + step, y + y_step

    def _refine(
        self, target: Array, gradient: Array | None, goal: Goal, is_brief: bool = False
    ) -> tuple[State, float, int]:
        """With the error and the steps taken. `is_brief` stops at the first small step."""
        state = [stage.system.zeros() for stage in self.stages]
        previous = np.abs(self._advance(state, target, gradient))
        floor = self._expected_size(target, gradient)
        progress = Progress(MAX_STEPS, window=3)  # The errors of x and y take turns to fall.
        while True:
            current().check()
            earlier = list(state)
            latest, x = np.abs(self._advance(state, target, gradient)), state[-1][0].high
            # One small step can be luck: an error in y shows in x only a step later.
            change, previous = latest if is_brief else np.maximum(latest, previous), latest
            error = self._relative(2 * change, x, floor)
            progress.record(norm(latest))
            is_exact = error <= goal.tol / 10 and (not goal.polish or is_polished(latest, x))
            is_done = is_exact and self._multipliers_settled(earlier, state, 100 * goal.tol)
            if is_done or progress.is_over:
                return state, max(error, EPS), len(progress.sizes) + 1

    def _multipliers_settled(self, earlier: State, state: State, tol: float) -> bool:
        """Where the terms are light beside the constraints, x is right long before they are."""
        for index in self._main:
            y, rows = state[index][1].high, slice(self.rows.constraint_rows)
            noise = EPS * norm(y) + EPS**2 * norm(state[index][0].high)  # An exact fit has y = 0.
            if norm(y[rows] - earlier[index][1].high[rows]) > tol * norm(y[rows]) + noise:
                return False
        return True

    def _advance(self, state: State, target: Array, gradient: Array | None) -> Array:
        """Takes one refinement step in each stage, and returns that of the last x."""
        for index, stage in enumerate(self.stages):
            step, y_step = stage.solver.solve(*self._residual(index, state, target, gradient))
            x, y = state[index]
            state[index] = x + step, y + y_step
        return step

    def _residual(
        self, index: int, state: State, target: Array, gradient: Array | None
    ) -> tuple[Array, Array]:
        stage = self.stages[index]
        system, level = stage.system, stage.level
        wanted = Pair.of(target[level.start : level.stop] if level else np.zeros(0))
        if index:
            achieved = product(system.matrix, state[index - 1][0])
            wanted = Pair.joined(achieved[: system.fixed], wanted)
        elif system.fixed:
            wanted = Pair.joined(Pair.of(target[stage.fixed]), wanted)
        if gradient is None or index not in self._main:
            gradient = np.zeros(self._units.size)
        return system.residual(*state[index], wanted, gradient)

    def _relative(self, change: Array, x: Array, floor: float) -> float:
        return self.rows.model.relative_error(change * self._units, x * self._units, floor)

    def _expected_size(self, target: Array, gradient: Array | None) -> float:
        """The least size of x that the data suggest, by which an x of zero is judged."""
        data = [target[: self.rows.constraint_rows], np.zeros(0) if gradient is None else gradient]
        data += [
            target[level.start : level.stop] * level.weights.high for level in self.rows.levels
        ]
        sizes = [size for values in data if (size := np.abs(values).max(initial=0.0))]
        return float(min(sizes, default=0.0) * self._units.min())

    def _unscaled(self, state: State, exponent: int) -> tuple[Array, tuple[Array, ...]]:
        rows = self.rows
        x = np.ldexp(state[-1][0].high, rows.column_exponents + exponent)
        if not rows.model.constraints:
            return x, ()
        multipliers = np.zeros(rows.matrix.shape[0])
        for index, level in self._main.items():
            fixed = self.stages[index].fixed
            shift = rows.row_exponents[fixed] + exponent + level.exponent
            multipliers[fixed] += np.ldexp(state[index][1].high[: fixed.size], shift)
        return x, rows.by_constraint(multipliers)
