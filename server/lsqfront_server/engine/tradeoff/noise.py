"""Estimates the level and the correlation of the noise in a series or an image, from it alone.

Third differences of means over 1, 2, 4, ... samples are wavelet details. Steps, peaks and edges
touch few of them, so a trimmed variance at each scale is mostly that of the noise (Johnstone and
Silverman, J. R. Stat. Soc. B 59, 1997). The noise is AR(1) along each axis, and the way that its
variance grows from scale to scale gives its correlation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from lsqfront.arrays import Array
from lsqfront_server.engine.tradeoff.layout import Layout

STENCIL = np.array([-1.0, 3.0, -3.0, 1.0])
CORRELATIONS = np.linspace(0, 0.9, 19)
"""Noise that lasts any longer cannot be told from a random walk, which is signal."""
SERIES_SCALES, IMAGE_SCALES = 7, 3
LEAST_SPANS = 4
"""A scale needs room for this many differences end to end."""
LEAST_DETAILS, MOST_DETAILS = 400, 60_000
"""An image's variance needs the least; the most give it to 1%."""
MEDIAN, TRIMMED = 0.4549, 0.9113
"""Of the square of a standard normal: its median, and its mean within 2.5 deviations."""
EFFICIENCY = 0.7
"""Of the trimmed variance beside the plain one."""
ROUGH_SLOPES, SMOOTH_SLOPES = (1.5, 2.0, 2.5, 3.0), (4.0, 5.0, 7.0)
"""Powers of the scale by which a signal's details grow; 2 is a random walk. A rough signal looks
like correlated noise, so it is considered only beside white noise that is plain to see."""
TAKEOFF = 1.6
"""Details that grow this much faster than any noise are signal, whose shape soon has no law."""
GAUSSIAN_SPREAD, HEAVY_TAILS = 26.65, 1.8
"""The 90% over the 25% quantile of a squared normal; a photograph's exceed it by more than this."""
FASTEST_GROWTH, SLOWING = 6.8, 2.2
"""From scale 2 to 4, an image's correlated noise grows by at most the first, and by the second
times less than from 1 to 2. The details of a scene keep their pace."""


@dataclass(frozen=True)
class Noise:
    """Of each column of the data: the variance at a row weight of 1, and the lag-1 correlation."""

    variances: Array
    correlations: Array


class _Scale(NamedTuple):
    variances: Array
    details: int
    """How many there are, before any are passed over."""
    spread: float
    """Of the details' sizes, beside that of Gaussian ones."""


def estimate_noise(data: Array, layout: Layout) -> Noise | None:
    """`data` has a column for each right-hand side. None where there are too few samples."""
    values = data.reshape(*layout.grid, -1)
    weights = np.broadcast_to(layout.weights.reshape(*layout.grid, -1), values.shape)
    if len(layout.grid) == 1:
        return _series_noise(values, weights[:, 0], layout.positions)
    return _image_noise(values, weights)


def passed_power(layout: Layout, correlation: float) -> tuple[Array, Array]:
    """Rising values of trace H / rows, and trace HΣ / trace H at each, for noise of variance 1.

    H is taken to be the stationary smoother of the same trace, which it is without gaps.
    """
    bins = (200, 40, 16)[min(len(layout.grid), 3) - 1]
    edges = [np.r_[0, np.geomspace(np.pi / side, np.pi, bins)] for side in layout.grid]
    bends = [4 * np.sin((edge[1:] + edge[:-1]) / 4) ** 2 for edge in edges]
    powers = [(1 - correlation**2) / ((1 - correlation) ** 2 + correlation * b) for b in bends]
    widths = reduce(np.multiply.outer, [np.diff(edge) / np.pi for edge in edges]).ravel()
    stiffness = reduce(np.add.outer, bends).ravel() ** layout.order
    weights = np.geomspace(10 / stiffness.min(), 0.01 / stiffness.max(), 100)
    passed = widths / (1 + weights[:, None] * stiffness)
    traces = passed.sum(axis=1)
    return traces, passed @ reduce(np.multiply.outer, powers).ravel() / traces


def _series_noise(values: Array, weights: Array, positions: Array | None) -> Noise | None:
    """Fits noise plus a power law to the scales, by the likelihood of their variances."""
    scales = _series_scales(values, weights, positions, SERIES_SCALES)
    if not scales:
        return None
    variances, count = np.array([scale.variances for scale in scales]), len(scales)
    gains, overlaps = (table[..., :count] for table in _detail_laws())
    degrees = EFFICIENCY * np.array([scale.details for scale in scales]) / overlaps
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
    prior = np.where(correlations > 0, 1.0 if count >= 3 else math.inf, 0.0)
    prior += 1e-3 * np.log10(amounts)  # Of equal fits, that with the least signal.
    found = []
    for counts, own in zip((degrees[:, None] * used).T, variances.T, strict=True):
        levels = inverses @ (counts * own) / counts.sum()
        best = np.argmin(counts.sum() * np.log(levels + 1e-300) + logs @ counts + prior)
        found.append((levels[best], CORRELATIONS[correlations[best]]) if own[0] else (0.0, 0.0))
    return Noise(*np.array(found).T)


