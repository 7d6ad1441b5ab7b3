"""The weighted, robust nonlinear term and the linear terms, as one vector of residuals."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.losses import huber
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear.residual import Matrix, Residual


class Objective:
    """The cost is the squared norm of `values`. `linear` holds weighted matrices and targets."""

    def __init__(
        self,
        problem: NonlinearProblem,
        residual: Residual,
        fit_weight: float,
        linear: Sequence[tuple[Sparse, Array]],
    ) -> None:
        self.problem, self.residual = problem, residual
        self.root_weight = math.sqrt(fit_weight)
        self.unit = 1.0
        """Multiplies every residual, to keep their squares within range."""
        self._matrix = sp.vstack([part[0] for part in linear], format="csr") if linear else None
        self._target = np.concatenate([part[1] for part in linear]) if linear else None
        self._raw = np.zeros(0)

    @property
    def fit_rows(self) -> int:
        return self._raw.size

    def entry(self, row: int) -> int:
        """Which of the user's residuals a row belongs to."""
        return row // 2 if self.residual.callback.is_complex else row

    def values(self, x: Array, is_robust: bool = True) -> Array:
        self._raw = values = self.residual.values(x)
        if is_robust and self.problem.loss != "squared":
            values = robust(self._unsplit(), self.problem)[0].view(float)
        if self.root_weight != 1:
            values = self.root_weight * values
        if self._matrix is not None:
            values = np.concatenate([values, self._matrix @ x - self._target])
        return values if self.unit == 1 else self.unit * values

    def jacobian(self, x: Array) -> Matrix:
        """At the point that `values` was last called with."""
        matrix = self.residual.jacobian(x, self._raw)
        if self.problem.loss != "squared":
            matrix = _robust_jacobian(matrix, self._unsplit(), self.problem)
        if self.root_weight != 1:
            matrix = self.root_weight * matrix
        if self._matrix is not None:
            if isinstance(matrix, np.ndarray) and (x.size <= SMALL or len(matrix) >= x.size / 4):
                matrix = np.vstack([matrix, self._matrix.toarray()])
            else:
                matrix = sp.vstack([sp.csr_array(matrix), self._matrix], format="csr")
        return matrix if self.unit == 1 else self.unit * matrix

    def reweighting(self) -> Array | None:
        """Factors that turn the latest point's linear model into that of reweighted least squares.

        They multiply the rows of the Jacobian and divide the residuals, which keeps the gradient.
        """
        if self.problem.loss == "squared" or self.residual.callback.is_complex:
            return None
        softened, slopes = robust(self._raw, self.problem)
        factors = np.where(slopes == 1, 1.0, np.sqrt(softened / self._raw / slopes))
        return factors if self._target is None else np.append(factors, np.ones(self._target.size))

    def _unsplit(self) -> Array:
        is_complex = self.residual.callback.is_complex
        return np.ascontiguousarray(self._raw).view(complex) if is_complex else self._raw


def robust(values: Array, problem: NonlinearProblem) -> tuple[Array, Array]:
    """Residuals whose squares are the Huber or Cauchy loss, and their slopes by the plain ones."""
    scale = problem.loss_scale
    sizes = np.abs(values) / scale
    if problem.loss == "huber":
        is_plain = sizes <= 1
        roots = np.sqrt(huber(sizes, 1.0))
        slopes = 1 / roots
    else:
        is_plain = sizes < 1e-9
        roots = np.sqrt(np.logaddexp(0, 2 * np.log(sizes)))
        slopes = 1 / ((sizes + 1 / sizes) * roots)
    softened = np.where(is_plain, values, scale * roots * np.sign(values))
    return softened, np.where(is_plain, 1.0, slopes)


def _robust_jacobian(matrix: Matrix, values: Array, problem: NonlinearProblem) -> Matrix:
    """A complex residual keeps its phase: along it the slope applies, and across it the ratio."""
    softened, slopes = robust(values, problem)
    if values.dtype.kind != "c":
        return scaled_rows(matrix, slopes)
    ratios = np.where(slopes == 1, 1.0, np.abs(softened) / np.abs(values))
    phases, excess = np.sign(values).view(float), np.repeat(slopes - ratios, 2)
    partners = np.arange(phases.size) ^ 1
    own = scaled_rows(matrix, np.repeat(ratios, 2) + excess * phases**2)
    other = scaled_rows(matrix[partners], excess * phases * phases[partners])
    if isinstance(own, np.ndarray):
        return own + other
    own.data += other.data
    return own


def scaled_rows(matrix: Matrix, factors: Array) -> Matrix:
    """Keeps a sparse matrix's pattern, zeros and all."""
    if isinstance(matrix, np.ndarray):
        return factors[:, None] * matrix
    entries = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sp.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
