"""One operator, applied to each channel of an image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_count, assign
from lsqfront.ops.base import Composition, Operator, as_operator

SMALL_ENTRIES = 5000
"""With fewer, calling an operator takes longer than its arithmetic."""
FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Channels(Composition):
    """`kron(operator, eye(count))`: the channels are the last axis of x and of the rows."""

    operator: Operator
    count: int

    def __post_init__(self) -> None:
        count = as_count(self.count, "The number of channels")
        operator = as_operator(self.operator)
        if isinstance(operator, Channels):
            count, operator = operator.count * count, operator.operator
        assign(self, operator=operator, count=count)

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.operator.shape
        return rows * self.count, columns * self.count

    @property
    def parts(self) -> tuple[Operator, ...]:
        return (self.operator,)

    @cached_property
    def entries(self) -> float:
        return self.operator.entries * self.count

    def apply(self, x: Array) -> Array:
        if self.shared_matrix is not None:
            return np.ravel(self.shared_matrix @ x.reshape(-1, self.count))
        return self._on_each(self.operator.apply, x)

    def adjoint(self, y: Array) -> Array:
        if self.shared_matrix is not None:
            return np.ravel(self.shared_matrix.T @ y.conj().reshape(-1, self.count)).conj()
        return self._on_each(self.operator.adjoint, y)

    def to_sparse(self) -> Sparse:
        matrix = self.operator.to_sparse() if self.shared_matrix is None else self.shared_matrix
        return sp.kron(matrix, sp.eye_array(self.count), format="csr")

    @cached_property
    def shared_matrix(self) -> Sparse | None:
        """A small operator's matrix, where taking the channels in turn would make many calls."""
        inner = self.operator
        if self.count <= FEW_CHANNELS and not inner.parts:
            return None
        is_small = inner.entries <= SMALL_ENTRIES and inner.is_complex_linear
        return inner.to_sparse() if is_small else None

    def _on_each(self, product: Callable[[Array], Array], vector: Array) -> Array:
        channels = vector.reshape(-1, self.count).T.copy()
        return np.stack([product(channel) for channel in channels], axis=-1).ravel()