def _series_scales(
    values: Array, weights: Array, positions: Array | None, count: int
) -> list[_Scale]:
    """Gaps are closed up, and divided differences allow for where the samples really are."""
    known = np.flatnonzero(weights)
    values, variances = values[known], 1 / weights[known].astype(float)
    places = known.astype(float) if positions is None else positions[known] - positions[0]
    scales = []
    for width in 2 ** np.arange(count):
        if len(known) < LEAST_SPANS * len(STENCIL) * width:
            break
        details = len(values) - 3 * width
        taps = [
            slice(k * width, k * width + details, -(-details // MOST_DETAILS)) for k in range(4)
        ]
        unit = places[taps[3]] - places[taps[0]]
        stencils = [
            1 / math.prod((places[tap] - places[other]) / unit for other in taps if other != tap)
            for tap in taps
        ]
        pairs = list(zip(stencils, taps, strict=True))
        sums = sum(entry[:, None] * (values[tap] - values[taps[0]]) for entry, tap in pairs)
        white = sum(entry**2 * variances[tap] for entry, tap in pairs) / width
        scales.append(_scale(np.asarray(sums**2 / white[:, None]), details))
        values, variances, places = (
            (each[:-width] + each[width:]) / 2 for each in (values, variances, places)
        )
    return scales


def _image_noise(values: Array, weights: Array) -> Noise | None:
    """White, unless the noise plainly fills scale 2 and not scale 1, as after JPEG or a Bayer
    filter. Texture passes for correlated noise too easily to say more."""
    scales = _image_scales(values, weights)
    if not scales:
        # Too few pixels have all their neighbours, so the rows are read as one series.
        columns = [
            (values[..., k].reshape(-1, 1), weights[..., k].ravel())
            for k in range(values.shape[-1])
        ]
        found = [_series_scales(*column, None, 1) for column in columns]
        if not all(found):
            return None
        variances = np.concatenate([scale.variances for (scale,) in found])
        return Noise(variances, np.zeros(variances.shape))
    white = Noise(scales[0].variances, np.zeros(values.shape[-1]))
    if len(scales) < IMAGE_SCALES or not scales[1].spread < HEAVY_TAILS:
        return white
    fine, middle, coarse = (scale.variances.sum() for scale in scales)
    growth = coarse / middle
    if growth > FASTEST_GROWTH or middle < SLOWING * max(growth, 1) * fine:
        return white
    gains = _detail_laws()[0] ** (values.ndim - 1)
    place = np.argmin(abs(gains[:, 2] / gains[:, 1] - growth))
    return Noise(scales[1].variances / gains[place, 1], white.correlations + CORRELATIONS[place])


def _image_scales(values: Array, weights: Array) -> list[_Scale]:
    """Differences along every axis at once, wherever they touch no gap."""
    axes = range(values.ndim - 1)
    with np.errstate(divide="ignore"):
        values, variances = np.where(weights, values, 0.0), 1 / weights.astype(float)
    scales = []
    for width in 2 ** np.arange(IMAGE_SCALES):
        counts = np.array(values.shape[:-1]) - 3 * width
        if counts.min() < 1:
            break
        stride = math.ceil((counts.prod() / MOST_DETAILS) ** (1 / len(counts)))
        stride += stride % 2 == 0  # An odd one meets every place in a JPEG block or Bayer cell.
        sums, white = values, variances
        for axis in axes:
            taps = [np.arange(k * width, k * width + counts[axis], stride) for k in range(4)]
            first = sums.take(taps[0], axis)
            pairs = list(zip(STENCIL, taps, strict=True))
            sums = sum(entry * (sums.take(tap, axis) - first) for entry, tap in pairs[1:])
            white = sum(entry**2 / width * white.take(tap, axis) for entry, tap in pairs)
        is_whole = np.isfinite(white).all(axis=-1)
        # A flat surround or a clipped highlight has no noise, and says nothing of the rest.
        is_varied = maximum_filter(sums.any(axis=-1), 2 * max(4 * width // stride, 1) + 1)
        if np.count_nonzero(is_whole) < min(LEAST_DETAILS, is_whole.size):
            break
        used = is_whole & is_varied if (is_whole & is_varied).any() else is_whole
        scales.append(_scale(sums[used] ** 2 / white[used], int(counts.prod())))
        for axis in axes:
            values, variances = (_means(each, width, axis) for each in (values, variances))
    return scales


def _means(values: Array, width: int, axis: int) -> Array:
    along = np.moveaxis(values, axis, 0)
    return np.moveaxis((along[:-width] + along[width:]) / 2, 0, axis)


def _scale(squares: Array, details: int) -> _Scale:
    low, middle, high = np.quantile(squares, [0.25, 0.5, 0.9], axis=0)
    variances = middle / MEDIAN
    for _ in range(3):
        is_kept = squares <= 2.5**2 * variances
        variances = np.sum(squares * is_kept, axis=0) / is_kept.sum(axis=0) / TRIMMED
    spread = high.sum() / low.sum() / GAUSSIAN_SPREAD if low.any() else math.inf
    return _Scale(variances, details, float(spread))


@cache
def _detail_laws() -> tuple[Array, Array]:
    """For each correlation and scale, a detail's variance under noise of variance 1; and for
    each scale, how many overlapping details count as one."""
    gains, overlaps = [], []
    for width in 2 ** np.arange(SERIES_SCALES):
        taps = np.repeat(STENCIL, width)
        products = np.correlate(taps, taps, "full") / (taps @ taps)
        lags = np.abs(np.arange(len(products)) - len(taps) + 1)
        gains.append(CORRELATIONS[:, None] ** lags @ products)
        overlaps.append(products @ products)
    return np.array(gains).T, np.array(overlaps)
