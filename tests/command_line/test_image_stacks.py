"""Volumes, frames and batches. A cosine is damped by 1 + weight × its eigenvalue."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

import lsqfront as lf

SIDES = np.array([5, 6, 8])
WAVE = np.einsum("i,j,k", *(np.cos(np.pi * (np.arange(n) + 0.5) / n) for n in SIDES)).astype("f4")
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}


def damped(*spacing):
    return WAVE / (1 + 2 * np.sum((2 * np.sin(np.pi / 2 / SIDES) / spacing) ** 2))


@pytest.mark.parametrize(
    ("options", "depth"), [("", 1), ("--voxel-size 2,0.5,0.5", 4), ("--frames", np.inf)]
)
def test_a_stack_is_a_volume_or_frames(answer, options, depth):
    for page in WAVE:
        tifffile.imwrite("in.tif", page, append=True)
    np.save("in.npy", WAVE)
    for source in ("in.tif", "in.npy"):
        found = answer(f"image {source} {options} --weight 2 -o out.tif")
        assert found["frames" if depth == np.inf else "slices"] == 5
        assert_allclose(tifffile.imread("out.tif"), damped(depth, 1, 1), atol=1e-6)


def test_a_narrow_array_is_colour_unless_told_otherwise(run):
    np.save("in.npy", np.broadcast_to([0.0, 3, 0], (2, 2, 3)))
    run("image in.npy --weight 1 -o colour.npy")
    run("image in.npy --weight 1 --volume -o volume.npy")
    assert_allclose(np.load("colour.npy")[0, 0], [0, 3, 0])
    assert_allclose(np.load("volume.npy")[0, 0], [0.75, 1.5, 0.75])


def test_an_imagej_hyperstack_keeps_its_times_and_channels_apart(run):
    scales = np.arange(1, 7, dtype="f4").reshape(2, 1, 3, 1, 1)
    fields = {"spacing": 2.0, "unit": "um", "finterval": 0.5, "Info": "63x oil"}
    options = {"resolution": (2, 2), "metadata": {"axes": "TZCYX", **fields}}
    tifffile.imwrite("in.tif", scales * WAVE[:, None], imagej=True, **options)
    run("image in.tif --weight 2 -o out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert_allclose(file.asarray(), scales * damped(4, 1, 1)[:, None], atol=1e-6)
        assert (file.series[0].axes, file.pages.first.resolution) == ("TZCYX", (2, 2))
        assert fields.items() <= file.imagej_metadata.items()
    assert "ImageJ calibration" in run("image in.tif --weight 2 -o out.npy").stderr
    assert "a stack" in run("image in.tif -o out.png", code=2).stderr


def test_ome_voxels_and_channels_survive(run):
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "µ"]}, **OME}
    tifffile.imwrite("in.ome.tif", np.stack([WAVE, -WAVE]), metadata=metadata)
    run("image in.ome.tif --weight 2 -o out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert_allclose(file.asarray(), [damped(4, 1, 1), -damped(4, 1, 1)], atol=1e-6)
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert OME.items() <= pixels.items()
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "µ"]


def test_a_time_series_is_a_volume_on_request(run):
    tifffile.imwrite("in.tif", WAVE, imagej=True, metadata={"axes": "TYX"})
    for options, depth in (("", np.inf), ("--volume", 1)):
        run(f"image in.tif {options} --weight 2 -o out.tif")
        assert_allclose(tifffile.imread("out.tif"), damped(depth, 1, 1), atol=1e-6)


@pytest.mark.parametrize("options", ["", "--frames"])
@pytest.mark.parametrize("mask", ["page.png", "stack.tif"])
def test_masks_of_a_stack(run, options, mask):
    holes, ramp = np.zeros(SIDES, bool), np.arange(8.0) * np.ones(SIDES)
    holes[slice(None) if mask == "page.png" else 2, 3, 4] = True
    np.save("in.npy", np.where(holes, 50, ramp))
    Image.fromarray(holes[0]).save("page.png")
    tifffile.imwrite("stack.tif", holes)
    run(f"image in.npy {options} --holes {mask} --weight 1e-6 -o out.npy")
    assert_allclose(np.load("out.npy"), ramp, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "shape"), [("", (3, 3, 3)), ("", (3, 3)), ("--frames", (3, 3))]
)
def test_the_blur_of_a_stack(run, options, shape):
    psf, sharp = np.full(shape, 0.01), np.random.default_rng(0).random(SIDES)
    psf.flat[psf.size // 2] = 0.7
    np.save("psf.npy", psf)
    np.save("in.npy", ndimage.convolve(sharp, psf.reshape(-1, 3, 3)))
    run(f"image in.npy {options} --psf psf.npy --weight 1e-9 -o out.npy")
    assert_allclose(np.load("out.npy"), sharp, atol=1e-6)


def test_each_frame_gets_its_own_weight(run):
    ramp = np.linspace(0, 1, 32) * np.ones((32, 1))
    np.save("in.npy", np.random.default_rng(0).normal(ramp, [[[0.003]], [[0.3]]], (2, 32, 32)))
    clean, noisy = json.loads(run("image in.npy --frames --json").stdout)["frame_weights"]
    assert noisy > 5 * clean


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--voxel-size 1,2", "needs Z,Y,X"),
        ("--voxel-size 0,1,1", "above zero"),
        ("--frames --volume", "either"),
        ("--frames --psf in.npy", "2 dimensions"),
        ("--frames --holes first.npy", "frame or channel 1"),
        ("--format tif", "for a folder"),
    ],
)
def test_options_that_do_not_suit_a_stack(run, options, message):
    np.save("in.npy", WAVE)
    np.save("first.npy", np.indices(SIDES)[0] == 0)
    assert message in run(f"image in.npy {options}", code=2).stderr


@pytest.fixture
def pair(run):
    Image.fromarray(np.uint8([[0, 90]])).save("a.png")
    tifffile.imwrite("b.tif", np.uint16([[900, 0]]))


def test_a_bad_file_loses_no_other(answer, pair):
    Path("bad.png").write_text("no image")
    found = answer("image a.png bad.png b.tif --weight 1 -o new/out", code=2)
    assert [file["status"] for file in found["files"]] == ["SOLVED", "ERROR", "SOLVED"]
    assert (found["failed"], sorted(os.listdir("new/out"))) == (1, ["a.png", "b.tif"])
    assert_array_equal(Image.open("new/out/a.png"), [[30, 60]])
    assert_array_equal(tifffile.imread("new/out/b.tif"), [[600, 300]])


def test_a_batch_has_one_solver_and_a_curve_for_each_file(run, pair, monkeypatch):
    solvers, local = [], lf.local
    monkeypatch.setattr(lf, "local", lambda: solvers.append(local()) or solvers[-1])
    run("image a.png b.tif --weight 1 --weights 1,2 --curve c.csv --format npy -o out")
    assert len(solvers) == 1
    assert Path("a-c.csv").read_text() != Path("b-c.csv").read_text()
    assert_allclose(np.load("out/b.npy"), [[600, 300]])


def test_explaining_a_batch_makes_no_folder(run, pair):
    assert "dense" in run("image a.png b.tif --weight 1 --explain -o out").stdout
    assert not Path("out").exists()


def test_an_unsolved_file_is_not_written(run, pair):
    result = run("image a.png b.tif --time-limit 1e-9 --json -o out", code=1)
    assert [file["status"] for file in json.loads(result.stdout)["files"]] == ["LIMIT"] * 2
    assert not os.listdir("out")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png b.tif -o .", "replace the input a.png"),
        ("a.png -o ./", "replace the input a.png"),
        ("a.png b.tif -o linked", "replace the input b.tif"),
        ("a.png sub/a.png -o out", "replace the output for a.png"),
        ("a.png b.tif --holes sub/a.png -o sub", "replace the input sub/a.png"),
        ("a.png b.tif -o out.png", "go to a folder"),
        ("a.png -o a.png", "both an input and an output"),
    ],
)
def test_nothing_is_overwritten(run, pair, line, message):
    for folder in ("sub", "linked"):
        os.mkdir(folder)
    Path("sub/a.png").write_bytes(Path("a.png").read_bytes())
    os.link("b.tif", "linked/a.png")
    assert message in run(f"image {line}", code=2).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("last", [np.array([[-1.0, 2]]), np.array([[0.0, 0.9]])])
@pytest.mark.parametrize("count", [2, 4])
def test_a_channel_that_cannot_be_alpha_is_a_band(run, last, count):
    np.save("in.npy", np.dstack([last] * count))
    run("image in.npy --weight 1 -o out.npy")
    expected = last.mean() + (last - last.mean()) / 3
    assert_allclose(np.load("out.npy"), np.dstack([expected] * count), atol=1e-12)


def test_alpha_is_kept_in_an_array_and_missed_in_a_jpeg(run):
    Image.fromarray(np.uint8([[[10, 255], [99, 0], [30, 255]]])).save("in.png")
    run("image in.png --weight 1e-6 -o a.npy")
    run("image a.npy --weight 1e-6 -o b.npy")
    assert_allclose(np.load("b.npy"), [[[10, 255], [20, 0], [30, 255]]], atol=1e-3)
    assert "transparency" in run("image in.png --weight 1 -o out.jpg").stderr


@pytest.mark.parametrize("count", [3, 4])
def test_planes_that_tifffile_called_colours(run, count):
    labels = {"photometric": "rgb", "planarconfig": "separate"}
    stack, holes = np.float32([WAVE[0]] * count), np.zeros((count, 6, 8), "u1")
    tifffile.imwrite("in.tif", stack, **labels)
    for options in ("", "--frames", "--volume"):
        run(f"image in.tif {options} --weight 2 -o out.tif")
        assert_allclose(tifffile.imread("out.tif"), [damped(np.inf, 1, 1)[0]] * count, atol=1e-6)
    holes[1, 2, 3] = 255
    tifffile.imwrite("holes.tif", holes, **labels)
    found = json.loads(run("image in.tif --volume --holes holes.tif --weight 2 --json").stdout)
    assert (found["slices"], found["known_pixels"]) == (count, stack.size - 1)


def test_a_grey_array_of_four_axes(run):
    np.save("in.npy", [WAVE, -WAVE])
    run("image in.npy --weight 2 -o out.npy")
    assert_allclose(np.load("out.npy"), [damped(1, 1, 1), -damped(1, 1, 1)], atol=1e-6)


@pytest.mark.parametrize("count", [2, 5])
def test_an_empty_frame_is_kept(run, count):
    gap = np.where(np.arange(count) == 1, np.nan, 0)[:, None, None]
    np.save("in.npy", WAVE[:count] + gap)
    run("image in.npy --frames --keep-gaps --weight 2 -o out.npy")
    assert_allclose(np.load("out.npy"), damped(np.inf, 1, 1)[:count] + gap, atol=1e-6)
    found = json.loads(run("image in.npy --frames --keep-gaps --json").stdout)
    assert count == 2 or [w > 0 for w in found["frame_weights"]] == [1, 0, 1, 1, 1]
    assert "frame or channel 2" in run("image in.npy --frames", 2).stderr


@pytest.mark.parametrize("kind", [{}, {"imagej": True, "metadata": {"unit": "um"}}])
def test_pixels_that_are_not_square(run, kind):
    tifffile.imwrite("in.tif", WAVE[0], resolution=(1, 4), **kind)
    run("image in.tif --weight 2 -o out.tif")
    assert_allclose(tifffile.imread("out.tif"), damped(np.inf, 1, 4)[0], atol=1e-6)
