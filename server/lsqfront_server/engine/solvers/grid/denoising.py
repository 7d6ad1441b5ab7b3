"""Minimises fit_weight‖x − b‖² + ‖Dx‖² + size_weight‖x‖², transforming all axes but one.

A cosine transform leaves a tridiagonal system for each frequency of the other axes, and
eliminating those side by side is quicker than a transform (Hockney, J. ACM 12, 1965). The same pass
yields the costs and the residual.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.threads import THREADS, over_ranges, summing_kernel

BLOCK = 128
"""Frequencies at a time, so that what back substitution needs stays in the cache."""


class Denoised(NamedTuple):
    """A transformed x, with its misfit, ‖Dx‖² and ‖x‖²."""

    coefficients: Array
    error_bound: float
    """On the norm of the coefficients' error."""
    fit: float
    roughness: float
    size: float


class Denoiser:
    """Holds one b, transformed."""

    def __init__(self, image: Array, spacing: tuple[float, ...] | None) -> None:
        self._axis = _eliminated_axis(image.shape)
        turned = np.moveaxis(image, self._axis, 0)
        self._shape, self._others = turned.shape, tuple(range(1, image.ndim))
        coefficients = scipy.fft.dctn(turned, axes=self._others, norm="ortho", workers=THREADS)
        self._data = np.require(coefficients.reshape(len(turned), -1), requirements=["C", "W"])
        sizes = list(spacing or (1.0,) * image.ndim)
        sizes.insert(0, sizes.pop(self._axis))
        # The elimination takes its own axis to have edges of weight 1.
        self._edge_weight = sizes[0] ** -2
        across = GridDifferences((1, *turned.shape[1:]), spacing=tuple(sizes))
        self._eigenvalues = across.spectrum().ravel() / self._edge_weight
        self._data_norm = math.sqrt(np.einsum("ij,ij", self._data, self._data))

    def solve(self, fit_weight: float, size_weight: float) -> Denoised:
        fit_weight, size_weight = fit_weight / self._edge_weight, size_weight / self._edge_weight
        length, count = self._data.shape
        coefficients = np.empty((length, count))
        edges = np.linspace(0, count, min(THREADS, -(-count // 16)) + 1).astype(int).tolist()
        parts = over_ranges(
            _eliminate, edges, self._data, self._eigenvalues, fit_weight, size_weight, coefficients
        )
        fit, roughness, size, residual = np.sum(parts, axis=0).tolist()
        mass = fit_weight + size_weight
        error_bound = fit_weight / mass * (math.sqrt(residual) + 16 * EPS * self._data_norm)
        # Each cell adds a step to its neighbour, and the roundings carry about this far.
        carried = 16 + min(length, mass**-0.5)
        error_bound += EPS * carried * math.sqrt(size)
        return Denoised(coefficients, error_bound, fit, self._edge_weight * roughness, size)

    def cells(self, coefficients: Array) -> Array:
        """The flat x. It may overwrite the coefficients."""
        turned = np.moveaxis(coefficients.reshape(self._shape), 0, self._axis)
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
    eigenvalues: Array,
    fit_weight: float,
    size_weight: float,
    x: Array,
) -> tuple[float, float, float, float]:
    """For a range of frequencies: ‖b − x‖², xᵀLx, xᵀx and ‖residual / fit_weight‖².

    The way back finds each step between neighbours first, and the misfit from those steps, so
    that neither cancels at extreme weights.
    """
    length = len(data)
    masses = np.empty((length + 1, min(BLOCK, stop - first)))
    sides, steps = np.empty_like(masses), np.empty(masses.shape[1])
    fit = roughness = size = residual = 0.0
    for start in range(first, stop, BLOCK):
        end = min(start + BLOCK, stop)
        own = eigenvalues[start:end]
        masses[0] = sides[0] = steps[:] = 0.0
        for i in range(length):
            b = data[i, start:end]
            for k in range(end - start):
                mass = masses[i, k] + (own[k] + (fit_weight + size_weight))
                share = 1 / (mass + 1)
                masses[i + 1, k] = mass * share
                sides[i + 1, k] = (sides[i, k] + fit_weight * b[k]) * share
        x[-1, start:end] = (sides[length] / masses[length])[: end - start]
        for i in range(length - 1, -1, -1):
            b, here = data[i, start:end], x[i, start:end]
            for k in range(end - start):
                step = sides[i, k] - masses[i, k] * here[k]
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
