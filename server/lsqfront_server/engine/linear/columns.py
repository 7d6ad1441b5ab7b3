"""Solves many right-hand sides at once, through one factor of the normal equations.

x is linear in the data, so a few random mixtures of the columns check them all: the refinement
step of a mixture is that mixture of the columns' errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linear.estimates import Estimator
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

MANY_COLUMNS = 8
"""Twice the mixtures. With fewer columns, checking each costs no more."""
MIXTURES = 4
CAUTION = 16.0
"""Four mixtures fall short of the worst column by this factor once in 30,000 tries."""
POLISHED = 1e-11
"""What a single solve asks of each unknown, relative to its usual size across the columns."""
MAX_REFINEMENTS = 3
"""Residuals in float64 gain nothing after these."""


class Columns:
    """`sides` holds each term's b, with a column for each right-hand side; None is zero."""

    def __init__(self, chain: Chain, sides: Sequence[Array | None]) -> None:
        self._chain = chain
        self._terms = [_Term(*pair) for pair in zip(chain.model.terms, sides, strict=True)]

    def solve(self, weights: Weights, goal: Goal, many: bool, forced: str | None) -> Answer | None:
        """x and the costs, with a column for each side; None if they must be solved one by one."""
        model = self._chain.model
        if model.constraints or model.has_limits or model.blocks or weights.is_limit:
            return None
        for name, method in self._chain.methods(many, forced):
            if method.takes_columns:
                try:
                    system = self._chain.system(method, weights)
                    with np.errstate(all="ignore"):
                        answer = self._refined(system.solve_columns, weights.values, goal)
                except Unsuited:
                    continue
                answer.method, answer.rank = name, system.rank
                return answer
            if model.size > SMALL:
                break  # A method that uses the structure beats a factor, also column by column.
        return None

    def _refined(
        self, inverse: Callable[[Array], Array], weights: Sequence[float], goal: Goal
    ) -> Answer:
        used = [(w, term) for w, term in zip(weights, self._terms, strict=True) if w]
        given = [(w, term) for w, term in used if term.sides is not None]
        if not given:
            raise Unsuited("there is no data")
        x = inverse(_total([(w, term.adjoint_data) for w, term in given]))
        is_blank = np.all([term.is_blank for _, term in given], axis=0)
        random, model = np.random.default_rng(0), self._chain.model
        estimator = Estimator(model, Weights(tuple(weights)), goal.tol)
        for refinements in range(MAX_REFINEMENTS + 1):
            if refinements and current().is_out_of_time:
                break
            if refinements:
                x += inverse(_total([(w, term.descent(x, term.sides)) for w, term in used]))
            lengths = np.sqrt(_squares(x))
            if not (is_blank | ((lengths > 1e-100) & (lengths < 1e100))).all():
                break
            shares = np.where(is_blank, 0.0, 1 / lengths)[:, None]
            mixing = shares * random.standard_normal((len(lengths), MIXTURES))
            mixed = x @ mixing
            step = inverse(_total([(w, t.descent(mixed, t.mixed(mixing))) for w, t in used]))
            error = CAUTION * math.sqrt(_squares(step).mean())
            is_polished = (_squares(step.T) <= POLISHED**2 * _squares(mixed.T)).all()
            if error <= goal.tol and (is_polished or not goal.polish):
                costs = np.array([term.costs(x) for term in self._terms])
                # The costs are reported, and so judged, for all the columns together.
                total = Answer(x, max(error, EPS), costs.sum(axis=1), iterations=refinements)
                if estimator.errors(total, model, None).worst <= estimator.sought:
                    return replace(total, costs=costs)
        raise Unsuited("the columns miss their check")


class _Term:
    def __init__(self, part: WeightedOperator, sides: Array | None) -> None:
        self._part, self.sides = part, sides

    @cached_property
    def adjoint_data(self) -> Array:
        """AᵀWB."""
        assert self.sides is not None
        return np.asarray(background.matmul(self._matrix.T, self._weighed(self.sides)))

    @cached_property
    def is_blank(self) -> Array:
        assert self.sides is not None
        return np.asarray(~self.sides.any(axis=0))

    def mixed(self, mixing: Array) -> Array | None:
        return None if self.sides is None else self.sides @ mixing

    def descent(self, x: Array, sides: Array | None) -> Array:
        """AᵀW(B − AX)."""
        return -np.asarray(self._matrix.T @ self._weighed(self._misfit(x, sides)))

    def costs(self, x: Array) -> Array:
        if self._part.is_dense and self._part.rows > 2 * len(x) and self.sides is not None:
            # Expanding the square spares a product with the tall matrix, unless it cancels.
            gram, energy = self._expansion
            costs = energy + _products(x, gram @ x - 2 * self.adjoint_data)
            if (costs >= 1e-4 * (energy + gram.diagonal() @ x**2)).all():
                return np.asarray(costs)
        misfit = self._misfit(x, self.sides)
        return _products(misfit, self._weighed(misfit))

    @cached_property
    def _expansion(self) -> tuple[Array, Array]:
        assert self.sides is not None
        return self._part.dense_gram(), _products(self.sides, self._weighed(self.sides))

    @cached_property
    def _matrix(self) -> Array:
        return self._part.dense_or_csr()

    def _misfit(self, x: Array, sides: Array | None) -> Array:
        misfit = np.asarray(self._matrix @ x)
        return misfit if sides is None else np.subtract(misfit, sides, out=misfit)

    def _weighed(self, rows: Array) -> Array:
        return self._part.weigh(rows.T).T


def _total(weighted: list[tuple[float, Array]]) -> Array:
    first, *others = (columns if w == 1 else w * columns for w, columns in weighted)
    return sum(others, first)


def _products(left: Array, right: Array) -> Array:
    """The inner product of each pair of columns."""
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _squares(columns: Array) -> Array:
    return _products(columns, columns)
