"""A model's losses as limits ‖Ax − b‖ ≤ t on each group, whose radii t have a price.

The groups of a "max" share one t. Costs are halved and scaled, as the terms' are in a `Subproblem`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront.losses import Loss, huber
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Limit, Model, RightHandSide


@dataclass(frozen=True, eq=False)
class Priced:
    """One loss term in a subproblem. A group costs `weights` times the loss of its length."""

    number: int
    loss: Loss
    """With the groups in the order of the rows."""
    limits: slice
    rows: slice
    weights: Array
    kinks: Array | None
    """For Huber's loss, the length at which each group's cost turns linear."""

    @cached_property
    def prices(self) -> Array:
        """The slope of each group's cost, which its multipliers cannot exceed."""
        return self.weights if self.kinks is None else 2 * self.weights * self.kinks

    @cached_property
    def series(self) -> Array:
        return 0 * self.weights if self.kinks is None else 0.5 / self.weights

    @property
    def is_piecewise(self) -> bool:
        """Whether each row has a cost of its own, which is piecewise linear or quadratic."""
        return self.loss.groups is None and self.loss.kind != "max"

    def lengths(self, values: Array) -> Array:
        """From a value for each row of the program."""
        return self.loss.lengths(values[self.rows])

    def by_row(self, values: Array) -> Array:
        return values if self.loss.groups is None else values[self.loss.groups]

    def cost(self, residuals: Array) -> float:
        lengths = self.lengths(residuals)
        if self.loss.kind == "max":
            return float((self.weights * lengths).max())
        return dot(self.weights, lengths if self.kinks is None else huber(lengths, self.kinks))

    def overprice(self, y: Array) -> float:
        """The dual norm of its multipliers, which are feasible up to 1."""
        shares = self.lengths(y) / self.prices
        return float(shares.sum() if self.loss.kind == "max" else shares.max())


class Epigraph:
    """Its program has the squared terms, and a limit for each loss that has rows."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.squared = [k for k, term in enumerate(model.terms) if not term.loss]
        self._kept: dict[int, Array | slice] = {}
        entries = [(limit, None) for limit in model.limits] + [
            (self._limit(k, term), k) for k, term in enumerate(model.terms) if term.has_loss
        ]
        entries.sort(key=lambda entry: entry[0].labels is not None)
        self.owners = [owner for _, owner in entries]
        """For each of the program's limits, the number of its term, or None for a true limit."""
        terms, limits = (model.terms[k] for k in self.squared), (limit for limit, _ in entries)
        self.program = Program(replace(model, terms=tuple(terms), limits=tuple(limits)))

    def subproblem(self, rhs: RightHandSide) -> Subproblem:
        """The data, with each loss's limits at a radius of zero. `weighted` completes it."""
        program, given, sides = self.program, iter(rhs.limits), []
        for limit, owner in zip(program.model.limits, self.owners, strict=True):
            b = None if owner is None else rhs.terms[owner]
            b = None if owner is None or b is None else b[self._kept[owner]]
            if owner is None:
                sides.append(next(given))
            elif limit.labels is None:
                sides.append((np.zeros(1) if b is None else b,) * 2)
            else:
                sides.append((np.zeros(1), b))
        own = RightHandSide(tuple(rhs.terms[k] for k in self.squared), rhs.constraints, (*sides,))
        data = program.subproblem(own, np.zeros(0), 1.0)
        data.target[0, program.linear] = np.where(program.is_loss[program.linear], data.lower, 0.0)
        return data

    def weighted(
        self, data: Subproblem, weights: Array, unit: float
    ) -> tuple[Subproblem, list[Priced]]:
        """In which a cost of 1 is 2 × `unit` of the caller's."""
        program, count = self.program, data.lower.size
        variance, own_unit = program.variances(weights[self.squared])
        lower, upper, radius = data.lower.copy(), data.upper.copy(), data.radius.copy()
        series, priced = np.full(radius.size, -1.0), []
        for number, (owner, own) in enumerate(zip(self.owners, program.limits, strict=True)):
            balls = slice(max(own.start - count, 0), max(own.stop - count, 0))
            if owner is not None and weights[owner]:
                priced.append(term := self._priced(number, owner, weights[owner] / (2 * unit)))
                series[balls] = -1.0 if term.loss.kind == "max" else term.series
            elif owner is not None:
                lower[own], upper[own], radius[balls] = -math.inf, math.inf, math.inf
        sub = Subproblem(
            program, variance * (unit / own_unit), unit, data.target, lower, upper, radius, series
        )
        return sub.with_equalities(), priced

    def costs(self, residuals: Array) -> Array:
        """Each term's, from the residuals of the program's rows."""
        program, costs = self.program, np.zeros(len(self.model.terms))
        misses = residuals / program.row_scales
        for number, term, rows in zip(
            self.squared, program.model.terms, program.parts, strict=False
        ):
            costs[number] = dot(misses[rows], term.weigh(misses[rows]))
        for number, owner in enumerate(self.owners):
            if owner is not None:
                part, own = (
                    program.model.limits[number].part,
                    misses[program.rows_of(program.limits[number])],
                )
                own[program.orders[number]] = own.copy()
                costs[owner] = part.loss.cost(own, part.row_weights) if part.loss else 0.0
        return costs

    def multipliers(self, y: Array) -> tuple[Array | None, ...]:
        """Of the model's own constraints."""
        owners = [None] * len(self.model.constraints) + self.owners
        pairs = zip(self.program.multipliers(y), owners, strict=True)
        return tuple(z for z, owner in pairs if owner is None)

    def _limit(self, number: int, term: WeightedOperator) -> Limit:
        """Without the rows of weight 0."""
        assert term.loss is not None
        loss, weights, self._kept[number] = term.loss, term.row_weights, slice(None)
        labels = loss.labels(term.rows)
        if weights is not None and not weights.all():
            self._kept[number] = kept = np.flatnonzero(weights)
            labels = np.unique(labels[kept], return_inverse=True)[1]
            term = replace(term, operator=Matrix(term.matrix[kept]), row_weights=weights[kept])
        if labels.max() + 1 == labels.size:
            labels, loss = np.arange(labels.size), replace(loss, groups=None)
        else:
            loss = replace(loss, groups=labels)
        is_linear = loss.kind == "max" and loss.groups is None
        return Limit(
            replace(term, loss=loss, reports_multipliers=False), None if is_linear else labels
        )

    def _priced(self, number: int, owner: int, weight: float) -> Priced:
        program = self.program
        part, own = program.model.limits[number].part, program.limits[number]
        assert part.loss is not None
        loss, rows, order = part.loss, program.rows_of(own), program.orders[number]
        shares = loss.group_weights(part.row_weights)
        stored = replace(loss, groups=None if loss.groups is None else loss.labels(0)[order])
        scales = np.asarray(stored.group_weights(program.row_scales[rows]))
        weights = weight / scales if shares is None else weight * shares / scales
        if loss.kind == "huber":
            return Priced(owner, stored, own, rows, weights / scales, loss.scale * scales)
        return Priced(owner, stored, own, rows, weights, None)
