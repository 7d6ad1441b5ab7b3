"""Quicker products of a large blur: tap by tap if it has few, or by fewer transforms."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops.convolution import Convolution, filtered
from lsqfront_server.engine.backend.threads import over_ranges
from lsqfront_server.engine.operators.product_kernels import add_shifted, on_all_cores


class DirectBlur(Convolution):
    """In the flattened array with its margins, each tap is one shift."""

    def _convolved(self, padded: Array, backwards: bool = False) -> Array:
        shifts, taps = self._taps
        shifts = shifts if backwards else -shifts
        # Zeros at both ends let every cell take every shift.
        guard = int(abs(shifts).max())
        x = np.zeros(padded.size + 2 * guard)
        x[guard : guard + padded.size] = padded.ravel()
        out = np.zeros(padded.size)
        on_all_cores(add_shifted, out.size, self.entries / 8, shifts + guard, taps, x, out)
        return out.reshape(padded.shape)

    @cached_property
    def _padded_shape(self) -> tuple[int, ...]:
        return tuple(np.add(self.grid, self.kernel.shape) - 1)

    @cached_property
    def _taps(self) -> tuple[Array, Array]:
        strides = np.cumprod([1, *self._padded_shape[:0:-1]])[::-1]
        shifts = (np.argwhere(self.kernel) - np.array(self.kernel.shape) // 2) @ strides
        spare = (0, 4 - len(shifts) % 4)  # The kernel takes four at a time.
        return np.pad(shifts, spare), np.pad(self.kernel[self.kernel != 0], spare)


class BlurGram:
    """AᵀA of a blur: one periodic filter, with the layers near each face redone exactly."""

    def __init__(self, blur: Convolution) -> None:
        self._grid = blur.grid
        self._periods = tuple(scipy.fft.next_fast_len(side, real=True) for side in blur.grid)
        self._gains = abs(blur.transfer(self._periods)) ** 2
        self.peak = float(self._gains.max())
        self._faces = []
        for axis, taps in enumerate(blur.kernel.shape):
            # The two ends of an axis, joined, are a thin image with the same boundary.
            layers = np.r_[: 2 * taps, -2 * taps : 0]
            thin = replace(blur, grid=(*blur.grid[:axis], 4 * taps, *blur.grid[axis + 1 :]))
            self._faces.append((layers, np.r_[:taps, -taps:0], thin))

    def __call__(self, x: Array) -> Array:
        image = x.reshape(self._grid)
        result = filtered(image, self._gains, self._periods)[tuple(map(slice, self._grid))]

        def redo(axis: int, _stop: int) -> Array:
            layers, _, thin = self._faces[axis]
            return thin.adjoint(thin.apply(image.take(layers, axis).ravel())).reshape(thin.grid)

        for axis, exact in enumerate(over_ranges(redo, range(image.ndim + 1))):
            kept = self._faces[axis][1]
            result.swapaxes(axis, 0)[kept] = exact.swapaxes(axis, 0)[kept]
        return result.ravel()
