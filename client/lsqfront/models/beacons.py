"""A position from its measured distances to known beacons."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsqfront.arrays import as_finite_real, as_real, require_finite
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem


def beacons(positions: Any, ranges: Any, start: Any = None) -> NonlinearProblem:
    """Minimises Σᵢ (‖position − positionsᵢ‖ − rangesᵢ)², in any number of dimensions.

    A range that is NaN or masked is left out. `start` defaults to the solution of the linear
    equations that differences of squared ranges give. A multistart draws within range of the
    beacons.
    """
    positions, ranges = as_finite_real(positions, "positions"), as_real(ranges, "ranges").ravel()
    if positions.ndim != 2 or len(positions) != ranges.size:
        raise ProblemError(
            f"positions has shape {positions.shape} for {ranges.size} ranges; "
            "give it a row of coordinates for each range."
        )
    heard = ~np.isnan(ranges)
    if not heard.any():
        raise ProblemError("There is no range to fit: give at least one that is not NaN.")
    require_finite(np.where(heard, ranges, 0.0), "ranges")
    positions, ranges = positions[heard], ranges[heard]
    if start is None:
        centre = positions.mean(axis=0)
        excess = ((positions - centre) ** 2).sum(axis=1) - ranges**2
        start = centre + np.linalg.lstsq(2 * (positions - centre), excess - excess.mean(), 1e-6)[0]
    elif np.shape(start) != positions.shape[1:]:
        raise ProblemError(f"The start needs {positions.shape[1]} coordinates, like each beacon.")
    reach = np.abs(ranges).max()
    return NonlinearProblem(
        "norm(position - positions, axis=1) - ranges",
        {"position": start},
        data={"positions": positions, "ranges": ranges},
        region=(positions.min(axis=0) - reach, positions.max(axis=0) + reach),
    )
