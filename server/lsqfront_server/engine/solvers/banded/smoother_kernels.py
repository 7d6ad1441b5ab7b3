"""Smoothing as a state-space problem, which stays accurate at any weight and across any gap.

The state at a sample is its value and its differences below `order`, and the input is the
next difference. The cost of the later samples is held as unit upper-triangular rows, each with a
right-hand side and a variance, and updated by rotations without square roots (Gentleman, 1973).
Variances are only ever added and multiplied, so none is lost to cancellation.

`band` is a tuple of `order` zeros, which unrolls the inner loops. `spacings` has a row for each
sample, or one for all; its column k divides the differences of level k + 1. `bends` is the
target of the inputs, or empty for zero.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel

Band = tuple[int, ...]


@kernel
def filter_backwards(
    band: Band,
    spacings: Array,
    input_variance: float,
    noise: complex,
    weights: Array,
    samples: Array,
    bends: Array,
    gains: Array,
    rows: Array,
) -> float:
    """Fills in each input's `gains`, and leaves the first state's cost in `rows`.

    Sample i has the variance `noise / weights[i]`. For a complex `noise` of 1 + ih, the result
    is h times the derivative of the innovations' log-variances: the residual degrees of freedom.
    """
    order, size = len(band), len(samples)
    variances, incoming = np.zeros(order, rows.dtype), np.zeros(order + 1, rows.dtype)
    filled, freedom = 0, 0.0
    for i in range(size - 1, -1, -1):
        spacing = spacings[min(i, len(spacings) - 1)]
        variance = input_variance + 0.0 * noise
        for k in range(order):
            incoming[k] = 0.0
        incoming[order] = bends[i] if i < len(bends) else 0.0
        # Step each row back in time, and eliminate the input from it.
        for j in range(order - 1, -1, -1):
            if j < filled:
                reach = spacing[order - 1] * rows[j, order - 1]
                for k in range(order - 1, j, -1):
                    rows[j, k] += spacing[k - 1] * rows[j, k - 1]
                total = variances[j] + reach * reach * variance
                kept, taken = variances[j] / total, reach * variance / total
                for k in range(j, order + 1):
                    entry = rows[j, k]
                    rows[j, k] = entry - reach * incoming[k]
                    incoming[k] = kept * incoming[k] + taken * entry
                variances[j], variance = total, variance * kept
        for k in range(order + 1):
            gains[i, k], incoming[k] = incoming[k].real, 0.0
        if weights[i] == 0.0:
            continue
        variance = noise / weights[i]
        incoming[0], incoming[order] = 1.0, samples[i]
        for j in range(order):
            reach = incoming[j]
            if j == filled:
                for k in range(j, order + 1):
                    rows[j, k] = incoming[k] / reach
                variances[j] = variance / (reach * reach)
                filled += 1
                break
            total = variance + reach * reach * variances[j]
            kept, taken = variance / total, reach * variances[j] / total
            for k in range(j + 1, order + 1):
                entry = incoming[k]
                incoming[k] = entry - reach * rows[j, k]
                rows[j, k] = kept * rows[j, k] + taken * entry
            variances[j], variance = variances[j] * kept, total
        else:
            freedom += variance.imag / variance.real
    return freedom


@kernel
def roll_forwards(
    band: Band, spacings: Array, bends: Array, gains: Array, rows: Array, x: Array
) -> float:
    """Fills in x from the result of `filter_backwards`, and returns its roughness."""
    order = len(band)
    state = np.zeros(order + 1)
    for j in range(order - 1, -1, -1):
        state[j] = rows[j, order]
        for k in range(j + 1, order):
            state[j] -= rows[j, k] * state[k]
    roughness = 0.0
    for i in range(len(x)):
        spacing = spacings[min(i, len(spacings) - 1)]
        x[i], difference = state[0], gains[i, order]
        for k in range(order):
            difference -= gains[i, k] * state[k]
        state[order] = difference
        roughness += (difference - (bends[i] if i < len(bends) else 0.0)) ** 2
        for k in range(order):
            state[k] += spacing[k] * state[k + 1]
    return roughness
