"""Rough costs of iterating and of factoring, which say when to give up or hand over."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.ops import Convolution, Matrix, Rays
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import Model

PATIENCE = 100.0
"""The seconds of iteration after which a solve is taken to be out of reach."""
QUICK_FACTOR = 5.0
"""A factor of fewer seconds is always worth trying."""
STORED_ENTRY, UNKNOWN, ITERATION = 1e-9, 5e-8, 1e-4
"""The seconds that each adds to one iteration."""
DENSE_PRODUCT, SPARSE_PRODUCT, ORDERING = 4e-11, 2e-9, 2e-6
"""The seconds of one multiplication in BLAS, of one in forming AᵀA, and to order one unknown."""


def traced_bytes(model: Model) -> int:
    """The memory of the matrices that rays turn into."""
    return int(12 * sum(op.entries for op in model.operators() if isinstance(op, Rays)))


def require_room(model: Model) -> None:
    vectors = 20 * model.size + 4 * sum(part.rows for part in model.parts)
    needed = traced_bytes(model) + 8 * vectors
    if needed > model.memory_bytes:
        raise Unsuited(f"it needs {needed / 1e9:.1f} GB, over {model.memory_bytes / 1e9:.1f} GB")


def iteration_seconds(model: Model) -> float:
    stored = sum(op.entries for op in model.operators() if isinstance(op, Matrix | Rays))
    return STORED_ENTRY * stored + UNKNOWN * model.size + ITERATION


def iteration_limit(model: Model, is_limit: bool) -> int:
    """When to give up. A limit of the weights gets less, being often singular or nearly so."""
    affordable = max(PATIENCE / (iteration_seconds(model) + 1e-3), 2000)
    return int(min(affordable / (40 if is_limit else 1), 50 * model.size + 200))


def can_factor(model: Model) -> bool:
    """Not with a wide blur or a projection on a large image, which would take minutes."""
    is_wide = any(
        isinstance(op, Convolution | Rays)
        and op.entries > 30 * model.size
        and max(op.grid) < model.size
        for op in model.operators()
    )
    return not is_wide or model.size <= 20_000 or factor_seconds(model) < QUICK_FACTOR


def factor_seconds(model: Model) -> float:
    """For the normal equations, whose factor is taken to be full unless a blur sets its pattern."""
    size, operators = model.size, [part.operator for part in model.parts]
    gram = sum(op.entries**2 / max(op.shape[0], 1) for op in operators if _is_sparse(op))
    products = size**3 / 3
    blurs = [op for op in model.operators() if isinstance(op, Convolution)]
    if blurs and not any(isinstance(op, Rays) for op in model.operators()):
        products = min(products, max(map(_dissection_products, blurs)))
    return DENSE_PRODUCT * products + SPARSE_PRODUCT * gram + ORDERING * size


def _is_sparse(operator: object) -> bool:
    return not (isinstance(operator, Matrix) and operator.is_dense)


def _dissection_products(blur: Convolution) -> float:
    """Nested dissection cuts the grid by slabs as thick as the blur (George, 1973)."""
    kernel = blur.kernel
    fullness = (np.count_nonzero(kernel) / kernel.size) ** (1 / kernel.ndim)
    thickness = np.maximum(fullness * (np.array(kernel.shape) - 1), 1)
    *_, second, longest = 1.0, *sorted(np.maximum(blur.grid / thickness, 1))
    cells = math.prod(blur.grid)
    slab = cells / longest
    return float(min(cells * slab**2, 10 * slab**3 * longest / second))
