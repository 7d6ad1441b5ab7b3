"""The normal equations by a Schur complement, for many small blocks coupled by a few unknowns.

Where no residual involves two of the blocks, their part V of JᵀJ = [[V, W], [Wᵀ, U]] is block
diagonal. With V = LLᵀ and Z = L⁻¹W, only the small dense U − ZᵀZ is left to factor. Points seen
by shared cameras have this form, and so have curves fitted with shared parameters.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.threads import kernel
from lsqfront_server.engine.linalg.factors.cholesky import NotDefinite
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.normal_equations import Inverse, dense_inverse
from lsqfront_server.engine.nonlinear.steps.sparse_gram import Columns, indices, writable

_WIDEST_BLOCK = 12
"""A camera has up to about this many parameters."""
_MOST_KEPT = 4000
"""Unknowns in the dense complement, whose factor then takes about a second."""
_DENSE_ADVANTAGE = 2000
"""Dense flops for each Jacobian entry that take no longer than a sparse factor would."""


def schur_gram(jacobian: Sparse, columns: Columns, memory_bytes: int) -> SchurGram | None:
    """None where the pattern leaves too many unknowns after its independent blocks."""
    firsts, widths = _independent_blocks(columns[0], columns[1], jacobian.shape[0])
    kept = jacobian.shape[1] - int(widths.sum())
    if kept > _MOST_KEPT or kept**3 / 3 > _DENSE_ADVANTAGE * jacobian.nnz:
        return None
    if 24 * kept * (kept + min(jacobian.nnz, jacobian.shape[1])) > memory_bytes:
        return None
    return SchurGram(jacobian, columns, firsts, widths)


class SchurGram:
    def __init__(self, jacobian: Sparse, columns: Columns, firsts: Array, widths: Array) -> None:
        leads = np.repeat(np.cumsum(widths) - widths, widths)
        depths = np.arange(leads.size) - leads
        self._gone = np.repeat(firsts, widths) + depths
        is_kept = np.ones(jacobian.shape[1], bool)
        is_kept[self._gone] = False
        self._kept = np.flatnonzero(is_kept)
        places = np.arange(jacobian.nnz, dtype=np.uint32)
        rest = sp.csr_array((places, jacobian.indices, jacobian.indptr), jacobian.shape)
        rest = rest[:, self._kept]
        self._rest, self._rest_places = (indices(rest.indptr), indices(rest.indices)), rest.data
        self._blocks = indices(firsts), indices(widths), *columns
        starts, reached = _reached(*self._blocks[:4], *self._rest, self._kept.size)
        self._coupling = reached.view(np.int32), starts.view(np.int32)
        triangle_starts = np.concatenate([[0], np.cumsum(depths + 1)])
        triangle = np.arange(triangle_starts[-1]) - np.repeat(
            triangle_starts[:-1] - leads, depths + 1
        )
        self._triangles = triangle, triangle_starts

    def update(self, jacobian: Matrix) -> None:
        self._data = writable(np.asarray(jacobian.data))
        self._rest_data = self._data[self._rest_places]

    def factor(self, shift: Array) -> Inverse:
        gone, kept = self._gone, self._kept
        reduced = np.zeros((kept.size, kept.size))
        coupled, triangular = np.empty(self._coupling[0].size), np.empty(self._triangles[0].size)
        reached, starts = (part.view(np.uint32) for part in self._coupling)
        _add_gram(self._rest_data, *self._rest, reduced)
        given = (self._data, *self._blocks, self._rest_data, *self._rest, starts, reached)
        if not _eliminate(*given, shift, reduced, coupled, triangular):
            raise NotDefinite
        coupling = sp.csr_array((coupled, *self._coupling), shape=(gone.size, kept.size))
        whitening = sp.csr_array((triangular, *self._triangles), shape=(gone.size, gone.size))
        reduced_inverse = dense_inverse(reduced, shift[kept])

        def inverse(rhs: Array) -> Array:
            answer, whitened = np.empty_like(rhs), whitening @ rhs[gone]
            answer[kept] = shared = reduced_inverse(rhs[kept] - whitened @ coupling)
            answer[gone] = (whitened - coupling @ shared) @ whitening
            return answer

        return inverse


@kernel
def _independent_blocks(starts: Array, rows: Array, row_count: int) -> tuple[Array, Array]:
    """Runs of columns with the same rows, no two sharing a row, chosen shortest first."""
    size = starts.size - 1
    widths, first = np.zeros(size, np.int64), 0
    lengths = starts[1:] - starts[:-1]
    for column in range(size):
        is_same = lengths[column] == lengths[first] and widths[first] < _WIDEST_BLOCK
        for entry in range(lengths[column]):
            is_same = is_same and rows[starts[column] + entry] == rows[starts[first] + entry]
        first = first if is_same else column
        widths[first] += 1
    is_taken = np.zeros(row_count, np.bool_)
    for column in np.argsort(lengths, kind="mergesort"):
        own = rows[starts[column] : starts[column + 1]]
        for row in own:
            if is_taken[row]:
                widths[column] = 0
        if widths[column]:
            for row in own:
                is_taken[row] = True
    firsts = np.flatnonzero(widths)
    return firsts, widths[firsts]


@kernel
def _reached(
    firsts: Array,
    widths: Array,
    column_starts: Array,
    column_rows: Array,
    rest_starts: Array,
    rest_columns: Array,
    kept: int,
) -> tuple[Array, Array]:
    """The CSR pattern of Z: for each eliminated unknown, the kept ones that share its rows."""
    starts = np.zeros(widths.sum() + 1, np.uint32)
    reached = np.empty(rest_columns.size * widths.max(), np.uint32)
    seen_by, line, end = np.full(kept, -1), 0, 0
    for block, first in enumerate(firsts):
        begin = end
        for row in column_rows[column_starts[first] : column_starts[first + 1]]:
            for column in rest_columns[rest_starts[row] : rest_starts[row + 1]]:
                if seen_by[column] != block:
                    seen_by[column] = block
                    place = end
                    while place > begin and reached[place - 1] > column:
                        reached[place] = reached[place - 1]
                        place -= 1
                    reached[place] = column
                    end += 1
        count = end - begin
        for depth in range(widths[block]):
            for place in range(count):
                reached[begin + depth * count + place] = reached[begin + place]
            line += 1
            starts[line] = end = begin + (depth + 1) * count
    return starts, reached[:end].copy()


@kernel
def _add_gram(data: Array, starts: Array, columns: Array, total: Array) -> None:
    for row in range(starts.size - 1):
        end = starts[row + 1]
        for first in range(starts[row], end):
            line, value = total[columns[first]], data[first]
            for place in range(first, end):
                line[columns[place]] += value * data[place]


@kernel
def _eliminate(
    data: Array,
    firsts: Array,
    widths: Array,
    column_starts: Array,
    column_rows: Array,
    column_places: Array,
    rest_data: Array,
    rest_starts: Array,
    rest_columns: Array,
    starts: Array,
    reached: Array,
    shift: Array,
    reduced: Array,
    coupled: Array,
    triangular: Array,
) -> bool:
    """Fills in Z and L⁻¹, and takes ZᵀZ from the upper triangle of `reduced`."""
    square = np.empty((_WIDEST_BLOCK, _WIDEST_BLOCK))
    sums = np.zeros((_WIDEST_BLOCK, len(reduced)))
    line, filled = 0, 0
    for block, first in enumerate(firsts):
        width: int = widths[block]
        entries = range(column_starts[first], column_starts[first + 1])
        for a in range(width):
            for b in range(a + 1):
                total = shift[first + a] if a == b else 0.0
                for entry in entries:
                    total += data[column_places[entry] + a] * data[column_places[entry] + b]
                square[a, b] = total
        if not _invert_factor(square, width):
            return False
        begin, count = np.int64(starts[line]), np.int64(starts[line + 1]) - starts[line]
        columns = reached[begin : begin + count]
        for a in range(width):
            for entry in entries:
                whitened, row = 0.0, column_rows[entry]
                for b in range(a + 1):
                    whitened += square[a, b] * data[column_places[entry] + b]
                for place in range(rest_starts[row], rest_starts[row + 1]):
                    sums[a, rest_columns[place]] += whitened * rest_data[place]
            for place in range(count):
                coupled[begin + a * count + place] = sums[a, columns[place]]
                sums[a, columns[place]] = 0.0
            for b in range(a + 1):
                triangular[filled] = square[a, b]
                filled += 1
        _subtract_gram(coupled[begin : begin + width * count], width, columns, reduced)
        line += width
    return True


@kernel
def _invert_factor(square: Array, width: int) -> bool:
    """Replaces a lower triangle by the inverse of its Cholesky factor."""
    for a in range(width):
        for b in range(a + 1):
            total = square[a, b]
            for c in range(b):
                total -= square[a, c] * square[b, c]
            if a == b and not total > 0:
                return False
            square[a, b] = 1 / math.sqrt(total) if a == b else total * square[b, b]
    for a in range(width):
        for b in range(a):
            total = 0.0
            for c in range(b, a):
                total += square[a, c] * square[c, b]
            square[a, b] = -total * square[a, a]
    return True


@kernel
def _subtract_gram(rows: Array, width: int, columns: Array, total: Array) -> None:
    """Three rows at a pass, since the scattered writes cost more than the arithmetic."""
    count = columns.size
    for a in range(0, width, 3):
        one = rows[a * count :]
        two = rows[min(a + 1, width - 1) * count :]
        three = rows[min(a + 2, width - 1) * count :]
        for i in range(np.uint64(count)):
            line = total[columns[i]]
            p, q, r = one[i], two[i] * (a + 1 < width), three[i] * (a + 2 < width)
            for j in range(i, np.uint64(count)):
                line[columns[j]] -= p * one[j] + q * two[j] + r * three[j]
