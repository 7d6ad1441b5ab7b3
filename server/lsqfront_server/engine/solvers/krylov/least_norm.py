"""The least-norm minimiser of Σ λ‖Ax − b‖² for any shape and rank, by one Cholesky factor.

Let T be the stacked rows or their transpose, whichever is tall. The factor is of TᵀT plus a shift
a little above rounding, and refinement against T takes the shift back out (Riley, 1955). Rounding
also puts null vectors into each step, so the null part of the result is then found and removed.
The singular values that are not zero must be above about 1e-6 of the largest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.factors.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.linalg.null_probes import counted_nulls, probed_nullity
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Method, System
from lsqfront_server.engine.solvers.krylov.cgls import Iterated, draft
from lsqfront_server.engine.solvers.krylov.drafts import drafted_first
from lsqfront_server.engine.solvers.krylov.stack import (
    Found,
    Stack,
    StackSystem,
    require_stackable,
    rounding_bound,
)

SHIFT = 256 * EPS
"""Relative to the norm of TᵀT: enough that rounding leaves every pivot positive."""
DENSE_UP_TO = 1000
"""A dense factor of this size is cheap, and gives the rank."""
WORTH_ITERATING, ITERATED_FROM = 250, 5000
"""A factor that costs so many iterations at this size, as on a 3-D mesh, waits till CG fails."""


class LeastNorm(Method):
    takes_columns = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require_stackable(model)

    @np.errstate(all="ignore")
    def at(self, weights: Weights) -> System:
        model, stack = self.model, Stack(self.model, weights)
        gram = _gram(stack)
        analysis = Analysis(gram) if sp.issparse(gram) else None
        flops = 3 * analysis.flops if analysis else 0.0  # With its dozen solves.
        steps = budget.DENSE_PRODUCT * flops / budget.iteration_seconds(model)
        if steps <= WORTH_ITERATING or stack.size <= ITERATED_FROM:
            return _factored(stack, gram, analysis)
        limit = min(int(steps), budget.iteration_limit(model))

        def build() -> System:
            with suppress(Unsuited):
                return Iterated(stack, limit)
            return _factored(stack, gram, analysis)

        return drafted_first(model, limit, draft(stack, limit), build)


@np.errstate(all="ignore")
def _factored(stack: Stack, gram: Sparse, analysis: Analysis | None) -> System:
    if analysis is not None:
        analysis.require_fit(stack.model.memory_bytes)
    try:
        return _Shifted(stack, gram, analysis)
    except Unsuited:
        if stack.lengths.max() < 16 * stack.lengths.min():  # Scaling would not help.
            raise
    stack.balance()
    gram = _gram(stack)
    return _Shifted(stack, gram, Analysis(gram) if analysis else None)


class _Shifted(StackSystem):
    def __init__(self, stack: Stack, gram: Sparse, analysis: Analysis | None) -> None:
        """`gram` is TᵀT. It is dense, and is overwritten, if it has no analysis."""
        self._tall, self._wide = stack.tall, stack.tall.T
        self._shift = SHIFT * float(abs(gram).sum(axis=0).max())
        self._analysis = analysis
        self._inverse = self._factor(gram)
        probes = 2 if sp.issparse(stack.tall) else 4
        nullity, _ = probed_nullity(stack.tall, stack.lengths, self._fit, probes)
        self._smallest = self._least_singular_value()
        if not self._smallest**2 > self._shift:
            raise Unsuited("it is too ill-conditioned for its shift")
        super().__init__(stack, nullity)

    def solve_columns(self, gradients: Array) -> Array:
        """Tᵀ or T comes last, which keeps null vectors out of the result."""
        if self._shift > 1e-7 * self._smallest**2:
            raise Unsuited("it is too ill-conditioned to take many right-hand sides at once")

        tall, wide, solve = self._tall, self._wide, self._inverse

        def inverse(columns: Array) -> Array:
            # Two solves in a row magnify rounding errors, so a projection must clear them away.
            if self.stack.is_wide:
                rough = tall @ solve(solve(wide @ columns))
                return np.asarray(tall @ solve(wide @ rough))
            cleaned = wide @ (tall @ solve(columns))
            return np.asarray(wide @ (tall @ solve(solve(cleaned))))

        return self.stack.on_unknowns(inverse, gradients)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._factor_bytes

    def find(self, b: Array, tol: float, polish: bool) -> Found:
        peak, u = self.stack.lengths.max(), None
        share = min(tol / 4, 1e-13 if polish else 1.0)
        if self.stack.is_wide:
            in_range, range_error = self._range_part(b, share * self._smallest / peak)
            u = np.zeros(b.size)
            y, bound = _refined(self._preimages(in_range, u), share)
            bound, misfit = bound + range_error / self._smallest, norm(b - in_range)
        else:
            fitted, bound = _refined(self._fits(b), share)
            y, range_error = self._range_part(fitted, share)
            bound, misfit = bound + range_error, norm(b - self._tall @ fitted)
        bound += rounding_bound(peak, self._smallest, norm(y), misfit)
        return Found(y, bound, peak / self._smallest, u)

    def _range_part(self, vector: Array, share: float) -> tuple[Array, float]:
        """The vector without its part in the null space of T, and a bound on the error."""
        return (vector, 0.0) if self.nullity == 0 else _refined(self._splits(vector), share)

    def _fits(self, b: Array) -> Iterator[tuple[Array, float]]:
        """Ever better minimisers of ‖Tx − b‖, with bounds on the errors that T can see."""
        x, misfit = np.zeros(self.stack.size), b
        while True:
            x = x + self._inverse(self._wide @ misfit)
            earlier, misfit = misfit, b - self._tall @ x
            yield x, norm(misfit - earlier) / self._smallest

    def _preimages(self, b: Array, u: Array) -> Iterator[tuple[Array, float]]:
        """Ever better least-norm solutions of Tᵀx = b, which must have one. `u` gathers x = Tu."""
        x, misfit = np.zeros(self._tall.shape[0]), b
        while True:
            step = self._inverse(misfit)
            u += step
            x = x + self._tall @ step
            misfit = b - self._wide @ x
            yield x, norm(misfit) / self._smallest

    def _splits(self, vector: Array) -> Iterator[tuple[Array, float]]:
        """Splits the vector ever more exactly into a null vector of T and some Tᵀw."""
        null, w = np.zeros(vector.size), np.zeros(self._tall.shape[0])
        rest, image = vector, w
        while True:
            step = self._inverse(self._shift * rest - self._wide @ image)
            null = null + step
            w = w + self._tall @ self._inverse(rest - step)
            rest, image = vector - null - self._wide @ w, self._tall @ null
            yield vector - null, norm(rest) + norm(image) / self._smallest

    def _fit(self, rows: Array, _: float) -> Array:
        return self._inverse(self._wide @ rows)

    def _least_singular_value(self) -> float:
        """Of those that are not zero, by inverse iteration, with a margin."""
        rows: Array = np.random.default_rng(1).standard_normal(self._tall.shape[0])
        for _ in range(2):
            columns = self._inverse(self._wide @ rows)
            rows = self._tall @ self._inverse(columns / norm(columns))
        return 0.5 / norm(rows)

    def _factor(self, gram: Sparse) -> Callable[[Array], Array]:
        size = gram.shape[0]
        if self._analysis is not None:
            self._shifted = gram + self._shift * sp.eye_array(size)
            factor = self._analysis.factor(self._shifted)
            self._pivots, self._factor_bytes = factor.pivots, factor.nbytes
            return factor.solve
        gram.flat[:: size + 1] += self._shift
        triangle, failed = lapack.dpotrf(gram.T, lower=True, overwrite_a=True)
        if failed:
            raise NotDefinite
        self._triangle, self._factor_bytes = triangle, triangle.nbytes
        return lambda vector: np.asarray(lapack.dpotrs(triangle, vector, lower=True)[0])

    def count_nullity(self) -> int | None:
        """A null vector's eigenvalue is the shift, which the others must hardly notice."""
        noise = np.random.default_rng(2).standard_normal(self._tall.shape[0])
        inverse_trace = max(norm(self._fit(noise, 0.0)), 1 / self._smallest) ** 2
        if self._shift * inverse_trace > 0.01:
            return None
        if self._analysis is None:
            inverse = lapack.dtrtri(self._triangle, lower=True)[0]
            count = self._shift * norm(inverse.ravel("K")) ** 2
            return round(count) if abs(count - round(count)) < 0.1 < count else None
        if 2 * self._factor_bytes > self.stack.model.memory_bytes:
            return None
        larger = self._shifted + 3 * self._shift * sp.eye_array(self.stack.size)
        return counted_nulls(self._analysis.factor(larger).pivots() / self._pivots(), 4) or None


