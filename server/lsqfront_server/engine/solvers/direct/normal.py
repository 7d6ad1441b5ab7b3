"""Answers from a tested factor of the normal equations, refined in extended precision."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors.border import Border
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.direct.gram import Gram
from lsqfront_server.engine.solvers.direct.pins import Pins
from lsqfront_server.engine.solvers.direct.rounds import is_polished
from lsqfront_server.engine.solvers.direct.saddle import GONE

MAX_PASSES = 30
ACCURATE = 0.01
"""A factor that may leave more than this of an error in a pass has to prove that it converges."""
_COMPILED_FROM = 55_000
"""Sparse entries from which a compiled gradient repays loading it."""


@dataclass(eq=False)
class Normal(System):
    model: Model
    pins: Pins
    weights: Array
    border: Border
    scale: Array
    """The square root of the matrix's diagonal."""
    factor_bytes: int
    contraction: float = 1.0
    """The most that one pass through the factor leaves of an error; set by `test`."""
    quick: Gram | None = None
    """For a tall, dense matrix. It needs one pass and no compiled kernels, so it goes first."""

    @property
    def nbytes(self) -> int:
        return self.factor_bytes

    @property
    def rank(self) -> int:
        return self.model.size

    def test(self, probe: Array, expected: float) -> None:
        """Raises `Unsuited` unless errors die out. Where in doubt, it refines the random `probe`.

        A border is always in doubt: it loses digits where the rest of the matrix is weak.
        """
        self.contraction = expected
        if expected < ACCURATE and not len(self.border.rows):
            return
        terms = self._terms((None,) * len(self.weights))
        error, sizes = probe / self.scale, [norm(probe)]
        while len(sizes) < 2 or GONE <= sizes[-1] < sizes[-2] / 8:
            error = error + self.correct(exact_descent(terms, error, None))[0]
            sizes.append(norm(error * self.scale))
        if not sizes[-1] < min(GONE, sizes[-2] / 8):
            raise Unsuited("the normal equations are singular or too ill-conditioned")
        self.contraction = max(expected, 32 * sizes[1])
        if not self.contraction < ACCURATE:
            self.contraction = 0.5

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        return self._pass(gradient), self.pins.multipliers(gradient)

    def solve_columns(self, pulls: Array) -> Array:
        if self.contraction > ACCURATE:
            raise Unsuited("one pass through its factor is too rough")
        return self._pass(pulls)

    def inverse(self, columns: Array) -> Array:
        """The inverse of the matrix times these columns, to about eight digits."""
        result = self._pass(columns)
        terms = self._terms((None,) * len(self.weights))
        for _ in range(int(np.log(1e-7) / np.log(self.contraction))):
            pulls = [exact_descent(terms, column, None) for column in result.T]
            result += self._pass(columns + np.column_stack(pulls))
        return result

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        if self.quick and (answer := self.quick.solve(rhs, goal)).error <= goal.tol:
            return answer
        model, terms = self.model, self._terms(rhs.terms)
        given = [b for b in (*(b for *_, b in terms), *rhs.constraints) if b is not None]
        peak = max((max(b.max(initial=0.0), -b.min(initial=0.0)) for b in given), default=0)
        if peak and not 1e-100 < peak < 1e100:
            raise Unsuited("the products of the entries leave the range of float64")
        with np.errstate(all="ignore"):
            x, low = self._first_pass(rhs), None
            sizes = [np.inf]
            while True:
                step = self._pass(exact_descent(terms, x, low))
                earlier, x = x, x + (step if low is None else step + low)
                sizes.append(norm(step * self.scale))
                stalled = not sizes[-1] < sizes[-2] / 4
                # Rounding errors spread evenly over the components, once these are scaled.
                remaining = sizes[-1] * (2.0 if stalled else self.contraction)
                error = model.relative_error(remaining / self.scale, x)
                polished = not goal.polish or is_polished(remaining, x * self.scale)
                if stalled or (error <= goal.tol and polished) or len(sizes) == MAX_PASSES:
                    break
                x, low = _exact_sum(earlier, low, step)
            answer = Answer(x, max(error, EPS), rank=model.size, iterations=len(sizes) - 1)
            if model.constraints:
                descent = exact_descent(terms, *_exact_sum(earlier, low, step))
                answer.multipliers = self.pins.multipliers(descent)
        return answer

    def _first_pass(self, rhs: RightHandSide) -> Array:
        terms = self._terms(rhs.terms)
        if self.model.constraints:
            start = self.pins.start(rhs)
            return start + self._pass(exact_descent(terms, start, None))
        pulls = [weight * term.weighted_adjoint(b) for weight, term, b in terms if b is not None]
        return self._pass(sum(pulls[1:], pulls[0])) if pulls else np.zeros(self.model.size)

    def _pass(self, pulls: Array) -> Array:
        return self.border.solve(self.pins.freed(pulls))[0]

    def _terms(
        self, rhs: Sequence[Array | None]
    ) -> list[tuple[float, WeightedOperator, Array | None]]:
        return [term for term in zip(self.weights, self.model.terms, rhs, strict=True) if term[0]]


def _exact_sum(high: Array, low: Array | None, step: Array) -> tuple[Array, Array]:
    total = (Pair.of(high) if low is None else Pair(high, low)) + step
    return total.high, total.low


def exact_descent(
    terms: Sequence[tuple[float, WeightedOperator, Array | None]], high: Array, low: Array | None
) -> Array:
    """Σ λAᵀW(b − Ax) at x = high + low, computed in extended precision."""
    parts = [term for _, term, _ in terms]
    if not any(p.is_dense for p in parts) and sum(p.matrix.nnz for p in parts) >= _COMPILED_FROM:
        from lsqfront_server.engine.solvers.direct.descent_kernels import descent

        return descent(terms, high, low)
    x, pulls = Pair.of(high) if low is None else Pair(high, low), []
    for weight, term, target in terms:
        matrix = term.dense_or_csr()
        misfit = product(matrix, x)
        if target is not None:
            misfit += -target
        if term.row_weights is not None:
            misfit *= Pair.of(term.row_weights.astype(float))
        pull = product(matrix, misfit, transposed=True)
        pulls.append(pull if weight == 1 else pull * Pair(np.array(weight), np.array(0.0)))
    return -sum(pulls[1:], pulls[0]).high
