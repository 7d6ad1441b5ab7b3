"""From an image file and the options of `lsqfront image` to a problem, and back to pixels."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.loss_options import Losses
from lsqfront.files import images, matrices
from lsqfront.files.gaps import Missing, advice
from lsqfront.files.images import Picture
from lsqfront.files.reading import suffix

SATURATED = (32767, 65535)
"""Usual codes for a gap, but also what a camera of 15 or 16 bits reads at its limit."""


@dataclass(frozen=True)
class ImageOptions:
    known: Path | None
    holes: Path | None
    missing: Missing
    fill_transparent: bool
    keep_gaps: bool
    psf: Path | None
    diagonals: bool
    volume: bool
    frames: bool
    voxel_size: tuple[float, ...] | None
    page: int | None

    @property
    def asks_for_volume(self) -> bool:
        return not self.frames and (self.volume or len(self.voxel_size or ()) == 3)


class Restoration:
    """The smoothed axes make the grid. Frames, channels and samples are its right-hand sides."""

    def __init__(self, source: Path, options: ImageOptions) -> None:
        self._source, self._options = source, options
        is_stack = options.frames or options.asks_for_volume
        self.picture = picture = images.read_image(source, options.page, is_stack)
        self._smoothed = self._smoothed_axes()
        self._grid = tuple(picture.pixels.shape[axis] for axis in self._smoothed)
        self._has_columns = len(self._grid) < picture.pixels.ndim
        self._coded = picture.coded(options.missing)
        self._known = self._known_samples()
        self._solved = self._solved_columns()
        self._voxel = self._voxel_size()

    @property
    def has_unrelated_columns(self) -> bool:
        """Frames and channels may differ in noise and detail. The colours of a pixel do not."""
        return self._has_columns and not self.picture.is_colour

    def problem(self, losses: Losses) -> lf.Problem:
        # In units of a slice's pixel, so that a weight means the same for an image and a volume.
        spacing = self._voxel and np.divide(self._voxel, min(self._voxel[-2:]))
        return lf.models.restore_image(
            self._on_grid(self.picture.pixels),
            self._on_grid(self._known),
            self._kernel(),
            self._options.diagonals,
            colour=self._has_columns,
            spacing=spacing,
            shared_edges=not self.has_unrelated_columns,
            **losses.arguments,
        )

    def write(self, path: Path, x: Array) -> None:
        picture, axes = self.picture, range(len(self._grid))
        shape = np.moveaxis(picture.pixels, self._smoothed, axes).shape
        x = x if self._solved.all() else self.spread(x.reshape(*self._grid, -1))
        values = np.ascontiguousarray(np.moveaxis(x.reshape(shape), axes, self._smoothed))
        if self._options.keep_gaps:
            values = np.where(self._coded, picture.pixels, values)
        like = replace(picture, alpha=None) if self._options.fill_transparent else picture
        images.write_image(path, values, like)
        for sidecar in images.sidecars(self._source):
            warnings.warn(f"{sidecar} may hold map coordinates, and is not copied.", stacklevel=1)

    def spread(self, values: Array) -> Array:
        """From an entry for each solved frame to one for each frame, with 0 for the empty ones."""
        whole = np.zeros((*values.shape[:-1], len(self._solved)), values.dtype)
        whole[..., self._solved] = values
        return whole

    def details(self) -> dict[str, Any]:
        picture = self.picture
        details: dict[str, Any] = {"height": self._grid[-2], "width": self._grid[-1]}
        for axis, side in enumerate(picture.stack_shape):
            apart = "channels" if picture.axes[axis] == "C" else "frames"
            name = "slices" if axis in self._smoothed else apart
            details[name] = details.get(name, 1) * side
        if self._voxel or "slices" in details:
            details["voxel_size"] = np.array(self._voxel or (1, 1, 1))
        if picture.alpha is not None:
            details["alpha"] = "the last channel, which is not smoothed"
        known = self._known.all(axis=-1) if "S" in picture.axes else self._known
        return details | {"known_pixels": int(known.sum())}

    def _smoothed_axes(self) -> list[int]:
        axes, options = self.picture.axes, self._options
        rows = axes.index("Y")
        if options.frames or not rows or not ("Z" in axes or options.asks_for_volume):
            return [rows, rows + 1]
        # Where no axis is called depth, it is the innermost one, and channels come last.
        depth = max(range(rows), key=lambda axis: (axes[axis] == "Z", axes[axis] != "C", axis))
        return [depth, rows, rows + 1]

    def _on_grid(self, samples: Array) -> Array:
        moved = np.moveaxis(samples, self._smoothed, range(len(self._grid)))
        columns = moved.reshape(*self._grid, -1) if self._has_columns else moved
        return columns if self._solved.all() else columns[..., self._solved]

    def _known_samples(self) -> Array:
        picture, options, known = self.picture, self._options, ~self._coded
        by_pixel = known if "S" in picture.axes else known[..., None]
        if picture.alpha is not None:
            by_pixel &= picture.alpha[..., None] > 0
        if options.known:
            by_pixel &= self._mask(options.known)[..., None]
        if options.holes:
            by_pixel &= ~self._mask(options.holes)[..., None]
        if (code := _suspect(picture, known, options.missing)) is not None:
            raise lf.ProblemError(f"{self._source}: {code:.10g} {advice(code)}")
        return known

    def _solved_columns(self) -> Array:
        """All frames and channels, less those of nothing but gaps that are to be kept."""
        axes = tuple(self._smoothed)
        has_data = self._known.any(axis=axes).ravel()
        is_kept = self._coded.all(axis=axes).ravel() & self._options.keep_gaps & has_data.any()
        if not (is_usable := has_data | is_kept).all():
            part = f"frame or channel {is_usable.argmin() + 1} of " if has_data.any() else ""
            raise lf.ProblemError(
                f"No pixel of {part}{self._source} is known: all are masked or missing."
            )
        return has_data

    def _mask(self, path: Path) -> Array:
        """One for each pixel of the stack, of the volume, or of a page."""
        whole = self.picture.pixels.shape[: self.picture.axes.index("X") + 1]
        is_stack = len(whole) > 2 and (whole[-1] <= 4 or suffix(path) != ".npy")
        mask = images.read_image(path, is_stack=is_stack)
        if mask.metadata.true_is_black:
            mask = replace(mask, pixels=~mask.pixels)
        shades = _shades(mask)
        if shades.shape == self._grid:
            shades = shades.reshape([n if a in self._smoothed else 1 for a, n in enumerate(whole)])
        elif shades.shape not in (whole, whole[-2:]):
            raise lf.ProblemError(f"{path} has shape {shades.shape} but the image has {whole}.")
        readings = _shades(replace(mask, pixels=np.where(mask.coded(Missing()), 0, mask.pixels)))
        # A drawn or compressed mask has grey edges.
        return np.asarray(shades > readings.max() / 2)

    def _kernel(self) -> Array | None:
        if (path := self._options.psf) is None:
            return None
        if matrices.is_readable(path):
            kernel = matrices.read_array(path, usual="psf")
        elif (shades := _shades(images.read_image(path, is_stack=len(self._grid) > 2))).sum() > 0:
            kernel = shades / shades.sum()
        else:
            raise lf.ProblemError(f"{path} is black; a blur needs at least one bright pixel.")
        if kernel.ndim > len(self._grid):
            raise lf.ProblemError(
                f"{path} has shape {kernel.shape}, but {self._source} is restored in "
                f"{len(self._grid)} dimensions."
            )
        if kernel.ndim == 2 < len(self._grid):
            return np.asarray(kernel.toarray() if sp.issparse(kernel) else kernel)[None]
        return kernel

    def _voxel_size(self) -> tuple[float, ...] | None:
        given, axes = self._options.voxel_size, len(self._grid)
        if given is None:
            metadata = self.picture.metadata
            if metadata.voxel and axes == 3 and self.picture.axes[self._smoothed[0]] != "T":
                return metadata.voxel
            across, down = metadata.resolution or (1, 1)
            sides = metadata.voxel[1:] if metadata.voxel else (1 / down, 1 / across)
            # A resolution is rounded, and so may differ a little for square pixels.
            return None if max(sides) < 1.01 * min(sides) else (min(sides), *sides)[-axes:]
        if len(given) < axes:
            raise lf.ProblemError(f"{self._source} is a volume, so --voxel-size needs Z,Y,X.")
        return given[-axes:]


def _suspect(picture: Picture, known: Array, missing: Missing) -> float | None:
    pixels = picture.pixels
    is_count = pixels.dtype.kind == "u" and pixels.itemsize <= 2
    if pixels.dtype.kind == "c" or (is_count and (pixels.itemsize == 1 or picture.is_colour)):
        return None
    code = missing.suspect(values := pixels[known])
    # A camera's hot pixel may have any value, but two will not share a long code by chance.
    if is_count and code is not None and (code < 9999 or np.count_nonzero(values == code) < 2):
        return None
    if code in SATURATED and not _is_cut_out(picture, known & (pixels == code), known):
        return None
    return code


def _is_cut_out(picture: Picture, marked: Array, known: Array) -> bool:
    """Whether the marks make patches with no glow around them, unlike hot pixels and highlights."""
    square = np.ones([2 if axis in "YX" else 1 for axis in picture.axes], bool)
    patches = scipy.ndimage.binary_opening(marked, square)
    near, far = (
        scipy.ndimage.maximum_filter(patches, reach * (np.array(square.shape) - 1) + 1)
        for reach in (2, 4)
    )
    inner, outer = (picture.pixels[ring & known & ~marked] for ring in (near, far & ~near))
    if not (inner.size and outer.size):
        return bool(patches.any())
    # Optics spread well over 1% of a highlight into the next pixel.
    return bool(inner.mean() - outer.mean() < 0.01 * picture.pixels[patches].max())


def _shades(picture: Picture) -> Array:
    """An image in grey, as it looks against black."""
    pixels = picture.pixels
    grey = pixels.mean(axis=-1) if "S" in picture.axes else pixels.astype(float)
    return np.asarray(grey if picture.alpha is None else grey * picture.alpha)
