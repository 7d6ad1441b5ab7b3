"""The products of a big sparse matrix, on several cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.threads import THREADS, over_ranges
from lsqfront_server.engine.operators import product_kernels

SHARES = min(THREADS, 4)
"""Memory bandwidth runs out beyond a few."""
RUN = 1024
"""Rows are reordered within runs of this many, which stay in the cache."""


def equal_shares(pointers: Array) -> list[int]:
    """Edges that give each thread about as many of a compressed matrix's entries."""
    cuts = np.searchsorted(pointers, np.linspace(0, pointers[-1], SHARES + 1)[1:-1])
    return [0, *map(int, cuts), len(pointers) - 1]


def accumulate(work: Callable[[int, int, Array], Any], edges: list[int], total: Array) -> list[Any]:
    """Runs `work(first, stop, out)` between each two edges, and adds every `out` to `total`."""

    def run(first: int, stop: int) -> tuple[Array, Any]:
        out = total if first == 0 < stop else np.zeros(total.shape)
        return out, work(first, stop, out)

    outcomes = over_ranges(run, edges)
    for out, _ in outcomes:
        if out is not total:
            total += out
    return [result for _, result in outcomes]


class SparseRows:
    """A CSR matrix of which each thread takes some rows. The entries are not copied."""

    def __init__(self, matrix: Sparse, row_weights: Array | None) -> None:
        self._shape, self._row_weights = matrix.shape, _flat(row_weights)
        indices = (a.astype(np.int32, copy=False) for a in (matrix.indptr, matrix.indices))
        self._arrays = (*(a.view(np.uint32) for a in indices), np.ascontiguousarray(matrix.data))
        self._edges = equal_shares(matrix.indptr)
        # Rows of one length go together, or the processor would mispredict the end of each.
        lengths = np.diff(matrix.indptr).clip(max=255).astype(np.uint8)
        self._rows = np.arange(lengths.size, dtype=np.uint32)
        whole = lengths.size // RUN * RUN
        if lengths.min() < lengths.max():
            order = np.argsort(lengths[:whole].reshape(-1, RUN), kind="stable")
            self._rows[:whole] = (order + np.arange(0, whole, RUN)[:, None]).ravel()

    def apply(self, x: Array) -> Array:
        out, x = np.empty(self._shape[0]), _flat(x)
        over_ranges(self._on_rows(product_kernels.multiply_rows, x), self._edges, out)
        return out

    def adjoint(self, y: Array) -> Array:
        total = np.zeros(self._shape[1])
        accumulate(self._on_rows(product_kernels.add_rows, _flat(y)), self._edges, total)
        return total

    def add_gradient(self, total: Array, weight: float, x: Array, target: Array | None) -> float:
        """Adds weight × AᵀW(Ax − b) to `total`, and returns the cost."""
        given = _flat(x), _flat(target), self._row_weights, weight
        work = self._on_rows(product_kernels.add_row_gradients, *given)
        return float(sum(accumulate(work, self._edges, total)))

    def _on_rows(self, kernel: Callable[..., Any], *given: Any) -> Callable[[int, int, Array], Any]:
        return lambda first, stop, out: kernel(self._rows[first:stop], *self._arrays, *given, out)


def _flat(vector: Array | None) -> Array:
    return np.ascontiguousarray(() if vector is None else vector, float)
