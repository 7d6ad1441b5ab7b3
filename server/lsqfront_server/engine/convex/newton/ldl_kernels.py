"""A left-looking sparse LDLᵀ factor, in float64 or in double-double arithmetic.

Its nodes are the unknowns and the `kept` rows. Every other row is condensed into the normal
equations as the factor is made. A number is a pair of floats, and an array of them has one
column for float64 or two.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import two_sum
from lsqfront_server.engine.backend.extended_kernels import times
from lsqfront_server.engine.backend.threads import exact_kernel, inlined, kernel
from lsqfront_server.engine.convex.row_kernels import Rows

Number: TypeAlias = tuple[float, float]
Graph: TypeAlias = tuple[Array, Array, Array, Array, Array]
"""Each column's run of entries, their rows and places in R; each row's node or 0; the kept rows."""
Shape: TypeAlias = tuple[Array, Array, Array, Array]
"""The nodes in order, each node's place in that, and the factor's `indptr` and `indices`."""
Width: TypeAlias = tuple[int, ...]
"""One or two zeros. A tuple's length is known to the compiler, which so makes both versions."""

CANCELLED = 1e-14
"""For each float of a number: a pivot this far below what was summed in it is rounding."""
RAISED = 1e3
"""Such a pivot is put this far above rounding, so that its column cannot grow."""

_two_sum = inlined(two_sum)


@inlined
def _load(array: Array, index: int, width: Width) -> Number:
    if len(width) == 1:
        return array[index], 0.0
    return array[2 * index], array[2 * index + 1]


@inlined
def _store(array: Array, index: int, number: Number, width: Width) -> None:
    array[len(width) * index] = number[0]
    if len(width) > 1:
        array[2 * index + 1] = number[1]


@exact_kernel
def _plus_product(total: Number, left: Number, right: Number, width: Width) -> Number:
    if len(width) == 1:
        return total[0] + left[0] * right[0], 0.0
    term, lost = times(left[0], right[0], right[1])
    high, low = _two_sum(total[0], term)
    low += total[1] + (lost + left[1] * right[0])
    rounded = high + low
    return rounded, low - (rounded - high)


@exact_kernel
def _product(left: Number, right: Number, width: Width) -> Number:
    if len(width) == 1:
        return left[0] * right[0], 0.0
    term, lost = times(left[0], right[0], right[1])
    return term, lost + left[1] * right[0]


@exact_kernel
def _reciprocal(number: Number, width: Width) -> Number:
    rough = 1 / number[0]
    if len(width) == 1:
        return rough, 0.0
    return rough, rough * _plus_product((1.0, 0.0), (-rough, 0.0), number, width)[0]


@inlined
def _add_product(array: Array, index: int, left: Number, right: Number, width: Width) -> None:
    _store(array, index, _plus_product(_load(array, index, width), left, right, width), width)


@inlined
def _run(starts: Array, node: int) -> tuple[int, int]:
    """An unknown's places among the columns' entries; one turn for a kept row."""
    first, stop = 0, 1
    if node < starts.size - 1:
        first, stop = starts[node], starts[node + 1]
    return first, stop


@inlined
def _row(graph: Graph, node: int, place: int) -> int:
    size = graph[0].size - 1
    if node < size:
        return graph[1][place]
    return graph[4][node - size]


