"""Images and volumes from their line integrals."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy

from lsqfront.arrays import Array, as_real, as_shape
from lsqfront.errors import ProblemError
from lsqfront.models.images import roughness
from lsqfront.models.scales import outlier_scale, scale_of
from lsqfront.models.sinograms import as_sinogram
from lsqfront.ops.diagonal import Identity
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront.parts import Term
from lsqfront.problem import Problem


def tomography(
    sinogram: Any,
    degrees: Any,
    shape: Any,
    center: float | None = None,
    *,
    penalty: str = "squared",
    loss: str = "squared",
    penalty_scale: float | None = None,
    loss_scale: float | None = None,
) -> Problem:
    """Parallel-beam reconstruction of an image of this `shape` from angles × detectors readings.

    Detectors are one pixel apart. The axis of rotation passes through the pixel at half the
    shape, rounded down, and projects on detector `center` (default: half their number, rounded
    down). So `sinogram` is the transpose of what scikit-image's `radon` returns. NaN readings
    are gaps. The terms, penalties and losses are those of `line_integrals`.
    """
    readings, angles = as_sinogram(sinogram, degrees)
    grid = as_shape(shape if np.iterable(shape) else (shape, shape), "A size of the image")
    if len(grid) != 2:
        raise ProblemError(f"shape must be (rows, columns), not {grid}; see line_integrals.")
    detectors = readings.shape[1]
    axis = as_real(detectors // 2 if center is None else center, "center")
    if axis.size != 1 or not math.isfinite(axis.item()):
        raise ProblemError("center must be one finite number: the detector that faces the axis.")
    starts, ends = _parallel_beams(angles, np.arange(detectors) - axis.item(), grid)
    return line_integrals(
        readings.ravel(),
        starts,
        ends,
        grid,
        penalty=penalty,
        loss=loss,
        penalty_scale=penalty_scale,
        loss_scale=loss_scale,
    )


def line_integrals(
    values: Any,
    starts: Any,
    ends: Any,
    shape: Any,
    *,
    penalty: str = "squared",
    loss: str = "squared",
    penalty_scale: float | None = None,
    loss_scale: float | None = None,
) -> Problem:
    """An image or volume whose integral from `starts[i]` to `ends[i]` is about `values[i]`.

    Points are array coordinates, as in `ops.Rays`. NaN values are gaps. The terms are `fit`,
    `smooth` (differences of neighbouring cells) and `size` (‖x‖², weight 0).

    `penalty`, `loss` and their scales are as in `restore_image`. The default `loss_scale` takes
    successive rays to be neighbours.
    """
    rays = Rays(shape, starts, ends)
    readings = as_real(values, "values")
    if readings.shape != rays.shape[:1]:
        raise ProblemError(
            f"values has shape {readings.shape} but there are {rays.shape[0]} rays; "
            "give one value for each."
        )
    gaps = np.isnan(readings)
    if gaps.all():
        raise ProblemError("Every reading is missing; at least one must be a number.")
    scale = scale_of(loss, loss_scale, "loss_scale", lambda: outlier_scale(readings))
    fit = Term(rays, np.where(gaps, 0.0, readings), 1.0, ~gaps if gaps.any() else None, loss, scale)

    def span() -> float:
        """As if the densest ray ran through matter for half of the longest side."""
        return 2 * float(np.percentile(abs(readings[~gaps]), 99)) / max(rays.grid)

    terms = {
        "fit": fit,
        "smooth": roughness(GridDifferences(rays.grid), penalty, penalty_scale, span),
        "size": Term(Identity(rays.shape[1]), weight=0.0),
    }
    return Problem(terms, shape=rays.grid)


def _parallel_beams(degrees: Array, offsets: Array, grid: tuple[int, ...]) -> tuple[Array, Array]:
    # Sines in degrees are exact at right angles, where a ray may run along a face.
    sines, cosines = scipy.special.sindg(degrees), scipy.special.cosdg(degrees)
    across = np.stack([-sines, cosines], axis=-1)[:, None]
    along = np.stack([cosines, sines], axis=-1)[:, None] * sum(grid)
    middles = np.array(grid) // 2 + offsets[:, None] * across
    return (middles - along).reshape(-1, 2), (middles + along).reshape(-1, 2)
