"""One function f(Kx − b) of the splitting, with its own state and penalty ρ.

The state is z, the block's own copy of Kx − b, and a dual y that is a subgradient of f at z. A
step moves s = z + y/ρ, and splits it again by the proximal map.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.losses import Loss
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.threads import even_edges, over_ranges
from lsqfront_server.engine.convex.splitting import kernels
from lsqfront_server.engine.convex.splitting.basis import Rows, inner, rms
from lsqfront_server.engine.convex.splitting.proximal import Function, Sum, slope_and_curvature

SAMPLED = 20_000
"""So many rows, evenly spread, show how far a block's z and y have moved."""
RELAXATION = 1.8
"""Anything below 2 converges, and this takes about half the steps of 1."""


class Measure(NamedTuple):
    cost: float
    """Without the weight."""
    gap: float
    """The Fenchel-Young gap f(Kx − b) + f*(y) − yᵀ(Kx − b), with the weight."""
    violation: float = 0.0
    """Of a constraint, relative to the size of its rows."""


class Block(ABC):
    is_constraint = False

    def __init__(self, rows: Rows, term: int | None) -> None:
        self.rows, self.term = rows, term
        self.weight = self.penalty = 1.0

    @abstractmethod
    def start(self, x: Array) -> None:
        """Sets z to Kx − b, and y to zero."""

    @abstractmethod
    def convert(self, x: Array) -> None:
        """Goes on in the precision of x."""

    @abstractmethod
    def update(self, x: Array) -> None:
        """One step of z and y."""

    @abstractmethod
    def add_target(self, total: Array, is_first: bool) -> None:
        """Adds Kᵀ(ρ(b + z) − y), less ρKᵀKx unless K `is_exact`: its part of the x-step.

        The first block overwrites `total`.
        """

    @abstractmethod
    def add_dual(self, total: Array) -> None:
        """Adds Kᵀy."""

    @abstractmethod
    def scale_dual(self, factor: float) -> None: ...

    @abstractmethod
    def measure(self, x: Array) -> Measure: ...

    @abstractmethod
    def sample(self) -> tuple[Array, Array]:
        """z and y, on rows enough to stand for all. They are new arrays."""

    @abstractmethod
    def cost_at(self, length: float) -> float:
        """About the cost, without the weight, were each residual this large."""

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in vars(self).values() if isinstance(held, np.ndarray))

    def _spacing(self, rows: int) -> int:
        every = rows // SAMPLED + 1
        while math.gcd(every, rows, self.rows.basis.size) > 1:  # Or it might keep to one column.
            every += 1
        return every


class RowBlock(Block):
    """Any function of any operator."""

    def __init__(
        self, rows: Rows, term: int | None, function: Function, target: Array | None
    ) -> None:
        super().__init__(rows, term)
        self.function, self.target, self.is_constraint = function, target, function.is_constraint

    def data(self) -> tuple[Array | None, Array | None]:
        """What Kx should be near, and the weights of those rows."""
        return self.function.data(self.target)

    def copy_of_x(self) -> Array:
        """Where K is a multiple of the identity, the x that gives z."""
        copy = self._z + self._target if self._target.size else self._z
        return np.divide(self.rows.basis.inward(copy), self.rows.scale, order="C")

    def start(self, x: Array) -> None:
        self._target = np.array(() if self.target is None else self.target, x.dtype)
        self._z = self._residuals(x)
        self.dual = np.zeros_like(self._z)
        self._image = self._target[:0] if self.rows.is_exact else self.rows.apply(x)
        self._edges = even_edges(self.rows.count, self._z)
        self.function.prepare(x.dtype)

    def convert(self, x: Array) -> None:
        z, dual = self._z, self.dual
        self.start(x)
        self._z, self.dual = z.astype(x.dtype), dual.astype(x.dtype)

    def update(self, x: Array) -> None:
        rows = self.rows
        image, scale = (
            (rows.basis.outward(x), rows.scale) if rows.is_identity else (rows.apply(x), 1)
        )
        numbers = np.array([scale, RELAXATION, 1 / self.penalty], x.dtype)
        over_ranges(kernels.move, self._edges, image, self._target, self._z, self.dual, numbers)
        self.function.split(self._z, self.dual, self.weight, self.penalty)
        if not rows.is_exact:
            self._image = image

    def add_target(self, total: Array, is_first: bool) -> None:
        rows = self.rows
        is_direct = rows.is_identity and rows.basis.keeps_order
        out = total.ravel() if is_direct else np.empty_like(self._z)
        scale = rows.scale if is_direct else 1
        numbers = np.array([scale * self.penalty, scale, is_first or not is_direct], total.dtype)
        state = self._z, self.dual, self._target, self._image
        over_ranges(kernels.add_target, self._edges, out, *state, numbers)
        if is_direct:
            return
        if is_first:
            total[...] = rows.adjoint(out)
        else:
            total += rows.adjoint(out)

    def add_dual(self, total: Array) -> None:
        total += self.rows.adjoint(self.dual)

    def scale_dual(self, factor: float) -> None:
        self.dual *= factor

    def measure(self, x: Array) -> Measure:
        residuals, z = self._residuals(x), self._z
        if not self.is_constraint:
            cost = self.function.cost(residuals)
            rise = self.weight * (cost - self.function.cost(z))
            residuals -= z
            return Measure(cost, abs(rise - inner(self.dual, residuals)))
        # Each row counts by its size, since the cost may also lie below the minimum.
        gap = inner(abs(self.dual), abs(residuals - z))
        self.function.split(residuals, excess := np.empty_like(z), 1.0, 1.0)
        outside = abs(excess).max(initial=0.0)
        size = max(float(abs(z).max(initial=0.0)), self.rows.gain * rms(x))
        return Measure(0.0, gap, float(outside / size) if outside else 0.0)

    def sample(self) -> tuple[Array, Array]:
        # The dual of a max or of a constraint may be zero in all but a few rows.
        every = self._spacing(self.rows.count) if isinstance(self.function, Sum) else 1
        return self._z[::every].copy(), self.dual[::every].copy()

    def cost_at(self, length: float) -> float:
        return self.function.cost_at(length)

    def _residuals(self, x: Array) -> Array:
        image = self.rows.apply(x)
        if self._target.size:
            image -= self._target
        return image


