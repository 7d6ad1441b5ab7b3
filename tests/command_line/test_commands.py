import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import lsqfront as lf
from tests.report_pages import Report


def write(name, text):
    Path(name).write_text(text)


def read(name):
    return np.genfromtxt(name, delimiter=",", skip_header=1)


def test_solve(answer):
    result = answer("solve A.csv b.csv")
    assert result["status"] == "SOLVED"
    assert_allclose([*result["x"], result["costs"]["fit"]], [1.1, 1.1, 2.7])


def test_solve_prints_a_summary_and_writes_x(run):
    assert "SOLVED by" in run("solve A.csv b.csv --ridge 4 -o x.csv").stdout
    assert_allclose(read("x.csv"), [11 / 18, 55 / 54])


@pytest.mark.parametrize(
    ("options", "x"),
    [
        ("--term small I.npy 0 --weight small=4", [11 / 18, 55 / 54]),
        ("--term small I.npy 0 --weight 4", [11 / 18, 55 / 54]),
        ("--weight 4", [11 / 18, 55 / 54]),
        ("--constraint first.npy 0", [0, 11 / 7]),
        ("--lower -5 --upper 1", [1, 1]),
    ],
)
def test_terms_constraints_and_bounds(answer, options, x):
    np.save("I.npy", np.eye(2))
    np.save("first.npy", [[1, 0]])
    assert_allclose(answer(f"solve A.csv b.csv {options}")["x"], x, atol=1e-8)


def test_one_file_can_hold_the_whole_system(run):
    write("data.csv", "y,one,t\n1,1,0\n3,1,1\n2,1,2\n5,1,3\n")
    np.savez("data.npz", A=read("data.csv")[:, 1:], b=[[1, 3, 2, 5]])
    for sources in ("data.csv:one,t data.csv:Y", "data.npz"):
        assert_allclose(json.loads(run(f"solve {sources} --json").stdout)["x"], [1.1, 1.1])


def test_conflicting_constraints_fail_and_write_nothing(answer):
    result = answer("solve A.csv b.csv --constraint A.csv b.csv -o x.npy", code=1)
    assert result["status"] == "INFEASIBLE"
    assert not Path("x.npy").exists()


def test_harwell_boeing(run, data):
    stem = data / "lsq" / "illc1033"
    result = json.loads(run(f"solve '{stem}.mtx.gz' '{stem}_rhs1.mtx.gz' --json").stdout)
    assert_allclose(result["costs"]["fit"] ** 0.5, 0.75215787)


def test_sweep(answer):
    points = answer("sweep A.csv b.csv --weights inf,0,1:16:3")["points"]
    assert [point["weights"]["size"] for point in points] == [0, 1, pytest.approx(4), 16, "inf"]
    sizes = [point["costs"]["size"] for point in points[::2]]
    assert_allclose(sizes, [2.42, (11 / 18) ** 2 + (55 / 54) ** 2, 0], atol=1e-12)


def test_sweep_writes_its_files(run):
    spectrum = np.logspace(0, -6, 30)
    target = spectrum + 1e-3 * (-1) ** np.arange(30)
    np.savez("ill.npz", A=np.diag(spectrum), b=target)
    result = run("sweep ill.npz --plot c.png --curve c.csv --report r.html --save f.npz -o x.npy")
    weight = lf.load("f.npz").knee.weights["size"]
    assert f"Knee at size = {weight:.6g}" in result.stdout
    assert_allclose(np.load("x.npy"), spectrum * target / (spectrum**2 + weight), rtol=1e-6)
    assert Image.open("c.png").width > 300
    assert len(read("c.csv")) == len(lf.load("f.npz").points)
    assert "<html" in Path("r.html").read_text(encoding="utf-8")


def test_a_sweep_without_a_knee_has_no_answer_to_write(run):
    np.savez("flat.npz", A=np.eye(2), b=[0.6, 0.8])
    assert "No knee" in run("sweep flat.npz --weights 1,10").stdout
    assert "no knee" in run("sweep flat.npz --weights 1,10 -o x.npy", code=1).stderr


def test_choose(answer):
    np.savez("flat.npz", A=np.eye(2), b=[0.6, 0.8])
    assert_allclose(answer("solve flat.npz --choose budget:size=0.25")["x"], [0.3, 0.4], rtol=1e-4)


def test_a_16_bit_image_stays_16_bit(answer):
    Image.fromarray(np.array([[50000, 2000], [2000, 50000]], np.uint16)).save("in.png")
    answer("image in.png --weight 1 -o out.png")
    assert np.asarray(Image.open("out.png")).tolist() == [[30800, 21200], [21200, 30800]]


@pytest.mark.parametrize("gaps", ["grey.png --known known.png", "grey.png --holes holes.png"])
def test_inpainting_with_a_mask(run, gaps):
    Image.fromarray(np.array([[0, 7, 7, 90]], np.uint8)).save("grey.png")
    Image.fromarray(np.array([[True, False, False, True]])).save("known.png")
    Image.fromarray(np.array([[0, 255, 250, 3]], np.uint8)).save("holes.png")
    run(f"image {gaps} --weight 1e-6 -o out.png")
    assert np.asarray(Image.open("out.png")).tolist() == [[0, 30, 60, 90]]


