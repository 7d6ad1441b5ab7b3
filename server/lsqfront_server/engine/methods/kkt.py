"""Minimises Σ λ‖Ax − b‖² subject to Cx = d through sparse factors of the augmented system.

The rows are balanced, a regularised system is factored, and the answer is refined against the
exact one. That copes with redundant constraints, poor conditioning and extreme weights. Each factor
is tested on random errors first, and a sturdier kind is tried if they do not die out.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.direct.factors import Factors
from lsqfront_server.engine.direct.rounds import Round, Rounds, State, saddle_for
from lsqfront_server.engine.direct.rows import Rows, Tier
from lsqfront_server.engine.linalg.saddle import has_redundant_rows, leaves_x_free
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, Unsuited
from lsqfront_server.engine.model import Model, Targets
from lsqfront_server.engine.weights import Weights


class KKT(Method):
    sharing = Sharing.FACTORS
    uses_qr = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if 100 * sum(part.operator.entries for part in model.parts) > model.memory_bytes:
            raise Unsuited("the matrices are too large to store")

    def at(self, weights: Weights) -> SparseRounds:
        rows = Rows(self.model, weights, dense=False)
        if not rows.matrix.shape[0]:
            raise Unsuited("no row counts at these weights")
        if rows.matrix.shape[0] < self.model.size:
            self.allow_low_rank()
        rounds: list[Round] = []
        is_free, is_redundant = True, []
        for tier in rows.tiers:
            if is_free or tier.is_main:
                round, is_free, redundant = self.round(rows, tier)
                rounds.append(round)
                is_redundant.append(redundant)
        rank: int | None = self.model.size
        if is_free:
            self.allow_low_rank()
            round, _, redundant = self.round(rows, None)
            rounds.append(round)
            is_redundant.append(redundant)
            rank = self.rank(rows) if redundant else rows.matrix.shape[0]
        return SparseRounds(
            self, rows, rounds, rank, is_redundant[0] and bool(rows.constraint_rows)
        )

    def allow_low_rank(self) -> None:
        raise Unsuited("the minimiser is not unique; use 'qr'")

    def rank(self, rows: Rows) -> int | None:
        return None

    def round(self, rows: Rows, tier: Tier | None) -> tuple[Round, bool, bool]:
        """A round with a tested solver; whether it leaves x free; whether it repeats rows."""
        fixed = np.arange(rows.matrix.shape[0] if tier is None else tier.start)
        saddle = saddle_for(rows, fixed, tier)
        light = float(rows.curvature.min()) if tier is None else tier.light
        refusal = Unsuited("its factor would take too long")
        for build in Factors(saddle, light, self.model.memory_bytes).candidates(self.uses_qr):
            try:
                with np.errstate(all="ignore"):
                    solver = build()
                    stiff = saddle.all_weights > solver.cap
                    is_redundant = stiff.any() and has_redundant_rows(saddle, solver, stiff)
                    is_free = leaves_x_free(saddle, solver)
                if not is_free or (tier is not None and solver.bears_null_space):
                    return Round(saddle, solver, fixed, tier), is_free, bool(is_redundant)
            except Unsuited as reason:
                refusal = Unsuited(str(reason))  # The traceback would keep the factor alive.
            solver = None  # type: ignore[assignment]
        raise refusal


class SparseRounds(Rounds):
    """Rounds that hold all earlier rows, dependent or not."""

    def __init__(
        self, method: KKT, rows: Rows, rounds: list[Round], rank: int | None, may_conflict: bool
    ) -> None:
        super().__init__(rows, rounds, rank)
        self._method, self._may_conflict = method, may_conflict

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        answer = super().solve(targets, goal)
        if self._may_conflict and not answer.error <= goal.tol:
            return self._from_least_violation.solve(targets, goal)
        return answer

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        if self._may_conflict and self.rows.violated(target, state[-1][0]).any():
            answer.error = np.inf

    @cached_property
    def _from_least_violation(self) -> Rounds:
        """These rounds after one that comes as near to the constraints as can be."""
        first = self._method.round(self.rows, self.rows.constraint_tier())[0]
        return Rounds(self.rows, [first, *self.rounds], self.rank)
