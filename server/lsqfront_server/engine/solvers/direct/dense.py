"""Minimises Σ λ‖Ax − b‖² subject to Cx = d by dense Householder QR, for any rank and weights.

A well-conditioned problem without constraints takes its normal equations or one plain QR.
Otherwise pivoted QR of the balanced, unweighted rows picks independent rows and columns for each
round, so that neither units nor weights sway the rank. Refinement is against the rows as given.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import product
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linalg.householder import (
    Householder,
    LeastNorm,
    independent_rows,
    ranked_columns,
)
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Method
from lsqfront_server.engine.solvers.direct.attempts import Attempt, Attempts
from lsqfront_server.engine.solvers.direct.cholesky import Cholesky
from lsqfront_server.engine.solvers.direct.rounds import Round, Rounds, State, saddle_for
from lsqfront_server.engine.solvers.direct.rows import Rows, Tier
from lsqfront_server.engine.solvers.direct.saddle import has_redundant_rows, leaves_x_free

MAX_WORK = 2e11
"""Rows × columns × the lesser of them: about 4,500 unknowns with twice as many rows.

Matrices that are dense already have no better method, and are allowed ten times as much.
"""
MAX_ZEROS = 5e7
"""How many zeros of sparse matrices are worth storing."""
PREDICTABLE_CONDITION = 1e9
"""Below this, the condition number says how fast refinement converges."""
PLAIN_CONDITION = 1e13
"""Below this, the rank is full beyond doubt."""


class Dense(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        rows = sum(part.rows for part in model.parts)
        entries = float(rows) * model.size
        stored = sum(part.operator.entries for part in model.parts)
        if not np.isfinite(stored) or entries - stored > MAX_ZEROS:
            raise Unsuited(f"{rows} × {model.size} is too large to hold dense")
        allowed = MAX_WORK * (10 if model.is_mostly_dense else 1)
        if entries * min(rows, model.size) > allowed:
            raise Unsuited(f"{rows} × {model.size} is too large for dense QR")
        require_fit(32 * entries, model.memory_bytes, "dense QR")

    def at(self, weights: Weights) -> Attempts:
        rows = sum(part.rows for part in self.model.parts)
        current().require_time(budget.qr_seconds(rows, self.model.size) / 4)  # Or their Gram.
        return Attempts(self._builders(weights))

    @cached_property
    def _normal_equations(self) -> Cholesky:
        return Cholesky(self.model, dense=True)

    def _builders(self, weights: Weights) -> Iterator[Callable[[], Attempt]]:
        if not self.model.constraints and not weights.is_limit:
            rows_in_all = sum(term.rows for term in self.model.terms)
            if self.model.size <= min(rows_in_all, SMALL):  # Larger ones have met `cholesky`.
                yield lambda: self._normal_equations.at(weights)
            if rows_in_all >= self.model.size:
                yield partial(_plain, Rows(self.model, weights, dense=True, balance=False))
        rows = Rows(self.model, weights, dense=True)
        yield partial(_pivoted, rows)
        if heavy := rows.heavy_terms():
            yield partial(_pivoted, Rows(self.model, weights, dense=True, heavy=heavy))


class TruncatedRounds(Rounds):
    """Rounds on independent rows and columns, which also weigh what leaving the rest out did."""

    def _doubts(self, index: int, state: State, target: Array) -> tuple[Array, Array]:
        """Rows and columns that are only nearly dependent leave x open by as much as they miss."""
        gap, force = super()._doubts(index, state, target)
        round, random = self.rounds[index], np.random.default_rng(0).standard_normal
        if index and (earlier := self.rounds[index - 1].tier):
            change = state[index][0] - state[index - 1][0]
            moved = np.abs(product(self.rows.matrix[: earlier.stop], change).high).max()
            gap[: round.fixed.size] += moved * random(round.fixed.size)
        if isinstance(round.solver, Householder) and round.solver.columns.size < force.size:
            missed = np.abs(self._residual(index, state, target, None)[1]).max()
            force += missed * random(force.size)
        return gap, force


def _plain(rows: Rows) -> Rounds:
    if len(rows.matrix) < rows.model.size:
        raise Unsuited("there are fewer rows than unknowns")
    (tier,) = rows.tiers
    current().require_time(budget.qr_seconds(*rows.matrix.shape))
    factor = Householder(rows.matrix, tier.weights.high, pivot=False)
    if not (condition := factor.condition()) < PLAIN_CONDITION:
        raise Unsuited("the matrix needs pivoting")
    fixed = np.arange(0)
    only = Round(saddle_for(rows, fixed, tier), factor, fixed, tier)
    if condition < PREDICTABLE_CONDITION:
        return Rounds(rows, [only], rows.model.size, condition)
    return Rounds(rows, [_tested(only)], rows.model.size)


def _pivoted(rows: Rows) -> Rounds:
    noise = EPS * max(16, 4 * max(rows.matrix.shape) ** 0.5)
    try:
        return _truncated(rows, noise)
    except Unsuited:
        # A pivot just above the threshold may have been rounding error after all.
        return _truncated(rows, 4 * noise)


def _truncated(rows: Rows, noise: float) -> TruncatedRounds:
    size = rows.model.size
    rounds: list[Round] = []
    fixed = np.arange(0)
    tiers = [rows.constraint_tier()] * bool(rows.constraint_rows) + rows.tiers
    for tier in tiers:
        if fixed.size == size and not tier.is_main and rounds:
            continue
        saddle = saddle_for(rows, fixed, tier)
        current().require_time(2 * budget.qr_seconds(*saddle.matrix.shape, pivots=True))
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
