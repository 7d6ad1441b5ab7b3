"""Smoothing a series, and fitting a filter between two."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, as_count, as_finite, as_finite_real, as_numbers
from lsqfront.errors import ProblemError
from lsqfront.limits import Inequality
from lsqfront.losses import LOSSES
from lsqfront.models.scales import contrast, outlier_scale, scale_of
from lsqfront.models.time_steps import in_steps
from lsqfront.ops.base import Matrix, Operator
from lsqfront.ops.diagonal import Identity
from lsqfront.ops.differences import Differences
from lsqfront.ops.lags import Lags
from lsqfront.parts import Equality, Term
from lsqfront.problem import Constraint, Problem

MAX_WINDOW = 2**15
MONOTONE = {"increasing": (0, None), "decreasing": (None, 0)}
CURVATURE = {"convex": (0, None), "concave": (None, 0)}


def smooth(
    y: Any,
    order: int = 2,
    sample_weights: Any = None,
    positions: Any = None,
    *,
    monotone: str | None = None,
    curvature: str | None = None,
    penalty: str = "squared",
    loss: str = "squared",
    penalty_scale: float | None = None,
    loss_scale: float | None = None,
) -> Problem:
    """Whittaker's smoother: `fit` is Σ wᵢ(xᵢ − yᵢ)², and `smooth` is ‖`Differences` of x‖².

    Order 2 is the Hodrick-Prescott filter. A NaN or masked sample is a gap, which x fills.
    Each column of a two-dimensional `y` is a series of its own, with the same gaps.

    `positions` are numbers or dates, in any order and perhaps repeated. x keeps the order of `y`,
    and is the same wherever the position is. Dates count in their typical step.

    `monotone` is "increasing" or "decreasing", and `curvature` is "convex" or "concave". Each is
    an `Inequality` of that name, on the first or the second differences.

    `penalty` is the loss of `smooth`. "l1" gives steps at order 1 and kinks at order 2: its cost
    is the total variation of the curve, or of its slope, however the positions are spaced. `loss`
    is that of `fit`, where "l1" and "huber" resist outliers. For "huber", `loss_scale` defaults to
    1.345 times the estimated noise, and `penalty_scale` to the range of `y` over that of the
    positions to the power `order`.
    """
    samples = _with_gaps(y)
    size = len(samples)
    places = None if positions is None else _as_positions(positions, size)

    def noise() -> float:
        readings = np.ma.filled(samples, np.nan)
        return outlier_scale(readings if places is None else readings[places.argsort()])

    scale = scale_of(loss, loss_scale, "loss_scale", noise)
    fit = Term(Identity(size), samples, 1.0, sample_weights, loss, scale)
    constraints: dict[str, Constraint] = {}
    selection = None
    if places is not None and not (np.diff(places) > 0).all():
        places, first, index = np.unique(places, return_index=True, return_inverse=True)
        pick = sp.eye_array(size, format="csr")
        selection = Matrix(pick[first])
        if (later := np.flatnonzero(first[index] != np.arange(size))).size:
            ties = pick[later] - pick[first[index[later]]]
            constraints["repeats"] = Equality(ties, multipliers=False)

    def differences(order: int) -> Differences:
        return Differences(size if places is None else len(places), order, places)

    def on_x(in_order: Differences) -> Operator:
        return in_order if selection is None else in_order @ selection

    shapes = ("monotone", monotone, MONOTONE, 1), ("curvature", curvature, CURVATURE, 2)
    for name, wanted, sides, derivative in shapes:
        if wanted is None:
            continue
        if not isinstance(wanted, str) or wanted not in sides:
            raise ProblemError(f"{name} must be {' or '.join(map(repr, sides))}, not {wanted!r}.")
        limited = on_x(differences(derivative))
        constraints[name] = Inequality(limited, *sides[wanted], multipliers=False)
    rough = _roughness(differences(order), penalty, penalty_scale, samples)
    return Problem({"fit": fit, "smooth": replace(rough, A=on_x(rough.A))}, constraints)


def _roughness(differences: Differences, penalty: Any, scale: Any, samples: Array) -> Term:
    if not isinstance(penalty, str) or penalty not in LOSSES:
        raise ProblemError(
            f"Unknown penalty {penalty!r}; the penalties of a series are {', '.join(LOSSES)}."
        )
    places, order = differences.positions, differences.order

    def mean_derivative() -> float:
        length = differences.size - 1 if places is None else np.ptp(places)
        return contrast(np.ma.filled(samples, np.nan)) * float(length or 1) ** -order

    scale, widths = scale_of(penalty, scale, "penalty_scale", mean_derivative), None
    # A derivative times the width over which it holds is a change in the derivative below it.
    if penalty in ("l1", "huber") and np.any(differences.spacing(order) != 1):
        widths = differences.spacing(order)
    return Term(differences, None, 1.0, widths, penalty, scale)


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


def _as_positions(positions: Any, size: int) -> Array:
    given = np.asarray(positions)
    if given.dtype == object and all(isinstance(item, date) for item in given.flat):
        given = np.array([_naive(item) for item in given.flat], "M8[us]")
    if given.dtype.kind in "mM":
        if np.isnat(given).any():
            raise ProblemError(f"positions has no date at entry {np.isnat(given).argmax()}.")
        instants = given + np.datetime64(0, "D") if given.dtype.kind == "m" else given
        positions = in_steps(instants.ravel())[0]
    places = as_finite_real(positions, "positions").ravel()
    if places.size != size:
        raise ProblemError(f"positions has {places.size} entries for {size} samples.")
    return _merged_to_rounding(places)


def _naive(moment: date) -> Any:
    if isinstance(moment, datetime) and moment.tzinfo:
        return moment.astimezone(UTC).replace(tzinfo=None)
    return moment


def _merged_to_rounding(places: Array) -> Array:
    """0.1 + 0.2 and 0.3 are one position."""
    distinct = np.unique(places)
    steps = np.diff(distinct)
    negligible = 1e-9 * np.ptp(places) / len(places)
    is_same = steps <= np.minimum(8 * np.spacing(abs(distinct[1:])), negligible)
    kept = distinct[np.r_[True, ~is_same]]
    return kept[np.searchsorted(kept, places, "right") - 1] if is_same.any() else places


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
