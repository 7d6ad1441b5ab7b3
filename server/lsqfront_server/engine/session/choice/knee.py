"""Locates the knee of the L-curve (Hansen and O'Leary, 1993), for `choose` and for a sweep."""

from __future__ import annotations

import numpy as np

from lsqfront.tradeoff.curve import Curve
from lsqfront_server.engine.session.choice.minimum import refined_minimum
from lsqfront_server.engine.session.choice.scan import Scan

BEND_STEP, WIDE_STEP = 1.03, 1.3
"""Curvature is measured between weights this factor above and below; the second, with losses."""
PRECISION = 5e-3
"""How closely a corner is located, in the logarithm of the weight."""


def knee_weights(scan: Scan) -> list[float]:
    """The knee, then the neighbours that a front needs to find the same one; empty if none."""
    curve = scan.curve
    if scan.is_single_point:
        return []
    if (corner := curve.corner()) is None:
        slope = curve.chord_slope() if curve.knee()[0] is not None else None
        return [] if slope is None else [slope]
    if scan.has_losses:  # Nearby weights may give one vertex, or costs too noisy to difference.
        return [corner]
    # The points tried on the way are no part of the curve that is delivered.
    delivered = dict(scan.points)
    # A chord's curvature is an average, so the sharpest point may lie beside a neighbour.
    place = int(np.searchsorted(curve.weights, corner))
    grid = curve.weights[place - 2 : place + 3].tolist()
    weight = refined_minimum(lambda w: -curvature(scan, w), grid, PRECISION)
    scan.points = delivered
    return [weight, weight / BEND_STEP, weight * BEND_STEP]


def curvature(scan: Scan, weight: float) -> float:
    """On log-log axes; 0 where the points are too close for their accuracy."""
    step = WIDE_STEP if scan.has_losses else BEND_STEP
    pair = Curve.through((scan.visit(weight * step**side) for side in (-1, 1)), scan.term)
    return float(np.nansum(pair.curvature(span=1)))
