"""A term as iterative methods use it: through its products, without forming AᵀA."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Diagonal, Differences, Identity, Matrix, Operator, Scaled
from lsqfront.ops.convolution import Convolution
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.backend.norms import dot, norm
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide

if TYPE_CHECKING:
    from lsqfront_server.engine.operators.blur_products import BlurGram
    from lsqfront_server.engine.operators.sparse_products import SparseRows

KERNELS_FROM = 100_000
"""An operator with fewer entries is multiplied quickly enough without threads or numba."""
CELLS_FROM = 10_000
"""The same for the cells of a grid, each of which has several entries."""
BLUR_GRAM_FROM = 150_000
"""On fewer cells, its extra transforms along the faces cost more than it saves."""
SAMPLES = 16
"""Random products that estimate a diagonal, to √(2/16) of each entry: enough to precondition."""

may_overflow = np.errstate(over="ignore", invalid="ignore", divide="ignore")
"""Decorates work in which a result beyond float64 ends as an infinite cost or error."""


class Multiplier(Protocol):
    def apply(self, x: Array, /) -> Array: ...

    def adjoint(self, y: Array, /) -> Array: ...


class Products:
    """One term. `core` is its operator without any `Scaled` wrappers, which `factor` undoes."""

    def __init__(self, part: WeightedOperator) -> None:
        self.part = part
        self.core: Operator = part.operator
        self.factor = 1.0
        while isinstance(self.core, Scaled):
            self.factor *= self.core.factor
            self.core = self.core.operator

    @cached_property
    def observed_rows(self) -> int:
        weights = self.part.row_weights
        return self.part.rows if weights is None else int(np.count_nonzero(weights))

    @property
    def strength(self) -> float:
        """What AᵀWA is of coreᵀcore, were the row weights all equal to their mean."""
        weights = self.part.row_weights
        return self.factor**2 * (1.0 if weights is None else float(weights.mean()))

    @cached_property
    @may_overflow
    def gain(self) -> float:
        """About ‖√W Av‖ / ‖v‖ for a random v."""
        core, weights = self.core, self.part.row_weights
        rows, size = core.shape
        if isinstance(core, GridDifferences) and core.spacing is not None:
            length = math.sqrt(2) * norm(core.row_gains())
        elif isinstance(core, Identity | GridDifferences):
            length = math.sqrt(core.entries)
        elif isinstance(core, Differences):
            stencils = core.stencils()[: 1 if core.positions is None else None]
            length = norm(stencils.ravel()) * math.sqrt(rows / max(len(stencils), 1))
        elif isinstance(core, Matrix) and weights is None:
            length = norm(core.values.ravel() if core.is_dense else core.values.data)
        else:
            return self.misfit_norm(np.random.default_rng(0).normal(0, size**-0.5, size), None)
        share = 1.0 if weights is None or not rows else float(weights.mean())
        return abs(self.factor) * length * math.sqrt(share / size)

    @may_overflow
    def add_gradient(
        self,
        total: Array | None,
        weight: float,
        x: Array,
        target: Array | None,
        needs_cost: bool = True,
    ) -> tuple[Array, float]:
        """`total`, which may be overwritten, plus `weight` times the gradient; and the cost."""
        operator, row_weights = self.part.operator, self.part.row_weights
        if self._sparse_rows is not None:
            total = np.zeros(x.size) if total is None else total
            return total, self._sparse_rows.add_gradient(total, weight, x, target)
        is_plain = target is None and row_weights is None and x.size >= CELLS_FROM
        if (
            isinstance(operator, GridDifferences)
            and is_plain
            and not (operator.diagonals or operator.spacing)
        ):
            from lsqfront_server.engine.operators.product_kernels import add_laplacian

            total = np.zeros(x.size) if total is None else total
            return total, add_laplacian(operator.grid, total, weight, x)
        by_gram = self._by_blur_gram(x, needs_cost) if target is None else None
        gradient, cost = by_gram or self._by_misfit(x, target)
        if weight != 1:
            gradient *= weight
        return gradient if total is None else np.add(total, gradient, out=total), cost

    def gradient(self, x: Array, target: Array | None = None) -> tuple[Array, float]:
        """AᵀW(Ax − b) as a new array, and the cost."""
        return self.add_gradient(None, 1.0, x, target)

    def gram_product(self, x: Array) -> Array:
        """AᵀWAx as a new array."""
        return self.add_gradient(None, 1.0, x, None, needs_cost=False)[0]

    @may_overflow
    def cost(self, x: Array, target: Array | None) -> float:
        misfit = self._misfit(x, target)
        return dot(misfit, self.part.weigh(misfit))

    def misfit_norm(self, x: Array, target: Array | None) -> float:
        """The root of the cost, also where the cost leaves the range of float64."""
        return norm(self._roots * self._misfit(x, target))

    def samples(self) -> Iterator[Array]:
        """Random vectors whose covariance is AᵀWA."""
        random, roots = np.random.default_rng(0), self._roots
        for _ in range(SAMPLES):
            yield self.quick.adjoint(roots * random.standard_normal(self.part.rows))

    @cached_property
    def diagonal(self) -> Array:
        """The diagonal of AᵀWA; to within about a third where the entries are not at hand."""
        if isinstance(self.core, Matrix | Identity | Diagonal | GridDifferences):
            matrix = self.core.values if isinstance(self.core, Matrix) else self.core.to_sparse()
            weights = self.part.weight_diagonal()
            return self.factor**2 * np.asarray(weights @ matrix**2)
        return np.asarray(sum(sample**2 for sample in self.samples())) / SAMPLES

    @cached_property
    def quick(self) -> Multiplier:
        """The products of A, without W."""
        return self._symmetric_rays or self._sparse_rows or self.part.operator

    @property
    def _roots(self) -> float | Array:
        weights = self.part.row_weights
        return 1.0 if weights is None else np.sqrt(weights, dtype=float)

    def _misfit(self, x: Array, target: Array | None) -> Array:
        return self.quick.apply(x) if target is None else self.quick.apply(x) - target

    def _by_misfit(self, x: Array, target: Array | None) -> tuple[Array, float]:
        misfit = self._misfit(x, target)
        weighted = self.part.weigh(misfit)
        return self.quick.adjoint(weighted), dot(weighted, misfit)

    def _by_blur_gram(self, x: Array, needs_cost: bool) -> tuple[Array, float] | None:
        """None where the cost is wanted, and is a small difference of large numbers."""
        if self._blur_gram is None:
            return None
        gradient = self._blur_gram(x)
        cost = dot(x, gradient)
        is_accurate = not needs_cost or 1e-5 * self._blur_gram.peak * dot(x, x) < cost < math.inf
        return (gradient, cost) if is_accurate else None

    @cached_property
    def _blur_gram(self) -> BlurGram | None:
        blur = self.part.operator
        if not isinstance(blur, Convolution) or self.part.row_weights is not None:
            return None
        is_narrow = (np.array(blur.grid) >= 16 * np.array(blur.kernel.shape)).all()
        if not is_narrow or blur.shape[1] < BLUR_GRAM_FROM:
            return None
        from lsqfront_server.engine.operators.blur_products import BlurGram

        return BlurGram(blur)

    @cached_property
    def _symmetric_rays(self) -> Multiplier | None:
        rays = self.part.operator
        if not isinstance(rays, Rays) or rays.entries < 3 * KERNELS_FROM:
            return None
        from lsqfront_server.engine.operators.ray_products import symmetric_rays

        return symmetric_rays(rays)

    @cached_property
    def _sparse_rows(self) -> SparseRows | None:
        is_sparse = self.part.is_sparse_matrix or isinstance(self.core, Rays)
        if not is_sparse or not KERNELS_FROM <= self.core.entries < 2**31 or self._symmetric_rays:
            return None
        from lsqfront_server.engine.operators.sparse_products import SparseRows

        return SparseRows(self.part.matrix, self.part.row_weights)


_SHARED: WeakKeyDictionary[Model, list[Products]] = WeakKeyDictionary()


def products_of(model: Model) -> list[Products]:
    """One for each term, shared by all who work on the model, so that set-up is done once."""
    return _shared(model)[: len(model.terms)]


def constraint_products_of(model: Model) -> list[Products]:
    return _shared(model)[len(model.terms) :]


def _shared(model: Model) -> list[Products]:
    if model not in _SHARED:
        _SHARED[model] = [Products(part) for part in model.parts]
    return _SHARED[model]


def weighted_gradient(
    terms: Sequence[Products], weights: Array, x: Array, rhs: RightHandSide | None = None
) -> tuple[Array, Array]:
    """Σ λAᵀW(Ax − b), and the costs of the terms that have any weight.

    Without `rhs` it is only the product with H, and the costs are not to be used.
    """
    total, costs = None, np.zeros(len(terms))
    for index in np.flatnonzero(weights).tolist():
        target = rhs.terms[index] if rhs else None
        term, needs_cost = terms[index], rhs is not None
        total, costs[index] = term.add_gradient(total, weights[index], x, target, needs_cost)
    return np.zeros(x.size) if total is None else total, costs


def gradient_sizes(terms: Sequence[Products], weights: Array, costs: Array) -> Array:
    """The usual size of λAᵀW(Ax − b), for each term that has any."""
    each = zip(terms, weights, costs, strict=True)
    return np.array([w * math.sqrt(c * t.diagonal.mean()) for t, w, c in each if w > 0 and c > 0])


def spoils_multipliers(unbalanced: float, gradient: Array, sizes: Array, tol: float) -> bool:
    """Whether a gradient that no multiplier balances matters beside the whole or any term's.

    A stiff term turns an error that is too small to show in x into a large gradient.
    """
    return unbalanced > 1000 * tol * max(norm(gradient), sizes.min(initial=math.inf))


def error_within(model: Model, bound: float, x: Array, scales: Array | None = None) -> float:
    """The worst relative error of x, given a bound on the norm of its error over `scales`."""
    if not model.blocks:
        largest = bound if scales is None else bound * scales.max()
        return model.relative_error(np.array([largest]), x)
    scales = np.ones(x.size) if scales is None else scales
    worst = 0.0
    for block in (slice(0, x.size), *model.blocks):
        if scales[block].size:
            change = np.zeros(x.size)
            change[block][0] = bound * scales[block].max()
            worst = max(worst, model.relative_error(change, x))
    return worst
