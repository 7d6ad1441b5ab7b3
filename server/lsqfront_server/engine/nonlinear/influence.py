"""Probes one unknown that has little effect on the residual, to learn why."""

from __future__ import annotations

import math

import numpy as np

from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.setting import Setting

_VISIBLE = 1e-4
"""A change of this share of the residual is well above rounding, and still of leading order."""
_GROWTH, _RUNGS = 8.0, 9
"""Distances grow from a thousandth of the unknown's typical size to ten thousand times it."""


class Influence:
    """`length` is that of the residual, or of its noise."""

    def __init__(self, setting: Setting, descent: Descent, index: int, length: float) -> None:
        self._setting, self._descent, self._index, self._length = setting, descent, index, length
        self._visible = max(_VISIBLE * length, 100 * descent.noise)
        self._is_felt = False

    def scale_at_zero(self) -> float | None:
        """The distance that matters, if the unknown is merely at a zero, as a is in a*x or a².

        The residual then changes as a power of the distance. Off a plateau it changes abruptly.
        """
        slope = self._descent.norms[self._index]
        typical = self._setting.typical(self._descent.x)[self._index]
        if slope * typical > 1e-12 * self._length:
            distance = 2 * self._visible / slope
            for move in distance, -distance:
                if size := self._power_law(move, self._change(move)):
                    return size
        for sign in 1, -1:
            for move in sign * 1e-3 * typical * _GROWTH ** np.arange(_RUNGS):
                if not (change := self._change(move)) < self._visible:
                    if size := self._power_law(move, change):
                        return size
                    break
        return None

    def is_felt_elsewhere(self) -> bool:
        """False for an unknown that the residual never uses, or that another one silences."""
        value = self._descent.x[self._index]
        for share in 0.5, 1e-2, 1e-4, 1e-8, 1e-15:
            if not self._is_felt:
                self._change((share - 1) * value)
        return self._is_felt

    def _power_law(self, move: float, change: float) -> float | None:
        if not self._visible <= change < math.inf:
            return None
        half, quarter = self._change(move / 2), self._change(move / 4)
        if not change > half > quarter > 0:
            return None
        power, inner = math.log2(change / half), math.log2(half / quarter)
        # From a square root to a sixth power, and the same at both distances.
        if not (0.45 < power < 6.5 and abs(power - inner) < 0.1):
            return None
        return float(abs(move) * (self._length / change) ** (1 / power))

    def _change(self, move: float) -> float:
        descent = self._descent
        point = descent.x.copy()
        point[self._index] += move
        point = self._setting.domain.clip(point)
        if point[self._index] == descent.x[self._index]:
            return 0.0
        change = norm(self._setting.values(descent.objective, point) - descent.values)
        self._is_felt |= not change <= max(1e-9 * self._length, 10 * descent.noise)
        return change
