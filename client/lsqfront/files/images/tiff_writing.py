"""Writes a TIFF with the tags of its source."""

from __future__ import annotations

import struct
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from lsqfront.files.images.metadata import TEXT_TAGS, Metadata
from lsqfront.files.images.picture import Picture
from lsqfront.files.images.tiff_metadata import GDAL_NODATA, PROFILE, XMP

_LARGEST_CLASSIC = 2**32 - 2**25


def write(file: BinaryIO, picture: Picture) -> None:
    metadata, samples = picture.metadata, picture.with_alpha()
    is_rgb = metadata.is_rgb and picture.samples >= 3
    extras = ["unspecified"] * (picture.samples - (3 if is_rgb else 1))
    extras += [] if picture.alpha is None else ["unassalpha"]
    options: dict[str, Any] = {
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig",
        "extrasamples": extras or None,
        "description": metadata.text.get("Description", metadata.text.get("Comment")),
        "software": metadata.text.get("Software", "lsqfront").encode(),
        "bigtiff": samples.nbytes > _LARGEST_CLASSIC,
        **metadata.tiff_options,
    }
    axes = picture.axes.removesuffix("S")
    if not (is_rgb or extras):
        options["planarconfig"] = None
    elif options["planarconfig"] == "separate":
        samples, axes = np.moveaxis(samples, -1, -3), axes.replace("YX", "SYX")
    else:
        axes += "S"
    # tifffile names the axes in a second description, which other readers would take for the first.
    is_described = "description" in metadata.tiff_options
    is_described |= bool(options["description"]) and axes.startswith(("Y", "ZY"))
    fields = options.get("metadata", {})
    options["metadata"] = None if is_described and not fields else {**fields, "axes": axes}
    options["description"] = options["description"] and options["description"].encode()
    if metadata.resolution:
        options |= {"resolution": metadata.resolution, "resolutionunit": metadata.unit}
    tifffile.imwrite(file, samples, extratags=_tags(metadata), ome=False, **options)
    if metadata.exif and not options["bigtiff"]:
        _append_exif(file, metadata)


def _tags(metadata: Metadata) -> list[tuple[Any, ...]]:
    text = {code: metadata.text.get(name) for code, name in TEXT_TAGS.items()}
    text |= {270: None, 305: None, GDAL_NODATA: metadata.nodata}  # tifffile writes those two.
    tags = [*metadata.tiff_tags]
    tags += [
        (code, "s", 0, value.encode(), code != GDAL_NODATA) for code, value in text.items() if value
    ]
    for code, kind, content in ((PROFILE, 7, metadata.profile), (XMP, 1, metadata.xmp)):
        tags += [(code, kind, len(content), content, code == XMP)] if content else []
    return tags + [(code - 1, "I", 1, 0, True) for code in metadata.exif]


def _append_exif(file: BinaryIO, metadata: Metadata) -> None:
    """tifffile writes no such directory, so the tag before each one's has kept its place."""
    file.seek(0)
    with tifffile.TiffFile(file) as written:
        places = {code: written.pages.first.tags[code - 1].offset for code in metadata.exif}
        order = written.byteorder
    for code, entries in metadata.exif.items():
        directory = ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM", group=code)
        directory.update(entries)
        file.write(bytes(file.seek(0, 2) % 2))
        file.write(directory.tobytes(start := file.tell()))
        file.seek(places[code])
        file.write(struct.pack(f"{order}HHII", code, 4, 1, start))
