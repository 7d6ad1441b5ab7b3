"""A term as iterative methods use it: through its products, without forming AᵀA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Diagonal, Identity, Matrix, Operator, Scaled
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import Model, Part

COMPILE_FROM = 500_000
"""A matrix with fewer entries is multiplied quickly enough without loading numba."""
SAMPLES = 16
WORK = 1e11
"""About a minute of products, counted in matrix entries."""


class Products:
    """One term. `core` is its operator without any `Scaled` wrappers, which `factor` undoes."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.core: Operator = part.operator
        self.factor = 1.0
        while isinstance(self.core, Scaled):
            self.core, self.factor = self.core.operator, self.factor * self.core.factor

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

    def gradient(self, x: Array, target: Array | None = None) -> tuple[Array, float]:
        """AᵀW(Ax − b) as a new array, and the cost."""
        if self._row_pass is not None:
            return self._row_pass(x, target)
        misfit = self.part.misfit(x, target)
        pull = self.part.weigh(misfit)
        return self.part.operator.adjoint(pull), float(pull @ misfit)

    def samples(self) -> Iterator[Array]:
        """Random vectors whose covariance is AᵀWA."""
        random, weights = np.random.default_rng(0), self.part.row_weights
        roots = 1.0 if weights is None else np.sqrt(weights, dtype=float)
        for _ in range(SAMPLES):
            yield self.part.operator.adjoint(roots * random.standard_normal(self.part.rows))

    @cached_property
    def diagonal(self) -> Array:
        """The diagonal of AᵀWA; to within about a third where the entries are not at hand."""
        if isinstance(self.core, Matrix | Identity | Diagonal):
            matrix = self.core.values if isinstance(self.core, Matrix) else self.core.to_sparse()
            weights = self.part.weigh(np.ones(self.part.rows))
            return self.factor**2 * np.asarray(weights @ (matrix * matrix))
        return np.asarray(sum(sample**2 for sample in self.samples())) / SAMPLES

    @cached_property
    def _row_pass(self) -> Callable[[Array, Array | None], tuple[Array, float]] | None:
        is_sparse = self.is_stored and not (isinstance(self.core, Matrix) and self.core.is_dense)
        if not (is_sparse and COMPILE_FROM <= self.core.entries < 2**31):
            return None
        from lsqfront_server.engine.linalg.row_kernels import RowPass

        return RowPass(self.part.matrix, self.part.row_weights)


def stored_entries(model: Model) -> float:
    return sum(op.entries for op in model.operators() if isinstance(op, Matrix | Rays))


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
    affordable = max(WORK / (stored_entries(model) + 50 * model.size + 1e6), 2000)
    return int(min(affordable / (20 if is_limit else 1), 50 * model.size + 200))
