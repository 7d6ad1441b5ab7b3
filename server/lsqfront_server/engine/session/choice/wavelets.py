"""The variance of a series' or an image's details, scale by scale.

Third differences of means over 1, 2, 4, ... samples are wavelet details. Steps, peaks and edges
touch few of them, so a trimmed variance at each scale is mostly that of the noise (Johnstone and
Silverman, J. R. Stat. Soc. B 59, 1997). They are scaled so that white noise keeps its variance.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from lsqfront.arrays import Array

STENCIL = np.array([-1.0, 3.0, -3.0, 1.0])
SERIES_SCALES, IMAGE_SCALES = 7, 3
"""Enough to span noise of correlation 0.9; in an image the scene fills any coarser scale."""
LEAST_SPANS = 4
"""A scale of a series needs room for this many differences end to end."""
LEAST_DETAILS, MOST_DETAILS = 400, 60_000
"""An image's variance needs the least; the most give it to 1%."""
TRIM = 2.5
"""Details beyond this many standard deviations are left out."""
MEDIAN, TRIMMED_MEAN, QUANTILE_RATIO = 0.4549, 0.9113, 26.65
"""Of the square of a standard normal; the last is its 90% quantile over its 25% one."""


class Scale(NamedTuple):
    variances: Array
    """For each column."""
    trimmed: Array
    """What the largest details would add to those."""
    degrees: float
    """Of freedom: overlapping details count as fewer."""
    spread: float
    """Of the details' sizes, beside that of Gaussian ones."""


def series_scales(
    values: Array, weights: Array, positions: Array | None, count: int
) -> list[Scale]:
    """Gaps are closed up, and divided differences allow for where the samples really are."""
    known = np.flatnonzero(weights)
    values, variances = values[known], 1 / weights[known].astype(float)
    places = known.astype(float) if positions is None else positions[known] - positions[0]
    scales = []
    for width in _widths(count):
        if len(known) < LEAST_SPANS * len(STENCIL) * width:
            break
        details = len(values) - 3 * width
        stride = math.ceil(details / MOST_DETAILS)
        taps = [slice(k * width, k * width + details, stride) for k in range(len(STENCIL))]
        span = places[taps[-1]] - places[taps[0]]
        sums, white = np.zeros_like(values[taps[0]]), np.zeros_like(span)
        for tap in taps:
            gaps = [(places[tap] - places[other]) / span for other in taps if other != tap]
            entries = 1 / np.prod(gaps, axis=0)
            sums += entries[:, None] * (values[tap] - values[taps[0]])
            white += entries**2 * variances[tap] / width
        scales.append(_scale(sums**2 / white[:, None], width, stride))
        values, variances, places = (_means(each, width) for each in (values, variances, places))
    return scales


def image_scales(values: Array, weights: Array) -> list[Scale]:
    """Differences along every axis but the last, wherever they touch no gap."""
    axes = range(values.ndim - 1)
    with np.errstate(divide="ignore"):
        values, variances = np.where(weights, values, 0.0), 1 / weights.astype(float)
    scales = []
    for width in _widths(IMAGE_SCALES):
        counts = np.array(values.shape[:-1]) - 3 * width
        if counts.min() < 1:
            break
        stride = math.ceil((counts.prod() / MOST_DETAILS) ** (1 / len(counts)))
        stride += stride % 2 == 0  # An odd one meets every place in a JPEG block or Bayer cell.
        sums, white = values, variances
        for axis in axes:
            taps = np.arange(0, counts[axis], stride) + width * np.arange(len(STENCIL))[:, None]
            sums = np.diff(sums.take(taps, axis), len(STENCIL) - 1, axis).squeeze(axis)
            white = np.tensordot(STENCIL**2 / width, white.take(taps, axis), (0, axis))
        is_whole = np.isfinite(white).all(axis=-1)
        if np.count_nonzero(is_whole) < min(LEAST_DETAILS, is_whole.size):
            break
        # A flat surround or a clipped highlight has no noise, and would pull the median down.
        reach = max(len(STENCIL) * width // stride, 1)
        is_varied = is_whole & maximum_filter(sums.any(axis=-1), 2 * reach + 1)
        used = is_varied if is_varied.any() else is_whole
        scale, share = (
            _scale(sums[used] ** 2 / white[used], width, stride),
            used.sum() / is_whole.sum(),
        )
        scales.append(
            scale._replace(variances=share * scale.variances, trimmed=share * scale.trimmed)
        )
        for axis in axes:
            values, variances = (_means(each, width, axis) for each in (values, variances))
    return scales


def detail_gains(correlations: Array) -> Array:
    """A series' details' variance under AR(1) noise of variance 1, by correlation and scale."""
    overlaps = map(_overlaps, _widths(SERIES_SCALES))
    return np.transpose([2 * np.polyval(each[::-1], correlations) - 1 for each in overlaps])


def _widths(count: int) -> list[int]:
    return [1 << scale for scale in range(count)]


@cache
def _overlaps(width: int) -> Array:
    """The correlations of details 0, 1, 2, ... samples apart, under white noise."""
    taps = np.repeat(STENCIL, width)
    return np.correlate(taps, taps, "full")[len(taps) - 1 :] / (taps @ taps)


def _means(values: Array, width: int, axis: int = 0) -> Array:
    along = np.moveaxis(values, axis, 0)
    return np.moveaxis((along[:-width] + along[width:]) / 2, 0, axis)


def _scale(squares: Array, width: int, stride: int) -> Scale:
    low, middle, high = np.quantile(squares, [0.25, 0.5, 0.9], axis=0)
    variances = middle / MEDIAN
    for _ in range(3):
        is_kept = squares <= TRIM**2 * variances
        variances = np.sum(squares * is_kept, axis=0) / is_kept.sum(axis=0) / TRIMMED_MEAN
    degrees = len(squares) / (2 * np.sum(_overlaps(width)[::stride] ** 2) - 1)
    spread = high.sum() / low.sum() / QUANTILE_RATIO if low.any() else math.inf
    return Scale(variances, squares.mean(axis=0) - variances, float(degrees), float(spread))
