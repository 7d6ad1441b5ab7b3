"""Minimises Σ w(x − y)² + λ‖Dx‖₁ for first or second differences: steps, or kinks.

The answer is a spline with few knots, found by support reduction (Groeneboom, Jongbloed and
Wellner, Scand. J. Stat. 35, 2008). A knot joins where the multipliers exceed their price, and
leaves when its jump changes sign. Each round takes linear time, and the error is a duality gap.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Differences
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.losses import knot_kernels as kernels
from lsqfront_server.engine.linalg.nearby import Starts
from lsqfront_server.engine.planning.planner import Case
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System

MARGIN = 1e-11
"""Multipliers that exceed their price by less are left to the gap."""
FIRST_REACH, WIDENING = 1, 4
"""Knots that are further apart are dropped together, until a round fails to lower the cost."""
MAX_ROUNDS = 400
"""Many times the few dozen that a million samples take."""


class _Support(NamedTuple):
    knots: Array
    signs: Array

    @property
    def nbytes(self) -> int:
        return self.knots.nbytes + self.signs.nbytes


class Knots(Method):
    sharing = Sharing.PATH

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if not Case(model, False).is_spline:
            raise Unsuited("it needs an l1 loss on first or second differences, and no limits")
        (self.rough,) = (k for k, term in enumerate(model.terms) if term.loss)
        term = model.terms[self.rough]
        differences, scale, row_scales = term.tags.core, term.tags.scale, term.tags.row_scales
        assert isinstance(differences, Differences)
        self.order, positions = differences.order, differences.positions
        self.positions = np.arange(1.0 * model.size) if positions is None else positions
        shares = term.weigh(np.ones(term.rows) if row_scales is None else np.abs(row_scales))
        self.prices = abs(scale) * shares / differences.spacing(self.order)
        """Of a jump at each inner sample."""
        if not (self.prices.size and self.prices.all()):
            raise Unsuited("some differences have no cost")
        self.starts: Starts[_Support] = Starts(8)

    def at(self, weights: Weights) -> System:
        return _Fit(self, weights)

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.prices.nbytes + self.starts.nbytes


class _Fit(System):
    def __init__(self, method: Knots, weights: Weights) -> None:
        self._method, self._weights, model = method, weights.values, method.model
        self._fits = [k for k in range(len(model.terms)) if k != method.rough and weights.values[k]]
        curvatures = [model.terms[k].curvature for k in self._fits]
        if not self._weights[method.rough] or any(each is None for each in curvatures):
            raise Unsuited("it needs a fit of single samples, and a penalty")
        w = np.zeros(model.size)
        for k, curvature in zip(self._fits, curvatures, strict=True):
            w += self._weights[k] * np.asarray(curvature)
        # Where every jump has one price, a gap is best bridged with no knots.
        self._observed: Array | slice = slice(None) if w.all() else np.flatnonzero(w)
        self._t, self._w, prices = (
            method.positions[self._observed].copy(),
            w[self._observed],
            method.prices,
        )
        if self._w.size <= method.order or not (w.all() or np.ptp(prices) <= 1e-13 * prices[0]):
            raise Unsuited("it has too few samples, or gaps under uneven prices")
        self._prices = np.pad(prices[: self._w.size - method.order], 1)
        self._prices *= self._weights[method.rough] / 2

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, order, terms = self._method, self._method.order, self._method.model.terms
        if (b := rhs.terms[method.rough]) is not None and b.any():
            raise Unsuited("the differences have a target")
        y = np.zeros(method.model.size)
        for k in self._fits:
            if (b := rhs.terms[k]) is not None:
                y += self._weights[k] * terms[k].weighted_adjoint(b)
        samples, last = (self._t, self._w, y[self._observed] / self._w), self._prices.size - 1
        start = method.starts.nearest(self._weights)
        if start is None or start.knots[-1] != last:
            start = _Support(np.array([0, last]), np.zeros(2))
        knots, u = start.knots.copy(), start.signs * self._prices[start.knots]
        x, dual, known = np.empty(self._w.size), np.zeros(last + 1), np.zeros(u.size)
        reach, least = FIRST_REACH, math.inf
        for _ in range(MAX_ROUNDS):
            sums = kernels.moments(samples, knots)
            count, c, beta = kernels.reduced(order, self._t, knots, sums, u, known, reach)
            knots, u, beta = knots[:count], u[:count], beta[:count]
            fit, unmet = kernels.evaluated(order, samples, knots, u, c, x, dual)
            penalty = 2 * dot(u, beta)
            more = kernels.extended(knots, beta, dual, self._prices, MARGIN)
            lost = 1 - 1 / more[3]
            gap, cost = lost * penalty + 2 * (lost**2 * fit + unmet), fit + penalty
            error = gap / (cost - gap) + 4 * EPS if gap < cost else math.inf
            if more[0].size == count or not current().step():
                break
            if not cost < least:
                if reach > count or error <= goal.tol:
                    break
                reach *= WIDENING
            (knots, u, known), least = more[:3], min(least, cost)
        else:
            raise Unsuited("its knots did not settle")
        method.starts.add(self._weights, _Support(knots.copy(), np.sign(u)))
        x, costs = self._bridged(x), np.zeros(len(terms))
        for k, term in enumerate(terms):
            if k == method.rough:
                costs[k] = penalty / self._weights[k]
            else:
                costs[k] = dot(misfit := term.misfit(x, rhs.terms[k]), term.weigh(misfit))
        return Answer(x, error, costs)

    def _bridged(self, x: Array) -> Array:
        """From the observed samples to all: level or straight across gaps, and past the ends."""
        if isinstance(self._observed, slice):
            return x
        positions, t = self._method.positions, self._t
        before = np.clip(np.searchsorted(t, positions, "right") - 1, 0, x.size - self._method.order)
        if self._method.order == 1:
            return np.asarray(x[before])
        return np.asarray(x[before] + (np.diff(x) / np.diff(t))[before] * (positions - t[before]))
