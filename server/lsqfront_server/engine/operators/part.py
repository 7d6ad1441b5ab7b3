"""The operator of one term or constraint, and the forms in which methods ask for it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.losses import Loss
from lsqfront.ops import Identity, Lags, Matrix, Operator, Scaled
from lsqfront.ops.base import Composition
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.operators.canonical import Tags, band_stencils, is_moderate, tags_of


@dataclass(frozen=True, eq=False)
class WeightedOperator:
    """The operator A of a term or constraint, with a term's row weights W (bool or float)."""

    name: str
    operator: Operator
    row_weights: Array | None = None
    reports_multipliers: bool = True
    loss: Loss | None = None
    """None for the square. Only the methods on the planner's routes for losses read it."""

    @property
    def rows(self) -> int:
        return self.operator.shape[0]

    @property
    def has_loss(self) -> bool:
        """Whether some row that counts has a cost other than its square."""
        is_counted = self.rows > 0 and (self.row_weights is None or self.row_weights.any())
        return bool(self.loss and is_counted)

    @cached_property
    def tags(self) -> Tags:
        """A in canonical form, which says what structure it has however it was written."""
        return tags_of(self.operator)

    @cached_property
    def stencils(self) -> Array | None:
        """The core's rows as `band_stencils` gives them, if it is a sparse matrix of that form."""
        core = self.tags.core
        is_sparse = isinstance(core, Matrix) and not core.is_dense
        return band_stencils(core.to_sparse()) if is_sparse else None

    @cached_property
    def acts_on_single_unknowns(self) -> bool:
        """Whether each row has at most one entry, as in a diagonal or a selection."""
        core = self.tags.core
        has_matrix = isinstance(core, Matrix | Composition) and not core.is_complex
        if not has_matrix or core.entries > self.rows:
            return isinstance(core, Identity)
        return bool((np.diff(self.matrix.indptr) <= 1).all()) and is_moderate(self.matrix.data)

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

    def weighted_adjoint(self, rows: Array) -> Array:
        """AᵀW rows."""
        return self.operator.adjoint(self.weigh(rows))

    def misfit(self, x: Array, target: Array | None) -> Array:
        """Ax − b."""
        image = self.operator.apply(x)
        return image if target is None else image - target
