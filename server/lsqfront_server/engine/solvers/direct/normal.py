"""Solves the normal equations H x = Σ λAᵀWb through a factor, with iterative refinement.

If each step leaves at most a share ρ of the error, then ρ / (1 − ρ) times the last step bounds what
remains (Demmel and others, 2006). x is held in two words, so that its own rounding does not end
the progress. Errors are measured on x times the square root of H's diagonal, where rounding
spreads evenly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linalg.condition import FACTOR_ERROR
from lsqfront_server.engine.linalg.factors.border import Border
from lsqfront_server.engine.linalg.gradient import Gradient, extended_gradient
from lsqfront_server.engine.linalg.refinement import Progress, is_polished
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.direct.augmented import VANISHED
from lsqfront_server.engine.solvers.direct.fixed_unknowns import FixedUnknowns

ACCURATE = 0.01
"""A factor that may leave more than this of an error in a step has to prove that it converges."""
TYPICAL_NOISE = 1 / 64
"""The share of its bound that rounding usually reaches. Only the last digit of x rests on it."""
SLOW = 1 / 3
"""The contraction assumed for such a factor, which has shown at least 1/8 on a random error."""
CAUTIOUS = 2 / 3
"""The contraction assumed where none is known. Twice the last step then counts as the error."""


@dataclass(eq=False)
class NormalEquations(System):
    model: Model
    weights: Array
    fixed: FixedUnknowns
    factor: Border
    scale: Array
    """The square root of H's diagonal."""
    inverse_norm: float
    """Of H scaled to a unit diagonal."""
    factor_bytes: int
    gains: Array | None = None
    """Each ‖√W A‖². Where it is given, residuals come from the operators, in float64."""
    contraction: float = CAUTIOUS
    """The most that one step leaves of an error."""

    @property
    def nbytes(self) -> int:
        return self.factor_bytes + self.factor.nbytes

    @property
    def rank(self) -> int:
        return self.model.size

    def require_convergence(self, probe: Array) -> None:
        """Sets `contraction`. Unless that is surely small, the random error `probe` must die out.

        So must it with a border, which loses digits where the rest of the matrix is weak.
        """
        if self.gains is not None:
            return
        expected = FACTOR_ERROR * self.inverse_norm
        if not expected < ACCURATE or len(self.factor.rows):
            error, progress = probe / self.scale, Progress(reduction=8)
            progress.record(norm(probe))
            while len(progress.sizes) == 1 or not (
                progress.is_over or progress.sizes[-1] < VANISHED
            ):
                error = error + self._solve(self._homogeneous_descent(error))
                progress.record(norm(error * self.scale))
            if progress.is_over:
                raise Unsuited("the normal equations are singular or too ill-conditioned")
            # The probe may hold only a thirtieth of the slowest direction.
            expected = max(expected, 32 * progress.sizes[1])
        self.contraction = expected if expected < ACCURATE else SLOW

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        return self._solve(gradient), self.fixed.multipliers(gradient)

    def solve_columns(self, columns: Array) -> Array:
        if self.contraction > ACCURATE:
            raise Unsuited("one pass through its factor is too inaccurate")
        return self._solve(columns)

    def inverse(self, columns: Array) -> Array:
        """H⁻¹ times these columns, to about eight digits."""
        result = self._solve(columns)
        for _ in range(int(np.log(1e-7) / np.log(self.contraction))):
            descents = list(map(self._homogeneous_descent, result.T))
            result += self._solve(columns + np.column_stack(descents))
        return result

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        terms = zip(self.weights, self.model.terms, rhs.terms, strict=True)
        data = [(weight, term, b) for weight, term, b in terms if weight and b is not None]
        given = [b for b in (*(b for *_, b in data), *rhs.constraints) if b is not None]
        peak = max((max(b.max(initial=0.0), -b.min(initial=0.0)) for b in given), default=0)
        if peak and not 1e-100 < peak < 1e100:
            message = "the products of the entries leave the range of float64"
            return Answer(None, math.inf, message=message)
        start = self.fixed.start(rhs)
        if self.model.constraints:
            start += self._solve(self._descent(rhs, Pair.of(start)))
        elif data:
            first, *others = (weight * term.weighted_adjoint(b) for weight, term, b in data)
            start = self._solve(sum(others, first))
        x, steps = Pair.of(start), 0
        for slices in self._precisions:
            answer, refined, is_done = self._refined(x, rhs, goal, slices)
            steps += answer.iterations
            if is_done:
                break
            # Slices overflow sooner than double-double products, which then start afresh.
            x = refined if np.isfinite(refined.high).all() else x
        answer.iterations = steps
        if self.model.constraints:
            answer.multipliers = self.fixed.multipliers(self._descent(rhs, refined))
        return answer

    @property
    def _precisions(self) -> tuple[int, ...]:
        """The `slices` of each gradient. Each goes on where the one before ran out of digits."""
        model = self.model
        is_regression = model.size <= SMALL and any(term.is_dense for term in model.terms)
        is_sliced = is_regression and not model.constraints and self.gains is None
        return (1, 2, 3, 0) if is_sliced else (0,)

    def _refined(
        self, x: Pair, rhs: RightHandSide, goal: Goal, slices: int
    ) -> tuple[Answer, Pair, bool]:
        """The answer, its x in two words, and whether it needs no more digits."""
        progress, costs = Progress(), None
        polishes = goal.polish and self.gains is None
        while True:
            if self.gains is None:
                gradient = extended_gradient(self.model, self.weights, rhs.terms, x, slices)
            else:
                gradient, costs = self._by_convolutions(self.gains, rhs, x.high)
            noise = math.sqrt(self.inverse_norm) * gradient.residual_error
            if np.any(gradient.entry_errors):
                noise += self.inverse_norm * norm(gradient.entry_errors / self.scale)
            step = self._solve(gradient.descent)
            x += step
            progress.record(size := norm(step * self.scale))
            # Steps that have stalled are a sample of the error itself.
            share = CAUTIOUS if progress.is_stalled else self.contraction
            remaining = size * share / (1 - share)
            error = max(self.model.relative_error(remaining / self.scale, x.high), EPS)
            error += noise and error_within(self.model, noise, x.high, 1 / self.scale)
            is_done = error <= goal.tol and (
                not polishes or is_polished(remaining + TYPICAL_NOISE * noise, x.high * self.scale)
            )
            if is_done or progress.is_over or remaining < noise / 100:
                steps = len(progress.sizes)
                return Answer(x.high, error, costs, rank=self.rank, iterations=steps), x, is_done

    def _by_convolutions(
        self, gains: Array, rhs: RightHandSide, x: Array
    ) -> tuple[Gradient, Array]:
        """With the costs. Ax rounds in proportion to x, and Aᵀr to the residual."""
        descent, costs = self.model.descent(self.weights, rhs, x)
        in_residual = 4 * EPS * norm(x) * math.sqrt(self.weights @ gains)
        in_entries = 4 * EPS * self.weights @ np.sqrt(gains * costs / x.size)
        return Gradient(descent, in_residual, in_entries), costs

    def _descent(self, rhs: RightHandSide, x: Pair) -> Array:
        return extended_gradient(self.model, self.weights, rhs.terms, x).descent

    def _homogeneous_descent(self, x: Array) -> Array:
        """−Hx, from the terms and not from their rounded Gram matrices."""
        return extended_gradient(self.model, self.weights, None, Pair.of(x)).descent

    def _solve(self, vectors: Array) -> Array:
        return self.factor.solve(self.fixed.zeroed(vectors))[0]
