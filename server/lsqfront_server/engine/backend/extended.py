"""Double-double arithmetic: about 32 digits from pairs of float64, on every platform.

Sums and products follow Dekker (1971); long sums follow Rump, Ogita and Oishi (2008).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse

_COMPILED_FROM, _DENSE_COMPILED_FROM = 50_000, 200_000
"""Entries from which a compiled loop repays loading it: sparse or in a vector, and dense."""
_CHUNK = 12_000
"""Dense entries handled at a time, so that the temporaries stay in cache."""


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b rounded, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def two_product(a: Any, b: Any) -> tuple[Any, Any]:
    """a × b rounded, and what the rounding lost."""
    a_high, b_high = a * 134217729.0, b * 134217729.0
    a_high -= a_high - a
    b_high -= b_high - b
    a_low, b_low = a - a_high, b - b_high
    rounded = a * b
    lost = a_high * b_high
    lost -= rounded
    lost += a_high * b_low
    lost += a_low * b_high
    lost += a_low * b_low
    return rounded, lost


@dataclass(frozen=True)
class Pair:
    """The numbers high + low, where `high` is that sum rounded."""

    high: Array
    low: Array

    @staticmethod
    def of(values: Array) -> Pair:
        return Pair(values, np.zeros(values.shape))

    @staticmethod
    def joined(*pairs: Pair) -> Pair:
        return Pair(np.concatenate([p.high for p in pairs]), np.concatenate([p.low for p in pairs]))

    def __getitem__(self, index: Any) -> Pair:
        return Pair(self.high[index], self.low[index])

    def __add__(self, other: Pair | Array | float) -> Pair:
        high, low = (other.high, other.low) if isinstance(other, Pair) else (other, np.zeros(0))
        if _is_long(self.high) and np.shape(high) == self.high.shape:
            from lsqfront_server.engine.backend.extended_kernels import add

            return Pair(*add(self.high, self.low, high, low))
        total, lost = two_sum(self.high, high)
        if isinstance(other, Pair):
            lost += low
        return Pair(*two_sum(total, lost + self.low))

    def __sub__(self, other: Pair) -> Pair:
        return self + Pair(-other.high, -other.low)

    def __mul__(self, other: Pair) -> Pair:
        if _is_long(self.high) and other.high.shape in ((), self.high.shape):
            from lsqfront_server.engine.backend.extended_kernels import multiply

            return Pair(*multiply(self.high, self.low, other.high, other.low))
        rounded, lost = two_product(self.high, other.high)
        return Pair(*two_sum(rounded, lost + self.high * other.low + self.low * other.high))

    def shifted(self, exponents: Any) -> Pair:
        """Times 2 to these powers, which is exact."""
        return Pair(np.ldexp(self.high, exponents), np.ldexp(self.low, exponents))


def product(matrix: Array | Sparse, x: Pair, transposed: bool = False) -> Pair:
    """A x or Aᵀ x for a dense or CSR matrix, erring by about 1e-32 |A| |x|."""
    size = matrix.shape[transposed]
    if not x.high.any():
        return Pair.of(np.zeros(size))
    is_dense = isinstance(matrix, np.ndarray)
    if matrix.size >= (_DENSE_COMPILED_FROM if is_dense else _COMPILED_FROM):
        from lsqfront_server.engine.backend import extended_kernels

        return Pair(*extended_kernels.product(matrix, x.high, x.low, transposed))
    high, low = (_dense_product if is_dense else _sparse_product)(matrix, x.high, transposed)
    return Pair(*two_sum(high, low + (matrix.T if transposed else matrix) @ x.low))


def _is_long(values: Array) -> bool:
    return np.ndim(values) == 1 and values.size >= _COMPILED_FROM


def _split_for_sum(terms: Array, lost: Array, magnitude: Array) -> Array:
    """The leading bits of the terms, which add up exactly. The rest is added to `lost`."""
    leading = terms + 4 * magnitude
    leading -= 4 * magnitude
    terms -= leading
    lost += terms
    return leading


def _dense_product(matrix: Array, x: Array, transposed: bool) -> tuple[Array, Array]:
    high, low = np.zeros((2, matrix.shape[transposed]))
    step = max(_CHUNK // max(matrix.shape[1], 1), 8)
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        block = matrix[rows]
        terms, lost = two_product(block, x[rows, None] if transposed else x)
        ones = np.ones(block.shape[not transposed])
        if transposed:
            leading = _split_for_sum(terms, lost, ones @ np.abs(terms))
            high, carry = two_sum(high, ones @ leading)
            low += carry + ones @ lost
        else:
            high[rows] = _split_for_sum(terms, lost, (np.abs(terms) @ ones)[:, None]) @ ones
            low[rows] = lost @ ones
    return high, low


def _sparse_product(matrix: Sparse, x: Array, transposed: bool) -> tuple[Array, Array]:
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    into, source = (matrix.indices, rows) if transposed else (rows, matrix.indices)
    size = matrix.shape[transposed]
    terms, lost = two_product(matrix.data, x[source])
    leading = _split_for_sum(terms, lost, np.bincount(into, np.abs(terms), size)[into])
    return np.bincount(into, leading, size), np.bincount(into, lost, size)
