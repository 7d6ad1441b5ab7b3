"""The method of `shifts` for ‖Ax − b‖² + λ‖x‖², where G is the Gram matrix of A's shorter side.

For a tall A, (G + λ)x = Aᵀb; for a wide one, x = Aᵀu with (G + λ)u = b. The error in x is at most
‖ρ‖/λ or ‖ρ‖/2√λ. With the matrix at hand ρ is computed in extended precision, so λ may be tiny.
"""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import PlainIteration, conjugate_gradients
from lsqfront_server.engine.linalg.krylov_space import KrylovSpaces, Solve
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import Products
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal, Method, Sharing, System
from lsqfront_server.engine.solvers.krylov.shifts import Equations, Iterate, Shifted, as_shift

DENSE_UP_TO = 600
"""Up to this size, eigenvectors of a sparse matrix's G are cheaper than iteration may be."""
UNEVEN = 1000.0
"""With G's diagonal this uneven, a scaled iteration at each shift beats one unscaled space."""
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
        with np.errstate(all="ignore"):
            self.squares = Products(fit).diagonal
        if not 1e-100 < self.squares.max() < 1e100:
            raise Unsuited("its entries are zero, or their squares leave the range of float64")
        self.is_dense = fit.is_dense or min(fit.rows, model.size) <= DENSE_UP_TO
        self.sharing = Sharing.NONE if self.is_dense else Sharing.GROWS

    def at(self, weights: Weights) -> System:
        shift, shares = as_shift(weights, self.index)
        is_infinite = shift == math.inf
        shift *= float(shares @ [term.ridge_weight for term in self.model.terms])
        if not shift:
            raise Unsuited("it takes only finite weights")
        # Beyond these, even refinement has too few digits.
        if not (1e-20 < shift / self.squares.max() < 1e50 or is_infinite):
            raise Unsuited("the weights are too far apart")
        return _Ridge(self, shift, shares, weights.values[self.index])

    @cached_property
    def gram(self) -> _DenseGram | _SparseGram:
        tall = self.fit
        if self.is_wide:
            weighted = self.matrix
            if self.fit.row_weights is not None:
                weighted = sp.diags_array(self.roots) @ weighted
            tall = WeightedOperator(self.fit.name, Matrix(weighted.T))
        return _DenseGram(tall) if self.is_dense else _SparseGram(tall, self.model)

    @property
    def nbytes(self) -> int:
        return self.gram.nbytes if "gram" in vars(self) else 0


class _Ridge(Shifted):
    def __init__(self, method: Ridge, shift: float, shares: Array, fit_weight: float) -> None:
        super().__init__(method.model, method.index, shift, shares)
        self._method, self._fit_weight = method, fit_weight

    def equations(self, rhs: RightHandSide, b: Array, goal: Goal) -> Equations:
        method, shift, tol = self._method, self._shift, goal.tol
        if not 1e-100 < norm(method.roots * b) < 1e100:
            raise Unsuited("the products of the entries leave the range of float64")
        g = method.roots * b if method.is_wide else method.fit.weighted_adjoint(b)
        gain = 0.5 / math.sqrt(shift) if method.is_wide else 1 / shift
        typical = method.squares.sum() / g.size  # G's mean eigenvalue.
        size = norm(g) / (typical + shift) * (math.sqrt(typical) if method.is_wide else 1) / 2
        gram, v = method.gram, Pair.of(np.zeros(g.size))
        if isinstance(gram, _DenseGram):
            solve = gram.solver(shift, is_lone=goal.polish)
            tol = min(tol, POLISHED) if goal.polish else tol
        elif method.is_wide or not gram.is_uneven(shift):
            solve = gram.solver(rhs, g, shift)
        else:
            raise Unsuited("its columns differ too much in size to share a Krylov space")

        def add(step: Array) -> Iterate:
            nonlocal v
            v += step
            return self._checked(v, b, gain)

        return Equations(g, solve, add, gain, size, tol)

    def solve_columns(self, gradients: Array) -> Array:
        method, shift, gram = self._method, self._shift, self._method.gram
        if not (isinstance(gram, _DenseGram) and 1e-10 * gram.spectrum[0][-1] < shift < math.inf):
            raise Unsuited("it takes one right-hand side at a time")
        solve, roots = gram.solver(shift, is_lone=False), method.roots[:, None]
        if not method.is_wide:
            return solve(gradients / self._fit_weight, 0.0)
        u = solve(roots * (method.matrix @ gradients), 0.0)
        return np.asarray((gradients - method.matrix.T @ (roots * u)) / (shift * self._fit_weight))

    def residual_dof(self, term: int) -> float | None:
        method = self._method
        if term != self._fit or self._shift == math.inf or not isinstance(method.gram, _DenseGram):
            return None
        rows = int(np.count_nonzero(method.roots))
        reached = method.gram.spectrum[0][::-1][:rows]
        return rows - reached.size + float(np.sum(self._shift / (reached + self._shift)))

    def _checked(self, v: Pair, b: Array, gain: float) -> Iterate:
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
        # The roots of the row weights are rounded.
        floor = 2 * EPS * gain * math.sqrt(cost) if method.is_wide else 0.0
        return Iterate(x.high, cost, -residual.high, floor)


