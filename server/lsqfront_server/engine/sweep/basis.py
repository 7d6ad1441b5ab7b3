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
from lsqfront_server.engine.backend.memory import shared_bytes
from lsqfront_server.engine.backend.norms import dot, norm
from lsqfront_server.engine.backend.vectors import Vectors
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.solvers.contract import Method

MAX_VECTORS = 1000
"""Beyond this the projected problem is no longer small."""
SINGLE_PRECISION_BELOW = 1e6
"""A correction within this many times `tol` of x loses nothing by being kept to seven digits."""


class Basis:
    """Holds x = origin + Σ yᵢvᵢ. With constraints the origin is feasible and C vᵢ = 0."""

    def __init__(self, model: Model, rhs: RightHandSide) -> None:
        self._model = model
        self._rhs = rhs
        capacity = min(
            MAX_VECTORS, model.size, shared_bytes(model.memory_bytes) // (32 * model.size)
        )
        self._vectors = Vectors(model.size, capacity)
        self._origin: Array | None = None
        self._terms: dict[int, _ProjectedTerm] = {}
        self._short = 0.0

    @property
    def count(self) -> int:
        return len(self._vectors)

    @property
    def is_empty(self) -> bool:
        return self.count == 0 and self._origin is None

    @property
    def nbytes(self) -> int:
        return self._vectors.nbytes + 8 * self._model.size * len(self._terms)

    def seed(self, x: Array, tol: float) -> None:
        """Begins an empty basis with a solution."""
        if self._model.constraints:
            self._origin = x.copy()
        else:
            self.add(x)
            self._short = min(SINGLE_PRECISION_BELOW * tol, 1.0) * norm(x)

    def add(self, vector: Array, minus: Array | float = 0.0) -> bool:
        """Says whether the basis grew. The Gram matrices follow when they are next needed."""
        return self._vectors.append(vector, minus, self._short)

    def project(self, weights: Array, method: Method) -> Array:
        """The x that minimises the weighted cost within the basis."""
        active = [int(index) for index in np.flatnonzero(weights)]
        self._catch_up(active, method)
        shares = weights / weights.max()
        gram = sum(shares[index] * self._terms[index].gram for index in active)
        right_side = sum(shares[index] * self._terms[index].right_side for index in active)
        x = self._vectors.combination(_solve_semidefinite(np.asarray(gram), np.asarray(right_side)))
        if self._origin is not None:
            x += self._origin
        return x

    def _catch_up(self, active: list[int], method: Method) -> None:
        for index in active:
            if index not in self._terms:
                self._terms[index] = _ProjectedTerm(self._gradient_at_origin(index))
        for known in range(min(len(self._terms[index].right_side) for index in active), self.count):
            behind = [index for index in active if len(self._terms[index].right_side) == known]
            vector = self._vectors[known]
            products = [method.gram_product(index, vector) for index in behind]
            rows = self._vectors.inner_products(products, known + 1)
            for index, row in zip(behind, rows, strict=True):
                self._terms[index].extend(vector, row)

    def _gradient_at_origin(self, index: int) -> Array | None:
        term, target = products_of(self._model)[index], self._rhs.terms[index]
        if self._origin is not None:
            return -term.gradient(self._origin, target)[0]
        return None if target is None else term.quick.adjoint(term.part.weigh(target))


class _ProjectedTerm:
    """VᵀAᵀWAV and VᵀAᵀW(b − A origin)."""

    def __init__(self, gradient: Array | None) -> None:
        self._gradient = gradient
        self.gram = np.zeros((0, 0))
        self.right_side = np.zeros(0)

    def extend(self, vector: Array, row: Array) -> None:
        gram = np.empty((len(row), len(row)))
        gram[:-1, :-1] = self.gram
        gram[-1] = gram[:, -1] = row
        right_side = 0.0 if self._gradient is None else dot(vector, self._gradient)
        self.gram, self.right_side = gram, np.append(self.right_side, right_side)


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
