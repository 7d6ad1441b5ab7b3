"""The second-order test of a stationary point, which tells a minimum from a saddle.

Gauss-Newton models the Hessian by JᵀJ, which is never indefinite. The true Hessian adds Σ rᵢ∇²rᵢ.
It is measured here by differences of the gradient, on a Krylov space, and a saddle is left along a
direction of negative curvature (Moré and Sorensen, Math. Program. 16, 1979).
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.setting import Setting

_INCREMENT = 1e-4
"""In scaled unknowns: the root of the error of a Jacobian by forward differences."""
_KRYLOV_SIZE = 20
"""Each direction costs a Jacobian, and an extreme eigenvalue shows within this many."""
_TIE = 1e-6
"""Moves that agree to this share of the largest differ only by amplified rounding."""


def may_be_saddle(setting: Setting, descent: Descent) -> bool:
    """Whether the test is worth its Jacobians.

    A saddle repels Gauss-Newton steps. They end at one only if columns of the Jacobian vanish
    there, or if the start has a symmetry, so that unknowns stay put or move in step.
    """
    if descent.cost <= 100 * descent.noise**2 or setting.options.linearisation == "sampled":
        return False
    x, is_free = descent.x, ~setting.is_fixed
    if x.size > SMALL:  # Among so many, ties come by chance.
        effects = descent.norms * setting.typical(x)
        return bool((effects[is_free] <= _TIE * math.sqrt(descent.cost)).mean() > 0.1)
    moves = np.sort((descent.norms * np.abs(x - descent.start))[is_free])
    is_tied = np.diff(moves, prepend=0.0) <= _TIE * moves.max(initial=math.sqrt(descent.cost))
    return descent.error > descent.tol or bool(is_tied.any())


class Curvature:
    """Ritz pairs of the Hessian where a descent ended; all its eigenpairs, if `is_complete`."""

    def __init__(self, setting: Setting, descent: Descent, is_complete: bool) -> None:
        self._setting, self._descent = setting, descent
        x, length = descent.x, math.sqrt(descent.cost)
        self._sizes = sizes = setting.typical(x)
        gradient = descent.gradient
        # A unit changes the residual by its own length, or an unknown by its size if that is less.
        units = length / np.maximum(descent.norms, length / np.maximum(sizes, 1.0))
        is_free = ~setting.held(descent)
        self._units, self._slopes = units, is_free * gradient * units / descent.cost
        rng, direction = np.random.default_rng(0), np.zeros(x.size)
        moves, images = np.zeros((0, x.size)), np.zeros((0, x.size))
        for _ in range(min(is_free.sum(), x.size if is_complete else _KRYLOV_SIZE)):
            # The random part goes on where the Krylov space is exhausted.
            direction = direction / (norm(direction) or 1.0) + 1e-6 * rng.standard_normal(x.size)
            basis = np.linalg.qr(moves.T)[0]
            direction = is_free * (direction - basis @ (direction @ basis))
            point = setting.beside(x, _INCREMENT * units * direction / norm(direction))
            there = setting.values(descent.objective, point) @ descent.objective.jacobian(point)
            direction = is_free * (there - gradient) * units / descent.cost
            if not np.isfinite(direction).all():
                direction = np.zeros(x.size)
                continue
            moves, images = np.vstack([moves, (point - x) / units]), np.vstack([images, direction])
        # Bounds and constraints bend the moves, so they need not be independent.
        left, lengths, basis = np.linalg.svd(moves, full_matrices=False)
        kept = lengths > 1e-3 * _INCREMENT
        projected = (left[:, kept] / lengths[kept]).T @ images @ basis[kept].T
        self._values, vectors = np.linalg.eigh((projected + projected.T) / 2)
        self._vectors = vectors.T @ basis[kept]

    def lower_point(self) -> Array | None:
        """The lowest point found along the direction of most negative curvature, if it is lower."""
        if not self._values.size or self._values[0] >= 0:
            return None
        setting, descent = self._setting, self._descent
        # At this distance the quadratic model has lost the whole cost.
        longest = self._units * self._vectors[0] / math.sqrt(-self._values[0])
        lowest, found = (1 - 1e-9) * math.sqrt(descent.cost) - 10 * descent.noise, None
        for share in np.outer(4.0 ** -np.arange(7), [1, -1]).ravel():
            point = setting.nearest(descent.x + share * longest)
            if (length := norm(setting.values(descent.objective, point))) < lowest:
                lowest, found = length, point
        return found

    def newton_step(self) -> float:
        """Its largest relative entry. It estimates the error where JᵀJ is no model of the cost."""
        is_curved = self._values > 0
        vectors, values = self._vectors[is_curved], self._values[is_curved]
        step = self._units * ((vectors @ self._slopes / values) @ vectors)
        # Differences cannot resolve a minimum that is flat on the scale of their increment.
        return max(float(np.abs(step / self._sizes).max()), _INCREMENT)
