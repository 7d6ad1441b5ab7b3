"""Long double arithmetic on small matrices, and a coarser copy of it that reveals its rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited

Wide = np.longdouble
WIDE_EPS = float(np.finfo(Wide).eps)
COARSE_EPS = max(2**11 * WIDE_EPS, EPS)
"""Plain double precision, unless the platform's long double is no wider than that."""


def wide(values: Any) -> Array:
    return np.asarray(values, dtype=Wide)


def coarse(values: Array) -> Array:
    """Doubles rounded to `COARSE_EPS`, by Veltkamp's splitting."""
    values = np.asarray(values, float)
    lifted = values * (COARSE_EPS / EPS + 1)
    return lifted - (lifted - values)


def solve(matrix: Array, sides: Array, refinements: int) -> Array:
    """Solves in double precision, which LAPACK has, and then refines this many times."""
    rounded = matrix.astype(float)
    result = np.linalg.solve(rounded, sides.astype(float)).astype(matrix.dtype)
    # On long doubles, `dot` is several times quicker than `@`.
    multiply = np.dot if matrix.ndim == 2 else np.matmul
    for _ in range(refinements):
        result += np.linalg.solve(rounded, (sides - multiply(matrix, result)).astype(float))
    return result


def definite_inverse(matrices: Array, otherwise: str) -> tuple[Array, float]:
    """The inverses of definite matrices in any units, and a bound on their relative error.

    Declines, with the reason given, where a matrix is nearly singular.
    """
    size = matrices.shape[-1]
    units = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))[..., None]
    if not units.all():
        raise Unsuited(otherwise)
    if np.count_nonzero(matrices) == units.size:
        return np.eye(size) / units**2, WIDE_EPS
    scaled = matrices / units / units.mT
    smallest = float(np.linalg.eigvalsh(scaled.astype(float)).min())
    if not smallest > 1e-12:
        raise Unsuited(otherwise)
    inverse = solve(scaled, np.eye(size), refinements=1 if smallest > 1e-3 else 3)
    return inverse / units / units.mT, 16 * size * WIDE_EPS / smallest
