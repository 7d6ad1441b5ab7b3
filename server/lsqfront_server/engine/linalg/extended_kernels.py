"""Double-double products of large matrices, compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import intrinsic

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.linalg import extended
from lsqfront_server.engine.linalg.threads import exact_kernel, inlined, unsigned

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
