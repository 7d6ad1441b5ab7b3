"""Minimises Σ λ‖Ax − b‖² subject to Cx = d through sparse factors of the augmented system.

The rows are balanced, a regularised system is factored, and the answer is refined against the
exact one. That copes with redundant constraints, poor conditioning and extreme weights. Each factor
is tested on random errors first, and a sturdier kind is tried if they do not die out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Method, Sharing
from lsqfront_server.engine.solvers.direct.attempts import Attempts
from lsqfront_server.engine.solvers.direct.factors import (
    Factors,
    Regularised,
    least_norm_candidates,
)
from lsqfront_server.engine.solvers.direct.rounds import Round, Rounds, State, saddle_for
from lsqfront_server.engine.solvers.direct.rows import Rows, Tier
from lsqfront_server.engine.solvers.direct.saddle import Saddle, has_redundant_rows, leaves_x_free
from lsqfront_server.engine.solvers.direct.single_passes import SinglePasses


class KKT(Method):
    sharing = Sharing.FACTORS

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.uses_qr = False
        require_fit(
            100 * sum(part.operator.entries for part in model.parts),
            model.memory_bytes,
            "the matrices",
        )

    def at(self, weights: Weights) -> Attempts:
        def product(x: Array) -> Array:
            return np.asarray(
                sum(w * self.gram_product(k, x) for k, w in enumerate(weights.values))
            )

        return SinglePasses(self.builders(weights), lambda: self._projections, product)

    @cached_property
    def _projections(self) -> FeasibleSet | None:
        """Projections on the constraints, where they are accurate."""
        with suppress(Unsuited):
            feasible = FeasibleSet(self.model)
            if feasible.error < 1e-12 and not feasible.is_point:
                return feasible
        return None

    def builders(self, weights: Weights) -> Iterator[Callable[[], Rounds]]:
        rows = Rows(self.model, weights, dense=False)
        first = Planning(self, rows, cautious=False)
        yield from self.shortcuts(first)
        yield first.rounds
        plans = [first]
        if heavy := rows.heavy_terms():
            plans.append(Planning(self, Rows(self.model, weights, False, heavy=heavy), False))
            yield plans[-1].rounds
        for plan in plans:
            if plan.met_dependent_rows:
                yield Planning(self, plan.rows, cautious=True).rounds

    def shortcuts(self, planning: Planning) -> Iterator[Callable[[], Rounds]]:
        if planning.rows.matrix.shape[0] < self.model.size:
            raise Unsuited("there are fewer rows than unknowns; use 'qr'")
        return iter(())

    def least_norm(self, planning: Planning) -> tuple[Round, int | None]:
        """The last round of a problem with many minimisers, and the rank."""
        raise Unsuited("the minimiser is not unique; use 'qr'")


class Planning:
    """Finds a solver for each round. A cautious plan first comes as near Cx = d as it can."""

    def __init__(self, method: KKT, rows: Rows, cautious: bool) -> None:
        self.method, self.rows, self.cautious = method, rows, cautious
        self.met_dependent_rows = False

    def rounds(self) -> Rounds:
        rows, rounds, is_free = self.rows, [], True
        starts_nearest = self.cautious and rows.constraint_rows > 0
        for tier in [rows.constraint_tier()] * starts_nearest + rows.tiers:
            if is_free or tier.is_main:
                round, is_free = self.round(tier)
                rounds.append(round)
        rank: int | None = rows.model.size
        if is_free:
            round, rank = self.method.least_norm(self)
            rounds.append(round)
        may_conflict = self.met_dependent_rows and rows.constraint_rows and not starts_nearest
        return (_UnlessViolated if may_conflict else Rounds)(rows, rounds, rank)

    def round(self, tier: Tier | None) -> tuple[Round, bool]:
        """A round with a tested solver, and whether it leaves x free."""
        method, memory = self.method, self.rows.model.memory_bytes
        fixed = np.arange(self.rows.matrix.shape[0] if tier is None else tier.start)
        saddle = saddle_for(self.rows, fixed, tier)
        if tier is None:
            candidates = least_norm_candidates(saddle, memory, method.uses_qr, self.cautious)
        else:
            candidates = Factors(saddle, tier.light, memory).candidates(
                method.uses_qr, self.cautious
            )
        reports = any(part.reports_multipliers for part in method.model.constraints)
        has_multipliers = reports and tier is not None and tier.is_main
        found, refusal = None, ""
        for build in candidates:
            try:
                solver, is_free, loose = _tested(saddle, build())
            except Unsuited as reason:
                refusal = str(reason)
                continue
            found = Round(saddle, solver, fixed, tier, loose), is_free
            # A solver that may swamp the multipliers is the last resort.
            if loose is None or solver.bears_dependence or not has_multipliers:
                break
        if found is None:
            raise Unsuited(refusal or "its factor would take too long")
        self.met_dependent_rows |= found[0].loose is not None
        return found


def _tested(saddle: Saddle, solver: Regularised) -> tuple[Regularised, bool, Array | None]:
    stiff = saddle.all_weights > solver.cap
    is_dependent = bool(stiff.any()) and has_redundant_rows(saddle, solver, stiff)
    is_free = leaves_x_free(saddle, solver)
    if is_free and (saddle.curvature is not None or not solver.bears_null_space):
        raise Unsuited("its factor is singular")
    return solver, is_free, stiff if is_dependent else None


class _UnlessViolated(Rounds):
    """Rounds that take the constraints to be consistent, and fail if they prove not to be."""

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        super()._judge(answer, target, state)
        if self.rows.violated(target, state[-1][0]).any():
            answer.error = np.inf
