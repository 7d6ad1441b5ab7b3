import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from lsqfront import ProblemError
from lsqfront.files.images import Picture, read_image, write_image

GREY = np.arange(12, dtype=np.uint8).reshape(3, 4) * 20


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(5, 3), (5, 4, 3), (1, 4)])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_depth_colour_and_alpha_survive(tmp_path, suffix, dtype, shape, has_alpha):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    alpha = np.full(shape[:2], 77, dtype) if has_alpha else None
    write_image(tmp_path / f"a{suffix}", pixels + 0.3, Picture(pixels, alpha))
    found = read_image(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(found.pixels, pixels, strict=True)
    np.testing.assert_array_equal(found.alpha, alpha)


def test_values_are_clipped_not_wrapped(tmp_path):
    write_image(tmp_path / "a.png", np.array([[-5.0, 40000.6, 7e4]]), Picture(GREY.astype("u2")))
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[0, 40001, 65535]]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_upright(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(GREY).save(path, exif=exif)
    Image.fromarray(GREY).save(tmp_path / "upright.png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "upright.png")))
    np.testing.assert_allclose(read_image(path).pixels.astype(int), expected, atol=9)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["P", "1"])
def test_palettes_and_bits_become_shades(tmp_path, suffix, mode):
    image = Image.fromarray(np.dstack([GREY, GREY[::-1], GREY // 2])).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    expected = np.asarray(image.convert("RGB" if mode == "P" else "L"))
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}").pixels, expected)


def test_compressed_big_endian_planar_tiff(tmp_path):
    planes = np.arange(60, dtype=np.uint16).reshape(3, 4, 5) * 1000
    options = {"byteorder": ">", "compression": "lzw", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, planes.transpose(1, 2, 0))


def test_a_stack_is_not_taken_for_colour(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((3, 8, 8), "u1"), photometric="minisblack")
    picture = read_image(tmp_path / "a.tif")
    assert (picture.axes, picture.pixels.shape) == ("ZYX", (3, 8, 8))


@pytest.mark.parametrize("shape", [(3, 5, 6), (4, 5, 2), (1, 5, 6)])
def test_a_bare_stack_is_written_as_pages(tmp_path, shape):
    stack = np.random.default_rng(0).random(shape, np.float32)
    write_image(tmp_path / "a.tif", stack, Picture(stack))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal([page.asarray() for page in file.pages], stack)


def test_depth_is_never_lost_silently(tmp_path):
    with pytest.raises(ProblemError, match="cannot hold uint16"):
        write_image(tmp_path / "a.jpg", GREY, Picture(GREY.astype(np.uint16)))
    assert not list(tmp_path.iterdir())
