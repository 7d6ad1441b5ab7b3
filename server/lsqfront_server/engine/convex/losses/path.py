"""The interior point's path with losses, from a reweighted least-squares start."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, dot
from lsqfront_server.engine.convex.interior_point import Path
from lsqfront_server.engine.convex.losses.certificate import Objective
from lsqfront_server.engine.convex.losses.epigraph import Priced
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess

FIRST_GAP, OUTSIDE = 3.0, 10.0
"""Times the cost at the start, and again if that breaks a limit."""
CENTRING = 1.5
"""Mehrotra's power of 3 takes a tenth more steps on these problems."""


class LossPath(Path):
    def __init__(self, objective: Objective, newton: Newton, x: Array) -> None:
        self._objective, self.x = objective, x
        super().__init__(objective.sub, newton)

    def cost(self) -> float:
        """An upper estimate, from the radii."""
        return self._latest_cost() / 2

    def cones_of(self, term: Priced) -> Array:
        limits = self.cones.limits
        return np.flatnonzero((term.limits.start <= limits) & (limits < term.limits.stop))

    def guess(self) -> Guess:
        """All the groups of a "max" are marked if it tends to zero, and otherwise none."""
        guess, peaks = super().guess(), iter(self.t)
        for term in self._objective.losses:
            if term.loss.kind == "max":
                guess.sides[term.limits] = next(peaks) < 10 * self.gap
        return guess

    def _first_x(self) -> Array:
        sub, self._residuals = self.sub, self._objective.residuals(self.sub.program.product(self.x))
        self.y = self._residuals / sub.variance
        return self.x.copy()

    def _latest_cost(self) -> float:
        z = self.z[self._soft]
        radii = dot(self.s[self._priced], self.z[self._priced]) + dot(self.prices, self.t)
        return super()._latest_cost() + 2 * radii + dot(z, z * self._series)

    def _aims(self, reached: float) -> Array:
        """Half goes by the cones' costs. Where a few groups carry the cost, as burns do, the many
        at zero would otherwise bend the path and double the steps.
        """
        costs = self.s[self.heads] * self.z[self.heads]
        return np.asarray(reached**CENTRING * (costs / costs.sum() + 1 / costs.size) / 2)

    def _is_outside(self) -> bool:
        return self._has_limits and super()._is_outside()

    def _raise_multipliers(self) -> None:
        """Not here: the losses' radii grow with the gap, so one rise would lead to the next."""

    def _start(self, slack: Array) -> None:
        """Each loss starts on its own central path, and the true limits as they would alone."""
        objective, heads, room = self._objective, self.heads, self.cones.room(slack)
        heights = np.diff(heads, append=slack.size)
        is_limit, series = np.ones(room.size, bool), np.zeros(room.size)
        for term in objective.losses:
            is_limit[self.cones_of(term)] = False
        # Meeting the limits may add residuals as large as their violation.
        added = max(-room[is_limit].min(initial=0.0), EPS * self._size)
        product = FIRST_GAP * objective.cost(np.abs(self._residuals) + added) / room.size
        if room[is_limit].min(initial=0.0) < 0:
            product *= OUTSIDE
        gives, priced = [], [np.arange(0)]
        for term in objective.losses:
            own = self.cones_of(term)
            prices = term.prices[self.cones.limits[own] - term.limits.start]
            if term.loss.kind == "max":
                gives.append(np.zeros(slack.size))
                gives[-1][heads[own]] = 1 / prices
                t = 1.5 * (-room[own] * prices).max() + product * own.size
                self.t, self.prices = np.append(self.t, t), np.append(self.prices, 1.0)
                slack[heads[own]] += t / prices
                self.s[heads[own]] = slack[heads[own]]
                self.z[heads[own]] = prices / own.size
                continue
            run, series[own] = slice(heads[own[0]], heads[own[-1]] + heights[own[-1]]), term.series
            beyond = np.maximum(-room[own] - term.series * prices, 0.0)
            radii = product / prices + np.hypot(product / prices, beyond)
            self.z[run] = -slack[run] / np.repeat(radii / prices + term.series, heights[own])
            self.s[run] += np.repeat(term.series, heights[own]) * self.z[run]
            self.s[heads[own]] = slack[heads[own]] = radii
            self.z[heads[own]] = prices
            priced.append(heads[own])
        self.gives, self._priced = np.reshape(gives, (-1, slack.size)), np.concatenate(priced)
        spread = np.repeat(series, heights)
        spread[heads] = 0.0
        self._soft = np.flatnonzero(spread)
        self._series, self._has_limits = spread[self._soft], bool(is_limit.any())
        slack += spread * self.z
        if (limits := np.flatnonzero(is_limit)).size:
            self._move_inside(room, limits)
            self.z[heads[limits]] = product / self.s[heads[limits]]
