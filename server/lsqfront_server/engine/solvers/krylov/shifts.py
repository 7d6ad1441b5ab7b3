"""Approximate solvers of (G + λ)v = g that share their work among all λ > 0. G is semidefinite."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import Map, probe_smallest
from lsqfront_server.engine.linalg.krylov_space import KrylovSpace
from lsqfront_server.engine.problem.model import RightHandSide

UNEVEN = 1000.0
"""With a diagonal this uneven, a scaled iteration at each shift beats one unscaled space."""

Allowance = Callable[[float, float], float]
"""The residual that will do, given ‖v‖ and √(vᵀGv)."""


def least_eigenvalue(product: Map, noise: Array, max_steps: int) -> float:
    """A lower bound for a semidefinite G, from a random vector; 0 if G may be singular."""
    least = probe_smallest(product, lambda r: r, noise, max_steps, risk=1e-5)
    return least / 2 if least * norm(noise) > 1e-10 * norm(product(noise)) else 0.0


class Shifts(ABC):
    polished = 1.0
    """The relative error that a single solve is worth refining to."""

    @property
    def smallest(self) -> float:
        """A lower bound on the eigenvalues of G."""
        return 0.0

    def is_uneven(self, shift: float) -> bool:
        """Whether G's diagonal is too uneven for this shift to share the work."""
        return False

    @abstractmethod
    def shared(
        self,
        key: RightHandSide,
        g: Callable[[], Array],
        shift: float,
        allowed: Allowance,
        is_lone: bool,
    ) -> Array:
        """v for a right-hand side that other shifts will follow, unless it `is_lone`."""

    @abstractmethod
    def alone(self, g: Array, shift: float, allowed: float) -> Array:
        """v for a right-hand side that comes once, with about this residual."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...


class Eigenvectors(Shifts):
    """For a dense G. A lone shift takes a Cholesky factor, which costs a tenth as much."""

    polished = 1e-14

    def __init__(self, gram: Array) -> None:
        self._gram = gram
        self._lone: tuple[float, Array] | None = None

    def shared(
        self,
        key: RightHandSide,
        g: Callable[[], Array],
        shift: float,
        allowed: Allowance,
        is_lone: bool,
    ) -> Array:
        if is_lone and self._lone is None and "_decomposition" not in vars(self):
            current().require_time(budget.cholesky_seconds(len(self._gram)))
            shifted = self._gram + shift * np.eye(len(self._gram))
            triangle, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
            self._lone = None if failed else (shift, triangle)
        return self.alone(g(), shift, 0.0)

    def alone(self, g: Array, shift: float, allowed: float) -> Array:
        if self._lone is not None and self._lone[0] == shift:
            return np.asarray(lapack.dpotrs(self._lone[1], g, lower=True)[0])
        values, vectors = self._decomposition
        return np.asarray(vectors @ (g.T @ vectors / (values + shift)).T)

    @property
    def values(self) -> Array:
        """In rising order."""
        return self._decomposition[0]

    @property
    def nbytes(self) -> int:
        return 3 * self._gram.nbytes

    @cached_property
    def _decomposition(self) -> tuple[Array, Array]:
        current().require_time(budget.eigenvector_seconds(len(self._gram)))
        values, vectors = lapack.eigh(self._gram, check_finite=False)
        return np.maximum(values, 0), vectors


class _LooseSpace(KrylovSpace):
    def _straighten(self, fresh: Array) -> None:
        """Losing orthogonality only delays the answer, and costs less than keeping it here."""


class KrylovSpaces(Shifts):
    """For a G that is known by its products. Each shared right-hand side keeps its space."""

    def __init__(self, product: Map, diagonal: Array, max_steps: int, memory_bytes: int) -> None:
        self._product, self._diagonal, self._memory_bytes = product, diagonal, memory_bytes
        self._size, self._max_steps = diagonal.size, max_steps
        self._failed_shift = 0.0
        self._feeble = float(np.quantile(diagonal, 0.05))
        self._capacity = max(min(max_steps, memory_bytes // (32 * self._size)), 1)
        self._spaces: WeakKeyDictionary[RightHandSide, KrylovSpace] = WeakKeyDictionary()

    def shared(
        self,
        key: RightHandSide,
        g: Callable[[], Array],
        shift: float,
        allowed: Allowance,
        is_lone: bool,
    ) -> Array:
        if self.is_uneven(shift):
            return self.alone(side := g(), shift, 1e-9 * norm(side))
        if key not in self._spaces:
            if self.nbytes > self._memory_bytes / 4:
                self._spaces.clear()
            self._spaces[key] = _LooseSpace(g(), self._capacity)
        return self._solved(self._spaces[key], shift, allowed)

    def alone(self, g: Array, shift: float, allowed: float) -> Array:
        if not self.is_uneven(shift):
            return self._solved(_LooseSpace(g, self._capacity), shift, lambda *_: allowed)
        # This shift shares nothing, so it gets only its share of what a sweep may spend.
        limit = max(self._max_steps // 8, min(self._max_steps, 300))
        if shift <= self._failed_shift:
            raise Unsuited(f"{limit} iterations were too few at a larger weight")
        shape, gains, unit = (g.size, g.size), 1 / (self._diagonal + shift), norm(g) or 1.0
        monitor, latest = current(), np.zeros(g.size)

        def product(v: Array) -> Array:
            monitor.require_step()
            return np.asarray(self._product(v) + shift * v)

        shifted = LinearOperator(shape, product, dtype=float)
        scaling = LinearOperator(shape, gains.__mul__, dtype=float)
        keep, rtol = partial(np.copyto, latest), allowed / unit
        try:
            v, ran_out = cg(shifted, g / unit, rtol=rtol, maxiter=limit, M=scaling, callback=keep)
        except LimitReached:
            return unit * latest
        if ran_out:
            self._failed_shift = shift
            raise Unsuited(f"{limit} iterations are too few")
        return np.asarray(unit * v)

    def is_uneven(self, shift: float) -> bool:
        return bool(self._diagonal.max() > UNEVEN * (self._feeble + shift))

    @cached_property
    def smallest(self) -> float:
        noise = np.random.default_rng(0).standard_normal(self._size)
        return least_eigenvalue(self._product, noise, self._capacity)

    @property
    def nbytes(self) -> int:
        return sum(space.nbytes for space in self._spaces.values())

    def _solved(self, space: KrylovSpace, shift: float, allowed: Allowance) -> Array:
        """From about the fewest vectors that reach the residual allowed."""
        steps = 0
        while space.capacity:
            steps = space.grow(self._product, steps + max(4, steps // 10), steps)
            if not steps:
                break
            try:
                y, residual = space.coefficients(shift, steps)
            except ValueError:
                raise Unsuited("its iteration broke down") from None
            energy = math.sqrt(abs(space.length * y[0] - shift * dot(y, y)))
            if residual <= max(allowed(norm(y), energy), EPS * space.length) or current().limit:
                return space.combined(y)
            if steps == self._capacity:
                what = f"{steps} iterations are too few, and more"
                require_fit(32 * self._size * self._max_steps, self._memory_bytes, what)
                raise Unsuited(f"{steps} iterations are too few")
            if steps == space.capacity:
                return space.combined(y)
        return np.zeros(self._size)
