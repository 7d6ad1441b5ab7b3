"""A stage's problem in dense arrays, for quick and unchecked solves on many faces."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.memory import fits
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.bounds.box import Stage
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.problem.model import Model

MAX_ENTRIES = 4e6
"""The most entries of a sparse operator that are worth forming."""


def fits_dense(model: Model, max_order: int) -> bool:
    """Whether the arrays fit, and no face needs a factor of a higher order than this."""
    parts = [term for term in model.terms if term.curvature is None]
    order = min(sum(part.rows for part in parts), model.size)
    needed = 32 * model.size * order
    are_at_hand = all(part.is_dense or part.operator.entries <= MAX_ENTRIES for part in parts)
    return order <= max_order and are_at_hand and fits(needed, model.memory_bytes)


class DenseFaces:
    """The cost is ‖Ax − b‖² + Σ dᵢxᵢ² − 2 qᵀx, where d and q come from the diagonal terms.

    A tall A is held as AᵀA.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, model = stage, stage.model
        self._d, self._q = np.zeros((2, model.size))
        terms = []
        for weight, term, target in stage.terms:
            if term.curvature is not None:
                self._d += weight * term.curvature
                self._q += weight * term.weighted_adjoint(target)
            else:
                terms.append((weight, term, target))
        height = sum(term.rows for _, term, _ in terms)
        self._gram: Array | None = None
        rows, rhs = [np.zeros((0, model.size))], [np.zeros(0)]
        if height < model.size:
            for weight, term, target in terms:
                roots = np.sqrt(weight * term.weight_diagonal())
                rows.append(roots[:, None] * term.dense())
                rhs.append(roots * target)
            squares = sum(np.einsum("ij,ij->j", block, block) for block in rows)
        else:
            current().require_time(budget.gram_seconds(term for _, term, _ in terms))
            self._gram = np.zeros((model.size, model.size))
            for weight, term, target in terms:
                self._gram += weight * term.dense_gram()
                self._q += weight * term.weighted_adjoint(target)
            squares = self._gram.diagonal()
        self._columns, self._b = np.ascontiguousarray(np.vstack(rows).T), np.concatenate(rhs)
        self._units = _positive(squares + self._d)

    def diagonal(self, ridge: float) -> Array:
        """d, raised to this share of the whole diagonal."""
        return np.maximum(self._d, ridge * self._units)

    def is_wide(self, sides: Array) -> bool:
        """Whether more variables are free than A has rows."""
        return self._gram is None and int((sides == 0).sum()) > len(self._b)

    def solve(self, sides: Array, diagonal: Array) -> tuple[Array, Array]:
        """The minimiser on a face, and its `aim`: (Aᵀ(b − Ax) + q) / diagonal."""
        free = np.flatnonzero(sides == 0)
        x = np.where(sides > 0, self._stage.upper, self._stage.lower)
        x[free] = 0.0
        order = len(self._b) if self.is_wide(sides) else free.size
        current().require_time(budget.cholesky_seconds(order))
        if self.is_wide(sides):
            roots = np.sqrt(diagonal[free])
            scaled = self._columns[free] / roots[:, None]
            x[free] = self._q[free] / diagonal[free]
            residual = _shifted_solve(scaled.T @ scaled, 1.0, self._b - x @ self._columns)
            aim = (self._columns @ residual + self._q) / diagonal
            x[free] = aim[free]
            return x, aim
        if self._gram is None:
            block = background.matmul(columns := self._columns[free], columns.T)
        else:
            block = self._gram.take(free, axis=0).take(free, axis=1)
        x[free] = _shifted_solve(block, diagonal[free], self._downhill(x)[free])
        aim = self._downhill(x) / diagonal
        aim[free] = x[free]
        return x, aim

    def _downhill(self, x: Array) -> Array:
        used = np.flatnonzero(x) if 3 * np.count_nonzero(x) < x.size else slice(None)
        if self._gram is None:
            return np.asarray(self._q + self._columns @ (self._b - x[used] @ self._columns[used]))
        return np.asarray(self._q + self._columns @ self._b - x[used] @ self._gram[used])


def _positive(values: Array) -> Array:
    return np.where(values > 0, values, values.max(initial=0.0) or 1.0)


def _shifted_solve(matrix: Array, shift: Array | float, side: Array) -> Array:
    """Overwrites the matrix. The result is NaN where rounding has made it indefinite."""
    if not side.size:
        return side
    matrix.flat[:: len(matrix) + 1] += shift
    _, solved, failed = lapack.dposv(matrix.T, side, lower=True, overwrite_a=True)
    return np.asarray(solved * (math.nan if failed else 1.0))