def test_transparent_pixels_are_unknown(run):
    pixels = [[[0, 10, 20, 255], [9, 9, 9, 0], [100, 110, 120, 255]]]
    Image.fromarray(np.array(pixels, np.uint8)).save("in.png")
    run("image in.png --weight 1e-6 -o kept.png")
    run("image in.png --weight 1e-6 --fill-transparent -o filled.png")
    assert Image.open("kept.png").getpixel((1, 0)) == (50, 60, 70, 0)
    assert Image.open("filled.png").getpixel((1, 0)) == (50, 60, 70)


def test_an_image_needs_no_weight(run):
    ramp = np.linspace(60, 200, 32) * np.ones((32, 1))
    Image.fromarray(np.random.default_rng(0).normal(ramp, 10).astype(np.uint8)).save("in.png")
    run("image in.png -o out.png")
    assert np.std(np.asarray(Image.open("out.png")) - ramp) < 4


def test_hovercraft(answer):
    # x₃ = 2u₀ + u₁, so the least fuel spreads 5 as (2, 1, 0).
    write("stops.csv", "east,time,north\n5,3,-10\n")
    result = answer("hovercraft stops.csv -o flight.csv --plot path.png")
    assert_allclose(result["costs"]["fuel"], 25)
    assert_allclose(read("flight.csv")[:3, 5:], [[2, -4], [1, -2], [0, 0]], atol=1e-12)
    loose = answer("hovercraft stops.csv --weight 5")
    assert_allclose([loose["costs"]["fuel"], loose["costs"]["miss"]], [25 / 4, 125 / 4])


def test_smooth_keeps_the_dates(answer):
    write("series.csv", "Day;Level\n2024-01-01;0\n2024-01-02;8,0\n2024-01-03;0\n")
    answer("smooth series.csv --order 1 --weight 1 -o out.csv --plot out.png")
    assert_allclose(read("out.csv")[:, 2], [2, 4, 2])
    assert Path("out.csv").read_text().startswith("Day,Level,smoothed\n2024-01-01,")


def test_smooth_fills_a_gap_at_its_own_time(answer):
    write("series.csv", "t,y\n0,1\n1,3\n2,\n7,15\n")
    assert_allclose(answer("smooth series.csv --time t --weight 10")["x"], [1, 3, 5, 15])


def test_hodrick_prescott(run, data):
    published = np.genfromtxt(data / "hp_filter" / "employment.csv", delimiter=",")
    np.savetxt("y.txt", 100 * np.log(published[:, 1]))
    run("smooth y.txt --weight 1600 -o trend.csv")
    assert_allclose(read("trend.csv") @ [1, -1], published[:, 4], atol=1e-8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve A.csv b.csv -o b.csv", "both an input and an output"),
        ("solve -o link.csv A.csv b.csv:1", "both an input and an output"),
        ("sweep A.csv b.csv -o x.csv --curve ./x.csv", "two outputs"),
        ("solve A.csv b.csv -o missing/x.csv", "does not exist"),
        ("solve A.csv b.csv -o x.doc", "must end in"),
        ("solve A.csv", "Name the TARGET"),
        ("solve A.csv absent.csv", "does not exist"),
        ("solve A.csv b.csv --ridge -1", "cannot be negative"),
        ("solve A.csv b.csv --weight smoth=1", "Unknown term 'smoth'"),
        ("solve A.csv b.csv --weight 1 --choose gcv", "either"),
        ("sweep A.csv b.csv --weights 0:1:5", "above zero"),
        ("sweep A.csv b.csv --weights 1:2:1000000000", "at most"),
        ("solve A.csv b.csv --choose auto=-1", "sigma must be"),
        ("solve A.csv b.csv --time-limit 0", "above zero"),
        ("solve A.csv b.csv --time-limit nan", "above zero"),
        ("solve A.csv b.csv --max-iterations 0", "--max-iterations"),
        ("solve A.csv b.csv --weight heavy", "could not convert"),
        ("solve A.csv b.csv --choose best", "the rules are"),
        ("solve A.csv b.csv --decimal dot", "point or comma"),
        ("solve A.csv b.csv --separator ab", "one character"),
        ("fit A.csv --formula a --start a=x", "takes NAME=VALUE"),
        ("smooth A.csv", "--column"),
        ("image A.csv", "cannot be read"),
        ("fit A.csv --formula 'a*z' --start a=1", "no column 'z'"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(run, line, message):
    Path("link.csv").symlink_to("b.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, code=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_demo(run, server_address):
    result = json.loads(
        run(f"demo --size 128 --steps 2000 --json --server {server_address}").stdout
    )
    assert result["image"]["points"] == result["hovercraft"]["points"] == 50
    assert result["image"]["rms_pixel_error"] < 30
    assert len(list(Path("lsqfront-demo").glob("*.png"))) == 7
    assert result["image"]["total_variation"]["rms_pixel_error"] < 30
    fuel, burns = result["least_fuel"]["fuel"], result["least_fuel"]["burns"]
    assert fuel == sorted(fuel, reverse=True) and 0 < burns[-1] < burns[0] <= 40
    opening = Report("lsqfront-demo/image-report.html").opening
    assert opening["weights"] == [f"{result['image']['weight']:.6g}"]
