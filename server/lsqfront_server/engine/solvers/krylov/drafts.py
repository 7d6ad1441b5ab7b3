"""An unchecked x that comes before the probes, in case a limit leaves no room for both.

Probes take as long as several solves and improve no x. Run first, they could use up `time_limit`
with nothing to show, or run far longer than `max_iterations` suggests.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import unpreconditioned
from lsqfront_server.engine.linalg.feasible import Conflict, FeasibleSet, NormalEquations
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.solvers.contract import Answer, Goal, System

DRAFT_TOL = 1e-4
"""Good enough to look at, for a small share of the work of a checked solve."""

Draft = Callable[[RightHandSide], Array | None]


def needs_draft(model: Model, probe_iterations: int) -> bool:
    return not current().allows(probe_iterations, budget.iteration_seconds(model))


def drafted_first(model: Model, limit: int, draft: Draft, build: Callable[[], System]) -> System:
    """The system that `build` makes with probes of up to `limit` iterations, now or when used."""
    return _Deferred(draft, build) if needs_draft(model, limit) else build()


def by_products(model: Model, weights: Array, feasible: FeasibleSet, limit: int) -> Draft:
    equations = NormalEquations(products_of(model), weights / weights.max(), feasible)

    def draft(rhs: RightHandSide) -> Array | None:
        try:
            start = feasible.nearest(np.zeros(model.size), rhs)
        except Conflict:
            return None
        residual = partial(equations.residual, rhs=rhs)
        return unpreconditioned(equations.product, residual, start, DRAFT_TOL, None, limit).x

    return draft


class _Deferred(System):
    def __init__(self, draft: Draft, build: Callable[[], System]) -> None:
        self._draft, self._build = draft, build
        self._built: System | str | None = None

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        monitor, x = current(), None
        if self._built is None:
            before = monitor.iterations
            with np.errstate(all="ignore"):
                x = self._draft(rhs)
            if monitor.is_stopped:
                return Answer(x, math.inf)
            monitor.iterations = before  # The checked solve starts from zero again.
        try:
            answer = self._system().solve(rhs, goal)
        except LimitReached:
            return Answer(x, math.inf)
        is_behind = x is not None and monitor.limit and not answer.error <= DRAFT_TOL
        return Answer(x, math.inf) if is_behind and answer.conflicts is None else answer

    @property
    def nbytes(self) -> int:
        return self._built.nbytes if isinstance(self._built, System) else 0

    def _system(self) -> System:
        if self._built is None:
            try:
                self._built = self._build()
            except Unsuited as refusal:
                self._built = str(refusal)
        if isinstance(self._built, str):
            raise Unsuited(self._built)
        return self._built
