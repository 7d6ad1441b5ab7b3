"""Reads a model's constraints as what they do to the cells of a grid."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_solve

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.extended import two_product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.canonical import is_moderate
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.grid.multigrid.equation import Field
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout

FEW_ROWS, MAX_ROWS = 64, 2500
"""A row that involves several cells costs a cycle at each weight. Beyond a few, a factor is
quicker, unless the rows are long enough to fill it in."""


class GridConstraints:
    """The rows of Cx = d, as any number that pin one cell each and some general ones."""

    def __init__(self, model: Model, layout: GridLayout) -> None:
        self._parts, self._layout, self._size = model.constraints, layout, model.size
        extra = sum(part.operator.entries - part.rows for part in self._parts)
        if extra > min(FEW_ROWS * model.size, model.memory_bytes // 64):
            raise Unsuited("the constraints have too many entries")
        self._pins: WeakKeyDictionary[RightHandSide, Field] = WeakKeyDictionary()
        self.rows, self._cells = sp.csr_array((0, model.size)), np.empty(0, int)
        """The independent general rows, in the layout's order, scaled to length 1."""
        self.only_row_sum = 0.0
        """The sum of C's entries if it has one row, and otherwise 0."""
        if self._parts:
            self._sort_rows(model)

    def _sort_rows(self, model: Model) -> None:
        matrix = sp.vstack([part.matrix for part in self._parts], format="csr").copy()
        matrix.eliminate_zeros()
        counts = np.diff(matrix.indptr)
        self._single, joint = np.flatnonzero(counts == 1), np.flatnonzero(counts != 1)
        if joint.size > FEW_ROWS and joint.size > min(MAX_ROWS, 6 * counts[joint].mean()):
            raise Unsuited("too many of the constraints' rows involve several cells")
        if not counts.all() or not is_moderate(matrix.data):
            raise Unsuited("the constraints have empty rows, or entries of extreme size")
        if counts.size == 1 and abs(matrix.sum()) > 1e-3 * abs(matrix).sum():
            self.only_row_sum = float(matrix.sum())
        self._cells = matrix.indices[matrix.indptr[self._single]]
        self._factors = matrix.data[matrix.indptr[self._single]]
        self._sharers = np.bincount(self._cells)[self._cells]
        self._lengths = np.sqrt(matrix.power(2).sum(axis=1))
        unit = sp.diags_array(1 / self._lengths[joint]) @ matrix[joint]
        full = unit.toarray() if 10 * unit.nnz > joint.size * model.size else None
        gram = (unit @ unit.T).toarray() if full is None else full @ full.T
        kept, redundant, self._combinations = _independent(unit, gram)
        self._gram = gram[np.ix_(kept, kept)]
        self._general, self._redundant, unit = joint[kept], joint[redundant], unit[kept]
        self._at_pins = unit[:, self._cells].T
        self.rows = unit[:, self._layout.spread(np.arange(model.size)).ravel()]

    @property
    def nbytes(self) -> int:
        return 12 * int(self.rows.nnz) + 9 * self._size * len(self._pins)

    def pins(self, rhs: RightHandSide) -> Field | None:
        """A mask of the pinned cells, with their values."""
        if self._cells.size and rhs not in self._pins:
            values = self._pinned_values(rhs)
            mask, target = np.zeros(self._size, bool), np.zeros(self._size)
            mask[self._cells], target[self._cells] = True, values
            if not np.allclose(target[self._cells], values, rtol=4 * EPS, atol=0):
                raise Unsuited("a cell is pinned at two values")
            self._pins[rhs] = Field(self._layout.spread(mask), self._layout.spread(target))
        return self._pins.get(rhs)

    def sides(self, rhs: RightHandSide) -> Array:
        """The right-hand side of `rows`."""
        if not self.rows.size:
            return np.zeros(0)
        sides = self._stacked(rhs) / self._lengths
        kept, implied = sides[self._general], sides[self._redundant]
        if (
            np.abs(kept @ self._combinations - implied)
            > 1e-11 * (abs(kept) @ abs(self._combinations))
        ).any():
            raise Unsuited("dependent rows of the constraints disagree")
        return np.asarray(kept)

    def with_pins(self, x: Array, rhs: RightHandSide) -> Array:
        """x itself if its pinned cells have their values exactly, or else a copy that has."""
        if not self._cells.size:
            return x
        values = self._pinned_values(rhs)
        if not np.array_equal(x[self._cells], values):
            x = x.copy()
            x[self._cells] = values
        return x

    def pin_rounding(self, rhs: RightHandSide) -> Array | None:
        """What each cell lacks of its exact pinned value, if any does."""
        product, lost = two_product(self._factors, self._pinned_values(rhs))
        lacking = (self._stacked(rhs)[self._single] - product - lost) / self._factors
        if not lacking.any():
            return None
        cells = np.zeros(self._size)
        cells[self._cells] = lacking
        return cells

    def multipliers(self, gradient: Array, of_rows: Array) -> tuple[Array, ...]:
        """For each constraint. Those of `rows` are given, and the pins balance what is left."""
        z = np.zeros(self._lengths.size)
        z[self._general] = of_rows / self._lengths[self._general]
        left = gradient[self._cells] - self._at_pins @ of_rows
        z[self._single] = left / (self._factors * self._sharers)
        return self._by_constraint(z)

    def sensitivities(self, schur_inverse: Array) -> Array:
        """How far a unit change e in x can move each constraint's `multipliers`.

        The multipliers of `rows` move by `schur_inverse @ rows @ e`. The pins feel that, and also
        their neighbours through links of weight 1.
        """
        by_links, by_rows = np.zeros((2, self._lengths.size))
        moved = np.sqrt(np.abs(np.einsum("ij,ij->i", schur_inverse @ self._gram, schur_inverse)))
        by_rows[self._general], by_rows[self._single] = moved, abs(self._at_pins) @ moved
        by_links[self._single] = self._layout.neighbours
        links, rows = (self._by_constraint(v / self._lengths) for v in (by_links, by_rows))
        return np.array([a.max(initial=0.0) + norm(b) for a, b in zip(links, rows, strict=True)])

    def _by_constraint(self, rows: Array) -> tuple[Array, ...]:
        return tuple(np.split(rows, np.cumsum([part.rows for part in self._parts])[:-1]))

    def _pinned_values(self, rhs: RightHandSide) -> Array:
        return np.asarray(self._stacked(rhs)[self._single] / self._factors)

    def _stacked(self, rhs: RightHandSide) -> Array:
        pairs = zip(self._parts, rhs.constraints, strict=True)
        return np.concatenate([np.zeros(part.rows) if d is None else d for part, d in pairs])


def _independent(rows: Sparse, gram: Array) -> tuple[Array, Array, Array]:
    """A basis among rows of length 1, the other rows, and a column of coefficients for each."""
    if (count := len(gram)) < 2:
        return np.arange(count), np.arange(0), np.zeros((count, 0))
    factor, pivots, rank, _ = lapack.dpstrf(gram, tol=1e-12)
    kept, others = pivots[:rank] - 1, pivots[rank:] - 1
    combinations = np.zeros((rank, others.size))
    for combination, other in zip(combinations.T, others, strict=True):
        # The Gram matrix cannot tell a dependent row from a nearly dependent one; what is left
        # of the row after refinement can.
        basis = rows[kept]
        left = row = rows[[other]].toarray().ravel()
        for _ in range(3):
            combination += cho_solve((factor[:rank, :rank], False), basis @ left)
            left = row - basis.T @ combination
        if norm(left) > 10 * EPS or np.abs(basis.data).min() < 1e-8:
            raise Unsuited("the constraints are nearly dependent")
    return kept, others, combinations
