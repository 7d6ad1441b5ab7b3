"""Σ λAᵀW(b − Ax), the residual of the normal equations, in extended precision.

It is double-double arithmetic, compiled for large matrices. A tall dense matrix can do without the
compiler, which takes longer to load than such a fit does: A and the vector are cut into slices of
about 20 bits, whose products BLAS adds up exactly (Ozaki, Ogita, Oishi and Rump, 2012).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.backend.extended import Pair, product, two_sum
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model

_BLOCK_ENTRIES = 30_000
"""A matrix is sliced a block of rows at a time, so that the slices stay in cache."""


class Gradient(NamedTuple):
    descent: Array
    """Σ λAᵀW(b − Ax), which points downhill."""
    residual_error: float = 0.0
    """A bound on the rounding error of √(λW)(b − Ax), in norm."""
    entry_errors: Array | float = 0.0
    """Bounds on what the products with Aᵀ added to each entry."""


def extended_gradient(
    model: Model, weights: Array, targets: Sequence[Array | None] | None, x: Pair, slices: int = 0
) -> Gradient:
    """`targets` holds each term's b; None is zero. Double-double errors count as none.

    With `slices`, dense matrices go through BLAS, and each slice adds about six digits.
    """
    given = zip(weights, model.terms, targets or [None] * len(weights), strict=True)
    terms = [term for term in given if term[0]]
    shares, residual_error, entry_errors = [], 0.0, np.zeros(model.size)
    for weight, part, target in terms:
        if slices and part.is_dense:
            share, in_residual, in_entries = _by_slices(part, target, x, slices)
            residual_error += math.sqrt(weight) * in_residual
            entry_errors += weight * in_entries
        elif isinstance(part.operator, Identity):
            share = _weighted_misfit(x, target, part, slice(None))
        else:
            misfit = _weighted_misfit(product(part.dense_or_csr(), x), target, part, slice(None))
            share = product(part.dense_or_csr(), misfit, transposed=True)
        shares.append(share if weight == 1 else share * Pair.of(np.array(weight)))
    return Gradient(-sum(shares[1:], shares[0]).high, residual_error, entry_errors)


def _weighted_misfit(
    image: Pair, target: Array | None, part: WeightedOperator, rows: slice
) -> Pair:
    misfit = image if target is None else image + -target[rows]
    if part.row_weights is None:
        return misfit
    return misfit * Pair.of(part.row_weights[rows].astype(float))


def _by_slices(
    part: WeightedOperator, target: Array | None, x: Pair, count: int
) -> tuple[Pair, float, Array]:
    """AᵀW(Ax − b), with the two error bounds of a `Gradient`."""
    matrix, size = part.dense(), x.high.size
    height = max(min(_BLOCK_ENTRIES // size, len(matrix)), 1)
    # A sum of products of two slices must fit in 53 bits, with one to spare.
    bits = (52 - max(height, size).bit_length()) // 2
    # Only the products of what the slices leave are rounded. A sum of n errs by up to n^1.5 times.
    roundoff = EPS * max(2.0 ** (-bits * count), EPS)
    total, residual_error, entry_errors = Pair.of(np.zeros(size)), 0.0, np.zeros(size)
    for first in range(0, len(matrix), height):
        rows = slice(first, first + height)
        block = np.ascontiguousarray(matrix[rows].T)  # NumPy is slow along short rows.
        peaks = _power_above(np.maximum(block.max(axis=1), -block.min(axis=1)))
        columns = _sliced(block, peaks[:, None], bits, count)
        largest_term = _power_above((np.abs(x.high) * peaks).max())
        image = _sliced_product([c.T for c in columns], x, largest_term / peaks, bits)
        misfit = _weighted_misfit(image, target, part, rows)
        largest_misfit = _power_above(np.abs(misfit.high).max())
        total += _sliced_product(columns, misfit, largest_misfit, bits)
        weight = height if part.row_weights is None else part.row_weights[rows].sum()
        residual_error = math.hypot(residual_error, largest_term * math.sqrt(weight))
        entry_errors = np.hypot(entry_errors, largest_misfit * peaks)
    return total, roundoff * size**1.5 * residual_error, roundoff * height**1.5 * entry_errors


def _sliced_product(matrix: list[Array], vector: Pair, bound: Array, bits: int) -> Pair:
    """Slice i of the matrix times slice j of the vector is exact, and has the unit of i + j."""
    count = len(matrix) - 1
    pieces = _sliced(vector.high, bound, bits, count)
    tail, low = vector.low, np.zeros(len(matrix[0]))
    for block, piece in zip(matrix, reversed(pieces), strict=True):
        tail = tail + piece
        low += block @ tail
    high = matrix[0] @ pieces[0]
    for level in range(1, count):
        high, lost = two_sum(high, sum(matrix[i] @ pieces[level - i] for i in range(level + 1)))
        low += lost
    return Pair(*two_sum(high, low))


def _sliced(values: Array, bound: Array, bits: int, count: int) -> list[Array]:
    """`count` slices of `bits` each, from the power of two `bound` down; and last what is left."""
    slices = []
    for level in range(1, count + 1):
        shift = 1.5 * 2.0 ** (52 - bits * level) * bound  # Adding it rounds off the lower bits.
        leading = values + shift
        leading -= shift
        slices.append(leading)
        values = values - leading
    return [*slices, values]


def _power_above(values: Array | float) -> Array:
    """For zero, it is negligible and yet safe to divide by."""
    return np.asarray(np.ldexp(1.0, np.frexp(values + 1e-150)[1]))
