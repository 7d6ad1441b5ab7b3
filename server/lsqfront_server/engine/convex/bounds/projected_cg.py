"""Projected conjugate gradients for a problem without equality constraints, with its own proof.

It needs only products, and it moves many variables on or off their bounds in each step. Once
the face stops changing it is plain conjugate gradients, scaled by the diagonal.

x is the exact answer to a problem whose gradient differs by r, the projected gradient.
So with μ the least curvature among the variables that are not strictly active, x errs by at most
‖r‖/μ, and the multiplier of a pinned variable by at most ‖r‖/√μ.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.convex.bounds import box_kernels as kernels
from lsqfront_server.engine.convex.bounds.box import Guess, Optimum, Stage
from lsqfront_server.engine.convex.bounds.columns import per_part
from lsqfront_server.engine.linalg.cg import CAUTION, probe_smallest
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.products import Products, error_within

OTHER_UNIT = 0.7
"""Any scale that is no power of two rounds differently, and so shows the gradient's rounding."""
REVIEW = 40
"""Steps between forecasts of how many more it will take."""
AMPLE_CURVATURE = 1e-3
"""If the diagonal terms alone give this share of the diagonal, a probe would cost more steps."""
PROBE_RISK = 1e-5
"""The chance of missing a lone flat direction, such as a repeated column makes."""

_products = per_part(lambda part: Products(replace(part)))


