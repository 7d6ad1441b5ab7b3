import json

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image
from skimage.transform import iradon

from tests.discs import picture, projections

RADIUS, WIDTH, CENTER = 18, 48, 25.4
DEGREES = np.arange(0, 180, 3.0)
SINOGRAM = projections(RADIUS, DEGREES, WIDTH, CENTER)
DARK = 100 + np.arange(WIDTH) % 3 * 50.0
FLAT = DARK + 30_000 * np.hanning(3 * WIDTH)[WIDTH:-WIDTH]
TRUTH = picture(RADIUS, WIDTH)


def counts(sinogram):
    return np.rint(DARK + (FLAT - DARK) * np.exp(-sinogram)).astype(np.uint16)


def error(x, truth=TRUTH):
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


@pytest.fixture
def scan(run):
    """The image and the summary."""

    def scan(line):
        facts = json.loads(run(f"scan {line} -o x.npy --json").stdout)
        return np.load("x.npy"), facts

    return scan


@pytest.fixture
def exchange(run):
    """Writes a scan of three rows, which hold one, two and three halves of the phantom."""

    def exchange(theta=DEGREES, units="degrees", axes="theta:y:x", fields=True):
        order = [["theta", "y", "x"].index(axis) for axis in axes.split(":")]
        arrays = {"data": np.stack([counts(k * SINOGRAM / 2) for k in (1, 2, 3)], axis=1)}
        if fields:
            arrays["data_white"] = FLAT + np.reshape([-900, 900], (2, 1, 1)) * np.ones((3, 1))
            arrays["data_dark"] = np.tile(DARK, (4, 3, 1))
        with h5py.File("scan.h5", "w") as file:
            for name, values in arrays.items():
                file[f"exchange/{name}"] = values.transpose(order)
                own = axes.replace("theta", name.replace("data", "theta"))
                file[f"exchange/{name}"].attrs.update(axes=np.bytes_(own), units="counts")
            file["exchange/theta"] = theta
            file["exchange/theta"].attrs["units"] = units

    return exchange


def test_line_integrals_need_no_options(answer):
    np.save("s.npy", SINOGRAM)
    facts = answer("scan s.npy -o x.tif")
    assert error(tifffile.imread("x.tif")) < 0.12
    assert facts["center"] == pytest.approx(CENTER, abs=0.1)
    assert "assumed" in facts["angles"] and "line integrals" in facts["readings"]


@pytest.mark.parametrize(
    "layout", [{}, {"theta": np.radians(DEGREES), "units": "rad"}, {"axes": "y:theta:x"}]
)
def test_data_exchange(exchange, scan, layout):
    exchange(**layout)
    assert error(scan("scan.h5")[0]) < 0.12


def test_slices_and_formats(exchange, scan, run):
    exchange()
    run("scan scan.h5 --slice all -o x.tif")
    assert error(tifffile.imread("x.tif"), np.multiply.outer([0.5, 1, 1.5], TRUTH)) < 0.12
    assert error(scan("scan.h5 --slice 2")[0], 1.5 * TRUTH) < 0.12
    run("scan scan.h5 -o x.png --weights 1,10 --curve c.csv")
    assert np.corrcoef(np.ravel(Image.open("x.png")), TRUTH.ravel())[0, 1] > 0.98
    assert "one slice" in run("scan scan.h5 --slice 0:2 -o x.png", 2).stderr
    for rows in ("3", "2:1", "-1", "1:9", "middle"):
        assert "from 0 to 2" in run(f"scan scan.h5 --slice {rows}", 2).stderr


def test_tiff_projections_with_faulty_pixels(scan):
    frames, flat = counts(SINOGRAM), FLAT.copy()
    frames[:, 20], flat[20] = DARK[20] + np.arange(60) % 2 + 1, DARK[20] + 3  # Dead.
    frames[:, 30] = 65535  # Stuck.
    frames[5, 24], frames[9, 10] = 0, DARK[10]
    tifffile.imwrite("p.tif", np.stack([frames] * 2, axis=1), photometric="minisblack")
    tifffile.imwrite("flat.tif", np.float32([flat] * 2))
    np.save("dark.npy", np.tile(DARK, (5, 2, 1)))
    np.savetxt("angles.txt", DEGREES)
    x, facts = scan("p.tif --flat flat.tif --dark dark.npy --angles angles.txt")
    assert error(x) < 0.13 and facts["missing_rays"] == 2 * 60 + 2


@pytest.mark.parametrize(
    "values",
    [
        counts(SINOGRAM),
        counts(SINOGRAM) + 0.5,
        (FLAT - DARK) * np.exp(-SINOGRAM / 50),
        1000 * np.exp(-SINOGRAM) * (np.abs(np.arange(WIDTH) - 24) < 22),
        np.exp(-SINOGRAM),
        np.exp(-projections(40, DEGREES, WIDTH, CENTER)),
    ],
    ids=["whole", "averaged", "faint sample", "slits", "transmissions", "wide sample"],
)
def test_counts_are_not_taken_for_line_integrals(run, values):
    np.save("s.npy", values)
    assert "--flat" in run("scan s.npy", 2).stderr


