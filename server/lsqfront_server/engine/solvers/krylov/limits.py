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
