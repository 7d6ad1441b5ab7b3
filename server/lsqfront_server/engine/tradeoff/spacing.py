"""A sweep that picks its own weights: both limits, the range between, then by shape."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from lsqfront.solution import Solution, Status
from lsqfront.tradeoff.curve import Curve
from lsqfront.tradeoff.front import cost_scales
from lsqfront_server.engine.session import Job
from lsqfront_server.engine.tradeoff.scan import Scan

POINTS = 50
KNEE_POINTS = 6
FINEST_RATIO = 1.05


def automatic_points(job: Job, needs_x: bool) -> Iterator[Solution]:
    """Weights are powers of ten and their repeated geometric means, so a rerun repeats them."""
    scan = Scan(job)
    first = scan.visit(scan.weight(0), needs_x)
    yield first
    if first.status is Status.INFEASIBLE:
        return
    for limit in scan.limits if job.linear else ():
        yield scan.visit(limit, needs_x)
    scales = cost_scales(job.session.problem, first, scan.term)
    if len(scan.curve.weights) == 3 and scan.curve.is_single_point(*scales):
        return
    yield from scan.walk(+1, needs_x)
    yield from scan.walk(-1, needs_x)
    # Even a very wide range keeps some points for its corners.
    by_shape = max(POINTS - KNEE_POINTS - len(scan.points), POINTS // 3)
    for pick in [_widest_gap] * by_shape + [_beside_knee] * KNEE_POINTS:
        if (weight := pick(scan.curve, set(scan.points))) is not None:
            yield scan.visit(weight, needs_x)


def _beside_knee(curve: Curve, visited: set[float]) -> float | None:
    """The middle of the wider segment beside the knee, which is only as exact as its spacing."""
    knee, _ = curve.knee()
    if knee is None:
        return None
    place = int(np.searchsorted(curve.weights, knee))
    below, above = curve.weights[[place - 1, place + 1]]
    middle = math.sqrt(knee) * math.sqrt(below if knee / below > 1.001 * above / knee else above)
    return None if middle in visited else middle


def _widest_gap(curve: Curve, visited: set[float]) -> float | None:
    """The middle of the segment that is longest or turns most, on linear and on log axes."""
    inner = (curve.weights > 0) & (curve.weights < math.inf)
    if inner.sum() < 2:
        return None
    weights, costs = curve.weights[inner], np.array([curve.rest, curve.swept])[:, inner]
    logs = np.log(np.maximum(costs, 1e-300))
    spans = np.ptp(costs, axis=1)
    sizes = np.zeros(len(weights) - 1)
    for places, angles in (
        (costs, np.arctan2(weights * spans[1], spans[0])),
        (logs, np.arctan2(weights * costs[1], costs[0])),
    ):
        extent = np.maximum(np.ptp(places, axis=1, keepdims=True), 1e-300)
        lengths = np.hypot(*np.diff(places / extent))
        # A chord strays from its arc by about length × turn, so split by the root of that.
        sizes += lengths + 2 * np.sqrt(lengths * np.abs(np.diff(angles)))
    middles = np.sqrt(weights[:-1]) * np.sqrt(weights[1:])
    is_open = (weights[1:] > FINEST_RATIO * weights[:-1]) & ~np.isin(middles, list(visited))
    # Rounding keeps near ties, which symmetric curves have, in the same order on every run.
    best = int(np.argmax(np.where(is_open, sizes.round(5), -1)))
    return float(middles[best]) if is_open[best] else None
