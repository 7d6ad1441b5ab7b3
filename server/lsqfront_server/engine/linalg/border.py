"""Keeps a few long rows out of the normal equations, which they would fill in."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.cholesky import NotDefinite


def long_row_length(lengths: Array, size: int) -> float:
    """The length from which rows go in the border; inf if none should."""
    limit = max(3 * size**0.5, 200)
    long = lengths[lengths >= limit]
    is_few = long.size <= max(100, 4 * long.sum() / size) and long.size < size / 4
    return float(limit) if long.size and is_few else np.inf


def fills_in(lengths: Array, size: int) -> bool:
    """Whether rows of these lengths are few and long, so that AᵀA is far fuller than AAᵀ."""
    coupling = lengths[lengths > 1].astype(float)
    return size > 2000 and coupling.size < size / 2 and coupling @ coupling > 30 * lengths.sum()


class Border:
    """Solves S x + Uᵀ y = g and U x − y / w = f through the Schur complement of a factored S."""

    def __init__(self, solve: Callable[[Array], Array], rows: Array, weights: Array) -> None:
        self.solve_inner, self.rows = solve, rows
        self.nbytes = 2 * rows.nbytes
        if len(rows):
            self.responses = solve(rows.T)
            complement = rows @ self.responses
            # The slight excess keeps dependent rows from making the complement singular.
            np.fill_diagonal(complement, complement.diagonal() * (1 + 2.0**-46) + 1 / weights)
            try:
                self.complement = scipy.linalg.cho_factor(complement)
            except ValueError:
                raise NotDefinite from None

    def solve(self, gradient: Array, gap: Array | float = 0.0) -> tuple[Array, Array]:
        x = self.solve_inner(gradient)
        if not len(self.rows):
            return x, np.zeros(0)
        y = scipy.linalg.cho_solve(self.complement, self.rows @ x - gap, check_finite=False)
        return x - self.responses @ y, y
