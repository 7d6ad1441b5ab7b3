"""Refines a solution at the knots, and estimates the error that it leaves in x."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.dynamics.knots import KnotSystem
from lsqfront_server.engine.dynamics.precision import COARSE_BITS
from lsqfront_server.engine.model import EPS, Model

MAX_ROUNDS = 12
NOISE_MARGIN = 64
"""The coarse error is one sample of the rounding, so it counts this many times over."""


@dataclass(frozen=True, eq=False)
class Refined:
    vector: Array
    doubt: Array
    """The likely size of each entry's error."""
    error: float
    running_costs: Array
    rounds: int


def refine(system: KnotSystem, side: Array) -> Refined:
    """Corrects until x stops changing. Nothing here takes time in proportion to x."""
    pieces = system.pieces
    vector = system.solve(side)
    sizes = pieces.measure(system.path(vector))[0]
    # A model with one unknown for each block compares norms by the rule for whole vectors.
    summary = Model(len(sizes), (), blocks=tuple(slice(i, i + 1) for i in range(len(sizes))))
    changes = [math.inf]
    while True:
        step = system.solve(system.residual(side, vector))
        vector += step
        moved = pieces.change(system.path(step))
        if not (moved <= 1e-3 * sizes).all():
            sizes = pieces.measure(system.path(vector))[0]
        changes.append(summary.relative_error(moved, sizes))
        shrinks = changes[-1] < changes[-2] / 2
        if changes[-1] <= 64 * EPS or len(changes) > (MAX_ROUNDS if shrinks else 3):
            break

    sizes, rounding, running_costs = pieces.measure(system.path(vector))
    coarse_step = system.coarse_error(side, vector)
    noise = pieces.change(system.path(coarse_step))
    share = NOISE_MARGIN / 2**COARSE_BITS
    error = summary.relative_error(2 * moved + share * noise + rounding, sizes) + pieces.blur
    if not shrinks and changes[-1] > max(summary.relative_error(noise, sizes), 64 * EPS):
        # Steps that neither shrink nor are noise creep towards an answer at an unknown distance.
        error = max(error, 1.0)
    doubt = 2 * np.abs(step) + share * np.abs(coarse_step)
    return Refined(vector, doubt, error, running_costs, len(changes) - 1)
