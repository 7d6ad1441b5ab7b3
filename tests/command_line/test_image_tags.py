"""Gaps and calibration on their way through `lsqfront image`."""

import zlib

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, PngImagePlugin

GREY = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MAP = [
    (33550, "d", 3, (30.0, 30.0, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 5e5, 4e6, 0.0)),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633)),
    (34737, "s", 0, "UTM 33N|"),
]


def tags(name):
    with tifffile.TiffFile(name) as file:
        return {tag.code: tag.value for tag in file.pages.first.tags}


def flat(code, dtype):
    pixels = np.full((8, 8), 500, dtype)
    pixels[3:5, 3:5] = code
    return pixels


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("-9999", "f4"),
        ("-32768", "i2"),
        ("0", "u2"),
        ("nan", "f4"),
        ("-3.4028234663852886e+38", "f4"),
        ("-3.40282e+38", "f4"),
        ("-1.7976931348623157e+308", "f8"),
    ],
)
def test_nodata_pixels_are_gaps(run, text, dtype):
    pixels = flat(np.finfo("f4").min if "e+38" in text else float(text), dtype)
    tifffile.imwrite("in.tif", pixels, extratags=[(42113, "s", 0, text)])
    assert not run("image in.tif --weight 1 -o out.tif").stderr
    assert_allclose(tifffile.imread("out.tif"), 500)
    assert tags("out.tif")[42113] == text
    run("image in.tif --weight 1 --keep-gaps -o out.tif")
    assert_allclose(tifffile.imread("out.tif"), pixels)


def test_no_result_is_rounded_to_nodata(run):
    tifffile.imwrite("in.tif", np.array([[-1, 1]], "i2"), extratags=[(42113, "s", 0, "0")])
    run("image in.tif --weight 10 -o out.tif")
    assert tifffile.imread("out.tif").tolist() == [[-1, 1]]


@pytest.mark.parametrize(("code", "dtype"), [(-9999, "f4"), (-32768, "i2"), (9999, "u2")])
def test_a_usual_code_must_be_named(run, code, dtype):
    tifffile.imwrite("in.tif", flat(code, dtype))
    assert f"--missing {code}" in run("image in.tif", code=2).stderr
    run(f"image in.tif --missing {code} --weight 1 -o out.npy")
    assert_allclose(np.load("out.npy"), 500)
    run("image in.tif --missing none --weight 1 -o out.npy")
    assert_allclose(np.load("out.npy").mean(), flat(code, dtype).mean())


@pytest.mark.parametrize("pixels", [np.uint8([[1, 2, 99, 99]]), np.uint16([[1, 2, 3, 9999]])])
def test_a_photo_has_no_codes(run, pixels):
    Image.fromarray(pixels).save("in.png")
    run("image in.png --weight 1")


def test_a_code_in_a_colour_photo_needs_all_three_channels(run):
    Image.fromarray(np.uint8([[[200, 0, 0], [0, 0, 0], [100, 50, 0]]])).save("in.png")
    run("image in.png --missing 0 --weight 1e-6 -o out.png")
    assert Image.open("out.png").getpixel((1, 0)) == (150, 25, 0)


@pytest.mark.parametrize("order", "<>")
def test_map_coordinates_survive_and_statistics_do_not(run, order):
    items = '<Item name="STATISTICS_MEAN" sample="0">3</Item><Item name="SCALE">0.1</Item>'
    more = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"), (274, "H", 1, 6)]
    tifffile.imwrite("in.tif", GREY, byteorder=order, extratags=MAP + more)
    run("image in.tif --weight 1e-9 -o out.tif")
    found = tags("out.tif")
    assert [found[code] for code, *_ in MAP] == [value for *_, value in MAP]
    assert found[42112] == '<GDALMetadata><Item name="SCALE">0.1</Item></GDALMetadata>'
    assert found[274] == 6
    assert_array_equal(tifffile.imread("out.tif"), GREY)
    assert "cannot hold the map coordinates" in run("image in.tif --weight 1 -o out.png").stderr


