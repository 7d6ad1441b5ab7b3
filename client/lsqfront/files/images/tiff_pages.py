"""Which pages of a TIFF make up its image, and in what order."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

import tifffile

from lsqfront.errors import ProblemError
from lsqfront.files.images import tiff_metadata, tiff_samples
from lsqfront.files.images.metadata import ORIENTATION
from lsqfront.files.images.picture import Picture, from_samples, picked, require_alike, upright

# tifffile complains of codes that GDAL writes daily, and `tiff_metadata` reads that tag itself.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def read(path: Path, page: int | None, is_stack: bool) -> Picture:
    with tifffile.TiffFile(path) as file:
        pages, masks = _full_pages(file)
        # One directory may stand for a whole stack, as in ImageJ's large files.
        picks_directory = page is not None and len(pages) > 1
        if picks_directory:
            pages, masks = pages[(wanted := picked(len(pages), page))], masks[wanted]
        require_alike(list(map(_kind, pages)))
        first, series = pages[0], None if picks_directory else _declared_series(file, pages)
        axes, shape = _stack(series, pages)
        samples, has_alpha = tiff_samples.read(pages, masks, series)
        if is_stack and not axes and tiff_metadata.may_be_frames(first):
            samples, has_alpha = samples.swapaxes(0, -1), False
            axes, shape = "Z", samples.shape[:1]
        if page is not None and not picks_directory:
            samples, axes, shape, series = samples[picked(len(samples), page)], "", (), None
        metadata = tiff_metadata.read(file, first, axes, shape, is_whole=series is not None)
        is_turned = not tiff_metadata.is_tied_to_storage(first)
        orientation = int(first.tags.valueof(ORIENTATION, 1)) if is_turned else 1
    samples = upright(samples.reshape(*shape, *samples.shape[1:]), orientation)
    return from_samples(samples, axes, metadata.upright(orientation), has_alpha)


def _full_pages(file: Any) -> tuple[list[Any], list[Any]]:
    """The pages that are no thumbnail, overview or mask, and the mask of each, or None."""
    every = [page.aspage() for page in file.pages]
    file.filehandle.seek(file.pages.next_page_offset)
    if not every or any(file.filehandle.read(file.tiff.offsetsize)):
        raise ProblemError(f"it is cut short or damaged after {len(every)} pages.")
    if all(page.is_reduced for page in every) and every[0].subifds:
        raise ProblemError(
            "it shows only a preview, as a camera's raw file does; develop it first."
        )
    pages: list[Any] = []
    masks: list[Any] = []
    for page in [page for page in every if not page.is_reduced] or every:
        if page.is_mask and pages:
            masks[-1] = page
        else:
            pages.append(page)
            masks.append(None)
    return pages, masks


def _kind(page: Any) -> str:
    model = tiff_metadata.model(page).lower()
    kind = f"{page.shape} {model} of {page.bitspersample} bits ({page.dtype})"
    if page.extrasamples:
        kind += f" with extra samples {[int(extra) for extra in page.extrasamples]}"
    return kind if (turn := page.tags.valueof(ORIENTATION, 1)) == 1 else f"{kind}, turn {int(turn)}"


def _declared_series(file: Any, pages: list[Any]) -> Any:
    """The one series that the file's own description makes of these pages, if there is one."""
    series = file.series[0]
    if series.kind in ("generic", "uniform"):
        if (file.imagej_metadata or {}).get("images", 1) > len(pages):
            raise ProblemError("it is cut short: ImageJ's header counts more images than it holds.")
        return None
    if series.kind == "ome" and any(p is None or p.parent is not file for p in series.pages):
        if len(pages) > 1:
            raise ProblemError("some of its planes are in other files; export it as one file.")
        return None
    if series.keyframe.shape == pages[0].shape and series.size >= len(pages) * pages[0].size:
        return series
    if series.kind in ("ome", "imagej") and series.size > pages[0].size:
        raise ProblemError("it holds several stacks; export each to a file of its own.")
    return None


def _stack(series: Any, pages: list[Any]) -> tuple[str, tuple[int, ...]]:
    """The letters and lengths of the axes before the height."""
    page = pages[0]
    sides = [("Q", len(pages))]
    if series is not None:
        sides, count = [], series.size // page.size
        for letter, side in zip(series.axes, series.shape, strict=True):
            if math.prod(side for _, side in sides) < count:
                sides.append((letter, side))
    sides = [(letter, side) for letter, side in [*sides, ("Z", page.imagedepth)] if side > 1]
    axes = "".join(letter for letter, _ in sides).replace("I", "Q").replace("S", "C")
    if {"X", "Y"} & set(axes):
        raise ProblemError(f"its axes are {series.axes}, but a page must be Y by X.")
    if "Z" not in axes and axes.count("Q") == 1:
        axes = axes.replace("Q", "Z")
    return axes, tuple(side for _, side in sides)
