"""A Lanczos basis, which solves (K + λ)u = b at every λ for a symmetric K.

Rounding makes each new vector lean towards the first ones, at a rate set by their size in K. The
later ones matter much less often. So a random sum of each group of vectors measures the leaning,
and only as much of the basis is read as needs to be (after Simon, Mathematics of Computation,
1984).
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_banded

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import with_row
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.linalg.cg import Map

GROUP = 32
LEANING = 1e-10
"""The most that is let pass. A smaller relative residual takes a `correction`."""
KERNELS_FROM = 300_000
"""A basis of fewer entries stays in the cache, and all of it is used at every step."""


class KrylovSpace:
    """An orthonormal basis in which K is tridiagonal, grown from b as far as it is needed."""

    def __init__(self, b: Array, capacity: int) -> None:
        self.length = norm(b)
        self._vectors = with_row(np.zeros((0, b.size)), 0, capacity + 1)
        self._sums = np.zeros((capacity // GROUP + 1, b.size))
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], capacity)
        self._vectors[0] = b / (self.length or 1.0)
        self._diagonal, self._beside = np.zeros(capacity), np.zeros(capacity)
        self.steps, self.capacity = 0, capacity if self.length else 0

    @property
    def nbytes(self) -> int:
        return int(self._vectors[: self.steps + 1].nbytes)

    def grow(self, product: Map, steps: int, used: int = 0) -> int:
        """How many of `steps` vectors a solve may use, when it has counted `used` already.

        `product` multiplies by K, and returns a new array. Vectors from earlier solves count as
        iterations too, so that `max_iterations` gives the same x with them or without.
        """
        monitor = current()
        while used < min(steps, self.capacity) and monitor.step():
            if used == self.steps:
                self._append(product)
            used += 1
        return used

    def coefficients(self, weight: float, steps: int) -> tuple[Array, float]:
        """u in the first vectors of the basis, and the norm that its residual should have."""
        if not steps:
            return np.zeros(0), self.length
        y = self._solved(weight, np.eye(1, steps)[0] * self.length)
        return y, float(abs(self._beside[steps - 1] * y[-1]))

    def correction(self, weight: float, steps: int, residual: Array) -> Array:
        """The change to u that mends what rounding and the leaning left in its true residual."""
        along = np.einsum("ki,i->k", self._vectors[:steps], residual)
        return self.combined(self._solved(weight, along))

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
            fresh -= self._beside[k - 1] * self._vectors[k - 1]
        self._diagonal[k] = dot(fresh, latest)
        fresh -= self._diagonal[k] * latest
        self._straighten(fresh)
        self._beside[k] = norm(fresh)
        self._sums[k // GROUP] += self._signs[k] * latest
        self.steps += 1
        if self._beside[k] <= 1e3 * EPS * size:
            self.capacity = self.steps  # The space is invariant.
        else:
            np.divide(fresh, self._beside[k], out=self._vectors[k + 1])

    def _solved(self, weight: float, side: Array) -> Array:
        beside = self._beside[: side.size]
        bands = [np.roll(beside, 1), self._diagonal[: side.size] + weight, beside]
        return np.asarray(solve_banded((1, 1), bands, side, check_finite=False))

    def _straighten(self, fresh: Array) -> None:
        """Makes the next vector orthogonal to the basis, nearly enough."""
        k, earlier = self.steps, self._vectors[: self.steps + 1]
        if earlier.size < KERNELS_FROM:
            fresh -= (earlier @ fresh) @ earlier
            return
        from lsqfront_server.engine.operators.product_kernels import add_projections
        from lsqfront_server.engine.operators.sparse_products import SHARES, accumulate

        leanings = abs(np.einsum("gi,i->g", self._sums[: k // GROUP + 1], fresh))
        groups = np.flatnonzero(leanings > LEANING * norm(fresh))
        if not groups.size:
            return
        # The groups just after those would soon follow. The latest vector is straightened too,
        # or the recurrence would bring its leaning back.
        fours = min(GROUP * (2 * int(groups[-1]) + 1), k) // 4
        latest, parts = self._vectors[k], np.zeros((2, fresh.size))
        accumulate(
            lambda first, stop, out: add_projections(first, stop, earlier, fresh, latest, *out),
            [4 * (fours * share // SHARES) for share in range(SHARES + 1)],
            parts,
        )
        fresh -= parts[0]
        latest -= parts[1]