def _gram(stack: Stack) -> Array | Sparse:
    tall, size = stack.tall, stack.size
    if isinstance(tall, np.ndarray):
        current().require_time(budget.qr_seconds(*tall.shape) / 3)
        for term in stack.model.terms:
            if term.is_dense and term.dense() is tall and term.row_weights is None:
                return term.dense_gram().copy()  # Cholesky has usually formed it already.
        return background.matmul(tall.T, tall)
    lengths = np.diff(tall.indptr).astype(float)
    if size > DENSE_UP_TO and lengths.max() ** 2 > 100 * tall.nnz:
        raise Unsuited("a long row would fill in the normal equations")
    require_fit(
        40 * min(lengths @ lengths, size**2), stack.model.memory_bytes, "the normal equations"
    )
    current().require_time(budget.SPARSE_PRODUCT * lengths @ lengths)
    gram = tall.T.tocsr() @ tall
    return gram.toarray() if size <= DENSE_UP_TO else gram


def _refined(steps: Iterator[tuple[Array, float]], share: float) -> tuple[Array, float]:
    """The first vector whose bound is within this share of it, or has stopped falling."""
    progress = Progress(reduction=2)
    while True:
        vector, bound = next(steps)
        progress.record(bound)
        if bound <= share * norm(vector) or progress.is_stalled:
            return vector, bound
