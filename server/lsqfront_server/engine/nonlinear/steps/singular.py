"""Small steps from the SVD of the scaled Jacobian, which serves every damping at once."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dgesvd

from lsqfront.arrays import Array
from lsqfront_server.engine.model import EPS
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised, as_dense


class Spectrum(NamedTuple):
    squares: Array
    """The squared singular values above rounding level."""
    slopes: Array
    """The gradient along each direction."""
    directions: Array
    """Rows, orthonormal in the scaled unknowns."""
    freedom: int
    """How many directions the constraints and bounds leave."""


class SingularSteps(Linearised):
    @cached_property
    def spectrum(self) -> Spectrum:
        return self._decompose(self.held)

    def solve(self, damping: float, held: Array | None) -> Array:
        squares, slopes, directions, _ = (
            self.spectrum if held is self.held else self._decompose(held)
        )
        return np.asarray((slopes / (-damping - squares)) @ directions / self.point.scale)

    def damping_within(self, radius: float) -> float:
        """The damping at which ‖Dp‖ is about the radius, by Hebden's iteration (Moré, 1978)."""
        squares, slopes = self.spectrum[:2]
        damping = 0.0
        for _ in range(30):
            shifted = squares + damping
            step = slopes / shifted
            length = math.sqrt(step @ step)
            if not length > 1.1 * radius:
                break
            step /= length
            damping += (length / radius - 1) / float(step @ (step / shifted))
        return damping

    def _decompose(self, held: Array | None) -> Spectrum:
        point = self.point
        scaled, basis = as_dense(point.jacobian) / point.scale, None
        if self.domain.constraints is not None:
            rows = self.domain.constraints.toarray() / point.scale
            lengths = np.linalg.norm(rows, axis=1, keepdims=True)
            basis = scipy.linalg.null_space(rows / np.where(lengths > 0, lengths, 1.0))
            scaled = scaled @ basis
        elif held is not None:
            scaled = scaled[:, ~held]
            basis = np.eye(held.size)[:, ~held]
        if scaled.size == 0:
            return Spectrum(np.zeros(0), np.zeros(0), np.zeros((0, point.x.size)), 0)
        left, values, right, _ = dgesvd(scaled, full_matrices=False, overwrite_a=True)
        slopes = values * (point.residuals @ left)
        cutoff = 8 * EPS * values[0]
        if not values[-1] > cutoff:
            kept = values > cutoff
            values, slopes, right = values[kept], slopes[kept], right[kept]
        directions = right if basis is None else right @ basis.T
        return Spectrum(values * values, slopes, directions, scaled.shape[1])
