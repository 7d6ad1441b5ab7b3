"""Solves a lowered problem's right-hand sides, about their offset where that is sound."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from lsqfront.arrays import Array, changed
from lsqfront.ops import Channels, GridDifferences, Operator
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.convex.driver import ConvexDriver
from lsqfront_server.engine.convex.losses.driver import driver_of
from lsqfront_server.engine.linear.columns import MANY_COLUMNS, Columns
from lsqfront_server.engine.linear.estimates import CONIC, Estimator
from lsqfront_server.engine.linear.refinement import Refinement
from lsqfront_server.engine.problem.lowering import Lowered
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.offset import Offset
from lsqfront_server.engine.problem.shifting import unshifted
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal
from lsqfront_server.engine.sweep.driver import Driver

ROW_SPACE_TOL = 1e-7
"""One free unknown in 10¹² holds a larger share of an offset than this."""
ILL_CONDITIONED = ("dense", "spectral", "kkt", "qr", "ldl")
"""These methods also solve problems whose x feels the rounding of b − Ax₀."""


class CheckedSolver:
    """`like` is a solver of the same `given_model`, whose driver this one shares."""

    def __init__(self, lowered: Lowered, like: CheckedSolver | None = None) -> None:
        self._lowered, self._model = lowered, lowered.given_model
        self._given: Driver = like._given if like else driver_of(self._model)
        self.driver = self._given if lowered.model is self._model else driver_of(lowered.model)
        self._in_row_space: dict[tuple[tuple[bool, ...], int], bool] = {}
        self._columns: dict[bool, Columns] = {}
        # Any thread may collect a solver while the driver is in use, so its data waits here.
        self._abandoned: list[Lowered] = like._abandoned if like else []
        weakref.finalize(self, self._abandoned.append, lowered).atexit = False

    @property
    def shared_bytes(self) -> int:
        self._forget_abandoned()
        return self._given.nbytes

    @property
    def data_bytes(self) -> int:
        lowered, offset = self._lowered, self._lowered.offset
        held = [*lowered.given_sides]
        if offset is not None:
            held += [*offset.sides, *offset.lost, offset.origin.high]
        own_driver = 0 if self.driver is self._given else self.driver.nbytes
        return own_driver + sum(2 * side.nbytes for side in held if side is not None)

    def _forget_abandoned(self) -> None:
        while self._abandoned:
            made = vars(self._abandoned.pop())
            for rhs in (*made.get("rhs", ()), *made.get("given_rhs", ())):
                self._given.forget(rhs)

    def solve(
        self, weights: Weights, goal: Goal, many: bool, forced: str | None, starts: Array | None
    ) -> Answer:
        """The worst right-hand side's answer, with a column for each in its arrays."""
        offset, used = self._lowered.offset, _used(weights)
        if offset is not None and any(used[index] for index in offset.opposed):
            offset = None
        are_many = self._lowered.count >= MANY_COLUMNS and not self._model.has_losses
        if are_many and (together := self._together(offset, weights, goal, many, forced)):
            return together
        answers = []
        for column, start in enumerate(self._lowered.split(starts)):
            own = weights, changed(goal, start=start), many, forced
            answer = self._about(offset, column, *own) if offset else None
            answers.append(answer or _checked(self._given, self._lowered.given_rhs[column], *own))
        worst = max(
            answers,
            key=lambda a: (a.conflicts is not None, not goal.accepts(a), a.error),
        )
        multipliers = zip_longest(*(answer.multipliers for answer in answers))
        notes = dict.fromkeys(answer.message for answer in answers if answer.message)
        return changed(
            worst,
            x=_side_by_side([answer.x for answer in answers]) if goal.needs_x else None,
            costs=_side_by_side([answer.costs for answer in answers]),
            multipliers=tuple(map(_side_by_side, multipliers)) if goal.needs_x else (),
            iterations=sum(answer.iterations for answer in answers),
            message=" ".join(notes) if goal.accepts(worst) else worst.message,
        )

    def _together(
        self, offset: Offset | None, weights: Weights, goal: Goal, many: bool, forced: str | None
    ) -> Answer | None:
        lowered = self._lowered
        if (is_shifted := offset is not None) not in self._columns:
            sides = lowered.sides if is_shifted else lowered.given_sides
            self._columns[is_shifted] = Columns(self.driver, sides[: len(self._model.terms)])
        answer = self._columns[is_shifted].solve(weights, goal, many, forced)
        if answer is None or offset is None:
            return answer
        step = np.asarray(answer.x)
        x = offset.origin.high + (step + offset.origin.low)
        with np.errstate(all="ignore"):
            ratio = np.nanmax(np.linalg.norm(step, axis=0) / np.linalg.norm(x, axis=0), initial=0)
        if answer.rank != self._model.size or not answer.error * ratio <= goal.tol:
            return self._together(None, weights, goal, many, forced)
        return replace(answer, x=x, error=max(answer.error * ratio, EPS))

    def _about(
        self,
        offset: Offset,
        column: int,
        weights: Weights,
        goal: Goal,
        many: bool,
        forced: str | None,
    ) -> Answer | None:
        """The answer by way of x − x₀, or None where the problem as given must decide."""
        key, origin = (_used(weights), column), offset.origin[:, column]
        if not self._in_row_space.get(key, True):
            return None
        start = None if goal.start is None else (goal.start - origin.high) - origin.low
        shifted = replace(goal, start=start, needs_x=True)
        rhs = self._lowered.rhs[column]
        answer = _checked(self.driver, rhs, weights, shifted, many, forced, goal.needs_x)
        step, is_solved = answer.x, goal.accepts(answer)
        if step is not None:
            answer = replace(answer, x=unshifted(step, origin, self._model, self.driver.model).high)
        if answer.out_of_iterations and not is_solved and current().limit:
            return answer
        if self._model.has_losses:  # The cost does not see the shift, and any minimiser will do.
            return answer
        if step is None or answer.conflicts is not None or not is_solved:
            return None
        error = answer.error * self._model.relative_error(step, np.asarray(answer.x))
        if answer.method in ILL_CONDITIONED and any(lost is not None for lost in offset.lost):
            change = self.driver.solve(weights, self._lost[column], Goal(0.1), many, answer.method)
            self.driver.forget(self._lost[column])
            if change.x is not None and change.conflicts is None:
                error += 2 * self._model.relative_error(change.x, np.asarray(answer.x))
        if not error <= goal.tol:
            return None
        is_unique = answer.rank == self._model.size or self._fixes_constants(offset, weights)
        if not is_unique and key not in self._in_row_space:
            if (found := self._is_in_row_space(origin.high, weights, many)) is not None:
                self._in_row_space[key] = found
            if not found:
                return None
        return replace(answer, error=max(error, min(EPS, goal.tol)))

    def _fixes_constants(self, offset: Offset, weights: Weights) -> bool:
        """Whether a grid's differences leave only constants free, and the data then fix them."""
        used = _used(weights)
        return all(used[index] for index in offset.fitted) and any(
            is_used and term.row_weights is None and _is_grid(term.operator)
            for is_used, term in zip(used, self._model.terms, strict=True)
        )

    def _is_in_row_space(self, origin: Array, weights: Weights, many: bool) -> bool | None:
        """Whether adding x₀ keeps an answer of least norm so. None is no verdict.

        It does if x₀ is itself the least-norm answer for the data Ax₀, at any positive weights.
        """
        model = self._model
        driver = self.driver if model.bounds is None else ConvexDriver(replace(model, bounds=None))
        pairs = zip(model.parts, self._lowered.sides, strict=True)
        images = tuple(None if side is None else p.operator.apply(origin) for p, side in pairs)
        rhs = RightHandSide(images[: len(model.terms)], images[len(model.terms) :])
        found = driver.solve(weights, rhs, Goal(ROW_SPACE_TOL), many)
        driver.forget(rhs)
        if found.x is None or not found.error <= ROW_SPACE_TOL:
            return None
        return norm(found.x - origin) <= 4 * ROW_SPACE_TOL * norm(origin)

    @cached_property
    def _lost(self) -> list[RightHandSide]:
        assert self._lowered.offset is not None
        return self._lowered.as_rhs(self._lowered.offset.lost)


