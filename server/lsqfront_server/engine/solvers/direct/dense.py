"""Minimises Σ λ‖Ax − b‖² subject to Cx = d by dense Householder QR, for any rank and weights.

A well-conditioned problem without constraints takes its normal equations or one plain QR.
Otherwise pivoted QR of the balanced, unweighted rows picks independent rows and columns for each
stage (Businger and Golub, 1965), so that neither units nor weights sway the rank. Refinement is
against the rows as given.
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
from lsqfront_server.engine.solvers.direct.augmented import has_redundant_rows, leaves_x_free
from lsqfront_server.engine.solvers.direct.cholesky import Cholesky
from lsqfront_server.engine.solvers.direct.rows import Level, StackedRows
from lsqfront_server.engine.solvers.direct.stages import Stage, Stages, State, augmented_system

MAX_WORK = 2e11
"""Rows × columns × the lesser of them: about 4,500 unknowns with twice as many rows.

Matrices that are dense already have no better method, and are allowed ten times as much.
"""
MAX_ZEROS = 5e7
"""How many zeros of sparse matrices are worth storing."""
PLAIN_CONDITION = 1e13
"""Below this, the rank is surely full."""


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
                yield partial(_plain, StackedRows(self.model, weights, dense=True, balance=False))
        rows = StackedRows(self.model, weights, dense=True)
        yield partial(_pivoted, rows)
        if heavy := rows.heavy_terms():
            yield partial(_pivoted, StackedRows(self.model, weights, dense=True, heavy=heavy))


class TruncatedStages(Stages):
    """Stages on independent rows and columns, which also weigh what leaving the rest out did."""

    def _perturbations(self, index: int, state: State, target: Array) -> tuple[Array, Array]:
        """Rows and columns that are only nearly dependent leave x open by as much as they miss."""
        in_rows, in_gradient = super()._perturbations(index, state, target)
        stage, random = self.stages[index], np.random.default_rng(0).standard_normal
        if index and (earlier := self.stages[index - 1].level):
            change = state[index][0] - state[index - 1][0]
            moved = np.abs(product(self.rows.matrix[: earlier.stop], change).high).max()
            in_rows[: stage.fixed.size] += moved * random(stage.fixed.size)
        if isinstance(stage.solver, Householder) and stage.solver.columns.size < in_gradient.size:
            missed = np.abs(self._residual(index, state, target, None)[1]).max()
            in_gradient += missed * random(in_gradient.size)
        return in_rows, in_gradient


def _plain(rows: StackedRows) -> Stages:
    if len(rows.matrix) < rows.model.size:
        raise Unsuited("there are fewer rows than unknowns")
    (level,) = rows.levels
    current().require_time(budget.qr_seconds(*rows.matrix.shape))
    factor = Householder(rows.matrix, level.weights.high, pivot=False)
    if not factor.condition() < PLAIN_CONDITION:
        raise Unsuited("the matrix needs pivoting")
    fixed = np.arange(0)
    only = Stage(augmented_system(rows, fixed, level), factor, fixed, level)
    return Stages(rows, [_tested(only)], rows.model.size)


def _pivoted(rows: StackedRows) -> Stages:
    """Pivots below the rounding of QR, which grows as the root of the size, count as zero."""
    noise = EPS * max(16, 4 * max(rows.matrix.shape) ** 0.5)
    try:
        return _truncated(rows, noise)
    except Unsuited:
        # A pivot just above the threshold may have been rounding error after all.
        return _truncated(rows, 4 * noise)


def _truncated(rows: StackedRows, noise: float) -> TruncatedStages:
    size = rows.model.size
    stages: list[Stage] = []
    fixed = np.arange(0)
    levels = [rows.constraint_level()] * bool(rows.constraint_rows) + rows.levels
    for level in levels:
        if fixed.size == size and not level.is_main and stages:
            continue
        system = augmented_system(rows, fixed, level)
        current().require_time(2 * budget.qr_seconds(*system.matrix.shape, pivots=True))
        pivots, distances = ranked_columns(system.matrix)
        columns = pivots[: max(np.count_nonzero(distances > noise), fixed.size)]
        if not (level.stop == rows.constraint_rows == columns.size):
            solver = Householder(system.matrix, system.all_weights, columns)
            stages.append(_tested(Stage(system, solver, fixed, level), columns))
        if level is levels[-1] and columns.size == size and stages:
            return TruncatedStages(rows, stages, size)
        fixed = _extended(fixed, level, system.matrix[:, columns])
    if fixed.size < size or not stages:
        system = augmented_system(rows, fixed, None)
        stages.append(_tested(Stage(system, LeastNorm(system.matrix, rows.curvature), fixed, None)))
    return TruncatedStages(rows, stages, fixed.size)


def _extended(fixed: Array, level: Level, matrix: Array) -> Array:
    candidates = np.concatenate([fixed, np.arange(level.start, level.stop)])
    return np.asarray(candidates[independent_rows(matrix, fixed.size)])


def _tested(stage: Stage, columns: Array | None = None) -> Stage:
    system, solver = stage.system, stage.solver
    if leaves_x_free(system, solver, columns) or (
        system.fixed and has_redundant_rows(system, solver, np.isinf(system.all_weights))
    ):
        raise Unsuited("the rank is unclear")
    return stage
