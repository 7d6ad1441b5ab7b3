"""Serves a sweep with single passes through a regularised factor, in place of refined solves.

The factor holds the constraints only loosely, so each pass goes between two projections on them.
That halves the time of a sweep. It is first tried on a random x, and gives way if it misses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.solvers.direct.attempts import Attempts
from lsqfront_server.engine.solvers.direct.stages import Stages


class SinglePasses(Attempts):
    """`projections` gives None where they would be inaccurate; `product` multiplies by H."""

    def __init__(
        self,
        builders: Iterable[Callable[[], Stages]],
        projections: Callable[[], FeasibleSet | None],
        product: Callable[[Array], Array],
    ) -> None:
        super().__init__(builders)
        self._projections, self._product = projections, product

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        feasible = self._tested_projections
        if feasible is None:
            return super().correct(gradient)
        step = self._single_pass(feasible, gradient)
        return step, feasible.multipliers(gradient - self._product(step)) if feasible.rows else ()

    def _single_pass(self, feasible: FeasibleSet, gradient: Array) -> Array:
        (stage,), exponents = self.stages.stages, self.stages.rows.column_exponents
        assert stage.level is not None
        scaled = np.ldexp(feasible.project(gradient), exponents - stage.level.exponent)
        step = stage.solver.solve(np.zeros(stage.system.matrix.shape[0]), scaled)[0]
        return feasible.project(np.ldexp(step, exponents))

    @cached_property
    def _tested_projections(self) -> FeasibleSet | None:
        """A random x has a share of about 1 in every direction, and each must come back."""
        first, *others = self.stages.stages
        if others or first.level is None or (feasible := self._projections()) is None:
            return None
        noise = np.random.default_rng(0).standard_normal(self.stages.rows.model.size)
        planted = feasible.project(noise)
        with np.errstate(all="ignore"):
            missed = self._single_pass(feasible, self._product(planted)) - planted
        return feasible if norm(missed) < 1e-3 else None
