"""Lets a structured method work on the cores of its operators, whatever scales they carry.

With A = s·diag(r)·core, the cost λ Σ w (Ax − b)² is λs² Σ wr² (core·x − b/sr)², so the scales
move into the weights and the data. A diagonal or a selection becomes a weighted identity. The
answer goes back with the caller's own costs and multipliers.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array, frozen
from lsqfront.ops import Dynamics, Identity, Outputs
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System


class TaggedMethod(Method):
    """A subclass solves `cores`: the model with no scales, and row weights only where they vary."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        with np.errstate(over="ignore"):
            self._terms = [_Term(term) for term in model.terms]
        constraints = [_constraint(part) for part in model.constraints]
        self._divisors = [divisor for _, divisor in constraints]
        terms, rows = tuple(t.core for t in self._terms), tuple(c for c, _ in constraints)
        is_same = terms + rows == model.parts
        self.cores = model if is_same else replace(model, terms=terms, constraints=rows)
        self._factors = np.array([term.factor for term in self._terms])
        self._data: WeakKeyDictionary[RightHandSide, _Data] = WeakKeyDictionary()

    @abstractmethod
    def cores_at(self, weights: Weights) -> System:
        """`at`, for `cores`."""

    def at(self, weights: Weights) -> System:
        if self.cores is self.model:
            return self.cores_at(weights)
        factors = tuple(self._factors.tolist())
        values = tuple(w * factor for w, factor in zip(weights.values, factors, strict=True))
        pairs = zip(weights.values, values, strict=True)
        if any(0 < w < math.inf and not 1e-300 < v < math.inf and v != w for w, v in pairs):
            raise Unsuited("a weight times the square of its operator's scale leaves float64")
        return _Rescaled(self, self.cores_at(_ScaledWeights(values, weights.vanishing, factors)))

    def rescaled(self, term: int, product: Array) -> Array:
        """A term's AᵀWA x, from that of its core."""
        return product if self._factors[term] == 1 else self._factors[term] * product

    @property
    def nbytes(self) -> int:
        """Of the rescaled weights and data; a subclass adds its own."""
        changed = [t.core.rows for t in self._terms if t.core is not t.given]
        return 8 * sum(changed) * (1 + len(self._data))

    def _data_of(self, rhs: RightHandSide) -> _Data:
        if rhs not in self._data:
            with np.errstate(over="ignore", invalid="ignore"):
                terms = [term.target(b) for term, b in zip(self._terms, rhs.terms, strict=True)]
                pairs = zip(rhs.constraints, self._divisors, strict=True)
                sides = tuple(None if d is None else d / divisor for d, divisor in pairs)
            targets = tuple(target for target, _, _ in terms)
            if not all(side is None or np.isfinite(side).all() for side in targets + sides):
                raise Unsuited("the data over their operator's scale leave float64")
            constants = np.array([constant for _, constant, _ in terms])
            rounding = max((rounding for *_, rounding in terms), default=0.0)
            self._data[rhs] = _Data(RightHandSide(targets, sides), constants, rounding)
        return self._data[rhs]


class _Data(NamedTuple):
    rhs: RightHandSide
    constants: Array
    """The part of each cost that no x changes."""
    rounding: float
    """How far x may have moved, in norm, when the data were rescaled."""


