"""One operator, applied to each channel of an image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_count, assign
from lsqfront.ops.base import Operator, as_operator


@dataclass(frozen=True, eq=False)
class Channels(Operator):
    """`kron(operator, eye(count))`: the channels are the last axis of x and of the rows."""

    operator: Operator
    count: int

    def __post_init__(self) -> None:
        count = as_count(self.count, "The number of channels")
        assign(self, operator=as_operator(self.operator), count=count)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.operator.shape
        return rows * self.count, columns * self.count

    @property
    def parts(self) -> tuple[Operator, ...]:
        return (self.operator,)

    @property
    def entries(self) -> float:
        return self.operator.entries * self.count

    def apply(self, x: Array) -> Array:
        return self._on_each(self.operator.apply, x)

    def adjoint(self, y: Array) -> Array:
        return self._on_each(self.operator.adjoint, y)

    def to_sparse(self) -> Sparse:
        return sp.kron(self.operator.to_sparse(), sp.eye_array(self.count), format="csr")

    def _on_each(self, product: Callable[[Array], Array], vector: Array) -> Array:
        channels = vector.reshape(-1, self.count).T.copy()
        return np.stack([product(channel) for channel in channels], axis=-1).ravel()
