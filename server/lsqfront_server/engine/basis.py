"""The subspace that the points of a sweep share.

x(λ) is rational in λ and lies close to a few dozen vectors. The basis keeps each term's Gram
matrix on those vectors, so the best x in their span costs one small solve and one pass over
them. Each vector is a correction to a projection, hence already orthogonal to the earlier ones
in the energy norm at its own weights, so no passes are spent on orthogonalising.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from lsqfront.arrays import Array
from lsqfront_server.engine.method import Method
from lsqfront_server.engine.model import Model, Targets, norm

MAX_VECTORS = 1000
KERNELS_FROM = 100_000
"""With this many unknowns the basis outgrows the cache, and each pass over it counts."""


class Basis:
    """Holds x = origin + Σ yᵢvᵢ. With constraints the origin is feasible and C vᵢ = 0."""

    def __init__(self, model: Model, targets: Targets) -> None:
        self._model = model
        self._targets = targets
        self._capacity = min(MAX_VECTORS, model.size, model.memory_bytes // (32 * model.size))
        self._vectors = np.empty((0, model.size))
        self._origin: Array | None = None
        self._terms: dict[int, _ProjectedTerm] = {}
        self.count = 0

    @property
    def is_empty(self) -> bool:
        return self.count == 0 and self._origin is None

    @property
    def nbytes(self) -> int:
        return 8 * self._model.size * (self.count + len(self._terms))

    def seed(self, x: Array) -> None:
        """Begins an empty basis with a solution."""
        if self._model.constraints:
            self._origin = x.copy()
        else:
            self.add(x)

    def add(self, vector: Array, minus: Array | float = 0.0) -> bool:
        """Says whether the basis grew. The Gram matrices follow when they are next needed."""
        if self.count == self._capacity:
            return False
        if not len(self._vectors):
            # Rows that are never written take no memory.
            self._vectors = np.empty((self._capacity, self._model.size))
        row = np.subtract(vector, minus, out=self._vectors[self.count])
        with np.errstate(all="ignore"):
            is_moderate = 1e-60 < _inner_products(row[None], [row]).item() < 1e60
        if not is_moderate:
            if not 1e-300 < (size := norm(row)) < np.inf:
                return False
            row /= size
        self.count += 1
        return True

    def project(self, weights: Array, method: Method) -> Array:
        """The x that minimises the weighted cost within the basis."""
        vectors = self._vectors[: self.count]
        active = [int(index) for index in np.flatnonzero(weights)]
        self._catch_up(active, method)
        shares = weights / weights.max()
        gram = sum(shares[index] * self._terms[index].gram for index in active)
        pull = sum(shares[index] * self._terms[index].pull for index in active)
        x = _combination(_solve_semidefinite(np.asarray(gram), np.asarray(pull)), vectors)
        if self._origin is not None:
            x += self._origin
        return np.asarray(x)

    def _catch_up(self, active: list[int], method: Method) -> None:
        for index in active:
            if index not in self._terms:
                self._terms[index] = _ProjectedTerm(self._gradient_at_origin(index))
        for known in range(min(len(self._terms[index].pull) for index in active), self.count):
            behind = [index for index in active if len(self._terms[index].pull) == known]
            products = [method.gram_product(index, self._vectors[known]) for index in behind]
            rows = _inner_products(self._vectors[: known + 1], products)
            for index, row in zip(behind, rows, strict=True):
                self._terms[index].extend(self._vectors[known], row)

    def _gradient_at_origin(self, index: int) -> Array | None:
        part, target = self._model.terms[index], self._targets.terms[index]
        if self._origin is not None:
            return -part.pull_back(part.misfit(self._origin, target))
        return None if target is None else part.pull_back(target)


class _ProjectedTerm:
    """VᵀAᵀWAV and VᵀAᵀW(b − A origin)."""

    def __init__(self, gradient: Array | None) -> None:
        self._gradient = gradient
        self.gram = np.zeros((0, 0))
        self.pull = np.zeros(0)

    def extend(self, vector: Array, row: Array) -> None:
        gram = np.empty((len(row), len(row)))
        gram[:-1, :-1] = self.gram
        gram[-1] = gram[:, -1] = row
        pull = 0.0 if self._gradient is None else _inner_products(vector[None], [self._gradient])
        self.gram, self.pull = gram, np.append(self.pull, pull)


def _combination(shares: Array, vectors: Array) -> Array:
    if vectors.shape[1] < KERNELS_FROM:
        return np.asarray(shares @ vectors)
    from lsqfront_server.engine.linalg import basis_kernels

    return basis_kernels.combination(shares, vectors)


def _inner_products(vectors: Array, others: list[Array]) -> Array:
    """A row for each of the others."""
    if vectors.shape[1] < KERNELS_FROM:
        return np.array([vectors @ other for other in others])
    from lsqfront_server.engine.linalg import basis_kernels

    return basis_kernels.inner_products(vectors, others)


def _solve_semidefinite(matrix: Array, vector: Array) -> Array:
    """Pivoted Cholesky, which leaves out vectors that the others already span."""
    result = np.zeros(len(vector))
    diagonal = matrix.diagonal()
    if not (diagonal > 0).any() or not np.isfinite(matrix).all():
        return result
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    factor, pivots, rank, _ = lapack.dpstrf(matrix * scale * scale[:, None], tol=1e-14)
    kept = pivots[:rank] - 1
    result[kept] = lapack.dpotrs(factor[:rank, :rank], (vector * scale)[kept])[0]
    return result * scale