class ProjectedCG:
    def __init__(self, stage: Stage, start: Array | None, max_steps: int) -> None:
        self._stage, self._max_steps, size = stage, max_steps, stage.model.size
        self._box = stage.lower.copy(), stage.upper.copy()
        self._terms = [(weight, _products(term)) for weight, term, _ in stage.terms]
        grams = [w * term.part.gram for w, term in self._terms if _has_small_gram(term.part)]
        self._merged = sum(grams[1:], grams[0]) if grams else None
        self._others = [(w, term) for w, term in self._terms if not _has_small_gram(term.part)]
        diagonal = np.zeros(size) if self._merged is None else self._merged.diagonal()
        self._diagonal = diagonal + sum(w * term.diagonal for w, term in self._others)
        diagonal = diagonal + sum(w * _steady_diagonal(term) for w, term in self._others)
        self._gains = 1 / np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)
        self.x = stage.clipped(np.zeros(size) if start is None else start)
        self._downhill = self._true_downhill()
        self._residual, self._way, self._moved = (np.zeros(size) for _ in range(3))
        self._last_energy = math.inf
        self._sizes: list[float] = []

    @property
    def guess(self) -> Guess:
        return Guess(self._stage.sides(self.x), self.x)

    def run(self, tol: float, steps: int | None = None) -> bool:
        """Says whether the scaled residual came within `tol` of x, or that seems out of reach."""
        sizes = self._sizes
        for step in range(len(sizes), len(sizes) + steps if steps else 2 * self._max_steps):
            self._stage.step("descent", self.x)
            energy, overlap, size = kernels.project(
                self.x, *self._box, self._downhill, self._gains, self._residual
            )
            sizes.append(math.sqrt(energy / (size or 1e-300)))
            if not self._step(energy, overlap) or sizes[-1] <= tol:
                break
            if step and step % REVIEW == 0 and step + _forecast(sizes, tol) > 2 * self._max_steps:
                break
        return bool(sizes) and sizes[-1] <= tol

    def optimum(self, tol: float) -> Optimum | None:
        """The proved optimum, or None where the steps or the digits do not suffice."""
        stage, roots = self._stage, np.sqrt(self._gains)
        if not self.run(1e-2 * min(tol, 1e-6)):
            return None
        strictly_active = self._duals() > min(tol, 1e-6) * norm(self.x / roots)
        curvature = self._least_curvature(~(strictly_active | stage.fixed), roots)
        for _ in range(3 if curvature else 0):
            self._downhill = self._true_downhill()
            noise = 2 * norm(
                roots * (self._downhill - self._true_downhill(OTHER_UNIT) / OTHER_UNIT)
            )
            kernels.project(self.x, *self._box, self._downhill, self._gains, self._residual)
            unbalanced = norm(roots * self._residual) + noise
            per_unit = error_within(stage.model, 1 / curvature, self.x, roots)
            weakest = self._duals()[strictly_active & ~stage.fixed].min(initial=math.inf)
            allowed = min(tol / per_unit, weakest / (4 + 4 * curvature**-0.5))
            if unbalanced <= allowed:
                error = max(unbalanced * per_unit, EPS) if unbalanced else EPS
                return Optimum(
                    self.x, error, strictly_active | stage.fixed, [], True, len(self._sizes)
                )
            if not (allowed > 2 * noise and self.run(allowed / 3 / norm(self.x / roots))):
                break
        return None

    def _step(self, energy: float, overlap: float) -> bool:
        x, box, way, residual = self.x, self._box, self._way, self._residual
        beta = max(0.0, (energy - overlap) / self._last_energy)
        slope = kernels.turn(x, *box, residual, self._gains, beta, way)
        if not slope > 0:
            slope = kernels.turn(x, *box, residual, self._gains, 0.0, way)
        change = self._product(way)
        if not (0 < (curvature := float(way @ change)) < math.inf and energy > 0):
            return False
        self._last_energy, moved = energy, self._moved
        if kernels.advance(x, *box, slope / curvature, way, moved):
            shift = moved - x
            change = self._product(shift)
            gain, curvature = float(self._downhill @ shift), float(shift @ change)
            if gain < curvature / 2:  # The projection spoilt the step: go only as far as helps.
                share, self._last_energy = max(gain, 0.0) / curvature, math.inf
                moved, change = self._stage.clipped(x + share * shift), share * change
        else:
            change *= slope / curvature
        self.x, self._moved = moved, x
        self._downhill -= change
        return True

    def _product(self, x: Array) -> Array:
        total = None if self._merged is None else np.asarray(self._merged @ x)
        for weight, term in self._others:
            total, _ = term.add_gradient(total, weight, x, None, needs_cost=False)
        assert total is not None
        return total

    def _true_downhill(self, unit: float = 1.0) -> Array:
        """Through the terms as given. Another `unit` for x and the targets rounds differently."""
        downhill, x = np.zeros(self.x.size), unit * self.x
        for (weight, term), target in zip(self._terms, self._stage.rhs.terms, strict=True):
            downhill -= weight * term.gradient(x, None if target is None else unit * target)[0]
        return downhill

    def _duals(self) -> Array:
        """The multiplier of each bound, over the norm of its column."""
        roots = np.sqrt(np.where(self._diagonal > 0, self._diagonal, math.inf))
        return np.asarray(self._stage.sides(self.x) * self._downhill / roots)

    def _least_curvature(self, loose: Array, roots: Array) -> float:
        """Of the scaled Hessian among these variables, and cautious; 0 if it may be zero."""
        floor = np.zeros(loose.size)
        for weight, term in self._terms:
            if term.part.curvature is not None:
                floor += weight * term.part.curvature
        if (least := (floor * self._gains)[loose].min(initial=1.0)) >= AMPLE_CURVATURE:
            return float(least)
        scales = roots * loose
        noise = np.random.default_rng(0).standard_normal(loose.size) * loose
        limit = 3 * len(self._sizes) + self._max_steps // 4
        found = probe_smallest(
            lambda v: scales * self._product(scales * v), np.copy, noise, limit, PROBE_RISK
        )
        return max(float(least), found / CAUTION if found > 1e-12 else 0.0)


def _forecast(sizes: list[float], tol: float) -> float:
    """Steps still needed, at the rate of the later half so far."""
    half = len(sizes) // 2
    earlier, now = min(sizes[:half]), min(sizes)
    if now <= tol:
        return 0.0
    return half * math.log(now / tol) / math.log(earlier / now) if now < earlier else math.inf


def _has_small_gram(term: WeightedOperator) -> bool:
    if not term.is_sparse_matrix and term.curvature is None:
        return False
    lengths = np.diff(term.matrix.indptr).astype(float)
    return bool(lengths @ lengths <= 4 * lengths.sum())


def _steady_diagonal(term: Products) -> Array | float:
    """The diagonal of AᵀWA; only its mean where an estimate of each entry would add noise."""
    return term.diagonal if isinstance(term.core, Matrix) else float(np.mean(term.diagonal))
