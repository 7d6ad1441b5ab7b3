"""Operators that act on each entry alone."""

from __future__ import annotations

from dataclasses import dataclass

import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_count, as_finite, assign
from lsqfront.ops.base import Operator


@dataclass(frozen=True, eq=False)
class Identity(Operator):
    """Leaves x as it is; `Term(Identity(n))` is ‖x‖²."""

    size: int

    def __post_init__(self) -> None:
        assign(self, size=as_count(self.size, "The size of an identity"))

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def entries(self) -> float:
        return self.size

    def apply(self, x: Array) -> Array:
        return x.copy()

    def adjoint(self, y: Array) -> Array:
        return y.copy()

    def to_sparse(self) -> Sparse:
        return sp.eye_array(self.size, format="csr")


@dataclass(frozen=True, eq=False)
class Diagonal(Operator):
    """Multiplies each entry by its own factor."""

    values: Array

    def __post_init__(self) -> None:
        assign(self, values=as_finite(self.values, "The diagonal").ravel())

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.size, self.values.size

    @property
    def entries(self) -> float:
        return self.values.size

    @property
    def is_complex(self) -> bool:
        return self.values.dtype.kind == "c"

    def apply(self, x: Array) -> Array:
        return self.values * x

    def adjoint(self, y: Array) -> Array:
        return self.values.conj() * y

    def to_sparse(self) -> Sparse:
        return sp.diags_array(self.values, format="csr")
