"""A model as the splitting sees it: squares that the basis makes diagonal, and blocks."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.losses import Loss
from lsqfront.ops import GridDifferences, Identity, Scaled
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.splitting.basis import Basis, Rows, inner, rms
from lsqfront_server.engine.convex.splitting.blocks import Block, DifferenceBlock, RowBlock
from lsqfront_server.engine.convex.splitting.proximal import Ball, Interval, Peak, Sum
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide


class Square(NamedTuple):
    """A term ‖Kx − b‖² that stays in the x-step."""

    rows: Rows
    term: int
    target: Array | None

    def misfit(self, x: Array) -> Array:
        image = self.rows.apply(x)
        if self.target is not None:
            image -= self.target
        return image


class Split(NamedTuple):
    squares: list[Square]
    blocks: list[Block]
    bounds: tuple[Array, Array] | None
    """With equal sides where an equality fixes an unknown. Their block is the last."""
    constraints: list[RowBlock | None]
    """For each of the model's equalities and then its limits; None where the bounds hold it."""

    @property
    def parts(self) -> list[Square | Block]:
        return [*self.squares, *self.blocks]

    @property
    def is_denoising(self) -> bool:
        """Whether the only data that have a cost are those of a square on all of x."""
        fits = [square.rows.is_identity for square in self.squares if square.target is not None]
        losses = (b for b in self.blocks if isinstance(b, RowBlock) and not b.is_constraint)
        return fits == [True] and all(block.target is None for block in losses)

    def first_guess(self, basis: Basis) -> Array:
        """The first data themselves if they look like x, or else a fit to them in two steps."""
        blocks = (block for block in self.blocks if isinstance(block, RowBlock))
        squares = ((square.rows, square.target, None) for square in self.squares)
        for rows, target, weights in chain(squares, ((b.rows, *b.data()) for b in blocks)):
            if target is None or not target.any() or not (weights is None or weights.any()):
                continue
            if not rows.likeness:
                return _descended(rows, target, 1.0 if weights is None else weights)
            if weights is not None:
                target = np.where(weights, target, target.mean(where=weights != 0))
            return basis.inward(target / rows.likeness)
        return np.zeros(basis.shape)


class Form:
    def __init__(self, model: Model) -> None:
        self.model, self.basis = model, Basis(model)
        self._rows: dict[WeightedOperator, Rows] = {}
        self._identity = Rows(self.basis, WeightedOperator("bounds", Identity(model.size)))
        self._members = [_members(self.basis, term) for term in model.terms]

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._rows.values())

    def split(self, rhs: RightHandSide, used: Array) -> Split:
        """New blocks, for the terms in use and all constraints."""
        model, squares = self.model, []
        blocks: list[Block] = []
        for index in np.flatnonzero(used).tolist():
            term, target = model.terms[index], rhs.terms[index]
            if (spread := self._on_all_unknowns(term, target)) is not None:
                term, target = spread
            rows = self._rows_of(term) if spread is None else Rows(self.basis, term)
            loss, weights = term.loss, term.row_weights
            if loss is None and weights is None and rows.is_exact:
                squares.append(Square(rows, index, target))
            elif loss and self._members[index] and rows.is_differences and target is None:
                blocks.append(DifferenceBlock(rows, index, loss, self._members[index]))
            elif loss and loss.kind == "max":
                blocks.append(RowBlock(rows, index, Peak(loss, term.rows, weights), target))
            else:
                blocks.append(RowBlock(rows, index, Sum(loss, term.rows, weights), target))
        constraints: list[RowBlock | None] = []
        bounds = model.bounds
        for part, side in zip(model.constraints, rhs.constraints, strict=True):
            values = np.zeros(part.rows) if side is None else side
            if _picks_unknowns(part) and part.matrix.nnz == part.rows:
                bounds = _fixed(bounds, part, values)
                constraints.append(None)
            else:
                interval = Interval(values, values, part.rows)
                constraints.append(RowBlock(self._rows_of(part), None, interval, None))
        for limit, (first, second) in zip(model.limits, rhs.limits, strict=True):
            rows = self._rows_of(limit.part)
            if limit.labels is None:
                constraints.append(RowBlock(rows, None, Interval(first, second, rows.count), None))
            else:
                centre = None if second is None else np.broadcast_to(second, rows.count)
                constraints.append(RowBlock(rows, None, Ball(limit.labels, first), centre))
        box = bounds and RowBlock(self._identity, None, Interval(*bounds, model.size), None)
        blocks += [block for block in (*constraints, box) if block is not None]
        return Split(squares, [block for block in blocks if block.rows.count], bounds, constraints)

    def cost(self, index: int, x: Array, target: Array | None) -> float:
        """Of one term at a flat x, in double precision."""
        term = self.model.terms[index]
        misfit = self._rows_of(term).apply(self.basis.inward(x))
        if target is not None:
            misfit -= target
        if term.loss is None:
            return dot(misfit, term.weigh(misfit))
        return term.loss.cost(misfit, term.row_weights)

    def multipliers(self, split: Split) -> tuple[Array | None, ...]:
        """Half of each constraint's dual, as for squares; of a norm limit, half of its lengths."""
        model, found = self.model, []
        parts = *model.constraints, *(limit.part for limit in model.limits)
        labels = [None] * len(model.constraints) + [limit.labels for limit in model.limits]
        on_bounds = None
        for part, block, groups in zip(parts, split.constraints, labels, strict=True):
            if not (part.reports_multipliers and part.rows):
                found.append(np.zeros(0) if part.reports_multipliers else None)
            elif block is None:
                on_bounds = split.blocks[-1].sample()[1] if on_bounds is None else on_bounds
                found.append(on_bounds[part.matrix.indices] / part.matrix.data / 2)
                on_bounds[part.matrix.indices] = 0  # Another constraint may fix the same unknowns.
            else:
                halves = block.dual.astype(float) / 2
                found.append(halves if groups is None else Loss("l1", 1, groups).lengths(halves))
        return tuple(found)

    def _rows_of(self, part: WeightedOperator) -> Rows:
        if part not in self._rows:
            self._rows[part] = Rows(self.basis, part)
        return self._rows[part]

    def _on_all_unknowns(
        self, term: WeightedOperator, target: Array | None
    ) -> tuple[WeightedOperator, Array | None] | None:
        """A selection as an identity with rows of weight 0, which every basis makes diagonal."""
        is_plain = term.loss is None or (term.loss.groups is None and term.loss.kind != "max")
        is_identity = isinstance(term.tags.core, Identity) and term.tags.row_scales is None
        if is_identity or not (is_plain and _picks_unknowns(term)):
            return None
        matrix = term.matrix
        if not matrix.nnz or np.ptp(matrix.data):
            return None
        scale = float(matrix.data[0])
        spread = (matrix / scale).T
        identity = Scaled(Identity(self.model.size), scale)
        term = replace(term, operator=identity, row_weights=spread @ term.weight_diagonal())
        return term, None if target is None else spread @ target


