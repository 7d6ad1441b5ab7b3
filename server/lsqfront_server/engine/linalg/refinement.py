"""Iterative refinement: x += M⁻¹(b − Hx), where M⁻¹ is a factor that only approximates H⁻¹.

If each step leaves at most a share ρ of the error, then ρ / (1 − ρ) times the last step bounds what
remains (Demmel and others, 2006). x is held in two words, so that its own rounding does not end
the progress of residuals in extended precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair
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


class Correction(NamedTuple):
    step: Array
    size: float
    """Of the step, in the norm in which the error is to be bounded."""
    noise: float = 0.0
    """A bound on what rounding in the residual added to the step, in that norm."""


class Refined(NamedTuple):
    """The error of x is at most `remaining` + `noise`, and only the first falls with more steps."""

    x: Pair
    remaining: float
    noise: float
    steps: int
    is_accurate: bool


def refine(
    x: Pair,
    correct: Callable[[Pair], Correction],
    is_accurate: Callable[[Array, float, float], bool],
    contraction: float,
    progress: Progress | None = None,
) -> Refined:
    """Takes steps until `is_accurate(x, remaining, noise)`, or until they gain no more.

    `contraction` is ρ, and is below 1.
    """
    progress = progress or Progress()
    while True:
        step, size, noise = correct(x)
        x += step
        progress.record(size)
        # Steps that have stalled are a sample of the error itself.
        remaining = size * (2.0 if progress.is_stalled else contraction / (1 - contraction))
        has_passed = is_accurate(x.high, remaining, noise)
        if has_passed or progress.is_over or remaining < noise / 100:
            return Refined(x, remaining, noise, len(progress.sizes), has_passed)


def is_polished(error: Array | float, x: Array) -> bool:
    """Whether each component, in balanced units, is right to rounding or is itself negligible.

    A long x always has components near zero, which are not worth another step.
    """
    sizes = np.abs(x)
    negligible = (EPS if x.size <= 10_000 else 1e-6) * sizes.max()
    return bool((error <= EPS * np.maximum(sizes, negligible)).all())