@pytest.mark.parametrize("source", ["in.tif", "in.png", "in.jpg"])
@pytest.mark.parametrize("output", ["out.tif", "out.png", "out.jpg"])
def test_a_photos_tags_survive_its_turn(run, source, output):
    exif = Image.Exif()
    exif.update({274: 6, 315: "Ada", 34665: {34855: 400, 40962: 8}, 34853: {1: "N"}})
    image = Image.fromarray(np.dstack([GREY] * 3))
    image.save(source, dpi=(2540, 1270), icc_profile=PROFILE, exif=exif.tobytes())
    assert not run(f"image {source} --weight 1 -o {output}").stderr
    with Image.open(output) as found:
        exif = found.getexif()
        assert (found.size, exif.get(274, 1), exif[315]) == ((6, 8), 1, "Ada")
        assert (exif.get_ifd(34665), exif.get_ifd(34853)) == ({34855: 400}, {1: "N"})
        assert_allclose(np.array(found.info["dpi"], float), (1270, 2540))
        assert found.info["icc_profile"] == PROFILE


def test_a_tiffs_resolution_keeps_its_unit(run):
    options = {"resolution": (1000, 1000), "resolutionunit": "centimeter", "metadata": None}
    tifffile.imwrite("in.tif", GREY, description="5 µm".encode(), **options)
    run("image in.tif --weight 1 -o out.tif")
    assert [tags("out.tif")[code] for code in (270, 282, 296)] == ["5 µm", (1000, 1), 3]
    assert "cannot hold the resolution" in run("image in.tif --weight 1 -o out.npy").stderr


def test_a_pngs_text_and_gamma_survive(run):
    text = PngImagePlugin.PngInfo()
    text.add_text("Sample", "Zürich №3")
    text.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6" xmp:Rating="5"/>')
    text.add(b"gAMA", (100000).to_bytes(4))
    Image.fromarray(GREY.astype("u2")).save("in.png", pnginfo=text)
    run("image in.png --weight 1 -o out.png")
    with Image.open("out.png") as found:
        assert (found.size, found.info["Sample"], found.info["gamma"]) == ((6, 8), "Zürich №3", 1)
        assert found.info["xmp"] == b'<rdf:Description xmp:Rating="5"/>'


RAMP = np.outer([256, 256, 256], np.arange(256)).astype("u2")
HILO = np.column_stack([[0, 0, 65280], RAMP[:, 1:-1], [65280, 0, 0]]).astype("u2")


