"""Symmetric sparse matrices as values on one pattern, and what a factor of one offers.

Both triangles are stored, so CSR and CSC are the same arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse

BALL, MAX_RADIUS = 2000, 20
"""How many unknowns, within how many steps, show the dimension of a mesh."""


class Factor(Protocol):
    @property
    def nbytes(self) -> int: ...

    def solve(self, rhs: Array) -> Array:
        """A⁻¹ rhs, for a vector or for columns."""

    def pivots(self) -> Array:
        """Each unknown's pivot, for a definite matrix."""


class Elimination(Protocol):
    """A way to factor the matrices of one pattern."""

    counts: Array
    """The entries in each column of a factor."""
    bytes_per_entry: int

    def factor(self, values: Array) -> Factor | None:
        """The factor of these finite values on the pattern; None if a pivot fails."""


class Pattern:
    """The union of some symmetric patterns and the diagonal, with their values laid out on it."""

    def __init__(self, matrices: Sequence[Sparse]) -> None:
        matrices = [_canonical(matrix) for matrix in matrices]
        identity = sp.eye_array(matrices[0].shape[0], format="csr", dtype=bool)
        union = sum((_marked(matrix, True) for matrix in matrices), identity)
        # A product may round to zero, and be dropped, on one side of the diagonal only.
        mirror = union.T.tocsr()
        self.structure = union if has_same_pattern(union, mirror) else union + mirror
        self._terms = [self._laid_out(matrix) for matrix in matrices]

    def spread(self, matrix: Sparse) -> Array:
        """The matrix's value at each entry of the pattern, which must contain it."""
        places, given = self._laid_out(_canonical(matrix))
        if isinstance(places, slice):
            return given
        values = np.zeros(self.structure.nnz)
        values[places] = given
        return values

    def combine(self, weights: Sequence[float] | Array) -> Sparse:
        """Σ weight × matrix. A weight of zero leaves the pattern whole."""
        total = np.zeros(self.structure.nnz)
        for weight, (places, values) in zip(weights, self._terms, strict=True):
            total[places] += weight * values
        return with_values(self.structure, total)

    def _laid_out(self, matrix: Sparse) -> tuple[Array | slice, Array]:
        """Where in the pattern a matrix's entries lie, and their values."""
        values = np.asarray(matrix.data, dtype=float)
        if has_same_pattern(matrix, self.structure):
            return slice(None), values
        marks = _marked(matrix, np.int8(2)) + self.structure
        if marks.nnz != self.structure.nnz:
            raise ValueError("The matrix has entries outside the analysed pattern.")
        return np.flatnonzero(marks.data == 3), values


def by_unknown(values: Array, order: Array | slice) -> Array:
    """Puts back values that are in the order of elimination."""
    result = np.empty_like(values)
    result[order] = values
    return result


def has_same_pattern(one: Sparse, other: Sparse) -> bool:
    """Arrays that are views of the same memory need no comparing."""
    pairs = (one.indptr, other.indptr), (one.indices, other.indices)
    return all(
        a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b) for a, b in pairs
    )


def grows_as_a_solid(matrices: Sequence[Sparse]) -> bool:
    """Whether twice the steps from one unknown reach over six times as many; on a surface, four."""
    size = matrices[0].shape[0]
    if max(matrix.nnz for matrix in matrices) < 6 * size:
        return False
    is_reached = np.zeros(size, bool)
    front, counts = np.array([size * 382 // 1000]), [0]
    while counts[-1] < BALL or len(counts) % 2 == 0:
        if not front.size or len(counts) > MAX_RADIUS:
            return False
        is_reached[front] = True
        counts.append(counts[-1] + front.size)
        front = np.unique(np.concatenate([matrix[front].indices for matrix in matrices]))
        front = front[~is_reached[front]]
    # A long column reaches everything at once, and yet causes little fill.
    return len(counts) > 6 and counts[-1] > 6 * counts[len(counts) // 2] > counts[-1] / 3


def _canonical(matrix: Sparse) -> Sparse:
    matrix = matrix.T if matrix.format == "csc" else matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def with_values(matrix: Sparse, values: Array) -> Sparse:
    result = sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
    result.has_canonical_format = True
    return result


def _marked(matrix: Sparse, mark: bool | np.int8) -> Sparse:
    return with_values(matrix, np.full(matrix.nnz, mark))
