"""Makes an answer's costs and multipliers right, or withholds them.

Where their estimated errors are too large, the method first solves again to a tighter tolerance.
Where float64 cannot hold x closely enough, it solves for corrections to x from residuals in
extended precision (iterative refinement), and those problems give the same costs and multipliers
without the cancellation.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.convex.driver import ConvexDriver
from lsqfront_server.engine.linalg.budget import iteration_seconds
from lsqfront_server.engine.linear.estimates import (
    CHECKED_MULTIPLIERS,
    PROMISED,
    ROUNDING,
    TIGHTEST,
    Errors,
    Estimator,
)
from lsqfront_server.engine.operators.residuals import residual
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.shifting import shifted_model, unshifted
from lsqfront_server.engine.solvers.contract import Answer, Goal
from lsqfront_server.engine.sweep.driver import Driver

CORRECTION_TOL = 1e-6
"""Every method reaches this, and one such correction is usually enough."""
MAX_CORRECTIONS = 4
"""Enough to use up the digits of extended precision."""
FALLBACK_SECONDS, FALLBACK_ITERATIONS = 2.0, 200
"""x is solved already, so other methods get only an ordinary solve's time for a correction."""
USABLE = 1e-4
"""A value this close is never withheld, however small `tol` is."""
EXTENDED = ("ridge",)
"""These take no data on the penalty, and so no correction, but hold x in extended precision."""


class Refinement:
    """Of one answer that has passed, and has x and costs."""

    def __init__(
        self, driver: Driver, rhs: RightHandSide, goal: Goal, many: bool, estimator: Estimator
    ) -> None:
        self._driver, self._rhs, self._goal, self._many = driver, rhs, goal, many
        self._model, self._estimator, self._iterations = driver.model, estimator, 0

    def checked(self, answer: Answer) -> Answer:
        sought, self._iterations = self._estimator.sought, answer.iterations
        errors = self._estimator.errors(answer, self._model, self._rhs)
        if errors.worst <= sought:
            return answer
        iterations = answer.iterations
        for _ in range(2):  # The first estimate is poor if the error is all there is of a cost.
            tol = max(answer.error * sought / max(errors.worst, sought) / 4, TIGHTEST)
            is_needed = errors.worst > sought and tol < answer.error / 2
            if not is_needed or (closer := self._tightened(answer, tol)) is None:
                break
            answer, errors = closer, self._estimator.errors(closer, self._model, self._rhs)
        if errors.worst > sought and answer.method in EXTENDED:
            closer = self._tightened(answer, EPS / 4)  # Out of reach, so it goes on till it stalls.
            if closer is not None and closer.error <= TIGHTEST:
                return replace(closer, iterations=iterations)
        if errors.worst > sought:
            answer, errors = self._corrected(answer, errors)
        is_wrong = (errors.relative > max(PROMISED * self._goal.tol, USABLE)) & ~errors.is_zero
        return replace(_without(self._model, answer, is_wrong), iterations=iterations)

    def _tightened(self, answer: Answer, tol: float) -> Answer | None:
        goal = replace(self._goal, tol=tol, start=answer.x)
        closer = self._solve(self._driver, self._rhs, goal, answer.method)
        if closer.x is None or not closer.error <= answer.error:
            return None
        return replace(closer, rank=answer.rank, message="", out_of_iterations=False)

    def _corrected(self, first: Answer, errors: Errors) -> tuple[Answer, Errors]:
        model, answer = self._model, first
        x, distance = Pair.of(np.asarray(first.x)), first.error * norm(np.asarray(first.x))
        for count in range(MAX_CORRECTIONS):
            shifted, rhs = shifted_model(model, x), self._residuals(x)
            step = self._correction(shifted, rhs, first.method, count > 0)
            if step.x is None or step.conflicts is not None:
                break
            if not step.error * (size := norm(step.x)) <= max(distance, TIGHTEST * norm(x.high)):
                break
            x = unshifted(step.x, x, model, shifted)
            errors = self._estimator.errors(step, shifted, rhs, answer)
            answer = replace(answer, costs=step.costs)
            if first.method not in CHECKED_MULTIPLIERS:
                answer.multipliers = step.multipliers
            if first.error > ROUNDING and size <= distance and step.error < 0.5:
                answer.x = x.high
                if first.rank == model.size:  # No correction sees an error in the null space.
                    answer.error = min(first.error, 2 * model.relative_error(step.x, x.high) + EPS)
            if errors.worst <= self._estimator.sought:
                break
        return answer, errors

    @np.errstate(all="ignore")
    def _residuals(self, x: Pair) -> RightHandSide:
        model, rhs = self._model, self._rhs
        return RightHandSide(
            tuple(residual(t, x, b) for t, b in zip(model.terms, rhs.terms, strict=True)),
            tuple(
                residual(c, x, d) for c, d in zip(model.constraints, rhs.constraints, strict=True)
            ),
        )

    def _correction(
        self, shifted: Model, rhs: RightHandSide, method: str, is_retry: bool
    ) -> Answer:
        """By the method that is set up already, unless only another can do it."""
        if not all(np.isfinite(np.asarray(b)).all() for b in rhs.terms + rhs.constraints):
            return Answer(None, math.inf)
        driver = self._driver if shifted is self._model else ConvexDriver(shifted)
        goal = Goal(CORRECTION_TOL, None if shifted.bounds is None else np.zeros(shifted.size))
        # Multipliers that are known to be right would only make the correction harder.
        own = replace(goal, needs_x=method not in CHECKED_MULTIPLIERS)
        step = self._solve(driver, rhs, own, method)
        if step.x is None or ((is_retry or self._estimator.is_small) and not step.error < 1):
            seconds = max(FALLBACK_SECONDS, FALLBACK_ITERATIONS * iteration_seconds(shifted))
            step = self._solve(driver, rhs, goal, None, seconds)
        driver.forget(rhs)
        return step

    def _solve(
        self,
        driver: Driver,
        rhs: RightHandSide,
        goal: Goal,
        method: str | None,
        seconds: float = math.inf,
    ) -> Answer:
        """Within the iterations that the earlier solves have left."""
        monitor = current()
        left, deadline = monitor.max_iterations - self._iterations, time.monotonic() + seconds
        with replace(
            monitor, max_iterations=left, deadline=min(deadline, monitor.deadline)
        ).watching():
            answer = driver.solve(self._estimator.weights, rhs, goal, self._many, method)
        self._iterations += answer.iterations
        if answer.costs is None and answer.x is not None:
            answer.costs = driver.model.costs(rhs, answer.x)
        return answer


def _without(model: Model, answer: Answer, is_wrong: Array) -> Answer:
    if not is_wrong.any():
        return answer
    terms = len(model.terms)
    kinds = ["cost"] * terms + ["multipliers"] * len(model.constraints)
    each = zip(kinds, model.parts, is_wrong, strict=True)
    named = ", ".join(f"the {kind} of {part.name!r}" for kind, part, wrong in each if wrong)
    pairs = zip(answer.multipliers, is_wrong[terms:], strict=False)
    return replace(
        answer,
        costs=np.where(is_wrong[:terms], math.nan, np.asarray(answer.costs)),
        multipliers=tuple(None if wrong else z for z, wrong in pairs),
        message=f"x is within tol, but these could not be made accurate and are withheld: {named}.",
    )
