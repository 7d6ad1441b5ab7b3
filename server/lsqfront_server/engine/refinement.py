"""Makes an answer's costs and multipliers as right as its x, or withholds them.

Where their estimated errors are too large, the method first solves again to a tighter tolerance.
Where float64 cannot hold x closely enough, it solves for corrections to x from residuals in
extended precision (iterative refinement), and those problems give the same costs and multipliers
without the cancellation.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.driver import POLISH_UP_TO, Driver
from lsqfront_server.engine.estimates import ROUNDING, cost_errors, stationarity, term_scales
from lsqfront_server.engine.linalg.extended import Pair
from lsqfront_server.engine.method import Answer, Goal
from lsqfront_server.engine.model import EPS, Model, Targets, norm
from lsqfront_server.engine.monitor import current
from lsqfront_server.engine.products.residuals import residual
from lsqfront_server.engine.shifting import shifted_model, unshifted
from lsqfront_server.engine.weights import Weights

PROMISED, SOUGHT_WHEN_SMALL = 1e4, 100.0
"""Multiples of `tol`. The estimates assume the worst direction for the error in x, and ordinary
sweeps over six decades reach the first. A small problem can afford the second."""
TIGHTEST = 1e-12
"""Iterations in float64 seldom get closer than this."""
CORRECTION_TOL = 1e-6
MAX_CORRECTIONS = 4
"""Enough to use up the digits of extended precision."""
EXACT_COSTS = ("dct", "riccati")
"""These methods find each residual by itself, and not as a difference."""
CHECKED_MULTIPLIERS = ("multigrid", "riccati")
"""These count the error of the multipliers in that of the answer."""


def sought_error(model: Model, tol: float) -> float:
    """The relative error that a cost or multiplier is refined to."""
    return (SOUGHT_WHEN_SMALL if model.size <= POLISH_UP_TO else PROMISED) * max(tol, TIGHTEST)


class Refinement:
    """Of one right-hand side at one set of weights."""

    def __init__(
        self,
        driver: Driver,
        weights: Weights,
        targets: Targets,
        goal: Goal,
        many: bool,
        needs_multipliers: bool,
    ) -> None:
        self._driver, self._model, self._many = driver, driver.model, many
        self._weights, self._targets, self._goal = weights, targets, goal
        self._terms = len(self._model.terms)
        self._is_small = self._model.size <= POLISH_UP_TO
        self._sought = sought_error(self._model, goal.tol)
        self._needs_multipliers = needs_multipliers and goal.wants_multipliers(self._model)
        self._iterations = 0

    def checked(self, answer: Answer) -> Answer:
        """`answer` has passed, and has costs."""
        answer = replace(answer, message="")  # A method's own says where it missed `tol`.
        if answer.x is None:
            return answer
        self._iterations = answer.iterations
        errors, is_zero = self._estimated(answer, self._targets, self._model, answer)
        if not (errors > self._sought).any():
            return answer
        for _ in range(2):  # The first estimate is poor if the error is all there is of a cost.
            excess = max(errors.max() / self._sought, 1.0)
            tol = max(answer.error / excess / 4, TIGHTEST)
            if excess == 1 or not tol < answer.error / 2:
                break
            goal = replace(self._goal, tol=tol, start=answer.x)
            closer = self._solve(self._driver, self._targets, goal, answer.method)
            if closer.x is None or not closer.error < answer.error:
                break
            answer = replace(closer, message="", out_of_iterations=False)
            errors, is_zero = self._estimated(answer, self._targets, self._model, answer)
        if errors.max() > self._sought:
            answer, errors, is_zero = self._corrected(answer, errors, is_zero)
        # A `tol` near rounding level is no reason to withhold what has four digits.
        is_wrong = (errors > PROMISED * max(self._goal.tol, 1e-8)) & ~is_zero
        return replace(self._without(answer, is_wrong), iterations=self._iterations)

    def _corrected(
        self, answer: Answer, errors: Array, is_zero: Array
    ) -> tuple[Answer, Array, Array]:
        model, first = self._model, answer
        x, distance = Pair.of(np.asarray(answer.x)), answer.error * norm(np.asarray(answer.x))
        for _ in range(MAX_CORRECTIONS):
            shifted, targets, step = self._correction(x, first.method)
            if step.x is None or step.conflicts is not None:
                break
            size = norm(step.x)
            if not step.error * size <= 4 * distance:
                break
            x = unshifted(step.x, x, model, shifted)
            errors, is_zero = self._estimated(step, targets, shifted, first, answer)
            answer = replace(answer, costs=step.costs, multipliers=step.multipliers)
            if first.error > ROUNDING and size <= 2 * distance:
                # No correction sees an error in the null space.
                left = 2 * model.relative_error(step.x, x.high) + EPS
                error = left if first.rank == model.size else math.inf
                answer.x, answer.error = x.high, min(first.error, error)
            if not errors.max() > self._sought:
                break
        return answer, errors, is_zero

    def _correction(self, x: Pair, method: str) -> tuple[Model, Targets, Answer]:
        """The problem in the correction to x, and its answer."""
        model, given = self._model, (*self._targets.terms, *self._targets.constraints)
        with np.errstate(all="ignore"):
            sides = tuple(residual(part, x, b) for part, b in zip(model.parts, given, strict=True))
        targets = Targets(sides[: self._terms], sides[self._terms :])
        shifted = shifted_model(model, x)
        driver = self._driver if shifted is model else Driver(shifted)
        start = None if shifted is model else np.clip(np.zeros(model.size), *shifted.bounds or ())
        goal = Goal(CORRECTION_TOL, start)
        if not all(np.isfinite(side).all() for side in sides):
            return shifted, targets, Answer(None, math.inf)
        step = self._solve(driver, targets, goal, method)
        if not step.error < 1 and self._is_small:
            step = self._solve(driver, targets, goal, None)
        driver.forget(targets)
        return shifted, targets, step

    def _solve(self, driver: Driver, targets: Targets, goal: Goal, method: str | None) -> Answer:
        """Within the iterations that the earlier solves have left."""
        monitor = current()
        with replace(monitor, max_iterations=monitor.max_iterations - self._iterations).watching():
            answer = driver.solve(self._weights, targets, goal, self._many, method)
        self._iterations += answer.iterations
        if answer.costs is None and answer.x is not None:
            answer.costs = driver.model.costs(targets, answer.x)
        return answer

    def _estimated(
        self,
        answer: Answer,
        targets: Targets,
        model: Model,
        first: Answer,
        previous: Answer | None = None,
    ) -> tuple[Array, Array]:
        """The errors of the costs and then the multipliers, and which are zero to rounding.

        `answer` is `first`, or else a correction that follows `previous`.
        """
        costs = self._cost_errors(answer, first, previous)
        multipliers = self._multiplier_errors(answer, targets, model, previous)
        errors, is_zero = map(np.concatenate, zip(costs, multipliers, strict=True))
        return np.where(is_zero & (not self._is_small), 0.0, errors), is_zero

    def _cost_errors(
        self, answer: Answer, first: Answer, previous: Answer | None
    ) -> tuple[Array, Array]:
        model, weights, costs = self._model, self._weights, np.asarray(answer.costs)
        if first.method in EXACT_COSTS or not costs.size:
            return np.zeros(costs.size), np.zeros(costs.size, bool)
        scales = term_scales(model, np.asarray(answer.x))
        sizes = scales if answer is first else term_scales(model, np.asarray(first.x))
        with np.errstate(all="ignore"):
            roots, bounds = np.sqrt(costs), answer.error * scales
            errors, is_zero = cost_errors(model, weights, costs, bounds), roots <= ROUNDING * sizes
            if previous is not None:
                errors = np.fmin(errors, np.abs(np.asarray(previous.costs) / costs - 1))
        is_settled = roots <= ROUNDING**2 * sizes
        tiers = weights.tiers()
        if errors.max() > self._sought and (weights.is_limit or np.count_nonzero(tiers) == 1):
            # What is minimised first is often met exactly, which iteration only approaches.
            is_met = is_zero
            if (weights.is_limit or not self._is_small) and self._iterates(first.method):
                is_met = is_met | (roots <= 4 * bounds)
            is_settled |= is_met & (tiers[0] > 0)
        return np.where(is_settled, 0.0, errors), is_zero

    def _multiplier_errors(
        self, answer: Answer, targets: Targets, model: Model, previous: Answer | None
    ) -> tuple[Array, Array]:
        count, found = len(model.constraints), answer.multipliers
        if (
            not self._needs_multipliers
            or (previous is None and answer.method in CHECKED_MULTIPLIERS)
            or math.inf in self._weights.values  # That term's own multipliers are not at hand.
            or sum(z is not None for z in found) < count
        ):
            return np.zeros(count), np.zeros(count, bool)
        balance = stationarity(model, self._weights, targets, answer)
        errors = balance.errors
        if previous is not None and balance.holds_to_rounding:
            pairs = zip(map(np.asarray, found), previous.multipliers, strict=True)
            with np.errstate(all="ignore"):
                changes = [np.divide(norm(z - old), norm(z)) for z, old in pairs]
            errors = np.fmin(errors, changes)
        is_zero = (balance.reactions <= balance.rounding) & balance.holds_to_rounding
        reports = [part.reports_multipliers for part in model.constraints]
        return np.where(reports, np.nan_to_num(errors, nan=math.inf), 0.0), is_zero

    def _iterates(self, name: str) -> bool:
        methods = self._driver.methods(self._many, name)
        return any(method.sharing.iterates for _, method in methods)

    def _without(self, answer: Answer, is_wrong: Array) -> Answer:
        if not is_wrong.any():
            return answer
        kinds = ["cost"] * self._terms + ["multipliers"] * len(self._model.constraints)
        each = zip(kinds, self._model.parts, is_wrong, strict=True)
        named = ", ".join(f"the {kind} of {part.name!r}" for kind, part, wrong in each if wrong)
        pairs = zip(answer.multipliers, is_wrong[self._terms :], strict=False)
        return replace(
            answer,
            costs=np.where(is_wrong[: self._terms], math.nan, np.asarray(answer.costs)),
            multipliers=tuple(None if wrong else z for z, wrong in pairs),
            message=f"Withheld, as not shown to be accurate: {named}. x is within tol.",
        )
