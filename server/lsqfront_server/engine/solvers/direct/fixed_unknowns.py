"""Constraints that each fix one unknown, which the normal equations can simply leave out."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide


class FixedUnknowns:
    """Raises `Unsuited` unless each row is ±1 at its own unknown, so that x is exact there."""

    def __init__(self, model: Model) -> None:
        if not all(map(_picks_unknowns, model.constraints)):
            raise Unsuited("its constraints do more than fix unknowns; use 'kkt'")
        self._size, self._matrices = model.size, [part.matrix for part in model.constraints]
        self.columns = np.concatenate([np.zeros(0, int), *(m.indices for m in self._matrices)])
        if np.bincount(self.columns).max(initial=0) > 1:
            raise Unsuited("an unknown is fixed twice; use 'kkt'")

    def start(self, rhs: RightHandSide) -> Array:
        """The fixed values, and zero elsewhere."""
        x = np.zeros(self._size)
        for matrix, values in zip(self._matrices, rhs.constraints, strict=True):
            if values is not None:
                x[matrix.indices] = matrix.data * values
        return x

    def zeroed(self, vectors: Array) -> Array:
        """With zeros in the rows of the fixed unknowns."""
        if self.columns.size:
            vectors = vectors.copy(order="K")
            vectors[self.columns] = 0.0
        return vectors

    def uncoupled(self, gram: Array | Sparse) -> Array | Sparse:
        """Leaves the fixed unknowns only their diagonal entries."""
        if not self.columns.size:
            return gram
        is_free = self.zeroed(np.ones(self._size))
        free = sp.diags_array(is_free, format="csr")
        return free @ gram @ free + sp.diags_array((1 - is_free) * gram.diagonal(), format="csr")

    def multipliers(self, descent: Array) -> tuple[Array, ...]:
        return tuple(matrix @ descent for matrix in self._matrices)


def _picks_unknowns(part: WeightedOperator) -> bool:
    if not part.is_dense and part.operator.entries > part.rows:
        return False
    return bool((np.diff(part.matrix.indptr) == 1).all() and (np.abs(part.matrix.data) == 1).all())
