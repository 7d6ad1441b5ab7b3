"""What the weights, with their limits 0 and inf, ask of an iterative method."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights


def leading_weights(model: Model, weights: Weights) -> tuple[Array, list[int]]:
    """The first lexicographic level, and the later terms, which count only if it leaves x open."""
    if math.inf in weights.values and any(part.rows for part in model.constraints):
        raise Unsuited("it cannot find the multipliers at an infinite weight")
    first, *later = weights.lexicographic_levels() or [weights.array]
    return first, [int(index) for level in later for index in np.flatnonzero(level)]


def as_shift(weights: Weights, fit: int) -> tuple[float, Array]:
    """λ and the shares s, the largest being 1, that restate the weights as fit + λ Σ sₖ termₖ.

    λ is 0 where the fit is minimised first, and inf where the other terms are.
    """
    levels = weights.lexicographic_levels()
    others = [level * (np.arange(level.size) != fit) for level in levels]
    if len(levels) == 2 and not others[0].any():
        return 0.0, others[1] / others[1].max()
    if math.inf in weights.values and not levels[0][fit]:
        return math.inf, others[0]
    if weights.is_limit or not (weights.values[fit] and others[0].any()):
        raise Unsuited("it needs finite weights on the fit and on a penalty")
    if not 0 < (shift := float(others[0].max()) / weights.values[fit]) < math.inf:
        raise Unsuited("the weights are too far apart")
    return shift, others[0] / others[0].max()
