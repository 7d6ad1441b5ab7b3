"""Dense solvers for the augmented system, and the choice of independent rows and columns.

Householder QR with sorted rows and pivoted columns errs little in each row, however far apart the
weights are (Cox and Higham, 1998). So a constraint is just a very heavy row.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.refusals import Unsuited

_HEAVY = 2.0**200
"""Stands for the root of an infinite weight: far beyond rounding, and far below overflow."""


class Householder:
    """QR of the weighted rows, on `columns` only, which must be independent."""

    def __init__(
        self, matrix: Array, weights: Array, columns: Array | None = None, pivot: bool = True
    ) -> None:
        self.size = matrix.shape[1]
        self.columns = np.arange(self.size) if columns is None else columns
        self.roots = np.minimum(np.sqrt(weights), _HEAVY)
        weighted = np.multiply(
            matrix if columns is None else matrix[:, columns], self.roots[:, None], order="F"
        )
        self.order: Array | slice = slice(None)
        if pivot:
            self.order = np.argsort(-np.abs(weighted).max(axis=1, initial=0.0), kind="stable")
            self.reflectors, self.tau, pivots = pivoted_qr(weighted[self.order])
            self.columns = self.columns[pivots]
        else:
            work = 64 * self.size
            self.reflectors, self.tau = lapack.dgeqrf(weighted, work, overwrite_a=True)[:2]
        self.triangle = np.asfortranarray(self.reflectors[: self.columns.size])
        self.nbytes = self.reflectors.nbytes + self.triangle.nbytes
        if not self.triangle.diagonal().all():
            raise Unsuited("its triangular factor is singular")

    def condition(self) -> float:
        """An estimate of the weighted matrix's condition number."""
        return float(1 / max(lapack.dtrcon(self.triangle)[0], 1e-300))

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        rank = self.columns.size
        x, residual = np.zeros(self.size), self.roots * target
        if rank:
            rotated = self.rotate(residual[self.order, None], "T")
            forward = lapack.dtrtrs(self.triangle, -gradient[self.columns], trans=1)[0]
            x[self.columns] = lapack.dtrtrs(self.triangle, rotated[:rank, 0] - forward)[0]
            rotated[:rank, 0] = forward
            residual[self.order] = self.rotate(rotated, "N")[:, 0]
        return x, -self.roots * residual

    def rotate(self, block: Array, transpose: str) -> Array:
        """Q or Qᵀ times the block."""
        work = 1 if block.shape[1] == 1 else 64 * block.shape[1] + 4160
        return np.asarray(lapack.dormqr("L", transpose, self.reflectors, self.tau, block, work)[0])


class LeastNorm:
    """Minimises xᵀEx subject to independent rows: the transposed system with x and y swapped."""

    def __init__(self, matrix: Array, curvature: Array) -> None:
        self.transposed = Householder(matrix.T, curvature.min() / curvature)
        self.unit = curvature.min()
        self.nbytes = self.transposed.nbytes

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        y, x = self.transposed.solve(gradient / self.unit, -target)
        return -x, y * self.unit

    def null_space(self) -> Array:
        """An orthonormal basis of the null space, in the variables √E x."""
        size, rank = self.transposed.reflectors.shape
        basis = np.eye(size, size - rank, -rank, order="F")
        if rank:
            basis[self.transposed.order] = self.transposed.rotate(basis, "N")
        return basis


def pivoted_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """LAPACK's packed factor, its scalars, and the order of the columns."""
    if not matrix.size:
        return matrix, np.zeros(0), np.arange(matrix.shape[1])
    packed, pivots, tau = lapack.dgeqp3(matrix, 34 * (matrix.shape[1] + 1))[:3]
    return packed, tau, pivots - 1


def ranked_columns(matrix: Array) -> tuple[Array, Array]:
    """Columns from most to least independent, and how far each unit column is from those before."""
    packed, _, pivots = pivoted_qr(_unit_columns(matrix))
    return pivots, np.abs(packed.diagonal())


def with_clear_rank(matrix: Array, noise: float) -> Array:
    """Replaces each unit column within `noise` of the others by its exact combination of them."""
    packed, _, pivots = pivoted_qr(_unit_columns(matrix))
    rank = np.count_nonzero(np.abs(packed.diagonal()) > noise)
    if rank in (0, matrix.shape[1]):
        return matrix
    inverse = lapack.dtrtri(np.triu(packed[:rank, :rank]))[0]
    shares = inverse @ packed[:rank, rank:]
    # What the noise alone could have put there would make that column's unknown undetermined.
    shares[np.abs(shares) < np.minimum(noise * np.linalg.norm(inverse, axis=1), 1e-3)[:, None]] = 0
    result, lengths = matrix.copy(), np.linalg.norm(matrix[:, pivots[rank:]], axis=0)
    result[:, pivots[rank:]] = _unit_columns(matrix[:, pivots[:rank]]) @ shares * lengths
    return result


def independent_rows(matrix: Array, kept: int) -> Array:
    """As many independent rows as the matrix has columns, starting with its first `kept`."""
    rows, rank = matrix.shape
    if rows == rank or rank == kept:
        return np.arange(rank)
    favoured = _unit_columns(matrix) * np.where(np.arange(rows) < kept, _HEAVY, 1.0)[:, None]
    return np.sort(pivoted_qr(favoured.T)[2][:rank])


def _unit_columns(matrix: Array) -> Array:
    lengths = np.linalg.norm(matrix, axis=0)
    return np.asarray(matrix / np.where(lengths > 0, lengths, 1.0))
