"""Reads a picture's white noise in its quietest patches, since texture adds to any other estimate.

Under white noise a patch's coarse and fine cosines are independent, so choosing patches by the
first leaves the second unbiased.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter

from lsqfront.arrays import Array
from lsqfront_server.engine.session.choice.layout import Layout
from lsqfront_server.engine.session.choice.noise import Noise
from lsqfront_server.engine.session.choice.wavelets import LEAST_DETAILS

PATCH, MOST_PATCHES, QUIET = 8, 20_000, 0.1
"""A patch's side; how many are read; and the share of them that gives the noise."""
TEXTURED, LEAST_NOISE = 2.0, 0.4
"""The quiet patches count only if a typical one has the first times the noise's power, and leave at
least the second share of it."""
BANDS, QUIET_IN_BAND, LEAST_IN_BAND = 8, 0.3, 300
"""Of brightness; the share of a band's patches that gives its noise; and the pixels that need."""
UNEVEN = 1.7
"""Noise grows with brightness if its variance does by this factor."""
LOCAL_SIDE = 3
"""Of the mean that stands for a pixel's true brightness."""


class _Patches(NamedTuple):
    means: Array
    coarse: Array
    """The mean power of those cosines."""
    fine: Array
    is_dark: Array
    """Whether it holds the picture's least value, and so may be clipped."""
    pixels: int
    """That each stands for."""


def by_patches(noise: Noise, data: Array, layout: Layout) -> Noise:
    """The same noise without the texture, and with its growth in bright places."""
    if len(layout.grid) < 2 or min(layout.grid[-2:]) < PATCH or noise.correlations.any():
        return noise
    if np.ptp(layout.weights[layout.weights > 0]):
        return noise
    values = data.reshape(*layout.grid, -1)
    weights = np.broadcast_to(layout.weights.reshape(*layout.grid, -1), values.shape)
    variances, curves = noise.variances.copy(), list[Array | None]([None] * values.shape[-1])
    for k, variance in enumerate(noise.variances):
        patches = _patches(values[..., k], weights[..., k])
        if patches.means.size < (needed := LEAST_DETAILS / QUIET / patches.pixels):
            continue
        coarse, fine = patches.coarse[~patches.is_dark], patches.fine[~patches.is_dark]
        if (curve := _noise_curve(patches, values[..., k].max())) is not None:
            known = values[..., k][weights[..., k] > 0]
            levels = np.interp(known[:: known.size // MOST_PATCHES | 1], *curve)
            variances[k], curves[k] = max(levels.mean(), LEAST_NOISE * variance), curve
        elif fine.size >= needed and np.median(coarse) > TEXTURED * variance:
            quiet = fine[coarse <= np.quantile(coarse, QUIET)].mean()
            variances[k] = np.clip(quiet, LEAST_NOISE * variance, variance)
    return Noise(variances, noise.correlations, tuple(curves))


def local_sizes(noise: Noise, values: Array, is_known: Array) -> Array:
    """Each pixel's noise over its channel's. The last axis holds the channels."""
    sizes = np.ones(values.shape)
    for k, curve in enumerate(noise.curves):
        if curve is not None:
            seen = 1.0 * np.broadcast_to(is_known, values.shape)[..., k]
            sums, counts = (uniform_filter(a, LOCAL_SIDE) for a in (values[..., k] * seen, seen))
            local = np.interp(sums / np.maximum(counts, 1e-3), *curve)
            sizes[..., k] = np.sqrt(local / noise.variances[k])
    return sizes


def _patches(values: Array, weights: Array) -> _Patches:
    """Those with no gap and no clipped highlight."""
    stride = math.ceil(math.sqrt(values.size / MOST_PATCHES))
    patches, seen = (
        sliding_window_view(each, (PATCH, PATCH), (-2, -1))[..., ::stride, ::stride, :, :]
        for each in (values, weights)
    )
    low, high = patches.min(axis=(-2, -1)), patches.max(axis=(-2, -1))
    is_kept = (high < high.max()) & (low < high) & seen.all(axis=(-2, -1))
    patches, is_dark = patches[is_kept], low[is_kept] == low.min()
    powers = scipy.fft.dctn(patches, axes=(1, 2), norm="ortho") ** 2 * weights.max()
    pace = np.add.outer(range(PATCH), range(PATCH))
    coarse, fine = (
        powers[:, own].mean(axis=1) for own in ((pace > 0) & (pace < PATCH), pace > PATCH + 1)
    )
    return _Patches(patches.mean(axis=(1, 2)), coarse, fine, is_dark, stride**2)


def _noise_curve(patches: _Patches, brightest: float) -> Array | None:
    """The variance against the brightness, if it rises clearly."""
    low, high = np.percentile(patches.means, [0.5, 99.5])
    bands, found = np.searchsorted(np.linspace(low, high, BANDS + 1)[1:-1], patches.means), []
    for own in (np.flatnonzero(bands == band) for band in range(BANDS)):
        quiet = own[np.argsort(patches.coarse[own])[: int(QUIET_IN_BAND * own.size)]]
        if quiet.size * min(patches.pixels, PATCH**2) >= LEAST_IN_BAND:
            mean, coarse, fine = (each[quiet].mean() for each in patches[:3])
            if coarse <= TEXTURED * fine:
                found.append((mean, fine))
    if len(found) < 2:
        return None
    means, variances = np.transpose(found)
    variances = np.minimum.accumulate(variances[::-1])[::-1]  # Texture only adds.
    if variances[-1] < UNEVEN * variances[0]:
        return None
    # Clipping may be why the darkest band is quiet, so it has no say beyond the brightest.
    slope = (variances[-1] - variances[1]) / (means[-1] - means[1]) if len(found) > 2 else 0.0
    top = variances[-1] + slope * (brightest - means[-1])
    return np.array([[*means, brightest], [*variances, top]])
