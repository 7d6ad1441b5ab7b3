"""The lagged copies of a series: a tall Toeplitz matrix, held as its first column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_count, as_finite_real, assign
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

MAX_ENTRIES = 2**30
"""A dense copy may have this many."""
DIRECT_UP_TO = 200
"""For a longer window, Fourier transforms are quicker than sums."""


@dataclass(frozen=True, eq=False)
class Lags(Operator):
    """Row t is series[t], series[t − 1], … over `window` columns, with zeros before the start."""

    series: Array
    window: int

    def __post_init__(self) -> None:
        series = as_finite_real(self.series, "The series")
        if series.ndim != 1 or series.size == 0:
            raise ProblemError(f"The series must be a list of samples, not shape {series.shape}.")
        assign(self, series=series, window=as_count(self.window, "The window"))

    @property
    def shape(self) -> tuple[int, int]:
        return self.series.size, self.window

    @property
    def entries(self) -> float:
        return float(self.series.size) * self.window

    def apply(self, x: Array) -> Array:
        if self.window <= DIRECT_UP_TO or np.iscomplexobj(x):
            return np.convolve(self.series, x)[: self.series.size]
        length, spectrum = self._spectrum
        return np.fft.irfft(spectrum * np.fft.rfft(x, length), length)[: self.series.size]

    def adjoint(self, y: Array) -> Array:
        if self.window <= DIRECT_UP_TO or np.iscomplexobj(y):
            return np.correlate(np.pad(y, (0, self.window - 1)), self.series)
        length, spectrum = self._spectrum
        return np.fft.irfft(spectrum.conj() * np.fft.rfft(y, length), length)[: self.window]

    def to_dense(self) -> Array:
        if self.entries > MAX_ENTRIES:
            raise ProblemError(
                f"This problem needs all {self.series.size} × {self.window} lagged samples, which "
                f"is above the limit of {MAX_ENTRIES}; shorten the window, or add a ridge term."
            )
        return self._rows().copy()

    def to_sparse(self) -> Sparse:
        return sp.csr_array(self.to_dense())

    def gram(self, row_weights: Array | None = None) -> Array:
        """AᵀWA. An entry differs from the one above and to its left only where W changes."""
        weights = np.ones(self.series.size) if row_weights is None else row_weights * 1.0
        changes, rows = np.diff(weights, append=0.0), self._rows()
        gram = np.zeros((self.window, self.window))
        changing = np.flatnonzero(changes)
        for chunk in np.array_split(changing, changing.size * self.window // 2**21 + 1):
            block = rows[chunk, :-1]
            gram[1:, 1:] += (block.T * changes[chunk]) @ block
        gram[0] = gram[:, 0] = self.adjoint(weights * self.series)
        for lag in range(1, self.window):
            gram[lag, 1:] += gram[lag - 1, :-1]
        return gram

    def _rows(self) -> Array:
        padded = np.pad(self.series, (self.window - 1, 0))
        return np.lib.stride_tricks.sliding_window_view(padded, self.window)[:, ::-1]

    @cached_property
    def _spectrum(self) -> tuple[int, Array]:
        from scipy.fft import next_fast_len

        length = next_fast_len(self.series.size + self.window, real=True)
        return length, np.fft.rfft(self.series, length)
