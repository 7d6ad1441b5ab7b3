"""The order in which a sweep visits its points: rational Leja order (Bagby, 1969)."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.solvers.contract import Sharing
from lsqfront_server.engine.sweep.poles import MAX_RATIO

LEJA_POINTS = 64
"""More than a basis usually needs."""
EARLY_POINTS = 5
"""Enough to show the shape of the curve."""


def visiting_order(points: Array, sharing: Sharing) -> Array:
    """Rows of `points`, coarse to fine: that fills a basis fastest and shows the shape first.

    The limits 0 and inf share nothing with the rest, so they come last. A path of warm starts
    runs from the heaviest weight down instead.
    """
    if sharing is Sharing.PATH:
        is_limit = ((points == 0) | np.isinf(points)).any(axis=1)
        return np.asarray(points[np.lexsort([*-points.T[::-1], is_limit])])
    stages = np.zeros(len(points))
    for column in points.T:
        values, places = np.unique(column, return_inverse=True)
        finite = (values > 0) & np.isfinite(values)
        stage = np.full(len(values), np.inf)
        stage[finite] = _leja_stages(values[finite])
        if sharing is Sharing.FACTORS and finite.any():
            stage[np.flatnonzero(finite)[_pole_places(values[finite])]] = -1
        if sharing.iterates:
            # Heavy weights iterate least, so taking them first brings the first points sooner.
            early = np.flatnonzero(stage < EARLY_POINTS)
            stage[early] = np.arange(len(early))[::-1]
        stages = np.maximum(stages, stage[places] + 1)
    return np.asarray(points[np.argsort(stages, kind="stable")])


def _leja_stages(values: Array) -> Array:
    """Both ends, then always the weight worst served by rational interpolation at those before.

    Leja points crowd towards the ends, and need a fifth fewer basis vectors than bisection.
    """
    logs, count = np.log(values), len(values)
    # Beyond the weights that shape the basis, any order will do that stays evenly spread.
    stages = LEJA_POINTS + np.arange(count) * 0.618034 % 1
    closeness = np.zeros(count)
    for stage in range(min(count, LEJA_POINTS)):
        pick = (0, count - 1)[stage] if stage < 2 else int(np.argmax(closeness))
        stages[pick] = stage
        closeness += np.log(np.maximum(np.abs(np.tanh((logs - logs[pick]) / 4)), 1e-300))
        closeness[pick] = -np.inf
    return np.asarray(stages)


def _pole_places(values: Array) -> Array:
    """The fewest evenly spread weights whose factors reach all the others."""
    logs = np.log(values)
    span = logs[-1] - logs[0]
    count = max(1, math.ceil(span / (2 * math.log(MAX_RATIO))))
    centres = logs[0] + span * (np.arange(count) + 0.5) / count
    return np.asarray(np.abs(logs[:, None] - centres).argmin(axis=0))
