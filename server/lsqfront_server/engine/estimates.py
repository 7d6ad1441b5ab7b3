"""Estimates the relative errors of an answer's costs and multipliers.

`tol` bounds the error in x alone. A residual or multiplier that is small beside the numbers that
it is computed from magnifies that error.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.method import Answer
from lsqfront_server.engine.model import EPS, Model, Targets, norm
from lsqfront_server.engine.products.terms import (
    constraint_products_of,
    may_overflow,
    products_of,
    weighted_gradient,
)
from lsqfront_server.engine.weights import Weights

ROUNDING = 64 * EPS
"""A number this far below those that cancel in it is zero to rounding."""


def term_scales(model: Model, x: Array) -> Array:
    """About ‖√W Av‖ for each term, where v is as long as x."""
    return np.array([term.gain for term in products_of(model)]) * norm(x.ravel())


@may_overflow
def cost_errors(model: Model, weights: Weights, costs: Array, residual_errors: Array) -> Array:
    """From the error in each term's residual. A cost beyond float64 has none to estimate."""
    ratios = residual_errors / np.sqrt(costs)
    errors = ratios * (2 + ratios)
    tiers = weights.tiers()
    if tiers and np.count_nonzero(tiers[0]) == 1 and not (model.constraints or model.bounds):
        # A term that is minimised alone is stationary, so only its rounding counts to first order.
        errors = np.where(tiers[0] > 0, ratios * np.minimum(1 + ratios, 1e-3 + ratios), errors)
    return np.where((residual_errors > 0) & np.isfinite(costs), errors, 0.0)


@dataclass(frozen=True)
class Stationarity:
    """How well Σ λAᵀW(Ax − b) + Cᵀz = 0 holds, on the unknowns that are not at a bound."""

    residual: float
    rounding: float
    """The level below which the residual says nothing."""
    reactions: Array
    """‖Cᵀz‖ for each constraint."""

    @property
    @may_overflow
    def errors(self) -> Array:
        """Of each constraint's multipliers."""
        bound = self.residual + self.rounding / 16
        return bound / self.reactions if bound else np.zeros(self.reactions.size)

    @property
    def holds_to_rounding(self) -> bool:
        return self.residual <= self.rounding


@may_overflow
def stationarity(model: Model, weights: Weights, targets: Targets, answer: Answer) -> Stationarity:
    x, terms, values = np.asarray(answer.x), products_of(model), weights.array
    gradient, costs = np.zeros(model.size), np.zeros(len(terms))
    if values.any():
        gradient, costs = weighted_gradient(terms, values, x, targets)
    gains = np.array([term.gain for term in terms])
    free = slice(None) if model.bounds is None else (model.bounds[0] < x) & (x < model.bounds[1])
    reactions, drift = [], 0.0
    each = zip(constraint_products_of(model), targets.constraints, answer.multipliers, strict=True)
    for constraint, d, z in each:
        reaction = constraint.quick.adjoint(np.asarray(z))
        gradient += reaction
        reactions.append(norm(reaction[free]))
        if constraint.gain:
            drift += constraint.misfit_norm(x, d) / constraint.gain
    # Multipliers can balance the gradient at an x that misses the constraints, and be wrong.
    residual = norm(gradient[free]) + float(values @ gains**2) * drift
    rounding = ROUNDING * float(values @ (gains * np.sqrt(costs)))
    return Stationarity(residual, rounding, np.array(reactions))
