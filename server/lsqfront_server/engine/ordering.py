"""The order in which a sweep visits its points."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.anchors import REACH
from lsqfront_server.engine.method import Sharing


def visiting_order(points: Array, sharing: Sharing) -> Array:
    """Rows of `points`, coarse to fine: that fills a basis fastest and shows the shape first.

    The limits 0 and inf share nothing with the rest, so they come last.
    """
    stages = np.zeros(len(points))
    for column in points.T:
        values, places = np.unique(column, return_inverse=True)
        finite = (values > 0) & np.isfinite(values)
        stage = np.full(len(values), np.inf)
        stage[finite] = _bisection_stages(int(finite.sum()))
        if sharing is Sharing.FACTORS and finite.any():
            stage[np.flatnonzero(finite)[_anchor_places(values[finite])]] = -1
        stages = np.maximum(stages, stage[places] + 1)
    return np.asarray(points[np.argsort(stages, kind="stable")])


def _bisection_stages(count: int) -> Array:
    stages = np.zeros(count)
    gaps = deque([(0, count - 1, 1)])
    while gaps:
        low, high, stage = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            stages[middle] = stage
            gaps += [(low, middle, stage + 1), (middle, high, stage + 1)]
    return stages


def _anchor_places(values: Array) -> Array:
    """The fewest evenly spread weights whose factors reach all the others."""
    logs = np.log(values)
    span = logs[-1] - logs[0]
    count = max(1, math.ceil(span / (2 * math.log(REACH))))
    centres = logs[0] + span * (np.arange(count) + 0.5) / count
    return np.asarray(np.abs(logs[:, None] - centres).argmin(axis=0))
