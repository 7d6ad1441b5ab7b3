"""The functions that act on an operator's rows, each known by its proximal map.

At a penalty ρ, `excess(s)` is s − prox(s), which is the dual variable over ρ (Parikh and Boyd,
Proximal Algorithms, 2014, chapter 6).
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from lsqfront.arrays import Array
from lsqfront.losses import Loss


class Function(ABC):
    is_constraint = False

    @abstractmethod
    def excess(self, s: Array, step: float) -> Array:
        """A new array, for a `step` of the term's weight over ρ."""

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
    """A function of the lengths of groups of rows, which shortens each group by a share."""

    def __init__(self, loss: Loss, rows: int, row_weights: Array | None) -> None:
        self._loss, self._row_weights = loss, row_weights
        self._labels = None if loss.groups is None else loss.labels(rows)
        self._rows, self._weights = rows, loss.group_weights(row_weights)

    def excess(self, s: Array, step: float) -> Array:
        lengths = self._loss.lengths(s, self._row_weights)
        shares = self._shortening(lengths, step) / np.where(lengths > 0, lengths, 1)
        if self._labels is not None:
            shares = shares[self._labels]
            if self._row_weights is not None:
                shares *= self._row_weights != 0
        return np.asarray(shares * s, s.dtype)

    def data(self, target: Array | None) -> tuple[Array | None, Array | None]:
        return target, self._row_weights

    def cost(self, residuals: Array) -> float:
        return self._loss.cost(residuals.astype(float, copy=False), self._row_weights)

    @abstractmethod
    def _shortening(self, lengths: Array, step: float) -> Array: ...


class Sum(_Grouped):
    """The squared, l1 and Huber losses."""

    def __init__(self, loss: Loss | None, rows: int, row_weights: Array | None) -> None:
        super().__init__(loss or Loss("huber", math.inf), rows, row_weights)
        self.slope, self.curvature = slope_and_curvature(loss)

    def excess(self, s: Array, step: float) -> Array:
        if self._labels is not None:
            return super().excess(s, step)
        share, most = self._factors(step, s.dtype)
        excess = share * s
        if self.slope < math.inf:
            np.maximum(np.minimum(excess, most, out=excess), -most, out=excess)
        return excess

    def cost_at(self, length: float) -> float:
        total = self._rows if self._row_weights is None else float(self._row_weights.sum())
        return total * length * min(self.slope, self.curvature * length / 2)

    def _shortening(self, lengths: Array, step: float) -> Array:
        share, most = self._factors(step, lengths.dtype)
        return np.asarray(np.minimum(share * lengths, most))

    def _factors(self, step: float, precision: np.dtype) -> tuple[Array | float, Array | float]:
        steps = step if self._weights is None else np.multiply(self._weights, step, dtype=precision)
        share = 1.0 if self.curvature == math.inf else steps / (steps + 1 / self.curvature)
        return share, self.slope * steps if self.slope < math.inf else math.inf


class Peak(_Grouped):
    """The max loss, whose map cuts all weighted lengths down to one level (Michelot, 1986)."""

    def cost_at(self, length: float) -> float:
        return length * (1.0 if self._weights is None else float(self._weights.max(initial=0)))

    def _shortening(self, lengths: Array, step: float) -> Array:
        weights = np.ones(lengths.size) if self._weights is None else self._weights
        widths = 1 / np.where(weights > 0, weights, np.inf)
        above, spans, level = lengths[widths > 0].astype(float), widths[widths > 0], 0.0
        while above.size:
            level = max(((above * spans).sum() - step) / (spans * spans).sum(), 0.0)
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

    def cost(self, residuals: Array) -> float:
        return 0.0

    def _shortening(self, lengths: Array, step: float) -> Array:
        return np.asarray(np.maximum(lengths - self._radii, 0))


class Interval(Function):
    """Bounds, inequalities, and with equal sides, equalities."""

    is_constraint = True

    def __init__(self, lower: Array, upper: Array) -> None:
        self.lower, self.upper = lower, upper

    def excess(self, s: Array, step: float) -> Array:
        inside = np.maximum(s, self.lower, dtype=s.dtype)
        np.minimum(inside, self.upper, out=inside, dtype=s.dtype)
        return np.asarray(np.subtract(s, inside, out=inside))

    def data(self, target: Array | None) -> tuple[Array | None, Array | None]:
        nearest = np.clip(0.0, self.lower, self.upper)
        return nearest, (nearest != 0) | (self.lower == self.upper)
