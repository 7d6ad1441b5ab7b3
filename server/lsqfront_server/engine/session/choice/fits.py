"""A term's fitted values, residuals and costs at an x in the caller's own shape."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront.models.scales import NORMAL_SIZES
from lsqfront.problem import Term

MEDIAN_DEVIATION = NORMAL_SIZES[0.5]


def fitted_values(term: Term, x: Array | None) -> Array:
    """Ax, with a column for each right-hand side."""
    columns = np.ascontiguousarray(np.asarray(x).reshape(term.A.shape[1], -1).T)
    return np.stack([term.A.apply(column) for column in columns], axis=1)


def misfits(term: Term, fitted: Array) -> Array:
    return fitted if term.b is None else fitted - term.b.reshape(len(fitted), -1)


def column_costs(term: Term, x: Array | None) -> Array:
    """The term's cost for each right-hand side."""
    return fitted_costs(term, fitted_values(term, x))


def fitted_costs(term: Term, fitted: Array) -> Array:
    residuals = misfits(term, fitted)
    if loss := term.other_loss:
        return np.array([loss.cost(column, term.row_weights) for column in residuals.T])
    squares = np.abs(residuals) ** 2
    return np.asarray(
        squares.sum(axis=0) if term.row_weights is None else term.row_weights @ squares
    )


def term_cost(term: Term, x: Array | None) -> float:
    return float(column_costs(term, x).sum())


def standardised(term: Term, fitted: Array) -> Array:
    """The sizes of the observed residuals, as if in rows of weight 1."""
    sizes = np.abs(misfits(term, fitted))
    if (weights := term.row_weights) is None:
        return sizes
    power = 1.0 if term.loss in ("l1", "max") else 0.5
    return np.asarray(sizes[weights > 0] * weights[weights > 0, None] ** power)
