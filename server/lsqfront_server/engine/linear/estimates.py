"""Estimates the relative errors of an answer's costs and multipliers.

`tol` bounds the error in x alone. A residual or multiplier that is small beside the numbers that
it is computed from magnifies that error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import (
    constraint_products_of,
    may_overflow,
    products_of,
    weighted_gradient,
)
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer
from lsqfront_server.engine.sweep.driver import POLISH_UP_TO

PROMISED, SOUGHT_WHEN_SMALL = 1e4, 100.0
"""Multiples of `tol`. The estimates assume the worst direction for the error in x, and ordinary
sweeps over six decades come near the first. A small problem can afford the second."""
TIGHTEST = 1e-12
"""Iterations in float64 seldom bring x closer than this."""
ROUNDING = 64 * EPS
"""A number this far below those that cancel in it is zero to rounding."""
GAIN_SPREAD = 8.0
"""An error in x may meet a gain this far above a term's usual one."""
CONIC = ("interior-point", "piqp", "clarabel", "ldl")
"""These refine costs and multipliers along with x, in extended precision."""
EXACT_COSTS = ("dct", "riccati")
"""These methods find each residual by itself, and not as a difference."""
CHECKED_MULTIPLIERS = ("multigrid", "riccati")
"""These count the error of the multipliers in that of the answer."""
DUAL = ("lanczos",)
"""These bound the error in x by that of the fit's residual, over the root of the penalty."""


@dataclass(frozen=True)
class Errors:
    """For each term's cost and then each constraint's multipliers."""

    relative: Array
    """Zero where more work would gain nothing of use."""
    is_zero: Array
    """Whether the value itself is zero to rounding, so that it has no relative error."""

    @property
    def worst(self) -> float:
        return float(self.relative.max(initial=0.0))


