"""What a file says about its pixels, less whatever a restoration makes untrue."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

ORIENTATION = 274
EXIF_DIRECTORIES = (34665, 34853)
"""The camera's settings, and its place."""
TEXT_TAGS = {
    270: "Description",
    269: "Title",
    271: "Make",
    272: "Model",
    305: "Software",
    306: "Creation Time",
    315: "Author",
    33432: "Copyright",
}
"""The tags of TIFF and EXIF that hold text, under their keywords in PNG."""
MAP_TAGS = {33550, 33922, 34264, 34735, 34736, 34737, 50844}
"""GeoTIFF's, and the rational polynomial coefficients of a satellite's view."""
NO_UNIT, INCH, CENTIMETRE = 1, 2, 3

# The sizes in pixels, and two blocks that hold offsets into the old file.
_STALE_EXIF = {40962, 40963, 37500, 40965}
_STALE_XMP = re.compile(
    rb"""\stiff:Orientation=["']\d["']|<(tiff:Orientation|xmp:Thumbnails|xap:Thumbnails)>.*?</\1>""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Metadata:
    resolution: tuple[float, float] | None = None
    """Pixels to a unit, across and down."""
    unit: int = NO_UNIT
    voxel: tuple[float, ...] | None = None
    """Depth, height and width, in any one unit."""
    nodata: str | None = None
    is_rgb: bool = True
    """Whether a pixel's first three samples are a colour, and not just bands."""
    true_is_black: bool = False
    """Whether this was an array of booleans, which tifffile stores with white for false."""
    profile: bytes | None = None
    text: Mapping[str, str] = field(default_factory=dict)
    exif: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)
    xmp: bytes | None = None
    png_chunks: bytes = b""
    png_only: tuple[str, ...] = ()
    """Names for the calibrations among those."""
    tiff_tags: tuple[tuple[Any, ...], ...] = ()
    """As tifffile's `extratags`."""
    tiff_options: Mapping[str, Any] = field(default_factory=dict)
    """For `tifffile.imwrite`."""
    tiff_only: tuple[str, ...] = ()
    """Names for the calibrations among those two."""

    @property
    def dpi(self) -> tuple[float, float] | None:
        if self.resolution is None or self.unit == NO_UNIT:
            return None
        across, down = self.resolution
        return (across, down) if self.unit == INCH else (2.54 * across, 2.54 * down)

    def upright(self, orientation: int) -> Metadata:
        """For pixels that have been turned upright."""
        xmp = self.xmp and _STALE_XMP.sub(b"", self.xmp)
        if orientation not in (5, 6, 7, 8):
            return replace(self, xmp=xmp)
        resolution = self.resolution and (self.resolution[1], self.resolution[0])
        voxel = self.voxel and (self.voxel[0], self.voxel[2], self.voxel[1])
        return replace(self, xmp=xmp, resolution=resolution, voxel=voxel)


def from_exif(exif: Any) -> Metadata:
    """From Pillow's `Exif`, which also reads the first directory of a TIFF."""
    directories = {
        code: {
            tag: value for tag, value in exif.get_ifd(code).items() if _is_kept(code, tag, value)
        }
        for code in EXIF_DIRECTORIES
        if code in exif
    }
    text = {
        # Pillow decodes as Latin-1 what nearly every writer means as UTF-8.
        name: decoded(value.encode("latin-1", "replace"))
        for code, name in TEXT_TAGS.items()
        if isinstance(value := exif.get(code), str)
    }
    across, down, unit = float(exif.get(282, 0)), float(exif.get(283, 0)), exif.get(296, INCH)
    is_given = across > 0 and down > 0 and unit in (NO_UNIT, INCH, CENTIMETRE)
    metadata = Metadata(text=text, exif={code: tags for code, tags in directories.items() if tags})
    return replace(metadata, resolution=(across, down), unit=unit) if is_given else metadata


def _is_kept(directory: int, tag: int, value: Any) -> bool:
    """Some cameras give a tag the wrong type, with which Pillow cannot write it."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    trial = ImageFileDirectory_v2(group=directory)
    try:
        trial[tag] = value
        trial.tobytes()
    except (TypeError, ValueError, AttributeError, struct.error):
        return False
    return tag not in _STALE_EXIF


def decoded(text: bytes) -> str:
    try:
        return text.decode().rstrip("\0")
    except UnicodeDecodeError:
        return text.decode("latin-1").rstrip("\0")