def test_saying_what_the_readings_are(scan, run, exchange):
    np.save("s.npy", np.exp(-SINOGRAM))
    assert error(scan("s.npy --flat 1")[0]) < 0.12
    np.save("s.npy", np.rint(1000 * SINOGRAM).astype(int))
    assert error(scan("s.npy --line-integrals")[0] / 1000) < 0.12
    assert "not above the dark" in run("scan s.npy --flat 9000 --dark 8000", 2).stderr
    np.save("s.npy", np.where(np.eye(60, WIDTH), -999, SINOGRAM))
    assert "--missing -999" in run("scan s.npy", 2).stderr
    assert error(scan("s.npy --missing -999")[0]) < 0.12
    exchange(fields=False)
    assert "holds counts" in run("scan scan.h5", 2).stderr


def test_a_transposed_sinogram(run, scan):
    np.save("s.npy", SINOGRAM.T)
    np.save("angles.npy", DEGREES)
    for options in ("", "--angles 0:180", "--angles angles.npy", "--angles 0:177:60"):
        assert "transposed" in run(f"scan s.npy {options}", 2).stderr
    assert error(scan("s.npy --axes x:theta --angles 0:177:60")[0]) < 0.12


def test_doubtful_angles(run, scan, exchange):
    exchange(np.radians(DEGREES), units="")
    assert "--radians" in run("scan scan.h5", 2).stderr
    assert error(scan("scan.h5 --radians")[0]) < 0.12
    exchange(units="radians")
    assert "not radians" in run("scan scan.h5", 2).stderr
    exchange(units="steps")
    assert "'steps'" in run("scan scan.h5", 2).stderr
    np.save("s.npy", projections(RADIUS, 2 * DEGREES, WIDTH, CENTER))
    assert "--angles 0:360" in run("scan s.npy", 2).stderr


def test_binning_keeps_the_units_and_the_axis(scan):
    np.save("s.npy", projections(54, np.arange(0, 180, 0.5), 146, 70.3))
    x, facts = scan("s.npy --bin 3 --size 40 --nonnegative")
    assert error(x, picture(54, 40, pixel=3)) < 0.1
    assert x.min() >= 0 and facts["center"] == pytest.approx(70.3, abs=0.1)


def test_the_weight_follows_the_noise(scan):
    np.save("s.npy", SINOGRAM + np.random.default_rng(0).normal(0, 0.3, SINOGRAM.shape))
    best = min(error(scan(f"s.npy --center {CENTER} --weight {w}")[0]) for w in (10, 100, 1000))
    assert error(scan(f"s.npy --center {CENTER}")[0]) < 1.05 * best


def test_samples_wider_than_the_view(scan, run):
    np.save("s.npy", projections(34, np.arange(0, 360, 3.0), WIDTH, 38.5))
    x, _ = scan("s.npy --angles 0:360")
    assert error(x, picture(34, 76)) < 0.12
    np.save("s.npy", projections(34, DEGREES, WIDTH, 24))
    assert error(scan("s.npy --size 30")[0], picture(34, 30)) < 0.15
    assert "--center" in run("scan s.npy --angles 0:120", 2).stderr


def test_an_unsolved_slice_writes_nothing(exchange, run, tmp_path):
    exchange()
    result = run("scan scan.h5 --slice all --time-limit 1e-6 -o x.npy", 1)
    assert "center: 25.4" in result.stdout and not (tmp_path / "x.npy").exists()


@pytest.mark.parametrize("scales", [np.ones(12), np.linspace(0.5, 1, 12)])
def test_a_stack_of_sinograms_is_not_taken_for_projections(run, scan, scales):
    stack = np.multiply.outer(scales, SINOGRAM)
    stack += np.random.default_rng(0).normal(0, 0.01, stack.shape)
    for order, array in (("y:theta:x", stack), ("y:x:theta", stack.swapaxes(1, 2))):
        np.save("s.npy", array)
        assert f"--axes {order}" in run("scan s.npy", 2).stderr
    np.save("s.npy", stack.swapaxes(0, 1) + np.linspace(0, 0.02, 60)[:, None, None])
    assert error(scan("s.npy --slice 11")[0]) < 0.13


@pytest.mark.parametrize("tilt", [0, 0.3])
def test_a_rod_in_a_drifting_beam_is_not_taken_for_sinograms(run, tilt):
    angles, y, x = np.meshgrid(np.radians(DEGREES), range(12), range(WIDTH), indexing="ij")
    offsets = x - CENTER - (3 + tilt * y) * np.cos(angles)
    np.save("s.npy", 0.1 * np.sqrt(np.maximum(100 - offsets**2, 0)) + 0.02 * angles)
    assert "SOLVED" in run(f"scan s.npy --center {CENTER}").stdout


