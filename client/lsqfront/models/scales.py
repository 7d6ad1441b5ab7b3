"""Where a builder's Huber loss turns from squares to lengths, when the caller does not say.

Each default is proportional to the data, so a change of units changes nothing else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.losses import checked_loss

HUBER_SIGMAS = 1.345
"""Keeps 95% of the efficiency of squares under Gaussian noise (Huber, 1964)."""
NORMAL_SIZES = {0.25: 0.3186, 0.5: 0.6745}
"""The size below which a standard normal variable lies, by its chance."""
SAMPLE = 2**18
"""So many entries give a quantile to a fraction of 1%."""


def scale_of(loss: Any, given: Any, what: str, default: Callable[[], float]) -> float:
    """The `loss_scale` of a term, from the builder's argument named `what`."""
    if given is None:
        return (default() or 1.0) if loss == "huber" else 1.0
    if loss != "huber":
        raise ProblemError(f"{what} is the scale of 'huber', and has no effect on {loss!r}.")
    return checked_loss(loss, given, what=what)


def outlier_scale(readings: Array, known: Array | None = None) -> float:
    """For a fit: 1.345 times the noise, judged from second differences of neighbouring readings.

    Readings run along the first axis. A smooth signal cancels. One outlier spoils three
    differences, so their lower quartile is used, which stands a third of the readings being wild.
    """
    columns = readings.reshape(len(readings), -1)
    stride = max(1, min(columns.size // SAMPLE, columns.shape[1]))
    values = columns[:, ::stride].T
    is_known = ~np.isnan(values)
    if known is not None:
        is_known &= (
            np.broadcast_to(known, readings.shape).reshape(columns.shape)[:, ::stride].T != 0
        )
    bends = np.diff(values[is_known], 2)
    # Rounded readings leave many differences at 0, or at rounding error where they were scaled.
    bends[abs(bends) <= 1e-14 * abs(values[is_known][1:-1])] = 0
    return HUBER_SIGMAS * robust_sigma(bends, 0.25) / 6**0.5


def robust_sigma(errors: Array, share: float = 0.5) -> float:
    """Their standard deviation, from the least `share` of them. If those are 0, from more."""
    if not (sizes := np.abs(errors)).size:
        return 0.0
    estimates = (np.quantile(sizes, q) / size for q, size in NORMAL_SIZES.items() if q >= share)
    return float(next(filter(None, estimates), sizes.mean()))


def contrast(readings: Array, known: Array | None = None) -> float:
    """The range of the readings, less the outer 1% at each end unless nothing else varies."""
    stride = readings.size // SAMPLE | 1
    values = readings.flat[::stride]
    is_known = ~np.isnan(values)
    if known is not None:
        is_known &= np.broadcast_to(known, readings.shape).flat[::stride] != 0
    values = np.abs(values[is_known]) if np.iscomplexobj(values) else values[is_known]
    return float(np.ptp(np.percentile(values, [1, 99])) or np.ptp(values)) if values.size else 0.0
