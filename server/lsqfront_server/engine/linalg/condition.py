"""Estimates ‖H⁻¹‖ from one solve with a factor of H, and from that how fast refinement converges.

H is positive definite and is taken as scaled to a unit diagonal. That scaling is within a factor n
of the best (van der Sluis, 1969), and the errors of a Cholesky factor do not depend on it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, dot, norm

FACTOR_ERROR = 32 * EPS
"""A factor's backward error, with a margin for an estimate that falls short.

Times ‖H⁻¹‖, it bounds the share of an error that a step of refinement leaves.
"""


def inverse_norm(solve: Callable[[Array], Array], scale: Array, probe: Array) -> float:
    """By a step of inverse iteration from a standard normal `probe`. It is NaN if that fails.

    `scale` is the square root of H's diagonal. The response's length estimates the Frobenius norm.
    Its Rayleigh quotient makes up for a probe that holds little of the weakest direction.
    """
    response = solve(probe * scale) * scale
    length = np.float64(norm(response))
    with np.errstate(all="ignore"):
        return float(max(length, length**2 / abs(dot(probe, response))))
