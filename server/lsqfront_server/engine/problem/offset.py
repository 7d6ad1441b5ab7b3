"""Finds the offset in a problem's data: a constant or trend x₀ that no penalty or limit sees.

`tol` is relative to ‖x‖, so an offset far above the signal would leave the signal unresolved.
Solving for x − x₀ makes the work and the costs the same at any offset.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import (
    Channels,
    Convolution,
    Diagonal,
    Differences,
    Dynamics,
    GridDifferences,
    Identity,
    Lags,
    Operator,
    Outputs,
    Product,
    Rays,
    Scaled,
    Stack,
)
from lsqfront_server.engine.backend.extended import Pair, two_sum
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.operators.residuals import image
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import Products, constraint_products_of, products_of

DOMINANT = 16.0
"""An offset that is not this many times the signal costs about one digit, and is left in."""
SAMPLED_ROWS = 256
"""x₀ need not be the best fit, and a sample keeps the search cheap where there is no offset."""
MAX_POWERS = 4
"""Trends up to cubics: no smoother in common use has a higher order."""
MAX_CHANNELS = 16
"""Each channel's own constant costs a product. More channels than this share one."""
UNSEEN = 1e-13
"""A product this far below the operator's gain comes from the rounding of its entries."""
ZERO = 1e-26
"""One this far below comes from the rounding of extended precision."""


@dataclass(frozen=True)
class Offset:
    origin: Pair
    """x₀, with a column for each right-hand side."""
    sides: list[Array | None]
    """b − Ax₀ for each term and then each constraint, rounded once; None is zero."""
    lost: list[Array | None]
    """What that rounding lost."""
    fitted: frozenset[int]
    """The terms whose data x₀ explains."""
    opposed: frozenset[int]
    """The terms, such as ‖x‖², that have no data and would pull x away from x₀."""


def find_offset(model: Model, sides: Sequence[Array | None]) -> Offset | None:
    """`sides` holds the columns of each term's b and then each constraint's d."""
    if len(model.parts) < 2 or all(side is None for side in sides):
        return None
    if all(_declared_order(term.core) == 0 for term in products_of(model)):
        return None
    return _offset(model, sides)


@np.errstate(all="ignore")
def _offset(model: Model, sides: Sequence[Array | None]) -> Offset | None:
    products = [*products_of(model), *constraint_products_of(model)]
    if not any(orders := [_order(term) for term in products_of(model)]):
        return None
    orders += map(_order, constraint_products_of(model))
    seeing = [k for k, order in enumerate(orders) if not order]
    given = [k for k in seeing if sides[k] is not None and np.any(sides[k])]
    opposed = frozenset(seeing) - frozenset(given)
    if not given or max(opposed, default=0) >= len(model.terms):
        return None
    penalties = [part for part, order in zip(model.parts, orders, strict=True) if order]
    limits = [Products(limit.part) for limit in model.limits]
    if not (powers := min([*filter(None, orders), *map(_order, limits)])):
        return None
    trends = _Trends(model, penalties, powers)
    samples = [_sample(products[k], trends, np.asarray(sides[k])) for k in given]
    coefficients = _fitted(samples, trends.channels, is_shared=model.bounds is not None)
    if not coefficients.any():
        return None
    basis = trends.at(np.arange(model.size))
    if any(_image(limit, basis, coefficients) is not None for limit in limits):
        return None  # Its sides would have to move.
    origin, shifted = _combination(basis, coefficients), []
    for term, side in zip(products, sides, strict=True):
        if isinstance(term.part.operator, Identity):
            shifted.append(_shifted(term.part, side, origin))
        else:
            is_null = trends.are_null_for(term.part.tags.core)
            fitted = None if is_null else _image(term, basis, coefficients)
            shifted.append(_shifted(term.part, side, fitted))
    if not all(side is None or np.isfinite(side.high).all() for side in shifted):
        return None
    return Offset(
        origin,
        [None if side is None else side.high for side in shifted],
        [side.low if side is not None and side.low.any() else None for side in shifted],
        frozenset(k for k in given if k < len(model.terms)),
        opposed,
    )


