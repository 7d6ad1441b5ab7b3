"""A model with some variables held at given values, and the sizes of its products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, frozen
from lsqfront.ops import Identity, Matrix, Operator, Product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

ROUNDING = 1e-13
"""A sum this far below the size of its parts counts as zero."""

Kept = TypeVar("Kept")


def is_explicit(part: WeightedOperator) -> bool:
    """Whether working on the entries costs about as little as applying the operator."""
    operator = part.operator
    is_stored = isinstance(operator, Matrix) or part.is_dense
    return is_stored or operator.entries <= max(32 * max(operator.shape), 1e5)


def per_part(make: Callable[[WeightedOperator], Kept]) -> Callable[[WeightedOperator], Kept]:
    """Keeps what `make` returns for as long as the part lives. That must not refer to the part."""
    kept: WeakKeyDictionary[WeightedOperator, Kept] = WeakKeyDictionary()

    def recall(part: WeightedOperator) -> Kept:
        if part not in kept:
            kept[part] = make(part)
        return kept[part]

    return recall


class Magnitudes:
    """Products with |A|, which set the scale of rounding errors. A norm stands in for an operator
    whose entries are too many to form.
    """

    def __init__(self, part: WeightedOperator) -> None:
        self._operator, self._row_weights = part.operator, part.row_weights
        self._entries: Sparse | Array | None = None
        if is_explicit(part):
            self._entries = abs(part.dense_or_csr())

    def apply(self, x: Array) -> Array:
        if self._entries is None:
            return np.full(self._operator.shape[0], self._gain * np.abs(x).max())
        return np.asarray(self._entries @ np.abs(x))

    def adjoint(self, rows: Array) -> Array:
        if self._entries is None:
            return np.full(self._operator.shape[1], self._gain * np.abs(rows).max())
        return np.asarray(self._entries.T @ np.abs(rows))

    @cached_property
    def rows(self) -> Array:
        """Each row's 1-norm."""
        return self.apply(np.ones(self._operator.shape[1]))

    @cached_property
    def per_row(self) -> Array:
        """The factors that give the rows a 1-norm of one; 0 for an empty row."""
        return np.asarray(1 / np.where(self.rows > 0, self.rows, np.inf))

    @cached_property
    def stiffest(self) -> float:
        """About the largest eigenvalue of AᵀWA, if the columns are short."""
        weights = 1.0 if self._row_weights is None else self._row_weights
        return float((self.rows**2 * weights).max(initial=0.0))

    @cached_property
    def _gain(self) -> float:
        x = np.random.default_rng(0).random(self._operator.shape[1])
        for _ in range(3):
            x = self._operator.adjoint(self._operator.apply(x / (norm(x) or 1.0)))
        return math.sqrt(norm(x))


magnitudes = per_part(Magnitudes)


