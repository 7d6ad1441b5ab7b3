"""The operators that the cosine transform makes diagonal, and their values there."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Convolution, GridDifferences, Identity
from lsqfront.ops.convolution import fft_workers
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator

TRANSFORM_ERROR = 8 * EPS
"""Of a fast transform, relative to the norm of its input."""


class Spectrum:
    """A term in the cosine basis. Raises `Unsuited` if it is not diagonal there."""

    def __init__(self, term: WeightedOperator) -> None:
        self._operator = operator = term.operator
        if term.row_weights is not None:
            raise Unsuited(f"the rows of {term.name!r} differ in weight")
        self.uncertainty = 0.0
        """The absolute error of a value. Zero means that each is right to rounding."""
        if isinstance(operator, Convolution):
            total = float(np.abs(operator.kernel).sum())
            is_diagonal = 1e-40 < total < 1e40 and operator.is_cosine_diagonal(4 * EPS)
            self.uncertainty = TRANSFORM_ERROR * total
        elif isinstance(operator, GridDifferences):
            is_diagonal = not operator.diagonals
        else:
            is_diagonal = isinstance(operator, Identity)
        if not is_diagonal:
            raise Unsuited(f"the cosine transform does not make {term.name!r} diagonal")

    @property
    def is_stored(self) -> bool:
        return isinstance(vars(self).get("values"), np.ndarray)

    @cached_property
    def values(self) -> Array | float:
        if isinstance(self._operator, GridDifferences):
            return np.sqrt(self._operator.spectrum()).ravel()
        if isinstance(self._operator, Convolution):
            values = _blur_eigenvalues(self._operator).ravel()
            values[np.abs(values) <= self.uncertainty / 4] = 0
            return values
        return 1.0


def _blur_eigenvalues(blur: Convolution) -> Array:
    """Reflection makes the grid periodic at twice its size, where the kernel's FFT is real."""
    values = blur.kernel
    for side in blur.grid:
        taps = len(values)
        wrapped = np.zeros((2 * side, *values.shape[1:]))
        np.add.at(wrapped, (np.arange(taps) - taps // 2) % (2 * side), values)
        transform = scipy.fft.rfft(wrapped, axis=0, workers=fft_workers(wrapped.size))
        values = np.moveaxis(transform[:side].real, 0, -1)
    return np.ascontiguousarray(values)
