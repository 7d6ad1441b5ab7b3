"""The squared terms of a lasso: their costs and slopes, and parts of their Gram matrices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot
from lsqfront_server.engine.convex.lasso.kernels import subtract_product
from lsqfront_server.engine.operators.part import WeightedOperator

COLUMNS_PER_PRODUCT = 100
"""A whole Gram matrix takes about as long as one product with A and Aᵀ for this many columns."""
CANCELLATION = 1e-9
"""The relative error that a cost may have from the Gram matrix. The estimate is a worst case."""


@dataclass(frozen=True)
class Reading:
    """One squared term at one x."""

    x: Array
    cost: float
    downhill: Array
    """AᵀW(b − Ax)."""
    size: float
    """Of the vectors whose products gave `downhill`, which sets its rounding error."""
    origin: Reading | None = None
    """For one by the Gram matrix: that from the residual itself, on which it rests."""


class Square:
    def __init__(self, part: WeightedOperator, memory_bytes: int) -> None:
        self.part, self.is_dense = part, part.is_dense
        rows, size = part.operator.shape
        self._may_keep_gram = self.is_dense and size <= rows and 32 * size**2 <= memory_bytes
        self._roots = None if part.row_weights is None else np.sqrt(part.row_weights, dtype=float)
        self.gram: Array | None = None
        """The whole of AᵀWA, once that has been worth forming."""
        self._products = 0
        self._gathered, self._columns = np.zeros(0, int), np.zeros((0, rows))

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes + (0 if self.gram is None else self.gram.nbytes)

    @cached_property
    def weighted(self) -> Sparse:
        """√W A as CSC, where A is sparse."""
        matrix = self.part.matrix
        return (matrix if self._roots is None else sp.diags_array(self._roots) @ matrix).tocsc()

    @cached_property
    @np.errstate(over="ignore", under="ignore")
    def squares(self) -> Array:
        """The diagonal of AᵀWA."""
        if not self.is_dense:
            return np.asarray(self.weighted.multiply(self.weighted).sum(axis=0))
        if self.gram is not None:
            return np.array(self.gram.diagonal())
        matrix = self.part.dense()
        if self._roots is None:
            return np.asarray(np.einsum("ij,ij->j", matrix, matrix))
        return np.asarray(np.einsum("ij,ij,i->j", matrix, matrix, self._roots**2))

    @cached_property
    def lengths(self) -> Array:
        return np.sqrt(self.squares)

    def scaled(self, rows: Array) -> Array:
        return rows if self._roots is None else self._roots * rows

    def expect(self, products: int) -> None:
        """Forms the Gram matrix of a tall A, if that is quicker than so many more products."""
        rows, size = self.part.operator.shape
        is_repaid = (self._products + products) * COLUMNS_PER_PRODUCT >= size
        if self._may_keep_gram and self.gram is None and is_repaid:
            current().require_time(background.PRODUCT_SECONDS * rows * size**2 / 2)
            with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                self.gram = np.ascontiguousarray(self.part.dense_gram())

    def read(self, x: Array, target: Array | None, near: Reading | None = None) -> Reading:
        """From a reading `near` by the Gram matrix, where that is accurate enough."""
        self.expect(0)
        if near is not None and self.gram is not None:
            origin = near.origin or near
            step, downhill = x - origin.x, origin.downhill.copy()
            subtract_product(downhill, self.gram, step)
            cost = origin.cost - dot(step, origin.downhill + downhill)
            size = origin.size + dot(np.abs(step), self.lengths)
            if EPS * size**2 <= CANCELLATION * cost:
                return Reading(x, cost, downhill, size, origin)
        self._products += 1
        held = x[self._gathered]
        if np.count_nonzero(held) == np.count_nonzero(x):
            residual = -(held @ self._columns[: held.size])
        else:
            residual = -self.scaled(self.part.operator.apply(x))
        if target is not None:
            residual += self.scaled(target)
        cost = dot(residual, residual)
        return Reading(x, cost, self.part.operator.adjoint(self.scaled(residual)), cost**0.5)

    def gram_rows(self, unknowns: Array, first: int, keeps: bool = True) -> Array:
        """The rows from `first` on of AᵀWA for these unknowns.

        A dense A `keeps` their columns together, for the products that follow.
        """
        if 5 * len(unknowns) > self.part.operator.shape[1]:  # Gathering so many is no quicker.
            self.expect(len(unknowns))
        if self.gram is not None:
            return np.asarray(self.gram[np.ix_(unknowns[first:], unknowns)])
        if not self.is_dense:
            columns = self.weighted[:, unknowns]
            return np.asarray(background.matmul(columns[:, first:].T, columns).toarray())
        columns = self._gather(unknowns) if keeps else self._picked(unknowns)
        return np.asarray(background.matmul(columns[first:], columns.T))

    def _gather(self, unknowns: Array) -> Array:
        known = len(self._gathered) * np.array_equal(
            self._gathered, unknowns[: len(self._gathered)]
        )
        self._gathered = unknowns[:known]
        if len(unknowns) > len(self._columns):
            longer = np.empty((2 * len(unknowns), self.part.rows))
            longer[:known] = self._columns[:known]
            self._columns = longer
        self._columns[known : len(unknowns)] = self._picked(unknowns[known:])
        self._gathered = unknowns
        return self._columns[: len(unknowns)]

    def _picked(self, unknowns: Array) -> Array:
        return self.scaled(self.part.dense()[:, unknowns].T)


class Squares:
    """The squared terms that are in use, at their weights: one stacked ‖b − Ax‖²."""

    def __init__(self, terms: dict[int, Square], weights: Array) -> None:
        self.terms = [(k, weights[k], term) for k, term in terms.items() if weights[k]]
        self.weights = weights
        self.squares = np.asarray(sum(weight * term.squares for _, weight, term in self.terms))
        self.lengths = np.sqrt(self.squares)
        self.is_sparse = not any(term.is_dense for _, _, term in self.terms)

    @cached_property
    def stacked(self) -> Sparse:
        """A as CSC, if it `is_sparse`."""
        if len(self.terms) == 1:
            return self.terms[0][2].weighted
        return sp.vstack([weight**0.5 * term.weighted for _, weight, term in self.terms], "csc")

    @property
    def whole_gram(self) -> Array | None:
        return self.terms[0][2].gram if len(self.terms) == 1 else None

    def target(self, targets: tuple[Array | None, ...]) -> Array:
        return np.concatenate(
            [
                np.zeros(term.part.rows) if (b := targets[k]) is None else w**0.5 * term.scaled(b)
                for k, w, term in self.terms
            ]
        )

    def combined(self, readings: dict[int, Reading]) -> Reading:
        if len(self.terms) == 1:
            return readings[self.terms[0][0]]
        own = [(weight, readings[k]) for k, weight, _ in self.terms]
        return Reading(
            own[0][1].x,
            sum(weight * each.cost for weight, each in own),
            np.asarray(sum(weight * each.downhill for weight, each in own)),
            sum(weight * each.size**2 for weight, each in own) ** 0.5,
        )

    def gram_rows(self, unknowns: Array, first: int = 0, keeps: bool = True) -> Array:
        rows = (w * term.gram_rows(unknowns, first, keeps) for _, w, term in self.terms)
        return np.asarray(sum(rows, next(rows)))
