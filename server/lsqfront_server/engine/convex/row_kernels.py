"""Passes over a program's rows, which are CSR arrays (indptr, indices, values).

An extended vector is an array of two rows, its high and its low parts. A row of infinite
variance is absent.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import two_sum
from lsqfront_server.engine.backend.extended_kernels import times
from lsqfront_server.engine.backend.threads import exact_kernel, inlined, kernel

Rows: TypeAlias = tuple[Array, Array, Array]
ExactRows: TypeAlias = tuple[Array, Array, Array, Array]
"""With the share of each of the first values that its rounding lost."""

RUIZ_PASSES = 3
"""Each takes the root of what imbalance is left, and only orders of magnitude matter."""

_two_sum = inlined(two_sum)


@inlined
def dot(rows: Rows, row: int, x: Array) -> float:
    indptr, indices, values = rows
    total = 0.0
    for entry in range(indptr[row], indptr[row + 1]):
        total += values[entry] * x[indices[entry]]
    return total


@inlined
def extended_dot(rows: ExactRows, row: int, x: Array) -> tuple[float, float]:
    indptr, indices, values, shares = rows
    high = low = 0.0
    for entry in range(indptr[row], indptr[row + 1]):
        term, lost = times(values[entry], x[0, indices[entry]], x[1, indices[entry]])
        high, carry = _two_sum(high, term)
        low += carry + lost + (term * shares[entry] if entry < shares.size else 0.0)
    return _two_sum(high, low)


@kernel
def product(rows: Rows, x: Array) -> Array:
    image = np.empty(rows[0].size - 1)
    for row in range(image.size):
        image[row] = dot(rows, row, x)
    return image


@kernel
def adjoint(rows: Rows, y: Array, size: int) -> Array:
    indptr, indices, values = rows
    total = np.zeros(size)
    for row in range(y.size):
        factor = y[row]
        if factor:
            for entry in range(indptr[row], indptr[row + 1]):
                total[indices[entry]] += values[entry] * factor
    return total


@exact_kernel
def extended_product(rows: ExactRows, x: Array) -> Array:
    image = np.empty((2, rows[0].size - 1))
    for row in range(image.shape[1]):
        image[0, row], image[1, row] = extended_dot(rows, row, x)
    return image


@exact_kernel
def misses(rows: ExactRows, target: Array, scales: Array, count: int, x: Array) -> Array:
    """Rx − t in the first rows, without their scales."""
    found = np.empty(count)
    for row in range(count):
        high, low = extended_dot(rows, row, x)
        found[row] = ((high - target[0, row]) + low) / scales[row]
    return found


@kernel
def restored(
    scaled: Array,
    scales: Array,
    noise: float,
    bounds: tuple[Array, Array, Array],
    sides: Array,
    near: float,
) -> Array:
    """Puts on its bound each unknown that is held there, lies beyond it, or is this near."""
    x, (bounded, lower, upper) = np.empty(scaled.size), bounds
    for column in range(x.size):
        x[column] = scaled[column] * scales[column] if abs(scaled[column]) > noise else 0.0
    for k, column in enumerate(bounded):
        side = sides[k] if sides.size else 0
        if side < 0 or x[column] - lower[k] <= near * scales[column]:
            x[column] = lower[k]
        elif side > 0 or upper[k] - x[column] <= near * scales[column]:
            x[column] = upper[k]
    return x


@exact_kernel
def residuals(
    rows: ExactRows, variance: Array, target: Array, x: Array, y: Array
) -> tuple[Array, Array]:
    """−Rᵀy and t − Rx + σy, each rounded once."""
    indptr, indices, values, shares = rows
    f, f_low, v = np.zeros(x.shape[1]), np.zeros(x.shape[1]), np.zeros(variance.size)
    for row in range(variance.size):
        if variance[row] == np.inf:
            continue
        y_high, y_low = y[0, row], y[1, row]
        high, low = times(variance[row], y_high, y_low)
        high, carry = _two_sum(high, target[0, row])
        low += carry + target[1, row]
        for entry in range(indptr[row], indptr[row + 1]):
            value, column = -values[entry], indices[entry]
            share = shares[entry] if entry < shares.size else 0.0
            term, lost = times(value, x[0, column], x[1, column])
            high, carry = _two_sum(high, term)
            low += carry + (lost + share * term)
            term, lost = times(value, y_high, y_low)
            f[column], carry = _two_sum(f[column], term)
            f_low[column] += carry + (lost + share * term)
        v[row] = high + low
    f += f_low
    return f, v


@exact_kernel
def advance(vector: Array, step: Array, edges: Array) -> Array:
    """Adds to an extended vector. Returns the largest step and entry between each two edges."""
    peaks = np.zeros((2, edges.size - 1))
    for part in range(edges.size - 1):
        longest = largest = 0.0
        for k in range(edges[part], edges[part + 1]):
            high, carry = _two_sum(vector[0, k], step[k])
            vector[0, k], vector[1, k] = _two_sum(high, carry + vector[1, k])
            longest = max(longest, abs(step[k]) if high == high else np.inf)
            largest = max(largest, abs(high))
        peaks[0, part], peaks[1, part] = longest, largest
    return peaks


@kernel
def relative_change(step: Array, x: Array, scales: Array, blocks: Array, floor: float) -> float:
    """As `Model.relative_error`, of scaled vectors. The first block is all of x."""
    worst = least = 0.0
    for start, stop in blocks:
        moved = size = 0.0
        for k in range(start, stop):
            moved += (scales[k] * step[k] / floor) ** 2
            size += (scales[k] * x[k] / floor) ** 2
        least = least or max(size, 1.0) * 2.0**-104
        worst = max(worst, moved / max(size, least))
    return np.sqrt(worst)


@kernel
def data_size(target: Array, variance: Array, lower: Array, upper: Array, centres: Array) -> float:
    size = 0.0
    for row in range(target.size):
        size = max(size, abs(target[row]) / max(variance[row], 1.0))
    for k in range(lower.size):
        size = max(size, lower[k], -upper[k])
    for centre in centres:
        size = max(size, abs(centre))
    return size


@kernel
def column_scales(rows: Rows, is_counted: Array, size: int) -> Array:
    """Ruiz's equilibration (2001), from a start that is the same in any units of x."""
    indptr, indices, values = rows
    scales = np.ones(size)
    for done in range(RUIZ_PASSES + 1):
        peaks = np.zeros(size)
        for row in range(is_counted.size):
            if is_counted[row]:
                peak = 0.0 if done else 1.0
                for entry in range(indptr[row], indptr[row + 1] if done else 0):
                    peak = max(peak, abs(values[entry]) * scales[indices[entry]])
                for entry in range(indptr[row], indptr[row + 1] if peak else 0):
                    peaks[indices[entry]] = max(peaks[indices[entry]], abs(values[entry]) / peak)
        for k in range(size):
            if peaks[k]:
                scales[k] = np.sqrt(scales[k] / peaks[k]) if done else 1 / peaks[k]
    return scales


