"""A bound on how far a lasso's cost is above its minimum, from a feasible point of the dual."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot
from lsqfront_server.engine.convex.lasso.kernels import scaled_dual
from lsqfront_server.engine.convex.lasso.squares import Reading, Squares

ROUNDING = 8 * EPS
"""Of an inner product, beside the lengths of its two vectors."""
LEAST_EIGENVALUE = 1e-13
"""Of a Gram matrix with a unit diagonal. Below this, a solve with it bounds nothing."""


class Certificate:
    """The dual point is the residual after a Newton step on the `exact` unknowns, scaled down
    until no slope is beyond its threshold.

    No scaling can cancel the slope of an unknown with no penalty, so those must be among them.
    With the whole support, the bound also holds up at thresholds near the slopes' rounding.
    """

    def __init__(self, squares: Squares, exact: Array) -> None:
        self.exact, self._lengths, self._weakest = exact, squares.lengths, 1.0
        if not exact.size:
            return
        current().require_time(background.PRODUCT_SECONDS * exact.size**3)
        lengths = self._lengths[exact]
        gram = squares.gram_rows(exact, keeps=False) / lengths / lengths[:, None]
        self._factor, failed = lapack.dpotrf(gram)
        self._weakest = 0.0 if failed else lapack.dpocon(self._factor, 1.0)[0]

    @property
    def is_possible(self) -> bool:
        return self._weakest >= LEAST_EIGENVALUE

    def gap(self, pieces: Array, at: Reading) -> float:
        """For ½‖b − Ax‖² + Σ tⱼ|xⱼ − cⱼ|."""
        if not self.is_possible:
            return math.inf
        x, downhill, exact, lengths = at.x, at.downhill, self.exact, self._lengths
        noise, step = ROUNDING * at.size, 0.0
        if exact.size:
            slopes = np.copysign(pieces[exact, 0], x[exact] - pieces[exact, 1])
            unmet = (downhill[exact] - slopes) / lengths[exact]
            # The length of that step's image, with a margin for the factor's own error.
            step = 1.5 * math.sqrt(abs(dot(unmet, lapack.dpotrs(self._factor, unmet)[0])))
            step += noise * math.sqrt(exact.size / self._weakest)
            downhill = downhill.copy()
            downhill[exact] = slopes
        errors = (noise + step) * lengths
        errors[exact] = 0.0
        scale, gap = scaled_dual(pieces, x, downhill, errors)
        lost = EPS * (at.size + dot(np.abs(x), lengths))  # In forming the residual.
        return float(gap + ((1 - scale) * math.sqrt(at.cost) + step + lost) ** 2 / 2)