@dataclass(frozen=True)
class Estimator:
    """For one method's answers at one set of weights."""

    model: Model
    weights: Weights
    tol: float
    method: str = ""
    iterates: bool = False
    needs_multipliers: bool = False

    @property
    def is_small(self) -> bool:
        return self.model.size <= POLISH_UP_TO

    @property
    def sought(self) -> float:
        """The relative error that a cost or multiplier is refined to."""
        return (SOUGHT_WHEN_SMALL if self.is_small else PROMISED) * max(self.tol, TIGHTEST)

    @may_overflow
    def errors(
        self,
        answer: Answer,
        model: Model,
        rhs: RightHandSide | None,
        previous: Answer | None = None,
    ) -> Errors:
        """With `previous`, the answer is a correction to that one, and `model` is shifted so.

        Without `rhs`, x may have many columns, and nothing is multiplied.
        """
        costs = self._of_costs(answer, rhs, previous)
        count = len(model.constraints)
        multipliers = Errors(np.zeros(count), np.zeros(count, bool))
        if (
            rhs is not None
            and self.needs_multipliers
            and self.method not in CHECKED_MULTIPLIERS
            and sum(z is not None for z in answer.multipliers) == count
            # Where every term is met, the multipliers are zero.
            and not costs.is_zero[self.weights.array > 0].all()
        ):
            multipliers = self._of_multipliers(answer, model, rhs, previous)
        return Errors(
            np.concatenate([costs.relative, multipliers.relative]),
            np.concatenate([costs.is_zero, multipliers.is_zero]),
        )

    def _of_costs(
        self, answer: Answer, rhs: RightHandSide | None, previous: Answer | None
    ) -> Errors:
        weights, costs = self.weights, np.asarray(answer.costs)
        if self.method in EXACT_COSTS:
            return Errors(np.zeros(costs.size), np.zeros(costs.size, bool))
        size = norm(np.asarray(answer.x).ravel("K"))
        scales = size * self._gains
        roots, bounds = np.sqrt(costs), answer.error * scales
        errors = self._from_bounds(roots, bounds)
        if previous is not None:
            scales = norm(np.asarray(previous.x)) * self._gains
            errors = np.fmin(errors, np.abs(np.asarray(previous.costs) / costs - 1))
        elif rhs and (errors > self.sought).any() and answer.error > ROUNDING:
            in_energy = self._energy_bounds(np.asarray(answer.x), answer.error * size, rhs)
            bounds = np.fmin(bounds, in_energy + EPS * scales)
            errors = self._from_bounds(roots, bounds)
        if answer.cost_errors is not None:
            errors = np.fmin(errors, answer.cost_errors)
        is_rounding = roots <= ROUNDING * scales
        is_zero = is_rounding & (bounds <= TIGHTEST * scales)
        is_settled = roots + bounds <= ROUNDING**2 * scales if self.is_small else is_zero
        levels = weights.lexicographic_levels()
        if weights.is_limit or np.count_nonzero(levels) == 1:
            # What is minimised first is often met exactly, which iteration only approaches.
            is_first, is_met = levels[0] > 0, is_rounding
            if not self.is_small or (weights.is_limit and self.iterates):
                is_met = is_met | (roots <= GAIN_SPREAD * bounds)
            is_settled = is_settled | (is_first & is_met)
            is_zero = is_zero | (is_first & (is_met | (roots <= GAIN_SPREAD**2 * bounds)))
        return Errors(np.where(is_settled, 0.0, errors), is_zero)

    def _from_bounds(self, roots: Array, bounds: Array) -> Array:
        """From each residual's length and error. A cost beyond float64's range has none."""
        model, ratios, levels = self.model, bounds / roots, self.weights.lexicographic_levels()
        errors = ratios * (2 + ratios)
        if np.count_nonzero(levels[:1]) == 1 and not (model.constraints or model.bounds):
            # A term that is minimised alone is stationary, so it errs to second order.
            errors = np.where(levels[0] > 0, ratios * (ratios + self.sought**0.5), errors)
        return np.where((bounds**2 > 0) & np.isfinite(roots), errors, 0.0)

    def _energy_bounds(self, x: Array, distance: float, rhs: RightHandSide) -> Array:
        """On each residual's error, from Σ λ‖√W Ae‖² = eᵀ gradient for the error e in x.

        They cost a product, and are far lower where e lies in directions that a term hardly sees.
        """
        model, values = self.model, self.weights.array
        if model.constraints or model.bounds or self.weights.is_limit or not values.any():
            return np.full(values.size, np.inf)
        gradient, costs = weighted_gradient(products_of(model), values, x, rhs)
        bounds = np.asarray(np.sqrt(distance) * np.sqrt(norm(gradient) / values))
        if self.method in DUAL:
            is_fit = np.array([target is not None for target in rhs.terms]) & (values > 0)
            # x itself shows how weak the penalty can be.
            penalty = (values * costs)[~is_fit].sum() / np.square(norm(x - x.mean()))
            bounds[is_fit] = np.fmin(bounds, 2 * distance * np.sqrt(penalty / values))[is_fit]
        return bounds

    def _of_multipliers(
        self, answer: Answer, model: Model, rhs: RightHandSide, previous: Answer | None
    ) -> Errors:
        """From how well Σ λAᵀW(Ax − b) + Cᵀz = 0 holds on the unknowns that are not at a bound."""
        x, found = np.asarray(answer.x), list(map(np.asarray, answer.multipliers))
        constraints, free = constraint_products_of(self.model), np.ones(x.size, bool)
        if model.bounds is not None:
            free = (model.bounds[0] < x) & (x < model.bounds[1])
        reactions = [c.quick.adjoint(z)[free] for c, z in zip(constraints, found, strict=True)]
        sizes, values = np.array(list(map(norm, reactions))), self.weights.array
        if math.inf in values:
            # That term's own multipliers are not at hand, so only cancellation in Cᵀz shows.
            spreads = [c.gain * norm(z) for c, z in zip(constraints, found, strict=True)]
            errors = np.where(sizes > 0, EPS * np.array(spreads) / sizes, 0.0)
            return Errors(errors, np.zeros(sizes.size, bool))
        gradient, costs = weighted_gradient(products_of(self.model), values, x, rhs)
        # Multipliers can balance the gradient at an x that misses the constraints, and be wrong.
        pairs = zip(constraints, rhs.constraints, strict=True)
        infeasibility = sum(c.misfit_norm(x, d) / c.gain for c, d in pairs if c.gain)
        residual = norm(sum(reactions, gradient[free])) + infeasibility * (values @ self._gains**2)
        gradient_scale = values @ (self._gains * np.sqrt(costs))
        errors = np.nan_to_num((residual + 4 * EPS * gradient_scale) / sizes, nan=0.0)
        holds = residual <= ROUNDING * gradient_scale
        if previous is not None and holds:
            changes = zip(found, previous.multipliers, strict=True)
            errors = np.fmin(errors, [np.divide(norm(z - old), norm(z)) for z, old in changes])
        is_zero = holds & (sizes <= ROUNDING * gradient_scale)
        is_open = [part.reports_multipliers for part in model.constraints] & ~is_zero
        return Errors(np.where(is_open, errors, 0.0), is_zero)

    @property
    def _gains(self) -> Array:
        return np.array([term.gain for term in products_of(self.model)])
