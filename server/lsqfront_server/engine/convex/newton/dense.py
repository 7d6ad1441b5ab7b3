"""Newton systems whose factor fills in, by LAPACK's Cholesky factor of the smaller Gram matrix.

The rows of one entry make a diagonal D. With the other rows J, that is D + JᵀJ/σ for the unknowns,
or σ + JD⁻¹Jᵀ for the multipliers.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import row_kernels
from lsqfront_server.engine.convex.newton.ldl import PLAIN
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.linalg import budget

MAX_ORDER = 4000
"""A factor then takes about a second."""
SHIFTS = 1e-14, 1e-11, 1e-8
"""Shares of its diagonal that are added to a Gram matrix, until rounding leaves it definite."""
LEAST_VARIANCE = 1e-10
"""For an exact row among the multipliers, which may depend on the others."""
DENSE_SHARE = 0.03
"""With more of its entries filled, a matrix is multiplied more quickly as an array."""


class Dense:
    def __init__(self, program: Program) -> None:
        self._program, self._is_joint = program, np.diff(program.rows[0]) > 1
        count = int(np.count_nonzero(self._is_joint))
        self._is_dual = count < program.size and not program.has_negative_variances
        if (order := count if self._is_dual else program.size) > MAX_ORDER:
            raise Unsuited("its Gram matrix is too large")
        self.nbytes = 16 * order**2
        as_array = min(program.rows[1].size / DENSE_SHARE, count * program.size)
        needed = 2 * self.nbytes + 8 * as_array + 12 * program.rows[1].size
        require_fit(needed, program.model.memory_bytes, "a dense factor")
        self._terms = np.zeros(0), np.zeros(0)
        """The variances of the terms' rows at the latest factor, and their Gram matrix."""

    def factor(self, variance: Array, sub: Subproblem) -> None:
        program, is_joint = self._program, self._is_joint & (variance < math.inf)
        self._variance = np.where(variance > 0, variance, PLAIN.least_variance)
        diagonal = row_kernels.diagonal_curvature(program.rows, self._variance, program.size)
        self._diagonal = np.maximum(diagonal, PLAIN.least_pivot)
        self._kept = np.flatnonzero(is_joint & self._is_dual)
        if self._is_dual:
            gram = _gram(program.matrix(self._kept).T, 1 / self._diagonal)
            added = np.where(variance > 0, variance, LEAST_VARIANCE)[self._kept]
        else:
            terms, others = is_joint & sub.is_term, is_joint & ~sub.is_term
            if not np.array_equal(own := np.where(terms, variance, 0.0), self._terms[0]):
                self._terms = own, _gram(program.matrix(terms), 1 / variance[terms])
            gram = self._terms[1].copy()
            for sign in 1, -1:
                if (own := others & (sign * self._variance > 0)).any():
                    gram += sign * _gram(program.matrix(own), sign / self._variance[own])
            added = self._diagonal
        current().require_time(seconds := budget.cholesky_seconds(len(gram)))
        total = gram.diagonal() + added
        for shift in SHIFTS:
            np.fill_diagonal(gram, total * (1 + shift))
            self._factor, failed = background.call(seconds, lapack.dpotrf, gram.T, lower=True)
            if not failed:
                return
        raise Unsuited("its Gram matrix is not definite")

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]:
        program, kept, y = self._program, self._kept, v / self._variance
        y[kept] = 0.0
        gradient = f + program.adjoint(y)
        if self._is_dual:
            y[:] = 0.0
            y[kept] = self._solved((program.product(gradient / self._diagonal) - v)[kept])
            dx = (gradient - program.adjoint(y)) / self._diagonal
        else:
            dx = self._solved(gradient)
        dy = (program.product(dx) - v) / self._variance
        dy[kept] = y[kept]
        return dx, dy

    def sees_all(self, sub: Subproblem) -> bool:
        return sub.least_curvature > SHIFTS[0] / PLAIN.least_variance

    def _solved(self, side: Array) -> Array:
        return lapack.dpotrs(self._factor, side, lower=True)[0] if side.size else side


def _gram(matrix: Sparse, weights: Array) -> Array:
    if matrix.nnz > DENSE_SHARE * math.prod(matrix.shape):
        rows = matrix.toarray()
        rows *= np.sqrt(weights)[:, None]
        return np.asarray(background.matmul(rows.T, rows))
    return np.asarray((matrix.T @ (matrix * weights[:, None])).toarray())
