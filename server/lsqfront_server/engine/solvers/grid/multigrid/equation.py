"""A grid's normal equations, and the field of weights and targets that acts on single cells."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array, frozen
from lsqfront_server.engine.backend.extended import two_product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout

IMMOVABLE = 1e40
"""A mass that holds its cell to rounding, whatever the neighbours do."""


@dataclass(frozen=True, eq=False)
class Field:
    """The cost Σ weights (x − target)². Both are read-only, and a gap's target is zero."""

    weights: Array
    target: Array

    @cached_property
    def total(self) -> float:
        is_mask = self.weights.dtype == bool
        return float(np.count_nonzero(self.weights) if is_mask else self.weights.sum())

    @cached_property
    def weight_norm(self) -> float:
        return norm(self.weights.ravel().astype(float))

    @cached_property
    def peak(self) -> float:
        return float(max(self.target.max(), -self.target.min()))

    @cached_property
    def mean(self) -> float:
        """The best constant, right to rounding also where the data nearly cancel."""
        shares = self.weights / self.total
        shares *= self.target
        mean = float(shares.sum())
        # Cancellation of under one digit leaves the plain sum accurate.
        if abs(mean) >= 0.1 * np.abs(shares, out=shares).sum():
            return mean
        # Scaling by powers of two is exact, and keeps the products in range.
        weight_power, target_power = math.frexp(self.total)[1], math.frexp(self.peak)[1]
        weights = np.ldexp(self.weights.ravel(), -weight_power, dtype=float)
        products, lost = two_product(weights, np.ldexp(self.target.ravel(), -target_power))
        moment = math.fsum(products) + float(lost.sum())
        return math.ldexp(moment / math.ldexp(self.total, -weight_power), target_power)

    def support(self) -> Field:
        """The same targets, with a mask for weights."""
        return self if self.weights.dtype == bool else Field(frozen(self.weights > 0), self.target)


@dataclass(frozen=True)
class Equation:
    """(diag(mass) + L) x = mass · target + source, with mass = scale · weights.

    A source sums to zero. A scale of 0 is the limit, where the field only fixes the constant.
    """

    field: Field
    scale: float
    source: Array | None = None

    @property
    def mean_mass(self) -> float:
        return self.scale * self.field.total / self.field.target.size

    @cached_property
    def source_rounding(self) -> float:
        """How far the source may be off along one smooth unit vector. No residual shows that."""
        source = self.source
        return 0.0 if source is None else 4 * EPS * norm(source.ravel()) / math.sqrt(source.size)

    def guess(self) -> Array:
        """The data where they have weight enough to hold x, and otherwise their mean."""
        field = self.field
        if self.mean_mass >= 1e-3:  # Smoothing then spans under about 30 cells.
            return field.target
        rough_mean = np.einsum("ijk,ijk", field.weights / field.total, field.target)
        return np.full(field.target.shape, rough_mean)


class Sums(NamedTuple):
    """What a residual yields in passing: the field's cost, xᵀLx and xᵀx."""

    fit: float
    roughness: float
    size: float


def field_of(weights: Array | None, target: Array | None, layout: GridLayout) -> Field:
    """The field of an identity term with these row weights."""
    size = math.prod(layout.shape)
    if target is not None and weights is not None:
        target = target * (weights > 0)
    return Field(
        layout.spread(np.ones(size, bool) if weights is None else weights),
        layout.spread(np.zeros(size) if target is None else target),
    )


def merged(pairs: list[tuple[Field, float]]) -> tuple[Field, float]:
    """One field and weight whose cost differs by a constant from the weighted sum of these."""
    if len(pairs) == 1:
        return pairs[0]
    scale = max(weight for _, weight in pairs)
    masses = [(weight / scale) * field.weights for field, weight in pairs]
    total = sum(masses[1:], masses[0])
    target = np.zeros(total.shape)
    divisor = np.maximum(total, np.finfo(float).smallest_subnormal)
    for mass, (field, _) in zip(masses, pairs, strict=True):
        if field.peak:
            mass /= divisor
            mass *= field.target
            target += mass
    return Field(frozen(total), frozen(target)), scale


def overlaid(pins: Field, field: Field, scale: float) -> Field:
    """The masses `scale * field.weights`, but for the cells that the mask `pins` holds fast."""
    masses = np.where(pins.weights, IMMOVABLE, min(scale, 1e300) * field.weights)
    target = np.where(pins.weights, pins.target, field.target)
    return Field(frozen(np.minimum(masses, IMMOVABLE)), frozen(target))