class _Trends:
    """A constant for each channel, then powers of the position. No entry is above 1."""

    def __init__(self, model: Model, penalties: list[WeightedOperator], powers: int) -> None:
        operators = list(model.operators())
        counts = {op.count for op in operators if isinstance(op, Channels)}
        counts = counts or {_interleaved(part) for part in penalties}
        self.channels = counts.pop() if len(counts) == 1 and max(counts) <= MAX_CHANNELS else 1
        self._powers, self._size = min(powers, model.size) if self.channels == 1 else 1, model.size
        uneven = [op.positions for op in operators if isinstance(op, Differences)]
        self._positions = next((p for p in uneven if p is not None and p.size == model.size), None)

    def are_null_for(self, operator: Operator) -> bool:
        """Whether the structure alone shows that it maps them all to zero."""
        if isinstance(operator, Differences):
            return self.channels == 1 and operator.positions is self._positions
        return self.channels == 1 and isinstance(operator, GridDifferences)

    def at(self, unknowns: Array) -> list[Pair]:
        channel = unknowns % self.channels
        columns = [Pair.of(1.0 * (channel == each)) for each in range(self.channels)]
        if self._powers > 1:
            places = _centred(unknowns, self._size, self._positions)
            columns.append(places)
            for _ in range(2, self._powers):
                columns.append(columns[-1] * places)
        return columns


def _interleaved(part: WeightedOperator) -> int:
    """How many channels a sparse matrix keeps apart, as a sample of its rows suggests."""
    if not part.is_sparse_matrix:
        return 1
    rows = part.matrix[_spread(part.rows)]
    firsts = np.repeat(rows.indptr[:-1], np.diff(rows.indptr))
    return int(np.gcd.reduce(rows.indices - rows.indices[firsts])) or 1


def _spread(count: int) -> Array:
    """Steps of the golden ratio fall in step with no channel or row of a grid."""
    if count <= SAMPLED_ROWS:
        return np.arange(count)
    return np.asarray(np.arange(SAMPLED_ROWS) * (5**0.5 - 1) / 2 % 1 * count).astype(int)


def _centred(unknowns: Array, size: int, positions: Array | None = None) -> Pair:
    """The positions of these unknowns, moved and scaled exactly to lie within ±1."""
    first, last = (0.0, size - 1.0) if positions is None else positions[[0, -1]]
    places = 1.0 * unknowns if positions is None else positions[unknowns]
    return Pair(*two_sum(places, -(first + last) / 2)).shifted(1 - math.frexp(last - first)[1])


def _order(term: Products) -> int:
    """How many powers of the position, from the constant up, the operator maps to zero."""
    if (order := _declared_order(term.core)) is not None:
        return min(order, MAX_POWERS)
    size = term.core.shape[1]
    power, unseen = np.ones(size), UNSEEN * term.gain * size**0.5
    is_plain = term.part.is_dense and term.part.row_weights is None
    if is_plain and (abs(term.part.dense()[:SAMPLED_ROWS] @ power) >= unseen).any():
        return 0
    for order in range(MAX_POWERS):
        if not term.misfit_norm(power, None) < unseen:
            return order
        power = power * np.linspace(-1, 1, size)
    return MAX_POWERS


def _declared_order(operator: Operator) -> int | None:
    """None where only a product can tell."""
    match operator:
        case Identity() | Diagonal() | Rays() | Lags() | Dynamics() | Outputs():
            return 0
        case Convolution(kernel=kernel) if abs(kernel.sum()) > UNSEEN * np.abs(kernel).sum():
            return 0
        case Differences():
            return operator.order
        case GridDifferences():
            return 1
        case Scaled():
            return _declared_order(operator.operator)
        case Channels():
            return (inner := _declared_order(operator.operator)) and min(inner, 1)
        case Product():
            return _declared_order(operator.right) or None
        case Stack():
            orders = [_declared_order(part) for part in operator.operators]
            return None if None in orders else min(order or 0 for order in orders)
    return None


