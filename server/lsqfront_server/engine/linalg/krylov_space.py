"""A Lanczos basis, which solves (K + λ)u = b at every λ for a symmetric K.

The smallest λ pays for all the others. Rounding makes each new vector lose its orthogonality to the
first ones, and much less often to the later ones. So a random sum of each group of vectors measures
the loss, and only as much of the basis is read as needs to be (partial reorthogonalisation, after
Simon, Mathematics of Computation, 1984).
"""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import solve_banded

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit, with_row
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.cg import Map
from lsqfront_server.engine.problem.model import RightHandSide

STRIDE = 8
"""Steps between looks at the residual, each of which is a tridiagonal solve."""
GROUP = 32
"""Vectors to a random sum, so that the sums cost 3% of a pass over the basis."""
ORTHOGONALITY = 1e-10
"""The largest loss that is let pass. A smaller relative residual takes a `correction`."""
KERNELS_FROM = 300_000
"""A basis of fewer entries stays in the cache, and all of it is used at every step."""

Solve = Callable[[Array, float], Array]
"""Given the residual of u and the norm wanted of it, a step towards that."""


class KrylovSpace:
    """An orthonormal basis in which K is tridiagonal, grown from b as far as it is needed."""

    def __init__(self, b: Array, capacity: int, reorthogonalises: bool = True) -> None:
        self.length, self._reorthogonalises = norm(b), reorthogonalises
        self._vectors = with_row(np.zeros((0, b.size)), 0, capacity + 1)
        self._sums = np.zeros((capacity // GROUP + 1, b.size))
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], capacity)
        self._vectors[0] = b / (self.length or 1.0)
        self._diagonal, self._subdiagonal = np.zeros(capacity), np.zeros(capacity)
        self.steps, self.capacity = 0, capacity if self.length else 0

    @property
    def nbytes(self) -> int:
        return int(self._vectors[: self.steps + 1].nbytes)

    def solve(
        self, product: Map, shift: float, wanted: float, used: int = 0
    ) -> tuple[Array, float]:
        """u's coefficients y and the norm of its residual, once that is within `wanted`.

        It takes more than `used` vectors, and stops short at the capacity or a limit. `product`
        multiplies by K, and returns a new array. Vectors from earlier solves count as iterations
        too, so that `max_iterations` gives the same x with them or without.
        """
        monitor = current()
        while True:
            # Vectors that exist already cost little, so they are taken in longer strides.
            stop = max(used + STRIDE, min(used * 5 // 4, self.steps))
            while used < min(stop, self.capacity) and monitor.step():
                if used == self.steps:
                    self._append(product)
                used += 1
            if not used:
                return np.zeros(0), self.length
            y = self._solved(shift, np.eye(1, used)[0] * self.length)
            residual = float(abs(self._subdiagonal[used - 1] * y[-1]))
            if residual <= max(wanted, EPS * self.length) or used == self.capacity or monitor.limit:
                return y, residual

    def correction(self, shift: float, steps: int, residual: Array) -> Array:
        """The change to u that removes what rounding left of its true residual in this space."""
        along = np.einsum("ki,i->k", self._vectors[:steps], residual)
        return self.combined(self._solved(shift, along))

    def combined(self, coefficients: Array) -> Array:
        vectors = self._vectors[: len(coefficients)]
        if vectors.size < KERNELS_FROM:
            return np.asarray(coefficients @ vectors)
        from lsqfront_server.engine.backend.vector_kernels import combination

        return combination(coefficients, vectors, np.zeros(0), vectors[:0].astype(np.float32))

    def _append(self, product: Map) -> None:
        self._vectors = with_row(self._vectors, self.steps + 1, self.capacity + 1)
        k, latest = self.steps, self._vectors[self.steps]
        fresh = product(latest)
        size = norm(fresh)
        if k:
            fresh -= self._subdiagonal[k - 1] * self._vectors[k - 1]
        self._diagonal[k] = dot(fresh, latest)
        fresh -= self._diagonal[k] * latest
        if self._reorthogonalises:
            self._reorthogonalise(fresh)
        self._subdiagonal[k] = norm(fresh)
        self._sums[k // GROUP] += self._signs[k] * latest
        self.steps += 1
        if self._subdiagonal[k] <= 1e3 * EPS * size:
            self.capacity = self.steps
        else:
            np.divide(fresh, self._subdiagonal[k], out=self._vectors[k + 1])

    def _solved(self, shift: float, side: Array) -> Array:
        subdiagonal = self._subdiagonal[: side.size]
        bands = [np.roll(subdiagonal, 1), self._diagonal[: side.size] + shift, subdiagonal]
        try:
            return np.asarray(solve_banded((1, 1), bands, side, check_finite=False))
        except ValueError:
            raise Unsuited("its iteration broke down") from None

    def _reorthogonalise(self, fresh: Array) -> None:
        """Makes the next vector orthogonal to the basis, nearly enough."""
        k, earlier = self.steps, self._vectors[: self.steps + 1]
        if earlier.size < KERNELS_FROM:
            fresh -= (earlier @ fresh) @ earlier
            return
        from lsqfront_server.engine.operators.product_kernels import add_projections
        from lsqfront_server.engine.operators.sparse_products import SHARES, accumulate

        losses = abs(np.einsum("gi,i->g", self._sums[: k // GROUP + 1], fresh))
        groups = np.flatnonzero(losses > ORTHOGONALITY * norm(fresh))
        if not groups.size:
            return
        # The groups just after those would soon follow. The latest vector is treated too,
        # or the recurrence would bring its loss back.
        fours = min(GROUP * (2 * int(groups[-1]) + 1), k) // 4
        latest, parts = self._vectors[k], np.zeros((2, fresh.size))
        accumulate(
            lambda first, stop, out: add_projections(first, stop, earlier, fresh, latest, *out),
            [4 * (fours * share // SHARES) for share in range(SHARES + 1)],
            parts,
        )
        fresh -= parts[0]
        latest -= parts[1]


class KrylovSpaces:
    """A space for each right-hand side that is still in use, within a share of the memory."""

    def __init__(self, max_steps: int, memory_bytes: int, reorthogonalises: bool) -> None:
        self._max_steps, self._memory_bytes = max_steps, memory_bytes
        self._reorthogonalises = reorthogonalises
        self.kept: WeakKeyDictionary[RightHandSide, KrylovSpace] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return sum(space.nbytes for space in self.kept.values())

    def solver(self, rhs: RightHandSide, b: Array, product: Map, shift: float) -> Solve:
        """For the steps of one solve from u = 0, each given the true residual after the last."""
        if rhs not in self.kept:
            if self.nbytes > self._memory_bytes / 4:
                self.kept.clear()
            self.kept[rhs] = self._new(b)
        space = self.kept[rhs]
        y, claimed = np.zeros(0), space.length

        def solve(residual: Array, wanted: float) -> Array:
            nonlocal y, claimed
            if (
                norm(residual) <= 2 * claimed
            ):  # Rounding is not yet the cause, so more vectors help.
                if 0 < y.size == space.capacity:
                    needed = 16 * b.size * self._max_steps
                    require_fit(needed, self._memory_bytes, "the vectors of its Krylov space")
                earlier, (y, claimed) = y, space.solve(product, shift, wanted, y.size)
                return space.combined(y - np.pad(earlier, (0, y.size - earlier.size)))
            if self._reorthogonalises and shift:  # The shift keeps the rest of the rounding small.
                return space.correction(shift, y.size, residual)
            fresh, claimed = self._new(residual), 0.0
            return fresh.combined(fresh.solve(product, shift, wanted)[0])

        return solve

    def _new(self, b: Array) -> KrylovSpace:
        """It may fill half of the memory left, as growing copies it."""
        room = (self._memory_bytes - self.nbytes) // (16 * b.size)
        return KrylovSpace(b, max(min(self._max_steps, room), 1), self._reorthogonalises)
