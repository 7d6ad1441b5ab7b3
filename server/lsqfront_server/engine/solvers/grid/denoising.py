"""Minimises fit_weight‖x − b‖² + ‖Dx‖² + size_weight‖x‖², transforming all axes but one.

A cosine transform leaves a tridiagonal system for each wave of the other axes, and eliminating
those side by side is quicker than a transform (Hockney, J. ACM 12, 1965). The same pass yields
the costs and the residual.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.threads import THREADS, over_ranges, summing_kernel
from lsqfront_server.engine.solvers.grid.cosine import Filtered

BLOCK = 128
"""Waves at a time, so that what the elimination leaves for the way back stays in the cache."""


class Denoiser:
    """Holds one b, transformed."""

    def __init__(self, image: Array, spacing: tuple[float, ...] | None) -> None:
        self._axis = _eliminated_axis(image.shape)
        turned = np.moveaxis(image, self._axis, 0)
        self._shape, self._others = turned.shape, tuple(range(1, image.ndim))
        waves = scipy.fft.dctn(turned, axes=self._others, norm="ortho", workers=THREADS)
        self._data = np.require(waves.reshape(len(turned), -1), requirements=["C", "W"])
        sizes = list(spacing or (1.0,) * image.ndim)
        sizes.insert(0, sizes.pop(self._axis))
        # The elimination takes its own axis to have links of 1.
        self._link = sizes[0] ** -2
        across = GridDifferences((1, *turned.shape[1:]), spacing=tuple(sizes))
        self._bends = across.spectrum().ravel() / self._link
        self._data_norm = math.sqrt(np.einsum("ij,ij", self._data, self._data))

    def solve(self, fit_weight: float, size_weight: float) -> Filtered:
        fit_weight, size_weight = fit_weight / self._link, size_weight / self._link
        length, count = self._data.shape
        waves = np.empty((length, count))
        edges = np.linspace(0, count, min(THREADS, -(-count // 16)) + 1).astype(int).tolist()
        parts = over_ranges(
            _eliminate, edges, self._data, self._bends, fit_weight, size_weight, waves
        )
        fit, roughness, size, residual = np.sum(parts, axis=0).tolist()
        mass = fit_weight + size_weight
        slip = fit_weight / mass * (math.sqrt(residual) + 16 * EPS * self._data_norm)
        # Each cell adds a step to its neighbour, and the roundings carry about this far.
        carried = 16 + min(length, mass**-0.5)
        slip += EPS * carried * math.sqrt(size)
        return Filtered(waves, slip, fit, self._link * roughness, size)

    def cells(self, waves: Array) -> Array:
        """The flat x. It may overwrite the waves."""
        turned = np.moveaxis(waves.reshape(self._shape), 0, self._axis)
        axes = [axis for axis in range(turned.ndim) if axis != self._axis]
        options = {"norm": "ortho", "overwrite_x": self._axis == 0, "workers": THREADS}
        return np.asarray(scipy.fft.idctn(turned, axes=axes, **options)).ravel()


def _eliminated_axis(grid: tuple[int, ...]) -> int:
    """A long axis: one whose transform would be slow, or else the first."""
    long = [axis for axis, side in enumerate(grid) if 8 * side > max(grid)]
    return max(long, key=lambda axis: scipy.fft.next_fast_len(grid[axis]) != grid[axis])


@summing_kernel
def _eliminate(
    first: int,
    stop: int,
    data: Array,
    bends: Array,
    fit_weight: float,
    size_weight: float,
    x: Array,
) -> tuple[float, float, float, float]:
    """For a range of waves: ‖b − x‖², xᵀLx, xᵀx and ‖residual / fit_weight‖².

    The way back finds each step between neighbours first, and the misfit from those steps, so
    that neither cancels at extreme weights.
    """
    length = len(data)
    masses = np.empty((length + 1, min(BLOCK, stop - first)))
    pulls, steps = np.empty_like(masses), np.empty(masses.shape[1])
    fit = roughness = size = residual = 0.0
    for start in range(first, stop, BLOCK):
        end = min(start + BLOCK, stop)
        own = bends[start:end]
        masses[0] = pulls[0] = steps[:] = 0.0
        for i in range(length):
            b = data[i, start:end]
            for k in range(end - start):
                mass = masses[i, k] + (own[k] + (fit_weight + size_weight))
                share = 1 / (mass + 1)
                masses[i + 1, k] = mass * share
                pulls[i + 1, k] = (pulls[i, k] + fit_weight * b[k]) * share
        x[-1, start:end] = (pulls[length] / masses[length])[: end - start]
        for i in range(length - 1, -1, -1):
            b, here = data[i, start:end], x[i, start:end]
            for k in range(end - start):
                step = pulls[i, k] - masses[i, k] * here[k]
                misfit = ((own[k] + size_weight) * here[k] + (steps[k] - step)) * (1 / fit_weight)
                steps[k] = step
                fit += misfit * misfit
                roughness += step * step + own[k] * here[k] * here[k]
                size += here[k] * here[k]
                residual += (b[k] - here[k] - misfit) ** 2
            if i:
                before = x[i - 1, start:end]
                for k in range(end - start):
                    before[k] = here[k] + steps[k]
    return fit, roughness, size, residual
