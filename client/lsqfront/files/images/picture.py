"""An image in memory, whatever its format."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.gaps import Missing
from lsqfront.files.images.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: Array
    """In the file's own type. The axes are those of a stack, height, width, and any samples."""
    alpha: Array | None = None
    """One value a pixel. The colours are not multiplied by it."""
    stack: str | None = None
    """A letter for each axis before the height: Z depth, T time, C channel, Q unknown.

    If None, (height, width, 3) is in colour, and any other 3-D array is a volume.
    """
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def axes(self) -> str:
        """Those of the stack, YX, and S if a pixel has several samples."""
        stack, shape = self.stack, self.pixels.shape
        if stack is None:
            stack = "" if shape[2:] in ((), (3,)) else "Z"
        return (stack + "YXS")[: len(shape)]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.pixels.shape[: self.axes.index("Y")]

    @property
    def samples(self) -> int:
        return self.pixels.shape[-1] if "S" in self.axes else 1

    @property
    def is_colour(self) -> bool:
        return self.samples == 3 and self.metadata.is_rgb

    def coded(self, missing: Missing) -> Array:
        """Where the samples are NaN, the file's own code for no data, or one of `missing`."""
        own = [] if self.metadata.nodata is None else [self.metadata.nodata]
        found = Missing((*missing.marks, *own)).gaps(self.pixels)
        if self.is_colour and self.pixels.dtype == np.uint8:
            found &= found.all(axis=-1, keepdims=True)  # Pure red has no gap in its green.
        return found

    def with_alpha(self) -> Array:
        """The pixels, with any alpha as their last sample."""
        if self.alpha is None:
            return self.pixels
        return np.concatenate(
            [self.pixels.reshape(*self.alpha.shape, -1), self.alpha[..., None]], -1
        )


def from_samples(
    samples: Array, stack: str, metadata: Metadata, has_alpha: bool | None = None
) -> Picture:
    """`samples` has an axis for them, however few. By default a second or fourth is alpha."""
    if has_alpha is None:
        has_alpha = samples.shape[-1] in (2, 4)
    pixels, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
    return Picture(pixels[..., 0] if pixels.shape[-1] == 1 else pixels, alpha, stack, metadata)


def ends_in_alpha(samples: Array) -> bool:
    """For an array with no labels. Alpha is never negative, and is opaque over much of an image."""
    last = samples[..., -1]
    if samples.shape[-1] not in (2, 4) or samples.dtype.kind == "c":
        return False
    is_on_scale = last.min() >= 0 and float(last.max()) in (1, 255, 65535)
    is_often_opaque = is_on_scale and (last == last.max()).sum() > np.count_nonzero(last) / 4
    return bool(samples.dtype == np.uint8 or is_often_opaque)


def upright(samples: Array, orientation: int) -> Array:
    """Undoes an EXIF or TIFF orientation, which says where the first row and column belong."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(-3, -2)
    if orientation in (3, 4, 7, 8):
        samples = samples[..., ::-1, :, :]
    return samples[..., ::-1, :] if orientation in (2, 3, 6, 7) else samples


def stretched(samples: Array, white: int, name: str) -> Array:
    """Shades from 0 to `white`, on the full scale of 8 or 16 bits. `name` is the file's."""
    dtype = np.min_scalar_type(white)
    if white == (full := np.iinfo(dtype).max):
        return samples.astype(dtype, copy=False)
    if white > 1:
        warnings.warn(f"{name} is rescaled: its white, {white}, becomes {full}.", stacklevel=1)
    return as_type(samples * (full / white), dtype)


def as_type(values: Array, dtype: np.dtype) -> Array:
    if dtype.kind in "iu":
        values = np.rint(values)
        values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max, out=values)
    return values.astype(dtype)


def picked(count: int, page: int | None) -> slice:
    """All pages, or of the one with this number."""
    if page is not None and not 1 <= page <= count:
        raise ProblemError(f"it has no page {page}, only {count}.")
    return slice(None) if page is None else slice(page - 1, page)


def require_alike(kinds: list[str]) -> None:
    """Refuses pages that make no stack, given a description of each."""
    for number, kind in enumerate(kinds, 1):
        if kind != kinds[0]:
            raise ProblemError(
                f"its pages make no stack: page 1 is {kinds[0]}, but page {number} is {kind}. "
                "Pick one with --page."
            )


def rounded(values: Array, like: Picture) -> Picture:
    """`values` in the type of `like`. None of them is rounded to the file's code for no data."""
    dtype, nodata = like.pixels.dtype.newbyteorder("="), like.metadata.nodata
    picture = replace(like, pixels=as_type(values, dtype))
    if nodata is not None and dtype.kind in "iu":
        code, limits = float(nodata), np.iinfo(dtype)
        clashes = (picture.pixels == code) & picture.coded(Missing()) & (values != code)
        is_above = ((values[clashes] > code) | (code == limits.min)) & (code < limits.max)
        picture.pixels[clashes] = np.where(is_above, code + 1, code - 1)
    return picture
