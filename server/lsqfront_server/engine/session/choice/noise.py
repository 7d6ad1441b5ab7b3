"""Estimates the level and the correlation of the noise in a series or an image, from it alone.

The noise is taken to be AR(1) along each axis. The variance of the finest details gives its
level, and the way that variance grows from scale to scale gives its correlation. Unlike a
likelihood of the samples themselves, this does not take steps and peaks for correlated noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.ndimage import median_filter

from lsqfront.arrays import Array
from lsqfront.models.scales import contrast, outlier_scale
from lsqfront_server.engine.session.choice.layout import Layout
from lsqfront_server.engine.session.choice.wavelets import (
    IMAGE_SCALES,
    MOST_DETAILS,
    SERIES_SCALES,
    Scale,
    detail_gains,
    image_scales,
    series_scales,
)

CORRELATIONS = np.tanh(np.linspace(0, np.arctanh(0.9), 25))
"""Noise that lasts any longer cannot be told from a random walk, which is signal."""
GAINS = detail_gains(CORRELATIONS)
EFFICIENCY = 0.7
"""Of the trimmed variance beside the plain one."""
ROUGH_SLOPES, SMOOTH_SLOPES = (1.5, 2.0, 2.5, 3.0), (4.0, 5.0, 7.0)
"""Powers of the scale by which a signal's details grow; 2 is a random walk. A rough signal looks
like correlated noise, so it is considered only beside white noise that is plain to see."""
CORRELATED_PENALTY, ROUGH_PENALTY = 1.0, 2.0
"""What each must gain in twice the log-likelihood."""
TAKEOFF = 1.6
"""Details that grow this much faster than any noise are signal, whose shape soon has no law."""
GAUSSIAN_TAILS, LIGHT_TAILS, HEAVY_TAILS = 1.15, 1.5, 1.8
"""The `spread` of details that are all noise, mostly noise, and mostly scene."""
LEAST_GROWTH, LAW_TOLERANCE = 1.3, 0.2
"""From scale 1 to 2 a faint scene may add the first; the second is in the logarithm of growth."""
ROUNDED_SHARE, ROUNDED_STEPS = 0.8, 10
"""Readings are rounded if this share of their moves, and this many, are of one same size."""
STEP_GROWTH = 7 / 3
"""The details of a step have this many times the energy at scale 2; those of a spike, the same."""
IMAGE_CORRELATION = 0.45
"""The most that is believed where the scene may have added to the coarser scales."""
FASTEST_GROWTH, SLOWING = 6.8, 2.2
"""From scale 2 to 4, an image's correlated noise grows by at most the first, and by the second
times less than from 1 to 2. The details of a scene keep their pace."""
SKEWED, LEAST_BENDS = 0.25, 50
"""The skewness of the second differences of counts that average about 3, and how many show it."""


@dataclass(frozen=True)
class Noise:
    """Of each column of the data: the variance at a row weight of 1, and the lag-1 correlation."""

    variances: Array
    correlations: Array
    curves: tuple[Array | None, ...] = ()
    """Where the variance grows with brightness, as with photons: a row of each, at some levels."""


def estimate_noise(data: Array, layout: Layout) -> Noise | None:
    """`data` has a column for each right-hand side. None where there are too few samples."""
    values = data.reshape(*layout.grid, -1)
    weights = np.broadcast_to(layout.weights.reshape(*layout.grid, -1), values.shape)
    if len(layout.grid) == 1:
        return _series_noise(values, weights[:, 0], layout.positions)
    return _image_noise(values, weights)


def is_skewed(data: Array, layout: Layout) -> bool:
    """Whether a series' noise leans one way, as low counts do. A step leans both ways equally."""
    values = data.reshape(*layout.grid, -1)
    bends = np.diff(values[layout.weights.reshape(len(values), -1)[:, 0] > 0], 2, axis=0)
    if len(bends) < LEAST_BENDS or not (sizes := bends.std(axis=0)).all():
        return False
    least = max(SKEWED, 3 * math.sqrt(6 / len(bends)))
    return bool(abs(np.mean((bends / sizes) ** 3)) > least)


