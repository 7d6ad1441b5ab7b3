"""LDLᵀ of W + λDᵀRD, with W and R diagonal and D banded, and its refinement.

`band` is a tuple of `order` zeros: its length is part of its type, so the inner loops unroll.
`stencils` and `row_weights` have D and R for each row, or once for all.
Every array but the data has `order` rows of zeros at each end, which spares the loops their edge
cases. Row i of `factor` holds L[i, i − order : i], and then 1 / pivot. Each recurrence keeps its
latest value in a variable, since reading it back from memory would take longer than the arithmetic.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel, unsigned

Band = tuple[int, ...]


@inlined
def _entry(stencils: Array, rows: int, row: int | np.uint64, column: int) -> float:
    """D[row, row + column], and zero for a row that D does not have."""
    value = stencils[min(unsigned(row), unsigned(len(stencils) - 1)), column]
    return value if unsigned(row) < unsigned(rows) else 0.0


@inlined
def _weight(row_weights: Array, row: int | np.uint64) -> float:
    return float(row_weights[min(unsigned(row), unsigned(len(row_weights) - 1))])


@inlined
def _gram(stencils: Array, row_weights: Array, order: int, size: int, i: int, back: int) -> float:
    """(DᵀRD)[i, i − back]."""
    total, rows = 0.0, size - order
    for k in range(back, order + 1):
        weighted = _weight(row_weights, i - k) * _entry(stencils, rows, i - k, k)
        total += weighted * _entry(stencils, rows, i - k, k - back)
    return total


@kernel
def factor_and_solve(
    band: Band,
    stencils: Array,
    row_weights: Array,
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
    gram = np.empty(order + 1)
    inverse = latest = latest_probe = 0.0
    for start in range(size):
        i = start + order
        if len(stencils) + len(row_weights) > 2 or start <= order or i >= size:
            for k in range(order + 1):
                gram[k] = stiffness * _gram(stencils, row_weights, order, size, start, order - k)
        pivot = weights[start] + gram[order]
        value = weights[start] * samples[start]
        probed = pivot * (1.0 + (slope * start) ** 2)
        for k in range(order):
            entry = gram[k]
            for m in range(k):
                entry -= factor[i, m] * factor[start + k, m + order - k]
            factor[i, k] = entry
        for k in range(order):
            entry = factor[i, k]
            is_latest = k == order - 1
            multiplier = entry * (inverse if is_latest else factor[start + k, order])
            factor[i, k] = multiplier
            pivot -= entry * multiplier
            value -= multiplier * (latest if is_latest else x[start + k])
            probed -= multiplier * (latest_probe if is_latest else probe[start + k])
        if not pivot > 0.0:
            return np.inf
        inverse, latest, latest_probe = 1.0 / pivot, value, probed
        factor[i, order], x[i], probe[i] = inverse, value, probed
    condition = 1.0
    for done in range(size):
        row = unsigned(size - 1 - done + order)
        value, probed = x[row] * factor[row, order], probe[row] * factor[row, order]
        for k in range(order):
            later, is_latest = row + unsigned(order - k), k == order - 1
            value -= factor[later, k] * (latest if is_latest else x[later])
            probed -= factor[later, k] * (latest_probe if is_latest else probe[later])
        x[row], probe[row] = value, probed
        latest, latest_probe = value, probed
        condition = max(condition, abs(probed))
    return condition


@kernel
def refine(
    band: Band,
    stencils: Array,
    row_weights: Array,
    stiffness: float,
    weights: Array,
    samples: Array,
    factor: Array,
    x: Array,
    step: Array,
    rows: Array,
    targets: Array,
) -> tuple[float, float]:
    """Adds a Newton `step` to x, and returns the weighted misfit and the roughness after it.

    `targets` is the target of Dx, or empty for zero.
    The gradient goes through D and then Dᵀ: through DᵀD it would be no better than the factor.
    Both costs take in the step before x is rounded, so they hold where they are tiny.
    """
    order, size, latest = len(band), len(samples), 0.0
    for start in range(size):
        i = start + order
        difference, gradient = -targets[start] if start < len(targets) else 0.0, 0.0
        for k in range(order + 1):
            difference += _entry(stencils, size, start, k) * x[i + k]
        rows[i] = difference if i < size else 0.0
        for k in range(order + 1):
            earlier = start + k - order
            weighted = _weight(row_weights, earlier) * rows[start + k]
            gradient += _entry(stencils, size, earlier, order - k) * weighted
        value = weights[start] * (samples[start] - x[i]) - stiffness * gradient
        for k in range(order):
            value -= factor[i, k] * (latest if k == order - 1 else step[start + k])
        step[i] = latest = value
    misfit = roughness = latest = 0.0
    for done in range(size):
        first = unsigned(size - 1 - done)
        row = first + unsigned(order)
        value, difference = step[row] * factor[row, order], rows[row]
        for k in range(order):
            later = row + unsigned(order - k)
            ahead = latest if k == order - 1 else step[later]
            value -= factor[later, k] * ahead
            difference += _entry(stencils, size - order, first, order - k) * ahead
        step[row] = latest = value
        misfit += weights[first] * ((x[row] - samples[first]) + value) ** 2
        difference += _entry(stencils, size - order, first, 0) * value
        roughness += _weight(row_weights, first) * difference**2
        x[row] += value
    return misfit, roughness


@kernel
def solve_columns(factor: Array, x: Array) -> None:
    """Overwrites each column of x, which is not padded, with its solution."""
    size, order = len(x), factor.shape[1] - 1
    for i in range(size):
        for k in range(max(order - i, 0), order):
            multiplier, row, earlier = factor[i + order, k], x[i], x[i + k - order]
            for column in range(len(row)):
                row[column] -= multiplier * earlier[column]
    for i in range(size - 1, -1, -1):
        row = x[i]
        for column in range(len(row)):
            row[column] *= factor[i + order, order]
        for ahead in range(1, min(order, size - 1 - i) + 1):
            multiplier, later = factor[i + ahead + order, order - ahead], x[i + ahead]
            for column in range(len(row)):
                row[column] -= multiplier * later[column]
