"""The change of variable from x to x − x₀: the bounds that it needs, and the way back."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.problem.model import Model


def shifted_model(model: Model, origin: Pair) -> Model:
    """The model in x − origin, which without bounds is the same one."""
    if model.bounds is None:
        return model
    lower, upper = ((side - origin.high) - origin.low for side in model.bounds)
    return replace(model, bounds=(lower, upper))


def unshifted(step: Array, origin: Pair, model: Model, shifted: Model) -> Pair:
    """origin + step, exactly on the bounds where the step is on those of the shifted model."""
    x = origin + step
    if model.bounds is None or shifted.bounds is None:
        return x
    high = np.clip(x.high, *model.bounds)
    is_moved = high != x.high
    for side, moved in zip(model.bounds, shifted.bounds, strict=True):
        high, is_moved = np.where(step == moved, side, high), is_moved | (step == moved)
    return Pair(high, np.where(is_moved, 0.0, x.low))
