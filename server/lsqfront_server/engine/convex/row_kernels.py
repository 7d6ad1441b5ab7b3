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
from lsqfront_server.engine.backend.threads import (
    THREADED_FROM,
    exact_kernel,
    inlined,
    kernel,
    over_ranges,
    summing_kernel,
    unsigned,
)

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


def residuals(
    rows: ExactRows, variance: Array, target: Array, x: Array, y: Array
) -> tuple[Array, Array]:
    """−Rᵀy and t − Rx + σy, each rounded once."""
    f, v = np.zeros(x.shape), np.empty(variance.size)  # NumPy asks for huge pages; Numba does not.
    if v.nbytes < THREADED_FROM:
        _residuals(0, 2, rows, variance, target, x, y, f, v)
    else:
        over_ranges(_residuals, range(3), rows, variance, target, x, y, f, v)
    return f[0], v


@exact_kernel
def _residuals(
    first: int,
    stop: int,
    rows: ExactRows,
    variance: Array,
    target: Array,
    x: Array,
    y: Array,
    f: Array,
    v: Array,
) -> None:
    """Part 0 is f, and part 1 is v."""
    indptr, indices, values, shares = rows
    if first == 0:
        for row in range(variance.size):
            y_high, y_low = y[0, row], y[1, row]
            if variance[row] < np.inf:
                for entry in range(indptr[row], indptr[row + 1]):
                    term, lost = times(-values[entry], y_high, y_low)
                    lost += term * shares[entry] if entry < shares.size else 0.0
                    column = indices[entry]
                    f[0, column], carry = _two_sum(f[0, column], term)
                    f[1, column] += carry + lost
        for column in range(f.shape[1]):
            f[0, column] += f[1, column]
    for row in range(variance.size if stop == 2 else 0):
        v[row] = 0.0
        if variance[row] < np.inf:
            high, low = times(variance[row], y[0, row], y[1, row])
            high, carry = _two_sum(high, target[0, row])
            low += carry + target[1, row]
            for entry in range(indptr[row], indptr[row + 1]):
                term, lost = times(-values[entry], x[0, indices[entry]], x[1, indices[entry]])
                high, carry = _two_sum(high, term)
                low += carry + (lost + (term * shares[entry] if entry < shares.size else 0.0))
            v[row] = high + low


@inlined
def _size_bits(value: float) -> np.int64:
    """They rise with the size, and are highest for NaN. Unlike floats, their maximum vectorises."""
    return np.float64(abs(value)).view(np.int64)


@exact_kernel
def advance(vector: Array, step: Array, edges: Array) -> Array:
    """Adds to an extended vector. Returns the largest step and entry between each two edges."""
    peaks = np.zeros((2, edges.size - 1))
    for part in range(edges.size - 1):
        longest = largest = np.int64(0)
        for k in range(unsigned(edges[part]), unsigned(edges[part + 1])):
            high, carry = _two_sum(vector[0, k], step[k])
            vector[0, k], vector[1, k] = _two_sum(high, carry + vector[1, k])
            longest, largest = max(longest, _size_bits(step[k])), max(largest, _size_bits(high))
        is_finite = largest < _size_bits(np.inf)
        peaks[0, part] = np.int64(longest).view(np.float64) if is_finite else np.inf
        peaks[1, part] = np.int64(largest).view(np.float64) if is_finite else np.inf
    return peaks


@summing_kernel
def relative_change(step: Array, x: Array, scales: Array, blocks: Array, floor: float) -> float:
    """As `Model.relative_error`, of scaled vectors. The first block is all of x."""
    worst = least = 0.0
    for start, stop in blocks:
        moved = size = 0.0
        for k in range(unsigned(start), unsigned(stop)):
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
def column_peaks(rows: Rows, first: int, stop: int, size: int) -> Array:
    """Each column's largest entry in these rows."""
    indptr, indices, values = rows
    peaks = np.zeros(size)
    for entry in range(indptr[first], indptr[stop]):
        peaks[indices[entry]] = max(peaks[indices[entry]], abs(values[entry]))
    return peaks


@kernel
def equilibrate(rows: Rows, is_counted: Array, scales: Array) -> None:
    """Improves the columns' scales by Ruiz's method (2001)."""
    indptr, indices, values = rows
    for _ in range(RUIZ_PASSES):
        peaks = np.zeros(scales.size)
        for row in range(is_counted.size):
            if is_counted[row]:
                peak = 0.0
                for entry in range(indptr[row], indptr[row + 1]):
                    peak = max(peak, abs(values[entry]) * scales[indices[entry]])
                for entry in range(indptr[row], indptr[row + 1] if peak else 0):
                    peaks[indices[entry]] = max(peaks[indices[entry]], abs(values[entry]) / peak)
        for k in range(scales.size):
            if peaks[k]:
                scales[k] = np.sqrt(scales[k] / peaks[k])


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
