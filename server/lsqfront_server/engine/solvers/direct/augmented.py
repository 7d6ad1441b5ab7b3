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
from lsqfront_server.engine.linalg.refinement import Progress

MAX_STEPS = 60
"""Enough for the slowest convergence that is accepted to gain twelve digits."""
VANISHED = 1e-5
"""A random vector has a share this small of a given direction once in 10⁵ draws."""
_NULL = 6 * EPS
"""A vector that the matrix shrinks this much is null, given the rounding of the entries."""


class AugmentedSolver(Protocol):
    nbytes: int

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        """Approximate x and y for the right-hand sides b = target and g = gradient."""


@dataclass(frozen=True)
class AugmentedSystem:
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
        misfit = target - product(self.matrix, x)
        weighted = misfit[self.fixed :] * self.weights + y[self.fixed :]
        misfit.high[self.fixed :] = weighted.high / self.weights.high
        balance = product(self.matrix, y, transposed=True)
        if self.curvature is not None:
            balance += Pair(self.curvature * x.high, self.curvature * x.low)
        return misfit.high, (gradient - balance.high) - balance.low


def leaves_x_free(
    system: AugmentedSystem, solver: AugmentedSolver, columns: Array | None = None
) -> bool:
    """Whether A has a null vector on these columns. Raises `Unsuited` for a poor solver.

    A small step proves nothing about errors that the solver cannot see. So this refines a random
    error, which must either die out or end as a null vector.
    """
    x, y = system.zeros()
    chosen = slice(None) if columns is None else columns
    x.high[chosen] = np.random.default_rng(0).standard_normal(x.high[chosen].size)
    return _survives(system, solver, x, y, None)


def has_redundant_rows(system: AugmentedSystem, solver: AugmentedSolver, capped: Array) -> bool:
    """The same test for y on the `capped` rows, which the solver holds less tightly than W does."""
    x, y = system.zeros()
    y.high[capped] = np.random.default_rng(1).standard_normal(np.count_nonzero(capped))
    return _survives(system, solver, x, y, capped)


def _survives(
    system: AugmentedSystem, solver: AugmentedSolver, x: Pair, y: Pair, capped: Array | None
) -> bool:
    """Watches x, or else y on the capped rows."""
    no_gradient, no_target = system.zeros()
    start = norm(x.high) + norm(y.high) + 1
    progress, size = Progress(MAX_STEPS, reduction=6, window=2), 0.0
    while True:
        step, y_step = solver.solve(*system.residual(x, y, no_target, no_gradient.high))
        x, y = x + step, y + y_step
        error = x if capped is None else Pair(y.high * capped, y.low * capped)
        size, earlier = norm(error.high), size
        # The first pass may leave little, and yet no later pass reduce it.
        if size < VANISHED and size <= earlier / 2:
            return False
        if size < VANISHED and not earlier:
            continue
        image = norm(product(system.matrix, error, transposed=capped is not None).high)
        progress.record(image)
        if size >= VANISHED and image < 1e-10 * size:
            sizes = abs(system.matrix if capped is None else system.matrix.T)
            # Rounding can swell a null vector, which must not hide a slow direction beside it.
            allowed = _NULL * max(norm(sizes @ np.abs(error.high)), size) * min(3 * start / size, 1)
            if image <= allowed:
                return True
        if progress.is_over:
            raise Unsuited("the problem is too ill-conditioned for its factor")
