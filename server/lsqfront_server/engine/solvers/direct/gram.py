"""The quickest way through a narrow, well-conditioned problem: normal equations, refined once.

The residual takes its extra digits from BLAS (Ozaki and others, 2012): products of 25-bit leading
parts add up exactly, and what remains is too small for its rounding to matter much.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.extended import Pair, two_sum
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal
from lsqfront_server.engine.solvers.direct.rounds import is_polished

MAX_INVERSE_NORM = 1e5
"""Of the normal equations, scaled to a unit diagonal."""
_RESIDUAL_ERROR = 2.0**-25 * EPS
_BLOCK_ENTRIES = 30_000
"""The matrix is split a block of rows at a time, so that the parts stay in cache."""


class Gram:
    def __init__(self, model: Model, weights: Weights) -> None:
        self.model = model
        self._terms = {k: _Term(model.terms[k], w) for k, w in enumerate(weights.values) if w}
        matrix = np.zeros((model.size, model.size))
        for term in self._terms.values():
            term.add_gram(matrix)
        self._scale = np.sqrt(matrix.diagonal())
        matrix /= self._scale
        matrix /= self._scale[:, None]
        self._factor, failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
        if failed or not (self._scale.min() > 1e-60 and self._scale.max() < 1e60):
            raise Unsuited("the normal equations are singular")
        smallest = lapack.dpocon(self._factor, 1.0, uplo="L")[0]
        if not smallest * MAX_INVERSE_NORM > 1:
            raise Unsuited("the normal equations are ill-conditioned")
        self._amplification = 1 / smallest
        self.nbytes = matrix.nbytes + sum(term.nbytes for term in self._terms.values())

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        """An infinite error says that one refinement was not enough."""
        terms = [(term, rhs.terms[index]) for index, term in self._terms.items()]
        with np.errstate(all="ignore"):
            pulls = [
                term.weight * term.part.weighted_adjoint(b) for term, b in terms if b is not None
            ]
            x = self._solve(sum(pulls, np.zeros(self.model.size)))
            gradients, sizes = zip(*(term.gradient(x, b) for term, b in terms), strict=True)
            step = self._solve(sum(gradients[1:], gradients[0]).high)
            x -= step
            scaled = x * self._scale
            noise = _RESIDUAL_ERROR * (sum(sizes) + np.abs(scaled).sum())
            bound = self._amplification * (noise + 32 * EPS * norm(step * self._scale))
            error = self.model.relative_error(bound / self._scale, x)
        if not 1e-150 < bound < 1e100 or (goal.polish and not is_polished(bound / 8, scaled)):
            error = np.inf
        return Answer(x, max(error, EPS), rank=x.size, iterations=1)

    def _solve(self, gradient: Array) -> Array:
        solved = lapack.dpotrs(self._factor, gradient / self._scale, lower=True)[0]
        return np.asarray(solved / self._scale)


class _Term:
    def __init__(self, part: WeightedOperator, weight: float) -> None:
        self.part, self.weight = part, weight
        self._matrix = None if isinstance(part.operator, Identity) else part.dense()
        self.nbytes = 0 if self._matrix is None or part.is_dense else self._matrix.nbytes
        if part.row_weights is not None:
            raise Unsuited("row weights would unbalance the leading parts")

    def add_gram(self, total: Array) -> None:
        if (matrix := self._matrix) is None:
            total.flat[:: len(total) + 1] += self.weight
            return
        gram = self.part.dense_gram() if self.part.is_dense else background.matmul(matrix.T, matrix)
        self._lengths = _power_above(np.sqrt(gram.diagonal()) + 1e-100)
        total += self.weight * gram

    def gradient(self, x: Array, target: Array | None) -> tuple[Pair, float]:
        """λAᵀ(Ax − b), and the square root of the term's weighted cost."""
        if self._matrix is None:
            pull = Pair.of(x) + (0.0 if target is None else -target)
            length = norm(pull.high)
        else:
            pull, length = self._by_blocks(self._matrix, x, target)
        if self.weight != 1:
            pull *= Pair(np.array(self.weight), np.array(0.0))
        return pull + 0.0, length * self.weight**0.5

    def _by_blocks(self, matrix: Array, x: Array, target: Array | None) -> tuple[Pair, float]:
        top = _leading(x, _shift(_power_above(np.abs(x) @ self._lengths) / self._lengths))
        height = min(_BLOCK_ENTRIES // x.size, max(len(matrix), 1))
        shifts = np.tile(_shift(self._lengths), (height, 1))  # Short rows broadcast slowly.
        high, low, length = np.zeros(x.size), np.zeros(x.size), 0.0
        for first in range(0, len(matrix), height):
            block = matrix[first : first + height]
            leading = _leading(block, shifts[: len(block)])
            rest = block - leading
            wanted = 0.0 if target is None else target[first : first + height]
            exact, lost = two_sum(leading @ top, -wanted)
            lost += leading @ (x - top) + rest @ x
            misfit = exact + lost
            head = _leading(misfit, _shift(_power_above(size := norm(misfit))))
            high, carry = two_sum(high, head @ leading)
            low += carry + (exact - head + lost) @ leading + misfit @ rest
            length = math.hypot(length, size)
        return Pair(high, low), length


def _power_above(values: Array | float) -> Array:
    return np.asarray(np.ldexp(1.0, np.frexp(values)[1]))


def _shift(bound: Array) -> Array:
    return np.asarray(1.5 * 2.0**27 * bound)


def _leading(values: Array, shift: Array) -> Array:
    """The values rounded to multiples of 2⁻²⁵ times the power of two that `_shift` was given."""
    result = values + shift
    result -= shift
    return np.asarray(result)
