"""Picks the step solver that suits a Jacobian, and keeps what one step leaves for the next."""

from __future__ import annotations

import math

import numpy as np

from lsqfront import ops
from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linalg.factors.pattern import has_same_pattern
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.conjugate_gradients import IteratedGram
from lsqfront_server.engine.nonlinear.steps.engine import EngineSteps
from lsqfront_server.engine.nonlinear.steps.linearised import (
    Domain,
    Linearised,
    Point,
    column_norms,
)
from lsqfront_server.engine.nonlinear.steps.normal_equations import DenseGram, Gram, NormalSteps
from lsqfront_server.engine.nonlinear.steps.svd import SvdSteps
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model

_STIFF = 1e4
"""Beyond this ratio of column norms, the normal equations lose the lighter of two terms."""
_FADING = 0.25
"""Large problems have points that belong at infinity, and cannot afford to creep there."""
_DENSE_SHARE = 0.15
"""From this share of entries, BLAS forms JᵀJ quicker than a sparse product."""
_AFFORDABLE_SVD = 2e9
"""Rows × columns², about a second."""
_FULL_FACTOR_UP_TO = 1500
"""Up to this many unknowns even a full factor is cheap."""


class Grams:
    """Symbolic work, shared by the steps, starts and weights of one problem."""

    def __init__(self, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self._known: tuple[Sparse, Sparse, Gram] | None = None

    def fitting(self, jacobian: Matrix, constraints: Sparse) -> Gram:
        size = jacobian.shape[1]
        if jacobian.size >= _DENSE_SHARE * math.prod(jacobian.shape):
            constraint_rows = 0 if constraints is None else constraints.shape[0]
            require_fit(32 * size * (size + constraint_rows), self.memory_bytes, "its dense factor")
            return DenseGram(constraints)
        known = self._known
        if not (known and known[1] is constraints and has_same_pattern(known[0], jacobian)):
            self._known = known = jacobian, constraints, self._sparse(jacobian, constraints)
        return known[2]

    def _sparse(self, jacobian: Sparse, constraints: Sparse) -> Gram:
        # These load numba, which small problems do without.
        from lsqfront_server.engine.nonlinear.steps.block_cholesky import block_gram
        from lsqfront_server.engine.nonlinear.steps.sparse_gram import SparseGram

        def factored() -> Gram:
            by_blocks = block_gram(jacobian, self.memory_bytes) if constraints is None else None
            return by_blocks or SparseGram(jacobian, constraints, self.memory_bytes)

        return IteratedGram(factored) if constraints is None and _fills_in(jacobian) else factored()


class Stepper:
    """Linearises the points of one run.

    Small problems take the SVD, and large ones Cholesky factors. The linear engine takes what is
    left: bounds with constraints, weights far apart, and factors that fail or do not fit.
    """

    def __init__(self, domain: Domain, grams: Grams, fit_rows: int, jacobian: Matrix) -> None:
        self.domain, self._grams, self._fit_rows = domain, grams, fit_rows
        self._rows, self._size = jacobian.shape
        self._peaks: Array | float = 0.0
        self.kind: type[Linearised] = NormalSteps
        if domain.bounds is not None and domain.constraints is not None:
            self.kind = EngineSteps
        elif self._size <= SMALL and self.can_decompose():
            self.kind = SvdSteps
        elif fit_rows < self._rows and self._is_stiff(jacobian):
            self.kind = EngineSteps

    def at(self, x: Array, residuals: Array, jacobian: Matrix, norms: Array) -> Linearised:
        if self.kind is EngineSteps and self._fit_rows < self._rows:
            # Linear terms are modelled exactly, so a heavy one calls for no damping.
            fit_norms = column_norms(jacobian[: self._fit_rows])
            norms = np.where(fit_norms > 0, fit_norms, np.minimum(norms, fit_norms.max() or np.inf))
        # The largest norm so far keeps a parameter from running off as its effect fades.
        fading = _FADING if self.kind is NormalSteps else 1.0
        self._peaks = scale = np.maximum(fading * self._peaks, norms)
        if not scale.all():
            scale = np.where(scale > 0, scale, scale.max() or 1.0)
        point = Point(x, residuals, jacobian, scale)
        if self.kind is SvdSteps:
            return SvdSteps(point, self.domain)
        if self.kind is NormalSteps:
            gram = self._grams.fitting(jacobian, self.domain.constraints)
            return NormalSteps(point, self.domain, gram)
        return EngineSteps(point, self.domain, self._fit_rows, self._grams.memory_bytes)

    def forget_scale(self) -> None:
        self._peaks = 0.0

    def use_singular_values(self) -> bool:
        """Changes from the normal equations to the SVD, where that is affordable."""
        is_possible = self.kind is NormalSteps and self.can_decompose()
        if is_possible:
            self.kind = SvdSteps
        return is_possible

    def use_engine(self) -> bool:
        was_used, self.kind = self.kind is EngineSteps, EngineSteps
        return not was_used

    def can_decompose(self) -> bool:
        entries = max(self._rows, self._size) * self._size
        return entries * self._size <= _AFFORDABLE_SVD and 32 * entries <= self._grams.memory_bytes

    def _is_stiff(self, jacobian: Matrix) -> bool:
        fit = column_norms(jacobian[: self._fit_rows])
        linear = column_norms(jacobian[self._fit_rows :])
        shared = (fit > 0) & (linear > 0)
        return bool(shared.any() and np.median(linear[shared] / fit[shared]) > _STIFF)


def _fills_in(jacobian: Sparse) -> bool:
    size = jacobian.shape[1]
    return (
        size > _FULL_FACTOR_UP_TO
        and Model(size, (WeightedOperator("fit", ops.Matrix(jacobian)),)).has_high_fill_in
    )
