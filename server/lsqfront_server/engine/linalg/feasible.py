"""Equality constraints by orthogonal projection, for methods that never factor the terms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors.cholesky import factorize
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import Products, weighted_gradient

SHIFT = 1e-12
"""Lets redundant rows be factored; refinement takes it out again."""
MAX_PASSES = 8
"""Each leaves `SHIFT` over CCᵀ's least eigenvalue of the error, so that may be down to 1e-10."""


class Conflict(Exception):  # noqa: N818 - an outcome, not a fault
    """No x meets the constraints. `rows` holds each constraint's conflicting row numbers."""

    def __init__(self, rows: tuple[Array, ...]) -> None:
        self.rows = rows


class FeasibleSet:
    """The x with Cx = d, through one factor of CCᵀ with the rows of C scaled to length 1."""

    def __init__(self, model: Model) -> None:
        self._parts = model.constraints
        self._cuts = np.cumsum([part.rows for part in self._parts])[:-1]
        self.rows = sum(part.rows for part in self._parts)
        self.is_point = False
        self.error = 0.0
        """The relative error of a projection."""
        self.nbytes = 0
        if self.rows:
            self._factorize(model)
            self._calibrate(model.size)

    def project(self, vector: Array) -> Array:
        """The nearest vector with C vector = 0."""
        for _ in range(self._passes if self.rows else 0):
            vector = vector - self._pseudoinverse(self._matrix @ vector)
        return vector

    def nearest(self, x: Array, rhs: RightHandSide) -> Array:
        """The nearest x that meets the constraints. Raises `Conflict` where none does."""
        if not self.rows:
            return x
        pairs = zip(self._parts, rhs.constraints, strict=True)
        d = self._scales * np.concatenate([np.zeros(p.rows) if t is None else t for p, t in pairs])
        for _ in range(self._passes + 1):
            x = x + self._pseudoinverse(d - self._matrix @ x)
        violation = d - self._matrix @ x
        if norm(violation) > 1e-12 * (norm(d) + norm(abs(self._matrix) @ abs(x))):
            for _ in range(3):  # Inverse iteration leaves the part outside the range of C.
                violation = SHIFT * self._factor.solve(violation)
            if norm(self._matrix.T @ violation) >= 1e-12 * norm(violation):
                raise Unsuited("its constraints are too nearly dependent to project on")
            involved = np.split(abs(violation) > 1e-6 * abs(violation).max(), self._cuts)
            raise Conflict(tuple(np.flatnonzero(rows) for rows in involved))
        return x

    def multipliers(self, gradient: Array) -> tuple[Array | None, ...]:
        """The z, for each constraint, that brings Cᵀz nearest to the gradient."""
        if not self.rows:
            return tuple(np.zeros(0) for _ in self._parts)
        z = np.zeros(self.rows)
        for _ in range(self._passes + 1):
            z += self._factor.solve(self._matrix @ (gradient - self._matrix.T @ z))
        return tuple(np.split(self._scales * z, self._cuts))

    def _pseudoinverse(self, rows: Array) -> Array:
        return np.asarray(self._matrix.T @ self._factor.solve(rows))

    def _factorize(self, model: Model) -> None:
        require_fit(
            40 * sum(part.operator.entries for part in self._parts),
            model.memory_bytes,
            "the entries of the constraints",
        )
        matrix = sp.vstack([part.matrix for part in self._parts], format="csr")
        peaks = abs(matrix).max(axis=1).toarray().ravel()
        peaks[peaks == 0] = 1
        lengths = np.sqrt((sp.diags_array(1 / peaks) @ matrix).power(2).sum(axis=1)).clip(1)
        self._scales = 1 / (peaks * lengths)
        self._matrix = sp.diags_array(self._scales) @ matrix
        pairs = float((np.bincount(matrix.indices).astype(float) ** 2).sum())
        require_fit(
            40 * min(pairs, self.rows**2), model.memory_bytes, "the product CCᵀ of its constraints"
        )
        gram = self._matrix @ self._matrix.T + SHIFT * sp.eye_array(self.rows)
        self._factor = factorize(gram.tocsr(), memory_bytes=model.memory_bytes)
        noise = np.random.default_rng(2).standard_normal(self.rows)
        looks_redundant = SHIFT * norm(self._factor.solve(noise)) > 1e-4
        sizes = abs(self._matrix).max(axis=0).data
        # Rows may differ only in columns so small that CCᵀ rounds them away.
        if looks_redundant and (sizes[sizes > 0] < 1e-6).any():
            raise Unsuited("its constraints' columns differ too much in size to decide their rank")
        self.nbytes = self._factor.nbytes + 12 * matrix.nnz

    def _calibrate(self, size: int) -> None:
        """Finds how many passes take a random vector to the constraints' null space."""
        noise = np.random.default_rng(1).standard_normal(size)
        vector, rounding = noise, 20 * EPS * norm(abs(self._matrix) @ abs(noise))
        weakest = self._pseudoinverse(self._factor.solve(self._matrix @ noise))
        weakest = self._pseudoinverse(self._matrix @ weakest)
        gain = norm(weakest) / (norm(self._matrix @ weakest) or 1.0)  # About ‖C⁺‖.
        for passes in range(1, MAX_PASSES + 1):
            vector = vector - self._pseudoinverse(self._matrix @ vector)
            if passes > 1 and norm(self._matrix @ vector) <= rounding:
                self._passes = passes
                self.is_point = norm(vector) < 1e-7
                self.error = 10 * EPS * max(gain, 1.0)
                return
        raise Unsuited("its constraints are too nearly dependent to project on")


@dataclass(frozen=True)
class NormalEquations:
    """Hx = g for H = Σ λAᵀWA, projected on the null space of the constraints."""

    terms: list[Products]
    weights: Array
    feasible: FeasibleSet

    def gradient(self, x: Array, rhs: RightHandSide | None = None) -> tuple[Array, Array]:
        """Before the projection; with the costs."""
        return weighted_gradient(self.terms, self.weights, x, rhs)

    def product(self, x: Array) -> Array:
        return self.feasible.project(self.gradient(x)[0])

    def residual(self, x: Array, rhs: RightHandSide) -> Array:
        return -self.feasible.project(self.gradient(x, rhs)[0])
