"""The cosine waves of the x that minimises pull‖Bx − b‖² + ‖Dx‖² + drag‖x‖², in one pass."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.cosine import TRANSFORM_ERROR, Filtered, Spectrum
from lsqfront_server.engine.linalg.threads import THREADS, kernel, over_ranges


def deconvolved(
    data: Array, blur: Spectrum, smooth: Spectrum, pull: float, drag: float
) -> Filtered:
    """`data` are the waves of b."""
    waves, edges = np.empty(data.size), [data.size * k // THREADS for k in range(THREADS + 1)]
    parts = np.array(
        over_ranges(_filter, edges, data, blur.values, smooth.values, pull, drag, waves)
    )
    fit, roughness, size, given, moved = parts[:, 1:].sum(axis=0).tolist()
    if not 1e-250 < size < math.inf:
        return Filtered(waves, math.inf, fit, roughness, size)
    noise = float(parts[:, 0].max()) * math.sqrt(given) + math.sqrt(size)
    slip = TRANSFORM_ERROR * 3 * noise + blur.uncertainty * math.sqrt(moved)
    return Filtered(waves, slip, fit, roughness, size)


@kernel
def _filter(
    first: int, stop: int, data: Array, blur: Array, smooth: Array, pull: float, drag: float,
    waves: Array,
) -> tuple[float, float, float, float, float, float]:  # fmt: skip
    """Returns the largest gain; then the squares of Bx − b, Dx, x, b and ∂x/∂blur, summed."""
    largest = fit = roughness = size = given = moved = 0.0
    for k in range(np.uint64(first), np.uint64(stop)):
        bend = smooth[k] * smooth[k]
        inverse = 1 / (pull * blur[k] * blur[k] + bend + drag)
        gain = pull * blur[k] * inverse
        waves[k] = wave = gain * data[k]
        misfit = (bend + drag) * inverse * data[k]
        largest = max(largest, abs(gain))
        fit += misfit * misfit
        roughness += bend * wave * wave
        size += wave * wave
        given += data[k] * data[k]
        moved += (pull * inverse * (abs(misfit) + abs(blur[k] * wave))) ** 2
    return largest, fit, roughness, size, given, moved
