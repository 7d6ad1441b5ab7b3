"""The rows that count at given weights, stacked and scaled by powers of two."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.extended import Pair, product, two_product
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.direct import scaling

_LEAST_EXPONENT = -800
"""A weight further below the largest than this would underflow in products."""
_VAST = 33
"""Weights further apart than 2 to this power, 1e10, may be within `tol` of their limit."""
_CONFLICT = 1e-10
"""Redundant constraints may disagree this much, relative to their right-hand sides."""


@dataclass(frozen=True)
class Level:
    """Terms that are minimised together: rows `start` to `stop`, weighing weights × 2^exponent."""

    start: int
    stop: int
    weights: Pair
    exponent: int
    light: float
    """A weight that is typical of the lightest term."""
    is_main: bool
    """Whether these terms have the finite weights, to which the multipliers belong."""


class StackedRows:
    """Constraints first, then the terms level by level. The user's x is 2^column_exponents × ours.

    The `heavy` terms get a level of their own, as if their finite weights were infinite.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        dense: bool,
        balance: bool = True,
        heavy: tuple[int, ...] = (),
    ) -> None:
        self.model = model
        self.constraint_rows = sum(part.rows for part in model.constraints)
        levels = weights.lexicographic_levels()
        has_finite = any(0 < value < np.inf for value in weights.values)
        main = int(has_finite and np.inf in weights.values)
        if heavy:
            is_heavy = np.isin(np.arange(len(model.terms)), heavy)
            levels[main : main + 1] = levels[main] * is_heavy, levels[main] * ~is_heavy
        groups = [
            [(int(index), level[index]) for index in np.flatnonzero(level)] for level in levels
        ]
        self._terms = [index for group in groups for index, _ in group]
        parts = [*model.constraints, *(model.terms[index] for index in self._terms)]
        self._counted = [_counted_rows(part) for part in parts]
        self._lengths = [
            part.rows if isinstance(rows, slice) else rows.size
            for part, rows in zip(parts, self._counted, strict=True)
        ]
        self._ends = np.cumsum([0, *self._lengths])
        stack = _stacked(parts, self._counted, model.size, dense)
        if balance:
            self.row_exponents, self.column_exponents = scaling.balancing_exponents(stack)
        else:
            self.row_exponents = np.zeros(stack.shape[0], dtype=np.int32)
            self.column_exponents = scaling.column_exponents(stack)
        self.matrix = scaling.scaled(stack, self.row_exponents, self.column_exponents)

        self.levels: list[Level] = []
        self.log_weights: dict[int, float] = {}
        """For each term of finite weight, the mean of log₂ of its scaled rows' weights."""
        first = len(model.constraints)
        for number, group in enumerate(groups):
            if self._ends[first + len(group)] > self._ends[first]:
                self.levels.append(self._level(first, group, main <= number <= main + bool(heavy)))
            first += len(group)

    @property
    def nbytes(self) -> int:
        dense = isinstance(self.matrix, np.ndarray)
        return int((8 if dense else 12) * self.matrix.size + 20 * self.matrix.shape[0])

    @property
    def curvature(self) -> Array:
        """The diagonal that makes the user's ‖x‖² from our variables, up to a factor."""
        exponents = 2 * (self.column_exponents - self.column_exponents.max())
        return np.ldexp(1.0, np.maximum(exponents, _LEAST_EXPONENT))

    def heavy_terms(self) -> tuple[int, ...]:
        """The terms above the widest gap between finite weights, if that gap is vast."""
        terms = sorted(self.log_weights, key=self.log_weights.__getitem__)
        gaps = np.diff([self.log_weights[term] for term in terms])
        return tuple(terms[gaps.argmax() + 1 :]) if gaps.size and gaps.max() > _VAST else ()

    def constraint_level(self) -> Level:
        """The constraints as a term, whose minimum says whether they can all hold."""
        return Level(0, self.constraint_rows, Pair.of(np.ones(self.constraint_rows)), 0, 1.0, False)

    def target(self, rhs: RightHandSide) -> tuple[Array, int]:
        """The right-hand sides, scaled as the rows and then divided by 2^exponent."""
        given = [*rhs.constraints, *(rhs.terms[index] for index in self._terms)]
        pieces = [
            np.zeros(length) if values is None else values[rows]
            for values, rows, length in zip(given, self._counted, self._lengths, strict=True)
        ]
        return normalised(np.concatenate([np.zeros(0), *pieces]), self.row_exponents)

    def by_constraint(self, values: Array) -> tuple[Array, ...]:
        ends = self._ends[: len(self.model.constraints) + 1]
        return tuple(np.split(values, ends[1:])[:-1])

    def costs(self, rhs: RightHandSide, target: Array, exponent: int, x: Pair) -> Array:
        """Each term's cost, from an x with more digits than a heavy term's misfit cancels."""
        misfit = (product(self.matrix, x) + -target).high
        misfit = np.ldexp(misfit, exponent - self.row_exponents)
        costs = np.zeros(len(self.model.terms))
        for index, term in enumerate(self.model.terms):
            if index in self._terms:
                place = len(self.model.constraints) + self._terms.index(index)
                rows = np.zeros(term.rows)
                rows[self._counted[place]] = misfit[self._ends[place] : self._ends[place + 1]]
            else:
                unscaled = np.ldexp(x.high, self.column_exponents + exponent)
                rows = term.misfit(unscaled, rhs.terms[index])
            costs[index] = rows @ term.weigh(rows)
        return costs

    def violated(self, target: Array, x: Pair) -> Array:
        """A mask of the constraint rows that x misses by more than rounding explains.

        Least squares spreads rounding errors over rows that share variables, so each such group
        is judged by its own largest numbers.
        """
        count = self.constraint_rows
        matrix = self.matrix[:count]
        misses = np.abs((product(matrix, x) + -target[:count]).high)
        allowed = _CONFLICT * np.abs(target[:count]) + 1e-14 * (abs(matrix) @ np.abs(x.high))
        if (misses <= allowed).all():
            return np.zeros(count, dtype=bool)
        from scipy.sparse.csgraph import connected_components

        links = sp.csr_array(matrix != 0)
        graph = sp.block_array([[None, links], [links.T, None]])
        groups = connected_components(graph, directed=False)[1][:count]
        worst, limit = np.zeros((2, groups.max() + 1))
        np.maximum.at(worst, groups, misses)
        np.maximum.at(limit, groups, allowed + 1e-24 * np.abs(target[:count]).max())
        return np.asarray((worst > limit)[groups] & (misses > 1e-7 * worst[groups]))

    def _level(self, first: int, group: list[tuple[int, float]], is_main: bool) -> Level:
        pieces, exponents = [], []
        for place, (index, weight) in enumerate(group, first):
            given = self.model.terms[index].row_weights
            fraction, exponent = np.frexp(weight)
            shift = exponent - 2 * self.row_exponents[self._ends[place] : self._ends[place + 1]]
            if given is None:
                pieces.append(Pair.of(np.full(shift.size, fraction)))
            else:
                fractions, more = np.frexp(given[self._counted[place]].astype(float))
                pieces.append(Pair(*two_product(fractions, fraction)))
                shift = shift + more
            exponents.append(shift)
            if is_main and shift.size:
                self.log_weights[index] = shift.sum() / shift.size
        largest = int(max(shift.max() for shift in exponents if shift.size)) - 1
        pieces = [
            piece.shifted(np.maximum(shift - largest, _LEAST_EXPONENT))
            for piece, shift in zip(pieces, exponents, strict=True)
            if shift.size
        ]
        light = min(np.partition(p.high, p.high.size // 10)[p.high.size // 10] for p in pieces)
        start, stop = self._ends[first], self._ends[first + len(group)]
        return Level(int(start), int(stop), Pair.joined(*pieces), largest, light, is_main)


def normalised(values: Array, exponents: Array) -> tuple[Array, int]:
    """values × 2^exponents, as numbers below 1 and the power of two to multiply them by."""
    sizes = (np.frexp(values)[1] + exponents)[values != 0]
    largest = int(sizes.max()) if sizes.size else 0
    return np.ldexp(values, exponents - largest), largest


def _counted_rows(part: WeightedOperator) -> Array | slice:
    weights = part.row_weights
    return slice(None) if weights is None or weights.all() else np.flatnonzero(weights)


def _stacked(
    parts: list[WeightedOperator], counted: list[Array | slice], size: int, dense: bool
) -> Array | Sparse:
    if not parts:
        return np.zeros((0, size)) if dense else sp.csr_array((0, size))
    blocks = []
    for part, rows in zip(parts, counted, strict=True):
        block = part.dense() if dense else part.matrix
        blocks.append(block if isinstance(rows, slice) else block[rows])
    if len(blocks) == 1:
        return blocks[0]
    return np.vstack(blocks) if dense else sp.vstack(blocks, format="csr")
