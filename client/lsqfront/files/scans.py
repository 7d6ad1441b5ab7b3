"""Projections, flat and dark fields and angles, from arrays, TIFF stacks and Data Exchange HDF5."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files import archives, hdf5, images, matrices
from lsqfront.files.gaps import Missing
from lsqfront.files.reading import reading, suffix

AXES = ("theta:x", "x:theta", "theta:y:x", "theta:x:y", "y:theta:x", "y:x:theta", "x:y:theta")
"""Orders of the angle, the detector's row and its column, as Data Exchange writes them."""


@dataclass(frozen=True)
class Stored:
    """An array in a file. It may be far larger than the part that is wanted."""

    label: str
    shape: tuple[int, ...]
    read: Callable[[Any], Array]
    axes: str = ""
    units: str = ""
    beside: Callable[[str], Stored | None] = lambda name: None
    """Finds another array of the same HDF5 group."""

    def order(self, axes: str | None) -> list[str]:
        order = axes or self.axes or ("theta:x" if len(self.shape) == 2 else "theta:y:x")
        if order not in AXES or order.count(":") + 1 != len(self.shape):
            raise ProblemError(
                f"{self.label} has shape {self.shape}, which is no sinogram or stack of "
                f"projections with the axes {order}. --axes gives their order."
            )
        return order.split(":")

    def sizes(self, axes: str | None) -> tuple[int, int, int]:
        """The numbers of frames, rows and columns."""
        sizes = dict(zip(self.order(axes), self.shape, strict=True))
        return sizes["theta"], sizes.get("y", 1), sizes["x"]

    def rows(self, axes: str | None, rows: range) -> Array:
        """For each of these rows of the detector, its frames × columns."""
        order = self.order(axes)
        wanted = slice(rows.start, rows.stop, rows.step)
        part = self.read(tuple(wanted if axis == "y" else slice(None) for axis in order))
        if "y" not in order:
            part, order = part[None], ["y", *order]
        return part.transpose([order.index(axis) for axis in ("y", "theta", "x")])


def stored(path: Path, part: str | None, usual: str, missing: Missing) -> Stored:
    """`usual` is the array's name in Data Exchange."""
    if suffix(path) in hdf5.SUFFIXES:
        with reading(path):
            archive, standard = archives.open_archive(path), f"exchange/{usual}"
            name = archive.find(part or (standard if standard in archive.loaders else None), usual)
        return _dataset(path, name, set(archive.loaders), missing)
    if suffix(path) == ".npy" and part is None:
        with reading(path):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
    elif suffix(path) in images.TIFF and part is None:
        picture = images.read_image(path)
        if picture.samples > 1:
            raise ProblemError(f"{path} has {picture.samples} values a pixel; a scan has one.")
        array = _with_gaps(picture.pixels, picture.coded(missing))
    else:
        array = matrices.read_array(path, part, usual)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or not array.size:
        raise ProblemError(f"{path} holds no dense array of real numbers.")
    return Stored(str(path), array.shape, lambda at: _with_gaps(array[at], missing.gaps(array[at])))


def field(frames: Stored, scan: Stored, axes: str | None, rows: range) -> Array:
    """The mean of a flat or dark field's frames, at these rows of the scan's detector."""
    _, height, width = scan.sizes(axes)
    order = scan.order(axes)
    one_frame = tuple(size for axis, size in zip(order, scan.shape, strict=True) if axis != "theta")
    if height == 1 and max(frames.shape, default=0) == np.prod(frames.shape) == width:
        return frames.read(()).reshape(1, width)
    if frames.shape == one_frame:
        frame = frames.read(())
        return (frame if order.index("y") < order.index("x") else frame.T)[list(rows)]
    if len(frames.shape) > 1:
        own = frames.axes or (":".join(order) if len(frames.shape) == len(order) else None)
        if frames.sizes(own)[1:] == (height, width):
            return np.ma.masked_invalid(frames.rows(own, rows)).mean(1, float).filled(np.nan)
    raise ProblemError(
        f"{frames.label} has shape {frames.shape}, but the detector of {scan.label} is {height} × "
        f"{width}. If the scan's axes are not {':'.join(order)}, give --axes."
    )


def _dataset(path: Path, name: str, names: set[str], missing: Missing) -> Stored:
    def read(at: Any) -> Array:
        with reading(path), hdf5.opened(path) as file:
            values = hdf5.values(hdf5.node(file, name), at)
        return _with_gaps(values, missing.gaps(values))

    def beside(other: str) -> Stored | None:
        sibling = "".join(name.rpartition("/")[:2]) + other
        return _dataset(path, sibling, names, missing) if sibling in names else None

    with reading(path), hdf5.opened(path) as file:
        item = hdf5.node(file, name)
        if not hdf5.is_numeric(item) or item.dtype.kind not in "iuf":
            raise ProblemError(f"{name!r} is no dense array of real numbers.")
        axes = ":".join(re.findall(r"\w+", re.sub(r"theta_\w+", "theta", hdf5.text(item, "axes"))))
        return Stored(f"{path}:{name}", item.shape, read, axes, hdf5.text(item, "units"), beside)


def _with_gaps(values: Array, gaps: Array) -> Array:
    return np.where(gaps, np.float32(np.nan), values) if gaps.any() else np.asarray(values)
