"""Smoothing as a state-space problem, which stays accurate at any weight and across any gap.

The state at a sample is its value and its differences below `order`, and the input is the
next difference. The cost of the later samples is held as unit upper-triangular rows, each with a
right-hand side and a variance, and updated by rotations without square roots (Gentleman,
J. Inst. Math. Appl. 12, 1973). Variances are only ever added and multiplied, so none is lost to
cancellation.

`band` is a tuple of `order` zeros, which unrolls the inner loops. `spacings`, `input_variances` and
`row_weights` have an entry for each sample, or one for all. Column k of `spacings` divides the
differences of level k + 1. `targets` is the target of the inputs, or empty for zero.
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
    input_variances: Array,
    noise: complex,
    weights: Array,
    samples: Array,
    targets: Array,
    gains: Array,
    rows: Array,
) -> float:
    """Fills in each input's `gains`, and leaves the first state's cost in `rows`.

    Sample i has the variance `noise / weights[i]`. For a complex `noise` of 1 + ih, the result
    is h times the derivative of the innovations' log-variances: the residual degrees of freedom.
    """
    order, size = len(band), len(samples)
    variances, incoming = np.zeros(order, rows.dtype), np.zeros(order + 1, rows.dtype)
    filled, dof = 0, 0.0
    for i in range(size - 1, -1, -1):
        spacing = spacings[min(i, len(spacings) - 1)]
        variance = input_variances[min(i, len(input_variances) - 1)] + 0.0 * noise
        for k in range(order):
            incoming[k] = 0.0
        incoming[order] = targets[i] if i < len(targets) else 0.0
        # Step each row back in time, and eliminate the input from it.
        for j in range(order - 1, -1, -1):
            if j < filled:
                coefficient = spacing[order - 1] * rows[j, order - 1]
                for k in range(order - 1, j, -1):
                    rows[j, k] += spacing[k - 1] * rows[j, k - 1]
                total = variances[j] + coefficient * coefficient * variance
                kept, taken = variances[j] / total, coefficient * variance / total
                for k in range(j, order + 1):
                    entry = rows[j, k]
                    rows[j, k] = entry - coefficient * incoming[k]
                    incoming[k] = kept * incoming[k] + taken * entry
                variances[j], variance = total, variance * kept
        for k in range(order + 1):
            gains[i, k], incoming[k] = incoming[k].real, 0.0
        if weights[i] == 0.0:
            continue
        variance = noise / weights[i]
        incoming[0], incoming[order] = 1.0, samples[i]
        for j in range(order):
            coefficient = incoming[j]
            if j == filled:
                for k in range(j, order + 1):
                    rows[j, k] = incoming[k] / coefficient
                variances[j] = variance / (coefficient * coefficient)
                filled += 1
                break
            total = variance + coefficient * coefficient * variances[j]
            kept, taken = variance / total, coefficient * variances[j] / total
            for k in range(j + 1, order + 1):
                entry = incoming[k]
                incoming[k] = entry - coefficient * rows[j, k]
                rows[j, k] = kept * rows[j, k] + taken * entry
            variances[j], variance = variances[j] * kept, total
        else:
            dof += variance.imag / variance.real
    return dof


@kernel
def roll_forwards(
    band: Band,
    spacings: Array,
    row_weights: Array,
    targets: Array,
    gains: Array,
    rows: Array,
    x: Array,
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
        weight = row_weights[min(i, len(row_weights) - 1)]
        roughness += weight * (difference - (targets[i] if i < len(targets) else 0.0)) ** 2
        for k in range(order):
            state[k] += spacing[k] * state[k + 1]
    return roughness