class DifferenceBlock(Block):
    """The l1 or Huber loss of a grid's differences, in groups of `members` at each cell."""

    def __init__(self, rows: Rows, term: int, loss: Loss, members: int) -> None:
        super().__init__(rows, term)
        basis, core, axes = rows.basis, rows.core, len(rows.basis.axes)
        assert isinstance(core, GridDifferences)
        self._slope, self._curvature = slope_and_curvature(loss)
        self._sides = np.array(basis.shape[1:])
        self._strides = np.array([math.prod(basis.shape[k + 2 : -1]) for k in range(axes)])
        self._gains = rows.scale * np.array([core.gain(core.steps()[a]) for a in basis.axes])
        lines = math.prod(basis.shape[1:-1])
        self._shape = basis.channels * axes // members, members, lines, basis.shape[-1]
        self._unit = 1.0
        """y is this times qs."""

    def start(self, x: Array) -> None:
        self._s = np.zeros(self._shape, x.dtype)
        self._q = np.zeros_like(self._s[:, 0])
        self._run(kernels.update, x, np.array([1, 0, 0, 0, 1], x.dtype))
        self._q.fill(0)

    def convert(self, x: Array) -> None:
        self._s, self._q = self._s.astype(x.dtype), self._q.astype(x.dtype)

    def update(self, x: Array) -> None:
        step, carried = self.weight / self.penalty, self._unit / self.penalty
        share, most = step / (step + 1 / self._curvature), self._slope * step
        self._run(kernels.update, x, np.array([RELAXATION, carried, share, most, 1], x.dtype))
        self._unit = self.penalty

    def add_target(self, total: Array, is_first: bool) -> None:
        numbers = np.array([self.penalty, self._unit, 1, is_first], total.dtype)
        self._run(kernels.add_adjoint, total, numbers)

    def add_dual(self, total: Array) -> None:
        self._run(kernels.add_adjoint, total, np.array([0, -self._unit, 1, 0], total.dtype))

    def scale_dual(self, factor: float) -> None:
        self._unit *= factor

    def measure(self, x: Array) -> Measure:
        sums = self._run(kernels.measure, x, self._slope / self._curvature, float)
        beyond, within, paired, dual = np.sum(sums, axis=0).tolist()
        cost, unit = self._slope * beyond + within, self._unit
        conjugate = unit * dual / (2 * self._curvature) * (unit / self.weight)
        return Measure(cost, abs(self.weight * cost + conjugate - unit * paired))

    def sample(self) -> tuple[Array, Array]:
        every = self._spacing(self._s.size)
        s = self._s.reshape(*self._shape[:2], -1)[..., ::every].astype(float)
        excess = s * self._q.reshape(len(s), 1, -1)[..., ::every]
        return (s - excess).ravel(), self._unit * excess.ravel()

    def cost_at(self, length: float) -> float:
        return self.rows.count * length * min(self._slope, self._curvature * length / 2)

    def _run(self, kernel: Any, planes: Array, last: Any, precision: Any = None) -> list[Any]:
        gains = self._gains.astype(precision or planes.dtype)
        lines = planes.reshape(len(planes), *self._shape[2:])
        given = lines, self._s, self._q, self._strides, self._sides, gains, last
        return over_ranges(kernel, even_edges(lines.shape[1], lines), *given)
