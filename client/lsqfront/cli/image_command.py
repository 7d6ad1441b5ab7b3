"""`lsqfront image`."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.cli import batch
from lsqfront.cli.arguments import PICTURES, Input, Output, bundle, missing_option
from lsqfront.cli.job import Job, Outcome
from lsqfront.cli.job_options import job_options
from lsqfront.cli.loss_options import Losses, image_loss_options, scale_details
from lsqfront.cli.restoration import ImageOptions, Restoration
from lsqfront.files import images
from lsqfront.files.reading import suffix


def _voxel_size(text: str) -> tuple[float, ...]:
    try:
        sizes = tuple(map(float, text.split(",")))
    except ValueError:
        sizes = ()
    if len(sizes) not in (2, 3) or not all(0 < size < math.inf for size in sizes):
        raise click.BadParameter("give Z,Y,X or Y,X, all above zero, such as 2,0.5,0.5.")
    return sizes


image_options = bundle(
    "options",
    ImageOptions,
    [
        click.option("--known", type=Input(), help="A mask that is white where pixels are known."),
        click.option("--holes", type=Input(), help="A mask that is white where they are missing."),
        missing_option,
        click.option(
            "--fill-transparent", is_flag=True, help="Show the filled, transparent pixels."
        ),
        click.option(
            "--keep-gaps", is_flag=True, help="Write NaN and codes for gaps back unfilled."
        ),
        click.option("--psf", type=Input(), help="Undo this blur: a matrix, or a point's image."),
        click.option("--diagonals", is_flag=True, help="Smooth between diagonal neighbours too."),
        click.option("--frames", is_flag=True, help="Restore the pages of a stack apart."),
        click.option(
            "--volume", is_flag=True, help="Smooth across pages, whatever they are called."
        ),
        click.option(
            "--voxel-size",
            type=_voxel_size,
            metavar="Z,Y,X",
            help="A voxel's sides in any one unit, in place of the file's.",
        ),
        click.option(
            "--page", type=click.IntRange(min=1), metavar="N", help="Read this page only."
        ),
    ],
)


@click.command()
@click.argument(
    "sources",
    metavar="IMAGE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, readable=False, path_type=Path),
)
@click.option("-o", "--output", metavar="PATH", help="The file to write, or a folder for several.")
@click.option(
    "--format",
    "kind",
    type=click.Choice([name[1:] for name in images.SUFFIXES], case_sensitive=False),
    help="The format to write in a folder. By default, each input's own.",
)
@image_options
@image_loss_options
@click.option("--plot", type=Output(*PICTURES), help="Sweep, and draw the trade-off curve.")
@job_options
def image(
    sources: tuple[Path, ...],
    output: str | None,
    kind: str | None,
    options: ImageOptions,
    losses: Losses,
    plot: Path | None,
    job: Job,
) -> None:
    """Denoise, inpaint or deblur PNG, TIFF or JPEG images, or volumes.

    The trade-off term is 'smooth'. Without --weight or --choose, its weight is the one of least
    estimated error (--choose auto). The result keeps the bit depth, transparency and calibration.
    A multi-page TIFF or a 3-D .npy is a volume.

    \b
      lsqfront image noisy.png --weight 0.5 -o clean.png
      lsqfront image noisy.png --penalty tv -o sharp.png
      lsqfront image photo.tif --holes scratches.png -o mended.tif
      lsqfront image stack.tif --voxel-size 2,0.5,0.5 -o clean.tif
      lsqfront image scans/*.tif -o clean/
    """
    if options.frames and options.volume:
        raise click.UsageError("Give either --frames or --volume.")
    job, work = job.plotting(plot), partial(_restore, options, losses)
    is_folder = output is not None and (output.endswith(("/", os.sep)) or os.path.isdir(output))
    if len(sources) > 1 or is_folder:
        if output and not is_folder and suffix(Path(output)) in images.SUFFIXES:
            raise click.UsageError(
                f"Several images go to a folder, but -o names the file {output}."
            )
        outputs = [Path(output, _name(path, kind)) if output else None for path in sources]
        items = batch.items(sources, outputs, job)
        batch.prepare(items, [*filter(None, (options.known, options.holes, options.psf))])
        batch.run(items, work, "smooth")
    if kind:
        raise click.UsageError("--format is for a folder; a file's format is in its name.")
    ctx = click.get_current_context()
    parameters = {parameter.name: parameter for parameter in ctx.command.params}
    source = Input().convert(sources[0], parameters["sources"], ctx)
    if output is not None:
        output = Output(*images.SUFFIXES).convert(output, parameters["output"], ctx)
    with job.solver() as solver:
        job.finish(*work(batch.Item(source, Path(output) if output else None, job), solver))


def _name(source: Path, kind: str | None) -> str:
    if kind is None and suffix(source) in images.SUFFIXES:
        return source.name
    return f"{source.stem}.{kind or 'tif'}"


def _restore(
    options: ImageOptions, losses: Losses, item: batch.Item, solver: lf.Solver
) -> tuple[Outcome, dict[str, Any]]:
    restoration, job = Restoration(item.source, options), item.job
    if item.output:
        images.require_storable(item.output, restoration.picture)
    per_column = restoration.has_unrelated_columns
    if isinstance(job.choose, lf.Auto):
        job = replace(job, choose=replace(job.choose, per_column=per_column))
    problem = restoration.problem(losses)
    outcome = job.attempt(solver, problem, "smooth", lf.Auto(per_column=per_column))
    if outcome.is_unsolved:
        return outcome, {}
    solution, details = outcome.answer(), restoration.details() | scale_details(problem)
    if item.output:
        restoration.write(item.output, np.asarray(solution.x))
    if solution.column_weights is not None:
        details["frame_weights"] = restoration.spread(np.asarray(solution.column_weights))
    return outcome, details
