"""Minimises ‖Ax − b‖² + λ‖x‖² through the Gram matrix G of A's shorter side.

For a tall A, (G + λ)x = Aᵀb; for a wide one, x = Aᵀu with (G + λ)u = b. Shifting G changes neither
its eigenvectors nor its Krylov spaces, so every λ shares one or the other. A residual ρ, computed
in extended precision, bounds the error in x by ‖ρ‖/λ or ‖ρ‖/2√λ, whatever the rank of A.
The wide case is that of `lanczos` with R = I, where the matrix at hand allows this sharper check.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import Products, error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System
from lsqfront_server.engine.solvers.krylov.limits import as_shift
from lsqfront_server.engine.solvers.krylov.shifts import DenseShifts, KrylovShifts
from lsqfront_server.engine.solvers.krylov.stack import worthwhile_steps

DENSE_UP_TO = 600
"""Up to this size, eigenvectors of a sparse matrix's G are cheaper than iteration may be."""
MAX_PASSES = 6
"""Of refinement. One that gains under three digits a pass is better left to another method."""
POLISHED = 1e-14
"""A single solve by a dense factor is refined this far, as the other direct methods' are."""


class Ridge(Method):
    takes_columns = True
    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        fits = [index for index, term in enumerate(model.terms) if not term.ridge_weight]
        if model.constraints or len(fits) != 1 or len(model.terms) == 1:
            raise Unsuited(
                "it needs one matrix beside multiples of the identity, and no constraints"
            )
        self.index = fits[0]
        self.fit = fit = model.terms[self.index]
        require_fit(32 * fit.operator.entries, model.memory_bytes, "the matrix")
        self.matrix, self.roots = fit.dense_or_csr(), np.sqrt(fit.weight_diagonal())
        self.is_wide = fit.rows < model.size
        if not fit.is_dense and min(fit.rows, model.size) > DENSE_UP_TO:
            self.sharing = Sharing.GROWS
        with np.errstate(all="ignore"):
            self.scale = float(Products(fit).diagonal.max())
        if not 1e-100 < self.scale < 1e100:
            raise Unsuited("its entries are zero, or their squares leave the range of float64")

    def at(self, weights: Weights) -> System:
        shift, shares = as_shift(weights, self.index)
        if shift == math.inf:
            return _Shifted(self, shift, 1.0)
        shift *= float(shares @ [term.ridge_weight for term in self.model.terms])
        if not shift:
            raise Unsuited("it takes only finite weights")
        if not 1e-20 < shift / self.scale < 1e50:  # Else even refinement has too few digits.
            raise Unsuited("the weights are too far apart")
        return _Shifted(self, shift, weights.values[self.index])

    @cached_property
    def shifts(self) -> DenseShifts | KrylovShifts:
        tall = self.fit
        if self.is_wide:
            weighted = self.matrix
            if self.fit.row_weights is not None:
                weighted = sp.diags_array(self.roots) @ weighted
            tall = WeightedOperator(self.fit.name, Matrix(weighted.T))
        if self.sharing is Sharing.NONE:
            current().require_time(budget.gram_seconds([tall]))
            return DenseShifts(tall.dense_gram())
        steps = worthwhile_steps(self.model, self.model.size)
        return KrylovShifts(Products(tall), steps, self.model.memory_bytes)

    @property
    def nbytes(self) -> int:
        return self.shifts.nbytes if "shifts" in vars(self) else 0


