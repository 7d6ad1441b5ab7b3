"""Finds the weight at which a measure of the solution is least."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize_scalar


def refined_minimum(
    measure: Callable[[float], float], grid: Sequence[float], precision: float
) -> float:
    """Between the neighbours of the grid's best, to `precision` in the logarithm of the weight."""
    values = [measure(weight) for weight in grid]
    best = int(np.argmin(values))
    if best in (0, len(grid) - 1):
        return grid[best]
    result = minimize_scalar(
        lambda t: min(measure(math.exp(t)), max(v for v in values if v < math.inf)),
        bounds=np.log([grid[best - 1], grid[best + 1]]),
        options={"xatol": precision},
    )
    return math.exp(result.x) if result.fun <= values[best] else grid[best]
