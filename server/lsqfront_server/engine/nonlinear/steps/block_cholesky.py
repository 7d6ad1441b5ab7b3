"""Sparse Cholesky of JᵀJ in 3 × 3 blocks, for unknowns that come in threes, as poses and points do.

The graph to order is nine times smaller, and each index is read once for 27 multiplications. The
factor is left-looking, and forms each block column of JᵀJ just before it is needed.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.threads import kernel
from lsqfront_server.engine.linalg.factors.cholesky import NotDefinite, minimum_degree_order
from lsqfront_server.engine.linalg.factors.frontal import Tree
from lsqfront_server.engine.linalg.factors.pattern import Pattern
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.normal_equations import Inverse
from lsqfront_server.engine.nonlinear.steps.sparse_gram import by_columns, indices, writable

_LEAST_SHARING = 1.25
"""How many of a triple's unknowns a residual must use, on average, if it uses any."""
_LONGEST_COLUMN = 100
"""Beyond this many blocks in a typical column, a factor that uses BLAS is quicker."""


def block_gram(jacobian: Sparse, memory_bytes: int) -> BlockGram | None:
    """Tries neighbouring unknowns as triples, then the same entry of three equal arrays."""
    rows, size = jacobian.shape
    if size % 3 or 12 * int(np.diff(jacobian.indptr).max()) ** 2 > memory_bytes:
        return None
    for members in np.arange(size).reshape(-1, 3), np.arange(size).reshape(3, -1).T:
        triple_of = np.empty(size, jacobian.indices.dtype)
        triple_of[members] = np.arange(size // 3)[:, None]
        layout = np.ones(jacobian.nnz, bool), triple_of[jacobian.indices], jacobian.indptr.copy()
        touched = sp.csr_array(layout, shape=(rows, size // 3))
        touched.sum_duplicates()
        if jacobian.nnz < _LEAST_SHARING * touched.nnz:
            continue
        graph = Pattern([(touched.T @ touched).tocsr()]).structure
        order = minimum_degree_order(graph)
        counts = Tree(graph, order).counts.astype(float)
        if counts @ counts > _LONGEST_COLUMN * counts.sum() or 160 * counts.sum() > memory_bytes:
            return None
        return BlockGram(jacobian, members, graph, order)
    return None


class BlockGram:
    def __init__(self, jacobian: Sparse, members: Array, graph: Sparse, order: Array) -> None:
        self._members = members[order].astype(np.int64, order="C")
        positions = np.argsort(self._members, axis=None)[jacobian.indices]
        layout = *by_columns(jacobian), jacobian.indptr, *np.divmod(positions, 3)
        self._layout = list(map(indices, layout))
        ordered = graph[order][:, order]
        self._pattern = _factor_pattern(indices(ordered.indptr), indices(ordered.indices))

    def update(self, jacobian: Matrix) -> None:
        self._data = writable(np.asarray(jacobian.data))

    def factor(self, shift: Array) -> Inverse:
        members, (starts, rows, *_) = self._members, self._pattern
        blocks = np.zeros(9 * rows.size)
        if not _factor(self._data, members, shift, *self._layout, *self._pattern, blocks):
            raise NotDefinite

        def inverse(rhs: Array) -> Array:
            answer = np.empty_like(rhs)
            answer[members] = _solve(blocks.reshape(-1, 3, 3), starts, rows, rhs[members])
            return answer

        return inverse


@kernel
def _factor_pattern(graph_starts: Array, neighbours: Array) -> tuple[Array, Array, Array, Array]:
    """The factor by columns, diagonal first, and then by rows without the diagonal.

    Row i holds the paths from its entries up the elimination tree to i. One pass counts them.
    """
    size = graph_starts.size - 1
    starts, row_starts = np.zeros(size + 1, np.uint32), np.zeros(size + 1, np.uint32)
    rows, columns = np.empty(0, np.uint32), np.empty(0, np.uint32)
    parent, seen_by = np.full(size, -1), np.full(size, -1)
    counts = np.zeros(size, np.int64)
    for is_filling in (False, True):
        total = 0
        for row in range(size):
            seen_by[row], counts[row] = row, 1
            if is_filling:
                rows[starts[row]] = row
            for neighbour in neighbours[graph_starts[row] : graph_starts[row + 1]]:
                node = np.int64(neighbour)
                while node < row and seen_by[node] != row:
                    if is_filling:
                        rows[starts[node] + counts[node]], columns[total] = row, node
                    if parent[node] < 0:
                        parent[node] = row
                    seen_by[node] = row
                    counts[node] += 1
                    total += 1
                    node = parent[node]
            row_starts[row + 1] = total
        if not is_filling:
            for column in range(size):
                starts[column + 1] = starts[column] + counts[column]
            rows, columns = np.empty(total + size, np.uint32), np.empty(total, np.uint32)
    return starts, rows, row_starts, columns


@kernel
def _factor(
    data: Array,
    members: Array,
    shift: Array,
    column_starts: Array,
    column_rows: Array,
    column_places: Array,
    residual_starts: Array,
    triple_at: Array,
    lane_at: Array,
    starts: Array,
    rows: Array,
    row_starts: Array,
    columns: Array,
    flat: Array,
) -> bool:
    """Fills in the blocks of L. Those on the diagonal hold the reciprocals of its pivots."""
    blocks = flat.reshape(-1, 3, 3)
    place_of, used = np.empty(len(members), np.uint32), starts.copy()
    for column in range(len(members)):
        first, end = starts[column], starts[column + 1]
        for place in range(first, end):
            place_of[rows[place]] = place
        for lane in range(3):
            unknown = members[column, lane]
            blocks[first, lane, lane] = shift[unknown]
            for entry in range(column_starts[unknown], column_starts[unknown + 1]):
                value, row = data[column_places[entry]], column_rows[entry]
                for other in range(residual_starts[row], residual_starts[row + 1]):
                    if triple_at[other] >= column:
                        blocks[place_of[triple_at[other]], lane_at[other], lane] += (
                            value * data[other]
                        )
        for earlier in columns[row_starts[column] : row_starts[column + 1]]:
            used[earlier] += 1
            at = used[earlier]
            a, b, c = blocks[at, 0, 0], blocks[at, 0, 1], blocks[at, 0, 2]
            d, e, f = blocks[at, 1, 0], blocks[at, 1, 1], blocks[at, 1, 2]
            g, h, i = blocks[at, 2, 0], blocks[at, 2, 1], blocks[at, 2, 2]
            for place in range(at, starts[earlier + 1]):
                to = place_of[rows[place]]
                for k in range(3):
                    p, q, r = blocks[place, k, 0], blocks[place, k, 1], blocks[place, k, 2]
                    blocks[to, k, 0] = blocks[to, k, 0] - p * a - q * b - r * c
                    blocks[to, k, 1] = blocks[to, k, 1] - p * d - q * e - r * f
                    blocks[to, k, 2] = blocks[to, k, 2] - p * g - q * h - r * i
        if not _divide_by_pivot(blocks[first:end].reshape(-1, 3)):
            return False
    return True


@kernel
def _divide_by_pivot(panel: Array) -> bool:
    """Dense Cholesky of the three columns of a panel."""
    for lane in range(3):
        for row in range(lane, len(panel)):
            total = panel[row, lane]
            for before in range(lane):
                total -= panel[row, before] * panel[lane, before]
            if row == lane and not total > 0:
                return False
            panel[row, lane] = 1 / math.sqrt(total) if row == lane else total * panel[lane, lane]
    return True


@kernel
def _solve(blocks: Array, starts: Array, rows: Array, x: Array) -> Array:
    for column in range(len(x)):
        at = starts[column]
        p = x[column, 0] * blocks[at, 0, 0]
        q = (x[column, 1] - blocks[at, 1, 0] * p) * blocks[at, 1, 1]
        r = (x[column, 2] - blocks[at, 2, 0] * p - blocks[at, 2, 1] * q) * blocks[at, 2, 2]
        x[column, 0], x[column, 1], x[column, 2] = p, q, r
        for place in range(at + 1, starts[column + 1]):
            for k in range(3):
                pull = blocks[place, k, 0] * p + blocks[place, k, 1] * q + blocks[place, k, 2] * r
                x[rows[place], k] -= pull
    for column in range(len(x) - 1, -1, -1):
        at = starts[column]
        p, q, r = x[column, 0], x[column, 1], x[column, 2]
        for place in range(at + 1, starts[column + 1]):
            for k in range(3):
                known = x[rows[place], k]
                p -= blocks[place, k, 0] * known
                q -= blocks[place, k, 1] * known
                r -= blocks[place, k, 2] * known
        r *= blocks[at, 2, 2]
        q = (q - blocks[at, 2, 1] * r) * blocks[at, 1, 1]
        p = (p - blocks[at, 1, 0] * q - blocks[at, 2, 0] * r) * blocks[at, 0, 0]
        x[column, 0], x[column, 1], x[column, 2] = p, q, r
    return x
