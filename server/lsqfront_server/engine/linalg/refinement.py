"""When to stop iterative refinement: x += M⁻¹(b − Hx), where M⁻¹ only approximates H⁻¹."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS

MAX_STEPS = 30
"""Steps that each shrink fourfold have gained all the digits of float64 by then."""


class Progress:
    """The stopping rule, for any iteration whose steps should shrink geometrically.

    It stalls when `window` steps together fail to gain the factor `reduction`.
    """

    def __init__(self, max_steps: int = MAX_STEPS, reduction: float = 4.0, window: int = 1) -> None:
        self._max_steps, self._reduction, self._window = max_steps, reduction, window
        self.sizes: list[float] = []

    def record(self, size: float) -> None:
        self.sizes.append(size)

    @property
    def is_stalled(self) -> bool:
        """A step that is not finite stalls it too."""
        has_history = len(self.sizes) > self._window
        earlier = self.sizes[-1 - self._window] if has_history else math.inf
        return not self.sizes[-1] < earlier / self._reduction

    @property
    def is_over(self) -> bool:
        return self.is_stalled or len(self.sizes) >= self._max_steps


def is_polished(error: Array | float, x: Array) -> bool:
    """Whether each component, in balanced units, is right to rounding or is itself negligible.

    A long x always has components near zero, which are not worth another step.
    """
    sizes = np.abs(x)
    negligible = (EPS if x.size <= 10_000 else 1e-6) * sizes.max()
    return bool((error <= EPS * np.maximum(sizes, negligible)).all())
