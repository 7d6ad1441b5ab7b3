"""Refines a solution at the knots, and estimates the error that it leaves in x."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.riccati.knots import KnotSystem
from lsqfront_server.engine.solvers.riccati.pieces import Trace
from lsqfront_server.engine.solvers.riccati.precision import COARSE_EPS, WIDE_EPS, wide

MAX_STEPS = 12
"""Only a nearly singular system needs more than three."""
NOISE_MARGIN = 64
"""The coarse error is one sample of the rounding, so it counts this many times over."""


@dataclass(frozen=True, eq=False)
class Refined:
    vector: Array
    sensitivity: Array
    """How far each entry could move if the data were rounded differently."""
    error: float
    trace: Trace
    refinements: int


def refine(system: KnotSystem, side: Array) -> Refined:
    """Corrects until x stops changing. It never forms x."""
    pieces = system.pieces
    vector = wide(system.solve(side))
    sizes = pieces.norms(system.path(vector), is_change=False)
    # A model with one unknown for each block compares norms by the rule for whole vectors.
    summary = Model(len(sizes), (), blocks=tuple(slice(i, i + 1) for i in range(len(sizes))))
    changes = [math.inf]
    while True:
        step = system.solve(system.residual(side, vector))
        vector += step
        moved = pieces.norms(system.path(step), is_change=True)
        if not (moved <= 1e-3 * sizes).all():
            sizes = pieces.norms(system.path(vector), is_change=False)
        changes.append(summary.relative_error(moved, sizes))
        shrinks = changes[-1] < changes[-2] / 2
        if changes[-1] <= 64 * EPS or len(changes) > (MAX_STEPS if shrinks else 3):
            break

    trace = pieces.trace(system.path(vector))
    sizes = trace.sizes
    coarse_step = system.coarse_error(side, vector)
    noise = pieces.norms(system.path(coarse_step), is_change=True)
    share = NOISE_MARGIN * WIDE_EPS / COARSE_EPS
    error = (
        summary.relative_error(2 * moved + share * noise + trace.rounding, sizes)
        + pieces.inversion_error
    )
    if not shrinks and changes[-1] > max(summary.relative_error(noise, sizes), 64 * EPS):
        # Steps that neither shrink nor are noise creep towards an answer at an unknown distance.
        error = max(error, 1.0)
    sensitivity = 2 * np.abs(step) + 4 * NOISE_MARGIN * EPS / COARSE_EPS * np.abs(coarse_step)
    return Refined(vector, sensitivity, error, trace, len(changes) - 1)
