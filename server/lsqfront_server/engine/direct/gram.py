"""The quickest way through a small, well-conditioned problem: dense normal equations, refined once.

The residual takes its extra digits from BLAS (Ozaki and others, 2012): products of 25-bit leading
parts add up exactly, and what remains is too small for its rounding to matter much.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.direct.rounds import is_polished
from lsqfront_server.engine.linalg import background, lapack
from lsqfront_server.engine.linalg.extended import Pair
from lsqfront_server.engine.method import Answer, Goal, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

MAX_INVERSE_NORM = 1e5
"""Of the normal equations, scaled to a unit diagonal."""
_RESIDUAL_ERROR = 2.0**-25 * EPS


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

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        """An infinite error says that one refinement was not enough."""
        terms = [(term, targets.terms[index]) for index, term in self._terms.items()]
        with np.errstate(all="ignore"):
            pulls = [term.weight * term.part.pull_back(b) for term, b in terms if b is not None]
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
    def __init__(self, part: Part, weight: float) -> None:
        self.part, self.weight = part, weight
        self._matrix = None if isinstance(part.operator, Identity) else part.dense()
        self.nbytes = 0 if self._matrix is None else 2 * self._matrix.nbytes
        if part.row_weights is not None:
            raise Unsuited("row weights would unbalance the leading parts")

    def add_gram(self, total: Array) -> None:
        if self._matrix is None:
            total.flat[:: len(total) + 1] += self.weight
            return
        gram = background.matmul(self._matrix.T, self._matrix)
        self._lengths = _power_above(np.sqrt(gram.diagonal()) + 1e-100)
        self._leading = _leading(self._matrix, self._lengths)
        self._rest = self._matrix - self._leading
        total += self.weight * gram

    def gradient(self, x: Array, target: Array | None) -> tuple[Pair, float]:
        """λAᵀ(Ax − b), and the square root of the term's weighted cost."""
        if self._matrix is None:
            misfit = Pair.of(x)
        else:
            top = _leading(x, _power_above(np.abs(x) @ self._lengths) / self._lengths)
            misfit = Pair(self._leading @ top, self._leading @ (x - top) + self._rest @ x)
        misfit += 0.0 if target is None else -target
        pull, length = misfit, norm(misfit.high)
        if self._matrix is not None:
            top = _leading(misfit.high, _power_above(length))
            rest = (misfit.high - top + misfit.low) @ self._leading + misfit.high @ self._rest
            pull = Pair(top @ self._leading, rest)
        if self.weight != 1:
            pull *= Pair(np.array(self.weight), np.array(0.0))
        return pull + 0.0, length * self.weight**0.5


def _power_above(values: Array | float) -> Array:
    return np.asarray(np.ldexp(1.0, np.frexp(values)[1]))


def _leading(values: Array, bound: Array) -> Array:
    """The values rounded to multiples of 2⁻²⁵ times their bound, a power of two."""
    shift = 1.5 * 2.0**27 * bound
    result = values + shift
    result -= shift
    return np.asarray(result)
