"""One minimisation within bounds, a guess at the face of the box that holds it, and its answer."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Differences, Dynamics, GridDifferences, Identity, Outputs
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.convex.bounds.columns import ROUNDING, magnitudes
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights

STRUCTURED = (Differences, GridDifferences, Dynamics, Outputs)
"""Operators whose own methods take a further weighted identity term."""


class Infeasible(Exception):  # noqa: N818 - a finding about the problem, not a failure
    """No point within the bounds meets these rows of the constraints."""

    def __init__(self, conflicts: tuple[Array, ...]) -> None:
        super().__init__()
        self.conflicts = conflicts


@dataclass(frozen=True, eq=False)
class Stage:
    """One minimisation within bounds. Every weight is positive and finite."""

    model: Model
    weights: Weights
    rhs: RightHandSide
    lower: Array
    upper: Array
    iterates: dict[str, Array] = field(default_factory=dict)
    """The latest x of each search, for an answer at a limit. They may lie outside the bounds."""

    def step(self, search: str, x: Array) -> None:
        """Counts an iteration that starts from x, or raises `LimitReached`."""
        self.iterates[search] = x
        current().require_step()

    @cached_property
    def fixed(self) -> Array:
        return np.asarray(self.lower == self.upper)

    @cached_property
    def terms(self) -> list[tuple[float, WeightedOperator, Array]]:
        """Each term's weight, part and target."""
        triples = zip(self.weights.values, self.model.terms, self.rhs.terms, strict=True)
        return [(w, term, np.zeros(term.rows) if b is None else b) for w, term, b in triples]

    @cached_property
    def is_structured(self) -> bool:
        """Whether a face is best solved with its operators whole, and a penalty for its bounds."""
        kinds = {type(part.operator) for part in self.model.parts} - {Identity}
        return bool(kinds) and kinds <= set(STRUCTURED) and self.model.size > SMALL

    def clipped(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def sides(self, x: Array) -> Array:
        """−1 where x is at or below its lower bound, 1 likewise for the upper, and else 0."""
        return np.where(x <= self.lower, np.int8(-1), x >= self.upper)

    def gradient(self, misfits: list[Array]) -> Array:
        gradient = np.zeros(self.model.size)
        for (weight, term, _), misfit in zip(self.terms, misfits, strict=True):
            gradient += weight * term.weighted_adjoint(misfit)
        return gradient

    def misfits(self, x: Array) -> list[Array]:
        pairs = zip(self.model.terms, self.rhs.terms, strict=True)
        return [term.misfit(x, target) for term, target in pairs]

    def flushed_to_zero(self, x: Array) -> Array:
        """Refinement leaves a true zero at 1e-30 or so, of either sign. This makes it zero."""
        columns, data = self._scales
        size = np.abs(x)
        is_negligible = size < 1e-20 * max(size.max(), data / (columns.max() or math.inf))
        if x[is_negligible].any():
            is_negligible &= columns * size <= 1e-26 * max(data, norm(columns * x))
            return np.where(is_negligible, 0.0, x)
        return x

    @cached_property
    def _scales(self) -> tuple[Array, float]:
        """The size of each weighted column, and of the weighted targets."""
        columns, data = np.zeros(self.model.size), 0.0
        for weight, term, target in self.terms:
            roots = math.sqrt(weight) * np.sqrt(term.weight_diagonal())
            columns += magnitudes(term).adjoint(roots)
            data += norm(roots * target)
        return columns, data

    def is_flat(self, one: Array, other: Array) -> bool:
        """Whether two points differ only in directions that no term or constraint sees."""
        change = one - other
        scale = 1e-7 * np.abs(change) + ROUNDING * np.abs(one)
        return all(
            norm(part.weigh(part.operator.apply(change)))
            <= norm(part.weigh(magnitudes(part).apply(scale)))
            for part in self.model.parts
        )


@dataclass(frozen=True, eq=False)
class Guess:
    """A face to try. `sides` is as in `Stage.sides`."""

    sides: Array
    x: Array | None = None
    """A point within the bounds that is nearly optimal."""


@dataclass(frozen=True, eq=False)
class Optimum:
    """The minimisers are the points within the bounds that differ from `x` only in flat directions
    and agree with it where `strictly_active`.
    """

    x: Array
    error: float
    strictly_active: Array
    multipliers: list[Array]
    is_least_norm: bool
    """If so, `x` is within the bounds; if not, it may lie outside them."""
    faces: int
