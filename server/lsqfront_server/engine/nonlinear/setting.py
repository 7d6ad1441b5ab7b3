"""What the descents and probes of one start have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront.requests import Options
from lsqfront_server.engine.nonlinear.budget import Budget
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.linear_parts import FeasibleSet, InfeasibleError
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.residual import CheckedCallback
from lsqfront_server.engine.nonlinear.steps.choice import Grams
from lsqfront_server.engine.nonlinear.steps.linearised import Domain


@dataclass
class Setting:
    new_objective: Callable[[], Objective]
    """An objective adapts its unit and its differences to where it has been, so none is shared."""
    unsampled: Objective
    """For values alone, at one evaluation each whatever the linearisation."""
    callback: CheckedCallback
    feasible: FeasibleSet
    start: Array
    grams: Grams
    options: Options
    budget: Budget

    @cached_property
    def domain(self) -> Domain:
        return self.feasible.around(self.start)

    @cached_property
    def is_fixed(self) -> Array:
        bounds = self.domain.bounds
        return np.zeros(self.start.size, bool) if bounds is None else bounds[0] == bounds[1]

    def descent(self, x: Array) -> Descent:
        return Descent(self.new_objective(), self.domain, self.grams, x, self.options, self.budget)

    @cached_property
    def first_sizes(self) -> Array:
        """Each unknown's magnitude at the start, and 1 for a zero."""
        return np.where(self.start == 0, 1.0, np.abs(self.start))

    def typical(self, x: Array) -> Array:
        return np.asarray(np.maximum(np.abs(x), self.first_sizes))

    def nearest(self, x: Array) -> Array:
        """A feasible point; the start, where x is too wild to be projected."""
        self.budget.require_time()
        if not np.isfinite(x).all():
            return self.start
        if self.domain.constraints is None:
            return self.domain.clip(x)
        try:
            return self.feasible.nearest(x)
        except InfeasibleError:
            return self.start

    def beside(self, x: Array, move: Array) -> Array:
        """A feasible x + move, with the entries reversed that a bound blocks."""
        return self.nearest(x + np.where(self.domain.clip(x + move) == x, -move, move))

    def held(self, descent: Descent) -> Array:
        """The unknowns that are fixed, or on a bound whose multiplier is above rounding."""
        if (bounds := self.domain.bounds) is None:
            return self.is_fixed
        x, gradient, length = descent.x, descent.gradient, descent.cost**0.5
        least = 1e-6 * length * np.maximum(descent.norms, length / self.typical(x))
        is_active = (x <= bounds[0]) & (gradient > least) | (x >= bounds[1]) & (gradient < -least)
        return np.asarray(is_active | self.is_fixed)

    def values(self, objective: Objective, x: Array) -> Array:
        self.budget.require_time()
        return objective.values(x)
