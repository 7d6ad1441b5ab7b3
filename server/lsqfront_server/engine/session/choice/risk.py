"""Searches for the weight at which an estimate of the error of prediction is least."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import SolveError
from lsqfront.solution import Solution, Status
from lsqfront.solver import vouched
from lsqfront_server.engine.backend.monitor import limit_message
from lsqfront_server.engine.session.choice.fits import column_costs
from lsqfront_server.engine.session.choice.minimum import refined_minimum
from lsqfront_server.engine.session.choice.residual_dof import EXACT_UP_TO, ResidualDof
from lsqfront_server.engine.session.choice.scan import LIMITS, MANY_ITERATIONS, MAX_DECADES, Scan

Estimate: TypeAlias = Callable[[Array, Array], Array]
"""Takes mean squared residuals and the residual share of the degrees of freedom. What it returns
is never below those residuals."""

FLAT, SLOWLY_FALLING = 1e-7, 1e-3
"""A fall of less than this share a step has ended: where points are quick, and where not."""
CLOSE = 1.1
"""Beside an estimate this near the least, a lower one may lie."""
OVERDETERMINED = 0.2
"""With this share of the rows to spare, the residual at weight 0 is a fair measure of the noise."""
QR_ENTRIES = 2_000_000
"""Up to this many, a dense QR of a small problem takes a few hundredths of a second."""
GCV_PRECISION, ROUGH_PRECISION = 5e-3, 0.1
"""In the logarithm of the weight. The second costs under 0.1% in error, and is as much as an
estimated trace can tell."""


def cross_validation(residuals: Array, share: Array) -> Array:
    """Golub, Heath and Wahba, Technometrics 21, 1979."""
    return residuals / share**2


class Risk:
    """An `Estimate` along one curve: for all right-hand sides together, or for each."""

    def __init__(
        self, scan: Scan, fit: str, dof: ResidualDof, estimate: Estimate, per_column: bool = False
    ) -> None:
        assert scan.job.linear is not None
        self._scan, self._fit, self._dof, self._estimate = scan, fit, dof, estimate
        self._problem, self._per_column = scan.job.linear.problem, per_column
        index, linear = list(self._problem.terms).index(fit), scan.job.linear
        data, part = linear.lowered.sides[index], linear.model.terms[index]
        self._data, self._part = data, part
        self._energy = 0.0 if data is None else float(np.sum(part.weigh(data.T) * data.T))
        """Of the data without their offset, which the solves take out."""
        self._values: dict[float, Array] = {}
        self.residuals: dict[float, Array] = {}
        self.shares: dict[float, Array] = {}

    def at(self, weight: float) -> Array:
        """Infinite where the point is not solved, or too closely fitted to judge."""
        if weight not in self._values:
            self._values[weight] = self._evaluate(weight)
            self._scan.candidate = min(self._values, key=lambda w: self._values[w].sum())
        return self._values[weight]

    def bracket(self, is_low_enough: Callable[[], bool] = lambda: False) -> list[float]:
        """Walks out until each minimum is passed. Returns the weights that could be judged."""
        scan = self._scan
        ends = {+1: lambda: self._ends(+1), -1: lambda: self._ends(-1) or is_low_enough()}
        for direction, until in ends.items():
            for point in scan.walk(direction, self._per_column, until):
                self._record(point)
        if not scan.finite_weights():
            vouched(scan.points[scan.weight(0)])
        # Columns of very different sizes make a staircase, with a local minimum on each step and
        # perhaps unsolved points between them.
        is_resumed = False
        for weight in map(scan.weight, range(-1, -MAX_DECADES - 1, -1)):
            if weight in scan.points:
                continue
            is_falling = is_resumed and not self._ends(-1)
            if not (is_falling or self._is_beaten_unpenalised()) or is_low_enough():
                break
            is_resumed = True
            self._record(scan.visit(weight, self._per_column, is_far=True))
        return [weight for weight in scan.finite_weights() if np.isfinite(self.at(weight)).all()]

    def minimum(self, grid: list[float], precision: float = ROUGH_PRECISION) -> tuple[float, int]:
        """The best weight; and -1 or +1 if the estimate only falls that way, else 0."""

        def total(weight: float) -> float:
            return float(self.at(weight).sum())

        if self._is_beaten_unpenalised() and self._scan.visit_limit(-1).status.ok:
            return grid[0], -1
        if self._is_quick:  # A second minimum may hide between two decades.
            close = CLOSE * min(map(total, grid))
            pairs = (pair for pair in pairwise(grid) if min(map(total, pair)) <= close)
            grid = sorted(grid + [math.sqrt(low) * math.sqrt(high) for low, high in pairs])
        is_cheap = self._is_quick or self._problem.size <= EXACT_UP_TO
        weight = refined_minimum(total, grid, precision if is_cheap else ROUGH_PRECISION)
        for direction in LIMITS:
            if total(edge := grid[::direction][-1]) <= (1 + FLAT) * total(weight):
                return edge, direction
        return weight, 0

    @property
    def _is_quick(self) -> bool:
        """Under bounds, each probe of the trace is a whole solve."""
        return self._scan.is_quick and self._problem.bounds is None and not self._problem.limits

    def _ends(self, direction: int) -> bool:
        scan = self._scan
        weights = scan.finite_weights()[::direction]
        if len(weights) < 2:
            return False
        last, before = self.at(weights[-1]), self.at(weights[-2])
        if direction < 0 and not np.isfinite(last).all():
            return True  # Lighter weights would be no easier to judge.
        least = np.min([self.at(weight) for weight in weights], axis=0)
        if direction > 0 and (self.residuals[weights[-1]] >= least).all():
            return True  # Residuals only grow from here.
        is_slow = scan.points[weights[-1]].iterations > MANY_ITERATIONS
        if is_slow and scan.has_saturated(direction):
            return True
        if (last < (1 - (FLAT if self._is_quick else SLOWLY_FALLING)) * before).any():
            return False
        return scan.has_ended(direction) or (direction < 0 and not self._is_quick)

    def is_unpenalised_below(self, level: float, estimate: Estimate) -> bool:
        """Whether a small, overdetermined problem has a lower estimate at weight 0."""
        rows = self._problem.terms[self._fit].observed_rows
        share = 1 - self._problem.size / rows
        if share < OVERDETERMINED or not self._scan.is_small:
            return False

        def is_below(cost: float) -> bool:
            residuals = cost / (self._problem.columns or 1) / rows
            return bool(estimate(np.array([residuals]), np.array([share])).mean() < level)

        # A checked solve at 0 can cost a hundred sweeps where the problem is ill-posed.
        return is_below(self._least_cost) and is_below(self._unpenalised_cost)

    def _is_beaten_unpenalised(self) -> bool:
        estimates = [self.at(weight) for weight in self._scan.finite_weights()]
        least = float(np.min(estimates, axis=0).mean()) if estimates else math.inf
        return least < math.inf and self.is_unpenalised_below(least, self._estimate)

    @cached_property
    def _least_cost(self) -> float:
        """Of the fit over all x, by unpivoted QR, which holds at any rank; or else 0."""
        part, data = self._part, self._data
        size = part.operator.shape[1]
        if data is None or part.rows * (size + data.shape[1]) > QR_ENTRIES:
            return 0.0
        rows = np.sqrt(part.weight_diagonal())[:, None] * np.hstack([part.dense(), data])
        return float(np.sum(np.linalg.qr(rows, mode="r")[size:, size:] ** 2))

    @cached_property
    def _unpenalised_cost(self) -> float:
        """Where the limit is too ill-conditioned to solve, a very light weight stands for it."""
        scan = self._scan
        for weight in 0.0, scan.weight(-MAX_DECADES), scan.weight(-MAX_DECADES / 2):
            if (point := scan.job.solve((weight,), False, scan.allowance)).status.ok:
                return point.costs[self._fit]
            if point.status is Status.LIMIT:
                break
        return math.inf

    def _record(self, point: Solution) -> None:
        """Keeps its mean squared residuals, while its x is at hand."""
        term, columns = self._problem.terms[self._fit], self._problem.columns or 1
        costs = np.array([point.costs[self._fit] / columns])
        if self._per_column and point.x is not None:
            costs = column_costs(term, point.x)
        self.residuals[point.weights[self._scan.term]] = costs / term.observed_rows

    def _evaluate(self, weight: float) -> Array:
        scan = self._scan
        if weight not in self.residuals:
            self._record(scan.visit(weight, self._per_column))
        point, residuals = scan.points[weight], self.residuals[weight]
        # A residual near the error in x is noise, and so is an estimate made from it.
        floor = (100 * max(point.error, 1e-12)) ** 2 * self._energy
        if not point.status.ok or not point.costs[self._fit] > floor:
            return np.full(residuals.shape, math.inf)
        began, is_far = time.monotonic(), weight < scan.weight(0)
        monitor = scan.job.monitor(scan.allowance if is_far else math.inf)
        with monitor.watching():
            share = self._dof.shares(weight)
        scan.seconds += time.monotonic() - began
        share = np.broadcast_to(share if self._per_column else share.mean(), residuals.shape)
        self.shares[weight] = share
        if (share > 0).all():
            return self._estimate(residuals, share)
        stopped = replace(point, status=Status.LIMIT, iterations=monitor.iterations)
        if monitor.limit and scan.is_at_users_limit(stopped):
            raise SolveError(replace(stopped, message=limit_message(monitor.limit)))
        if np.isnan(share).any() and weight == scan.weight(0):
            message = "The trace of H is out of reach there; choose by Discrepancy or Knee."
            raise SolveError(replace(point, status=Status.INACCURATE, message=message))
        return np.full(residuals.shape, math.inf)


def cross_validate(scan: Scan, fit: str, seed: int) -> Solution:
    with ResidualDof(scan, fit, seed) as dof:
        risk = Risk(scan, fit, dof, cross_validation)
        if not (grid := risk.bracket()):
            message = "GCV is undefined here: every weight fits the data to rounding level."
            return replace(scan.at_end(-1, scan.weight(0)), message=message)
        weight, direction = risk.minimum(grid, GCV_PRECISION)
        score = float(risk.at(weight)[0])
    if not direction:
        return replace(scan.visit(weight, needs_x=True), score=score)
    solution = scan.at_end(direction, weight)
    message = f"GCV has no interior minimum: it falls as the weight tends to {LIMITS[direction]:g}."
    return replace(solution, score=score, message=f"{message} {solution.message}".strip())
