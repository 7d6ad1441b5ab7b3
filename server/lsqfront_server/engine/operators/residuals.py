"""Products with any operator in extended precision, for residuals b − Ax that nearly cancel."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import (
    Channels,
    Convolution,
    Diagonal,
    Differences,
    GridDifferences,
    Identity,
    Matrix,
    Operator,
    Product,
    Rays,
    Scaled,
    Stack,
)
from lsqfront_server.engine.backend.extended import Pair, product, two_sum
from lsqfront_server.engine.operators.part import WeightedOperator

MAX_ENTRIES = 2e7
"""An operator that would need more stored than this keeps the rounding of its own product."""
ENTRIES_AT_ONCE = 1 << 18
"""Keeps the temporaries of a product to a few megabytes."""
FFT_BITS = 21
"""Whole numbers this long convolve by Fourier transforms with an error far below one half."""


def residual(part: WeightedOperator, x: Pair, target: Array | None) -> Array:
    """b − Ax, rounded once."""
    return -(image(part, x) + (0.0 if target is None else -target)).high


def image(part: WeightedOperator, x: Pair) -> Pair:
    """Ax."""
    if "matrix" in vars(part) and not isinstance(part.operator, Identity | Differences):
        return product(part.dense_or_csr(), x)
    return exact_image(part.operator, x)


def exact_image(operator: Operator, x: Pair) -> Pair:
    match operator:
        case Identity():
            return x
        case Matrix():
            return product(operator.values, x)
        case Diagonal(is_complex=False):
            return x * Pair.of(operator.values)
        case Scaled():
            return exact_image(operator.operator, x) * Pair.of(np.array(operator.factor))
        case Product() if not operator.is_complex:
            return exact_image(operator.left, exact_image(operator.right, x))
        case Stack():
            return Pair.joined(*(exact_image(part, x) for part in operator.operators))
        case Channels():
            return _channels(operator, x)
        case Differences():
            return _differences(operator, x)
        case GridDifferences() if operator.spacing is not None:
            return exact_image(replace(operator, spacing=None), x) * Pair.of(operator.row_gains())
        case GridDifferences():
            leading, rest, _ = _split(x, np.abs(x.high).max(), 51)
            return Pair(*two_sum(operator.apply(leading), operator.apply(rest)))
        case Convolution():
            return _convolved(operator, x)
    if isinstance(operator, Rays) or operator.entries <= MAX_ENTRIES:
        return product(operator.to_sparse(), x)
    return Pair(*two_sum(operator.apply(x.high), operator.apply(x.low)))


def _channels(operator: Channels, x: Pair) -> Pair:
    count, matrix = operator.count, operator.shared_matrix
    width = 1 if matrix is None else ENTRIES_AT_ONCE // (matrix.nnz + sum(matrix.shape)) + 1
    columns, images = Pair(x.high.reshape(-1, count), x.low.reshape(-1, count)), []
    for first in range(0, count, width):
        run = columns[:, first : first + width]
        taken, flat = run.high.shape[1], Pair(run.high.ravel(), run.low.ravel())
        if matrix is None:
            found = exact_image(operator.operator, flat)
        else:
            found = product(Channels(Matrix(matrix), taken).to_sparse(), flat)
        images.append((found.high.reshape(-1, taken), found.low.reshape(-1, taken)))
    return Pair(*(np.hstack(parts).ravel() for parts in zip(*images, strict=True)))


def _differences(operator: Differences, x: Pair) -> Pair:
    for level in range(1, operator.order + 1):
        x = x[1:] - x[:-1]
        if (positions := operator.positions) is not None:
            spans = Pair(*two_sum(positions[level:], -positions[:-level]))
            quotient = Pair.of(x.high / spans.high)
            x = (quotient + (x - quotient * spans).high / spans.high) * Pair.of(np.array(level))
    return x


def _convolved(blur: Convolution, x: Pair) -> Pair:
    """The leading bits of the kernel and x give whole numbers, which rounding makes exact."""
    leading, rest, unit = _split(x, np.abs(x.high).max(), FFT_BITS)
    taps, other_taps, tap_unit = _split(Pair.of(blur.kernel), np.abs(blur.kernel).sum(), FFT_BITS)
    units = replace(blur, kernel=taps / tap_unit).apply(leading / unit)
    small = blur.apply(rest) + replace(blur, kernel=other_taps).apply(leading)
    return Pair(*two_sum(np.rint(units) * unit * tap_unit, small))


def _split(x: Pair, bound: float, bits: int) -> tuple[Array, Array, float]:
    """x in whole units that take `bits` to reach `bound`, what that leaves, and the unit."""
    unit = math.ldexp(1.0, max(math.frexp(bound)[1] - bits, -1022))
    leading = np.rint(x.high / unit) * unit
    return leading, (x.high - leading) + x.low, unit
