"""`lsqfront scan`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.arguments import PICTURES, Output
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.cli.loss_options import Losses, image_loss_options, scale_details
from lsqfront.cli.scan_input import Scan, ScanInput, scan_options
from lsqfront.files import images
from lsqfront.files.reading import suffix
from lsqfront.models import detector, sinograms

MOST_PIXELS, MOST_CROSSINGS = 512, 4e7
"""Across the grid, and views × pixels. Within these a slice needs about 1 GB at most."""
MARGIN = 1.6
"""How much wider than the view the grid is, to have room for a sample that sticks out."""
SQUARED_TOL = 1e-3
"""The default error in x, which is far below a scan's noise."""


@dataclass(frozen=True)
class Geometry:
    factor: int
    center: float
    """In binned detectors."""
    size: int
    grid: int
    """The side of the image that is solved for, of which `size` is kept."""

    def problem(self, sinogram: Array, degrees: Array, losses: Losses) -> lf.Problem:
        """Its x is the attenuation over one detector's width, whatever the binning."""
        values, angles = detector.binned(sinogram, degrees, self.factor)
        return lf.models.tomography(
            values / self.factor, angles, self.grid, self.center, **losses.arguments
        )

    def cropped(self, x: Array) -> Array:
        first = self.grid // 2 - self.size // 2
        return x[first : first + self.size, first : first + self.size]


