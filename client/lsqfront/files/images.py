"""PNG, TIFF and JPEG images, upright and at their own bit depth."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.reading import reading, suffix
from lsqfront.output import atomic_bytes

TIFF, JPEG = (".tif", ".tiff"), (".jpg", ".jpeg")
SUFFIXES = (".png", *TIFF, *JPEG, ".npy")
ORIENTATION_TAG = 274


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: Array
    """(height, width), or (height, width, 3) in colour, in the file's own type."""
    alpha: Array | None = None


def read_image(path: Path) -> Picture:
    with reading(path):
        if suffix(path) == ".npy":
            pixels, orientation = np.load(path, allow_pickle=False), 1
        else:
            pixels, orientation = _read_tiff(path) if suffix(path) in TIFF else _read_photo(path)
        if pixels.ndim != 2 and not (pixels.ndim == 3 and 1 <= pixels.shape[2] <= 4):
            raise ProblemError(f"shape {pixels.shape} is not one grey or colour image.")
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    pixels = np.atleast_3d(_upright(pixels, orientation))
    colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Picture(colours, pixels[..., -1] if pixels.shape[2] in (2, 4) else None)


def require_storable(path: Path, like: Picture) -> None:
    """Refuses a format that would lose the image's bit depth."""
    depths = dict.fromkeys(JPEG, ("uint8",)) | {".png": ("uint8", "uint16")}
    if like.pixels.dtype.name not in depths.get(suffix(path), (like.pixels.dtype.name,)):
        raise ProblemError(f"{path} cannot hold {like.pixels.dtype.name} pixels; write .tif.")


def write_image(path: Path, values: Array, like: Picture) -> None:
    """Writes `values` in the pixel type of `like`, with its alpha. A .npy file is not rounded."""
    require_storable(path, like)
    with atomic_bytes(path) as file:
        if suffix(path) == ".npy":
            np.save(file, values)
            return
        pixels = _as_type(values, like.pixels.dtype.newbyteorder("="))
        if suffix(path) in JPEG:
            from PIL import Image

            Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)
            return
        if like.alpha is not None:
            pixels = np.dstack([pixels, like.alpha])
        if suffix(path) in TIFF:
            import tifffile

            tifffile.imwrite(
                file,
                pixels,
                photometric="rgb" if values.ndim == 3 else "minisblack",
                extrasamples=None if like.alpha is None else ["unassalpha"],
            )
        else:
            import imagecodecs

            file.write(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def _read_photo(path: Path) -> tuple[Array, int]:
    from PIL import Image

    with Image.open(path) as image:
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        if image.format == "PNG":
            import imagecodecs

            # Pillow would cut 16-bit colour down to 8 bits.
            return imagecodecs.png_decode(path.read_bytes()), orientation
        return np.asarray(image if image.mode == "L" else image.convert("RGB")), orientation


def _read_tiff(path: Path) -> tuple[Array, int]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        if series.axes not in ("YX", "YXS", "SYX"):
            raise ProblemError(f"it holds a stack of shape {series.shape}; save a single image.")
        pixels = series.asarray()
        if series.axes == "SYX":
            pixels = np.moveaxis(pixels, 0, -1)
        kind = tifffile.PHOTOMETRIC(page.photometric).name
        if kind == "PALETTE" and page.colormap is not None:
            pixels = (page.colormap.T[pixels] >> 8).astype(np.uint8)
        elif kind == "MINISWHITE" and pixels.dtype.kind in "bu":
            pixels = ~pixels
        elif kind not in ("MINISBLACK", "RGB", "YCBCR"):
            raise ProblemError(f"its colour model is {kind}; save it as grey or RGB.")
        return pixels, int(page.tags.valueof(ORIENTATION_TAG, 1))


def _upright(pixels: Array, orientation: int) -> Array:
    """Undoes an EXIF or TIFF orientation, which says where the first row and column belong."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def _as_type(values: Array, dtype: np.dtype) -> Array:
    if dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
