"""Projections, flat and dark fields and angles, from arrays, TIFF stacks and archives."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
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
NAMES = {
    "theta": r"(thetas?|angles?|rotation_angle)(_?(deg|rad)[a-z]*)?",
    "data_white": r"data_white|(flat|white)s?(_?fields?)?",
    "data_dark": r"data_dark|darks?(_?fields?)?",
    "image_key": "image_key",
}
"""What else the arrays that go with a scan may be called."""
IMAGE_KEYS = {"data": 0, "data_white": 1, "data_dark": 2}
"""How NXtomo marks each frame of its one stack."""


@dataclass(frozen=True)
class Stored:
    """An array in a file. It may be far larger than the part that is wanted."""

    label: str
    shape: tuple[int, ...]
    read: Callable[[Any], Array]
    axes: str = ""
    units: str = ""
    beside: Callable[[str], Stored | None] = lambda name: None
    """Finds the array of the same group or struct that has one of the `NAMES`."""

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
    if archives.is_archive(path):
        with reading(path):
            archive = archives.open_archive(path)
            standard = [
                n for n in archive.loaders if re.fullmatch(rf"(exchange|.*/data)/{usual}", n)
            ]
            name = archive.find(part or (standard[0] if len(standard) == 1 else None), usual)
        member = _member(path, archive, name, missing)
        keys = member.beside("image_key") if usual == "data" else None
        return member if keys is None else _nxtomo(member, keys.read(()).ravel())
    if suffix(path) == ".npy" and part is None:
        with reading(path):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
    elif suffix(path) in images.TIFF and part is None:
        picture = images.read_image(path, is_stack=True)
        if picture.samples > 1:
            raise ProblemError(f"{path} has {picture.samples} values a pixel; a scan has one.")
        array = _with_gaps(picture.pixels, picture.coded(missing))
    elif suffix(path) in (".tlt", ".rawtlt"):  # IMOD's lists of angles.
        with reading(path):
            array = np.loadtxt(path, ndmin=1)
    else:
        array = matrices.read_array(path, part, usual)
    return _whole(str(path), array, missing)


def field(frames: Stored, scan: Stored, axes: str | None, rows: range, is_flat: bool) -> Array:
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
            return _mean_frame(frames.rows(own, rows), is_flat)
    raise ProblemError(
        f"{frames.label} has shape {frames.shape}, but the detector of {scan.label} is {height} × "
        f"{width}. If the scan's axes are not {':'.join(order)}, give --axes."
    )


def _mean_frame(rows: Array, is_flat: bool) -> Array:
    """Without the frames that were never written, or the flat ones that had no beam."""
    frames = np.ma.masked_invalid(rows)
    levels = np.ma.filled(abs(frames).mean(2, float, keepdims=True), 0)
    brightest = levels.max(axis=1, keepdims=True)
    is_blank = levels < brightest / 2 if is_flat else (levels == 0) & (brightest > 0)
    frames[np.broadcast_to(is_blank, frames.shape)] = np.ma.masked
    return np.asarray(frames.mean(1, float).filled(np.nan))


def _member(path: Path, archive: archives.Archive, name: str, missing: Missing) -> Stored:
    def beside(usual: str) -> Stored | None:
        pattern = f"{re.escape(archive.struct(name))}({NAMES[usual]})"
        if usual == "theta":  # NXtomo keeps them with the sample.
            pattern += f"|{re.escape(name.partition('/')[0])}/sample/rotation_angle"
        found = [n for n in archive.loaders if n != name and re.fullmatch(pattern, n, re.I)]
        return _member(path, archive, min(found, key=len), missing) if found else None

    if suffix(path) in hdf5.SUFFIXES:
        return replace(_dataset(path, name, missing), beside=beside)
    with reading(path):
        array = archive.loaders[name]()
    return replace(_whole(f"{path}:{name}", array, missing), beside=beside)


def _nxtomo(stack: Stored, keys: Array) -> Stored:
    """The projections of a stack that holds its flat and dark fields too."""

    def picked(whole: Stored, usual: str) -> Stored:
        if whole.shape[:1] != keys.shape:
            raise ProblemError(
                f"{whole.label} has shape {whole.shape}, but image_key marks {len(keys)} frames."
            )
        wanted = np.flatnonzero(keys == IMAGE_KEYS[usual])
        return replace(
            whole,
            shape=(len(wanted), *whole.shape[1:]),
            read=lambda at: whole.read((wanted[at[0]] if at else wanted, *at[1:])),
        )

    def beside(usual: str) -> Stored | None:
        if usual in IMAGE_KEYS and IMAGE_KEYS[usual] in keys:
            return picked(stack, usual)
        other = stack.beside(usual)
        return picked(other, "data") if other and usual == "theta" else other

    return replace(picked(stack, "data"), beside=beside)


def _whole(label: str, array: Any, missing: Missing) -> Stored:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or not array.size:
        raise ProblemError(f"{label} holds no dense array of real numbers.")
    return Stored(label, array.shape, lambda at: _with_gaps(array[at], missing.gaps(array[at])))


def _dataset(path: Path, name: str, missing: Missing) -> Stored:
    def read(at: Any) -> Array:
        with reading(path), hdf5.opened(path) as file:
            values = hdf5.values(hdf5.node(file, name), at)
        return _with_gaps(values, missing.gaps(values))

    with reading(path), hdf5.opened(path) as file:
        item = hdf5.node(file, name)
        if not hdf5.is_numeric(item) or item.dtype.kind not in "iuf":
            raise ProblemError(f"{name!r} is no dense array of real numbers.")
        axes = ":".join(re.findall(r"\w+", re.sub(r"theta_\w+", "theta", hdf5.text(item, "axes"))))
        return Stored(f"{path}:{name}", hdf5.shape(item), read, axes, hdf5.text(item, "units"))


def _with_gaps(values: Array, gaps: Array) -> Array:
    return np.where(gaps, np.float32(np.nan), values) if gaps.any() else np.asarray(values)
