"""Keeps a few long rows out of the normal equations, which they would fill in.

They enter by the Sherman-Morrison-Woodbury formula (Björck, 1996, chapter 6).
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.linalg.factors.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.linalg.factors.pattern import Factor

_SMALL_PIVOT = 1e-4
"""Relative to the diagonal. Through a smaller one, the Schur complement would lose digits."""


def long_row_length(lengths: Array, size: int) -> float:
    """The length from which rows go in the border; inf if none should."""
    # Such a row adds nine entries for each unknown to AᵀA. Each costs the border a solve.
    limit = max(3 * size**0.5, 200)
    long = lengths[lengths >= limit]
    is_few = long.size <= max(100, 4 * long.sum() / size) and long.size < size / 4
    return float(limit) if long.size and is_few else np.inf


def fills_in(lengths: Array, size: int) -> bool:
    """Whether rows of these lengths are few and long, so that AᵀA is far fuller than AAᵀ."""
    coupling = lengths[lengths > 1].astype(float)
    return size > 2000 and coupling.size < size / 2 and coupling @ coupling > 30 * lengths.sum()


def grounded(
    analysis: Analysis, matrix: Sparse, rows: Array, weights: Array, diagonal: Array
) -> tuple[Factor, Array, Array]:
    """A factor of the short rows' matrix, which may be singular, and the border that goes with it.

    Unknowns with a vanishing pivot are tied to zero, and rows of negative weight untie them again.
    `diagonal` includes the long rows.
    """
    own = matrix.diagonal()
    units = np.where(own > 0, own, diagonal)
    with suppress(NotDefinite):
        factor = analysis.factor(matrix)
        if (factor.pivots() > _SMALL_PIVOT * units).all():
            return factor, rows, weights
    pivots = analysis.factor(matrix + sp.diags_array(1e-13 * units)).pivots() / units
    weak = np.argsort(pivots)[: min(np.count_nonzero(pivots <= _SMALL_PIVOT), len(rows))]
    ties = sp.eye_array(own.size, format="csr")[weak]
    factor = analysis.factor(matrix + ties.T @ sp.diags_array(units[weak]) @ ties)
    return factor, np.vstack([rows, ties.toarray()]), np.concatenate([weights, -units[weak]])


class Border:
    """Solves S x + Uᵀ y = g and U x − y / w = f through the Schur complement of a factored S."""

    def __init__(self, solve: Callable[[Array], Array], rows: Array, weights: Array) -> None:
        self._solve_inner, self.rows = solve, rows
        self.nbytes = 2 * rows.nbytes
        if len(rows):
            self.responses = solve(rows.T)
            complement = rows @ self.responses
            self._units = (np.abs(complement.diagonal()) + 1 / np.abs(weights)) ** -0.5
            # The slight excess keeps dependent rows from making the complement singular.
            np.fill_diagonal(complement, complement.diagonal() * (1 + 2.0**-46) + 1 / weights)
            *self._factor, failed = lapack.dgetrf(complement * self._units * self._units[:, None])
            if failed or not np.isfinite(self._factor[0]).all():
                raise NotDefinite

    def solve(self, gradient: Array, target: Array | float = 0.0) -> tuple[Array, Array]:
        x = self._solve_inner(gradient)
        if not len(self.rows):
            return x, np.zeros(0)
        units = self._units if x.ndim == 1 else self._units[:, None]
        y = units * lapack.dgetrs(*self._factor, units * (self.rows @ x - target))[0]
        return x - self.responses @ y, y
