"""Recognises data that lie on the grid of x, so that their neighbours are known."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import (
    Channels,
    Convolution,
    Differences,
    GridDifferences,
    Identity,
    Operator,
    Scaled,
)
from lsqfront_server.engine.operators.part import WeightedOperator

MAX_AXES, MAX_ORDER = 3, 6
"""The tables of `noise.py` cover these axes; a plain matrix is compared up to this order."""


@dataclass(frozen=True)
class Layout:
    grid: tuple[int, ...]
    order: int
    """Of the differences that the swept term penalises."""
    positions: Array | None
    weights: Array
    """Of the data's rows, in which colour channels may alternate."""
    is_blurred: bool
    spacing: tuple[float, ...] | None = None


def layout_of(fit: WeightedOperator, swept: WeightedOperator) -> Layout | None:
    """None unless the fit samples or blurs x, and the swept term takes differences of it."""
    data, penalty = core_of(fit.operator), core_of(swept.operator)
    is_blurred = isinstance(data, Convolution)
    is_plain = isinstance(fit.operator, Identity)  # Which spares forming and keeping its matrix.
    if data.shape[0] != data.shape[1] or not (is_plain or is_blurred or fit.curvature is not None):
        return None
    weights = fit.weight_diagonal()
    if not is_plain and fit.curvature is not None:
        weights = weights * (fit.curvature > 0)
    if isinstance(penalty, GridDifferences):
        grid = tuple(side for side in penalty.grid if side > 1)
        sizes = zip(penalty.spacing or (), penalty.grid, strict=False)
        spacing = tuple(size for size, side in sizes if side > 1) or None
        layout = Layout(grid, 1, None, weights, is_blurred, spacing)
        return layout if 0 < len(grid) <= MAX_AXES else None
    if isinstance(penalty, Differences):
        return Layout((penalty.size,), penalty.order, penalty.positions, weights, is_blurred)
    rows, size = swept.operator.shape
    if 0 < size - rows <= MAX_ORDER and rows and penalty.entries < np.inf:
        given, plain = swept.matrix, Differences(size, size - rows).to_sparse()
        if given.nnz and not (given - plain * (given[0, 0] / plain[0, 0])).count_nonzero():
            return Layout((size,), size - rows, None, weights, is_blurred)
    return None


def core_of(operator: Operator) -> Operator:
    while isinstance(operator, Scaled | Channels):
        operator = operator.operator
    return operator
