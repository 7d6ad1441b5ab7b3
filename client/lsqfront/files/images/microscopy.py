"""The voxel sizes and axes that ImageJ, OME and tifffile keep in a TIFF's description."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from xml.dom import minidom

from lsqfront.errors import ProblemError
from lsqfront.files.images.metadata import CENTIMETRE, Metadata

_MICRONS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25400.0}
_MICRONS |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1.0)
_IMAGEJ_AXES = {"C": "channels", "Z": "slices", "T": "frames"}
_IMAGEJ_VALUES = ("min", "max", "cf", "c0", "c1", "c2", "c3", "c4", "vunit")


def calibrated(
    metadata: Metadata, file: Any, sides: Mapping[str, int], is_whole: bool, is_recoded: bool
) -> Metadata:
    """With the voxel size, and a description that suits a stack with these `sides`."""
    options: dict[str, Any] = {}
    if file.is_ome:
        name, document = "OME calibration", minidom.parseString(file.ome_metadata)
        metadata = _with_ome_sizes(metadata, document)
        if is_whole and not is_recoded:
            options["description"] = _ome_description(document)
    elif file.is_imagej:
        name, description = "ImageJ calibration", file.pages.first.imagej_description
        fields = dict(line.split("=", 1) for line in description.splitlines() if "=" in line)
        metadata = replace(metadata, voxel=_imagej_voxel(fields, metadata))
        options["description"] = _imagej_description(fields, sides, is_recoded)
        name = name if {"unit", "spacing", "finterval", "cf"} & set(fields) else ""
    elif file.is_shaped:
        name, fields = "description", dict(file.shaped_metadata[0]) if file.shaped_metadata else {}
        fields = {key: fields[key] for key in fields if key not in ("shape", "axes", "truncated")}
        if isinstance(fields.get("spacing"), int | float):
            metadata = replace(metadata, voxel=_imagej_voxel(fields, metadata))
        options = {"metadata": fields} if fields else {}
    else:
        return metadata
    text = {key: value for key, value in metadata.text.items() if key != "Description"}
    first = file.pages.first
    if not (file.is_ome or file.is_imagej) and first.description != first.shaped_description:
        text["Description"] = first.description  # It stands beside tifffile's own.
    return replace(
        metadata,
        text=text,
        tiff_options={**metadata.tiff_options, **options},
        tiff_only=metadata.tiff_only + ((name,) if name and options else ()),
    )


def _imagej_voxel(fields: Mapping[str, Any], metadata: Metadata) -> tuple[float, ...] | None:
    if "spacing" not in fields and "unit" not in fields:
        return None
    across, down = metadata.resolution or (1, 1)
    unit = fields.get("unit", "")
    # ImageJ leaves out a spacing of 1.
    depth = _converted(abs(float(fields.get("spacing", 1))), fields.get("zunit", unit), unit)
    return _sizes(depth, _converted(1 / down, fields.get("yunit", unit), unit), 1 / across)


def _imagej_description(fields: dict[str, str], sides: Mapping[str, int], is_recoded: bool) -> str:
    stale = {"images", *_IMAGEJ_AXES.values(), *(_IMAGEJ_VALUES if is_recoded else ())}
    counts = {"images": math.prod(sides.values())}
    counts |= {_IMAGEJ_AXES[letter]: side for letter, side in sides.items()}
    kept = {key: value for key, value in fields.items() if key not in stale}
    return "".join(f"{key}={value}\n" for key, value in (kept | counts).items())


def _with_ome_sizes(metadata: Metadata, document: Any) -> Metadata:
    given = {}
    for pixels in document.getElementsByTagNameNS("*", "Pixels")[:1]:
        given = dict(pixels.attributes.items())
    unit = given.get("PhysicalSizeXUnit", "µm")
    depth, height, width = (
        _converted(float(given.get(key, 0)), given.get(f"{key}Unit", "µm"), unit)
        if key in given
        else 0
        for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
    )
    if metadata.dpi is None and unit in _MICRONS and height > 0 and width > 0:
        across, down = (1 / _converted(side, unit, "cm") for side in (width, height))
        metadata = replace(metadata, resolution=(across, down), unit=CENTIMETRE)
    return replace(metadata, voxel=_sizes(depth, height or width, width))


def _ome_description(document: Any) -> str:
    """For a new file, whose pages follow the dimension order."""
    document.documentElement.setAttribute("UUID", uuid.uuid4().urn)
    first, *others = document.getElementsByTagNameNS("*", "Image")
    for image in others:  # A slide's label and overview, which are not copied.
        image.parentNode.removeChild(image)
    kept, *blocks = first.getElementsByTagNameNS("*", "TiffData")
    pixels = kept.parentNode
    for block in blocks:
        pixels.removeChild(block)
    pixels.replaceChild(document.createElementNS(kept.namespaceURI, kept.tagName), kept)
    if pixels.getAttribute("Type") == "bit":
        pixels.setAttribute("Type", "uint8")
    return str(document.toxml())


def _converted(length: float, unit: str, wanted: str) -> float:
    if unit == wanted:
        return length
    if unit not in _MICRONS or wanted not in _MICRONS:
        raise ProblemError(f"its voxels are measured in both {unit!r} and {wanted!r}.")
    return length * _MICRONS[unit] / _MICRONS[wanted]


def _sizes(*sizes: float) -> tuple[float, ...] | None:
    return sizes if all(0 < size < math.inf for size in sizes) else None