@kernel
def by_columns(rows: Rows, size: int) -> tuple[Array, Array, Array]:
    indptr, indices, _ = rows
    starts = np.zeros(size + 2, np.uint32)
    for column in indices:
        starts[column + 2] += 1
    for column in range(size):
        starts[column + 2] += starts[column + 1]
    owners, entries = np.empty(indices.size, np.uint32), np.empty(indices.size, np.uint32)
    for row in range(indptr.size - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            place = starts[indices[entry] + 1]
            owners[place], entries[place] = row, entry
            starts[indices[entry] + 1] = place + 1
    return starts[: size + 1], owners, entries


@kernel
def pattern(rows: Rows, graph: Graph, most: int) -> tuple[Array, Array, int]:
    """Each node's neighbours and itself, at `most` in all; and the unknowns' bandwidth."""
    indptr, indices, _ = rows
    starts, _, _, nodes, kept = graph
    size = starts.size - 1
    edges, found = np.zeros(size + kept.size + 1, np.int32), np.empty(most, np.int32)
    marks, count, bandwidth = np.full(size + kept.size, -1, np.int32), 0, 0
    for node in range(marks.size):
        found[count], marks[node] = node, node
        count += 1
        first, stop = _run(starts, node)
        for place in range(first, stop):
            row = _row(graph, node, place)
            if node < size and nodes[row]:
                if marks[nodes[row]] != node:
                    found[count], marks[nodes[row]] = nodes[row], node
                    count += 1
                continue
            for entry in range(indptr[row], indptr[row + 1]):
                other = np.int64(indices[entry])
                if marks[other] != node:
                    found[count], marks[other] = other, node
                    count += 1
                    bandwidth = max(bandwidth, int(other) - node)
        edges[node + 1] = count
    return edges, found[:count], bandwidth


@exact_kernel
def factorize(
    rows: Rows,
    graph: Graph,
    shape: Shape,
    variance: Array,
    floors: tuple[float, float],
    width: Width,
) -> tuple[Array, Array, Array]:
    """L, the reciprocals of D, and each row's weight. The floors are for pivots and variances."""
    indptr, indices, values = rows
    starts, _, entries, nodes, kept = graph
    order, place, column_starts, below = shape
    size, count = starts.size - 1, order.size
    weights = np.empty(variance.size)
    for row in range(variance.size):
        weights[row] = 1 / (variance[row] + floors[1] * (variance[row] == 0))
    L, work = np.empty(len(width) * below.size), np.zeros(len(width) * count)
    pivots, inverses = np.empty(len(width) * count), np.empty(len(width) * count)
    # Each finished column waits in the list of the next row in which it has an entry.
    heads, links = np.full(count, -1, np.int32), np.empty(count, np.int32)
    cursors = column_starts.copy()
    for k in range(count):
        node = order[k]
        first, stop = _run(starts, node)
        for at in range(first, stop):
            row = _row(graph, node, at)
            if not weights[row]:
                continue
            factor = (1.0, 0.0)
            if node >= size:
                _store(work, k, (-variance[row], 0.0), width)
            elif not nodes[row]:
                factor = _product((weights[row], 0.0), (values[entries[at]], 0.0), width)
            else:
                if place[nodes[row]] > k:
                    _add_product(work, place[nodes[row]], factor, (values[entries[at]], 0.0), width)
                continue
            for entry in range(indptr[row], indptr[row + 1]):
                if place[indices[entry]] >= k:
                    _add_product(work, place[indices[entry]], factor, (values[entry], 0.0), width)
        level, j = abs(work[len(width) * k]), heads[k]
        while j >= 0:
            following, at, stop = links[j], cursors[j], column_starts[j + 1]
            high, low = _load(L, at, width)
            factor = _product((-high, -low), _load(pivots, j, width), width)
            level += abs(high * factor[0])
            if high:
                for p in range(at, stop):
                    _add_product(work, below[p], factor, _load(L, p, width), width)
            if at + 1 < stop:
                cursors[j], links[j], heads[below[at + 1]] = at + 1, heads[below[at + 1]], j
            j = following
        pivot, rounding = _load(work, k, width), CANCELLED ** len(width) * level
        sign, least = 1.0, floors[0]
        if node >= size:
            sign, least = (-1.0, floors[1]) if variance[kept[node - size]] >= 0 else (1.0, 0.0)
        if not sign * pivot[0] > max(least, rounding):
            pivot = (sign * max(least, RAISED * rounding), 0.0)
        inverse = _reciprocal(pivot, width)
        if node >= size and not weights[kept[node - size]]:
            inverse = (0.0, 0.0)
        _store(pivots, k, pivot, width)
        _store(inverses, k, inverse, width)
        for p in range(column_starts[k], column_starts[k + 1]):
            _store(L, p, _product(inverse, _load(work, below[p], width), width), width)
            _store(work, below[p], (0.0, 0.0), width)
        if column_starts[k] < column_starts[k + 1]:
            links[k], heads[below[column_starts[k]]] = heads[below[column_starts[k]]], k
    return L, inverses, weights


@exact_kernel
def solve(
    rows: Rows,
    nodes: Array,
    shape: Shape,
    factor: tuple[Array, Array, Array],
    f: Array,
    v: Array,
    width: Width,
) -> tuple[Array, Array]:
    indptr, indices, values = rows
    order, place, column_starts, below = shape
    L, inverses, weights = factor
    work = np.zeros(len(width) * order.size)
    for column in range(f.size):
        work[len(width) * place[column]] = f[column]
    for row in range(v.size):
        if nodes[row]:
            work[len(width) * place[nodes[row]]] = v[row]
        elif v[row] and weights[row]:
            weighted = _product((weights[row], 0.0), (v[row], 0.0), width)
            for entry in range(indptr[row], indptr[row + 1]):
                _add_product(work, place[indices[entry]], weighted, (values[entry], 0.0), width)
    for k in range(order.size):
        high, low = _load(work, k, width)
        for p in range(column_starts[k], column_starts[k + 1]):
            _add_product(work, below[p], (-high, -low), _load(L, p, width), width)
    for k in range(order.size - 1, -1, -1):
        high, low = _product(_load(inverses, k, width), _load(work, k, width), width)
        total = (-high, -low)
        for p in range(column_starts[k], column_starts[k + 1]):
            total = _plus_product(total, _load(L, p, width), _load(work, below[p], width), width)
        _store(work, k, (-total[0], -total[1]), width)
    dx, dy = np.empty(f.size), np.zeros(v.size)
    for column in range(f.size):
        dx[column] = work[len(width) * place[column]]
    for row in range(v.size):
        if nodes[row] and weights[row] >= 0:  # A negative one must cancel against its group's.
            dy[row] = work[len(width) * place[nodes[row]]]
        elif weights[row]:
            total = (-v[row], 0.0)
            for entry in range(indptr[row], indptr[row + 1]):
                step = _load(work, place[indices[entry]], width)
                total = _plus_product(total, (values[entry], 0.0), step, width)
            dy[row] = weights[row] * total[0]
    return dx, dy
