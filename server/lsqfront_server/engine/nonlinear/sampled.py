"""A linearisation for noisy or rough residuals: the affine fit to samples around the point.

The fit averages out whatever is finer than the cloud of samples. The cloud shrinks for as long as
that makes the fit closer, so a smooth residual ends at its true minimum.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.residual import CheckedCallback, Matrix, Residual
from lsqfront_server.engine.nonlinear.steps.linearised import Domain
from lsqfront_server.shortage import NoRoomError

MAX_UNKNOWNS = 2000
"""Each value takes a dense fit of 4n samples, in O(n³)."""
_FIRST_RADIUS, _SHRINK = 0.1, 3.0
"""The first is wide enough to average over noise. Two shrinks gain about a decade."""
_LAST_RADIUS = 1e-7
"""About √ε, below which rounding spoils the slopes."""


class Sampled(Residual):
    def __init__(
        self, callback: CheckedCallback, widths: Array, box: Domain, seed: int, memory_bytes: int
    ) -> None:
        super().__init__(callback)
        if widths.size > MAX_UNKNOWNS:
            raise ProblemError(
                f"A sampled linearisation takes at most {MAX_UNKNOWNS} unknowns, not {widths.size}."
            )
        # Opposite pairs keep curvature out of the slopes, and a fixed cloud keeps the cost smooth.
        half = np.random.default_rng(seed).uniform(-1, 1, (2 * widths.size + 16, widths.size))
        self._cloud = np.vstack([half, -half])
        self._widths = np.where(widths > 0, widths, 1)
        self._box, self._memory_bytes = box, memory_bytes
        self._radius = _FIRST_RADIUS
        self._x, self._slopes, self._misfit = widths, widths, math.inf
        self._latest: tuple[Array, Array, float] | None = None

    def values(self, x: Array) -> Array:
        if self._latest is None:
            first = super().values(x)
            if (needed := 24 * first.size * len(self._cloud)) > self._memory_bytes:
                raise NoRoomError("The samples of this many residuals would not fit.", needed)
            while np.isfinite(first).all() and self._radius > _LAST_RADIUS:
                if math.isfinite(self._fit(x, self._radius)[2]):
                    break
                self._radius /= _SHRINK
        self._latest = self._fit(x, self._radius)
        return self._latest[0]

    def jacobian(self, x: Array, values: Array) -> Matrix:
        assert self._latest is not None
        self._x, (_, self._slopes, self._misfit) = x, self._latest
        self.roughness = self._misfit / math.sqrt(len(self._cloud))
        return self._slopes

    def sharpen(self) -> bool:
        smaller = self._radius / _SHRINK
        if smaller < _LAST_RADIUS:
            return False
        # Curvature shrinks ninefold with the cloud, and noise not at all.
        misfit = self._fit(self._x, smaller)[2]
        if not misfit < self._misfit / 1.8:
            return False
        self._radius = smaller
        return True

    def _fit(self, x: Array, radius: float) -> tuple[Array, Array, float]:
        """The value at x, the slopes, and the root mean square distance of the samples."""
        radii = radius * self._widths
        points = self._box.clip(x + radii * self._cloud)
        table = self.callback.residuals(points)
        if not np.isfinite(table).all():
            return np.asarray(table.sum(axis=0)), self._slopes, math.inf
        design = np.column_stack([np.ones(len(points)), (points - x) / radii])
        centre = table.mean(axis=0)
        fitted = np.linalg.lstsq(design, table - centre)[0]
        spare = len(points) - design.shape[1]
        misfit = norm((design @ fitted + centre - table).ravel()) / math.sqrt(spare)
        return centre + fitted[0], fitted[1:].T / radii, misfit