def _checked(
    driver: Driver,
    rhs: RightHandSide,
    weights: Weights,
    goal: Goal,
    many: bool,
    forced: str | None,
    needs_multipliers: bool = True,
) -> Answer:
    """The driver's answer, with costs and multipliers that are right or withheld."""
    answer = driver.solve(weights, rhs, goal, many, forced)
    if answer.costs is None:
        unknown = np.full(len(rhs.terms), math.nan)
        answer.costs = unknown if answer.x is None else driver.model.costs(rhs, answer.x)
    if answer.conflicts is not None or not goal.accepts(answer):
        return answer
    answer = changed(answer, message="")  # A method's own says only where it would miss `tol`.
    # A method that forms no x has its costs without the cancellation in Ax − b.
    if answer.x is None or answer.method in CONIC or driver.model.has_losses:
        return answer
    estimator = Estimator(
        driver.model,
        weights,
        goal.tol,
        answer.method,
        driver.iterates(answer.method),
        needs_multipliers and goal.wants_multipliers(driver.model),
    )
    return Refinement(driver, rhs, goal, many, estimator).checked(answer)


def _is_grid(operator: Operator) -> bool:
    inner = operator.operator if isinstance(operator, Channels) else operator
    return isinstance(inner, GridDifferences)


def _used(weights: Weights) -> tuple[bool, ...]:
    return tuple(value > 0 or k in weights.vanishing for k, value in enumerate(weights.values))


def _side_by_side(vectors: Sequence[Array | None]) -> Array | None:
    present = [vector for vector in vectors if vector is not None]
    if len(present) < len(vectors):
        return None
    return np.asarray(present[0])[:, None] if len(present) == 1 else np.stack(present, axis=1)
