"""Picks the weight that a rule asks for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from lsqfront.errors import ProblemError, SolveError
from lsqfront.requests import ChooseRequest
from lsqfront.rules import GCV, Auto, Budget, Discrepancy
from lsqfront.solution import Solution, Status
from lsqfront.solver import vouched
from lsqfront.tradeoff.curve import Curve
from lsqfront.tradeoff.front import cost_scales
from lsqfront_server.engine.session import Job
from lsqfront_server.engine.tradeoff.freedom import EXACT_UP_TO, Freedom
from lsqfront_server.engine.tradeoff.scan import MAX_DECADES, MAX_ITERATIONS, Scan

PRECISION = 2e-3
"""How closely an optimum is located, in the logarithm of the weight."""
LIMITS_UP_TO = 500
"""The limits tell a plateau from the curve's end, but with more unknowns may cost a sweep each."""
BEND_STEP = 1.03
"""Curvature is measured between weights this factor above and below."""
STEEP = 3.0
"""On log-log axes the swept cost falls this many times faster than the rest rises."""


def choose(job: Job, request: ChooseRequest) -> Solution:
    """A rule that cannot be met gives the nearest solution, marked INFEASIBLE."""
    rule = request.rule
    if isinstance(rule, Auto):
        rule = GCV(rule.fit)
    if isinstance(rule, GCV | Discrepancy) and job.linear is None:
        raise ProblemError("GCV and Discrepancy need a linear problem; use Budget or Knee.")
    scan = Scan(job)
    try:
        if (first := scan.visit(scan.weight(0))).status is Status.INFEASIBLE:
            return first
        if isinstance(rule, Budget):
            return _meet_cost(scan, rule.term, rule.at_most, exactly=False)
        if isinstance(rule, Discrepancy):
            problem = request.problem
            rows = problem.terms[request.fit].observed_rows * math.prod(problem.x_shape)
            return _meet_cost(scan, request.fit, rows / problem.size * rule.sigma**2, exactly=True)
        if isinstance(rule, GCV):
            with Freedom(job, request.fit, rule.seed) as freedom:
                return _cross_validate(scan, request.fit, freedom)
        return _corner(scan)
    except SolveError as failure:
        weight = failure.solution.weights[scan.term]
        message = f"The rule needs the point at weight {weight:.3g}. {failure.solution.message}"
        return replace(failure.solution, message=message)


def _meet_cost(scan: Scan, name: str, level: float, exactly: bool) -> Solution:
    """Where the cost of `name` reaches `level`. Unless `exactly`, a lower cost will do."""
    rising = -1 if name == scan.term else +1

    def excess(weight: float) -> float:
        return vouched(scan.visit(weight)).costs[name] - level

    near = scan.weight(0)
    is_over = excess(near) > 0
    direction = -rising if is_over else rising
    limit = 0.0 if direction < 0 else math.inf
    tested_limit = False
    for point in scan.walk(direction, stop=lambda: False):
        far = point.weights[scan.term]
        if (excess(far) > 0) != is_over:
            decades = np.log10([near, far]).round()
            weight, nudge = 10.0 ** brentq(lambda t: excess(10.0**t), *decades, xtol=5e-8), 2e-7
            # End on the permitted side of the level.
            while (solution := scan.visit(weight, needs_x=True)).costs[name] > level and nudge < 1:
                weight, nudge = weight * math.exp(-rising * nudge), 4 * nudge
            return replace(solution, score=solution.costs[name])
        near = far
        if not tested_limit and limit in scan.limits and scan.has_saturated(direction):
            tested_limit = True
            end = scan.visit(limit)
            if end.status.ok and (excess(limit) > 0) == is_over:
                break
    reached = scan.points[limit].status.ok if tested_limit else False
    solution = vouched(scan.visit(limit if reached else near, needs_x=True))
    solution = replace(solution, score=solution.costs[name])
    at_zero = sum(cost_scales(scan.job.session.problem, solution, name))
    gap = abs(math.sqrt(solution.costs[name]) - math.sqrt(level))
    if (not exactly and not is_over) or gap <= 1e-14 * math.sqrt(max(at_zero, level)):
        return solution
    for other in set(scan.limits) - {limit}:
        # Iterating at weight 0 can take very long, only to word a message.
        if other or not scan.is_costly:
            scan.visit(other)
    costs = [point.costs[name] for point in scan.points.values() if point.status.ok]
    message = (
        f"No weight brings the cost of {name!r} to {level:.6g}: "
        f"it runs from {min(costs):.6g} to {max(costs):.6g}."
    )
    return replace(solution, status=Status.INFEASIBLE, message=message)


