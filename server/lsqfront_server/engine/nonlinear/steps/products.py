"""JᵀJ on a fixed pattern. SciPy's product would find the pattern anew and drop its zeros."""

from __future__ import annotations

import numba
import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.method import Unsuited


class GramProduct:
    def __init__(self, jacobian: Sparse, memory_bytes: int) -> None:
        size = jacobian.shape[1]
        if 48 * int(np.diff(jacobian.indptr).max()) ** 2 > memory_bytes:
            raise Unsuited("a dense row would fill its factor")
        self._rows = indices(jacobian.indptr), indices(jacobian.indices)
        self._columns = by_columns(jacobian)
        marks = np.ones(jacobian.nnz, bool)
        marked = sp.csr_array((marks, jacobian.indices, jacobian.indptr), shape=jacobian.shape)
        # The conversion from CSC sorts the indices in linear time.
        self.pattern = (marked.T @ marked + sp.eye_array(size, format="csc", dtype=bool)).tocsr()
        self._places = indices(self.pattern.indptr), indices(self.pattern.indices)
        rows = np.repeat(np.arange(size), np.diff(self.pattern.indptr))
        self.diagonal = np.flatnonzero(rows == self.pattern.indices)
        """Where the diagonal lies among the entries."""

    def __call__(self, jacobian: Sparse) -> Sparse:
        values = _gram(writable(jacobian.data), *self._rows, *self._columns, *self._places)
        pattern = self.pattern
        product = sp.csr_array((values, pattern.indices, pattern.indptr), shape=pattern.shape)
        product.has_canonical_format = True
        return product


def by_columns(matrix: Sparse) -> tuple[Array, Array, Array]:
    """Where each column starts, then the row and the place in `data` of each of its entries."""
    places = np.arange(matrix.nnz, dtype=np.uint32)
    columns = sp.csr_array((places, matrix.indices, matrix.indptr), shape=matrix.shape).tocsc()
    return indices(columns.indptr), indices(columns.indices), columns.data


def indices(array: Array) -> Array:
    """Unsigned, which spares the kernels a test for negative indices."""
    return array.astype(np.uint32)


def writable(array: Array) -> Array:
    """Read-only arrays are another type to numba, and would compile a kernel twice."""
    return np.require(array, float, ["C", "W"])


@numba.njit(cache=True, nogil=True)
def _gram(
    data: Array,
    row_starts: Array,
    row_columns: Array,
    column_starts: Array,
    column_rows: Array,
    column_places: Array,
    starts: Array,
    columns: Array,
) -> Array:
    size = starts.size - 1
    values, sums, mirrors = np.empty(columns.size), np.zeros(size), starts.copy()
    for column in range(size):
        for entry in range(column_starts[column], column_starts[column + 1]):
            first = column_places[entry]
            value = data[first]
            for place in range(first, row_starts[column_rows[entry] + 1]):
                sums[row_columns[place]] += value * data[place]
        for place in range(mirrors[column], starts[column + 1]):
            other = columns[place]
            values[place] = values[mirrors[other]] = sums[other]
            mirrors[other] += 1
            sums[other] = 0.0
    return values
