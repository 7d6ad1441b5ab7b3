"""Newton systems of any sparse pattern, by a regularised LDLᵀ factor (Vanderbei, 1995).

Exact rows become heavy weights, and pivots have a floor. Without pivoting, float64 has room for
only about eight digits of each. Double-double arithmetic has room for the rest.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.newton import ldl_kernels as kernels
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.linalg.factors import fill
from lsqfront_server.engine.linalg.factors.cholesky import minimum_degree_order

NARROW = 16
"""A band this narrow, or a row this short, causes little fill in any order."""
UNORDERED = 40
"""With so few nodes, an ordering would take longer than a full factor."""
PRODUCT_SECONDS = 1e-9
"""For one multiplication in float64. In double-double it takes four times as long."""


class Precision(NamedTuple):
    floats: int
    least_pivot: float
    least_variance: float


PLAIN = Precision(1, 1e-9, 1e-8)
EXTENDED = (Precision(2, 1e-11, 1e-13), Precision(2, 1e-21, 1e-21), Precision(2, 1e-28, 1e-8))
"""For most problems; for nearly dependent limits; and for weights that are very far apart."""


class Symbolic:
    """`products` counts the multiplications of the normal equations, before any fill."""

    def __init__(self, program: Program) -> None:
        self.program = program
        lengths = np.diff(program.rows[0]).astype(np.int64)
        long = np.flatnonzero(lengths > NARROW)
        # A long row stays a node of its own, unless so many are as long that those would fill in.
        rivals = long.size - np.searchsorted(np.sort(lengths[long]), lengths[long] // 2)
        is_kept = np.zeros(lengths.size, bool)
        is_kept[long[rivals < lengths[long]]] = True
        # So do the equalities, whose own Gram matrix is often the sparser one.
        if program.size > UNORDERED and not program.trajectory:
            is_kept[program.equalities] |= lengths[program.equalities] > 2
        self._kept = np.flatnonzero(is_kept).astype(np.uint32)
        self._kept_entries = int(lengths[self._kept].sum())
        lengths[self._kept] = 0
        self.products = int(lengths @ lengths)

    @cached_property
    def graph(self) -> kernels.Graph:
        program, kept = self.program, self._kept
        nodes = np.zeros(program.height, np.uint32)
        nodes[kept] = program.size + np.arange(kept.size)
        starts, owners, entries = kernels.by_columns(program.rows, program.size)
        return starts, owners, entries, nodes, kept

    @property
    def is_banded(self) -> bool:
        return self.products <= NARROW**2 * self.program.height and self._pattern[2] <= NARROW

    @cached_property
    def seconds(self) -> float:
        """Of one factor in float64."""
        counts = self._tree[-1].astype(float)
        return PRODUCT_SECONDS * float(self.products + counts @ counts / 2 + 20 * counts.size)

    @property
    def entries(self) -> int:
        return int(self._tree[-1].sum())

    @cached_property
    def shape(self) -> kernels.Shape:
        order, place, parent, counts = self._tree
        starts = np.append(0, np.cumsum(counts - 1))
        below = np.empty(starts[-1], np.int32)
        nodes = np.arange(order.size)
        fill.rows_below(*self._pattern[:2], order, place, nodes, parent, starts, below)
        order, place, starts = (each.astype(np.uint32) for each in (order, place, starts))
        return order, place, starts, below.view(np.uint32)

    @cached_property
    def _pattern(self) -> tuple[Array, Array, int]:
        program, count = self.program, self.program.size + self._kept.size
        most = min(self.products + 2 * self._kept_entries + count, count**2)
        require_fit(4 * most, min(program.model.memory_bytes, 4 << 31), "the pattern")
        current().require_time(PRODUCT_SECONDS * self.products)
        indptr, indices, bandwidth = kernels.pattern(program.rows, self.graph, most)
        return indptr, indices.copy(), bandwidth

    @cached_property
    def _tree(self) -> tuple[Array, Array, Array, Array]:
        indptr, indices, bandwidth = self._pattern
        count = indptr.size - 1
        order = np.arange(count)
        if count > UNORDERED and not (bandwidth <= NARROW and self._kept.size <= NARROW):
            structure = sp.csr_array((np.ones(indices.size, bool), indices, indptr), (count, count))
            order = minimum_degree_order(structure).astype(np.int64)
        place = np.empty_like(order)
        place[order] = np.arange(count)
        parent = fill.elimination_tree(indptr, indices, order, place)
        return order, place, parent, fill.column_counts(indptr, indices, order, place, parent)


class Ldl:
    def __init__(self, symbolic: Symbolic, precision: Precision) -> None:
        self._symbolic, self._precision = symbolic, precision
        self._rows, self._width = symbolic.program.rows, (0,) * precision.floats
        self._seconds = precision.floats**2 * symbolic.seconds
        self._variance = np.zeros(0)
        self.nbytes = (4 + 8 * precision.floats) * symbolic.entries + 8 * self._rows[1].size
        require_fit(self.nbytes, min(symbolic.program.model.memory_bytes, 12 << 31), "its factor")

    def factor(self, variance: Array, sub: Subproblem) -> None:
        current().require_time(self._seconds)
        symbolic, floors = self._symbolic, self._precision[1:]
        if sub.is_stiff:
            variance = np.where(sub.is_term, np.maximum(variance, floors[1]), variance)
        if not sub.radius.size and np.array_equal(variance, self._variance):
            return
        self._variance, self._factor = np.zeros(0), None
        arguments = self._rows, symbolic.graph, symbolic.shape, variance, floors, self._width
        self._factor = background.call(self._seconds, kernels.factorize, *arguments)
        self._variance = variance.copy()

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]:
        nodes, shape = self._symbolic.graph[3], self._symbolic.shape
        return kernels.solve(self._rows, nodes, shape, self._factor, f, v, self._width)

    def sees_all(self, sub: Subproblem) -> bool:
        floats, least_pivot, least_variance = self._precision
        rounding = kernels.CANCELLED**floats / least_variance
        return sub.least_curvature > max(least_pivot, rounding)