class Restriction:
    """The unbounded problem in the variables that are not `pinned` at their `values`.

    Constraint rows left without a variable are dropped. `conflicts` lists those that fail.
    """

    def __init__(self, model: Model, rhs: RightHandSide, pinned: Array, values: Array) -> None:
        self.free = np.flatnonzero(~pinned)
        self.base = np.where(pinned, values, 0.0)
        self._whole = self.model = model
        self.rhs = rhs
        self._rows: list[Array | slice] = [slice(None)] * len(model.constraints)
        self._term_rows: list[Array | slice] = [slice(None)] * len(model.terms)
        self.conflicts: tuple[Array, ...] | None = None
        if self.free.size < model.size:
            self._pin(model, rhs, pinned)
        self._chain = Chain(self.model)

    def solve(self, weights: Weights, goal: Goal, step: RightHandSide | None = None) -> Answer:
        """The free variables, or with the targets of a `step`, their change. A start is whole."""
        if self.free.size == 0:
            return Answer(np.zeros(0), 0.0)
        goal = replace(goal, start=None if goal.start is None else goal.start[self.free])
        return self._chain.solve(weights, step or self.rhs, goal)

    def _pin(self, model: Model, rhs: RightHandSide, pinned: Array) -> None:
        for k, term in enumerate(model.terms):
            if isinstance(term.operator, Identity):  # It stays one, for the methods that look.
                self._term_rows[k] = self.free
        terms = tuple(map(self._narrowed, model.terms, self._term_rows))
        term_targets = self.kept_term_rows(list(map(self._moved, model.terms, rhs.terms)))
        constraints, constraint_targets, failed = [], [], []
        for k, part in enumerate(model.constraints):
            target, scale = self._moved(part, rhs.constraints[k]), magnitudes(part)
            is_met = np.abs(target) <= ROUNDING * scale.apply(self.base)
            is_empty = scale.apply(~pinned * 1.0) == 0
            failed.append(np.flatnonzero(is_empty & ~is_met))
            # Left as it is, rounding would set redundant rows against each other.
            target[np.abs(target) <= 8 * EPS * scale.apply(self.base)] = 0.0
            if is_empty.any():
                self._rows[k] = np.flatnonzero(~is_empty)
            if not is_empty.all():
                constraints.append(self._narrowed(part, self._rows[k]))
                constraint_targets.append(target[self._rows[k]])
        if any(rows.size for rows in failed):
            self.conflicts = tuple(failed)
        spans = (np.searchsorted(self.free, (block.start, block.stop)) for block in model.blocks)
        blocks = tuple(slice(int(start), int(stop)) for start, stop in spans)
        self.model = Model(
            self.free.size, terms, tuple(constraints), None, blocks, model.memory_bytes
        )
        self.rhs = RightHandSide(term_targets, tuple(constraint_targets))

    def widened(self, x: Array, base: Array | None = None) -> Array:
        """The free variables put in place, among the pinned values or those of `base`."""
        whole = (self.base if base is None else base).copy()
        whole[self.free] = x
        return whole

    def kept_term_rows(self, values: list[Array]) -> tuple[Array, ...]:
        return tuple(value[rows] for value, rows in zip(values, self._term_rows, strict=True))

    def kept_rows(self, values: list[Array]) -> tuple[Array, ...]:
        """Values by constraint row, for the rows that were not dropped."""
        kept = (value[rows] for value, rows in zip(values, self._rows, strict=True))
        return tuple(value for value, rows in zip(kept, self._rows, strict=True) if _has_rows(rows))

    def all_rows(self, values: tuple[Array | None, ...]) -> list[Array]:
        """The reverse of `kept_rows`, with zero in the dropped rows."""
        remaining = iter(values)
        spread = [np.zeros(part.rows) for part in self._whole.constraints]
        for whole, rows in zip(spread, self._rows, strict=True):
            if _has_rows(rows) and (value := next(remaining, None)) is not None:
                whole[rows] = value
        return spread

    def _moved(self, part: WeightedOperator, target: Array | None) -> Array:
        if self.base.any():
            return -part.misfit(self.base, target)
        return np.zeros(part.rows) if target is None else target.copy()

    def _narrowed(self, part: WeightedOperator, rows: Array | slice) -> WeightedOperator:
        operator: Operator
        if rows is self.free and self.free.size:
            operator = Identity(self.free.size)
        elif part.is_dense:
            operator = Matrix(frozen(part.dense()[rows].take(self.free, axis=1)))
        elif is_explicit(part):
            matrix = part.matrix if isinstance(rows, slice) else part.matrix[rows]
            operator = Matrix(matrix[:, self.free])
        else:
            operator = Product(part.operator, Matrix(selection(self.free, self._whole.size).T))
        return WeightedOperator(
            part.name, operator, None if part.row_weights is None else part.row_weights[rows]
        )


def selection(indices: Array, size: int) -> Sparse:
    """The matrix that picks these entries of a vector."""
    starts = np.arange(indices.size + 1)
    return sp.csr_array((np.ones(indices.size), indices, starts), shape=(indices.size, size))


def _has_rows(rows: Array | slice) -> bool:
    return isinstance(rows, slice) or rows.size > 0
