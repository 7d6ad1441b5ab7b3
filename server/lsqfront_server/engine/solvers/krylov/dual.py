"""The matrix G = AR⁺Aᵀ of the dual problem (G + λ)u = b, whose Krylov spaces `lanczos` grows."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Rays
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import traced_bytes
from lsqfront_server.engine.linalg.krylov_space import KrylovSpaces
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.solvers.krylov.penalties import CosinePenalty, FactoredPenalty, Penalty

FACTOR_SHARE = 20
"""How many times the entries of A a factor of R may have, since each step reads both."""


class DualOperator:
    """G and its factors, for one mixture R of the penalties. A includes the roots of W."""

    def __init__(self, model: Model, fit: int, roots: Array, shares: Array, max_steps: int) -> None:
        self.shares, self.roots, self._size = shares, roots, model.size
        terms = products_of(model)
        self._fit = terms[fit]
        mixture = [(shares[index], terms[index]) for index in np.flatnonzero(shares)]
        affordable = min(
            FACTOR_SHARE * (self._fit.core.entries + self._size), model.memory_bytes / 100
        )
        self.penalty: Penalty = (
            CosinePenalty(mixture, self._fit.core.grid)
            if isinstance(self._fit.core, Rays)
            else FactoredPenalty(mixture, affordable)
        )
        room = model.memory_bytes - traced_bytes(model) - self.penalty.nbytes
        self.spaces = KrylovSpaces(
            min(max_steps, roots.size, model.size), room, reorthogonalises=True
        )

    @property
    def nbytes(self) -> int:
        return self.penalty.nbytes + self.spaces.nbytes

    @cached_property
    def constant_image(self) -> Array:
        image = self.forward(np.ones(self._size))
        if not image.any():
            raise Unsuited("the fit cannot see a constant")
        return image

    @cached_property
    def _constant_fit(self) -> Array:
        return self.constant_image / dot(self.constant_image, self.constant_image)

    @cached_property
    def error_gain(self) -> float:
        """The largest ‖e‖ for eᵀRe = 1."""
        gain = math.sqrt(self.penalty.gain)
        if not self.penalty.is_singular:
            return gain
        gradient = self._fit.quick.adjoint(self.roots * self.constant_image)
        length = norm(self.constant_image)
        return gain * math.sqrt(gradient.size) * norm(gradient) / length / length

    def rounding(self, x: Array, u: Array) -> float:
        """The error that x takes from rounding in R⁺Aᵀu, which the residual of u cannot show."""
        crossings = self._fit.factor**2 * self._fit.core.entries / self._size
        noise = 10 * EPS * norm(self.roots * u) * math.sqrt(crossings / self._fit.observed_rows)
        unsolved = self.penalty.error_bound(x, lambda: self._fit.quick.adjoint(self.roots * u))
        return self.error_gain * (noise * math.sqrt(self.penalty.total_gain) + unsolved)

    def forward(self, x: Array) -> Array:
        return np.asarray(self.roots * self._fit.quick.apply(x))

    def backward(self, u: Array) -> Array:
        """R⁺Aᵀu."""
        return self.penalty.inverse(self._fit.quick.adjoint(self.roots * u))

    def product(self, u: Array) -> Array:
        """Gu. Deflating both sides keeps G symmetric, and its basis orthogonal."""
        return self.deflated(self.forward(self.backward(self.deflated(u))))

    def best_constant(self, rows: Array) -> float:
        """The constant whose image is nearest to these rows, if R leaves it free."""
        return dot(self._constant_fit, rows) if self.penalty.is_singular else 0.0

    def deflated(self, rows: Array) -> Array:
        return rows - self.best_constant(rows) * self.constant_image