def _corner(scan: Scan) -> Solution:
    def bend(weight: float) -> float:
        pair = (vouched(scan.visit(weight * BEND_STEP**side)) for side in (-1, 1))
        return float(np.nan_to_num(Curve.through(pair, scan.term).curvature(span=1)[0]))

    def has_passed_corner() -> bool:
        curve = scan.curve
        weight, _ = curve.knee()
        if weight is None or scan.is_still_quick:
            return False
        # A faint ripple is a corner too, but only the L's own has the steep arm below it.
        is_steep = STEEP * curve.weights * curve.swept < curve.rest
        bends = curve.curvature()
        return bool(is_steep[curve.weights < weight].any() and bends[0] < np.nanmax(bends) / 2)

    grid = _cover(scan, has_passed_corner, per_decade=3 if scan.is_costly else 4)
    curve = Curve.through((scan.points[weight] for weight in grid), scan.term)
    weight, reason = curve.knee()
    if weight is None:
        nearest = scan.visit(scan.weight(0), needs_x=True)
        message = f"{reason} Weights from {grid[0]:.3g} to {grid[-1]:.3g} were tried."
        return replace(nearest, status=Status.INFEASIBLE, message=message)
    # A chord's curvature is an average, so the sharpest point may lie beside a neighbour.
    place = grid.index(weight)
    weight, score = _minimum(lambda w: -bend(w), grid[max(place - 2, 0) : place + 3])
    return replace(scan.visit(weight, needs_x=True), score=-score)


def _cross_validate(scan: Scan, fit: str, freedom: Freedom) -> Solution:
    at_zero = cost_scales(scan.job.session.problem, scan.points[scan.weight(0)], fit)[1]
    scores: dict[float, float] = {}

    def score(weight: float) -> float:
        if weight not in scores:
            point = scan.visit(weight)
            cost = point.costs[fit]
            # A residual near the error in x is noise, and so is a score made from it.
            reliable = point.status.ok and cost > (100 * max(point.error, 1e-12)) ** 2 * at_zero
            left = freedom.at(weight) if reliable else 0.0
            scores[weight] = freedom.rows * cost / left**2 if left > 0 else math.inf
        return scores[weight]

    def is_falling(direction: int) -> bool:
        finite = scan.finite_weights()[::direction]
        return len(finite) < 2 or score(finite[-1]) < (1 - 1e-9) * score(finite[-2])

    is_quick = not scan.is_costly and scan.job.session.problem.size <= EXACT_UP_TO
    _cover(scan, lambda: not is_falling(-1), per_decade=2 if is_quick else 1)
    for direction in (-1, +1):
        # With little noise the minimum lies beyond where the costs still change much.
        for _ in range(MAX_DECADES):
            edge = scan.finite_weights()[::direction][-1]
            if not is_falling(direction) or scan.points[edge].iterations > MAX_ITERATIONS:
                break
            scan.visit(edge * 10.0**direction)
    grid = [weight for weight in scan.finite_weights() if score(weight) < math.inf]
    if not grid:
        message = "GCV is undefined here: every weight fits the data to rounding level."
        return replace(scan.visit(0.0, needs_x=True), message=message)
    weight, least = _minimum(score, grid)
    for edge, limit in ((grid[0], 0.0), (grid[-1], math.inf)):
        if score(edge) <= (1 + 1e-9) * least:
            message = f"GCV has no interior minimum: it falls as the weight tends to {limit:g}."
            if limit in scan.limits and (limit or not scan.is_costly):
                edge = limit if scan.visit(limit).status.ok else edge
            return replace(scan.visit(edge, needs_x=True), score=least, message=message)
    return replace(scan.visit(weight, needs_x=True), score=least)


def _cover(scan: Scan, is_low_enough: Callable[[], bool], per_decade: int) -> list[float]:
    """Visits the curve's range, and returns the finite weights that were solved.

    Where points are costly, the walk down ends as soon as it may.
    """
    if scan.job.session.problem.size <= LIMITS_UP_TO and scan.is_still_quick:
        for limit in scan.limits:
            scan.visit(limit)
    highest = len(list(scan.walk(+1)))
    for step in range(highest * per_decade):
        scan.visit(scan.weight(step / per_decade))

    def is_done() -> bool:
        return scan.has_saturated(-1) or (scan.is_costly and is_low_enough())

    list(scan.walk(-1, stop=is_done, per_decade=per_decade))
    solved = [w for w in scan.curve.weights.tolist() if 0 < w < math.inf]
    if not solved:
        vouched(scan.points[scan.weight(0)])
    return solved


def _minimum(measure: Callable[[float], float], grid: list[float]) -> tuple[float, float]:
    """The weight where `measure` is least, refined between the neighbours of the grid's best."""
    values = [measure(weight) for weight in grid]
    best = int(np.argmin(values))
    if best in (0, len(grid) - 1):
        return grid[best], values[best]
    result = minimize_scalar(
        lambda t: measure(math.exp(t)),
        bounds=np.log([grid[best - 1], grid[best + 1]]),
        options={"xatol": PRECISION},
    )
    if result.fun > values[best]:
        return grid[best], values[best]
    return math.exp(result.x), float(result.fun)
