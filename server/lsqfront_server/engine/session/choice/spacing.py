"""A sweep that picks its own weights: the useful range, its shape, its limits and its knee."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lsqfront.solution import Solution, Status
from lsqfront.tradeoff.curve import Curve
from lsqfront_server.engine.session.choice.knee import knee_weights
from lsqfront_server.engine.session.choice.scan import Scan
from lsqfront_server.engine.session.job import Job

POINTS = 46
"""With the limits and the knee, about 50."""
LEAST_BY_SHAPE = 16
"""Even a very wide range keeps some points for its corners."""
FINEST_RATIO = 1.05
"""Weights closer than this give answers that look the same."""
FAINT_COST = 1e-4
"""With losses a cost reaches 0 at a finite weight. Log axes end at this share of its range."""
KNEE_DECADES, KNEE_SHARE = 1.5, 0.6
"""The choice is usually made this near the knee, where the costs hardly move but x does. A decade
there counts as this share of the curve's extent, which gives it three or four points."""


def automatic_points(job: Job, needs_x: bool) -> Iterator[Solution]:
    """The lowest and highest finite weights come last, to say what is left out beyond them.

    Weights are powers of ten and their repeated geometric means, so a rerun repeats them.
    """
    scan, ends = Scan(job), list[Solution]()

    def weight(point: Solution) -> float:
        return point.weights[scan.term]

    for point in _with_knee(scan, needs_x):
        if point.status.ok and 0 < weight(point) < math.inf:
            ends = sorted([*ends, point], key=weight)
            if len(ends) > 2:
                yield ends.pop(1)
        elif not _is_out_of_reach(scan, point):
            yield point
        if job.monitor().is_out_of_time and not point.status.ok:
            yield from ends
            return
    for direction, end in zip((+1, -1), reversed(ends), strict=False):
        notes = [scan.omission(side) for side in ((direction,) if len(ends) > 1 else (-1, +1))]
        yield replace(end, message=" ".join(filter(None, [end.message, *notes])))


def outline(scan: Scan, needs_x: bool) -> Iterator[Solution]:
    """The curve from end to end."""
    first = scan.visit(scan.weight(0), needs_x)
    yield first
    if first.status is Status.INFEASIBLE:
        return
    # The limits come after the rest, whose time sets theirs. A limit may show that the range
    # ended on a plateau, so the walks then resume.
    for _ in range(2):
        known = len(scan.points)
        yield from scan.walk(+1, needs_x)
        yield from scan.walk(-1, needs_x)
        if len(scan.points) > known and not scan.is_single_point:
            yield from _fill(scan, needs_x)
        yield from scan.visit_limits(needs_x)


def _fill(scan: Scan, needs_x: bool) -> Iterator[Solution]:
    left = max(POINTS - len(scan.points), LEAST_BY_SHAPE)
    while middles := _widest_gaps(scan.curve, set(scan.points))[:left]:
        left -= len(middles)
        for middle in middles:
            yield scan.visit(middle, needs_x, is_far=True)


def _with_knee(scan: Scan, needs_x: bool) -> Iterator[Solution]:
    yield from outline(scan, needs_x)
    for weight in knee_weights(scan):
        if weight not in scan.points:
            yield scan.visit(weight, needs_x, is_far=True)


def _is_out_of_reach(scan: Scan, point: Solution) -> bool:
    """Whether a linear problem's point is unsolved, beyond all that are, by no fault of a limit."""
    solved, weight = scan.finite_weights(), point.weights[scan.term]
    is_beyond = bool(solved) and not solved[0] <= weight <= solved[-1]
    is_excused = scan.job.linear is not None and not scan.is_at_users_limit(point)
    return not point.status.ok and is_excused and (is_beyond or weight in scan.abandoned)


@np.errstate(over="ignore")  # An angle is right all the same.
def _widest_gaps(curve: Curve, visited: set[float]) -> list[float]:
    """The middles of the segments that are longest or turn most, on linear and on log axes."""
    inner = (curve.weights > 0) & (curve.weights < math.inf)
    if inner.sum() < 2:
        return []
    weights, costs = curve.weights[inner], np.array([curve.rest, curve.swept])[:, inner]
    spans = np.ptp(costs, axis=1)
    floors = FAINT_COST * spans[:, None] * curve.has_losses
    logs = np.log(np.maximum(costs, np.maximum(floors, 1e-300)))
    sizes = np.zeros(len(weights) - 1)
    for places, angles in (
        (costs, np.arctan2(weights * spans[1], spans[0])),
        (logs, np.arctan2(weights * costs[1], costs[0])),
    ):
        extent = np.maximum(np.ptp(places, axis=1, keepdims=True), 1e-300)
        lengths = np.hypot(*np.diff(places / extent))
        # A chord strays from its arc by about length × turn, so split by the root of that.
        sizes += lengths + 2 * np.sqrt(lengths * np.abs(np.diff(angles)))
    sizes += np.maximum(np.diff(angles), 0)  # The log-log corner of an L shows, however small.
    middles = np.sqrt(weights[:-1]) * np.sqrt(weights[1:])
    if (knee := curve.knee()[0]) is not None:
        nearness = np.exp(-((np.log10(middles / knee) / KNEE_DECADES) ** 2))
        sizes += KNEE_SHARE * nearness * np.diff(np.log10(weights))
    is_open = (weights[1:] > FINEST_RATIO * weights[:-1]) & ~np.isin(middles, list(visited))
    is_open &= ~curve.repeats()[inner[1:] & inner[:-1]]
    # Rounding keeps near ties, which symmetric curves have, in the same order on every run.
    sizes = np.where(is_open, sizes.round(5), -1)
    order = np.argsort(-sizes, kind="stable")
    # Any of these is wider than either half of the widest will be.
    return middles[order[is_open[order] & (2 * sizes[order] >= sizes.max())]].tolist()
