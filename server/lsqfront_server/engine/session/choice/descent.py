"""Finds the least of an estimate whose every value costs several solves."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

LONGEST_STEP, MAX_STEPS = math.log(10), 24
"""In the logarithm of the weight; and on one side, which so spans twenty decades."""
FLAT, LEVEL = 1e-3, 1e-7
"""A change counts as none below the first share of the range seen, or the second of the value."""
CLEAR_RISE = 0.05
"""Of the least value. A limit that smooths too leaves a rough plateau among the light weights."""


class Descent:
    """Steps out from a guess, ever further, until the estimate has risen on both sides.

    If it `is_thorough`, it looks past a first rise.
    """

    def __init__(self, estimate: Callable[[float], float], step: float, is_thorough: bool) -> None:
        self._estimate, self._step, self._is_thorough = estimate, math.log(step), is_thorough
        self._values: dict[float, float] = {}

    def minimum(self, guess: float, finest: float) -> tuple[float, int]:
        """The weight; and -1 or +1 if the estimate only levels off that way, else 0.

        It is interpolated between weights whose ratios are at most `finest`.
        """
        self._visit(math.log(guess))
        steps = {-1: 0, +1: 0}
        while sides := [d for d in steps if steps[d] < MAX_STEPS and not self._has_ended(d)]:
            side = min(sides, key=steps.__getitem__)
            length = min(self._step * 1.5 ** max(steps[side] - 1, 0), LONGEST_STEP)
            self._visit(sorted(self._values)[::side][-1] + side * length)
            steps[side] += 1
        while True:
            places, values = map(np.array, zip(*sorted(self._values.items()), strict=True))
            best = int(values.argmin())
            if values.max() <= values[best] + self._nothing:
                return guess, 0
            for side in (+1, -1):
                if values[::side][-1] <= values[best] + self._nothing:
                    near = places[values <= values[best] + self._nothing]
                    return math.exp(near[::side][min(1, near.size - 1)]), side
            gaps = np.diff(places[best - 1 : best + 2])
            if gaps.max() <= math.log(finest):
                return math.exp(
                    _vertex(places[best - 1 : best + 2], values[best - 1 : best + 2])
                ), 0
            self._visit(places[best] + (gaps[1] if gaps[1] >= gaps[0] else -gaps[0]) / 2)

    def _visit(self, place: float) -> None:
        self._values[place] = self._estimate(math.exp(place))

    @property
    def _nothing(self) -> float:
        finite = [value for value in self._values.values() if value < math.inf] or [0.0]
        return max(FLAT * min(max(finite) - min(finite), min(finite)), LEVEL * min(finite))

    def _has_ended(self, side: int) -> bool:
        values = [self._values[place] for place in sorted(self._values)[::side]]
        least, nothing = min(values), self._nothing
        if math.isinf(values[-1]):  # Light weights fit too closely to judge; heavier ones may not.
            return side < 0 or least < math.inf or len(values) > 6
        if max(values) <= least + nothing:
            return False  # A plateau, which may end on either side.
        rise = CLEAR_RISE * least if self._is_thorough and side > 0 else nothing
        above = [value > least + rise for value in values[-1 - self._is_thorough :]]
        is_level = len(values) > 2 and abs(values[-1] - values[-2]) <= nothing
        is_past = all(above) and len(values) > len(above)
        return is_past or is_level


def _vertex(places: np.ndarray, values: np.ndarray) -> float:
    """Of the parabola through three points, of which the middle one is lowest."""
    if not np.isfinite(values).all():
        return float(places[1])
    slopes, middles = np.diff(values) / np.diff(places), (places[1:] + places[:-1]) / 2
    return float(np.interp(0.0, slopes, middles))
