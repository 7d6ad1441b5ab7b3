"""LDLᵀ of W + λDᵀD, with W diagonal and D banded, and its refinement.

`band` is a tuple of `order` zeros: its length is part of its type, so the inner loops unroll.
Every array but the data has `order` rows of zeros at each end, which spares the
loops their edge cases. Row i of `factor` holds L[i, i − order : i], and then 1 / pivot.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.threads import kernel, unsigned

Band = tuple[int, ...]


@kernel
def lower_gram(band: Band, stencils: Array, gram: Array) -> None:
    """Adds (DᵀD)[i, i − order : i + 1] to each row i of `gram`."""
    order = len(band)
    for row in range(len(stencils) - order):
        for right in range(order + 1):
            for left in range(right + 1):
                gram[row + right, order - right + left] += (
                    stencils[row, left] * stencils[row, right]
                )


@kernel
def factor_and_solve(
    band: Band,
    gram: Array,
    stiffness: float,
    weights: Array,
    samples: Array,
    factor: Array,
    x: Array,
    probe: Array,
) -> float:
    """Fills `factor` and `x`, and estimates the condition number after diagonal scaling.

    The weak directions are smooth, so the estimate is the largest entry of H⁻¹ diag(H) times a
    ramp. That solve is nearly free, since the loops wait on their recurrences.
    """
    order, size = len(band), len(samples)
    slope = 1.0 / size
    for start in range(size):
        i = start + order
        pivot = weights[start] + stiffness * gram[i, order]
        value = weights[start] * samples[start]
        probed = pivot * (1.0 + (slope * start) ** 2)
        for k in range(order):
            entry = stiffness * gram[i, k]
            for m in range(k):
                entry -= factor[i, m] * factor[start + k, m + order - k]
            factor[i, k] = entry
        for k in range(order):
            entry = factor[i, k]
            multiplier = entry * factor[start + k, order]
            factor[i, k] = multiplier
            pivot -= entry * multiplier
            value -= multiplier * x[start + k]
            probed -= multiplier * probe[start + k]
        if not pivot > 0.0:
            return np.inf
        factor[i, order], x[i], probe[i] = 1.0 / pivot, value, probed
    condition = 1.0
    for done in range(size):
        row = unsigned(size - 1 - done + order)
        value, probed = x[row] * factor[row, order], probe[row] * factor[row, order]
        for k in range(order):
            later = row + unsigned(order - k)
            value -= factor[later, k] * x[later]
            probed -= factor[later, k] * probe[later]
        x[row], probe[row] = value, probed
        condition = max(condition, abs(probed))
    return condition


@kernel
def refine(
    band: Band,
    stencils: Array,
    stiffness: float,
    weights: Array,
    samples: Array,
    factor: Array,
    x: Array,
    step: Array,
    rows: Array,
    bends: Array,
) -> tuple[float, float]:
    """Adds a Newton `step` to x, and returns the weighted misfit and the roughness after it.

    `bends` is the target of Dx, or empty for zero.
    The gradient goes through D and then Dᵀ: through DᵀD it would be no better than the factor.
    Both costs take in the step before x is rounded, so they hold where they are tiny.
    """
    order, size = len(band), len(samples)
    for start in range(size):
        i = start + order
        difference, pull = -bends[start] if start < len(bends) else 0.0, 0.0
        for k in range(order + 1):
            difference += stencils[i, k] * x[i + k]
        rows[i] = difference
        for k in range(order + 1):
            pull += stencils[start + k, order - k] * rows[start + k]
        value = weights[start] * (samples[start] - x[i]) - stiffness * pull
        for k in range(order):
            value -= factor[i, k] * step[start + k]
        step[i] = value
    misfit = roughness = 0.0
    for done in range(size):
        first = unsigned(size - 1 - done)
        row = first + unsigned(order)
        value, difference = step[row] * factor[row, order], rows[row]
        for k in range(order):
            later = row + unsigned(order - k)
            value -= factor[later, k] * step[later]
            difference += stencils[row, order - k] * step[later]
        step[row] = value
        misfit += weights[first] * ((x[row] - samples[first]) + value) ** 2
        roughness += (difference + stencils[row, 0] * value) ** 2
        x[row] += value
    return misfit, roughness
