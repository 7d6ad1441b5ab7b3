"""A problem as methods see it: real operators, held apart from their right-hand sides."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Lags, Matrix, Operator, Scaled
from lsqfront_server.engine.linalg import background

EPS = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class Part:
    """The operator A of a term or constraint, with a term's row weights W (bool or float)."""

    name: str
    operator: Operator
    row_weights: Array | None = None
    reports_multipliers: bool = True

    @property
    def rows(self) -> int:
        return self.operator.shape[0]

    @cached_property
    def is_dense(self) -> bool:
        """Whether A was given as a dense array, or is quicker to work with as one."""
        operator = self.operator
        if not isinstance(operator, Matrix):
            return isinstance(operator, Lags)
        rows, columns = operator.shape
        is_full = min(rows, columns) > 50 and operator.entries > max(rows * columns / 5, 50_000)
        return operator.is_dense or is_full

    @property
    def is_sparse_matrix(self) -> bool:
        """Whether A is a sparse matrix, perhaps scaled."""
        core = self.operator.operator if isinstance(self.operator, Scaled) else self.operator
        return isinstance(core, Matrix) and not (core.is_dense or self.is_dense)

    @cached_property
    def curvature(self) -> Array | None:
        """The diagonal of AᵀWA, where A is square and diagonal."""
        rows, columns = self.operator.shape
        if rows != columns or not self.operator.entries <= (rows**2 if self.is_dense else rows):
            return None
        matrix: Sparse = self.dense_or_csr()
        filled = np.count_nonzero(matrix if self.is_dense else matrix.data)
        if filled > np.count_nonzero(diagonal := matrix.diagonal()):
            return None
        with np.errstate(over="ignore", under="ignore"):
            squares = self.weigh(diagonal**2)
        is_in_range = ((squares > 1e-200) & (squares < 1e200)) | (self.weigh(diagonal != 0) == 0)
        return squares if is_in_range.all() else None

    @cached_property
    def ridge_weight(self) -> float:
        """The c for which AᵀWA is c times the identity, where A is diagonal; otherwise 0."""
        curvature = self.curvature
        return 0.0 if curvature is None or np.ptp(curvature) else float(curvature[0])

    @cached_property
    def matrix(self) -> Sparse:
        """A as CSR, without W. Its arrays may be read-only."""
        return self.operator.to_sparse()

    def dense(self) -> Array:
        """A as a dense array, without W. It may be read-only."""
        return self._array if self.is_dense else np.asarray(self.matrix.toarray())

    @cached_property
    def _array(self) -> Array:
        operator = self.operator
        if isinstance(operator, Matrix) and operator.is_dense:
            return np.asarray(operator.values)
        return operator.to_dense() if isinstance(operator, Lags) else self.matrix.toarray()

    def dense_or_csr(self) -> Array | Sparse:
        """A without W: dense if it `is_dense`, and otherwise CSR."""
        return self.dense() if self.is_dense else self.matrix

    @cached_property
    def gram(self) -> Sparse:
        """AᵀWA as CSR."""
        weighted = self.matrix
        if self.row_weights is not None:
            weighted = sp.diags_array(self.row_weights.astype(float)) @ weighted
        return background.matmul(self.matrix.T.tocsr(), weighted)

    def dense_gram(self) -> Array:
        """AᵀWA as a dense array, which the caller must not change."""
        return self._gram_of_dense if self.is_dense else np.asarray(self.gram.toarray())

    @cached_property
    def _gram_of_dense(self) -> Array:
        if isinstance(self.operator, Lags):
            return self.operator.gram(self.row_weights)
        matrix = self.dense()
        if self.row_weights is not None:
            matrix = np.sqrt(self.row_weights, dtype=float)[:, None] * matrix
        return np.asarray(background.matmul(matrix.T, matrix))

    def weight_diagonal(self) -> Array:
        """W as a new array of floats, which are ones where there are no row weights."""
        return self.weigh(np.ones(self.rows))

    def weigh(self, rows: Array) -> Array:
        return rows if self.row_weights is None else self.row_weights * rows

    def pull_back(self, rows: Array) -> Array:
        """AᵀW rows."""
        return self.operator.adjoint(self.weigh(rows))

    def misfit(self, x: Array, target: Array | None) -> Array:
        """Ax − b."""
        image = self.operator.apply(x)
        return image if target is None else image - target


