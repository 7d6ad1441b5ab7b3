"""Reads the tags of a TIFF that still hold for its restored pixels."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from lsqfront.errors import ProblemError
from lsqfront.files.images import microscopy
from lsqfront.files.images.metadata import MAP_TAGS, ORIENTATION, TEXT_TAGS, Metadata, from_exif

XMP, PROFILE, GDAL_METADATA, GDAL_NODATA = 700, 34675, 42112, 42113
_ASCII = 2
_COPIED = {286, 287, 33723}
"""The place on the page, and IPTC. Unknown tags may hold offsets, so of those only text is kept."""
_ELECTRON_MICROSCOPES = {34118, 34680, 34682, 50431}
_IMAGEJ = {50838, 50839}
_COLOUR_MAP = 320
_STATISTICS = re.compile(rb'\s*<Item name="STATISTICS_.*?</Item>', re.DOTALL)


def read(file: Any, page: Any, axes: str, shape: tuple[int, ...], is_whole: bool) -> Metadata:
    """`is_whole` says that the stack is the one that the file describes."""
    exif = Image.Exif()
    file.filehandle.seek(0)
    exif.bigtiff, exif.endian = file.is_bigtiff, file.byteorder
    exif.load_from_fp(file.filehandle, page.offset)
    metadata, codes = from_exif(exif), {tag.code for tag in page.tags}

    copied = _COPIED | MAP_TAGS | _ELECTRON_MICROSCOPES
    copied |= {tag.code for tag in page.tags if tag.dtype == _ASCII} - {
        *TEXT_TAGS,
        XMP,
        GDAL_NODATA,
    }
    if is_whole and not is_recoded(page):
        copied |= _IMAGEJ
    if is_tied_to_storage(page):
        copied.add(ORIENTATION)
    # The copied tags keep their bytes, and so need their byte order.
    options: dict[str, Any] = {"byteorder": file.byteorder}
    has_table = file.is_imagej and not is_recoded(page)
    has_table &= model(page) == "MINISWHITE" or _COLOUR_MAP in codes
    if has_table and model(page) == "PALETTE":
        options |= {"photometric": "palette", "colormap": page.colormap}
    elif has_table:
        options["photometric"] = page.photometric
        copied.add(_COLOUR_MAP)
    if page.planarconfig == 2:
        options["planarconfig"] = "separate"
    calibrations = {
        "map coordinates": bool(codes & MAP_TAGS),
        "lookup table": has_table,
        "GDAL metadata": GDAL_METADATA in codes,
        "microscope's settings": bool(codes & _ELECTRON_MICROSCOPES),
    }
    metadata = replace(
        metadata,
        nodata=None if is_recoded(page) else nodata(page),
        is_rgb=model(page) in ("RGB", "YCBCR", "PALETTE"),
        true_is_black=file.is_shaped and page.dtype == bool and model(page) == "MINISWHITE",
        profile=_content(page.tags[PROFILE]) if PROFILE in codes else None,
        xmp=_content(page.tags[XMP]) if XMP in codes else None,
        tiff_tags=tuple(_copy(page.tags[code]) for code in codes & copied),
        tiff_options=options,
        tiff_only=tuple(name for name, is_there in calibrations.items() if is_there),
    )
    sides = dict(zip(axes, shape, strict=True))
    return microscopy.calibrated(metadata, file, sides, is_whole, is_recoded(page))


def model(page: Any) -> str:
    if 262 not in page.tags:  # tifffile would assume that 0 is white, which only faxes mean.
        return (
            "RGB"
            if page.samplesperpixel > 2
            else "MINISBLACK"
            if page.dtype != bool
            else "MINISWHITE"
        )
    return str(tifffile.PHOTOMETRIC(page.photometric).name)


def nodata(page: Any) -> str | None:
    if not (text := page.tags.valueof(GDAL_NODATA, "").strip().replace(",", ".")):
        return None
    try:
        float(text)
    except ValueError:
        raise ProblemError(f"its GDAL_NODATA tag, {text!r}, is no number.") from None
    return str(text)


def is_recoded(page: Any) -> bool:
    """Whether the pixels get other values than the stored ones, by a palette or as a negative."""
    if not page.parent.is_imagej or (model(page) == "PALETTE" and page.colormap is None):
        return model(page) in ("PALETTE", "MINISWHITE")
    if model(page) != "PALETTE" or "cf" in page.parent.imagej_metadata:
        return False
    # ImageJ shows intensities through a table that changes smoothly or in bands. Only in its
    # "8-bit Color", where the numbers mean nothing, does one jump follow another.
    jumps = np.abs(np.diff(page.colormap.astype(int))).max(axis=0) > 2**13
    return bool((jumps[1:] & jumps[:-1]).sum() > 2)


def may_be_frames(page: Any) -> bool:
    """Unless told otherwise, tifffile labels a stack of three or four frames as planar RGB."""
    return bool(page.parent.is_shaped and page.planarconfig == 2 and model(page) == "RGB")


def holds_measurements(page: Any) -> bool:
    """Whether the numbers are heights or counts, to which the bit depth gives no scale."""
    is_calibrated = is_tied_to_storage(page) or nodata(page) is not None
    return is_calibrated and model(page) == "MINISBLACK"


def is_tied_to_storage(page: Any) -> bool:
    """Map and stage coordinates count rows as they are stored, whatever the orientation tag."""
    return bool(page.parent.is_ome) or any(code in page.tags for code in MAP_TAGS)


def _copy(tag: Any) -> tuple[Any, ...]:
    content = _content(tag)
    if tag.code == GDAL_METADATA:
        content = _STATISTICS.sub(b"", content)
    return tag.code, tag.dtype, None if tag.dtype == _ASCII else tag.count, content, True


def _content(tag: Any) -> bytes:
    tag.parent.filehandle.seek(tag.valueoffset)
    return bytes(tag.parent.filehandle.read(tag.valuebytecount))
