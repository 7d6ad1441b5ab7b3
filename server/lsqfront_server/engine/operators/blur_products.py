"""The product with AᵀA of a large blur, in two transforms instead of four."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops.convolution import Convolution, filtered
from lsqfront_server.engine.backend.threads import over_ranges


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
