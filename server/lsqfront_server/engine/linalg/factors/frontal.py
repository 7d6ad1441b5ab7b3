"""Multifrontal Cholesky (Duff and Reid, 1983), with the tree's branches shared among the cores.

The factors of meshes consist mostly of small supernodes, where threads inside BLAS gain nothing.
So each thread takes whole subtrees, in the factorisation and in the solves, and only the trunk
above them is left to BLAS's own threads.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.forking import held_over_forks
from lsqfront_server.engine.backend.threads import THREADS, over_ranges
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.factors import fill, frontal_kernels
from lsqfront_server.engine.linalg.factors.pattern import by_unknown

SHARES = min(THREADS, 8)
"""More would leave most of the work to the trunk."""
_BLOCK_FROM, _BLOCK_WIDTH = 8, 32
"""Columns from which BLAS beats single solves, and how many of them stay in cache."""
_blas = ThreadpoolController()
_blas_turn = held_over_forks(threading.Lock())


class Layout(NamedTuple):
    """Supernodes are numbered share by share, the trunk last, each in postorder."""

    order: Array
    place: Array
    column_starts: Array
    row_starts: Array
    rows: Array
    child_starts: Array
    children: Array
    panel_starts: Array
    update_starts: Array
    trunk_start: int
    tallest: int


class Tree:
    """The elimination tree of a symmetric pattern, and the entries in each column of its factor."""

    bytes_per_entry = 14

    def __init__(self, pattern: Sparse, order: Array) -> None:
        self.pattern = pattern.indptr.astype(np.int64), pattern.indices.astype(np.uint32)
        self.order = order.astype(np.uint32)
        graph = *self.pattern, self.order, _inverse(self.order)
        seconds = budget.ANALYSIS * pattern.nnz
        self.parent = background.call(seconds, fill.elimination_tree, *graph)
        self.counts = background.call(seconds, fill.column_counts, *graph, self.parent)

    def factor(self, values: Array) -> FrontalFactor | None:
        return self._fronts.factor(values)

    @cached_property
    def _fronts(self) -> Fronts:
        return Fronts(self)


class Fronts:
    """The supernodes of a tree, ready to take values."""

    def __init__(self, tree: Tree) -> None:
        self._pattern = tree.pattern
        counts = tree.counts.astype(float)
        self._seconds = float(
            np.sum(counts * (budget.DENSE_PRODUCT * counts + budget.FACTOR_ENTRY))
        )
        size = tree.order.size
        head_of = fill.supernode_heads(tree.parent, tree.counts)
        is_head = np.append(head_of == np.arange(size), True)
        heads = np.flatnonzero(is_head[:-1])
        owner = (np.cumsum(is_head) - 1)[np.append(head_of, size)]
        parent, widths, below = (
            owner[tree.parent[heads]],
            np.bincount(owner[:-1]),
            tree.counts[heads] - 1,
        )

        nodes = fill.postorder(parent)
        shares = _shares(_renumbered(parent, nodes), widths[nodes], below[nodes])
        by_share = np.argsort(shares, kind="stable")
        nodes, shares = nodes[by_share], shares[by_share]
        parent, widths, below = _renumbered(parent, nodes), widths[nodes], below[nodes]
        order = tree.order[np.argsort(_inverse(nodes)[owner[:-1]], kind="stable")]

        place, row_starts, column_starts = _inverse(order), _starts(below), _starts(widths)
        rows = np.empty(row_starts[-1], dtype=np.uint32)
        owner = np.repeat(np.arange(nodes.size), widths)
        fill.rows_below(*self._pattern, order, place, owner, parent, row_starts, rows)
        update_starts, self._update_room = fill.stack_offsets(parent, shares, below**2)
        *self.edges, last = map(int, np.searchsorted(shares, np.arange(SHARES + 2)))
        self.trunk = self.edges[-1], last
        self.layout = Layout(
            order,
            place,
            column_starts,
            row_starts,
            rows,
            _starts(np.bincount(parent)),
            np.argsort(parent, kind="stable"),
            _starts(widths * (widths + below)),
            update_starts,
            int(column_starts[self.trunk[0]]),
            int((widths + below).max()),
        )

    def factor(self, values: Array) -> FrontalFactor | None:
        """The factor of these values on the pattern; None unless they are positive definite."""
        panels, updates = np.empty(self.layout.panel_starts[-1]), np.empty(self._update_room + 1)
        matrix = *self._pattern, np.require(values, requirements=["C", "W"])
        is_wanted = np.ones(1, bool)
        data = matrix, self.layout, panels, updates, is_wanted

        def eliminate() -> bool:
            with _serial_blas():
                is_definite = all(over_ranges(frontal_kernels.factor, self.edges, *data))
            return is_definite and frontal_kernels.factor(*self.trunk, *data)

        try:
            return (
                FrontalFactor(self, panels) if background.call(self._seconds, eliminate) else None
            )
        finally:
            is_wanted[0] = False


class FrontalFactor:
    def __init__(self, fronts: Fronts, panels: Array) -> None:
        self._fronts, self._panels = fronts, panels
        self.nbytes = panels.nbytes

    def solve(self, rhs: Array) -> Array:
        """A⁻¹ rhs, for a vector or for columns."""
        if rhs.ndim == 2:
            return self._solve_columns(rhs)
        fronts, layout = self._fronts, self._fronts.layout
        size, trunk = rhs.size, rhs.size - layout.trunk_start
        x, result = np.zeros(size + SHARES * trunk), np.array(rhs, float)
        data = layout, self._panels, x, result

        def forward(share: int, after: int) -> None:
            frontal_kernels.forward(fronts.edges[share], fronts.edges[after], *data, after * trunk)

        over_ranges(forward, range(SHARES + 1))
        x[layout.trunk_start : size] += x[size:].reshape(SHARES, trunk).sum(axis=0)
        frontal_kernels.forward(*fronts.trunk, *data, 0)
        frontal_kernels.backward(*fronts.trunk, *data)
        over_ranges(frontal_kernels.backward, fronts.edges, *data)
        return result

    def _solve_columns(self, rhs: Array) -> Array:
        """The threads share out the columns, which go through BLAS together."""
        layout, count = self._fronts.layout, rhs.shape[1]
        if count < _BLOCK_FROM:
            return np.array([self.solve(column) for column in rhs.T]).reshape(rhs.shape[::-1]).T
        x, rhs = np.empty(rhs.shape), np.require(rhs, float, ["C", "W"])
        edges = np.linspace(0, count, max(SHARES, count // _BLOCK_WIDTH) + 1).astype(int)
        with _serial_blas():
            work = frontal_kernels.solve_columns
            over_ranges(work, np.unique(edges).tolist(), layout, self._panels, rhs, x)
        return x

    def pivots(self) -> Array:
        layout = self._fronts.layout
        widths = np.diff(layout.column_starts)
        within = np.arange(layout.order.size) - np.repeat(layout.column_starts[:-1], widths)
        strides = np.repeat(widths + np.diff(layout.row_starts) + 1, widths)
        roots = self._panels[np.repeat(layout.panel_starts[:-1], widths) + within * strides]
        return by_unknown(roots**2, layout.order)


@contextmanager
def _serial_blas() -> Iterator[None]:
    with _blas_turn, _blas.limit(limits=1, user_api="blas"):
        yield


def _shares(parent: Array, widths: Array, below: Array) -> Array:
    """The share of each supernode, in postorder; `SHARES` stands for the trunk.

    A taller trunk leaves smaller subtrees, which are dealt out more evenly. Several are tried.
    """
    own = widths * (widths + below) * (1000 + widths + below) // 1000 + 20
    costs = fill.subtree_sums(parent, own)
    plans = []
    for limit in costs[-1] / SHARES * np.array([1.0, 0.6, 0.35, 0.2, 0.1]):
        roots = np.flatnonzero(
            (costs[:-1] <= limit) & ((costs > limit)[parent] | (parent == parent.size))
        )
        ends = np.cumsum(costs[roots])
        total = ends[-1] if roots.size else 0
        dealt = (ends - costs[roots] // 2 - 1) * SHARES // max(total, 1)
        span = costs[-1] - total + np.bincount(dealt, costs[roots], 1).max()
        plans.append((span, limit, roots, dealt))
    _, limit, roots, dealt = min(plans, key=lambda plan: plan[0])
    shares = np.append(dealt, SHARES)[np.searchsorted(roots, np.arange(parent.size))]
    return np.where(costs[:-1] > limit, SHARES, shares)


def _inverse(order: Array) -> Array:
    return by_unknown(np.arange(order.size, dtype=order.dtype), order)


def _renumbered(parent: Array, nodes: Array) -> Array:
    return np.asarray(np.append(_inverse(nodes), nodes.size)[parent[nodes]])


def _starts(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes)])
