"""`lsqfront image`."""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.arguments import PICTURES, Input, Output
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.files import images, matrices
from lsqfront.files.reading import suffix


@click.command()
@click.argument("source", metavar="IMAGE", type=Input())
@click.option("-o", "--output", type=Output(*images.SUFFIXES), help="Write the restored image.")
@click.option("--known", type=Input(), help="A mask that is white where pixels are known.")
@click.option("--holes", type=Input(), help="A mask that is white where pixels are missing.")
@click.option("--fill-transparent", is_flag=True, help="Fill in the fully transparent pixels.")
@click.option("--psf", type=Input(), help="Undo this blur: a matrix, or an image of a point.")
@click.option("--diagonals", is_flag=True, help="Smooth between diagonal neighbours too.")
@click.option("--plot", type=Output(*PICTURES), help="Sweep, and draw the trade-off curve.")
@job_options
def image(
    source: Path,
    output: Path | None,
    known: Path | None,
    holes: Path | None,
    fill_transparent: bool,
    psf: Path | None,
    diagonals: bool,
    plot: Path | None,
    job: Job,
) -> None:
    """Denoise, inpaint or deblur a PNG, TIFF or JPEG image.

    The trade-off term is 'smooth'. Without --weight or --choose, its weight is the one of least
    estimated error (--choose auto). The result keeps the image's bit depth and transparency.

    \b
      lsqfront image noisy.png --weight 0.5 -o clean.png
      lsqfront image photo.tif --holes scratches.png -o mended.tif
    """
    picture = images.read_image(source)
    if output:
        images.require_storable(output, picture)
    grid = picture.pixels.shape[:2]
    seen = np.ones(grid, bool) if picture.alpha is None else picture.alpha > 0
    if known:
        seen &= _mask(known, grid)
    if holes:
        seen &= ~_mask(holes, grid)
    if not seen.any():
        raise lf.ProblemError(f"No pixel of {source} is known: all are masked or transparent.")
    kernel = None if psf is None else _kernel(psf)
    problem = lf.models.restore_image(picture.pixels, seen, kernel, diagonals)
    outcome = job.plotting(plot).run(problem, "smooth", lf.Auto())
    if output:
        like = images.Picture(picture.pixels) if fill_transparent else picture
        images.write_image(output, np.asarray(outcome.answer().x), like)
    job.finish(outcome, {"height": grid[0], "width": grid[1], "known_pixels": int(seen.sum())})


def _mask(path: Path, grid: tuple[int, ...]) -> Array:
    shades = _shades(path)
    if shades.shape != grid:
        raise lf.ProblemError(f"{path} has shape {shades.shape} but the image has {grid}.")
    # A drawn or compressed mask has grey edges.
    return np.asarray(shades > shades.max() / 2)


def _kernel(path: Path) -> Array:
    if suffix(path) in matrices.READABLE:
        return matrices.read_array(path, usual="psf")
    shades = _shades(path)
    if not shades.sum() > 0:
        raise lf.ProblemError(f"{path} is black; a blur needs at least one bright pixel.")
    return np.asarray(shades / shades.sum())


def _shades(path: Path) -> Array:
    """An image in grey, as it looks against black."""
    picture = images.read_image(path)
    grey = np.atleast_3d(picture.pixels).mean(axis=2)
    return grey if picture.alpha is None else grey * picture.alpha
