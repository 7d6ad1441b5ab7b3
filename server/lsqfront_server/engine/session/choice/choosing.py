"""Picks the weight that a rule asks for."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from lsqfront.errors import ProblemError, SolveError
from lsqfront.requests import ChooseRequest
from lsqfront.rules import GCV, Auto, Budget, Discrepancy
from lsqfront.solution import Solution, Status
from lsqfront.solver import vouched
from lsqfront.tradeoff.front import cost_scales
from lsqfront_server.engine.session.choice.auto import AutoChoice
from lsqfront_server.engine.session.choice.knee import curvature, knee_weights
from lsqfront_server.engine.session.choice.risk import cross_validate
from lsqfront_server.engine.session.choice.scan import LIMITS, Scan
from lsqfront_server.engine.session.choice.spacing import outline
from lsqfront_server.engine.session.job import Job

GRACE = 0.1
"""The share of `time_limit` that is allowed beyond it, to form x at the best weight so far."""


def choose(job: Job, request: ChooseRequest) -> Solution:
    """A rule that cannot be met gives the nearest solution, marked INFEASIBLE."""
    rule = request.rule
    if isinstance(rule, Auto | GCV | Discrepancy) and job.linear is None:
        raise ProblemError("Auto, GCV and Discrepancy need a linear problem; use Budget or Knee.")
    scan = Scan(job, stops_at_limits=True)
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
            return cross_validate(scan, request.fit, rule.seed)
        if isinstance(rule, Auto):
            return AutoChoice(scan, request.fit, rule).solution()
        return _knee(scan)
    except SolveError as failure:
        if scan.is_at_users_limit(failure.solution):
            return _cut_short(scan, failure.solution)
        weight = failure.solution.weights[scan.term]
        message = f"The rule needs the point at weight {weight:.3g}. {failure.solution.message}"
        return replace(failure.solution, message=message)


def _cut_short(scan: Scan, stopped: Solution) -> Solution:
    """The best weight so far, marked LIMIT."""
    job, best = scan.job, stopped
    if scan.is_solved(scan.candidate) or best.x is None:
        seconds = job.options.time_limit and GRACE * job.options.time_limit
        options = replace(job.options, time_limit=seconds)
        best = replace(job, options=options, began=time.monotonic()).solve((scan.candidate,))
    message = f"The search was cut short, and this is its best weight so far. {stopped.message}"
    return replace(best, status=Status.LIMIT, message=message)


def _meet_cost(scan: Scan, name: str, level: float, exactly: bool) -> Solution:
    """Where the cost of `name` reaches `level`, as in Morozov's discrepancy principle.

    Unless `exactly`, a lower cost will do.
    """
    rising = -1 if name == scan.term else +1

    def excess(weight: float) -> float:
        found = vouched(scan.visit(weight)).costs[name] - level
        if abs(found) < abs(scan.points[scan.candidate].costs[name] - level):
            scan.candidate = weight
        return found

    near = scan.weight(0)
    is_over = excess(near) > 0
    direction = -rising if is_over else rising
    limit = LIMITS[direction]

    def is_beyond_the_limit() -> bool:
        if not (scan.has_limit(direction) and scan.has_saturated(direction)):
            return False
        return scan.visit_limit(direction).status.ok and (excess(limit) > 0) == is_over

    for point in scan.walk(direction, until=is_beyond_the_limit):
        if not point.status.ok:
            break
        if (excess(far := point.weights[scan.term]) > 0) != is_over:
            weight = 10.0 ** brentq(lambda t: excess(10.0**t), *np.log10([near, far]), xtol=5e-8)
            # End on the permitted side of the level.
            nudge = 2e-7
            while (solution := scan.visit(weight, needs_x=True)).costs[name] > level and nudge < 1:
                weight, nudge = weight * math.exp(-rising * nudge), 4 * nudge
            return replace(solution, score=solution.costs[name])
        near = far
    solution = vouched(scan.at_end(direction, near))
    solution = replace(solution, score=solution.costs[name])
    at_zero = sum(cost_scales(scan.job.session.problem, solution, name))
    gap = abs(math.sqrt(solution.costs[name]) - math.sqrt(level))
    if (not exactly and solution.costs[name] <= level) or gap <= 1e-14 * math.sqrt(
        max(at_zero, level)
    ):
        return solution
    if direction < 0 or scan.is_quick:  # Light weights can take long, only to word a message.
        list(scan.walk(-direction))
    list(scan.visit_limits())
    costs = [point.costs[name] for point in scan.points.values() if point.status.ok]
    message = (
        f"No weight {'within reach ' * (not scan.is_solved(limit))}brings the cost of {name!r} to "
        f"{level:.6g}: it runs from {min(costs):.6g} to {max(costs):.6g}. {solution.message}"
    )
    return replace(solution, status=Status.INFEASIBLE, message=message.strip())


def _knee(scan: Scan) -> Solution:
    """That of the front which a sweep with no weights gives."""
    try:
        list(outline(scan, needs_x=False))
    finally:
        scan.candidate = scan.curve.knee()[0] or scan.candidate
    if not scan.finite_weights():
        vouched(scan.points[scan.weight(0)])
    reason = "There is no trade-off, so no corner: one x is best for both costs."
    if not scan.is_single_point:
        reason = scan.curve.knee()[1]
    if not (weights := knee_weights(scan)):
        nearest = scan.visit(scan.weight(0), needs_x=True)
        return replace(nearest, status=Status.INFEASIBLE, message=reason)
    message = " ".join(filter(None, [reason, scan.omission(-1), scan.omission(+1)]))
    score = curvature(scan, weights[0])
    return replace(vouched(scan.visit(weights[0], needs_x=True)), score=score, message=message)
