"""A term as iterative methods use it: through its products, without forming AᵀA."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Diagonal, Identity, Matrix, Operator, Scaled
from lsqfront.ops.convolution import Convolution
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.linalg.blur_gram import BlurGram
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import Model, Part

BIG = 500_000
"""A matrix with fewer entries is multiplied quickly enough without threads or numba."""
SAMPLES = 16
WORK = 1e11
"""About a minute of products, counted in matrix entries."""


class Multiplier(Protocol):
    def apply(self, x: Array, /) -> Array: ...

    def adjoint(self, y: Array, /) -> Array: ...


class Products:
    """One term. `core` is its operator without any `Scaled` wrappers, which `factor` undoes."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.core: Operator = part.operator
        self.factor = 1.0
        self._pulled: tuple[Array, Array, float] | None = None
        while isinstance(self.core, Scaled):
            self.factor *= self.core.factor
            self.core = self.core.operator

    @property
    def is_stored(self) -> bool:
        """Whether its products read a matrix entry by entry."""
        return isinstance(self.core, Matrix | Rays)

    @cached_property
    def observed_rows(self) -> int:
        weights = self.part.row_weights
        return self.part.rows if weights is None else int(np.count_nonzero(weights))

    @property
    def strength(self) -> float:
        """What AᵀWA is of coreᵀcore, were the row weights all equal to their mean."""
        weights = self.part.row_weights
        return self.factor**2 * (1.0 if weights is None else float(weights.mean()))

    def add_gradient(
        self, total: Array | None, weight: float, x: Array, target: Array | None, is_rough: bool
    ) -> tuple[Array, float]:
        """`total`, which may be overwritten, plus `weight` times the gradient; and the cost."""
        grid = self.part.operator
        is_plain = target is None and self.part.row_weights is None and x.size >= BIG / 10
        if isinstance(grid, GridDifferences) and is_plain and not grid.diagonals:
            from lsqfront_server.engine.linalg.product_kernels import add_differences

            total = np.zeros(x.size) if total is None else total
            spans = [math.prod(grid.grid[axis:]) for axis in range(len(grid.grid) + 1)]
            x = np.ascontiguousarray(x)
            return total, sum(add_differences(x, *axis, weight, total) for axis in pairwise(spans))
        gradient, cost = self.gradient(x, target, is_rough)
        if weight != 1:
            gradient *= weight
        return gradient if total is None else np.add(total, gradient, out=total), cost

    def gradient(
        self, x: Array, target: Array | None = None, is_rough: bool = False
    ) -> tuple[Array, float]:
        """AᵀW(Ax − b) as a new array, and the cost.

        `is_rough` allows a quicker way, which rounds in proportion to b and not to the misfit.
        """
        if self._blur_gram is not None and (target is None or is_rough):
            gradient = self._blur_gram(x)
            if target is None:
                return gradient, float(x @ gradient)
            if self._pulled is None or self._pulled[0] is not target:
                self._pulled = target, self.part.pull_back(target), float(target @ target)
            _, pulled, energy = self._pulled
            gradient -= pulled
            cost = float(x @ gradient - x @ pulled) + energy
            if cost > 1e-5 * energy:
                return gradient, cost
        misfit = self.quick.apply(x) if target is None else self.quick.apply(x) - target
        pull = self.part.weigh(misfit)
        return self.quick.adjoint(pull), float(pull @ misfit)

    def samples(self) -> Iterator[Array]:
        """Random vectors whose covariance is AᵀWA."""
        random, weights = np.random.default_rng(0), self.part.row_weights
        roots = 1.0 if weights is None else np.sqrt(weights, dtype=float)
        for _ in range(SAMPLES):
            yield self.quick.adjoint(roots * random.standard_normal(self.part.rows))

    @cached_property
    def diagonal(self) -> Array:
        """The diagonal of AᵀWA; to within about a third where the entries are not at hand."""
        if isinstance(self.core, Matrix | Identity | Diagonal):
            matrix = self.core.values if isinstance(self.core, Matrix) else self.core.to_sparse()
            weights = self.part.weight_diagonal()
            return self.factor**2 * np.asarray(weights @ (matrix * matrix))
        return np.asarray(sum(sample**2 for sample in self.samples())) / SAMPLES

    @cached_property
    def quick(self) -> Multiplier:
        """The products of A, without W."""
        is_dense = isinstance(self.core, Matrix) and self.core.is_dense
        if not self.is_stored or is_dense or self.core.entries < BIG:
            return self.part.operator
        from lsqfront_server.engine.linalg.quick_products import quickest

        return quickest(self.part.operator)

    @cached_property
    def _blur_gram(self) -> BlurGram | None:
        blur = self.part.operator
        if not isinstance(blur, Convolution) or self.part.row_weights is not None:
            return None
        is_large = all(
            side >= 12 * taps for side, taps in zip(blur.grid, blur.kernel.shape, strict=True)
        )
        return BlurGram(blur) if is_large else None


def traced_bytes(model: Model) -> int:
    """The memory of the matrices that rays turn into."""
    return int(12 * sum(op.entries for op in model.operators() if isinstance(op, Rays)))


def require_room(model: Model) -> None:
    vectors = 20 * model.size + 4 * sum(part.rows for part in model.parts)
    needed = traced_bytes(model) + 8 * vectors
    if needed > model.memory_bytes:
        raise Unsuited(f"it needs {needed / 1e9:.1f} GB, over {model.memory_bytes / 1e9:.1f} GB")


def iteration_limit(model: Model, is_limit: bool) -> int:
    """When to give up. A limit of the weights gets less, being often singular or nearly so."""
    affordable = max(WORK / _iteration_work(model), 2000)
    return int(min(affordable / (40 if is_limit else 1), 50 * model.size + 200))


def worth_of_a_factor(model: Model) -> int:
    """The iterations after which even a full factor would have been quicker."""
    if any(part.operator.entries == math.inf for part in model.parts):
        return sys.maxsize
    return int(max(model.size**3 / 60 / _iteration_work(model), 1000))


def _iteration_work(model: Model) -> float:
    stored = sum(op.entries for op in model.operators() if isinstance(op, Matrix | Rays))
    return stored + 50 * model.size + 1e6


def error_within(model: Model, bound: float, x: Array, scales: Array | None = None) -> float:
    """The worst relative error of x, given a bound on the norm of its error over `scales`."""
    scales = np.ones(x.size) if scales is None else scales
    worst = 0.0
    for block in (slice(0, x.size), *model.blocks):
        if scales[block].size:
            change = np.zeros(x.size)
            change[block][0] = bound * scales[block].max()
            worst = max(worst, model.relative_error(change, x))
    return worst