@pytest.mark.parametrize("name", ["s.npz", "s.mat", "s.h5"])
def test_angles_and_fields_beside_the_readings(scan, name):
    arrays = {"data": counts(SINOGRAM)[::-1], "theta_deg": DEGREES[::-1]}
    arrays |= {"Flats": FLAT[None], "dark": DARK[None]}
    np.savez("s.npz", **arrays)
    scipy.io.savemat("s.mat", {"scan": arrays})
    with h5py.File("s.h5", "w") as file:
        for key, values in arrays.items():
            file[key] = values.T
            file[key].attrs["MATLAB_class"] = "double"
    assert error(scan(name)[0]) < 0.12


@pytest.mark.parametrize("detector", ["", ":detector/data"])
def test_nxtomo(scan, detector):
    frames = np.vstack([DARK, FLAT, counts(SINOGRAM)[::-1], 7 * FLAT, FLAT])
    with h5py.File("s.nxs", "w") as file:
        file["entry/instrument/detector/data"] = frames[:, None]
        file["entry/instrument/detector/image_key"] = [2, 1, *[0] * 60, 3, 1]
        file["entry/sample/rotation_angle"] = [0, 0, *DEGREES[::-1], 0, 0]
        for name in ("data", "image_key"):
            file[f"entry/data/{name}"] = h5py.SoftLink(f"/entry/instrument/detector/{name}")
    assert error(scan(f"s.nxs{detector}")[0]) < 0.12


def test_blank_frames_and_unlit_bands_are_left_out(scan):
    def noisy(frames):
        wide = np.pad(frames - DARK, [(0, 0), (25, 15)]) + 100
        return np.random.default_rng(len(frames)).poisson(wide)[:, None]

    frames = counts(SINOGRAM)
    frames[30] = DARK
    flats, darks = noisy(np.array([FLAT, DARK, FLAT, FLAT])), noisy(np.tile(DARK, (3, 1)))
    flats[3] = darks[1:] = 0
    np.savez("s.npz", data=noisy(frames), flats=flats, darks=darks)
    x, facts = scan(f"s.npz --size {WIDTH}")
    assert error(x) < 0.12 and facts["center"] == pytest.approx(CENTER + 25, abs=0.1)
    assert facts["missing_rays"] == 60 * 40 + WIDTH


def test_the_dim_edges_of_a_beam_are_kept(scan):
    flat = 1e5 * np.exp(-3.5 * np.linspace(-1, 1, WIDTH) ** 2)
    np.savez("s.npz", data=np.random.default_rng(0).poisson(flat * np.exp(-SINOGRAM)), flat=flat)
    assert scan("s.npz")[1]["missing_rays"] == 0


def test_three_flat_frames_and_a_tilt_file(scan, run):
    np.save("s.npy", np.stack([counts(SINOGRAM)] * 2, axis=1))
    np.save("dark.npy", np.stack([DARK] * 2))
    tifffile.imwrite("f.tif", np.tile(FLAT, (3, 2, 1)), photometric="rgb", planarconfig="separate")
    np.savetxt("a.tlt", DEGREES)
    assert error(scan("s.npy --flat f.tif --dark dark.npy --angles a.tlt")[0]) < 0.12
    assert "are all 5" in run("scan s.npy --angles 5:5", 2).stderr


@pytest.mark.parametrize(("beam", "dark", "flats"), [(60, 100, 5), (100, 0, 1)])
def test_the_weight_at_a_low_dose(scan, beam, dark, flats):
    rng = np.random.default_rng(0)
    np.savez(
        "s.npz",
        data=rng.poisson(beam * np.exp(-SINOGRAM) + dark),
        flat=rng.poisson(beam + dark, (flats, WIDTH)),
    )
    line = f"s.npz --dark {dark} --center {CENTER}"
    best = min(error(scan(f"{line} --weight {w}")[0]) for w in (100, 400, 1600))
    assert error(scan(line)[0]) < 1.2 * best


def test_the_order_of_the_views_does_not_change_the_weight(scan):
    order = np.random.default_rng(0).permutation(60)
    np.savez("a.npz", data=SINOGRAM, theta=DEGREES)
    np.savez("b.npz", data=SINOGRAM[order], theta=DEGREES[order])
    assert scan("a.npz")[1]["weights"] == scan("b.npz")[1]["weights"]


def test_the_tooth_agrees_with_filtered_back_projection(data, scan):
    path = data / "ct_tooth" / "tooth.h5"
    x, facts = scan(f"{path} --bin 5")
    assert facts["center"] == pytest.approx(296.05, abs=0.2)
    with h5py.File(path) as file:
        raw, flat, dark = (file[f"exchange/data{end}"][:, 0] for end in ("", "_white", "_dark"))
        sinogram = -np.log((raw - dark.mean(0)) / (flat.mean(0) - dark.mean(0)))
        # Column 296 is the middle of the 60th of these 118 bins.
        coarse = np.pad(sinogram, [(0, 0), (1, 0)])[:, :590].reshape(181, -1, 5).mean(axis=2)
        reference = iradon(coarse.T / 5, file["exchange/theta"][:])
    assert error(x[5:-5, 5:-5], reference) < 0.1
