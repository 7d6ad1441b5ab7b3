"""A model with some variables held at given values, and the sizes of its products."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, frozen
from lsqfront.ops import Identity, Matrix, Operator, Product
from lsqfront_server.engine.chain import Chain
from lsqfront_server.engine.method import Answer, Goal
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

ROUNDING = 1e-13
"""A sum this far below the size of its parts counts as zero."""
SPRING = 1e20
"""How much stiffer than the terms a spring is."""


def is_explicit(part: Part) -> bool:
    """Whether working on the entries costs about as little as applying the operator."""
    operator = part.operator
    return isinstance(operator, Matrix) or operator.entries <= max(32 * max(operator.shape), 1e5)


class Magnitudes:
    """Products with |A|, which set the scale of rounding errors. A norm stands in for an operator
    whose entries are too many to form.
    """

    def __init__(self, part: Part) -> None:
        self._operator = part.operator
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
    def _gain(self) -> float:
        x = np.random.default_rng(0).random(self._operator.shape[1])
        for _ in range(3):
            x = self._operator.adjoint(self._operator.apply(x / (norm(x) or 1.0)))
        return math.sqrt(norm(x))


_MAGNITUDES: WeakKeyDictionary[Part, Magnitudes] = WeakKeyDictionary()


def magnitudes(part: Part) -> Magnitudes:
    if part not in _MAGNITUDES:
        _MAGNITUDES[part] = Magnitudes(part)
    return _MAGNITUDES[part]


class Restriction:
    """The unbounded problem in the variables that are not `pinned` at their `values`.

    Constraint rows left without a variable are dropped. `conflicts` lists those that fail.
    """

    def __init__(self, model: Model, targets: Targets, pinned: Array, values: Array) -> None:
        self.free = np.flatnonzero(~pinned)
        self.base = np.where(pinned, values, 0.0)
        self._whole = self.model = model
        self.targets = targets
        self._rows: list[Array | slice] = [slice(None)] * len(model.constraints)
        self.conflicts: tuple[Array, ...] | None = None
        if self.free.size < model.size:
            self._pin(model, targets, pinned)
        self._chain = Chain(self.model)

    def solve(
        self, weights: Weights, goal: Goal, step: Targets | None = None, forced: str | None = None
    ) -> Answer:
        """The free variables, or with the targets of a `step`, their change. A start is whole."""
        if self.free.size == 0:
            return Answer(np.zeros(0), 0.0)
        goal = replace(goal, start=None if goal.start is None else goal.start[self.free])
        return self._chain.solve(weights, step or self.targets, goal, forced=forced)

    def _pin(self, model: Model, targets: Targets, pinned: Array) -> None:
        terms = tuple(self._narrowed(term) for term in model.terms)
        term_targets = map(self._moved, model.terms, targets.terms)
        constraints, constraint_targets, failed = [], [], []
        for k, part in enumerate(model.constraints):
            target, scale = self._moved(part, targets.constraints[k]), magnitudes(part)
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
        self.targets = Targets(tuple(term_targets), tuple(constraint_targets))

    def widened(self, x: Array, base: Array | None = None) -> Array:
        """The free variables put in place, among the pinned values or those of `base`."""
        whole = (self.base if base is None else base).copy()
        whole[self.free] = x
        return whole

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

    def _moved(self, part: Part, target: Array | None) -> Array:
        if self.base.any():
            return -part.misfit(self.base, target)
        return np.zeros(part.rows) if target is None else target.copy()

    def _narrowed(self, part: Part, rows: Array | slice = slice(None)) -> Part:
        operator: Operator
        if part.is_dense:
            operator = Matrix(frozen(part.dense()[rows].take(self.free, axis=1)))
        elif is_explicit(part):
            matrix = part.matrix if isinstance(rows, slice) else part.matrix[rows]
            operator = Matrix(matrix[:, self.free])
        else:
            operator = Product(part.operator, Matrix(selection(self.free, self._whole.size).T))
        return Part(part.name, operator, part.row_weights)


class Springs(Restriction):
    """Holds the pinned variables by a very stiff term, so that operators keep their structure."""

    def solve(
        self, weights: Weights, goal: Goal, step: Targets | None = None, forced: str | None = None
    ) -> Answer:
        if self.free.size in (0, self.model.size):
            return super().solve(weights, goal, step)
        stiffest = sum(
            weight * (magnitudes(term).rows ** 2 * term.weight_diagonal()).max(initial=0.0)
            for weight, term in zip(weights.values, self._whole.terms, strict=True)
        )
        targets = self.targets if step is None else replace(step, terms=(*step.terms, None))
        answer = self._chain.solve(Weights((*weights.values, SPRING * stiffest)), targets, goal)
        if answer.x is not None:
            x = answer.x[self.free]
            held = self.widened(x, self.base if step is None else 0 * self.base)
            error = answer.error + 4 * self.model.relative_error(answer.x - held, held)
            answer.x, answer.error = x, error * norm(held) / (norm(x) or 1e-300)
        return answer

    def _pin(self, model: Model, targets: Targets, pinned: Array) -> None:
        springs = Part("springs", Identity(model.size), pinned)
        self.model = replace(model, terms=(*model.terms, springs))
        self.targets = replace(targets, terms=(*targets.terms, self.base))


def selection(indices: Array, size: int) -> Sparse:
    """The matrix that picks these entries of a vector."""
    starts = np.arange(indices.size + 1)
    return sp.csr_array((np.ones(indices.size), indices, starts), shape=(indices.size, size))


def _has_rows(rows: Array | slice) -> bool:
    return isinstance(rows, slice) or rows.size > 0
