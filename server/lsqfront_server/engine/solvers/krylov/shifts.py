"""Approximate solvers of (G + λ)v = g that share their work among all λ > 0. G is semidefinite."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import least_eigenvalue
from lsqfront_server.engine.linalg.krylov_space import KrylovSpace, KrylovSpaces
from lsqfront_server.engine.problem.products import Products

UNEVEN = 1000.0
"""With a diagonal this uneven, a scaled iteration at each shift beats one unscaled space."""


class DenseShifts:
    """By G's eigenvectors. A lone shift takes a Cholesky factor, which costs a tenth as much."""

    def __init__(self, gram: Array) -> None:
        self._gram, self.nbytes = gram, 3 * gram.nbytes
        self._lone: tuple[float, Array] | None = None

    def factor(self, shift: float) -> None:
        """Prepares for a shift that no other may follow, unless one came before it."""
        if self._lone is None and "spectrum" not in vars(self):
            current().require_time(budget.cholesky_seconds(len(self._gram)))
            shifted = self._gram + shift * np.eye(len(self._gram))
            triangle, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
            self._lone = None if failed else (shift, triangle)

    def solve(self, g: Array, shift: float, _reduction: float = 0.0) -> Array:
        if self._lone is not None and self._lone[0] == shift:
            return np.asarray(lapack.dpotrs(self._lone[1], g, lower=True)[0])
        values, vectors = self.spectrum
        return np.asarray(vectors @ (g.T @ vectors / (values + shift)).T)

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues in rising order, and their vectors."""
        current().require_time(budget.eigenvector_seconds(len(self._gram)))
        values, vectors = lapack.eigh(self._gram, check_finite=False)
        return np.maximum(values, 0), vectors


class KrylovShifts:
    """By products with G, the Gram matrix of a sparse term."""

    def __init__(self, term: Products, max_steps: int, memory_bytes: int) -> None:
        self._term, self._max_steps, self._memory_bytes = term, max_steps, memory_bytes
        self._failed_shift = 0.0
        # A quantile, since a few weak columns cost only an iteration each.
        self._weak = float(np.quantile(term.diagonal, 0.05))
        # Losing orthogonality only delays the answer, and costs less than keeping it here.
        self.spaces = KrylovSpaces(max_steps, memory_bytes, reorthogonalises=False)

    def solve(self, g: Array, shift: float, reduction: float) -> Array:
        """v for a right-hand side that comes once, with about this relative residual."""
        if self.is_uneven(shift):
            return self._by_scaled_cg(g, shift, reduction)
        allowed = reduction * norm(g)
        return self.solve_in(self.spaces.new(g), shift, lambda *_: allowed)

    def solve_in(
        self, space: KrylovSpace, shift: float, allowed: Callable[[float, float], float]
    ) -> Array:
        """`allowed` is the residual that will do, given ‖v‖ and √(vᵀGv)."""

        def enough(y: Array) -> float:
            energy = math.sqrt(abs(space.length * y[0] - shift * dot(y, y)))
            return max(allowed(norm(y), energy), EPS * space.length)

        y, residual = space.solve(self._term.gram_product, shift, enough)
        if y.size and residual > enough(y) and not (current().limit or space.is_invariant):
            needed, what = 16 * self._term.diagonal.size * self._max_steps, "iterations are too few"
            require_fit(needed + self.nbytes, self._memory_bytes, f"{y.size} {what}, and more")
            raise Unsuited(f"{y.size} {what}")
        return space.combined(y)

    def is_uneven(self, shift: float) -> bool:
        return bool(self._term.diagonal.max() > UNEVEN * (self._weak + shift))

    @cached_property
    def smallest(self) -> float:
        """A lower bound on the eigenvalues of G."""
        noise = np.random.default_rng(0).standard_normal(self._term.diagonal.size)
        return least_eigenvalue(self._term.gram_product, noise, self._max_steps)

    @property
    def nbytes(self) -> int:
        return self.spaces.nbytes

    def _by_scaled_cg(self, g: Array, shift: float, reduction: float) -> Array:
        # This shift shares nothing, so it gets only its share of what a sweep may spend.
        limit = max(self._max_steps // 8, min(self._max_steps, 300))
        if shift <= self._failed_shift:
            raise Unsuited(f"{limit} iterations were too few at a larger weight")
        shape, gains, unit = (g.size, g.size), 1 / (self._term.diagonal + shift), norm(g) or 1.0
        monitor, latest = current(), np.zeros(g.size)

        def product(v: Array) -> Array:
            monitor.require_step()
            return np.asarray(self._term.gram_product(v) + shift * v)

        shifted = LinearOperator(shape, product, dtype=float)
        scaling = LinearOperator(shape, gains.__mul__, dtype=float)
        options = {"rtol": reduction, "maxiter": limit, "callback": partial(np.copyto, latest)}
        try:
            v, ran_out = cg(shifted, g / unit, M=scaling, **options)
        except LimitReached:
            return unit * latest
        if ran_out:
            self._failed_shift = shift
            raise Unsuited(f"{limit} iterations are too few")
        return np.asarray(unit * v)
