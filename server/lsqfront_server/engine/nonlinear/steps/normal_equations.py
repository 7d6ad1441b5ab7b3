"""Large steps from Cholesky factors of JᵀJ + damping D², with one symbolic analysis for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.factors.cholesky import NotDefinite
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.linearised import (
    Domain,
    Linearised,
    Point,
    as_dense,
    unit_rows,
)

Inverse: TypeAlias = Callable[[Array], Array]
LEAST_DAMPING = 1e-14
"""Keeps the factor definite where the residuals leave some direction free."""
_HOLDING = 1e40
"""A damping that holds an unknown on its bound, and keeps the pattern of the factor."""


class Gram(Protocol):
    """JᵀJ for a series of Jacobians."""

    def update(self, jacobian: Matrix) -> None: ...

    def factor(self, shift: Array) -> Inverse:
        """Solves with JᵀJ + diag(shift), or raises `NotDefinite`."""


class NormalSteps(Linearised):
    def __init__(self, point: Point, domain: Domain, gram: Gram) -> None:
        super().__init__(point, domain)
        self._gram = gram
        self._latest: tuple[Inverse, Array, Array] | None = None
        gram.update(point.jacobian)

    def solve(self, damping: float, held: Array | None) -> Array:
        self._latest = None
        damping = max(damping, LEAST_DAMPING)
        while True:
            shift = damping if held is None else np.where(held, _HOLDING, damping)
            shift = shift * self.point.scale**2
            try:
                inverse = self._gram.factor(shift)
                change = inverse(-self.point.gradient)
                break
            except NotDefinite:
                if damping > 1e-3:
                    raise
                damping *= 100
        if held is not None:
            change[held] = 0.0
        self._latest = inverse, shift, change
        return change

    def respond(self, residuals: Array, damping: float) -> Array | None:
        """Only for undamped steps: accelerating damped ones made large problems slower."""
        assert self._latest is not None
        return None if damping else self._latest[0](-(residuals @ self.point.jacobian))

    def unresolved(self) -> float:
        assert self._latest is not None
        inverse, shift, change = self._latest
        scale = self.point.scale
        return norm(scale * inverse(shift * change)) / (norm(scale * change) or 1.0)


class DenseGram:
    def __init__(self, constraints: Sparse = None) -> None:
        self._constraints = constraints

    def update(self, jacobian: Matrix) -> None:
        dense = as_dense(jacobian)
        self._product = background.matmul(dense.T, dense)

    def factor(self, shift: Array) -> Inverse:
        if self._constraints is None:
            return dense_inverse(self._product, shift)
        # Adding CᵀC changes no constrained step, and makes the matrix definite if they are unique.
        scale = np.sqrt(self._product.diagonal() + shift)
        rows = scipy.linalg.orth(unit_rows(self._constraints.toarray() / scale).T).T * scale
        inverse = dense_inverse(self._product + rows.T @ rows, shift)
        responses = inverse(rows.T)
        coupling = dense_inverse(rows @ responses, np.zeros(len(rows)))

        def constrained(rhs: Array) -> Array:
            step = inverse(rhs)
            step = step - responses @ coupling(rows @ step)
            return np.asarray(step - (rows @ step) @ rows / scale**2)

        return constrained


def dense_inverse(matrix: Array, shift: Array) -> Inverse:
    """Reads the upper triangle."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += shift
    try:
        factor = lapack.cho_factor(shifted.T)
    except np.linalg.LinAlgError:
        raise NotDefinite from None
    return lambda rhs: np.asarray(scipy.linalg.cho_solve(factor, rhs, check_finite=False))