class _DenseGram:
    def __init__(self, tall: WeightedOperator) -> None:
        current().require_time(budget.gram_seconds([tall]))
        self._gram = tall.dense_gram()
        self.nbytes = 3 * self._gram.nbytes
        self._lone: tuple[float, Array] | None = None

    def solver(self, shift: float, is_lone: bool) -> Solve:
        """By G's eigenvectors. A first lone shift takes a Cholesky factor, at a tenth the cost."""
        if is_lone and self._lone is None and "spectrum" not in vars(self):
            current().require_time(budget.cholesky_seconds(len(self._gram)))
            shifted = self._gram + shift * np.eye(len(self._gram))
            triangle, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
            self._lone = None if failed else (shift, triangle)
        if (lone := self._lone) is not None and lone[0] == shift:
            return lambda g, _: lapack.dpotrs(lone[1], g, lower=True)[0]
        values, vectors = self.spectrum
        return lambda g, _: vectors @ (g.T @ vectors / (values + shift)).T

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues in rising order, and their vectors."""
        current().require_time(budget.eigenvector_seconds(len(self._gram)))
        values, vectors = lapack.eigh(self._gram, check_finite=False)
        return np.maximum(values, 0), vectors


class _SparseGram:
    def __init__(self, tall: WeightedOperator, model: Model) -> None:
        self._term, self._max_steps = Products(tall), budget.worthwhile_steps(model, model.size)
        # A quantile, since a few weak columns cost only an iteration each.
        self._weak = float(np.quantile(self._term.diagonal, 0.05))
        # Losing orthogonality only delays the answer, and costs less than keeping it here.
        self._spaces = KrylovSpaces(self._max_steps, model.memory_bytes, reorthogonalises=False)

    @property
    def nbytes(self) -> int:
        return self._spaces.nbytes

    def is_uneven(self, shift: float) -> bool:
        return bool(self._term.diagonal.max() > UNEVEN * (self._weak + shift))

    def solver(self, rhs: RightHandSide, g: Array, shift: float) -> Solve:
        if self.is_uneven(shift):
            return partial(self._by_scaled_cg, shift)
        return self._spaces.solver(rhs, g, self._term.gram_product, shift)

    def _by_scaled_cg(self, shift: float, g: Array, wanted: float) -> Array:
        # This shift shares nothing, so it gets only its share of what a sweep may spend.
        limit = max(self._max_steps // 8, min(self._max_steps, 300))
        diagonal, unit = self._term.diagonal + shift, norm(g) or 1.0

        def product(v: Array) -> Array:
            return np.asarray(self._term.gram_product(v) + shift * v)

        iteration = PlainIteration(
            product,
            lambda r: r / diagonal,
            lambda v: g - product(v),
            lambda z, _: norm(z * diagonal) / unit,
        )
        reduction = max(wanted / unit, 1e-9)  # Usually enough, and refinement follows.
        run = conjugate_gradients(iteration, np.zeros(g.size), reduction, 1.0, limit)
        if run.out_of_iterations and not current().limit:
            raise Unsuited(f"{limit} iterations are too few")
        return run.x
