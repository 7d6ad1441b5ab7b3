"""Diagonalises two dense Gram matrices at once, so that any weighted sum inverts in O(n²)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.background import matmul
from lsqfront_server.engine.backend.norms import EPS

WEAK = 1e-3
"""An eigenvalue below this share of the largest has lost digits that may matter."""
PROBES = 8
PROBE_CAUTION = 6.0
"""Eight probes fall short by this factor once in 170,000 tries."""


class Pencil:
    """Columns Z with Zᵀ(aF + bS)Z diagonal, spanning all but the null space that F and S share.

    `values` has a row for each of F and S.
    """

    def __init__(self, first: Array, second: Array) -> None:
        if _is_positive_diagonal(second):
            self.vectors, values = _against_diagonal(first, second.diagonal())
            self.values = np.array([values, np.ones(len(first))])
        elif _is_positive_diagonal(first):
            self.vectors, values = _against_diagonal(second, first.diagonal())
            self.values = np.array([np.ones(len(first)), values])
        else:
            balance = (np.trace(first) or 1.0) / (np.trace(second) or 1.0)
            self.vectors, values = _against_definite(first, first + balance * second)
            others = (1 - values) / balance
            # That difference cancels exactly where a large weight needs the digits.
            weak = self.vectors[:, values > 1 - WEAK]
            others[values > 1 - WEAK] = np.einsum("ij,ij->j", weak, matmul(second, weak))
            self.values = np.maximum([values, others], 0)

    def spectrum(self, first_weight: float, second_weight: float) -> Array:
        return np.asarray(first_weight * self.values[0] + second_weight * self.values[1])

    def residual_dof(self, first_weight: float, second_weight: float, rows: int) -> float:
        """Rows − trace H for the first term, as a sum of terms that are never negative."""
        first, second = self.values[:, np.argsort(-self.values[0])[:rows]]
        shares = second_weight * second / (first_weight * first + second_weight * second)
        return rows - len(shares) + float(shares.sum())


class ProbedPencil(Pencil):
    """The pencil of two matrices' Gram matrices, with an estimate of what is off the diagonal."""

    def __init__(self, matrices: Sequence[Array | Sparse], grams: Sequence[Array]) -> None:
        super().__init__(*grams)
        self.noise = noise = np.random.default_rng(0).standard_normal(
            (self.vectors.shape[1], PROBES)
        )
        mixed = self.vectors @ noise
        misses = [
            self.vectors.T @ (matrix.T @ (matrix @ mixed)) - values[:, None] * noise
            for matrix, values in zip(matrices, self.values, strict=True)
        ]
        self.misses = np.array(misses)
        """What is off the diagonal of each matrix, times `noise`."""
        self._row_squares = np.mean(self.misses**2, axis=2)

    def coupling(self, weights: Array) -> float:
        """A bound on ‖D^-½ (ZᵀHZ − D) D^-½‖, where D is the spectrum."""
        inverse = 1 / self.spectrum(*weights)
        return float(PROBE_CAUTION * weights @ np.sqrt(self._row_squares @ inverse * inverse.max()))


class SharpPencil(Pencil):
    """A pencil whose small eigenvalues come from the matrices A, and not from their squares.

    An eigenvalue of AᵀA errs by ε, which hides singular values below √ε. So the vectors that A
    shrinks are turned by an SVD of their images, and all that is off the diagonal is measured.
    """

    def __init__(self, matrices: Sequence[Array | Sparse], rough: Pencil) -> None:
        self.vectors = rough.vectors.copy()
        for matrix, values in zip(matrices, rough.values, strict=True):
            if (weak := values < WEAK * values.max()).any():
                triangle = lapack.by_numpy(
                    np.linalg.qr, matmul(matrix, self.vectors[:, weak]), mode="r"
                )
                turn = lapack.by_numpy(np.linalg.svd, triangle)[2].T
                self.vectors[:, weak] = matmul(self.vectors[:, weak], turn)
        grams = [matmul(image.T, image) for image in (matmul(m, self.vectors) for m in matrices)]
        self.values = np.array([gram.diagonal() for gram in grams])
        self._squares = [(gram - np.diag(gram.diagonal())) ** 2 for gram in grams]

    def coupling(self, weights: Array) -> float:
        """As for `ProbedPencil`."""
        inverse = 1 / self.spectrum(*weights)
        return float(weights @ np.sqrt([inverse @ squares @ inverse for squares in self._squares]))


def _is_positive_diagonal(matrix: Array) -> bool:
    return bool((matrix.diagonal() > 0).all() and np.count_nonzero(matrix) == len(matrix))


def _against_diagonal(matrix: Array, diagonal: Array) -> tuple[Array, Array]:
    scale = diagonal[:, None] ** -0.5
    values, vectors = lapack.eigh(_scaled(matrix, scale), overwrite_a=True)
    vectors *= scale
    return vectors, np.maximum(values, 0)


def _against_definite(matrix: Array, total: Array) -> tuple[Array, Array]:
    """Pivoted Cholesky picks the variables on which `total` is definite."""
    size = len(total)
    if not total.any():
        return np.zeros((size, 0)), np.zeros(0)
    scale = np.where(total.diagonal() > 0, total.diagonal(), np.inf)[:, None] ** -0.5
    factor, pivots, rank, _ = lapack.dpstrf(
        _scaled(total, scale), 10 * size * EPS, lower=True, overwrite_a=True
    )
    kept, lower = pivots[:rank] - 1, np.asfortranarray(factor[:rank, :rank])
    chosen = _scaled(matrix[kept].take(kept, axis=1), scale[kept])
    reduced, _ = lapack.dsygst(chosen, lower, lower=True, overwrite_a=True)
    values, rotation = lapack.eigh(reduced, overwrite_a=True)
    vectors = np.zeros((size, rank))
    vectors[kept] = lapack.back_substituted(lower, rotation)
    vectors *= scale
    return vectors, values


def _scaled(symmetric: Array, scale: Array) -> Array:
    """Times a column of scales on both sides, in the layout that LAPACK takes without a copy."""
    result = symmetric * scale
    result *= scale.T
    return np.asarray(result.T)