def _sample(term: Products, trends: _Trends, side: Array) -> tuple[Array, Array]:
    """Some observed rows of A times the trends, and the same rows of b."""
    part = term.part
    rows = None if part.row_weights is None else np.flatnonzero(part.row_weights)
    picked = _spread(part.rows) if rows is None else rows[_spread(rows.size)]
    if isinstance(part.operator, Identity):
        images = [trend.high for trend in trends.at(picked)]
    else:
        everywhere = trends.at(np.arange(part.operator.shape[1]))
        images = [term.quick.apply(trend.high)[picked] for trend in everywhere]
    return np.column_stack(images), side[picked]


def _fitted(samples: list[tuple[Array, Array]], channels: int, is_shared: bool) -> Array:
    """The trends' coefficients for each column of data; zero where they do not dominate it.

    Bounds belong to the model, so with them all columns share one offset.
    """
    scales = [1 / (np.abs(images).max(initial=0.0) or math.inf) for images, _ in samples]
    images, data = (
        np.vstack([scale * sample[k] for scale, sample in zip(scales, samples, strict=True)])
        for k in (0, 1)
    )
    coefficients = np.zeros((images.shape[1], data.shape[1]))
    if not (data.size and np.isfinite(images).all() and np.isfinite(data).all()):
        return coefficients
    # Unlike BLAS, einsum leaves no threads spinning on the cores that the solve will need.
    wanted = data.mean(axis=1, keepdims=True) if is_shared else data
    coefficients += np.einsum("ij,jk", np.linalg.pinv(images), wanted)
    axis = None if is_shared else 0
    spreads = np.abs(data - np.einsum("ij,jk", images, coefficients)).mean(axis=axis)
    is_dominant = DOMINANT * spreads < np.abs(data).mean(axis=axis)
    # Heavy smoothing would leave x − x₀ near zero, where no method can reach a relative error.
    response = np.abs(images[:, :channels].sum(axis=1)).mean()
    coefficients[:channels] -= 2 * spreads / response * images[:, :channels].any(axis=0)[:, None]
    return np.where(is_dominant & np.isfinite(coefficients).all(axis=0), coefficients, 0.0)


def _image(term: Products, basis: list[Pair], coefficients: Array) -> Pair | None:
    """Ax₀; None is zero."""
    images = [image(term.part, trend) for trend in basis]
    seen = [k for k, each in enumerate(images) if np.any(np.abs(each.high) > ZERO * term.gain)]
    return _combination([images[k] for k in seen], coefficients[seen]) if seen else None


def _shifted(part: WeightedOperator, side: Array | None, fitted: Pair | None) -> Pair | None:
    """b − Ax₀."""
    if fitted is None:
        return None if side is None else Pair.of(side)
    shifted = Pair(-fitted.high, -fitted.low)
    if side is not None:
        shifted += side
    if part.row_weights is None:
        return shifted
    # Rows that do not count would keep the whole offset, and with it its rounding.
    counts = (part.row_weights > 0)[:, None]
    return Pair(shifted.high * counts, shifted.low * counts)


def _combination(vectors: list[Pair], coefficients: Array) -> Pair:
    """A column for each column of coefficients."""
    if coefficients.shape[1:] == (1,):  # Flat vectors take the compiled loops.
        return _combination(vectors, coefficients[:, 0])[:, None]
    columns = vectors if coefficients.ndim == 1 else [vector[:, None] for vector in vectors]
    pairs = zip(columns, coefficients, strict=True)
    first, *others = (column * Pair.of(np.asarray(row)) for column, row in pairs)
    return sum(others, first)
