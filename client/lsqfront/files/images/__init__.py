"""Images and stacks of them: upright, at their own bit depth and with their calibration.

The format modules import their libraries, so each is itself imported on first use.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.images import netpbm
from lsqfront.files.images.metadata import Metadata
from lsqfront.files.images.picture import Picture, ends_in_alpha, from_samples, picked, rounded
from lsqfront.files.reading import reading, suffix
from lsqfront.output import atomic_bytes

__all__ = ["SUFFIXES", "Picture", "read_image", "require_storable", "sidecars", "write_image"]

TIFF, JPEG = (".tif", ".tiff"), (".jpg", ".jpeg")
SUFFIXES = (".png", *TIFF, *JPEG, ".npy")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_image(path: Path, page: int | None = None, is_stack: bool = False) -> Picture:
    """All pages, or the one that has this number, counting from 1.

    `is_stack` says that an array is no colour image, where only its shape suggests one.
    """
    with reading(path):
        if suffix(path) == ".npy":
            return _from_array(np.load(path, allow_pickle=False), page, is_stack)
        with path.open("rb") as file:
            magic = file.read(4)
            content = magic if magic in _TIFF_MAGIC else magic + file.read()
        if magic in _TIFF_MAGIC:
            from lsqfront.files.images import tiff_pages

            return tiff_pages.read(path, page, is_stack)
        if magic.startswith(netpbm.MAGIC):
            return netpbm.read(content, page, path.name)
        from lsqfront.files.images import photos

        return photos.read(content, page)


def sidecars(path: Path) -> list[Path]:
    """The world files and GDAL's notes that lie beside an image."""
    end = path.suffix
    names = [path.stem + s for s in (f"{end[:2]}{end[-1:]}w", f"{end}w", ".wld", f"{end}.aux.xml")]
    return [beside for name in names if (beside := path.with_name(name)).exists()]


def require_storable(path: Path, like: Picture) -> None:
    """Refuses a format that would lose the image's pages, bands or bit depth."""
    if suffix(path) in (*TIFF, ".npy"):
        return
    if like.stack_shape:
        lost = f"a stack of shape {like.pixels.shape}"
    elif like.samples > 1 and not like.is_colour:
        lost = f"{like.samples} bands"
    elif like.pixels.dtype.name not in ("uint8", "uint8" if suffix(path) in JPEG else "uint16"):
        lost = f"{like.pixels.dtype.name} pixels"
    else:
        return
    raise ProblemError(f"{path} cannot hold {lost}; write .tif.")


def write_image(path: Path, values: Array, like: Picture) -> None:
    """Writes `values` with the pixel type, alpha and tags of `like`. A .npy is not rounded."""
    require_storable(path, like)
    with atomic_bytes(path) as file:
        if suffix(path) == ".npy":
            np.save(file, replace(like, pixels=values).with_alpha())
        elif suffix(path) in TIFF:
            from lsqfront.files.images import tiff_writing

            tiff_writing.write(file, rounded(values, like))
        else:
            from lsqfront.files.images import photos

            write = photos.write_jpeg if suffix(path) in JPEG else photos.write_png
            write(file, rounded(values, like))
    losses = {
        ".tif": [] if suffix(path) in TIFF else _lost_outside_tiff(suffix(path), like),
        ".png": [] if suffix(path) == ".png" else like.metadata.png_only,
    }
    for other, lost in losses.items():
        if lost:
            names = " or the ".join(lost)
            warnings.warn(f"{path} cannot hold the {names}; {other} can.", stacklevel=2)


def _lost_outside_tiff(kind: str, like: Picture) -> list[str]:
    metadata = like.metadata
    lost = [*metadata.tiff_only, *([] if metadata.nodata is None else ["code for no data"])]
    if kind in JPEG and like.alpha is not None and like.alpha.min() < 255:
        lost.append("transparency")
    # These resolutions are only defaults.
    if metadata.dpi and {round(dpi) for dpi in metadata.dpi} - {1, 72, 96} and kind not in JPEG:
        from lsqfront.files.images.photos import png_holds_resolution

        lost += [] if kind == ".png" and png_holds_resolution(metadata) else ["resolution"]
    return lost


def _from_array(array: Array, page: int | None, is_stack: bool) -> Picture:
    if array.ndim not in (2, 3, 4) or not array.size:
        raise ProblemError(f"shape {array.shape} is no grey or colour image, nor a stack of them.")
    if array.dtype.kind not in "biufc":
        raise ProblemError(f"it holds {array.dtype}, not numbers.")
    has_samples = array.shape[-1] <= 4 and array.ndim > (3 if is_stack else 2)
    samples = array * np.uint8(255) if array.dtype == bool else array
    samples = samples if has_samples else samples[..., None]
    if page is not None:
        pages = samples.reshape(-1, *samples.shape[-3:])
        (samples,) = pages[picked(len(pages), page)]
    stack = ("", "Z", "TZ")[samples.ndim - 3]
    return from_samples(samples, stack, Metadata(), ends_in_alpha(samples))
