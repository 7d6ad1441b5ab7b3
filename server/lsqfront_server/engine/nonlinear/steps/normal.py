"""Large steps from Cholesky factors of JᵀJ + damping D², with one symbolic analysis for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.linalg.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import norm
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.linearised import (
    Domain,
    Linearised,
    Point,
    as_dense,
    column_norms,
)

Inverse: TypeAlias = Callable[[Array], Array]
LEAST_DAMPING = 1e-13
"""Keeps the factor definite where the residuals leave some direction free."""
_HOLDING = 1e40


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
                break
            except NotDefinite:
                if damping > 1e-3:
                    raise
                damping *= 100
        change = inverse(-self.point.gradient)
        if held is not None:
            change[held] = 0.0
        self._latest = inverse, shift, change
        return change

    def unresolved(self) -> float:
        assert self._latest is not None
        inverse, shift, change = self._latest
        scale = self.point.scale
        return norm(scale * inverse(shift * change)) / (norm(scale * change) or 1.0)


class DenseGram:
    def update(self, jacobian: Matrix) -> None:
        dense = as_dense(jacobian)
        self._product = dense.T @ dense

    def factor(self, shift: Array) -> Inverse:
        return dense_inverse(self._product, shift)


def dense_inverse(matrix: Array, shift: Array) -> Inverse:
    """Reads the upper triangle."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += shift
    try:
        factor = scipy.linalg.cho_factor(shifted.T, True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:
        raise NotDefinite from None
    return lambda rhs: np.asarray(scipy.linalg.cho_solve(factor, rhs, check_finite=False))


class SparseGram:
    """For Jacobians with the pattern of the one given."""

    def __init__(self, jacobian: Sparse, memory_bytes: int, constraints: Sparse = None) -> None:
        from lsqfront_server.engine.nonlinear.steps.products import GramProduct

        self._product = GramProduct(jacobian, memory_bytes)
        self._constraints = constraints
        self._matrix = pattern = self._product.pattern
        if constraints is not None:
            pattern = sp.block_array([[pattern, constraints.T], [constraints, None]], format="csr")
        self._analysis = Analysis(pattern, quasi_definite=constraints is not None)
        self._analysis.require_fit(memory_bytes)

    def update(self, jacobian: Matrix) -> None:
        self._matrix = self._product(jacobian)
        self._diagonal = self._matrix.data[self._product.diagonal]

    def factor(self, shift: Array) -> Inverse:
        self._matrix.data[self._product.diagonal] = self._diagonal + shift
        if self._constraints is None:
            return self._analysis.factor(self._matrix).solve
        return self._constrained(self._diagonal + shift)

    def _constrained(self, diagonal: Array) -> Inverse:
        """Factors a regularised KKT matrix, and refines against the true one."""
        rows, size = self._constraints, diagonal.size
        exact = sp.block_array([[self._matrix, rows.T], [rows, None]], format="csr")
        lengths = column_norms((rows / np.sqrt(diagonal)).T.tocsr())
        lengths[lengths == 0] = 1.0
        margin = sp.diags_array(np.concatenate([1e-11 * diagonal, -1e-9 * lengths**2]))
        factor = self._analysis.factor(exact + margin)

        def inverse(rhs: Array) -> Array:
            padded, answer = np.pad(rhs, (0, lengths.size)), np.zeros(exact.shape[0])
            for _ in range(20):
                correction = factor.solve(padded - exact @ answer)
                answer += correction
                drift = norm(rows @ answer[:size] / lengths)
                length = max(norm(answer[:size] * diagonal**0.5), 1e-6 * norm(rhs / diagonal**0.5))
                if (
                    drift <= 1e-13 * length
                    and norm(correction[:size] * diagonal**0.5) <= length / 9
                ):
                    return answer[:size]
            raise Unsuited("its factor cannot keep the constraints")

        return inverse
