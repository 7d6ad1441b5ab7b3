"""The canonical form of an operator: a number, times a diagonal, times a core.

However the caller wrote an operator, methods see the same three tags. The core's class says what
structure it has: identity, differences, grid differences, convolution, dynamics and so on.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import (
    Channels,
    Diagonal,
    Differences,
    Identity,
    Lags,
    Matrix,
    Operator,
    Product,
    Scaled,
    Stack,
)
from lsqfront.ops.differences import MAX_ORDER
from lsqfront_server.engine.backend.extended import two_product

MODERATE = 1e50
"""Factors within this ratio of 1 can be squared and weighted without leaving float64's range."""


@dataclass(frozen=True, eq=False)
class Tags:
    """The operator scale × diag(row_scales) × core. Only row scales may be zero."""

    core: Operator
    scale: float = 1.0
    row_scales: Array | None = None

    def operator(self) -> Operator:
        operator = self.core
        if self.scale == 1 and self.row_scales is None:
            return operator
        # The methods for these work on their entries, which so take the factors.
        if isinstance(operator, Lags) and self.row_scales is None:
            return replace(operator, series=self.scale * operator.series)
        if isinstance(operator, Matrix) and operator.is_dense:
            rows = 1.0 if self.row_scales is None else self.row_scales[:, None]
            return Matrix(self.scale * rows * operator.values)
        if self.row_scales is not None:
            diagonal = Diagonal(self.row_scales)
            operator = diagonal if isinstance(operator, Identity) else Product(diagonal, operator)
        return operator if self.scale == 1 else Scaled(operator, self.scale)

    def times(self, scale: float, row_scales: Array | None = None) -> Tags:
        if self.row_scales is not None:
            row_scales = self.row_scales if row_scales is None else row_scales * self.row_scales
        return Tags(self.core, scale * self.scale, row_scales)


def tags_of(operator: Operator) -> Tags:
    """A factor of extreme size stays in the core, and leaves it to the general methods."""
    match operator:
        case Scaled():
            tags = tags_of(operator.operator).times(operator.factor)
        case Stack(operators=[only]) | Channels(operator=only, count=1):
            tags = tags_of(only)
        case Channels():
            tags = _on_channels(tags_of(operator.operator), operator)
        case Product():
            tags = _product(tags_of(operator.left), tags_of(operator.right), operator)
        case Diagonal(is_complex=False) if operator.values.size:
            tags = _row_scaled(Identity(operator.values.size), operator.values)
        case Matrix(is_dense=False, is_complex=False):
            tags = _recognised(operator)
        case _:
            return Tags(operator)
    is_in_range = tags.scale != 0 and is_moderate(np.array([tags.scale]))
    is_in_range = is_in_range and (tags.row_scales is None or is_moderate(tags.row_scales))
    return tags if is_in_range else Tags(operator)


def is_moderate(values: Array) -> bool:
    """Whether each is zero or within `MODERATE` of 1."""
    sizes = np.abs(values[values != 0])
    return bool(sizes.min(initial=1.0) > 1 / MODERATE and sizes.max(initial=1.0) < MODERATE)


def band_stencils(matrix: Sparse) -> Array | None:
    """Row i's entries in columns i to i + k, if the matrix is n − k by n and has no others."""
    rows, columns = matrix.shape
    width = columns - rows + 1
    if not (rows and 1 < width <= MAX_ORDER + 1 and matrix.nnz <= rows * width):
        return None
    row = np.repeat(np.arange(rows), np.diff(matrix.indptr))
    offsets = matrix.indices - row
    if not ((offsets >= 0) & (offsets < width)).all():
        return None
    return np.bincount(row * width + offsets, matrix.data, rows * width).reshape(rows, width)


def _recognised(matrix: Matrix) -> Tags:
    """A sparse diagonal, or differences with any factor on each row.

    The match must be exact: entries that were rounded apart have another null space.
    """
    values, (rows, columns) = matrix.values, matrix.shape
    if 0 < rows == columns >= values.nnz:
        diagonal = values.diagonal()
        if np.count_nonzero(diagonal) == np.count_nonzero(values.data):
            return _row_scaled(Identity(rows), diagonal)
    if (stencils := band_stencils(values)) is not None and is_moderate(stencils):
        differences, factors = Differences(columns, columns - rows), stencils[:, -1]
        products, lost = two_product(factors[:, None], differences.stencils()[:1])
        if np.array_equal(products, stencils) and not lost.any():
            return _row_scaled(differences, factors.copy())
    return Tags(matrix)


def _row_scaled(core: Operator, factors: Array) -> Tags:
    is_uniform = factors[0] != 0 and (factors == factors[0]).all()
    return Tags(core, float(factors[0])) if is_uniform else Tags(core, 1.0, factors)


def _on_channels(inner: Tags, given: Channels) -> Tags:
    core: Operator = given
    if isinstance(inner.core, Identity):
        core = Identity(given.shape[1])
    elif inner.core is not given.operator:
        core = Channels(inner.core, given.count)
    row_scales = None if inner.row_scales is None else inner.row_scales.repeat(given.count)
    return Tags(core, inner.scale, row_scales)


def _product(left: Tags, right: Tags, given: Product) -> Tags:
    if isinstance(left.core, Identity):
        return right.times(left.scale, left.row_scales)
    if isinstance(right.core, Identity) and right.row_scales is None:
        return left.times(right.scale)
    if left.core is given.left and right.core is given.right:
        return Tags(given)
    core = Product(left.core, replace(right, scale=1.0).operator())
    return replace(left, core=core).times(right.scale)
