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
MAX_SPREAD = 1e3
"""The shortcuts round in proportion to the whole series. They may magnify rounding this much."""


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
        if self._spectrum is None or np.iscomplexobj(x):
            return np.convolve(self.series, x)[: self.series.size]
        length, spectrum = self._spectrum
        return np.fft.irfft(spectrum * np.fft.rfft(x, length), length)[: self.series.size]

    def adjoint(self, y: Array) -> Array:
        if self._spectrum is None or np.iscomplexobj(y):
            return np.correlate(np.pad(y, (0, self.window - 1)), self.series)
        length, spectrum = self._spectrum
        return np.fft.irfft(spectrum.conj() * np.fft.rfft(y, length), length)[: self.window]

    def to_dense(self) -> Array:
        if self.entries > MAX_ENTRIES:
            raise ProblemError(
                f"This problem needs all {self.series.size} × {self.window} lagged samples, which "
                f"is above the limit of {MAX_ENTRIES}; shorten the series or the window."
            )
        return self._rows().copy()

    def to_sparse(self) -> Sparse:
        return sp.csr_array(self.to_dense())

    def gram(self, row_weights: Array | None = None) -> Array:
        """AᵀWA. An entry differs from the one above and to its left only where W changes."""
        weights = np.ones(self.series.size) if row_weights is None else row_weights * 1.0
        weighted = weights * self.series
        gram = np.roll(self._summed_gram(np.diff(weights, append=0.0)), 1, axis=(0, 1))
        gram[0] = gram[:, 0] = self.adjoint(weighted)
        for lag in range(1, self.window):
            gram[lag, 1:] += gram[lag - 1, :-1]
        largest = max(gram.diagonal().max(), np.linalg.norm(weighted) * np.linalg.norm(self.series))
        return gram if largest <= MAX_SPREAD * gram.diagonal().min() else self._summed_gram(weights)

    def _summed_gram(self, weights: Array) -> Array:
        gram, rows, used = np.zeros((self.window,) * 2), self._rows(), np.flatnonzero(weights)
        for chunk in np.array_split(used, used.size * self.window // 2**21 + 1):
            block = rows[chunk]
            gram += (block.T * weights[chunk]) @ block
        return gram

    def _rows(self) -> Array:
        padded = np.pad(self.series, (self.window - 1, 0))
        return np.lib.stride_tricks.sliding_window_view(padded, self.window)[:, ::-1]

    @cached_property
    def _spectrum(self) -> tuple[int, Array] | None:
        """None where sums are quicker, or where outliers would drown the samples of some lag."""
        in_every_lag = self.series[: max(self.series.size - self.window + 1, 0)]
        if self.window <= DIRECT_UP_TO or not in_every_lag.any():
            return None
        typical = np.median(np.abs(in_every_lag[in_every_lag != 0]))
        if np.abs(self.series).max() > MAX_SPREAD * typical:
            return None
        from scipy.fft import next_fast_len

        length = next_fast_len(self.series.size + self.window, real=True)
        return length, np.fft.rfft(self.series, length)