def spike_share(data: Array, layout: Layout) -> float:
    """Of the readings, those that lie far from the median of their neighbours along a line."""
    values = data.reshape(-1, layout.grid[-1], data.size // math.prod(layout.grid))[..., 0]
    is_known = layout.weights.reshape(*values.shape, -1)[..., 0] > 0
    lines = slice(None, None, values.size // MOST_DETAILS + 1)
    if not (known := values[lines][is_known[lines]]).size:
        return 0.0
    least = max(contrast(known) / 4, 4 * outlier_scale(known))
    return float(np.mean(np.abs(known - median_filter(known, 5)) > least))


def passed_power(layout: Layout, correlation: float) -> tuple[Array, Array]:
    """Rising values of trace H / rows, and trace HΣ / trace H at each, for noise of variance 1.

    H is taken to be the stationary smoother of the same trace, which it is without gaps.
    """
    bins = (200, 40, 16)[min(len(layout.grid), 3) - 1]
    edges = [np.r_[0, np.geomspace(np.pi / side, np.pi, bins)] for side in layout.grid]
    eigenvalues = [4 * np.sin((edge[1:] + edge[:-1]) / 4) ** 2 for edge in edges]
    powers = [
        (1 - correlation**2) / ((1 - correlation) ** 2 + correlation * b) for b in eigenvalues
    ]
    widths = reduce(np.multiply.outer, [np.diff(edge) / np.pi for edge in edges]).ravel()
    if layout.spacing is not None:
        eigenvalues = [
            value / size**2 for value, size in zip(eigenvalues, layout.spacing, strict=True)
        ]
    penalties = reduce(np.add.outer, eigenvalues).ravel() ** layout.order
    weights = np.geomspace(10 / penalties.min(), 0.01 / penalties.max(), 100)
    passed = widths / (1 + weights[:, None] * penalties)
    traces = passed.sum(axis=1)
    return traces, passed @ reduce(np.multiply.outer, powers).ravel() / traces


def _series_noise(values: Array, weights: Array, positions: Array | None) -> Noise | None:
    """Fits noise plus a power law to the scales, by the likelihood of their variances."""
    scales = series_scales(values, weights, positions, SERIES_SCALES)
    if not scales:
        return None
    variances, count = np.array([scale.variances for scale in scales]), len(scales)
    variances = variances + np.array([scale.trimmed for scale in scales]) * (
        is_rounded := _is_rounded(values[weights > 0])
    )
    gains = GAINS[:, :count]
    degrees = EFFICIENCY * np.array([scale.degrees for scale in scales])
    most = TAKEOFF * (gains[-1, 1:] / gains[-1, :-1])[:, None]
    takeoffs = np.cumsum(variances[1:] > most * variances[:-1], axis=0)
    used = np.ones(variances.shape)
    used[3:] = takeoffs[1:-1] == 0

    correlations, slopes, amounts = (
        axis.ravel()
        for axis in np.meshgrid(
            np.arange(len(CORRELATIONS)), ROUGH_SLOPES + SMOOTH_SLOPES, np.logspace(-15, 2, 103)
        )
    )
    kept = (slopes >= SMOOTH_SLOPES[0]) | ((correlations == 0) & (amounts <= 1))
    correlations, slopes, amounts = correlations[kept], slopes[kept], amounts[kept]
    shapes = gains[correlations] + amounts[:, None] * 2 ** (slopes[:, None] * np.arange(count))
    inverses, logs = 1 / shapes, np.log(shapes)
    # Correlation must earn its parameter; with under three scales, nothing can show it.
    prior = np.where(correlations > 0, CORRELATED_PENALTY if count >= 3 else math.inf, 0.0)
    prior += ROUGH_PENALTY * (slopes < SMOOTH_SLOPES[0])
    prior += 1e-3 * np.log10(amounts)  # Of equal fits, that with the least signal.
    found = []
    for counts, own in zip((degrees[:, None] * used).T, variances.T, strict=True):
        if not own[0]:
            found.append((0.0, 0.0))
            continue
        levels = inverses @ (counts * own) / counts.sum()
        best = np.argmin(counts.sum() * np.log(levels) + logs @ counts + prior)
        found.append((levels[best], CORRELATIONS[correlations[best]]))
    levels, correlations = np.array(found).T
    return Noise(levels + ~is_rounded * _outliers(scales, weights), correlations)


def _is_rounded(values: Array) -> Array:
    """For each column, whether it wanders by single steps of its last digit. Those are noise."""
    steps = np.abs(np.diff(values, axis=0))
    unit = steps.min(axis=0, where=steps > 0, initial=math.inf)
    singles, moves = np.sum((steps > 0) & (steps < 1.001 * unit), axis=0), np.sum(steps > 0, axis=0)
    is_mostly = singles >= np.maximum(ROUNDED_SHARE * moves, ROUNDED_STEPS)
    return np.asarray(is_mostly & (np.ptp(values, axis=0) > 2.5 * unit) & (moves < len(steps)))


def _outliers(scales: list[Scale], weights: Array) -> Array | float:
    """The variance that spikes and bursts of noise add, which trimming took away with the steps.

    Uneven row weights already say where the noise is large, and make steps look like spikes.
    """
    if len(scales) < 2 or np.ptp(weights[weights > 0]):
        return 0.0
    fine, coarser = (np.maximum(scale.trimmed, 0) for scale in scales[:2])
    return np.asarray(np.clip((STEP_GROWTH * fine - coarser) / (STEP_GROWTH - 1), 0, fine))


def _image_noise(values: Array, weights: Array) -> Noise | None:
    """Texture passes easily for correlated noise. So the noise is white unless three scales follow
    the law of AR(1), or it plainly fills scale 2 and not scale 1, as after JPEG."""
    scales = image_scales(values, weights)
    if not scales:
        # Too few pixels have all their neighbours, so the rows are read as one series.
        columns = [
            (values[..., k].reshape(-1, 1), weights[..., k].ravel())
            for k in range(values.shape[-1])
        ]
        found = [series_scales(*column, None, 1) for column in columns]
        if not all(found):
            return None
        variances = np.concatenate([scale.variances for (scale,) in found])
        return Noise(variances, np.zeros(variances.shape))
    white = Noise(scales[0].variances + _outliers(scales, weights), np.zeros(values.shape[-1]))
    if len(scales) < IMAGE_SCALES or not scales[1].spread < HEAVY_TAILS:
        return white
    fine, middle, coarse = (scale.variances.sum() for scale in scales)
    growth = coarse / middle
    gains = GAINS ** (values.ndim - 1)
    growths = gains[:, 1:IMAGE_SCALES] / gains[:, : IMAGE_SCALES - 1]
    place, scale = np.argmin(abs(growths[:, 0] * fine - middle)), 0
    is_lawful = abs(math.log(growth / growths[place, 1])) < LAW_TOLERANCE
    spreads = np.array([each.spread for each in scales])
    # Strong correlation gives details that grow as a scene's do, so only their spread can tell.
    is_even = spreads.max() < GAUSSIAN_TAILS or (
        growth * fine < middle and spreads[1] < LIGHT_TAILS and spreads[2] < HEAVY_TAILS
    )
    if not (is_lawful and is_even and middle > LEAST_GROWTH * fine):
        if growth > FASTEST_GROWTH or middle < SLOWING * max(growth, 1) * fine:
            return white
        place, scale = np.argmin(abs(growths[:, 1] - growth)), 1
    if scale or scales[-1].spread > GAUSSIAN_TAILS:
        place = min(place, np.searchsorted(CORRELATIONS, IMAGE_CORRELATION) - 1)
    variances = scales[scale].variances / gains[place, scale]
    return Noise(variances, white.correlations + CORRELATIONS[place])
