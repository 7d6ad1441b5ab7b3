"""Conjugate gradients on JᵀJ, for random patterns, whose factor would be nearly full."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.nonlinear.steps.linearised import column_norms
from lsqfront_server.engine.nonlinear.steps.normal_equations import Gram, Inverse

_RESIDUAL = 1e-10
"""Relative to the gradient, which itself vanishes as the steps converge."""
_MOST_ITERATIONS = 1000
"""A step that needs more is so ill-conditioned that a factor takes over."""


class IteratedGram:
    """Turns to the `factored` Gram matrix wherever the iteration does not converge."""

    def __init__(self, factored: Callable[[], Gram]) -> None:
        self._factored = cache(factored)

    def update(self, jacobian: Sparse) -> None:
        self._jacobian, self._diagonal = jacobian, column_norms(jacobian) ** 2

    def factor(self, shift: Array) -> Inverse:
        jacobian, transposed = self._jacobian, self._jacobian.T
        units = (self._diagonal + shift) ** -0.5

        def product(scaled: Array) -> Array:
            x = units * scaled
            return np.asarray(units * (transposed @ (jacobian @ x) + shift * x))

        @cache
        def by_factor() -> Inverse:
            self._factored().update(jacobian)
            return self._factored().factor(shift)

        def inverse(rhs: Array) -> Array:
            matrix = LinearOperator((rhs.size, rhs.size), product, dtype=float)
            scaled, failed = cg(matrix, units * rhs, rtol=_RESIDUAL, maxiter=_MOST_ITERATIONS)
            return by_factor()(rhs) if failed else np.asarray(units * scaled)

        return inverse
