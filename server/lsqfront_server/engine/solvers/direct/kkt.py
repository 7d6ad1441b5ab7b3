"""Minimises Σ λ‖Ax − b‖² subject to Cx = d through sparse factors of the augmented system.

The rows are balanced, a regularised system is factored, and the answer is refined against the
exact one (Björck, 1967; Saunders, 1995). That copes with redundant constraints, poor conditioning
and extreme weights. Each factor is tested on random errors first, and a sturdier kind is tried if
they do not die out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import suitesparse
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.linalg.householder import LeastNorm
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Method, Sharing
from lsqfront_server.engine.solvers.direct.attempts import Attempts
from lsqfront_server.engine.solvers.direct.augmented import (
    AugmentedSystem,
    has_redundant_rows,
    leaves_x_free,
)
from lsqfront_server.engine.solvers.direct.regularised import (
    Candidates,
    Regularised,
    least_norm_candidates,
    sparse_rank,
)
from lsqfront_server.engine.solvers.direct.rows import Level, StackedRows
from lsqfront_server.engine.solvers.direct.single_passes import SinglePasses
from lsqfront_server.engine.solvers.direct.stages import Stage, Stages, State, augmented_system


class KKT(Method):
    """With `any_rank` it is the method `qr`, which finds the least-norm minimiser among many.

    SuiteSparseQR (Davis, 2011) then joins the factors, where scikit-sparse is installed.
    """

    def __init__(self, model: Model, any_rank: bool = False) -> None:
        super().__init__(model)
        self._any_rank = any_rank
        self.sharing = Sharing.NONE if any_rank else Sharing.FACTORS
        require_room(model)

    def at(self, weights: Weights) -> Attempts:
        def product(x: Array) -> Array:
            products = (w * self.gram_product(k, x) for k, w in enumerate(weights.values))
            return np.asarray(sum(products))

        return SinglePasses(self._builders(weights), lambda: self._projections, product)

    @cached_property
    def _projections(self) -> FeasibleSet | None:
        """Projections on the constraints, where they are accurate."""
        with suppress(Unsuited):
            feasible = FeasibleSet(self.model)
            if feasible.error < 1e-12 and not feasible.is_point:
                return feasible
        return None

    def _builders(self, weights: Weights) -> Iterator[Callable[[], Stages]]:
        rows, any_rank = StackedRows(self.model, weights, dense=False), self._any_rank
        plans = [StagePlan(rows, any_rank)]
        if rows.matrix.shape[0] < self.model.size:
            if not any_rank:
                raise Unsuited("there are fewer rows than unknowns; use 'qr'")
            yield plans[0].interpolation
        yield plans[0].stages
        if heavy := rows.heavy_terms():
            plans.append(StagePlan(StackedRows(self.model, weights, False, heavy=heavy), any_rank))
            yield plans[-1].stages
        for plan in plans:
            if plan.met_dependent_rows:
                yield StagePlan(plan.rows, any_rank, is_cautious=True).stages
        if plans[0].met_dependent_rows and len(rows.log_weights) > 1:
            yield StagePlan(rows, any_rank, keeps_weights=True).stages


def require_room(model: Model) -> None:
    """For the stacked rows, their scaled and transposed copies, and the work of balancing."""
    entries = sum(part.operator.entries for part in model.parts)
    require_fit(100 * entries, model.memory_bytes, "the matrices")


@dataclass
class StagePlan:
    """Finds a tested solver for each stage."""

    rows: StackedRows
    any_rank: bool
    is_cautious: bool = False
    """Whether a first stage comes as near Cx = d as it can, in case the constraints conflict."""
    keeps_weights: bool = False
    """Whether to pass over solvers that cap the weights of a term's dependent rows."""
    met_dependent_rows: bool = field(default=False, init=False)

    def stages(self) -> Stages:
        rows, stages, is_free = self.rows, [], True
        starts_nearest = self.is_cautious and rows.constraint_rows > 0
        for level in [rows.constraint_level()] * starts_nearest + rows.levels:
            if is_free or level.is_main:
                stage, is_free = self._stage(level)
                stages.append(stage)
        rank: int | None = rows.model.size
        if is_free:
            if not self.any_rank:
                raise Unsuited("the minimiser is not unique; use 'qr'")
            stages.append(last := self._stage(None)[0])
            rank = last.fixed.size
            if last.dependent is not None:
                rank = sparse_rank(rows.matrix, rows.model.memory_bytes)
        may_conflict = self.met_dependent_rows and rows.constraint_rows and not starts_nearest
        return (_UnlessViolated if may_conflict else Stages)(rows, stages, rank)

    def interpolation(self) -> Stages:
        """Independent rows can all hold exactly, which leaves only ‖x‖ to minimise."""
        rows, none = self.rows, np.arange(0)
        if rows.matrix.shape[0]:
            stage = self._stage(None)[0]
        else:
            solver = LeastNorm(rows.matrix.toarray(), rows.curvature)
            stage = Stage(augmented_system(rows, none, None), solver, none, None)
        if stage.dependent is not None:
            raise Unsuited("the rows are dependent")
        return Stages(rows, [stage], stage.fixed.size)

    def _stage(self, level: Level | None) -> tuple[Stage, bool]:
        """A stage, and whether it leaves x free."""
        model, uses_qr = self.rows.model, self.any_rank and suitesparse.is_usable()
        fixed = np.arange(self.rows.matrix.shape[0] if level is None else level.start)
        system, memory = augmented_system(self.rows, fixed, level), model.memory_bytes
        if level is None:
            builders = least_norm_candidates(system, memory, uses_qr, self.is_cautious)
        else:
            candidates = Candidates(system, level.light, memory, model.symbolic)
            builders = candidates.builders(uses_qr, self.is_cautious)
        reports = any(part.reports_multipliers for part in model.constraints)
        has_multipliers = reports and level is not None and level.is_main
        found, refusal = None, ""
        for build in builders:
            try:
                solver, is_free, dependent = self._tested(system, build())
            except Unsuited as reason:
                refusal = str(reason)
                continue
            found = Stage(system, solver, fixed, level, dependent), is_free
            # A solver that may swamp the multipliers is the last resort.
            if dependent is None or solver.tolerates_dependence or not has_multipliers:
                break
        if found is None:
            raise Unsuited(refusal or "its factor would take too long")
        self.met_dependent_rows |= found[0].dependent is not None
        return found

    def _tested(
        self, system: AugmentedSystem, solver: Regularised
    ) -> tuple[Regularised, bool, Array | None]:
        """With whether x is left free, and the rows whose weights it caps if they are dependent."""
        capped = system.all_weights > solver.cap
        is_dependent = bool(capped.any()) and has_redundant_rows(system, solver, capped)
        if is_dependent and self.keeps_weights and capped[system.fixed :].any():
            raise Unsuited("the weights are too far apart for its factor")
        is_free = leaves_x_free(system, solver)
        if is_free and (system.curvature is not None or not solver.tolerates_null_space):
            raise Unsuited("its factor is singular")
        return solver, is_free, capped if is_dependent else None


class _UnlessViolated(Stages):
    """Stages that take the constraints to be consistent, and fail if they prove not to be."""

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        super()._judge(answer, target, state)
        if self.rows.violated(target, state[-1][0]).any():
            answer.error = np.inf
