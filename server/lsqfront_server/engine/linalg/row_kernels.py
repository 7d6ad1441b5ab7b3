"""AᵀW(Ax − b) for a big CSR matrix, in one pass over its rows and on several cores."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba import types

from lsqfront.arrays import Array, Sparse

THREADS = min(os.cpu_count() or 1, 4)
"""Memory bandwidth runs out beyond a few."""

_VALUES = types.Array(types.float64, 1, "C", readonly=True)
_INDICES = types.Array(types.uint32, 1, "C", readonly=True)
_NONE = np.empty(0)
_helpers = ThreadPoolExecutor(THREADS, "rows")


@numba.njit(
    types.float64(_INDICES, _INDICES, *[_VALUES] * 4, types.float64[::1]),
    cache=True,
    nogil=True,
    fastmath={"reassoc", "contract"},
)
def _add_rows(
    pointers: Array, columns: Array, values: Array, weights: Array, b: Array, x: Array, out: Array
) -> float:
    cost = 0.0
    for row in range(pointers.size - 1):
        cells = columns[pointers[row] : pointers[row + 1]]
        entries = values[pointers[row] : pointers[row + 1]]
        image = 0.0
        for k in range(cells.size):
            image += entries[k] * x[cells[k]]
        misfit = image - b[row] if b.size else image
        pull = weights[row] * misfit if weights.size else misfit
        cost += pull * misfit
        for k in range(cells.size):
            out[cells[k]] += pull * entries[k]
    return cost


class RowPass:
    """Each row is read once from memory, then used for both of its products."""

    def __init__(self, matrix: Sparse, row_weights: Array | None) -> None:
        self._pointers = matrix.indptr.astype(np.uint32)
        self._columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        self._values = matrix.data
        self._weights = _NONE if row_weights is None else row_weights.astype(float)
        cuts = np.searchsorted(matrix.indptr, np.linspace(0, matrix.nnz, THREADS + 1)[1:-1])
        self._shares = list(zip([0, *cuts], [*cuts, matrix.shape[0]], strict=True))

    def __call__(self, x: Array, target: Array | None) -> tuple[Array, float]:
        """AᵀW(Ax − b), and the cost."""
        x = np.ascontiguousarray(x)
        b = _NONE if target is None else np.ascontiguousarray(target)

        def work(first: int, stop: int) -> tuple[Array, float]:
            out, rows = np.zeros(x.size), slice(first, stop)
            matrix = self._pointers[first : stop + 1], self._columns, self._values
            return out, _add_rows(*matrix, self._weights[rows], b[rows], x, out)

        others = [_helpers.submit(work, *share) for share in self._shares[1:]]
        total, cost = work(*self._shares[0])
        for other in others:
            part, part_cost = other.result()
            total += part
            cost += part_cost
        return total, cost