class _Term:
    """A term whose cost is a constant plus `factor` times that of `core`."""

    def __init__(self, given: WeightedOperator) -> None:
        self.given, tags = given, given.tags
        operator, weights = tags.core, given.row_weights
        self._is_selection = given.acts_on_single_unknowns and not isinstance(operator, Identity)
        self.factor = 1.0 if self._is_selection else tags.scale**2
        if self._is_selection:
            operator = Identity(operator.shape[1])
            weights = frozen(given.matrix.power(2).T @ given.weight_diagonal())
        elif tags.row_scales is not None:
            weights = frozen(given.weigh(tags.row_scales**2))
        if weights is not None:
            least, most = (float(weights.min()), float(weights.max())) if weights.size else (1, 1)
            if not most * self.factor < math.inf:
                raise Unsuited(f"the weights of the rows of {given.name!r} leave float64")
            if least == most and most * self.factor > 1e-300:
                self.factor, weights = self.factor * most, None
        is_same = operator is given.operator and weights is given.row_weights
        self.core = given if is_same else WeightedOperator(given.name, operator, weights)

    @cached_property
    def lost_rows(self) -> int:
        """Observed rows that the core lacks, since they are zero or were merged."""
        return _observed(self.given) - _observed(self.core)

    def target(self, b: Array | None) -> tuple[Array | None, float, float]:
        """The core's b, the constant in the cost, and `_Data.rounding`."""
        given, tags = self.given, self.given.tags
        if b is None or self.core.operator is given.operator:
            return b, 0.0, 0.0
        if self._is_selection:
            matrix, total = given.matrix, self.factor * self.core.weight_diagonal()
            target = given.weighted_adjoint(b) / np.where(total > 0, total, np.inf)
            is_used = (matrix != 0).astype(float)
            is_alone = is_used @ (is_used.T @ (given.weight_diagonal() > 0)) == 1
            unreached = np.where(is_alone, 0.0, given.misfit(target, b))
            is_exact = is_alone.all() and _are_powers_of_two(given.weight_diagonal(), matrix.data)
        else:
            scales = tags.scale * (np.ones(1) if tags.row_scales is None else tags.row_scales)
            target, unreached = b / np.where(scales != 0, scales, np.inf), b * (scales == 0)
            is_exact = _are_powers_of_two(scales)
        rounding = 0.0
        if not is_exact and isinstance(self.core.operator, Identity):
            # x is a weighted mean of such data, and may be far smaller than they are.
            weights = self.core.weight_diagonal()
            rounding = 2 * EPS * norm(np.sqrt(weights / (weights.mean() or 1.0)) * target)
        return frozen(target), dot(unreached, given.weigh(unreached)), rounding


@dataclass(frozen=True)
class _ScaledWeights(Weights):
    """Terms that reach a limit together keep the ratios of their scales."""

    factors: tuple[float, ...] = ()

    def lexicographic_levels(self) -> list[Array]:
        at_limit = [v == math.inf or k in self.vanishing for k, v in enumerate(self.values)]
        ratios = np.where(at_limit, self.factors, 1.0)
        return [level * ratios for level in super().lexicographic_levels()]


@dataclass(eq=False)
class _Rescaled(System):
    method: TaggedMethod
    system: System

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, data = self.method, self.method._data_of(rhs)
        answer = self.system.solve(data.rhs, goal)
        if answer.costs is not None:
            with np.errstate(over="ignore"):
                answer.costs = method._factors * answer.costs + data.constants
        if answer.x is not None and data.rounding:
            answer.error += error_within(method.model, data.rounding, answer.x)
        pairs = zip(answer.multipliers, method._divisors, strict=False)
        answer.multipliers = tuple(None if z is None else z / divisor for z, divisor in pairs)
        return answer

    def solve_columns(self, gradients: Array) -> Array:
        return self.system.solve_columns(gradients)

    def residual_dof(self, term: int) -> float | None:
        dof = self.system.residual_dof(term)
        return None if dof is None else dof + self.method._terms[term].lost_rows

    @property
    def rank(self) -> int | None:
        return self.system.rank

    @property
    def nbytes(self) -> int:
        return self.system.nbytes


def _constraint(part: WeightedOperator) -> tuple[WeightedOperator, Array | float]:
    """The core, and what its d and multipliers are divided by.

    Only a trajectory's constraints have structure to gain; others keep their exact d.
    """
    tags = part.tags
    divisor = tags.scale if tags.row_scales is None else tags.scale * tags.row_scales
    has_structure = isinstance(tags.core, Dynamics | Outputs) and np.all(divisor)
    if tags.core is part.operator or not has_structure:
        return part, 1.0
    return replace(part, operator=tags.core), divisor


def _observed(part: WeightedOperator) -> int:
    return part.rows if part.row_weights is None else int(np.count_nonzero(part.row_weights))


def _are_powers_of_two(*arrays: Array) -> bool:
    return all(np.isin(np.abs(np.frexp(values)[0]), (0, 0.5)).all() for values in arrays)
