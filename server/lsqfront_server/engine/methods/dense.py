"""Minimises Σ λ‖Ax − b‖² subject to Cx = d by dense Householder QR, for any rank and weights.

A well-conditioned problem without constraints takes one plain QR. Otherwise pivoted QR of the
balanced, unweighted rows picks independent rows and columns for each round, so that neither units
nor weights sway the rank, and the rounds are refined against the rows as given.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.direct.rounds import Round, Rounds, State, saddle_for
from lsqfront_server.engine.direct.rows import Rows, Tier
from lsqfront_server.engine.linalg.extended import product
from lsqfront_server.engine.linalg.householder import (
    Householder,
    LeastNorm,
    independent_rows,
    ranked_columns,
)
from lsqfront_server.engine.linalg.saddle import has_redundant_rows, leaves_x_free
from lsqfront_server.engine.method import Answer, Method, Unsuited
from lsqfront_server.engine.model import EPS, Model
from lsqfront_server.engine.weights import Weights

MAX_WORK = 2e11
"""Rows × columns × the lesser of them: about 4,500 unknowns with twice as many rows."""
MAX_ZEROS = 5e7
"""How many zeros of sparse matrices are worth storing."""
PLAIN_CONDITION = 1e9


class Dense(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        rows = sum(part.rows for part in model.parts)
        entries = float(rows) * model.size
        stored = sum(part.operator.entries for part in model.parts)
        if not np.isfinite(stored) or entries - stored > MAX_ZEROS:
            raise Unsuited(f"{rows} × {model.size} is too large to hold dense")
        if entries * min(rows, model.size) > MAX_WORK or 32 * entries > model.memory_bytes:
            raise Unsuited(f"{rows} × {model.size} is too large for dense QR")

    def at(self, weights: Weights) -> Rounds:
        with np.errstate(all="ignore"):
            return self._plain(weights) or self._pivoted(weights)

    def _plain(self, weights: Weights) -> Rounds | None:
        if self.model.constraints or weights.is_limit:
            return None
        rows = Rows(self.model, weights, dense=True, balance=False)
        if len(rows.matrix) < self.model.size:
            return None
        (tier,) = rows.tiers
        fixed = np.arange(0)
        try:
            factor = Householder(rows.matrix, tier.weights.high, pivot=False)
        except Unsuited:
            return None
        if not (condition := factor.condition()) < PLAIN_CONDITION:
            return None
        only = Round(saddle_for(rows, fixed, tier), factor, fixed, tier)
        return Rounds(rows, [only], self.model.size, condition)

    def _pivoted(self, weights: Weights) -> Rounds:
        rows = Rows(self.model, weights, dense=True)
        noise = EPS * max(16, 4 * max(rows.matrix.shape) ** 0.5)
        try:
            return _truncated(rows, noise)
        except Unsuited:
            # A pivot just above the threshold proved to be rounding error after all.
            return _truncated(rows, 64 * noise)


class TruncatedRounds(Rounds):
    """Rounds on independent rows and columns, which also weigh what leaving the rest out did."""

    def _judge(self, answer: Answer, target: Array, state: State) -> None:
        """Rows and columns that are only nearly dependent leave x open by as much as they miss."""
        super()._judge(answer, target, state)
        if len(self.rounds) == 1:
            return
        random = np.random.default_rng(0).standard_normal
        noise = []
        for index, round in enumerate(self.rounds):
            gap, force = self._residual(index, state, target, None)
            moved = np.zeros(gap.size)
            if index and (earlier := self.rounds[index - 1].tier):
                change = product(
                    self.rows.matrix[: earlier.stop], state[index][0] - state[index - 1][0]
                )
                moved[: round.fixed.size] = np.abs(change.high).max() * random(round.fixed.size)
            missed = np.abs(force).max() if round.tier else 0.0
            noise.append((moved, missed * random(force.size)))
        step, _ = self._advance(list(state), target, None, noise)
        doubt = self._relative(step, state[-1][0].high, self._expected_size(target, None))
        if doubt > answer.error:
            answer.error = doubt
            answer.message = "" if doubt < 1e-8 else "the rank is unclear; add a small ridge term"


def _truncated(rows: Rows, noise: float) -> TruncatedRounds:
    size = rows.model.size
    rounds: list[Round] = []
    fixed = np.arange(0)
    tiers = [rows.constraint_tier()] * bool(rows.constraint_rows) + rows.tiers
    for tier in tiers:
        if fixed.size == size and not tier.is_main and rounds:
            continue
        saddle = saddle_for(rows, fixed, tier)
        pivots, distances = ranked_columns(saddle.matrix)
        columns = pivots[: max(np.count_nonzero(distances > noise), fixed.size)]
        if not (tier.stop == rows.constraint_rows == columns.size):
            solver = Householder(saddle.matrix, saddle.all_weights, columns)
            rounds.append(_tested(Round(saddle, solver, fixed, tier), columns))
        if tier is tiers[-1] and columns.size == size and rounds:
            return TruncatedRounds(rows, rounds, size)
        fixed = _extended(fixed, tier, saddle.matrix[:, columns])
    if fixed.size < size or not rounds:
        saddle = saddle_for(rows, fixed, None)
        rounds.append(_tested(Round(saddle, LeastNorm(saddle.matrix, rows.curvature), fixed, None)))
    return TruncatedRounds(rows, rounds, fixed.size)


def _extended(fixed: Array, tier: Tier, matrix: Array) -> Array:
    candidates = np.concatenate([fixed, np.arange(tier.start, tier.stop)])
    return np.asarray(candidates[independent_rows(matrix, fixed.size)])


def _tested(round: Round, columns: Array | None = None) -> Round:
    saddle, solver = round.saddle, round.solver
    if leaves_x_free(saddle, solver, columns) or (
        saddle.fixed and has_redundant_rows(saddle, solver, np.isinf(saddle.all_weights))
    ):
        raise Unsuited("the rank is unclear")
    return round
