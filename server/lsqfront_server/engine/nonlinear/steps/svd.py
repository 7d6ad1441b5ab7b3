"""Small steps from the SVD of the scaled Jacobian, which serves every damping at once."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised, as_dense, unit_rows

_GRAM_FROM = 10_000
"""From this many entries the spectrum comes much quicker from JᵀJ, if that is accurate."""
_WELL_CONDITIONED = 1e-9
"""The least ratio of eigenvalues of JᵀJ, which leaves a step about seven digits."""


class Spectrum(NamedTuple):
    squares: Array
    """The squared singular values above rounding level."""
    slopes: Array
    """The gradient along each direction."""
    directions: Array
    """Rows, orthonormal in the scaled unknowns."""
    basis: Array | None
    """Orthonormal columns for the changes that constraints and bounds allow; None for all."""


class SvdSteps(Linearised):
    @cached_property
    def spectrum(self) -> Spectrum:
        return self.decompose(self.held)

    def solve(self, damping: float, held: Array | None) -> Array:
        spectrum = self.spectrum if held is self.held else self.decompose(held)
        return self._downhill(spectrum, spectrum.slopes, damping)

    def respond(self, residuals: Array, damping: float) -> Array:
        slopes = self.spectrum.directions @ (residuals @ self.point.jacobian / self.point.scale)
        return self._downhill(self.spectrum, slopes, damping)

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

    def _downhill(self, spectrum: Spectrum, slopes: Array, damping: float) -> Array:
        shares = slopes / (-damping - spectrum.squares)
        return np.asarray(shares @ spectrum.directions / self.point.scale)

    def decompose(self, held: Array | None) -> Spectrum:
        point = self.point
        jacobian = as_dense(point.jacobian)
        is_free = self.domain.constraints is None and (held is None or not held.any())
        if is_free and jacobian.size >= _GRAM_FROM:
            squares, vectors = lapack.by_numpy(
                np.linalg.eigh,
                background.matmul(jacobian.T, jacobian) / point.scale / point.scale[:, None],
            )
            if squares[0] > _WELL_CONDITIONED * squares[-1] > 0:
                return Spectrum(squares, point.gradient / point.scale @ vectors, vectors.T, None)
        scaled, basis = jacobian / point.scale, None
        if self.domain.constraints is not None:
            rows = unit_rows(self.domain.constraints.toarray() / point.scale)
            if held is not None:
                rows = np.vstack([rows, np.eye(held.size)[held]])
            basis = scipy.linalg.null_space(rows)
            scaled = scaled @ basis
        elif held is not None:
            scaled = scaled[:, ~held]
            basis = np.eye(held.size)[:, ~held]
        if scaled.size == 0:
            return Spectrum(np.zeros(0), np.zeros(0), np.zeros((0, point.x.size)), basis)
        left, values, right, _ = lapack.dgesvd(scaled, full_matrices=False, overwrite_a=True)
        slopes = values * (point.residuals @ left)
        cutoff = 8 * EPS * values[0]
        if not values[-1] > cutoff:
            kept = values > cutoff
            values, slopes, right = values[kept], slopes[kept], right[kept]
        directions = right if basis is None else right @ basis.T
        return Spectrum(values * values, slopes, directions, basis)