class _Shifted(System):
    def __init__(self, method: Ridge, shift: float, fit_weight: float) -> None:
        self._method, self._shift, self._fit_weight = method, shift, fit_weight

    @property
    def rank(self) -> int:
        return self._method.model.size

    def solve_columns(self, gradients: Array) -> Array:
        method, shift, shifts = self._method, self._shift, self._method.shifts
        if not (isinstance(shifts, DenseShifts) and shift > 1e-10 * shifts.spectrum[0][-1]):
            raise Unsuited("it takes one right-hand side at a time")
        if not method.is_wide:
            return shifts.solve(gradients / self._fit_weight, shift)
        roots = method.roots[:, None]
        u = shifts.solve(roots * (method.matrix @ gradients), shift)
        return np.asarray((gradients - method.matrix.T @ (roots * u)) / (shift * self._fit_weight))

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, model = self._method, self._method.model
        if any(np.any(b) for index, b in enumerate(rhs.terms) if index != method.index):
            raise Unsuited("a ridge term has a right-hand side")
        b = rhs.terms[method.index]
        if self._shift == math.inf or b is None or not method.fit.weigh(b).any():
            return Answer(np.zeros(model.size), 0.0)
        if not 1e-100 < norm(method.roots * b) < 1e100:
            raise Unsuited("the products of the entries leave the range of float64")
        # The most that a residual of length 1 can mean for x.
        gain = 0.5 / math.sqrt(self._shift) if method.is_wide else 1 / self._shift
        shifts = method.shifts
        is_dense = isinstance(shifts, DenseShifts)
        wanted = min(goal.tol, POLISHED) if goal.polish and is_dense else goal.tol
        v, previous = Pair.of(self._first(rhs, b, goal, gain)), math.inf
        for passes in range(MAX_PASSES):
            x, cost, residual = self._checked(v, b)
            is_short = (
                not method.is_wide and error_within(model, gain * norm(residual), x) > goal.tol
            )
            if is_short and isinstance(shifts, KrylovShifts):
                with suppress(LimitReached):  # Only now is a probe worth it.
                    gain = 1 / (shifts.smallest + self._shift)
            bound = gain * norm(residual)
            # The roots of the row weights are rounded.
            floor = 2 * EPS * gain * math.sqrt(cost) if method.is_wide else 0.0
            error = error_within(model, bound + floor, x) + EPS
            is_last = passes == MAX_PASSES - 1 or current().limit
            if error <= wanted or not bound < previous / 4 or is_last:
                break
            step = shifts.solve(residual, self._shift, max(wanted / error / 4, 1e-12))
            v, previous = v + step, bound
        costs = np.array([term.ridge_weight * dot(x, x) for term in model.terms])
        costs[method.index] = cost
        return Answer(x, error, costs, rank=self.rank, iterations=passes + 1)

    def residual_dof(self, term: int) -> float | None:
        method = self._method
        if term != method.index or self._shift == math.inf or method.sharing is Sharing.GROWS:
            return None
        assert isinstance(method.shifts, DenseShifts)
        rows = int(np.count_nonzero(method.roots))
        reached = method.shifts.spectrum[0][::-1][:rows]
        return rows - reached.size + float(np.sum(self._shift / (reached + self._shift)))

    def _first(self, rhs: RightHandSide, b: Array, goal: Goal, gain: float) -> Array:
        """x, or u for a wide A, before any refinement."""
        method, shift, shifts = self._method, self._shift, self._method.shifts

        def side() -> Array:
            return method.roots * b if method.is_wide else method.fit.weighted_adjoint(b)

        def allowed(size: float, energy: float) -> float:
            return 0.5 * goal.tol * (energy if method.is_wide else size) / gain

        if isinstance(shifts, DenseShifts):
            if goal.polish:
                shifts.factor(shift)
        elif not shifts.is_uneven(shift):
            return shifts.solve_in(shifts.spaces.of(rhs, side), shift, allowed)
        elif not method.is_wide:
            raise Unsuited("its columns differ too much in size to share a Krylov space")
        return shifts.solve(side(), shift, 1e-9)  # Usually enough for the default tolerance.

    def _checked(self, v: Pair, b: Array) -> tuple[Array, float, Array]:
        """x, the cost of its fit, and the residual of v."""
        method = self._method
        matrix, weights = method.matrix, method.fit.row_weights

        def times(vector: Pair, factors: Array) -> Pair:
            return vector if weights is None else vector * Pair.of(factors)

        x = product(matrix, times(v, method.roots), transposed=True) if method.is_wide else v
        misfit = product(matrix, x) + -b
        if method.is_wide:
            gradient = times(misfit, method.roots)
        else:
            gradient = product(matrix, times(misfit, method.fit.weight_diagonal()), transposed=True)
        residual = gradient + v * Pair.of(np.array(self._shift))
        cost = dot(misfit.high, method.fit.weigh(misfit.high))
        return x.high, cost, -residual.high
