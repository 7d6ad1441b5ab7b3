"""An infinite weight on differences, by the null-space method for the constraint that it sets.

The null space holds a constant for each connected group of unknowns, or the polynomials of low
degree (Lawson and Hanson, Solving Least Squares Problems, chapter 20).
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from lsqfront.arrays import Sparse
from lsqfront.ops import Differences, Matrix, Product
from lsqfront.ops.grid import GridDifferences
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import Products, error_within, products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System

FEW_DIRECTIONS = 8
"""Up to this many, their images are formed and each one is checked."""
BASIS_CONDITION = 100.0
"""The most for polynomials at the positions, whose orthonormal basis errs by that times ε."""


def reduced_at_infinity(kind: type[Method], model: Model, weights: Weights) -> System | None:
    """None unless a weight is infinite, and the null space of its term is known."""
    if math.inf not in weights.values:
        return None
    index = weights.values.index(math.inf)
    basis = flat_directions(products_of(model)[index])
    return None if basis is None else NullSpaceReduction(kind, model, weights, index, basis)


class NullSpaceReduction(System):
    """Solves for y in x = Ny, where N spans the null space of the term at `index`."""

    def __init__(
        self, kind: type[Method], model: Model, weights: Weights, index: int, basis: Sparse
    ) -> None:
        def reduced(part: WeightedOperator) -> WeightedOperator:
            if basis.shape[1] <= FEW_DIRECTIONS:
                columns = map(part.operator.apply, np.ascontiguousarray(basis.toarray().T))
                return replace(part, operator=Matrix(np.column_stack(list(columns))))
            if isinstance(part.operator, Matrix):
                return replace(part, operator=Matrix(part.operator.values @ basis))
            return replace(part, operator=Product(part.operator, Matrix(basis)))

        self._index, self._basis = index, basis
        terms, constraints = (tuple(map(reduced, p)) for p in (model.terms, model.constraints))
        smaller = Model(basis.shape[1], terms, constraints, memory_bytes=model.memory_bytes)
        self._rounding = BASIS_CONDITION * EPS / _relative_curvature(model, smaller, weights)
        rest = tuple(0.0 if weight == math.inf else weight for weight in weights.values)
        self._system = kind(smaller).at(replace(weights, values=rest))
        self._model = model

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        target = rhs.terms[self._index]
        if target is not None and target.any():
            raise Unsuited("the term of infinite weight has a right-hand side")
        answer = self._system.solve(rhs, replace(goal, start=None))
        if answer.conflicts is not None or answer.x is None:
            raise Unsuited("the constraints keep the term of infinite weight from zero")
        x = self._basis @ answer.x
        answer.error = max(answer.error, error_within(self._model, answer.error * norm(x), x))
        if self._basis.nnz > x.size:  # Unlike a group's constant, a polynomial is rounded.
            answer.error += self._rounding
        answer.x, answer.rank = x, x.size if answer.rank == self._basis.shape[1] else None
        return answer


def _relative_curvature(model: Model, smaller: Model, weights: Weights) -> float:
    """The next level's least curvature in the null space, over its usual one.

    Declines where that is only rounding error.
    """
    noise = np.random.default_rng(0).standard_normal(model.size)
    level = sum(weights.lexicographic_levels()[1:2], np.zeros(len(model.terms)))
    zero = RightHandSide((None,) * len(model.terms))
    usual, least = (level @ m.costs(zero, noise[: m.size]) / m.size for m in (model, smaller))
    if smaller.size <= FEW_DIRECTIONS and not model.constraints:
        grams = [term.dense_gram() for term in smaller.terms]
        least = np.linalg.eigvalsh(np.tensordot(level, grams, 1))[0]
    if least < 1e-12 * usual:
        raise Unsuited("no term sees a constant or polynomial x, so x is not unique")
    return float(least / usual) if usual else 1.0


def flat_directions(term: Products) -> Sparse | None:
    """An orthonormal basis of the null space of a term of differences; None if not known."""
    core, weights, size = term.core, term.part.row_weights, term.core.shape[1]
    if not term.factor:
        return None
    if isinstance(core, Differences) and 1 < core.order <= FEW_DIRECTIONS and weights is None:
        return _polynomials(core)
    if isinstance(core, GridDifferences) and (weights is None or weights.all()):
        groups = np.zeros(size, int)
    elif (
        isinstance(core, Differences | GridDifferences | Matrix)
        and core.entries == 2 * core.shape[0]
    ):
        matrix = term.part.matrix
        if (np.diff(matrix.indptr) != 2).any() or (matrix.data[::2] != -matrix.data[1::2]).any():
            return None
        pairs = matrix.indices.reshape(-1, 2)[term.part.weigh(matrix.data[::2]) != 0]
        links = sp.coo_array((np.ones(len(pairs)), pairs.T), shape=(size, size))
        groups = connected_components(links, directed=False)[1]
    else:
        return None
    return sp.csr_array((np.bincount(groups)[groups] ** -0.5, groups, np.arange(size + 1)))


def _polynomials(differences: Differences) -> Sparse | None:
    size, order = differences.size, differences.order
    if size <= order:
        return None
    places = np.arange(size) if differences.positions is None else differences.positions
    places = 2 * (places - places[0]) / (places[-1] - places[0]) - 1
    basis, triangle = np.linalg.qr(np.polynomial.legendre.legvander(places, order - 1))
    return sp.csr_array(basis) if np.linalg.cond(triangle) < BASIS_CONDITION else None
