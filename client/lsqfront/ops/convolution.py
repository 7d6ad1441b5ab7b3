"""Blurring by a point-spread function, in any number of dimensions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_finite_real, as_shape, assign
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

PAD_MODES: dict[str, Any] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
"""NumPy's name for each of `scipy.ndimage`'s boundaries."""


def fft_workers(size: int) -> int:
    """Threads for one transform: small ones lose more by sharing than they gain."""
    return -1 if size >= 60_000 else 1


def filtered(values: Array, gains: Array, periods: tuple[int, ...] | None = None) -> Array:
    """Multiplies each wave of a periodic array by its gain, in the layout of `rfftn`.

    The array is first padded with zeros to `periods`.
    """
    workers, periods = fft_workers(values.size), periods or values.shape
    waves = scipy.fft.rfftn(values, periods, workers=workers)
    waves *= gains
    # Axis by axis the inverse works in place, which irfftn does not.
    for axis in range(values.ndim - 1):
        waves = scipy.fft.ifft(waves, axis=axis, overwrite_x=True, workers=workers)
    return np.asarray(scipy.fft.irfft(waves, periods[-1], workers=workers))


@dataclass(frozen=True, eq=False)
class Convolution(Operator):
    """`scipy.ndimage.convolve(x.reshape(grid), kernel, mode=boundary)`, flattened.

    The kernel's centre is at index `size // 2` on each axis. `boundary` says what lies beyond
    the edge: "reflect" (c b a | a b c), "mirror" (c b | a b c), "nearest", "wrap", or
    "constant" (zero).
    """

    grid: tuple[int, ...]
    kernel: Array
    boundary: str = "reflect"

    def __post_init__(self) -> None:
        grid = as_shape(self.grid, "A size of the convolution's grid")
        kernel = as_finite_real(self.kernel, "The point-spread function")
        if not grid or kernel.ndim != len(grid) or kernel.size == 0:
            raise ProblemError(
                f"The point-spread function has shape {kernel.shape} but the grid has shape "
                f"{grid}; give it one non-empty axis for each of the grid's."
            )
        if not isinstance(self.boundary, str) or self.boundary not in PAD_MODES:
            raise ProblemError(
                f"Unknown boundary {self.boundary!r}; use one of {', '.join(PAD_MODES)}."
            )
        assign(self, grid=grid, kernel=kernel)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.grid), math.prod(self.grid)

    @property
    def entries(self) -> float:
        return float(self.shape[0]) * int(np.count_nonzero(self.kernel))

    def apply(self, x: Array) -> Array:
        if np.iscomplexobj(x):
            return self.apply(x.real) + 1j * self.apply(x.imag)
        padded = np.zeros(self._padded_shape)
        padded[self._inside] = x.reshape(self.grid)
        for axis, margin in enumerate(self._margins):
            layers = padded.swapaxes(axis, 0)
            layers[margin[0]] = layers[margin[1]]
        return self._convolved(padded)[self._inside].ravel()

    def adjoint(self, y: Array) -> Array:
        if np.iscomplexobj(y):
            return self.adjoint(y.real) + 1j * self.adjoint(y.imag)
        padded = np.zeros(self._padded_shape)
        padded[self._inside] = y.reshape(self.grid)
        padded = self._convolved(padded, backwards=True)
        for axis, margin in enumerate(self._margins):
            layers = padded.swapaxes(axis, 0)
            for outside, source in zip(*margin, strict=True):
                layers[source] += layers[outside]
        return padded[self._inside].ravel()

    def to_sparse(self) -> Sparse:
        size = self.shape[0]
        taps = np.flip(self.kernel)
        offsets = np.argwhere(taps)
        if offsets.size == 0:
            return sp.csr_array(self.shape)
        numbers = self._extended(np.arange(1, size + 1).reshape(self.grid), self._reach)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, taps.shape)
        columns = windows[(..., *offsets.T)].reshape(size, -1) - 1
        values = np.where(columns >= 0, taps[taps != 0], 0.0)
        pointers = np.arange(size + 1) * len(offsets)
        matrix = sp.csr_array((values.ravel(), columns.clip(0).ravel(), pointers), self.shape)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def is_cosine_diagonal(self, slack: float) -> bool:
        """Whether the cosine transform diagonalises it, to this share of the kernel's weight."""
        kernel = self.kernel
        return self.boundary == "reflect" and all(
            taps % 2 and abs(kernel - np.flip(kernel, axis)).sum() <= slack * abs(kernel).sum()
            for axis, taps in enumerate(kernel.shape)
        )

    def transfer(self, shape: tuple[int, ...]) -> Array:
        """The `rfftn` of the kernel, wrapped round a periodic grid with its centre at 0."""
        wrapped = np.zeros(shape)
        places = [
            (np.arange(taps) - taps // 2) % size
            for taps, size in zip(self.kernel.shape, shape, strict=True)
        ]
        np.add.at(wrapped, np.ix_(*places), self.kernel)
        return np.asarray(scipy.fft.rfftn(wrapped))

    def _convolved(self, padded: Array, backwards: bool = False) -> Array:
        return filtered(padded, self._spectra[backwards])

    @property
    def _reach(self) -> list[tuple[int, int]]:
        """How far an output looks back and ahead along each axis."""
        return [((taps - 1) // 2, taps // 2) for taps in self.kernel.shape]

    @cached_property
    def _inside(self) -> tuple[slice, ...]:
        pairs = zip(self.grid, self._reach, strict=True)
        return tuple(slice(back, back + size) for size, (back, _) in pairs)

    @cached_property
    def _padded_shape(self) -> tuple[int, ...]:
        pairs = zip(self.grid, self.kernel.shape, strict=True)
        return tuple(scipy.fft.next_fast_len(size + taps - 1, real=True) for size, taps in pairs)

    @cached_property
    def _spectra(self) -> tuple[Array, Array]:
        spectrum = self.transfer(self._padded_shape)
        return spectrum, spectrum.conj()

    @cached_property
    def _margins(self) -> list[tuple[Array, Array]]:
        """For each axis, the padded layers outside the grid and the layers that they copy."""
        margins = []
        for size, (back, ahead) in zip(self.grid, self._reach, strict=True):
            sources = self._extended(np.arange(1, size + 1), [(back, ahead)]) - 1
            outside = np.r_[:back, back + size : back + size + ahead]
            outside = outside[sources[outside] >= 0]
            margins.append((outside, back + sources[outside]))
        return margins

    def _extended(self, numbers: Array, reach: list[tuple[int, int]]) -> Array:
        return np.asarray(np.pad(numbers, reach, mode=PAD_MODES[self.boundary]))
