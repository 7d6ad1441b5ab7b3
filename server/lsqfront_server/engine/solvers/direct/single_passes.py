"""Serves a sweep with single passes through a regularised factor, in place of refined solves.

The factor holds the constraints only loosely, so each pass goes between two projections on them.
Either kind of pass is first tried on random data, and gives way to refinement if it misses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.problem.model import RightHandSide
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
        step = self._correcting_pass(feasible, gradient)
        return step, feasible.multipliers(gradient - self._product(step)) if feasible.rows else ()

    def restoring_step(self, misses: RightHandSide) -> Array | None:
        if self._one_pass_restores:
            return self._restoring_pass(misses)
        return super().restoring_step(misses)

    def _correcting_pass(self, feasible: FeasibleSet, gradient: Array) -> Array:
        (stage,), exponents = self.stages.stages, self.stages.rows.column_exponents
        assert stage.level is not None
        scaled = np.ldexp(feasible.project(gradient), exponents - stage.level.exponent)
        step = stage.solver.solve(np.zeros(stage.system.matrix.shape[0]), scaled)[0]
        return feasible.project(np.ldexp(step, exponents))

    def _restoring_pass(self, misses: RightHandSide) -> Array:
        rows, (stage,) = self.stages.rows, self.stages.stages
        target, exponent = rows.target(misses)
        step = stage.solver.solve(target, np.zeros(rows.model.size))[0]
        return np.asarray(np.ldexp(step, rows.column_exponents + exponent))

    @property
    def _is_one_stage(self) -> bool:
        return len(self.stages.stages) == 1 and self.stages.stages[0].level is not None

    @cached_property
    def _tested_projections(self) -> FeasibleSet | None:
        """A random x has a share of about 1 in every direction, and each must come back."""
        if not self._is_one_stage or (feasible := self._projections()) is None:
            return None
        noise = np.random.default_rng(0).standard_normal(self.stages.rows.model.size)
        planted = feasible.project(noise)
        with np.errstate(all="ignore"):
            missed = self._correcting_pass(feasible, self._product(planted)) - planted
        return feasible if norm(missed) < 1e-3 else None

    @cached_property
    def _one_pass_restores(self) -> bool:
        """Tried on random misses, which is what rounding leaves."""
        if not self._is_one_stage or self.stages.stages[0].dependent is not None:
            return False
        model, draw = self.stages.rows.model, np.random.default_rng(0).standard_normal
        noise = tuple(abs(part.matrix).sum(axis=1) * draw(part.rows) for part in model.constraints)
        misses = RightHandSide((None,) * len(model.terms), noise)
        if (exact := super().restoring_step(misses)) is None:
            return False
        return model.relative_error(self._restoring_pass(misses) - exact, exact) < 0.01
