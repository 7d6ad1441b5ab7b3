"""The functions that act on an operator's rows, each known by its proximal map.

See Parikh and Boyd, Proximal Algorithms (2014), chapter 6.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from lsqfront.arrays import Array
from lsqfront.losses import Loss
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.threads import even_edges, over_ranges
from lsqfront_server.engine.convex.splitting import kernels
from lsqfront_server.engine.convex.splitting.basis import inner


class Function(ABC):
    is_constraint = False

    def prepare(self, precision: np.dtype) -> None:  # noqa: B027 - most have nothing to round
        """Comes before any `split` in this precision."""

    @abstractmethod
    def split(self, s: Array, y: Array, weight: float, penalty: float) -> None:
        """Sets s to its proximal point z, and y to ρ(s − z)."""

    @abstractmethod
    def data(self, target: Array | None) -> tuple[Array | None, Array | None]:
        """What Kx should be near, and the weights of those rows."""

    def cost(self, residuals: Array) -> float:
        """Without the term's weight. A constraint costs nothing."""
        return 0.0

    def cost_at(self, length: float) -> float:
        """About the cost, were each residual this large."""
        return 0.0


def slope_and_curvature(loss: Loss | None) -> tuple[float, float]:
    """Each loss but the max is a parabola of this curvature, until it reaches this slope."""
    if loss is None:
        return math.inf, 2.0
    return (2 * loss.scale, 2.0) if loss.kind == "huber" else (1.0, math.inf)


class _Grouped(Function):
    """A function of the lengths of groups of rows, whose map shortens each group."""

    def __init__(self, loss: Loss, rows: int, row_weights: Array | None) -> None:
        self._loss, self._rows, self._row_weights = loss, rows, row_weights
        self._labels = None if loss.groups is None else loss.labels(rows)
        weights = loss.group_weights(row_weights)
        self._weights = np.ones(1) if weights is None else weights

    def split(self, s: Array, y: Array, weight: float, penalty: float) -> None:
        lengths = self._loss.lengths(s, self._row_weights)
        shares = self._shortening(lengths, weight / penalty) / np.where(lengths > 0, lengths, 1)
        if self._labels is not None:
            shares = shares[self._labels]
            if self._row_weights is not None:
                shares *= self._row_weights != 0
        s -= np.multiply(shares, s, out=y)
        y *= penalty

    def data(self, target: Array | None) -> tuple[Array | None, Array | None]:
        return target, self._row_weights

    def cost(self, residuals: Array) -> float:
        if self.is_constraint:
            return 0.0
        return self._loss.cost(residuals.astype(float, copy=False), self._row_weights)

    @abstractmethod
    def _shortening(self, lengths: Array, step: float) -> Array:
        """For a `step` of the term's weight over ρ."""


class Sum(_Grouped):
    """The squared, l1 and Huber losses."""

    def __init__(self, loss: Loss | None, rows: int, row_weights: Array | None) -> None:
        super().__init__(loss or Loss("huber", math.inf), rows, row_weights)
        self.slope, self._curvature = slope_and_curvature(loss)
        self._total_weight = rows if row_weights is None else float(row_weights.sum())

    def prepare(self, precision: np.dtype) -> None:
        self._rounded = np.array(() if self._row_weights is None else self._row_weights, precision)

    def split(self, s: Array, y: Array, weight: float, penalty: float) -> None:
        if self._labels is not None:
            super().split(s, y, weight, penalty)
            return
        numbers = np.array([weight / penalty, 1 / self._curvature, self.slope, penalty, 0], s.dtype)
        over_ranges(kernels.shrink, even_edges(s.size, s), s, y, self._rounded, numbers)

    def cost(self, residuals: Array) -> float:
        if self.slope < math.inf:
            return super().cost(residuals)
        return inner(residuals, residuals * self._rounded if self._rounded.size else residuals)

    def cost_at(self, length: float) -> float:
        return self._total_weight * length * min(self.slope, self._curvature * length / 2)

    def _shortening(self, lengths: Array, step: float) -> Array:
        steps = step * self._weights
        share = 1.0 if self._curvature == math.inf else steps / (steps + 1 / self._curvature)
        return np.asarray(np.minimum(share * lengths, self.slope * steps))


class Peak(_Grouped):
    """The max loss, whose map cuts all weighted lengths down to one level (Michelot, 1986)."""

    def cost_at(self, length: float) -> float:
        return length * float(self._weights.max(initial=0))

    def _shortening(self, lengths: Array, step: float) -> Array:
        weights = np.broadcast_to(self._weights, lengths.shape)
        widths = 1 / np.where(weights > 0, weights, np.inf)
        above, spans, level = lengths[widths > 0].astype(float), widths[widths > 0], 0.0
        while above.size:
            level = max((dot(above, spans) - step) / dot(spans, spans), 0.0)
            if (is_above := above > level * spans).all():
                break
            above, spans = above[is_above], spans[is_above]
        return np.asarray(np.maximum(lengths - level * widths, 0))


class Ball(_Grouped):
    """A norm limit."""

    is_constraint = True

    def __init__(self, labels: Array, radii: Array) -> None:
        super().__init__(Loss("max", groups=labels), labels.size, None)
        self._radii = radii

    def _shortening(self, lengths: Array, step: float) -> Array:
        return np.asarray(np.maximum(lengths - self._radii, 0))


class Interval(Function):
    """Bounds, inequalities, and with equal sides, equalities."""

    is_constraint = True

    def __init__(self, lower: Array, upper: Array, rows: int) -> None:
        self._sides = np.broadcast_to(lower, rows), np.broadcast_to(upper, rows)

    def prepare(self, precision: np.dtype) -> None:
        self._rounded = [np.array(side, precision) for side in self._sides]

    def split(self, s: Array, y: Array, weight: float, penalty: float) -> None:
        numbers = np.array([penalty], s.dtype)
        over_ranges(kernels.clip, even_edges(s.size, s), s, y, *self._rounded, numbers)

    def data(self, target: Array | None) -> tuple[Array | None, Array | None]:
        nearest = np.clip(0.0, *self._sides)
        return nearest, (nearest != 0) | np.equal(*self._sides)