@dataclass(frozen=True, eq=False)
class Targets:
    """One right-hand side: a flat b for each term and d for each constraint; None is zero.

    The driver reuses the same object at every weight, so a method may key a
    `WeakKeyDictionary` on it.
    """

    terms: tuple[Array | None, ...]
    constraints: tuple[Array | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Model:
    size: int
    terms: tuple[Part, ...]
    constraints: tuple[Part, ...] = ()
    bounds: tuple[Array, Array] | None = None
    """Lower and upper, each of `size` entries, with ±inf where there is none."""
    blocks: tuple[slice, ...] = ()
    memory_bytes: int = 8 << 30
    """What a method may allocate. One that needs more raises `Unsuited` first."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.terms + self.constraints

    def operators(self) -> Iterator[Operator]:
        """Every operator, those inside compositions too."""
        pending = [part.operator for part in self.parts]
        while pending:
            operator = pending.pop()
            pending.extend(operator.parts)
            yield operator

    @property
    def is_mostly_dense(self) -> bool:
        """Whether a tenth or more of all the rows are in dense arrays."""
        dense = sum(part.rows for part in self.parts if part.is_dense)
        return 10 * dense >= sum(part.rows for part in self.parts)

    @cached_property
    def is_tangled(self) -> bool:
        """Whether the terms have a random pattern, whose factor would be nearly full."""
        return _is_tangled(self.terms, self.size)

    @cached_property
    def has_tangled_constraints(self) -> bool:
        return _is_tangled(self.constraints, self.size)

    def costs(self, targets: Targets, x: Array) -> Array:
        """Each term's cost, without its weight."""
        return self.descent(np.zeros(len(self.terms)), targets, x)[1]

    def descent(self, weights: Array, targets: Targets, x: Array) -> tuple[Array, Array]:
        """Σ λAᵀW(b − Ax), and each term's cost."""
        gradient = np.zeros(self.size)
        costs = np.zeros(len(self.terms))
        for index, (term, target) in enumerate(zip(self.terms, targets.terms, strict=True)):
            misfit = term.misfit(x, target)
            weighted = term.weigh(misfit)
            with np.errstate(over="ignore"):  # A cost beyond float64 is inf, and x is still right.
                costs[index] = dot(misfit, weighted)
            if weights[index]:
                gradient -= weights[index] * term.operator.adjoint(weighted)
        return gradient, costs

    def relative_error(self, change: Array, x: Array, scale: float = 0.0) -> float:
        """‖change‖ / ‖x‖, for all of x or for its worst block.

        Zero has no relative error, so a block counts as no smaller than the rounding error of
        the whole, or of `scale`, the size that the data would lead one to expect of x.
        """
        size = norm(x)
        floor = max(EPS * max(size, scale), sys.float_info.min)
        errors = [norm(change) / max(size, floor)]
        errors += [norm(change[block]) / max(norm(x[block]), floor) for block in self.blocks]
        return max(errors) if np.isfinite([size, *errors]).all() else np.inf


def _is_tangled(parts: tuple[Part, ...], size: int) -> bool:
    """Whether steps through the sparse matrices lead from one unknown to ever more of them.

    A mesh grows slowly and has small separators; a random pattern has none, so its factor
    is nearly full. A few long rows or columns also spread fast, but cause little fill, so
    the steps avoid them.
    """
    sparse = [part for part in parts if part.is_sparse_matrix]
    stored = sum(part.operator.entries for part in sparse)
    if stored <= sum(part.operator.entries for part in parts if part.is_dense):
        return False
    matrices = [part.matrix for part in sparse if part.matrix.nnz > part.rows]
    if all(_widest_row(matrix) < size / 500 for matrix in matrices):
        return False  # A narrow band, which spares the passes below.
    counts = sum(np.bincount(matrix.indices, minlength=size) for matrix in matrices)
    columns = np.asarray(counts) < max(size, *(m.shape[0] for m in matrices)) / 10
    short_rows = [np.diff(matrix.indptr) < size / 10 for matrix in matrices]
    reached, count = np.zeros(size), 0
    marks = np.random.default_rng(0).random(size)  # Equal marks could cancel.
    for matrix in matrices:
        starts = matrix.indices[matrix.nnz // 2 :][:4]
        reached[starts] = marks[starts]
    enough = min(size / 2, 50_000)
    while 1.9 * count <= (grown := int(np.count_nonzero(reached))) < enough:
        pairs, count = zip(matrices, short_rows, strict=True), grown
        with np.errstate(all="ignore"):
            spread = sum(m.T @ (rows * (m @ (columns * reached))) for m, rows in pairs)
        reached = np.where(spread != 0, marks, reached)
    return grown >= enough


def _widest_row(matrix: Sparse) -> int:
    """The most that a row's first and last stored columns differ."""
    filled = np.diff(matrix.indptr) > 0
    firsts, lasts = matrix.indptr[:-1][filled], matrix.indptr[1:][filled] - 1
    return int(abs(matrix.indices[lasts] - matrix.indices[firsts]).max())


def dot(one: Array, other: Array) -> float:
    """On long vectors, BLAS would leave its threads spinning on the cores that kernels need."""
    return float(one @ other if one.size < 10_000 else np.einsum("i,i", one, other))


def norm(vector: Array) -> float:
    """The 2-norm, also where the squares would overflow or underflow."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        squared = dot(vector, vector)
        if 1e-280 < squared < 1e280:
            return float(squared**0.5)
        peak = float(np.abs(vector).max(initial=0.0))
        return peak * float(np.linalg.norm(vector / peak)) if 0 < peak < np.inf else peak
