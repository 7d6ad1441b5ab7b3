"""The least-norm minimiser of Σ λ‖Ax − b‖² for wide or rank-deficient terms, with no factor.

With B the stacked rows, independent rows give x = Bᵀu with BBᵀu = b (Craig, 1955), and otherwise
conjugate gradients on BᵀB reach the least-norm x from zero (Hestenes and Stiefel, 1952). Random
probes first find the least singular value that is not zero, which turns a residual into a bound on
the error. Scaling the columns speeds the iteration but changes which minimiser it reaches, so at
low rank it is done only if the null space can be found and then removed from x.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import worthwhile_steps
from lsqfront_server.engine.linalg.cg import (
    Map,
    Outcome,
    PlainIteration,
    conjugate_gradients,
    relative_size,
    unpreconditioned,
)
from lsqfront_server.engine.linalg.null_probes import (
    NullSpace,
    local_null_space,
    probed_nullity,
    small_null_space,
)
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import Products
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Method, System
from lsqfront_server.engine.solvers.krylov.drafts import DRAFT_TOL, Draft, drafted_first
from lsqfront_server.engine.solvers.krylov.stack import (
    Found,
    Stack,
    StackSystem,
    require_stackable,
    rounding_bound,
)

LEAST_EIGENVALUE = 1e-10
"""Of the Gram matrix scaled to a unit diagonal. A smaller one may be the rounding error of zero."""
SCALED_FROM, MOST_PROBES = 8.0, 16
"""Unscaled columns slow CG by up to the ratio of their lengths, and a null vector costs two solves.