def _descended(rows: Rows, target: Array, weights: Array | float) -> Array:
    """The best constant, and a step of steepest descent from there."""
    x, direction = np.zeros(rows.basis.shape), np.ones(rows.basis.shape)
    for _ in range(2):
        image = rows.apply(direction)
        if rms(image * weights) > 1e-10 * rows.gain * rms(direction):  # K may ignore constants.
            length = inner(image * weights, target) / inner(image * weights, image)
            x, target = x + length * direction, target - length * image
        direction = rows.adjoint(target * weights)
    return x


def _picks_unknowns(part: WeightedOperator) -> bool:
    """Whether each row has at most one unknown, and no two rows have the same."""
    if not part.acts_on_single_unknowns:
        return False
    return bool(part.matrix.data.all() and np.bincount(part.matrix.indices).max(initial=0) <= 1)


def _fixed(
    bounds: tuple[Array, Array] | None, part: WeightedOperator, values: Array
) -> tuple[Array, Array]:
    """The bounds, with both sides equal where the equality fixes an unknown."""
    size, places, values = part.matrix.shape[1], part.matrix.indices, values / part.matrix.data
    lower, upper = (np.full(size, side) for side in bounds or (-np.inf, np.inf))
    if (values < lower[places]).any() or (values > upper[places]).any():
        raise Unsuited(f"{part.name!r} fixes an unknown beyond its limits")
    lower[places] = upper[places] = values
    return lower, upper


def _members(basis: Basis, term: WeightedOperator) -> int:
    """The rows in each group, if `DifferenceBlock` serves the term; otherwise 0."""
    core, loss = basis.on_grid(term.tags.core), term.loss
    if not isinstance(core, GridDifferences) or core.diagonals or not term.rows:
        return 0
    if loss is None or loss.kind == "max" or term.row_weights is not None:
        return 0
    if loss.groups is None:
        return 1
    labels, cells = loss.labels(term.rows).reshape(-1, basis.channels), core.row_cells()
    if all(np.array_equal(column, cells) for column in labels.T):
        return basis.channels * len(basis.axes)
    apart = (np.array_equal(own, basis.channels * cells + k) for k, own in enumerate(labels.T))
    return len(basis.axes) if all(apart) else 0
