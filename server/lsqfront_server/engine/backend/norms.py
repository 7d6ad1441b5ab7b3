"""Inner products and norms of long vectors."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array

EPS = float(np.finfo(np.float64).eps)


def dot(one: Array, other: Array) -> float:
    """On long vectors, BLAS would leave its threads spinning on the cores that kernels need."""
    return float(one @ other if one.size < 10_000 else np.einsum("i,i", one, other))


def norm(vector: Array) -> float:
    """The 2-norm, also where the squares would overflow or underflow."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        squared = dot(vector, vector)
        if 1e-280 < squared < 1e280:
            return float(squared**0.5)
        peak = float(np.abs(vector).max(initial=0.0))
        return peak * float(np.linalg.norm(vector / peak)) if 0 < peak < np.inf else peak
