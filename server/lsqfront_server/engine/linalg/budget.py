"""Rough costs of iterating and of factoring, which say when to give up or hand over."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from lsqfront.ops import Convolution, Matrix, Rays
from lsqfront_server.engine.backend.background import PRODUCT_SECONDS
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights

SMALL = 200
"""Up to this many unknowns, dense linear algebra beats setting up anything else."""
SMALL_ENTRIES = 500_000
"""With more than this, a matrix of few unknowns repays the compiled kernels too."""
LARGE = 1000
"""Beyond this many unknowns, sparse QR beats dense QR, and iteration can beat a full factor."""
PATIENCE = 100.0
"""The seconds of iteration after which a solve is taken to be out of reach."""
QUICK_FACTOR = 5.0
"""A factor of fewer seconds is always worth trying."""
BLUR_SET_UP = 0.07
"""The seconds that CG takes on even a small blur."""
SHORTEST_TRIAL = 30
"""Iterations, which are enough for a probe where the preconditioner suits."""
STORED_ENTRY, UNKNOWN, ITERATION = 7e-10, 4e-8, 2e-4
"""The seconds that each adds to one iteration."""
DENSE_PRODUCT, SPARSE_PRODUCT, ANALYSIS = PRODUCT_SECONDS, 2e-9, 8e-8
"""The seconds for a multiplication in BLAS, for one in forming AᵀA, and for an entry of that."""
FACTOR_ENTRY, FORMED_ENTRY, AGGREGATED_ENTRY = 1e-8, 2e-8, 1.5e-7
"""The seconds for an entry of a sparse factor, an operator's matrix, and a multigrid level."""


def cholesky_seconds(size: int) -> float:
    return DENSE_PRODUCT * size**3 / 3


def eigenvector_seconds(size: int) -> float:
    """Measured: about fifteen Cholesky factors."""
    return 15 * cholesky_seconds(size)


def qr_seconds(rows: int, columns: int, *, pivots: bool = False) -> float:
    """Pivoting does half of its work a column at a time, at the speed of memory."""
    long, short = max(rows, columns), min(rows, columns)
    return DENSE_PRODUCT * (long - short / 3) * short**2 * (4 if pivots else 2)


def gram_seconds(parts: Iterable[WeightedOperator]) -> float:
    """To form AᵀWA for each, and A first where that is not at hand."""
    seconds = 0.0
    for part in parts:
        entries, (rows, size) = part.operator.entries, part.operator.shape
        if not part.is_dense:
            if "gram" not in vars(part):
                seconds += FORMED_ENTRY * entries + SPARSE_PRODUCT * entries**2 / max(rows, 1)
        elif isinstance(part.operator, Matrix) and "_gram_of_dense" not in vars(part):
            seconds += DENSE_PRODUCT * rows * size**2 / 2
    return seconds


def traced_bytes(model: Model) -> int:
    """The memory of the matrices that rays turn into."""
    return int(12 * sum(op.entries for op in model.operators() if isinstance(op, Rays)))


def require_room(model: Model) -> None:
    vectors = 20 * model.size + 4 * sum(part.rows for part in model.parts)
    needed = traced_bytes(model) + 8 * vectors
    require_fit(needed, model.memory_bytes, "its vectors and rays")


def iteration_seconds(model: Model) -> float:
    stored = sum(op.entries for op in model.operators() if isinstance(op, Matrix | Rays))
    passes = 2 if _blurs(model) else 1  # Its transforms take as long as all the rest.
    return STORED_ENTRY * stored + passes * (UNKNOWN * model.size + ITERATION)


def iteration_limit(model: Model, weights: Weights | None = None) -> int:
    """When to give up, which is sooner at weights that often leave x all but undetermined."""
    affordable = max(PATIENCE / (iteration_seconds(model) + 1e-3), 3000)
    if weights is not None:
        used = [term for term, weight in zip(model.terms, weights.values, strict=True) if weight]
        is_bare = all(isinstance(term.operator, Convolution | Rays) for term in used)
        affordable /= 40 if weights.is_limit else 20 if is_bare else 1
    return int(min(affordable, 50 * model.size + 200))


def worthwhile_steps(model: Model, size: int) -> int:
    """The iterations that take as long as solving by a full factor of this size, within reason."""
    steps = 4 * cholesky_seconds(size) / iteration_seconds(model)
    return min(max(int(steps), 300), iteration_limit(model))


def trial_iterations(model: Model, is_sweep: bool) -> float:
    """How long CG's probe may run before a factor would have been quicker; 0 if it always is."""
    seconds, entries = _factor_costs(model)
    if not can_factor(model) or 20 * entries > model.memory_bytes:
        return math.inf
    if _blurs(model) and seconds < BLUR_SET_UP * (3 if is_sweep else 1):
        return 0
    # The solve takes twice as many as the probe, and a sweep takes several solves.
    return max(seconds / iteration_seconds(model) / (6 if is_sweep else 3), SHORTEST_TRIAL)


def spreads_widely(model: Model) -> bool:
    """Whether a wide blur or a projection on a grid makes any sparse factor nearly full."""
    return any(
        isinstance(op, Convolution | Rays)
        and op.entries > 30 * model.size
        and max(op.grid) < model.size
        for op in model.operators()
    )


def can_factor(model: Model) -> bool:
    """Not if it `spreads_widely` on a large image, which would take minutes."""
    is_large = model.size > 20_000 and spreads_widely(model)
    return not is_large or _factor_costs(model)[0] < QUICK_FACTOR


def _factor_costs(model: Model) -> tuple[float, float]:
    """The seconds and the entries of a factor, taken to be full unless blurs set its pattern."""
    size, blurs = model.size, _blurs(model)
    gram = sum(p.operator.entries**2 / max(p.rows, 1) for p in model.parts if not p.is_dense)
    products, pattern = size**3 / 3, min(size**2, gram)
    others = [op for op in model.operators() if not op.parts and op not in blurs]
    if blurs and all(op.entries <= 30 * size for op in others) and not model.has_high_fill_in:
        products = min(products, max(map(_dissection_products, blurs)))
        pattern = min(pattern, 2 * sum(blur.entries for blur in blurs))
    seconds = DENSE_PRODUCT * products + SPARSE_PRODUCT * gram + ANALYSIS * (pattern + 20 * size)
    return seconds, math.sqrt(products * size)


def _blurs(model: Model) -> list[Convolution]:
    blurs = (op for op in model.operators() if isinstance(op, Convolution))
    return [blur for blur in blurs if blur.shape[1] == model.size]


def _dissection_products(blur: Convolution) -> float:
    """Nested dissection cuts the grid by slabs as thick as the blur (George, 1973)."""
    kernel = blur.kernel
    fullness = (np.count_nonzero(kernel) / kernel.size) ** (1 / kernel.ndim)
    thickness = np.maximum(fullness * (np.array(kernel.shape) - 1), 1)
    *_, second, longest = 1.0, *sorted(np.maximum(blur.grid / thickness, 1))
    cells = math.prod(blur.grid)
    slab = cells / longest
    return float(min(cells * slab**2, 10 * slab**3 * longest / second))
