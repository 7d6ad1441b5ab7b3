"""Leaves the methods for losses only finite weights, and only those at which x has changed.

At the weights 0 and inf the terms are minimised in levels. A level of squares, or one whose costs
can all be zero, becomes equalities for the next. Any other is given a far larger weight.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.convex.driver import ConvexDriver
from lsqfront_server.engine.convex.losses.outliers import Winsorised
from lsqfront_server.engine.convex.losses.plateaus import Plateaus
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method

MET = 1e-11
"""A residual this far below the sizes that make it up is zero."""
LATER_SHARES = 1e-4, 1e-6
"""Of an earlier level's cost, what the later one is given: small enough to leave that at its
minimum, and large enough to be resolved."""
TIGHTEST = 1e-14
UNRESOLVED = "The term that comes second at this limit could not be resolved."


class _Call(NamedTuple):
    many: bool
    forced: str | None
    ends_in_zero: bool
    """Whether the last level has the weight 0, so that it only breaks ties."""


class LossDriver(ConvexDriver):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._is_loss = np.array([term.has_loss for term in model.terms])
        self._plateaus: dict[RightHandSide, Plateaus] = {}
        self._winsorised: dict[RightHandSide, Winsorised] = {}
        self._holding: dict[tuple[int, ...], LossDriver] = {}

    @cached_property
    def squared(self) -> ConvexDriver:
        """For the same operators, with every cost a square."""
        terms = tuple(replace(term, loss=None) if term.loss else term for term in self.model.terms)
        return ConvexDriver(replace(self.model, terms=terms, symbolic={}))

    @property
    def nbytes(self) -> int:
        held = [
            *self._plateaus.values(),
            *self._winsorised.values(),
            *self._holding.values(),
            vars(self).get("squared"),
        ]
        return super().nbytes + sum(each.nbytes for each in held if each)

    def forget(self, rhs: RightHandSide) -> None:
        super().forget(rhs)
        self._plateaus.pop(rhs, None)
        if (nearer := self._winsorised.pop(rhs, None)) and nearer.rows:
            self.forget(nearer.rhs)
        if "squared" in vars(self):
            self.squared.forget(rhs)

    def solve(
        self,
        weights: Weights,
        rhs: RightHandSide,
        goal: Goal,
        many: bool = False,
        forced: str | None = None,
    ) -> Answer:
        self.plan(many, forced)  # Which refuses a method that takes no losses.
        levels, call = weights.lexicographic_levels(), _Call(many, forced, bool(weights.vanishing))
        goal = replace(goal, needs_x=True)
        if rhs not in self._winsorised:
            self._winsorised[rhs] = Winsorised(self.model, rhs)
        if (nearer := self._winsorised[rhs]).rows:
            answer = self._by_levels(levels, nearer.rhs, goal, call)
            if restored := nearer.restored(answer):
                return restored
        return self._by_levels(levels, rhs, goal, call)

    def _build(self, name: str) -> Method:
        if name == "interior-point":
            from lsqfront_server.engine.convex.losses.method import LossInteriorPoint

            return LossInteriorPoint(self.model, self._conflicts)
        if name == "knots":
            from lsqfront_server.engine.convex.losses.knots import Knots

            return Knots(self.model)
        if name == "move-blocking":
            from lsqfront_server.engine.convex.losses.blocking import MoveBlocking

            return MoveBlocking(self.model)
        return super()._build(name)

    def _conflicts(self, rhs: RightHandSide) -> Answer | None:
        if not (self.model.constraints or self.model.limits):
            return None
        answer = self.squared.solve(Weights((1.0,) * len(rhs.terms)), rhs, Goal(1e-4))
        return None if answer.conflicts is None else answer

    def _by_levels(
        self, levels: list[Array], rhs: RightHandSide, goal: Goal, call: _Call
    ) -> Answer:
        has_loss = [bool(level[self._is_loss].any()) for level in levels]
        if not any(has_loss):
            return self._by_squares(levels, rhs, goal)
        if len(levels) == 1:
            return self._at(levels[0], rhs, goal, call)
        first, *later = levels
        used, is_last_loss = tuple(np.flatnonzero(first).tolist()), not any(has_loss[1:])
        found = self._by_squares(levels if is_last_loss else [first], rhs, goal)
        is_solved = found.x is not None and goal.accepts(found)
        if found.conflicts is not None or not (is_solved or has_loss[0]):
            return found
        images = [self._image(k, rhs, np.asarray(found.x)) for k in used if is_solved]
        if has_loss[0] and not (is_solved and all(is_met for _, is_met in images)):
            found, is_last_loss = self._at(first, rhs, goal, call), False
            if found.conflicts is not None or not goal.accepts(found):
                return found
            if first @ np.asarray(found.costs):
                return self._outweighed(found, levels, rhs, goal, call)
            images = [self._image(k, rhs, np.asarray(found.x)) for k in used]
        costs = np.array(found.costs)
        costs[[k for k, (_, is_met) in zip(used, images, strict=True) if is_met]] = 0.0
        is_diagonal = any(self.model.terms[k].ridge_weight for k in used)
        if is_last_loss or is_diagonal or found.rank == self.model.size:
            return replace(found, costs=costs)
        sides = (*rhs.constraints, *(image for image, _ in images))
        driver, held = self._held(used), replace(rhs, constraints=sides)
        answer = driver._by_levels(later, held, goal, call)
        driver.forget(held)
        if answer.conflicts is not None:
            return replace(found, error=math.inf, message=UNRESOLVED)
        own = len(self.model.constraints)
        return replace(
            answer,
            costs=None if answer.costs is None else np.where(first, costs, answer.costs),
            multipliers=answer.multipliers[:own] + answer.multipliers[own + len(used) :],
        )

    def _at(self, weights: Array, rhs: RightHandSide, goal: Goal, call: _Call) -> Answer:
        plateaus = self._plateaus.setdefault(rhs, Plateaus())
        if (known := plateaus.answer(weights, goal)) and call.forced in (None, known.method):
            return known
        answer = super().solve(Weights(tuple(weights.tolist())), rhs, goal, call.many, call.forced)
        if answer.x is not None and answer.costs is None:
            answer.costs = self.model.costs(rhs, answer.x)
        if answer.x is not None and answer.conflicts is None and goal.accepts(answer):
            plateaus.add(weights, answer)
        return answer

    def _by_squares(self, levels: list[Array], rhs: RightHandSide, goal: Goal) -> Answer:
        """With the true costs. Up to three levels are the weights inf, finite and 0."""
        values = levels[len(levels) > 1].copy() if levels else np.zeros(len(rhs.terms))
        if len(levels) > 1:
            values[levels[0] > 0] = math.inf
        vanishing = frozenset(np.flatnonzero(levels[2]).tolist() if len(levels) > 2 else ())
        if len(levels) == 2 and len(set(levels[0][levels[0] > 0])) > 1:
            values, vanishing = levels[0], frozenset(np.flatnonzero(levels[1]).tolist())
        answer = self.squared.solve(Weights(tuple(values.tolist()), vanishing), rhs, goal)
        costs = None if answer.x is None else self.model.costs(rhs, answer.x)
        return replace(answer, costs=costs, cost_errors=None)

    def _image(self, number: int, rhs: RightHandSide, x: Array) -> tuple[Array, bool]:
        """Ax in the rows that count, or else b, and True, where that is as good."""
        term, b = self.model.terms[number], rhs.terms[number]
        kept = slice(None) if term.row_weights is None else np.flatnonzero(term.row_weights)
        image = term.operator.apply(x)[kept]
        b = np.zeros(image.size) if b is None else b[kept]
        probe = np.random.default_rng(0).standard_normal(x.size) * np.abs(x).max()
        size = max(np.abs(term.operator.apply(probe)).max(initial=0.0), np.abs(b).max(initial=0.0))
        is_met = bool(np.abs(image - b).max(initial=0.0) <= MET * size)
        return b if is_met else image, is_met

    def _held(self, numbers: tuple[int, ...]) -> LossDriver:
        if numbers not in self._holding:
            held = []
            for term in (self.model.terms[number] for number in numbers):
                operator, weights = term.operator, term.row_weights
                if weights is not None and not weights.all():
                    operator = Matrix(term.matrix[np.flatnonzero(weights)])
                held.append(WeightedOperator(term.name, operator, reports_multipliers=False))
            constraints = (*self.model.constraints, *held)
            model = replace(self.model, constraints=constraints, symbolic={})
            self._holding[numbers] = LossDriver(model)
        return self._holding[numbers]

    def _outweighed(
        self, alone: Answer, levels: list[Array], rhs: RightHandSide, goal: Goal, call: _Call
    ) -> Answer:
        """From the answer to the first level alone."""
        first, second, *rest = levels
        least, later = (float(level @ np.asarray(alone.costs)) for level in (first, second))
        for share in LATER_SHARES if later else ():
            tight = replace(goal, tol=max(share * goal.tol, TIGHTEST), first_order_tol=0.0)
            weights = first + second * (share * least / later)
            answer = self._by_levels([weights, *rest], rhs, tight, call)
            if answer.costs is None or answer.conflicts is not None:
                break
            excess = first @ answer.costs / least - 1 + alone.error
            is_tie_break = call.ends_in_zero and not rest and answer.error < share
            if (error := max(excess, EPS if is_tie_break else answer.error / share)) <= goal.tol:
                return replace(answer, error=error, multipliers=(), message="")
        return replace(alone, error=math.inf, message=UNRESOLVED) if later else alone


def driver_of(model: Model) -> ConvexDriver:
    return LossDriver(model) if model.has_losses else ConvexDriver(model)