@click.command()
@scan_options
@click.option(
    "-o",
    "--output",
    type=Output(*images.TIFF, ".npy", ".png"),
    help="Write the slices: .tif or .npy, or one as .png to look at.",
)
@click.option(
    "--center", type=float, metavar="COLUMN", help="The axis, from 0. By default it is found."
)
@click.option(
    "--bin",
    "factor",
    type=click.IntRange(min=1),
    metavar="N",
    help="Make a pixel N detectors wide. By default a large scan is binned to be quick.",
)
@click.option(
    "--size",
    type=click.IntRange(1, 1 << 14),
    metavar="N",
    help="Write N × N pixels around the axis. By default the whole view.",
)
@click.option("--nonnegative", is_flag=True, help="Keep every pixel at zero or above.")
@image_loss_options
@click.option("--plot", type=Output(*PICTURES), help="Sweep, and draw the trade-off curve.")
@job_options
def scan(
    given: ScanInput,
    output: Path | None,
    center: float | None,
    factor: int | None,
    size: int | None,
    nonnegative: bool,
    losses: Losses,
    plot: Path | None,
    job: Job,
) -> None:
    """Reconstruct slices of a parallel-beam scan.

    SCAN is a sinogram of angles × detectors or a stack of projections, in .npy, TIFF, HDF5, .npz
    or .mat. The last three may bring their own angles and flat and dark fields. The trade-off term
    is 'smooth'; without --weight or --choose, its weight comes from the noise in the sinogram.
    With a squared --penalty and --loss, --tol is 1e-3 by default.

    \b
      lsqfront scan tooth.h5 -o tooth.png
      lsqfront scan few-views.npy --penalty tv -o slice.tif
      lsqfront scan counts.tif --flat flat.tif --dark dark.tif --angles 0:360 -o slice.tif
    """
    data, job = given.read(), job.plotting(plot)
    if job.tol is None and losses.are_squared:
        job = replace(job, tol=SQUARED_TOL)
    is_png = output is not None and suffix(output) == ".png"
    if len(data.rows) > 1 and (is_png or job.sweeps):
        raise click.UsageError("A sweep or a .png shows one slice; pick it with --slice.")
    mean = data.mean_sinogram
    axis = _found_axis(mean, data.degrees) if center is None else center
    geometry = _geometry(mean, data.degrees, axis, factor, size)
    facts = data.facts | {
        "center": round(axis, 2),
        "center_from": "the sinogram" if center is None else "--center",
        "bin": geometry.factor,
        "size": geometry.size,
    }
    facts |= {} if job.tol is None else {"tol": job.tol}
    needs_weight = job.choose is None and not {None, "smooth"} & set(dict(job.weight))
    if needs_weight and losses.are_squared:
        job = replace(job, weight=(*job.weight, (None, _weight(data, geometry))))
        facts["weight_from"] = "the noise and detail in the sinogram"

    def problem_of(sinogram: Array) -> lf.Problem:
        problem = geometry.problem(sinogram, data.degrees, losses)
        return replace(problem, bounds=(0, None)) if nonnegative else problem

    slices, gaps = [], 0
    with job.solver() as solver:
        if not losses.are_squared:
            # The middle slice sets the scales and the weight of all, so that they look alike.
            middle = problem_of(next(islice(data.sinograms(), len(data.rows) // 2, None)))
            scales: dict[str, Any] = scale_details(middle)
            facts, losses = facts | scales, replace(losses, **scales)
            if needs_weight and len(data.rows) > 1:
                if (outcome := job.attempt(solver, middle, "smooth", lf.Auto())).is_unsolved:
                    job.finish(outcome, facts)
                job = replace(job, weight=(*job.weight, (None, outcome.answer().weights["smooth"])))
                facts["weight_from"] = "the middle slice"
        for sinogram in data.sinograms():
            gaps += int(np.isnan(sinogram).sum())
            outcome = job.attempt(solver, problem_of(sinogram), "smooth", lf.Auto())
            if outcome.is_unsolved:
                break
            slices.append(geometry.cropped(np.asarray(outcome.answer().x)))
    if output and not outcome.is_unsolved:
        _write(output, np.stack(slices) if len(slices) > 1 else slices[0], is_png)
    job.finish(outcome, facts | {"missing_rays": gaps})


def _found_axis(sinogram: Array, degrees: Array) -> float:
    try:
        return lf.models.rotation_axis(sinogram, degrees)
    except lf.ProblemError as error:
        raise lf.ProblemError(str(error).replace("the center", "--center")) from None


def _geometry(
    sinogram: Array, degrees: Array, axis: float, factor: int | None, size: int | None
) -> Geometry:
    width = sinogram.shape[1]
    if not 0 <= axis <= width - 1:
        raise click.UsageError(f"--center must be on the detector, from 0 to {width - 1}.")
    if factor is not None and factor > width // 2:
        raise click.UsageError(f"--bin {factor} leaves too few of the {width} detectors.")
    is_in_view = sinograms.is_in_view(sinograms.filled(sinograms.trimmed(sinogram)[1]))
    # A full turn about an axis near one end sees further than the detector is wide.
    is_widened = not is_in_view and np.ptp(degrees) > 270
    view = max(width, 2 * int(max(axis, width - 1 - axis))) if is_widened else width
    room = view if is_in_view else MARGIN * view

    def is_quick(n: int) -> bool:
        views = detector.view_groups(degrees, width, n).max() + 1
        return bool(room / n <= MOST_PIXELS and views * room * width / n**2 <= MOST_CROSSINGS)

    n = factor or next(filter(is_quick, range(1, width // 2)), 1)
    size = size or view // n
    return Geometry(n, (axis - (n - 1) / 2) / n, size, max(size, math.floor(room / n)))


def _weight(data: Scan, geometry: Geometry) -> float:
    """One weight for all slices, so that they look alike."""
    binned = (detector.binned(s, data.degrees, geometry.factor) for s in data.sinograms())
    weights = [sinograms.smoothing_weight(rows[np.argsort(angles)]) for rows, angles in binned]
    return float(np.median(weights))


def _write(path: Path, x: Array, is_png: bool) -> None:
    if is_png:
        white = np.quantile(x, 0.9995)
        x = x.clip(0, white) * 65535 / white if white > 0 else 0 * x
    like = images.Picture(x.astype(np.uint16 if is_png else np.float32), stack="Z" * (x.ndim - 2))
    images.write_image(path, x, like)
