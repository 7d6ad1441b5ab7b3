"""Long double arithmetic on small matrices, and a coarser copy of it that reveals its rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.method import Unsuited

Wide = np.longdouble
COARSE_BITS = 11


def wide(values: Any) -> Array:
    return np.asarray(values, dtype=Wide)


def coarse(values: Array) -> Array:
    """Rounds away the last `COARSE_BITS` bits, by Veltkamp's splitting."""
    lifted = values * (2**COARSE_BITS + 1)
    return lifted - (lifted - values)


def inverse(matrices: Array) -> Array:
    """Inverts a stack in double precision, which LAPACK has, and refines by Newton's method."""
    try:
        result = wide(np.linalg.inv(matrices.astype(float)))
    except np.linalg.LinAlgError:
        raise Unsuited("a Riccati step is singular") from None
    for _ in range(2):
        defect = np.eye(matrices.shape[-1]) - matrices @ result
        result += result @ defect
    # These products do not change with the units of the states.
    if not np.abs(defect * defect.mT).max() < 1e-16:
        raise Unsuited("a Riccati step is too ill-conditioned")
    return result


def definite_inverse(matrices: Array, otherwise: str) -> Array:
    """Inverts positive definite matrices in any units, or declines with the reason given."""
    units = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))[..., None]
    if units.all():
        scaled = matrices / units / units.mT
        if np.linalg.eigvalsh(scaled.astype(float)).min() > 1e-12:
            return np.asarray(inverse(scaled) / units / units.mT)
    raise Unsuited(otherwise)
