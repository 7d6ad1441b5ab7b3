"""Picks the weight that a rule asks for."""

from __future__ import annotations

import time
from dataclasses import replace

from lsqfront.errors import ProblemError, SolveError
from lsqfront.requests import ChooseRequest
from lsqfront.rules import GCV, Auto, Budget, Discrepancy
from lsqfront.solution import Solution, Status
from lsqfront.solver import vouched
from lsqfront_server.engine.session.choice.auto import AutoChoice
from lsqfront_server.engine.session.choice.auto_losses import choose_with_losses
from lsqfront_server.engine.session.choice.knee import curvature, knee_weights
from lsqfront_server.engine.session.choice.levels import meet_cost, meet_noise
from lsqfront_server.engine.session.choice.risk import cross_validate
from lsqfront_server.engine.session.choice.scan import Scan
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
        if scan.has_losses and isinstance(rule, Auto | GCV):
            return choose_with_losses(scan, request.fit, rule)
        if (first := scan.visit(scan.weight(0))).status is Status.INFEASIBLE:
            return first
        if isinstance(rule, Budget):
            return meet_cost(scan, rule.term, rule.at_most, exactly=False)
        if isinstance(rule, Discrepancy):
            return meet_noise(scan, request.fit, rule.sigma)
        if isinstance(rule, GCV):
            return cross_validate(scan, request.fit, rule.seed)
        if isinstance(rule, Auto):
            return AutoChoice(scan, request.fit, rule).solution()
        return _knee(scan)
    except SolveError as failure:
        if scan.is_at_users_limit(failure.solution):
            return _cut_short(scan, failure.solution)
        if failure.solution.status is Status.INFEASIBLE:
            return failure.solution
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
