"""Minimises a‖A₁x − b₁‖² + b‖A₂x − b₂‖² for dense matrices, at many weights.

One generalised eigendecomposition of the two Gram matrices inverts the normal equations at any
weights in O(n²) (Demmler and Reinsch, 1975). Each answer is refined against the matrices, unless
the measured errors of the decomposition already put it within `tol`. Where the normal equations
lose too much, an SVD sharpens the decomposition once, and residuals take extended precision.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.solvers.direct.dense import Dense
from lsqfront_server.engine.solvers.direct.diagonalised import Decomposition, Diagonalised
from lsqfront_server.engine.solvers.direct.null_basis import NullBasis
from lsqfront_server.engine.solvers.null_space import reduced_at_infinity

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
        self._rough: Decomposition | None = None

    @np.errstate(all="ignore")
    def at(self, weights: Weights) -> System:
        levels = weights.lexicographic_levels()
        used = np.flatnonzero(np.sum(levels, axis=0)).tolist()
        if len(used) != 2:
            raise Unsuited("it needs exactly two terms")
        if not self._basis and (reduced := reduced_at_infinity(Dense, self.model, weights)):
            return reduced
        model = self._basis.reduced if self._basis else self.model
        # At a limit, either the first level alone fixes x or the system declines as singular.
        if sum(model.terms[index].rows for index in np.flatnonzero(levels[0])) < model.size:
            raise Unsuited("there are fewer rows than unknowns")
        if self._basis and math.inf in weights.values:
            raise Unsuited("it cannot find the multipliers at an infinite weight")
        if self._rough is None or self._rough.indices != used:
            self._rough = Decomposition(model, used)
        if self._basis:
            return _Constrained(self._basis, self._rough, levels[0])
        if weights.is_limit or self._rough.lengths.size < model.size:
            return Diagonalised(self._rough, levels[0])
        with suppress(Unsuited):
            return _RoughThenSharp(self._rough, levels[0])
        return Diagonalised(self._rough.sharp, levels[0])

    @property
    def nbytes(self) -> int:
        copies = 0 if self._rough is None else 4 if "sharp" in vars(self._rough) else 1
        return 8 * copies * self.model.size**2


class _RoughThenSharp(Diagonalised):
    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        answers = [super().solve(rhs, goal)]
        if not answers[0].error <= goal.tol:
            with suppress(Unsuited):
                answers.append(Diagonalised(self._known.sharp, self._all_weights).solve(rhs, goal))
        return min(answers, key=lambda answer: answer.error)


class _Constrained(System):
    def __init__(self, basis: NullBasis, rough: Decomposition, weights: Array) -> None:
        self._basis, self._weights = basis, weights
        self._reduced = Diagonalised(rough, weights)

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        half = replace(goal, tol=goal.tol / 2, needs_x=True)
        answer = self._reduced.solve(self._basis.rhs(rhs), half)
        inverse_root = self._reduced.inverse_root / math.sqrt(self._weights.max())
        return self._basis.restored(answer, rhs, self._weights, inverse_root)
