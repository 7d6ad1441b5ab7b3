"""What the smallest eigenvalue of M⁻¹H at some weights says about its value at others."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.solvers.krylov.preconditioning import log_ratios

REACH = 12.0
"""A probe serves weights whose ratios are within this factor of its own."""
FAILURE_REACH = 1000.0


class _Probe(NamedTuple):
    weights: Array
    smallest: float
    """0 if it failed."""
    limit: int


class Probes:
    def __init__(self) -> None:
        self._made: list[_Probe] = []

    def record(self, weights: Array, smallest: float, limit: int) -> None:
        self._made.append(_Probe(weights, smallest, limit))

    def would_fail(self, weights: Array, limit: int) -> bool:
        """Whether the nearest probe failed, though it had at least as many iterations."""

        def distance(probe: _Probe) -> float:
            return float(np.ptp(log_ratios(probe.weights, weights)))

        nearest = min(reversed(self._made), key=distance, default=None)
        if nearest is None or distance(nearest) > math.log(FAILURE_REACH):
            return False
        return not nearest.smallest and nearest.limit >= limit

    def bound(self, weights: Array) -> float:
        """A lower bound on the eigenvalue; 0 if no probe is near these weights.

        H and M are both linear in the weights. So the eigenvalue changes by no more than the
        spread of the weights' ratios, and between two probes on a line it is no less than at both.
        """
        pairs = [(log_ratios(probe.weights, weights), probe.smallest) for probe in self._made]
        pairs = [(ratios, value) for ratios, value in pairs if value and ratios.max() < math.inf]
        if not pairs:
            return 0.0
        shifts = np.array([ratios - ratios[0] for ratios, _ in pairs])
        values, spreads = np.array([value for _, value in pairs]), np.ptp(shifts, axis=1)
        if spreads.min() > math.log(REACH):
            return 0.0
        bounds = [(values * np.exp(-spreads)).max()]
        for axis in np.eye(shifts.shape[1]):
            line = axis - axis[0]
            steps = shifts @ line / (line @ line or 1.0)
            on_line = abs(shifts - np.outer(steps, line)).max(axis=1) <= 1e-9
            sides = (values[on_line & side].max(initial=0) for side in (steps > 0, steps <= 0))
            bounds.append(min(sides))
        return float(max(bounds))
