"""Reads a model's terms and constraints as what they do to the cells of a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Identity
from lsqfront_server.engine.linalg.multigrid.field import Field
from lsqfront_server.engine.linalg.multigrid.layout import GridLayout
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm

MAX_DENSE_ROWS = 64
"""Each costs a cycle a weight and four passes an iteration; beyond this a factor is quicker."""


def acts_on_single_cells(term: Part) -> bool:
    if isinstance(term.operator, Identity):
        return True
    if term.operator.entries > term.rows:
        return False
    return bool((np.diff(term.matrix.indptr) <= 1).all()) and _is_moderate(term.matrix)


def field_of(term: Part, target: Array | None, layout: GridLayout) -> Field:
    """The field of a term that acts on single cells. Their costs differ by a constant."""
    weights, size = term.row_weights, term.operator.shape[1]
    if not isinstance(term.operator, Identity):
        weights = term.matrix.power(2).T @ term.weight_diagonal()
        if target is not None:
            target = term.pull_back(target) / np.where(weights > 0, weights, np.inf)
    elif target is not None and weights is not None:
        target = target * (weights > 0)
    return Field(
        layout.spread(np.ones(size, bool) if weights is None else weights),
        layout.spread(np.zeros(size) if target is None else target),
    )


class GridConstraints:
    """The rows of Cx = d, as any number that pin one cell each and a few dense ones."""

    def __init__(self, model: Model, layout: GridLayout) -> None:
        self._parts, self._layout, self._size = model.constraints, layout, model.size
        extra = sum(part.operator.entries - part.rows for part in self._parts)
        if extra > MAX_DENSE_ROWS * model.size:
            raise Unsuited("the constraints have too many entries")
        self._pins: WeakKeyDictionary[Targets, Field] = WeakKeyDictionary()
        self.rows, self._cells = np.empty((0, model.size)), np.empty(0, int)
        """The dense rows in the layout's order, scaled to length 1."""
        if self._parts:
            self._sort_rows(model)

    def _sort_rows(self, model: Model) -> None:
        matrix = sp.vstack([part.matrix for part in self._parts], format="csr").copy()
        matrix.eliminate_zeros()
        counts = np.diff(matrix.indptr)
        self._single, self._dense = np.flatnonzero(counts == 1), np.flatnonzero(counts != 1)
        if self._dense.size > min(MAX_DENSE_ROWS, model.memory_bytes // (64 * model.size)):
            raise Unsuited("too many of the constraints' rows involve several cells")
        if not counts.all() or not _is_moderate(matrix):
            raise Unsuited("the constraints have empty rows, or entries of extreme size")
        self._cells = matrix.indices[matrix.indptr[self._single]]
        self._factors = matrix.data[matrix.indptr[self._single]]
        self._sharers = np.bincount(self._cells)[self._cells]
        general = matrix[self._dense]
        self._lengths = np.sqrt(general.power(2).sum(axis=1))
        self._at_pins = general[:, self._cells].T
        self.rows = np.empty((self._dense.size, model.size))
        for row, given, length in zip(self.rows, general, self._lengths, strict=True):
            row[:] = self._layout.spread(given.toarray() / length).ravel()

    @property
    def nbytes(self) -> int:
        return 3 * self.rows.nbytes + 9 * self._size * len(self._pins)

    def pins(self, targets: Targets) -> Field | None:
        """A mask of the pinned cells, with their values."""
        if self._cells.size and targets not in self._pins:
            values = self._pinned_values(targets)
            mask, target = np.zeros(self._size, bool), np.zeros(self._size)
            mask[self._cells], target[self._cells] = True, values
            if not np.allclose(target[self._cells], values, rtol=4 * EPS, atol=0):
                raise Unsuited("a cell is pinned at two values")
            self._pins[targets] = Field(self._layout.spread(mask), self._layout.spread(target))
        return self._pins.get(targets)

    def sides(self, targets: Targets) -> Array:
        """The right-hand side of `rows`."""
        return np.asarray(self._stacked(targets)[self._dense] / self._lengths)

    def with_pins(self, x: Array, targets: Targets) -> Array:
        """x itself if its pinned cells have their values exactly, or else a copy that has."""
        values = self._pinned_values(targets)
        if not np.array_equal(x[self._cells], values):
            x = x.copy()
            x[self._cells] = values
        return x

    def multipliers(self, gradient: Array, forces: Array) -> tuple[Array, ...]:
        """For each constraint. `forces` are those of `rows`, and the pins hold what is left."""
        z = np.empty(self._single.size + self._dense.size)
        z[self._dense] = forces / self._lengths
        left = gradient[self._cells] - self._at_pins @ z[self._dense]
        z[self._single] = left / (self._factors * self._sharers)
        return tuple(np.split(z, np.cumsum([part.rows for part in self._parts])[:-1]))

    def typical_force(self, multipliers: Sequence[Any]) -> float:
        """Their root mean square, for rows scaled to length 1."""
        z = np.concatenate(multipliers)
        forces = np.r_[z[self._single] * self._factors, z[self._dense] * self._lengths]
        return norm(forces) / math.sqrt(max(z.size, 1))

    def _pinned_values(self, targets: Targets) -> Array:
        return np.asarray(self._stacked(targets)[self._single] / self._factors)

    def _stacked(self, targets: Targets) -> Array:
        pairs = zip(self._parts, targets.constraints, strict=True)
        return np.concatenate([np.zeros(part.rows) if d is None else d for part, d in pairs])


def _is_moderate(matrix: Sparse) -> bool:
    """Whether the entries can be squared and weighted without leaving the range of floats."""
    sizes = np.abs(matrix.data[matrix.data != 0])
    return bool(sizes.min(initial=1.0) > 1e-50 and sizes.max(initial=1.0) < 1e50)
