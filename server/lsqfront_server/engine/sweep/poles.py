"""Solves at one weight with the factor from another: a rational Krylov method (Ruhe, 1984).

Each step projects on the basis, measures the true gradient there, and sends it through the
factor. The result bounds the error and is also the next basis vector.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.products import (
    gradient_sizes,
    products_of,
    spoils_multipliers,
    weighted_gradient,
)
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.sweep.basis import Basis

MAX_RATIO = 40.0
"""A factor serves weights within this ratio of its own."""
MAX_STEPS, STALL_STEPS = 60, 8
"""At that ratio CG gains a digit in eight steps, so eight that do not halve it have stalled."""
NOISE = 1e-13
"""A step this small is rounding error, and would only clutter the basis."""
CAUTION = 2.0
"""The bound from the factor holds in its energy norm; this covers the way to the 2-norm."""
PROBES = 4
PROBE_CAUTION = 8.0
"""Four probes fall short by this factor once in 2,000 tries, and by ten times more once in 2e7."""


class Pole:
    """A factor, with the weights at which it was made and passed its check."""

    def __init__(self, method: Method, weights: Array, system: System) -> None:
        self._terms = products_of(method.model)
        self.method = method
        self.weights = weights
        self.system = system
        self._checks_passed = 0

    def solve(self, basis: Basis, weights: Array, rhs: RightHandSide, goal: Goal) -> Answer | None:
        """A checked answer, or None where the iteration stalls short of `goal.tol`."""
        model = self.method.model
        used = weights > 0
        amplification = CAUTION * float((self.weights[used] / weights[used]).max())
        errors: list[float] = []
        while len(errors) < MAX_STEPS:
            current().check()
            x = basis.project(weights, self.method)
            gradient, found = weighted_gradient(self._terms, -weights, x, rhs)
            costs = found if weights.all() else None
            if (error := amplification * self._probed_error(gradient, x)) <= goal.tol:
                return Answer(x, max(error, EPS), costs, iterations=len(errors))
            step, multipliers = self.system.correct(gradient)
            error = amplification * model.relative_error(step, x)
            grew = error > NOISE and basis.add(step)
            is_done = error <= goal.tol
            if is_done and goal.wants_multipliers(model):
                imbalance = norm(weighted_gradient(self._terms, self.weights, step)[0])
                sizes = gradient_sizes(self._terms, weights, found)
                is_done = not spoils_multipliers(imbalance, gradient, sizes, goal.tol)
            if is_done:
                self._checks_passed += 1
                error += self._drift_from_constraints(rhs, x)
                answer = Answer(x, max(error, EPS), costs, multipliers, iterations=len(errors))
                return answer if error <= goal.tol else None
            errors.append(error)
            recent, earlier = errors[-STALL_STEPS:], errors[:-STALL_STEPS]
            if not grew or (earlier and not min(recent) < min(earlier) / 2):
                break
        return None

    def _probed_error(self, gradient: Array, x: Array) -> float:
        """Estimates ‖H⁻¹ gradient‖ / ‖x‖ with no solve, once a factor has proved much used."""
        model = self.method.model
        if self._checks_passed < 2 or model.blocks or model.constraints or not x.any():
            return math.inf
        samples = np.array([dot(probe, gradient) for probe in self._probes])
        return PROBE_CAUTION * norm(samples) / math.sqrt(PROBES) / norm(x)

    @cached_property
    def _probes(self) -> list[Array]:
        """H⁻¹g for Gaussian g. H is symmetric, so (H⁻¹g)·r has variance ‖H⁻¹r‖²."""
        noise = np.random.default_rng(0).standard_normal((PROBES, self.method.model.size))
        return [self.system.correct(row)[0] for row in noise]

    def _drift_from_constraints(self, rhs: RightHandSide, x: Array) -> float:
        """The relative size of the step back to Cx = d, which the gradient does not show."""
        model = self.method.model
        pairs = zip(model.constraints, rhs.constraints, strict=True)
        residuals = tuple(part.misfit(x, d) for part, d in pairs)
        if not any(residual.any() for residual in residuals):
            return 0.0
        step = self.system.restoring_step(RightHandSide((None,) * len(model.terms), residuals))
        return math.inf if step is None else CAUTION * model.relative_error(step, x)
