"""What the smallest eigenvalue of M⁻¹H at some weights says about its value at others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.nearby import Nearby

MAX_SPREAD = 12.0
"""A probe serves weights within this spread. Its bound is then about one digit too cautious."""
FAILURE_SPREAD = 1000.0
"""A failed probe is the costliest kind, so it is taken to speak for three decades."""


class _Probe(NamedTuple):
    smallest: float
    """0 if it failed."""
    limit: int


class Probes:
    def __init__(self) -> None:
        self._made: Nearby[_Probe] = Nearby()

    def record(self, weights: Array, smallest: float, limit: int) -> None:
        self._made.add(weights, _Probe(smallest, limit))

    def would_fail(self, weights: Array, limit: int) -> bool:
        """Whether the nearest probe failed, though it had at least as many iterations."""
        nearest = self._made.matches(weights, FAILURE_SPREAD)[:1]
        return any(not near.value.smallest and near.value.limit >= limit for near in nearest)

    def bound(self, weights: Array) -> float:
        """A lower bound on the eigenvalue; 0 if no probe is near these weights.

        H and M are both linear in the weights. So the eigenvalue changes by no more than the
        spread of the weights' ratios, and between two probes on a line it is no less than at both.
        """
        found = [near for near in self._made.matches(weights) if near.value.smallest]
        if not found or found[0].spread > MAX_SPREAD:
            return 0.0
        shifts = np.array([near.log_ratios - near.log_ratios[0] for near in found])
        values = np.array([near.value.smallest for near in found])
        bounds = [max(near.value.smallest / near.spread for near in found)]
        for axis in np.eye(shifts.shape[1]):
            line = axis - axis[0]
            steps = shifts @ line / (line @ line or 1.0)
            on_line = abs(shifts - np.outer(steps, line)).max(axis=1) <= 1e-9
            sides = (values[on_line & side].max(initial=0) for side in (steps > 0, steps <= 0))
            bounds.append(min(sides))
        return float(max(bounds))