@kernel
def scale_columns(rows: Rows, scales: Array) -> Array:
    """Returns each row's largest entry afterwards."""
    indptr, indices, values = rows
    peaks = np.zeros(indptr.size - 1)
    for row in range(peaks.size):
        for entry in range(indptr[row], indptr[row + 1]):
            values[entry] *= scales[indices[entry]]
            peaks[row] = max(peaks[row], abs(values[entry]))
    return peaks


@kernel
def scale_rows(rows: Rows, scales: Array) -> None:
    indptr, _, values = rows
    for row in range(scales.size):
        for entry in range(indptr[row], indptr[row + 1]):
            values[entry] *= scales[row]


@kernel
def diagonal_curvature(rows: Rows, variance: Array, size: int) -> Array:
    """What the weighted rows of one entry add to the diagonal of the normal equations."""
    indptr, indices, values = rows
    total = np.zeros(size)
    for row in range(variance.size):
        if indptr[row + 1] == indptr[row] + 1 and variance[row]:
            total[indices[indptr[row]]] += values[indptr[row]] ** 2 / variance[row]
    return total


@inlined
def set_radial_row(rows: Rows, first: int, stop: int, radial: int, normal: Array) -> None:
    """Makes a ball's radial row nᵀF, for its rows F from `first` to `stop`."""
    indptr, _, values = rows
    shift = indptr[radial] - indptr[first]
    for row in range(first, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            values[entry + shift] = normal[row - first] * values[entry]
