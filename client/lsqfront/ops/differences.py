"""Differences along one axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_count, as_finite_real, assign
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

MAX_ORDER = 32


@dataclass(frozen=True, eq=False)
class Differences(Operator):
    """`np.diff(x, order)`, with no wrap-around.

    With increasing `positions` it is order! times the divided difference, which estimates that
    derivative: it is zero for polynomials of lower degree, and plain at unit spacing.
    """

    size: int
    order: int = 1
    positions: Array | None = None

    def __post_init__(self) -> None:
        assign(self, size=as_count(self.size, "The number of samples"))
        assign(self, order=as_count(self.order, "The order of the differences"))
        if self.order > MAX_ORDER:
            raise ProblemError(f"The order is {self.order}; the limit is {MAX_ORDER}.")
        if self.positions is None:
            return
        positions = as_finite_real(self.positions, "positions").ravel()
        if positions.size != self.size:
            raise ProblemError(f"positions has {positions.size} entries for {self.size} samples.")
        if (stalled := np.diff(positions) <= 0).any():
            raise ProblemError(
                f"positions must increase, but entry {stalled.argmax() + 1} does not; "
                "lf.models.smooth takes them in any order."
            )
        assign(self, positions=positions)

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.size - self.order, 0), self.size

    @property
    def entries(self) -> float:
        return self.shape[0] * (self.order + 1)

    def spacing(self, level: int) -> Array | float:
        """What the differences of this level, from 1 to `order`, are divided by."""
        if self.positions is None:
            return 1.0
        return (self.positions[level:] - self.positions[:-level]) / level

    def apply(self, x: Array) -> Array:
        for level in range(1, self.order + 1):
            x = np.diff(x) if self.positions is None else np.diff(x) / self.spacing(level)
        return x

    def adjoint(self, y: Array) -> Array:
        if self.shape[0] == 0:
            return np.zeros(self.size, y.dtype)
        for level in range(self.order, 0, -1):
            y = np.diff(y / -self.spacing(level), prepend=0.0, append=0.0)
        return y

    def stencils(self) -> Array:
        """Row i's entries, which lie in columns i to i + order. It may be read-only."""
        even = self.positions is None
        stencils = np.ones((1 if even else self.size, 1))
        for level in range(1, self.order + 1):
            earlier, later = (stencils, stencils) if even else (stencils[:-1], stencils[1:])
            stencils = np.pad(later, ((0, 0), (1, 0))) - np.pad(earlier, ((0, 0), (0, 1)))
            stencils /= np.reshape(self.spacing(level), (-1, 1))
        return np.broadcast_to(stencils, (self.shape[0], self.order + 1))

    def to_sparse(self) -> Sparse:
        rows, width = self.shape[0], self.order + 1
        index: type = np.int32 if self.size * width < 2**31 else np.int64
        columns: Array = np.arange(rows, dtype=index)[:, None] + np.arange(width, dtype=index)
        starts: Array = np.arange(rows + 1, dtype=index) * width
        return sp.csr_array((self.stencils().flatten(), columns.ravel(), starts), shape=self.shape)
