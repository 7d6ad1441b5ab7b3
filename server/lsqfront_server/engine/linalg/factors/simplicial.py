"""LDLᵀ without pivoting, a row at a time (Davis, 2005), for quasi-definite matrices.

It is the algorithm that CHOLMOD uses for these, in runs of rows so that Ctrl-C gets through.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel, summing_kernel, unsigned
from lsqfront_server.engine.linalg.factors.frontal import Tree
from lsqfront_server.engine.linalg.factors.pattern import by_unknown

PRODUCTS_AT_ONCE = 10**8


class Simplicial:
    bytes_per_entry = 14

    def __init__(self, tree: Tree) -> None:
        self._tree, self.counts = tree, tree.counts

    def factor(self, values: Array) -> SimplicialFactor | None:
        tree, size = self._tree, self.counts.size
        place = by_unknown(np.arange(size, dtype=np.uint32), tree.order)
        matrix = *tree.pattern, np.require(values, requirements=["C", "W"]), tree.order, place
        starts = np.append(0, np.cumsum(self.counts - 1))
        lower = starts, np.empty(starts[-1], np.uint32), np.empty(starts[-1]), np.empty(size)
        work = starts.copy(), np.full(size, -1), np.empty(size, np.int64), np.zeros(size)
        row = 0
        while 0 <= row < size:
            row = _factor_rows(row, matrix, tree.parent, lower, work)
        return None if row < 0 else SimplicialFactor(tree.order, lower)


class SimplicialFactor:
    def __init__(self, order: Array, lower: tuple[Array, ...]) -> None:
        self._order, self._lower = order, lower
        self.nbytes = sum(part.nbytes for part in lower)

    def solve(self, rhs: Array) -> Array:
        columns = np.array(rhs[self._order].T, float, order="C", ndmin=2)
        for column in columns:
            _solve(*self._lower, column)
        return by_unknown(columns.T.reshape(rhs.shape), self._order)

    def pivots(self) -> Array:
        return by_unknown(self._lower[-1], self._order)


@kernel
def _factor_rows(
    first: int,
    matrix: tuple[Array, ...],
    parent: Array,
    lower: tuple[Array, ...],
    work: tuple[Array, ...],
) -> int:
    """Factors some rows from `first` on, and returns the next; or −1 at a pivot that fails."""
    indptr, indices, values, order, place = matrix
    starts, rows, entries, pivots = lower
    ends, marks, stack, y = work
    size, row, products = order.size, first, 0
    while row < size and products < PRODUCTS_AT_ONCE:
        # The row's pattern is the paths from its entries up the tree.
        top, marks[row] = size, row
        for entry in range(indptr[order[row]], indptr[order[row] + 1]):
            node, length = np.int64(place[indices[entry]]), 0
            if node <= row:
                y[node] = values[entry]
                while marks[node] != row:
                    stack[length], marks[node] = node, row
                    node, length = parent[node], length + 1
                for k in range(length - 1, -1, -1):
                    top -= 1
                    stack[top] = stack[k]
        pivot, y[row] = y[row], 0.0
        for k in range(top, size):
            node = stack[k]
            value, y[node], end = y[node], 0.0, ends[node]
            for at in range(unsigned(starts[node]), unsigned(end)):
                y[rows[at]] -= entries[at] * value
            rows[end], entries[end], ends[node] = row, value / pivots[node], end + 1
            pivot -= entries[end] * value
            products += end - starts[node] + 10
        if not 0 < abs(pivot) < np.inf:
            return -1
        pivots[row] = pivot
        row += 1
    return row


@summing_kernel
def _solve(starts: Array, rows: Array, entries: Array, pivots: Array, x: Array) -> None:
    for column in range(x.size):
        value = x[column]
        for at in range(unsigned(starts[column]), unsigned(starts[column + 1])):
            x[rows[at]] -= entries[at] * value
    for column in range(x.size - 1, -1, -1):
        total = 0.0
        for at in range(unsigned(starts[column]), unsigned(starts[column + 1])):
            total += entries[at] * x[rows[at]]
        x[column] = x[column] / pivots[column] - total