So from this ratio on, half as many null vectors are sought, up to this number.
"""
COUNTED_UP_TO = 3500
"""Up to this size, the dense factor that counts the rank takes a fraction of a second."""


class CGLS(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require_stackable(model)

    def at(self, weights: Weights) -> System:
        pairs = zip(weights.values, self.model.terms, strict=True)
        if not self.model.constraints and any(w and term.ridge_weight for w, term in pairs):
            raise Unsuited("a ridge term makes x unique; use 'cg'")
        with np.errstate(all="ignore"):
            stack = Stack(self.model, weights)
        limit = worthwhile_steps(self.model, stack.size)
        return drafted_first(self.model, limit, draft(stack, limit), lambda: Iterated(stack, limit))


def draft(stack: Stack, limit: int) -> Draft:
    def iterated(rhs: RightHandSide) -> Array | None:
        b, origin = stack.target(rhs)
        rows = _products(stack.tall.T if stack.is_wide else stack.tall)
        y = _unscaled(rows, b, DRAFT_TOL, None, limit).x
        return stack.answer(Found(y, math.inf, 1.0), 1.0, origin).x

    return iterated


class Iterated(StackSystem):
    """`limit` is the iterations allowed for each run."""

    @np.errstate(all="ignore")
    def __init__(self, stack: Stack, limit: int) -> None:
        self._tall, self._limit = _products(stack.tall), limit
        self._lengths, self._gains = stack.lengths, stack.lengths**-2.0
        self._smallest: float | None = None
        """The least eigenvalue that is not zero, of the Gram matrix scaled to a unit diagonal."""
        with current().probing():
            nullity, null = probed_nullity(
                stack.tall, stack.lengths, self._fit, 2, is_expensive=True
            )
        assert self._smallest is not None
        self._least: float = math.sqrt(self._smallest)
        self._null: NullSpace | None = None if null is None else self._null_space(stack.tall, null)
        super().__init__(stack, self._null.dimension if self._null else nullity)

    def _null_space(self, tall: Sparse, null: Array) -> NullSpace | None:
        given = tall, self._lengths, null, self._least
        ratio = self._lengths.max() / self._lengths.min()
        if (local := local_null_space(*given)) or ratio < SCALED_FROM:
            return local
        with suppress(Unsuited), current().probing():
            return small_null_space(*given, self._fit, min(int(ratio / 2), MOST_PROBES))
        return None

    def find(self, b: Array, tol: float, polish: bool) -> Found:
        least, null, weakest = self._least, self._null, self._least * self._lengths.min()
        if self.nullity == 0:
            return (self._by_rows if self.stack.is_wide else self._by_columns)(b, tol, least)
        if null is None:
            return self._at_low_rank(b, tol, weakest)
        if self.stack.is_wide:
            in_range = null.removed_from(b)
            found = self._by_rows(in_range, tol, least)
            found.bound += null.error / weakest
            found.bound += rounding_bound(self._lengths.max(), weakest, 0.0, norm(b - in_range))
        else:
            found = self._by_columns(b, tol / 4, least)
            found.bound += null.error * norm(found.y)
            found.y = null.removed_from(found.y)
        # The error of the null space can be what fails, and the slow way has none.
        allowed = 2 * tol * norm(found.y)  # The caller asks for half of what will do.
        floor = rounding_bound(self._lengths.max(), weakest, norm(found.y), 1.0)
        if not floor < allowed < found.bound or current().limit:
            return found
        return min(found, self._at_low_rank(b, tol, weakest), key=lambda either: either.bound)

    def count_nullity(self) -> int | None:
        """By pivoted Cholesky, whose last true pivot is at least the least eigenvalue over n."""
        size = self.stack.size
        threshold = self._least**2 / size / 4
        fits = size <= COUNTED_UP_TO and 32 * size**2 <= self.stack.model.memory_bytes
        if not (fits and threshold > 10 * size * EPS):
            return None
        even = sp.csr_array(self.stack.tall) @ sp.diags_array(1 / self._lengths)
        gram = (even.T @ even).toarray(order="F")
        return size - int(lapack.dpstrf(gram, threshold, lower=True, overwrite_a=True)[2])

    def _by_rows(self, b: Array, tol: float, least: float) -> Found:
        def size(step: Array, u: Array) -> float:
            squared = dot(u, b)  # ‖y‖², once u is near.
            return least * norm(step * self._lengths) / squared**0.5 if squared > 0 else math.inf

        run = self._run(np.zeros(b.size), lambda u: b - self._tall.gram_product(u), size, tol)
        y, unit = self._tall.quick.apply(run.x), norm(b / self._lengths) or 1.0
        bound = run.error * norm(y) + unit * rounding_bound(1.0, least, norm(y) / unit, 0.0)
        return Found(y, bound, 1 / least, run.x, run.iterations)

    def _by_columns(self, b: Array, tol: float, least: float) -> Found:
        unit = self._lengths.min()
        run = self._run(
            np.zeros(self.stack.size),
            lambda y: -self._tall.gradient(y, b)[0],
            lambda step, y: relative_size(step * self._lengths, y) / unit,
            tol,
        )
        misfit = norm(b - self._tall.quick.apply(run.x))
        rounding = rounding_bound(1.0, least, norm(run.x * self._lengths), misfit) / unit
        return Found(run.x, run.error * norm(run.x) + rounding, 1 / least, None, run.iterations)

    def _at_low_rank(self, b: Array, tol: float, least: float) -> Found:
        """Scaling would change which minimiser has the least norm, so this has none."""
        stack, peak = self.stack, self._lengths.max()
        rows = _products(stack.tall.T) if stack.is_wide else self._tall
        run = _unscaled(rows, b, tol, least**2, self._limit)
        bound = run.error * norm(run.x) + rounding_bound(peak, least, norm(run.x), 1.0)
        return Found(run.x, bound, peak / least, None, run.iterations)

    def _fit(self, rows: Array, error: float) -> Array:
        unit = norm(rows) or 1.0
        outcome = self._run(
            np.zeros(self._lengths.size),
            lambda y: -self._tall.gradient(y, rows)[0],
            lambda step, _: norm(step * self._lengths) / unit,
            error / unit,
        )
        self._smallest = outcome.smallest
        if outcome.out_of_iterations or not (self._smallest or 0.0) > LEAST_EIGENVALUE:
            raise Unsuited("it is too ill-conditioned to iterate on")
        return outcome.x

    def _run(
        self, start: Array, residual: Map, size: Callable[[Array, Array], float], tol: float
    ) -> Outcome:
        iteration = PlainIteration(
            self._tall.gram_product, lambda r: self._gains * r, residual, size
        )
        return conjugate_gradients(iteration, start, tol, self._smallest, self._limit)


def _products(matrix: Array | Sparse) -> Products:
    return Products(WeightedOperator("stack", Matrix(matrix)))


def _unscaled(rows: Products, b: Array, tol: float, smallest: float | None, limit: int) -> Outcome:
    start, residual = np.zeros(rows.core.shape[1]), lambda y: -rows.gradient(y, b)[0]
    return unpreconditioned(rows.gram_product, residual, start, tol, smallest, limit)
