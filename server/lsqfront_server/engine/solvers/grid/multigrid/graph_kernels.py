"""Loops over a weighted graph, for H = diag(masses) + L with L the graph's Laplacian."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.threads import kernel

NONE = -1
"""In place of the aggregate of a node that the coarse level leaves out."""


class Edges(NamedTuple):
    """Each edge once, from its earlier node: the strict upper triangle of −L as CSR."""

    starts: Array
    ends: Array
    weights: Array

    @classmethod
    def between(cls, one: Array, other: Array, weights: Array, size: int) -> Edges:
        """Parallel edges are summed."""
        pairs = np.minimum(one, other), np.maximum(one, other)
        upper = sp.csr_array((weights, pairs), shape=(size, size))
        return cls(upper.indptr.astype(np.uint32), upper.indices.astype(np.uint32), upper.data)

    def upper(self) -> Sparse:
        arrays = self.weights, self.ends.astype(np.int32), self.starts.astype(np.int32)
        return sp.csr_array(arrays, shape=(self.starts.size - 1,) * 2)


@kernel
def multiply(edges: Edges, masses: Array, x: Array) -> Array:
    """Hx, from the differences of x, which keeps it accurate where x is nearly flat."""
    starts, ends, weights = edges
    out = masses * x
    for i in range(x.size):
        total = 0.0
        for e in range(starts[i], starts[i + 1]):
            flow = weights[e] * (x[i] - x[ends[e]])
            total += flow
            out[ends[e]] -= flow
        out[i] += total
    return out


@kernel
def edge_sums(edges: Edges, x: Array | None) -> Array:
    """For each node the sum of its edges' weights, each times |its difference in x| if given."""
    starts, ends, weights = edges
    out = np.zeros(starts.size - 1)
    for i in range(out.size):
        for e in range(starts[i], starts[i + 1]):
            size = weights[e] if x is None else weights[e] * abs(x[i] - x[ends[e]])
            out[i] += size
            out[ends[e]] += size
    return out


@kernel
def descend(
    edges: Edges, inverses: Array, aggregates: Array, count: int, residual: Array
) -> tuple[Array, Array]:
    """A forward Gauss-Seidel sweep from zero, and the residual left in each aggregate."""
    starts, ends, weights = edges
    x, coarse = residual.copy(), np.zeros(count + 1)  # The last entry is that of NONE.
    for i in range(x.size):
        x[i] = value = x[i] * inverses[i]
        for e in range(starts[i], starts[i + 1]):
            x[ends[e]] += weights[e] * value
    for i in range(x.size):
        left = 0.0
        for e in range(starts[i], starts[i + 1]):
            left += weights[e] * x[ends[e]]
        coarse[aggregates[i]] += left
    return x, coarse[:count]


@kernel
def ascend(
    edges: Edges, inverses: Array, aggregates: Array, step: Array, residual: Array, x: Array
) -> Array:
    """A backward sweep from x plus each aggregate's step."""
    starts, ends, weights = edges
    out = residual.copy()
    for i in range(x.size):
        value = x[i] if aggregates[i] == NONE else x[i] + step[aggregates[i]]
        for e in range(starts[i], starts[i + 1]):
            out[ends[e]] += weights[e] * value
    for i in range(x.size - 1, -1, -1):
        total = out[i]
        for e in range(starts[i], starts[i + 1]):
            total += weights[e] * out[ends[e]]
        out[i] = total * inverses[i]
    return out


@kernel
def paired(edges: Edges, diagonal: Array, is_left_out: Array, limit: float) -> tuple[Array, int]:
    """Each node's aggregate, and their number. A node takes its best free neighbour, if any.

    A pair's quality is the harmonic sum of its diagonal entries over the weight of its edge. It
    bounds the two-level condition number, so it must stay under `limit`.
    """
    starts, ends, weights = edges
    aggregates, count = np.full(diagonal.size, NONE, np.int32), 0
    for i in range(diagonal.size):
        if aggregates[i] != NONE or is_left_out[i]:
            continue
        best, partner = limit, i
        for e in range(starts[i], starts[i + 1]):
            j = ends[e]
            if aggregates[j] == NONE and not is_left_out[j]:
                quality = diagonal[i] / weights[e] * (diagonal[j] / (diagonal[i] + diagonal[j]))
                if quality < best:
                    # Near ties go to the first, which keeps the aggregates regular.
                    best, partner = 0.8 * quality, j
        aggregates[i] = aggregates[partner] = count
        count += 1
    return aggregates, count


@kernel
def subtract(x: Array, factor: float, other: Array) -> None:
    for i in range(x.size):
        x[i] -= factor * other[i]
