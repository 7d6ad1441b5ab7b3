"""Proofs that no point within the bounds meets the constraints, by Farkas's lemma."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.convex.box import Stage
from lsqfront_server.engine.convex.columns import magnitudes

BACKWARD_ERROR = 1e-12
"""A proof is exact for constraints within this relative distance of the given ones."""
CUTS = (0.1, 1e-4, 1e-9, 0.0)
"""Rows with smaller shares than these of the largest multiplier are left out, in turn."""


@np.errstate(over="ignore")  # Multipliers that diverge prove nothing.
def conflicting_rows(stage: Stage, multipliers: list[Array], x: Array) -> tuple[Array, ...] | None:
    """Rows of each constraint that these multipliers prove to conflict. `x` gives the scale."""
    pairs = zip(stage.model.constraints, multipliers, strict=True)
    sizes = [np.abs(z) * magnitudes(part).rows for part, z in pairs]
    largest = max((size.max(initial=0.0) for size in sizes), default=0.0)
    for cut in CUTS if 0 < largest < np.inf else ():
        kept = [
            z / largest * (size > cut * largest) for z, size in zip(multipliers, sizes, strict=True)
        ]
        if _is_proof(stage, kept, x):
            return tuple(map(np.flatnonzero, kept))
    return None


def _is_proof(stage: Stage, multipliers: list[Array], x: Array) -> bool:
    """The constraints need zᵀCx = zᵀd. Is zᵀCx larger than that everywhere within the bounds?"""
    combined, noise, needed = np.zeros(x.size), np.zeros(x.size), 0.0
    parts = zip(stage.model.constraints, stage.rhs.constraints, multipliers, strict=True)
    for part, target, z in parts:
        perturbation = BACKWARD_ERROR * magnitudes(part).per_row * (z != 0)
        combined += part.operator.adjoint(z)
        noise += magnitudes(part).adjoint(perturbation)
        needed += 0.0 if target is None else z @ target + perturbation @ np.abs(target)
    counted = np.abs(combined) > noise
    cheapest = np.where(combined > 0, stage.lower, stage.upper)[counted]
    least = combined[counted] @ cheapest - noise[counted] @ np.abs(cheapest)
    return bool(least > needed + 10 * norm(noise * x))
