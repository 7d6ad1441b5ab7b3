"""The augmented system of a constrained least-squares problem, and tests of solvers for it.

    A x − W⁻¹ y = b        Aᵀ y + E x = g

The first `fixed` rows are constraints, where W⁻¹ = 0 and y is the multiplier. E is diagonal.
Refining both x and y against residuals in extended precision (Björck, 1967) reaches rounding level
with any approximate solver whose errors shrink from one pass to the next.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited

GONE = 1e-5
"""A random vector has a share this small of a given direction once in 10⁵ draws."""
_NULL = 6 * EPS
"""A vector that the matrix shrinks this much is null, given the rounding of the entries."""


class SaddleSolver(Protocol):
    nbytes: int

    def solve(self, gap: Array, gradient: Array) -> tuple[Array, Array]:
        """Approximate x and y for the right-hand sides b = gap and g = gradient."""


@dataclass(frozen=True)
class Saddle:
    matrix: Sparse
    """Dense or CSR, and balanced."""
    fixed: int
    weights: Pair
    """W for the rows after the fixed ones; the largest is about 1."""
    curvature: Array | None = None
    """E, as powers of two."""

    @property
    def all_weights(self) -> Array:
        return np.concatenate([np.full(self.fixed, np.inf), self.weights.high])

    def zeros(self) -> tuple[Pair, Pair]:
        rows, columns = self.matrix.shape
        return Pair.of(np.zeros(columns)), Pair.of(np.zeros(rows))

    def residual(self, x: Pair, y: Pair, target: Pair, gradient: Array) -> tuple[Array, Array]:
        if not (x.high.any() or y.high.any()):
            return target.high, gradient
        gap = target - product(self.matrix, x)
        pull = gap[self.fixed :] * self.weights + y[self.fixed :]
        gap.high[self.fixed :] = pull.high / self.weights.high
        force = product(self.matrix, y, transposed=True)
        if self.curvature is not None:
            force += Pair(self.curvature * x.high, self.curvature * x.low)
        return gap.high, (gradient - force.high) - force.low


def leaves_x_free(saddle: Saddle, solver: SaddleSolver, columns: Array | None = None) -> bool:
    """Whether A has a null vector on these columns. Raises `Unsuited` for a poor solver.

    A small step proves nothing about errors that the solver cannot see. So this refines a random
    error, which must either die out or end as a null vector.
    """
    x, y = saddle.zeros()
    chosen = slice(None) if columns is None else columns
    x.high[chosen] = np.random.default_rng(0).standard_normal(x.high[chosen].size)
    return _survives(saddle, solver, x, y, None)


def has_redundant_rows(saddle: Saddle, solver: SaddleSolver, stiff: Array) -> bool:
    """The same test for y on the `stiff` rows, which the solver holds more loosely than W does."""
    x, y = saddle.zeros()
    y.high[stiff] = np.random.default_rng(1).standard_normal(np.count_nonzero(stiff))
    return _survives(saddle, solver, x, y, stiff)


def _survives(saddle: Saddle, solver: SaddleSolver, x: Pair, y: Pair, stiff: Array | None) -> bool:
    """Watches x, or else y on the stiff rows."""
    no_gradient, no_target = saddle.zeros()
    start = norm(x.high) + norm(y.high) + 1
    images, size = [np.inf] * 3, 0.0
    for _ in range(60):
        step, y_step = solver.solve(*saddle.residual(x, y, no_target, no_gradient.high))
        x, y = x + step, y + y_step
        error = x if stiff is None else Pair(y.high * stiff, y.low * stiff)
        size, earlier = norm(error.high), size
        # The first pass may leave little, and yet no later pass reduce it.
        if size < GONE and size <= earlier / 2:
            return False
        if size < GONE and not earlier:
            continue
        images.append(norm(product(saddle.matrix, error, transposed=stiff is not None).high))
        if size >= GONE and images[-1] < 1e-10 * size:
            sizes = abs(saddle.matrix if stiff is None else saddle.matrix.T)
            # Rounding can swell a null vector, which must not hide a slow direction beside it.
            allowed = _NULL * max(norm(sizes @ np.abs(error.high)), size) * min(3 * start / size, 1)
            if images[-1] <= allowed:
                return True
        if not images[-1] < images[-3] / 6:
            break
    raise Unsuited("the problem is too ill-conditioned for its factor")
