"""Minimises fit_weight‖Bx − b‖² + ‖Dx‖² + size_weight‖x‖² in one pass over the cosine waves."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import THREADS, kernel, over_ranges, unsigned
from lsqfront_server.engine.solvers.grid.cosine import TRANSFORM_ERROR, Filtered, Spectrum


def deconvolved(
    data: Array, blur: Spectrum, smooth: Spectrum, fit_weight: float, size_weight: float
) -> Filtered:
    """`data` are the waves of b."""
    waves, edges = np.empty(data.size), [data.size * k // THREADS for k in range(THREADS + 1)]
    parts = np.array(
        over_ranges(
            _filter, edges, data, blur.values, smooth.values, fit_weight, size_weight, waves
        )
    )
    fit, roughness, size, given, moved = parts[:, 1:].sum(axis=0).tolist()
    noise = float(parts[:, 0].max()) * math.sqrt(given) + math.sqrt(size)
    slip = TRANSFORM_ERROR * 3 * noise + blur.uncertainty * math.sqrt(moved)
    return Filtered(waves, slip, fit, roughness, size)


@kernel
def _filter(
    first: int, stop: int, data: Array, blur: Array, smooth: Array, fit_weight: float,
    size_weight: float, waves: Array,
) -> tuple[float, float, float, float, float, float]:  # fmt: skip
    """Returns the largest gain; then the squares of Bx − b, Dx, x, b and ∂x/∂blur, summed."""
    largest = fit = roughness = size = given = moved = 0.0
    for k in range(unsigned(first), unsigned(stop)):
        bend = smooth[k] * smooth[k]
        inverse = 1 / (fit_weight * blur[k] * blur[k] + bend + size_weight)
        gain = fit_weight * blur[k] * inverse
        waves[k] = wave = gain * data[k]
        misfit = (bend + size_weight) * inverse * data[k]
        largest = max(largest, abs(gain))
        fit += misfit * misfit
        roughness += bend * wave * wave
        size += wave * wave
        given += data[k] * data[k]
        moved += (fit_weight * inverse * (abs(misfit) + abs(blur[k] * wave))) ** 2
    return largest, fit, roughness, size, given, moved