@pytest.mark.parametrize(
    ("dtype", "table"),
    [("u1", RAMP // np.uint16([[1], [9], [2]])), ("u1", HILO), ("u1", RAMP & 0xC000), ("u2", HILO)],
)
def test_imagej_false_colours_stay_a_table(run, dtype, table):
    tifffile.imwrite("in.tif", GREY.astype(dtype), imagej=True, colormap=table)
    run("image in.tif --weight 1e-9 -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), GREY)
    assert_array_equal(tags("out.tif")[320], table)
    assert "lookup table" in run("image in.tif --weight 1 -o out.png").stderr


def test_imagejs_indexed_colour_is_looked_up(run):
    table = np.random.default_rng(0).integers(256, size=(3, 256), dtype="u2")
    tifffile.imwrite("in.tif", GREY, imagej=True, colormap=256 * table)
    run("image in.tif --weight 1e-9 -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), table.T[GREY])


def test_imagejs_inverted_table_keeps_the_numbers(run):
    text = "ImageJ=1.54f\ncf=0\nc0=0\nc1=2\nvunit=K\n"
    tifffile.imwrite("in.tif", GREY, photometric="miniswhite", description=text, metadata=None)
    run("image in.tif --weight 1e-9 -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), GREY)
    assert tags("out.tif")[262] == 0 and text in tags("out.tif")[270]


def test_palettes_keep_their_depth_and_their_greys(run):
    deep = np.tile(np.arange(2**16, dtype="u2"), (3, 1))
    for table, indices, expected in (
        (RAMP[:, ::-1], GREY, 255 - GREY),
        (deep, wide := GREY.astype("u2"), wide),
        (deep * np.uint16([[1], [0], [1]]), wide, np.dstack([wide, 0 * wide, wide])),
    ):
        tifffile.imwrite("in.tif", indices, photometric="palette", colormap=table)
        run("image in.tif --weight 1e-9 -o out.tif")
        assert_array_equal(tifffile.imread("out.tif"), expected, strict=True)


def test_each_page_may_have_its_own_nodata(run):
    def write(*pages):
        with tifffile.TiffWriter("in.tif") as file:
            for stored, code in pages:
                file.write(flat(stored, "i2"), metadata=None, extratags=[(42113, "s", 0, code)])

    write((-5, "-5"), (-1, "-1"))
    run("image in.tif --frames --weight 1 --keep-gaps -o kept.tif")
    for line in ("in.tif --frames", "kept.tif --page 2"):
        run(f"image {line} --weight 1 -o out.tif")
        assert_array_equal(tifffile.imread("out.tif"), 500)
    write((-5, "-5"), (-5, "-1"))
    assert "page 2 has its own" in run("image in.tif", 2).stderr


def test_one_page_does_not_claim_the_shape_of_its_stack(run):
    stated = '{"axes": "ZYX", "shape": [2, 8, 8]}'
    tifffile.imwrite("in.tif", np.ones((2, 8, 8), "i2"), description=stated, metadata=None)
    run("image in.tif --page 2 --weight 1 -o out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert list(file.shaped_metadata[0]["shape"]) == [8, 8]


@pytest.mark.parametrize("top", [32767, 65535])
def test_highlights_are_no_codes(run, top):
    sky = np.random.default_rng(0).poisson(500, (24, 24))
    hot, hole = sky.copy(), sky.copy()
    hot[3::7, 2::9] = hot[:, 13] = hole[5:8, 5:8] = top
    squares = ((np.indices(sky.shape) - 11.5) ** 2).sum(axis=0)
    star = np.minimum(sky + 2 * top * np.exp(-squares), top)
    for pixels, code in ((hot, 0), (star, 0), (hole, 2)):
        tifffile.imwrite("in.tif", pixels.astype("u2"))
        assert (f"--missing {top}" in run("image in.tif --weight 1", code).stderr) == bool(code)


def test_a_scale_that_is_lost_is_named(run, tmp_path):
    Image.fromarray(GREY).save(png := tmp_path / "in.png")
    content, chunk = png.read_bytes(), b"sCAL\x011e-6\x001e-6"
    whole = (10).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    png.write_bytes(content[:33] + whole + content[33:])
    assert "sCAL" in run("image in.png --weight 1 -o out.tif").stderr
    assert not run("image in.png --weight 1 -o out.png").stderr
    (tmp_path / "in.pgm").write_text("P2 2 1 4095 7 9")
    assert "4095, becomes 65535" in run("image in.pgm --weight 1").stderr


@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_bands_stay_bands(run, planes):
    bands = np.resize(GREY, (3, 5, 3))
    tifffile.imwrite("in.tif", bands, photometric="minisblack", planarconfig=planes)
    run("image in.tif --weight 1e-9 -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), bands)
    assert (tags("out.tif")[262], tags("out.tif")[338]) == (1, (0, 0))
    assert "3 bands" in run("image in.tif -o out.png", code=2).stderr


def test_a_world_file_is_not_forgotten(run, tmp_path):
    Image.fromarray(GREY).save("in.png")
    (tmp_path / "in.pgw").write_text("30\n0\n0\n-30\n5e5\n4e6\n")
    assert "in.pgw may hold map coordinates" in run("image in.png --weight 1 -o out.png").stderr
