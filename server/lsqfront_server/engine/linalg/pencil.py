"""Diagonalises two dense Gram matrices at once, so that any weighted sum inverts in O(n²)."""

from __future__ import annotations

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from lsqfront.arrays import Array
from lsqfront_server.engine.model import EPS


class Pencil:
    """Columns Z with Zᵀ(aF + bS)Z diagonal, spanning all but the null space that F and S share."""

    def __init__(self, first: Array, second: Array) -> None:
        if _is_positive_diagonal(second):
            self.vectors, self.first = _against_diagonal(first, second.diagonal())
            self.second = np.ones(len(first))
        elif _is_positive_diagonal(first):
            self.vectors, self.second = _against_diagonal(second, first.diagonal())
            self.first = np.ones(len(first))
        else:
            balance = (np.trace(first) or 1.0) / (np.trace(second) or 1.0)
            self.vectors, self.first = _against_definite(first, first + balance * second)
            # Not 1 − first, which would cancel exactly where a large weight needs the digits.
            self.second = np.maximum(np.sum(self.vectors * (second @ self.vectors), axis=0), 0)

    def spectrum(self, first_weight: float, second_weight: float) -> Array:
        return np.asarray(first_weight * self.first + second_weight * self.second)

    def freedom(self, first_weight: float, second_weight: float, rows: int) -> float:
        """Rows − trace H for the first term, as a sum of terms that are never negative."""
        reached = np.argsort(-self.first)[:rows]
        second = second_weight * self.second[reached]
        return (
            rows
            - len(reached)
            + float(np.sum(second / (first_weight * self.first[reached] + second)))
        )


def _is_positive_diagonal(matrix: Array) -> bool:
    return bool((matrix.diagonal() > 0).all() and np.count_nonzero(matrix) == len(matrix))


def _against_diagonal(matrix: Array, diagonal: Array) -> tuple[Array, Array]:
    scale = diagonal[:, None] ** -0.5
    values, vectors = scipy.linalg.eigh(matrix * scale * scale.T, driver="evd", overwrite_a=True)
    return vectors * scale, np.maximum(values, 0)


def _against_definite(matrix: Array, total: Array) -> tuple[Array, Array]:
    """Pivoted Cholesky picks the variables on which `total` is definite."""
    if not total.any():
        return np.zeros((len(total), 0)), np.zeros(0)
    scale = np.where(total.diagonal() > 0, total.diagonal(), np.inf)[:, None] ** -0.5
    factor, pivots, rank, _ = lapack.dpstrf(total * scale * scale.T, tol=10 * len(total) * EPS)
    kept, upper = pivots[:rank] - 1, np.asfortranarray(factor[:rank, :rank])
    reduced, _ = lapack.dsygst((matrix * scale * scale.T)[np.ix_(kept, kept)], upper)
    values, rotation = scipy.linalg.eigh(reduced, lower=False, driver="evd", overwrite_a=True)
    vectors = np.zeros((len(total), rank))
    vectors[kept] = scipy.linalg.solve_triangular(upper, rotation, check_finite=False)
    return vectors * scale, np.maximum(values, 0)
