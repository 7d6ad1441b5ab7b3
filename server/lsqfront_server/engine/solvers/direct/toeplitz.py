"""Minimises Σ λ‖Ax − b‖² where a term is the lags of a series, without forming that matrix.

Its Gram matrix follows from one correlation. A dense Cholesky factor of the normal equations is
refined on residuals that come from convolutions. Ill-conditioned problems are left to QR.
"""

from __future__ import annotations

import math
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.lags import Lags
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System

LEAST_ENTRIES = 100_000
"""A smaller matrix is quick to form, and its factors refine each tap to rounding level."""
MAX_CONDITION = 1e11
MAX_REFINEMENTS = 4


class Toeplitz(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        lags = [term.operator for term in model.terms if isinstance(term.operator, Lags)]
        if model.constraints or sum(operator.entries for operator in lags) < LEAST_ENTRIES:
            raise Unsuited("it needs the lags of a long series, and no constraints")
        require_fit(self.nbytes, model.memory_bytes, "the normal equations")
        self._pulls: WeakKeyDictionary[RightHandSide, Array] = WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        if math.inf in weights.values or not any(weights.values):
            raise Unsuited("it needs finite weights")
        current().require_time(budget.cholesky_seconds(self.model.size))
        return _Factor(self, weights.array / weights.array.max())

    @property
    def nbytes(self) -> int:
        return 8 * self.model.size**2 * (len(self.model.terms) + 2)

    @cached_property
    def grams(self) -> list[Array]:
        return [term.dense_gram() for term in self.model.terms]

    def pulls(self, rhs: RightHandSide) -> Array:
        """AᵀWb, with a row for each term."""
        if rhs not in self._pulls:
            pairs = zip(self.model.terms, rhs.terms, strict=True)
            zeros = np.zeros(self.model.size)
            self._pulls[rhs] = np.array(
                [zeros if b is None else t.weighted_adjoint(b) for t, b in pairs]
            )
        return self._pulls[rhs]


class _Factor(System):
    def __init__(self, method: Toeplitz, weights: Array) -> None:
        self._method, self._weights = method, weights
        used = np.flatnonzero(weights)
        matrix = np.asarray(sum(weights[k] * method.grams[k] for k in used))
        # A correlation rounds in proportion to the whole series, also where W leaves it out.
        self._gains = np.array([lapack.dlange("1", gram.T) for gram in method.grams])
        for k, term in enumerate(method.model.terms):
            if isinstance(term.operator, Lags):
                whole = norm(term.operator.series) ** 2 * term.weight_diagonal().max()
                self._gains[k] = max(self._gains[k], whole)
        self._factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        size = float(weights @ self._gains)
        ratio = 0.0 if failed else lapack.dpocon(self._factor, size, uplo="L")[0]
        self._weakest = ratio * size
        if not (ratio * MAX_CONDITION > 1 and 1e-200 < size < 1e200):
            raise Unsuited("the normal equations are too ill-conditioned")

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        model, weights = self._method.model, self._weights
        x = self._inverse(weights @ self._method.pulls(rhs))
        for _ in range(MAX_REFINEMENTS):
            gradient, costs = model.descent(weights, rhs, x)
            step = self._inverse(gradient)
            # The convolutions round in proportion to x, and then to the misfit.
            noise = norm(x) * math.sqrt(weights @ self._gains / self._weakest)
            noise += weights @ np.sqrt(self._gains * costs) / self._weakest
            error = 2 * model.relative_error(step, x) + error_within(model, 4 * EPS * noise, x)
            x = x + step
            if error <= goal.tol:
                break
        return Answer(x, error, costs, rank=model.size)

    def _inverse(self, vector: Array) -> Array:
        return np.asarray(lapack.dpotrs(self._factor, vector, lower=True)[0])
