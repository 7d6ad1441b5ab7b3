"""Smoothing a series, and fitting a filter between two."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsqfront.arrays import Array, as_count, as_finite, as_numbers
from lsqfront.errors import ProblemError
from lsqfront.ops.diagonal import Identity
from lsqfront.ops.differences import Differences
from lsqfront.ops.lags import Lags
from lsqfront.problem import Problem, Term

MAX_WINDOW = 2**15


def smooth(y: Any, order: int = 2, sample_weights: Any = None, positions: Any = None) -> Problem:
    """Whittaker's smoother: `fit` is Σ wᵢ(xᵢ − yᵢ)², and `smooth` is ‖`Differences` of x‖².

    Order 2 is the Hodrick-Prescott filter. A NaN or masked sample is a gap, which x fills.
    `positions` gives the times of unevenly spaced samples. Each column of a two-dimensional
    `y` is a series of its own, with the same gaps.
    """
    samples = _with_gaps(y)
    size = len(samples)
    return Problem(
        {
            "fit": Term(Identity(size), samples, row_weights=sample_weights),
            "smooth": Term(Differences(size, order, positions)),
        }
    )


def moving_average(u: Any, y: Any, window: int) -> Problem:
    """Fits y[t] ≈ x[0] u[t] + x[1] u[t − 1] + … over `window` taps; earlier inputs are zero.

    The terms are `fit`, and `size` (‖x‖², at weight 0). A NaN or masked output is left out.
    """
    inputs, outputs = _series(u, "u"), _with_gaps(y)
    window = as_count(window, "The window")
    if inputs.size != len(outputs):
        raise ProblemError(f"u has {inputs.size} samples but y has {len(outputs)}.")
    if window > MAX_WINDOW:
        raise ProblemError(f"A window of {window} is above the limit of {MAX_WINDOW}; shorten it.")
    return Problem(
        {"fit": Term(_lags(inputs, window), outputs), "size": Term(Identity(window), weight=0.0)}
    )


def moving_average_output(u: Any, taps: Any) -> Array:
    """What a fitted `moving_average` predicts for the inputs `u`; `taps` is its solution's x."""
    inputs = _series(u, "u")
    return np.convolve(inputs, _series(taps, "taps"))[: inputs.size]


def _lags(inputs: Array, window: int) -> Lags | Array:
    if np.iscomplexobj(inputs):
        return Lags(inputs.real, window).to_dense() + 1j * Lags(inputs.imag, window).to_dense()
    return Lags(inputs, window)


def _series(values: Any, what: str) -> Array:
    series = as_finite(values, what)
    if series.size == 0 or series.shape not in ((series.size,), (series.size, 1)):
        raise ProblemError(f"{what} must be one series of samples, not shape {series.shape}.")
    return series.ravel()


def _with_gaps(y: Any) -> Array:
    samples = as_numbers(y, "y")
    if samples.ndim not in (1, 2):
        raise ProblemError(f"y must be a series, or one in each column, not shape {samples.shape}.")
    gaps = np.isnan(samples)
    if gaps.all():
        raise ProblemError("y has no samples to fit: it is empty, or every one is a gap.")
    return np.ma.masked_array(samples, gaps) if gaps.any() else samples
