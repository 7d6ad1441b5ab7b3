"""PNG, JPEG and the other formats that Pillow reads at their full depth."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.files.images import metadata as tags
from lsqfront.files.images.metadata import Metadata
from lsqfront.files.images.picture import Picture, from_samples, picked, require_alike, upright

FORMATS = ("PNG", "JPEG", "MPO", "GIF", "BMP", "WEBP", "PPM", "TGA", "PCX", "QOI")
"""Of others, such as FITS and JPEG 2000, Pillow drops bits or a scale without a word."""
_PNG_DEPTH, _PNG_HEADER_END = 24, 33
_KEPT_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"pCAL")
_UNTURNED_CHUNKS = (b"sCAL", b"oFFs")
_CALIBRATIONS = {b"sCAL": "pixel size (sCAL)", b"pCAL": "scale of values (pCAL)"}
_NOT_TEXT = ("XML:com.adobe.xmp", "Raw profile type", "Thumb::", "exif:", "tiff:")


def read(content: bytes, page: int | None) -> Picture:
    try:
        image = Image.open(io.BytesIO(content))
    except Image.UnidentifiedImageError:
        raise ValueError("it is no image of a known format, or it is damaged.") from None
    if image.format not in FORMATS:
        raise ProblemError(f"the {image.format} format is not read; convert it to TIFF.")
    orientation = image.getexif().get(tags.ORIENTATION, 1)
    metadata = _metadata(image, content, orientation)
    frames = _frames(image)
    wanted = frames[picked(len(frames), page)]
    if image.format == "PNG" and frames == [0]:
        import imagecodecs

        # Pillow would cut 16-bit colour down to 8 bits.
        pages = [np.atleast_3d(imagecodecs.png_decode(content))]
    elif image.format == "PNG" and content[_PNG_DEPTH] == 16:
        raise ProblemError("an animated PNG of 16 bits is not read; convert it to TIFF.")
    else:
        pages = [_samples(image, frame) for frame in wanted]
    require_alike([f"{samples.shape} of {samples.dtype}" for samples in pages])
    samples, stack = (pages[0], "") if len(pages) == 1 else (np.stack(pages), "T")
    return from_samples(upright(samples, orientation), stack, metadata.upright(orientation))


def write_jpeg(file: BinaryIO, picture: Picture) -> None:
    metadata = picture.metadata
    options: dict[str, Any] = {"icc_profile": metadata.profile, "xmp": metadata.xmp}
    options |= {"exif": _exif(metadata), "comment": metadata.text.get("Comment")}
    # The header holds whole numbers of 16 bits, and EXIF any others.
    if metadata.dpi and all(d < 2**16 and abs(d - round(d)) < 1e-3 * d for d in metadata.dpi):
        options["dpi"] = metadata.dpi
    given = {name: value for name, value in options.items() if value}
    Image.fromarray(picture.pixels).save(file, "JPEG", quality=95, subsampling=0, **given)


def write_png(file: BinaryIO, picture: Picture) -> None:
    import imagecodecs

    # Pillow cannot write 16-bit colour, so it only encodes the metadata, around one pixel.
    metadata, text, carrier = picture.metadata, PngImagePlugin.PngInfo(), io.BytesIO()
    for name, value in metadata.text.items():
        text.add_text(name, value)
    if metadata.xmp:
        text.add_itxt("XML:com.adobe.xmp", tags.decoded(metadata.xmp))
    options: dict[str, Any] = {"pnginfo": text, "icc_profile": metadata.profile}
    if metadata.exif or {"Make", "Model"} & set(metadata.text):
        options["exif"] = _exif(metadata)
    if png_holds_resolution(metadata):
        options["dpi"] = metadata.dpi
    Image.new("L", (1, 1)).save(carrier, "PNG", **options)
    chunks = [
        c for kind, c in _chunks(carrier.getvalue()) if kind not in (b"IHDR", b"IDAT", b"IEND")
    ]
    plain = imagecodecs.png_encode(np.ascontiguousarray(picture.with_alpha()))
    file.writelines(
        [plain[:_PNG_HEADER_END], metadata.png_chunks, *chunks, plain[_PNG_HEADER_END:]]
    )


def png_holds_resolution(metadata: Metadata) -> bool:
    """It counts whole pixels to the metre, in 31 bits."""
    return metadata.dpi is not None and all(100 < d / 0.0254 < 2**31 for d in metadata.dpi)


def _frames(image: Any) -> list[int]:
    """Without a camera's previews and gain maps, or the still that stands in for an animation."""
    frames = list(range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1)))
    if image.format != "MPO":
        return frames
    kinds, entries = [], image.mpinfo[0xB002]
    for frame in frames:
        image.seek(frame)
        is_preview = "Thumbnail" in entries[frame]["Attribute"]["MPType"]
        is_gain_map = frame > 0 and b"gainmap" in image.info.get("xmp", b"").lower()
        kinds.append((image.size, image.mode, is_preview or is_gain_map))
    return [frame for frame in frames if kinds[frame] == kinds[0]]


def _samples(image: Any, frame: int) -> Array:
    image.seek(frame)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
    elif image.mode != "F":
        # The frames of a GIF differ in mode, and any of them may clear some pixels.
        is_animated_gif = image.format == "GIF" and image.is_animated
        mode = "L" if image.mode in ("1", "L", "LA") and not is_animated_gif else "RGB"
        image = image.convert(mode + "A" * (image.has_transparency_data or is_animated_gif))
    return np.atleast_3d(image)


def _metadata(image: Any, content: bytes, orientation: int) -> Metadata:
    metadata, info = tags.from_exif(image.getexif()), image.info
    text, chunks = dict(metadata.text), b""
    if isinstance(comment := info.get("comment"), bytes):
        text["Comment"] = tags.decoded(comment)
    if image.format == "PNG":
        text |= {name: str(v) for name, v in image.text.items() if not name.startswith(_NOT_TEXT)}
        kept = _KEPT_CHUNKS + (_UNTURNED_CHUNKS if orientation == 1 else ())
        chunks = b"".join(chunk for kind, chunk in _chunks(content) if kind in kept)
        names = (_CALIBRATIONS[kind] for kind, _ in _chunks(content) if kind in _CALIBRATIONS)
        metadata = replace(metadata, png_only=tuple(names))
    # For a JPEG whose header has none, Pillow gives that of EXIF or makes one up.
    is_given = image.format not in ("JPEG", "MPO") or info.get("jfif_unit") in (1, 2)
    if is_given and min(dpi := info.get("dpi", (0, 0))) > 0:
        metadata = replace(metadata, resolution=dpi, unit=tags.INCH)
    profile = None if image.mode == "CMYK" else info.get("icc_profile")
    return replace(metadata, text=text, profile=profile, xmp=info.get("xmp"), png_chunks=chunks)


def _exif(metadata: Metadata) -> Image.Exif:
    exif = Image.Exif()
    for code, name in tags.TEXT_TAGS.items():
        # All of EXIF must fit in 64 KiB.
        if 0 < len(text := metadata.text.get(name, "").encode()) < 2**15:
            exif[code] = text
    if metadata.resolution and metadata.unit != tags.NO_UNIT:
        exif[282], exif[283], exif[296] = *metadata.resolution, metadata.unit
    exif.update({code: dict(directory) for code, directory in metadata.exif.items()})
    return exif


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The type of each, and the whole of it."""
    start = 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        yield png[start + 4 : start + 8], memoryview(png)[start:end]
        start = end
