"""Σ λAᵀW(b − Ax), the residual of the normal equations, in double-double arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model

_UNCOMPILED_UP_TO = 1_000_000
"""A regression of this many entries takes a tenth as long as loading the compiled products."""
_BLOCK_ENTRIES = 40_000
"""So its rows go in blocks of this many entries, which `extended` leaves to NumPy."""


def extended_descent(
    model: Model, weights: Array, targets: Sequence[Array | None] | None, x: Pair
) -> Array:
    """`targets` holds each term's b; None is zero. The result is rounded once."""
    shares = []
    given = zip(weights, model.terms, targets or [None] * len(weights), strict=True)
    for weight, term, target in given:
        for rows in _blocks(term) if weight else ():
            share = _gradient(term, target, x, rows)
            shares.append(share if weight == 1 else share * Pair.of(np.array(weight)))
    return -sum(shares[1:], shares[0]).high


def _blocks(term: WeightedOperator) -> list[slice]:
    rows, size = term.operator.shape
    if not (term.is_dense and size <= SMALL and 0 < rows * size <= _UNCOMPILED_UP_TO):
        return [slice(None)]
    height = _BLOCK_ENTRIES // size
    return [slice(first, first + height) for first in range(0, rows, height)]


def _gradient(term: WeightedOperator, target: Array | None, x: Pair, rows: slice) -> Pair:
    """AᵀW(Ax − b), from these rows of a dense term or all the rows of another."""
    is_identity = isinstance(term.operator, Identity)
    matrix = None if is_identity else term.dense()[rows] if term.is_dense else term.matrix
    misfit = x if matrix is None else product(matrix, x)
    if target is not None:
        misfit += -target[rows]
    if term.row_weights is not None:
        misfit *= Pair.of(term.row_weights[rows].astype(float))
    return misfit if matrix is None else product(matrix, misfit, transposed=True)
