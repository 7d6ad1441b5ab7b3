"""A problem as methods see it: real operators, held apart from their right-hand sides."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Operator
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.operators.part import WeightedOperator


@dataclass(frozen=True, eq=False)
class RightHandSide:
    """One right-hand side: a flat b for each term and d for each constraint; None is zero.

    The driver reuses the same object at every weight, so a method may key a
    `WeakKeyDictionary` on it.
    """

    terms: tuple[Array | None, ...]
    constraints: tuple[Array | None, ...] = ()
    limits: tuple[tuple[Array, Any], ...] = ()
    """Each inequality's lower and upper side, or a norm limit's radii and centre."""


@dataclass(frozen=True, eq=False)
class Limit:
    """An inequality, or with the group of each row in `labels`, a norm limit."""

    part: WeightedOperator
    labels: Array | None = None


@dataclass(frozen=True, eq=False)
class Model:
    size: int
    terms: tuple[WeightedOperator, ...]
    constraints: tuple[WeightedOperator, ...] = ()
    bounds: tuple[Array, Array] | None = None
    """Lower and upper, each of `size` entries, with ±inf where there is none."""
    blocks: tuple[slice, ...] = ()
    memory_bytes: int = 8 << 30
    """What a method may allocate. One that needs more raises `Unsuited` first."""
    symbolic: dict[bool, Any] = field(default_factory=dict)
    """The latest symbolic analyses, for `Analysis`. Copies of the model share them."""
    limits: tuple[Limit, ...] = ()
    """The inequalities, and then the norm limits."""
    block_names: tuple[str, ...] = ()

    @property
    def has_limits(self) -> bool:
        """Of any kind, bounds too."""
        return self.bounds is not None or bool(self.limits)

    @property
    def has_norm_limits(self) -> bool:
        return any(limit.labels is not None for limit in self.limits)

    @cached_property
    def has_losses(self) -> bool:
        return any(term.loss for term in self.terms)

    def with_row_weights(self, term: int, row_weights: Array) -> Model:
        terms = list(self.terms)
        terms[term] = replace(terms[term], row_weights=row_weights)
        return replace(self, terms=tuple(terms))

    @property
    def parts(self) -> tuple[WeightedOperator, ...]:
        return self.terms + self.constraints

    def operators(self) -> Iterator[Operator]:
        """Every operator, those inside compositions too."""
        pending = [part.operator for part in self.parts]
        while pending:
            operator = pending.pop()
            pending.extend(operator.parts)
            yield operator

    @property
    def is_mostly_dense(self) -> bool:
        """Whether a tenth or more of all the rows are in dense arrays."""
        dense = sum(part.rows for part in self.parts if part.is_dense)
        return 10 * dense >= sum(part.rows for part in self.parts)

    @cached_property
    def has_high_fill_in(self) -> bool:
        """Whether the terms have a random pattern, whose factor would be nearly full."""
        return _has_high_fill_in(self.terms, self.size)

    @cached_property
    def constraints_fill_in(self) -> bool:
        return _has_high_fill_in(self.constraints, self.size)

    def costs(self, rhs: RightHandSide, x: Array) -> Array:
        """Each term's cost, without its weight."""
        return self.descent(np.zeros(len(self.terms)), rhs, x)[1]

    def descent(self, weights: Array, rhs: RightHandSide, x: Array) -> tuple[Array, Array]:
        """Σ λAᵀW(b − Ax), and each term's cost."""
        gradient = np.zeros(self.size)
        costs = np.zeros(len(self.terms))
        for index, (term, target) in enumerate(zip(self.terms, rhs.terms, strict=True)):
            misfit = term.misfit(x, target)
            weighted = term.weigh(misfit)
            with np.errstate(over="ignore"):  # A cost beyond float64 is inf, and x is still right.
                loss = term.loss
                costs[index] = (
                    loss.cost(misfit, term.row_weights) if loss else dot(misfit, weighted)
                )
            if weights[index]:
                gradient -= weights[index] * term.operator.adjoint(weighted)
        return gradient, costs

    def relative_error(self, change: Array, x: Array, scale: float = 0.0) -> float:
        """‖change‖ / ‖x‖, for all of x or for its worst block.

        Zero has no relative error, so a block counts as no smaller than the rounding error of
        the whole, or of `scale`, the size that the data would lead one to expect of x.
        """
        size = norm(x)
        floor = max(EPS * max(size, scale), sys.float_info.min)
        errors = [norm(change) / max(size, floor)]
        errors += [norm(change[block]) / max(norm(x[block]), floor) for block in self.blocks]
        return max(errors) if np.isfinite([size, *errors]).all() else np.inf


def _has_high_fill_in(parts: tuple[WeightedOperator, ...], size: int) -> bool:
    """Whether steps through the sparse matrices lead from one unknown to ever more of them.

    A mesh grows slowly and has small separators; a random pattern has none, so its factor
    is nearly full. A few long rows or columns also spread fast, but cause little fill, so
    the steps avoid them.
    """
    sparse = [part for part in parts if part.is_sparse_matrix]
    stored = sum(part.operator.entries for part in sparse)
    if stored <= sum(part.operator.entries for part in parts if part.is_dense):
        return False
    matrices = [part.matrix for part in sparse if part.matrix.nnz > part.rows]
    if all(_widest_row(matrix) < size / 500 for matrix in matrices):
        return False  # A narrow band, which spares the passes below.
    counts = sum(np.bincount(matrix.indices, minlength=size) for matrix in matrices)
    columns = np.asarray(counts) < max(size, *(m.shape[0] for m in matrices)) / 10
    short_rows = [np.diff(matrix.indptr) < size / 10 for matrix in matrices]
    reached, count = np.zeros(size), 0
    marks = np.random.default_rng(0).random(size)  # Equal marks could cancel.
    for matrix in matrices:
        starts = matrix.indices[matrix.nnz // 2 :][:4]
        reached[starts] = marks[starts]
    enough = min(size / 2, 50_000)
    while 1.9 * count <= (grown := int(np.count_nonzero(reached))) < enough:
        pairs, count = zip(matrices, short_rows, strict=True), grown
        with np.errstate(all="ignore"):
            spread = sum(m.T @ (rows * (m @ (columns * reached))) for m, rows in pairs)
        reached = np.where(spread != 0, marks, reached)
    return grown >= enough


def _widest_row(matrix: Sparse) -> int:
    """The most that a row's first and last stored columns differ."""
    filled = np.diff(matrix.indptr) > 0
    firsts, lasts = matrix.indptr[:-1][filled], matrix.indptr[1:][filled] - 1
    return int(abs(matrix.indices[lasts] - matrix.indices[firsts]).max())
