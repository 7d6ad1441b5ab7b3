"""From the numbers that a TIFF stores to grey, RGB or bands, with any alpha last."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.gaps import Missing
from lsqfront.files.images import tiff_metadata
from lsqfront.files.images.metadata import ORIENTATION
from lsqfront.files.images.picture import as_type, ends_in_alpha, stretched, upright

PREMULTIPLIED, STRAIGHT = 1, 2
JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
LERC = 34887


def read(pages: list[Any], masks: list[Any], series: Any) -> tuple[Array, bool]:
    """(planes, height, width, samples), and whether the last sample is alpha."""
    page, model = pages[0], tiff_metadata.model(pages[0])
    if model not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR"):
        name = "CMYK" if model == "SEPARATED" else model
        raise ProblemError(f"its colour model is {name}; save it as grey or RGB.")
    if any(page.extrasamples[:-1]):
        raise ProblemError("it has further channels after its alpha; save it without them.")
    # Some writers leave the alpha of RGBA undeclared.
    is_rgba = model == "RGB" and page.samplesperpixel == 4 and not page.extrasamples
    has_alpha = is_rgba or any(page.extrasamples)

    samples = _stored(pages, series)
    _unify_nodata(samples, pages)
    # tifffile labels the last of any four samples or frames as alpha.
    is_unsure = tiff_metadata.may_be_frames(page) or samples.dtype.kind != "u"
    if page.parent.is_shaped and is_unsure and model == "RGB" and page.extrasamples == (STRAIGHT,):
        has_alpha = ends_in_alpha(samples)
    hidden = np.zeros(samples.shape[:-1], bool)
    if tiff_metadata.is_recoded(page) and (code := tiff_metadata.nodata(page)) is not None:
        hidden = samples[..., 0] == float(code)
    for plane, mask in zip(hidden, masks, strict=False):
        if mask is not None:
            plane |= mask.asarray().reshape(plane.shape) == 0

    if model == "PALETTE" and tiff_metadata.is_recoded(page):
        samples = _looked_up(samples, pages)
    else:
        samples = _full_scale(samples, page)
    colours = samples[..., : -1 if has_alpha else None]
    if model == "MINISWHITE" and tiff_metadata.is_recoded(page):
        if samples.dtype.kind != "u":
            raise ProblemError(f"0 is its white, but {samples.dtype} has no value for black.")
        np.invert(colours, out=colours)
    opaque = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    if PREMULTIPLIED in page.extrasamples:
        alpha = samples[..., -1:] / opaque
        colours[...] = as_type(colours / np.where(alpha > 0, alpha, 1), samples.dtype)
    if samples.dtype.kind == "f":
        samples[hidden] = np.nan
    elif hidden.any():
        if not has_alpha:
            samples, has_alpha = np.insert(samples, samples.shape[-1], opaque, axis=-1), True
        samples[hidden, -1] = 0
    return samples, has_alpha


def _stored(pages: list[Any], series: Any) -> Array:
    page = pages[0]
    model, is_jpeg = tiff_metadata.model(page), page.compression in JPEG_COMPRESSIONS
    # The JPEG decoder guesses a colour model, and converts whatever it takes for YCbCr.
    is_colour = model in ("RGB", "YCBCR") and page.samplesperpixel == 3
    if is_jpeg and page.samplesperpixel > 1 and page.planarconfig == 1 and not is_colour:
        raise ProblemError("JPEG compression is read for grey or RGB only; save it with another.")
    if model == "YCBCR" and not (is_jpeg and page.planarconfig == 1):
        return _from_ycbcr(pages)
    if (code := tiff_metadata.nodata(page)) is not None:
        # GDAL leaves out a tile that holds nothing else.
        with suppress(OverflowError, ValueError), np.errstate(over="ignore"):
            for each in pages if series is None else [series.keyframe]:
                each.nodata = page.dtype.type(float(code))
    if page.compression == LERC and page.dtype.kind == "f":
        stored = _by_libtiff(pages)  # tifffile would read its NaN as 0.
    else:
        stored = np.stack([p.asarray() for p in pages]) if series is None else series.asarray()
    _, _, height, width, _ = page.shaped
    planes = np.moveaxis(stored.reshape(-1, *page.shaped), 1, -1)
    return planes.reshape(-1, height, width, page.samplesperpixel)


def _unify_nodata(samples: Array, pages: list[Any]) -> None:
    """Gives the gaps of every page the first page's code, which is the stack's."""
    code = tiff_metadata.nodata(pages[0])
    for number, (plane, page) in enumerate(zip(samples, pages, strict=False), 1):
        if (own := tiff_metadata.nodata(page)) not in (None, code):
            gaps = Missing((str(own),)).gaps(plane)
            if code is None or Missing((code,)).gaps(plane[~gaps]).any():
                raise ProblemError(
                    f"page {number} has its own GDAL_NODATA, {own}, and cannot share that of "
                    "page 1. Pick one with --page."
                )
            plane[gaps] = float(code)


def _from_ycbcr(pages: list[Any]) -> Array:
    """libtiff knows the subsampling, the coefficients and the reference levels."""
    page = pages[0]
    if page.bitspersample != 8 or page.samplesperpixel != 3:
        raise ProblemError("YCbCr is read only as three samples of 8 bits; save it as RGB.")
    rgba = _by_libtiff(pages, asrgb=True)
    # It also mirrors by the orientation, but never transposes. Mirroring again undoes that.
    return upright(rgba[..., :3], (page.tags.valueof(ORIENTATION, 1) - 1) % 4 + 1)


def _by_libtiff(pages: list[Any], **options: Any) -> Array:
    import imagecodecs

    handle = pages[0].parent.filehandle
    handle.seek(0)
    content = handle.read()
    return np.stack([imagecodecs.tiff_decode(content, index=p.index, **options) for p in pages])


def _looked_up(indices: Array, pages: list[Any]) -> Array:
    if any(page.colormap is None for page in pages):
        raise ProblemError("its palette is missing.")
    palettes, is_deep = np.stack([page.colormap.T for page in pages]), indices.itemsize > 1
    # Some writers put 8-bit colours where 16 bits belong.
    if not is_deep and palettes.max() > 255:
        palettes >>= 8
    if (palettes == palettes[..., :1]).all():
        palettes = palettes[..., :1]
    own = np.minimum(np.arange(len(indices)), len(pages) - 1)[:, None, None]
    colours = palettes.astype(np.uint16 if is_deep else np.uint8)[own, indices[..., 0].astype(int)]
    return np.concatenate([colours, indices[..., 1:]], axis=-1)


def _full_scale(samples: Array, page: Any) -> Array:
    bits = page.bitspersample
    # tifffile itself stretches samples of unequal widths, as in RGB565.
    if samples.dtype.kind not in "bu" or not isinstance(bits, int) or bits == 8 * samples.itemsize:
        return samples
    if tiff_metadata.holds_measurements(page):
        return samples.astype(np.uint8) if samples.dtype == bool else samples
    return stretched(samples, 2**bits - 1, page.parent.filename)
