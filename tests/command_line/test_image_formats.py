"""What instruments and other programs write is read as it was meant, or refused."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from lsqfront import ProblemError
from lsqfront.files.images import read_image

PAGES = np.random.default_rng(0).integers(256, size=(3, 16, 32), dtype=np.uint8)
RED = np.full((16, 32, 3), (200, 30, 30), np.uint8)
TIF = Path("a.tif")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pages(*pages, **options):
    with tifffile.TiffWriter(TIF, **options) as file:
        for page, details in pages:
            file.write(page, **details)


def write_raw(shape, content, tags):
    """One strip, with tags that tifffile would not write."""
    height, width = shape
    tags = {256: [width], 257: [height], 273: [8], 278: [height], 279: [len(content)]} | tags
    content += bytes(len(content) % 2)
    entries = b""
    for code, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values)
        if len(packed) > 4:
            content, packed = content + packed, struct.pack("<I", 8 + len(content))
        entries += struct.pack("<HHI4s", code, 3, len(values), packed)
    head = b"II*\0" + struct.pack("<I", 8 + len(content))
    TIF.write_bytes(head + content + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("kind", [{}, {"ome": True}, {"bigtiff": True}])
@pytest.mark.parametrize("details", [{}, {"metadata": None}, {"compression": "zlib"}])
def test_pages_written_one_at_a_time(kind, details):
    write_pages(*((page, details) for page in PAGES), **kind)
    assert_array_equal(read_image(TIF).pixels, PAGES, strict=True)
    assert_array_equal(read_image(TIF, page=2).pixels, PAGES[1], strict=True)


def test_pages_of_mixed_compression_keep_their_order():
    write_pages(*zip(PAGES, [{}, {"compression": "lzw"}, {}], strict=True))
    assert_array_equal(read_image(TIF).pixels, PAGES)


@pytest.mark.parametrize("plain", [{}, {"metadata": None}])
def test_thumbnails_overviews_and_masks_are_no_pages(plain):
    small, mask = (PAGES[0, ::4, ::4], {"subfiletype": 1} | plain), PAGES[0] > 99
    write_pages(small, (PAGES[0], plain), small, (PAGES[1], plain))
    assert_array_equal(read_image(TIF).pixels, PAGES[:2])
    write_pages((PAGES[0], plain), (mask, {"subfiletype": 4, "photometric": 4} | plain), small)
    assert_array_equal(read_image(TIF).pixels, PAGES[0])
    assert_array_equal(read_image(TIF).alpha, 255 * mask)


@pytest.mark.parametrize("other", [PAGES[0, :5], PAGES[0].astype("u2"), RED])
def test_unlike_pages_are_refused(other):
    write_pages((PAGES[0], {}), (other, {}))
    with pytest.raises(ProblemError, match=r"page 2 is .* --page"):
        read_image(TIF)
    assert_array_equal(read_image(TIF, page=2).pixels, other)
    with pytest.raises(ProblemError, match="no page 3"):
        read_image(TIF, page=3)


@pytest.mark.parametrize("options", [{"metadata": None}, {"imagej": True}, {"ome": True}])
def test_a_stack_that_is_cut_short_is_refused(options):
    tifffile.imwrite(TIF, np.tile(PAGES, (2, 1, 1)), **options)
    TIF.write_bytes(TIF.read_bytes()[:2000])
    with pytest.raises(ProblemError):
        read_image(TIF)


def test_an_imagej_stack_with_one_directory():
    tifffile.imwrite(TIF, PAGES, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    assert_array_equal(read_image(TIF).pixels, PAGES)
    assert_array_equal(read_image(TIF, page=3).pixels, PAGES[2])


def test_several_ome_stacks_are_not_joined():
    write_pages(*[(PAGES, {"metadata": {"axes": "ZYX"}})] * 2, ome=True)
    with pytest.raises(ProblemError, match="several stacks"):
        read_image(TIF)


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.mpo"])
def test_every_frame_is_read(name):
    frames = [Image.fromarray(RED // k) for k in (1, 2)]
    frames[0].save(name, save_all=True, append_images=frames[1:])
    assert_allclose(read_image(Path(name)).pixels, np.stack(frames).astype(int), atol=2)


def test_a_cameras_preview_is_no_frame():
    preview = Image.fromarray(RED[::2, ::2])
    Image.fromarray(RED).save("a.jpg", "MPO", save_all=True, append_images=[preview])
    assert read_image(Path("a.jpg")).pixels.shape == RED.shape


@pytest.mark.parametrize("orientation", range(1, 9))
def test_uncompressed_ycbcr(orientation):
    image = Image.fromarray(np.where(PAGES[0, ..., None] > 99, RED, RED[..., ::-1]))
    image.save("rgb.tif", tiffinfo={274: orientation})
    image.convert("YCbCr").save(TIF, tiffinfo={274: orientation})
    assert_allclose(read_image(TIF).pixels.astype(int), read_image(Path("rgb.tif")).pixels, atol=3)


def test_subsampled_and_compressed_ycbcr():
    # By BT.601, (200, 30, 30) has a luma of 81 and chromas of 99 and 213.
    tags = {258: [8] * 3, 262: [6], 277: [3], 530: [2, 2]}
    write_raw((16, 32), bytes([81] * 4 + [99, 213]) * 128, tags)
    assert_allclose(read_image(TIF).pixels.astype(int), RED, atol=2)
    tifffile.imwrite(TIF, RED, compression="jpeg")
    assert_allclose(read_image(TIF).pixels.astype(int), RED, atol=2)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "CMYK"), ("LAB", "CIELAB")])
def test_other_colour_models_are_refused(mode, name):
    Image.new(mode, (4, 4)).save(TIF)
    with pytest.raises(ProblemError, match=name):
        read_image(TIF)


def test_premultiplied_alpha():
    pixels = np.array([[[128, 128, 128, 128], [40, 0, 10, 51], [0, 0, 0, 0]]], np.uint8)
    tifffile.imwrite(TIF, pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read_image(TIF).pixels.tolist() == [[[255, 255, 255], [200, 0, 50], [0, 0, 0]]]
    assert read_image(TIF).alpha.tolist() == [[128, 51, 0]]


@pytest.mark.parametrize(("model", "count"), [("rgb", 4), ("minisblack", 2), ("minisblack", 7)])
def test_a_further_band_is_not_alpha(model, count):
    bands = np.resize(PAGES, (16, 32, count))
    extras = [0] * (count - (3 if model == "rgb" else 1))
    tifffile.imwrite(TIF, bands, photometric=model, planarconfig="contig", extrasamples=extras)
    assert_array_equal(read_image(TIF).pixels, bands)
    assert read_image(TIF).alpha is None


@pytest.mark.filterwarnings("ignore:.*its white")
@pytest.mark.parametrize("zero_is_white", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4, 10, 12, 14])
def test_white_stays_white_at_any_depth(bits, zero_is_white):
    white, full = 2**bits - 1, 255 if bits < 8 else 65535
    values = np.array([0, white // 3, white, white // 2] * 2)
    packed = int("".join(f"{value:0{bits}b}" for value in values), 2).to_bytes(bits)
    write_raw((1, 8), packed, {258: [bits], 262: [int(not zero_is_white)]})
    shades = 1 - values / white if zero_is_white else values / white
    assert_allclose(read_image(TIF).pixels[0], full * shades, atol=0.5)


@pytest.mark.filterwarnings("ignore:.*its white")
@pytest.mark.parametrize("white", [15, 255, 1000, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_netpbm_with_any_maximum(kind, white):
    values = np.array([0, 1, white // 3, white // 2, white - 1, white])
    body = values.astype(">u2" if white > 255 else "u1").tobytes()
    body = body if kind > 3 else " ".join(map(str, values)).encode()
    head = f"P{kind}\n# 12 remarks\n{2 if kind in (3, 6) else 6} 1\n{white}\n"
    Path("a.pnm").write_bytes(head.encode() + body)
    full = 255 if white < 256 else 65535
    assert_allclose(read_image(Path("a.pnm")).pixels.ravel(), values / white * full, atol=0.5)


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB", "P"])
def test_a_pngs_transparent_colour(mode):
    image = Image.new(mode, (2, 1), clear := (9, 8, 7) if mode == "RGB" else 1)
    if mode == "P":
        image.putpalette([5, 5, 5, 9, 8, 7])
    image.putpixel((1, 0), 0)
    image.save("a.png", transparency=clear)
    assert (read_image(Path("a.png")).alpha > 0).tolist() == [[False, True]]


def test_content_decides_the_format():
    tifffile.imwrite("a.btf", deep := RED.astype("u2") * 200, bigtiff=True)
    assert_array_equal(read_image(Path("a.btf")).pixels, deep)
    Image.fromarray(RED).save("a.sgi", bpc=2)
    with pytest.raises(ProblemError, match="SGI format is not read"):
        read_image(Path("a.sgi"))


def test_jpeg_compressed_bands_are_refused():
    tifffile.imwrite(TIF, RED, compression="jpeg")
    with tifffile.TiffFile(TIF, mode="r+") as file:
        file.pages.first.tags[262].overwrite(1)
    with pytest.raises(ProblemError, match="JPEG compression"):
        read_image(TIF)
