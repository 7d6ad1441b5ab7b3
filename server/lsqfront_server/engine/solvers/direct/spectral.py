"""Minimises a‖A₁x − b₁‖² + b‖A₂x − b₂‖² for dense matrices, at many weights.

One generalised eigendecomposition of the two Gram matrices inverts the normal equations at any
weights in O(n²) (Demmler and Reinsch, 1975). Each answer is refined against the matrices, unless
the measured errors of the decomposition already put it within `tol`. Where the normal equations
lose too much, an SVD sharpens the decomposition once, and residuals take extended precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.solvers.direct.attempts import Attempts
from lsqfront_server.engine.solvers.direct.dense import Dense
from lsqfront_server.engine.solvers.direct.diagonalised import Decomposition, Diagonalised
from lsqfront_server.engine.solvers.direct.null_basis import NullBasis
from lsqfront_server.engine.solvers.direct.pencil import ProbedPencil, SharpPencil
from lsqfront_server.engine.solvers.null_space import NullSpaceReduction, flat_directions

MAX_UNKNOWNS = 8000
"""Beyond this, the eigenvectors take over a minute."""


class Spectral(Method):
    takes_columns = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if model.blocks:
            raise Unsuited("it takes no blocks")
        if model.size > MAX_UNKNOWNS:
            raise Unsuited("it needs dense matrices of every pair of unknowns")
        rows = sum(term.rows for term in model.terms) if model.constraints else 0
        needed = 32 * model.size * max(3 * model.size, rows)
        require_fit(needed, model.memory_bytes, "its dense matrices")
        self._basis = NullBasis(model) if model.constraints else None
        self._terms: _TwoTerms | None = None

    def at(self, weights: Weights) -> System:
        levels = weights.lexicographic_levels()
        used = np.flatnonzero(np.sum(levels, axis=0)).tolist()
        if len(used) != 2:
            raise Unsuited("it needs exactly two terms")
        if math.inf in weights.values and not self._basis:
            index = weights.values.index(math.inf)
            if (flat := flat_directions(products_of(self.model)[index])) is not None:
                return NullSpaceReduction(Dense, self.model, weights, index, flat)
        model = self._basis.reduced if self._basis else self.model
        # At a limit, either the first level alone fixes x or the system declines as singular.
        if sum(model.terms[index].rows for index in np.flatnonzero(levels[0])) < model.size:
            raise Unsuited("there are fewer rows than unknowns")
        if self._basis and math.inf in weights.values:
            raise Unsuited("it cannot find the multipliers at an infinite weight")
        if self._terms is None or self._terms.indices != used:
            self._terms = _TwoTerms(model, used)
        if self._basis:
            return _Constrained(self._basis, self._terms, levels[0])
        return _RoughThenSharp(self._terms, levels[0], weights.is_limit)

    @property
    def nbytes(self) -> int:
        copies = 0 if self._terms is None else 4 if "sharp" in vars(self._terms) else 1
        return 8 * copies * self.model.size**2


class _TwoTerms:
    def __init__(self, model: Model, indices: list[int]) -> None:
        self.model, self.indices = model, indices
        self.parts = [model.terms[index] for index in indices]
        seconds = budget.gram_seconds(self.parts) + budget.eigenvector_seconds(model.size)
        current().require_time(seconds)
        with np.errstate(over="ignore", under="ignore"):
            grams = [part.dense_gram() for part in self.parts]
        self.diagonals = np.array([gram.diagonal() for gram in grams])
        sizes = self.diagonals.max(axis=1)
        if not ((sizes > 1e-150) & (sizes < 1e150)).all():
            raise Unsuited("the squares of the entries leave the range of float64")
        with np.errstate(all="ignore"):
            self.rough = Decomposition(
                self.model,
                self.indices,
                self.diagonals,
                ProbedPencil(list(map(_weighted, self.parts)), grams),
            )

    @cached_property
    def sharp(self) -> Decomposition:
        current().require_time(3 * budget.eigenvector_seconds(self.model.size))  # An SVD.
        pencil = SharpPencil(list(map(_weighted, self.parts)), self.rough.pencil)
        return Decomposition(self.model, self.indices, self.diagonals, pencil)


class _RoughThenSharp(Attempts):
    def __init__(self, terms: _TwoTerms, weights: Array, is_limit: bool) -> None:
        def builders() -> Iterator[Callable[[], Diagonalised]]:
            yield lambda: Diagonalised(terms.rough, weights)
            if not is_limit and terms.rough.lengths.size == terms.model.size:
                yield lambda: Diagonalised(terms.sharp, weights)

        super().__init__(builders())

    @property
    def rank(self) -> int:
        return self._first.rank

    def solve_columns(self, columns: Array) -> Array:
        return self._first.solve_columns(columns)

    def residual_dof(self, term: int) -> float | None:
        return self._first.residual_dof(term)

    @property
    def _first(self) -> Diagonalised:
        first = self._built[0]
        assert isinstance(first, Diagonalised)
        return first


class _Constrained(System):
    def __init__(self, basis: NullBasis, terms: _TwoTerms, weights: Array) -> None:
        self._basis, self._weights = basis, weights
        with np.errstate(all="ignore"):
            self._reduced = Diagonalised(terms.rough, weights)

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        half = replace(goal, tol=goal.tol / 2, needs_x=True)
        answer = self._reduced.solve(self._basis.rhs(rhs), half)
        inverse_root = self._reduced.inverse_root / math.sqrt(self._weights.max())
        return self._basis.restored(answer, rhs, self._weights, inverse_root)


def _weighted(part: WeightedOperator) -> Array | Sparse:
    """√W A."""
    matrix = part.dense_or_csr()
    if part.row_weights is None:
        return matrix
    return sp.diags_array(np.sqrt(part.weight_diagonal())) @ matrix
