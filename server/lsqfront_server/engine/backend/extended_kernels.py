"""Double-double products of large matrices, compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import intrinsic

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import extended
from lsqfront_server.engine.backend.threads import exact_kernel, inlined, unsigned

_two_sum = inlined(extended.two_sum)
_intrinsic: Any = intrinsic  # Its stub counts the typing context as an argument.


def product(
    matrix: Array | Sparse, high: Array, low: Array, transposed: bool
) -> tuple[Array, Array]:
    result = np.zeros((2, matrix.shape[transposed]))
    vectors = frozen(high), frozen(low), result[0], result[1]
    if isinstance(matrix, np.ndarray):
        if matrix.flags.f_contiguous:
            matrix, transposed = matrix.T, not transposed
        (_combine_rows if transposed else _dot_rows)(frozen(matrix), *vectors)
    else:
        _accumulate(
            *map(frozen, (matrix.indptr, matrix.indices, matrix.data)), transposed, *vectors
        )
    return extended.two_sum(*result)


def add(*parts: Any) -> tuple[Array, Array]:
    """Of two pairs of vectors, as their highs and lows. The second low may be empty."""
    return _elementwise(False, parts)


def multiply(*parts: Any) -> tuple[Array, Array]:
    """As `add`. The second pair may be one number."""
    return _elementwise(True, parts)


def _elementwise(is_product: bool, parts: tuple[Any, ...]) -> tuple[Array, Array]:
    high, low = np.empty(parts[0].size), np.empty(parts[0].size)
    _combine(is_product, tuple(frozen(np.asarray(part, float)) for part in parts), high, low)
    return high, low


def frozen(array: Array) -> Array:
    """A read-only view, so that one compiled signature serves every caller."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@_intrinsic
def _fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, rounded once."""
    return a(a, b, c), lambda _, builder, __, arguments: builder.fma(*arguments)


@inlined
def times(factor: float, high: float, low: float) -> tuple[float, float]:
    """factor × (high + low) rounded, and nearly all that the rounding lost."""
    rounded = factor * high
    return rounded, _fused(factor, low, _fused(factor, high, -rounded))


@exact_kernel
def _combine(is_product: bool, parts: tuple[Array, ...], sums: Array, losses: Array) -> None:
    high, low, other_high, other_low = parts
    for k in range(high.size):
        place = k if other_high.size > 1 else 0
        rest = other_low[place] if other_low.size else 0.0
        if is_product:
            total, lost = times(other_high[place], high[k], low[k])
            lost += high[k] * rest
        else:
            total, lost = _two_sum(high[k], other_high[place])
            lost = lost + rest + low[k]
        sums[k], losses[k] = _two_sum(total, lost)


@exact_kernel
def _accumulate(
    indptr: Array,
    indices: Array,
    values: Array,
    transposed: bool,
    high: Array,
    low: Array,
    sums: Array,
    losses: Array,
) -> None:
    for row in range(indptr.size - 1):
        for entry in range(unsigned(indptr[row]), unsigned(indptr[row + 1])):
            into, source = unsigned(row), unsigned(indices[entry])
            if transposed:
                into, source = source, into
            term, lost = times(values[entry], high[source], low[source])
            sums[into], carry = _two_sum(sums[into], term)
            losses[into] += carry + lost


@exact_kernel
def _combine_rows(matrix: Array, high: Array, low: Array, sums: Array, losses: Array) -> None:
    for row in range(matrix.shape[0]):
        values, leading, rest = matrix[row], high[row], low[row]
        for k in range(values.size):
            term, lost = times(values[k], leading, rest)
            sums[k], carry = _two_sum(sums[k], term)
            losses[k] += carry + lost


@exact_kernel
def _dot_rows(matrix: Array, high: Array, low: Array, sums: Array, losses: Array) -> None:
    """Each row is summed in many lanes, since one exact sum cannot be vectorised."""
    width = matrix.shape[1]
    lanes = min(16 * (1 + width // 256), 64, width)
    partial, missed = np.zeros(lanes), np.zeros(lanes)
    for row in range(matrix.shape[0]):
        for first in range(0, width, lanes):
            for lane in range(unsigned(min(lanes, width - first))):
                k = unsigned(first) + lane
                term, lost = times(matrix[row, k], high[k], low[k])
                partial[lane], carry = _two_sum(partial[lane], term)
                missed[lane] += carry + lost
        total, rest = 0.0, 0.0
        for lane in range(lanes):
            total, carry = _two_sum(total, partial[lane])
            rest += carry + missed[lane]
            partial[lane] = missed[lane] = 0.0
        sums[row], losses[row] = total, rest
