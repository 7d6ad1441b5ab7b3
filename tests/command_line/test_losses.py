"""`--loss` and `--penalty` on each command, against answers in closed form."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import lsqfront as lf

CLOSE = {"atol": 1e-3}


@pytest.fixture
def result(run):
    return lambda line: json.loads(run(f"{line} --json").stdout)


def write(name, **columns):
    table = np.column_stack(list(columns.values()))
    np.savetxt(name, table, delimiter=",", header=",".join(columns), comments="")


def values(fitted):
    return [parameter["value"] for parameter in fitted["parameters"].values()]


def test_matrices_take_losses_scales_and_groups(answer):
    np.savez("one.npz", A=np.ones((5, 1)), b=[0, 1, 2, 3, 19])
    for options, x in (("l1", 2), ("fit=max", 9.5), ("huber --loss-scale 4", 2.5)):
        assert_allclose(answer(f"solve one.npz --loss {options}")["x"], [x], **CLOSE)
    np.savez("eye.npz", A=np.eye(4), b=[3, 4, 0.5, 0], labels=[7, 7, 1, 1])
    assert_allclose(answer("solve eye.npz --lasso 2")["x"], [2, 3, 0, 0], **CLOSE)
    for groups in ("2", "eye.npz:labels"):
        found = answer(f"sweep eye.npz --loss size=l1 --groups size {groups} --weights 2,4,20")
        assert_allclose([p["costs"]["size"] for p in found["points"]], [4, 3, 0], **CLOSE)


def test_an_image_keeps_its_edge(answer):
    """Each side of 4 pixels moves by an eighth of the weight."""
    Image.fromarray(np.tile(np.repeat([0, 200], 4), (6, 1)).astype(np.uint8)).save("in.png")
    found = answer("image in.png --penalty tv --weight 80 --tol 1e-7 -o out.png")
    assert np.asarray(Image.open("out.png")).tolist() == [[10] * 4 + [190] * 4] * 6
    assert found["costs"]["smooth"] == pytest.approx(6 * 180, rel=1e-3)


def test_frames_keep_their_own_edges_and_a_robust_fit_drops_a_hot_pixel(result):
    edge = np.tile(np.repeat([0.0, 1], 4), (6, 1))
    np.save("in.npy", [3 * edge, 4 * edge])
    result("image in.npy --frames --penalty tv --weight 4 --tol 1e-8 -o out.npy")
    assert_allclose(np.load("out.npy"), [0.5 + 2 * edge, 0.5 + 3 * edge], **CLOSE)
    np.save("hot.npy", edge + 9 * (np.arange(48) == 17).reshape(6, 8))
    result("image hot.npy --penalty tv --loss l1 --weight 1 --tol 1e-6 -o out.npy")
    assert_allclose(np.load("out.npy"), edge, **CLOSE)


def test_a_block_comes_back_from_a_few_views(result):
    block, degrees = np.pad(np.ones((6, 4)), ((5, 5), (7, 5))), np.arange(6) * 30
    rays = lf.models.tomography(np.zeros((6, 16)), degrees, 16).terms["fit"].A
    np.save("in.npy", rays.apply(block.ravel()).reshape(6, 16))
    found = result("scan in.npy --angles 0:180 --center 8 --penalty tv --weight 0.01 -o out.npy")
    assert_allclose(np.load("out.npy"), block, atol=0.02)
    assert found["error"] <= 1e-4


def test_a_series_gets_steps_and_kinks(result):
    write("steps.csv", y=[0, 0, 6, 6])
    found = result("smooth steps.csv --order 1 --penalty l1 --weight 4")
    assert_allclose(found["x"], [1, 1, 5, 5], **CLOSE)
    assert found["steps"] == 1
    tent = 5.0 - abs(np.arange(11) - 5)
    write("kinks.csv", y=tent + 50 * (np.arange(11) == 2))
    found = result("smooth kinks.csv --penalty l1 --loss l1 --weight 0.75")
    assert_allclose(found["x"], tent, **CLOSE)
    assert found["kinks"] == 1


def test_the_hovercraft_spares_fuel_or_its_peak(result):
    write("way.csv", t=[11], x=[33], y=[44])
    found = result("hovercraft way.csv --loss l1 --plot burns.png")
    assert found["costs"]["fuel"] == pytest.approx(5.5) == found["total_thrust"]
    assert found["burns"] == 1 and Path("burns.png").exists()
    assert result("hovercraft way.csv --loss max")["peak_thrust"] == pytest.approx(1)
    # A unit of fuel buys 10 of distance, so the miss settles at a twentieth of the weight.
    costs = result("hovercraft way.csv --loss l1 --weight 100")["costs"]
    assert [costs["miss"], costs["fuel"]] == pytest.approx([25, 5], rel=1e-3)


def test_a_robust_line_ignores_an_outlier_and_claims_no_errors(result):
    x = np.arange(9.0)
    write("line.csv", x=x, y=1 + 2 * x + 100 * (x == 4))
    found = result("fit line.csv --loss l1")
    assert_allclose(values(found), [1, 2], **CLOSE)
    assert "standard_error" not in found["parameters"]["x"]
    # The outlier pulls with a force of the scale, which the eight other rows share.
    assert_allclose(values(result("fit line.csv --loss huber --loss-scale 4")), [1.5, 2], **CLOSE)


def test_sigmas_divide_the_residuals_of_a_robust_fit(result):
    write("c.csv", x=[1, 1, 1], y=[0, 1, 9], s=[1, 1, 0.6])
    line = "fit c.csv --sigma s --no-intercept --loss"
    found = result(f"{line} l1")
    assert_allclose(values(found), [1], **CLOSE)
    assert "chi_square" not in found
    # The sum of the two small residuals balances the third's force, 3.3 / 0.6.
    assert_allclose(values(result(f"{line} huber --loss-scale 3.3")), [3.25], **CLOSE)


def test_the_scale_of_huber_comes_from_the_scatter(result):
    random, x = np.random.default_rng(0), np.arange(400.0)
    write("line.csv", x=x, y=1e-6 * (50 * x + random.normal(size=400) + 1e4 * (x % 40 == 0)))
    found = result("fit line.csv --loss huber")
    assert found["loss_scale"] == pytest.approx(1.345e-6, rel=0.15)
    assert values(found)[1] == pytest.approx(50e-6, rel=1e-4)


def test_huber_ignores_vast_outliers_beside_an_exact_line(result):
    x = np.arange(30.0)
    write("line.csv", x=x, y=np.where(x % 13 == 5, 54321, 1 + 2 * x))
    assert_allclose(values(result("fit line.csv --loss huber")), [1, 2], **CLOSE)


def test_a_robust_fit_names_its_undetermined_parameters(result):
    x = np.arange(8.0)
    write("groups.csv", x=x, m=x % 2, f=1 - x % 2, y=x + 3 * (x % 2))
    assert result("fit groups.csv --loss l1")["undetermined"] == ["intercept", "m", "f"]


def test_the_lasso_scales_its_columns_spares_the_intercept_and_shows_zeros(result, run):
    """On orthogonal columns of spread s, a coefficient shrinks by λ / 2ns, or unscaled λ / 2ns²."""
    a, b = np.array([1.0, 1, -1, -1]), np.array([1.0, -1, 1, -1])
    write("plane.csv", a=10 * a + 7, b=b, y=100 + 3 * a + 0.5 * b)
    line = "fit plane.csv --penalty l1 --weight 8"
    found = result(line)
    assert_allclose(values(found), [98.6, 0.2, 0], **CLOSE)
    assert found["parameters"]["b"] == {"value": 0, "note": "dropped"} and found["not_zero"] == 2
    assert "standard deviation of its column" in run(line).stdout
    assert_allclose(values(result(f"{line} --no-standardise"))[1:], [0.29, 0], **CLOSE)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("solve A.csv b.csv --loss l2", "the losses are squared, l1, huber, max"),
        ("solve A.csv b.csv --loss size=l1", "Give it a --weight"),
        ("solve A.csv b.csv --loss l1 --loss-scale 2", "needs --loss fit=huber"),
        ("solve A.csv b.csv --groups fit 2", "no effect on squares"),
        ("solve A.csv b.csv --loss l1 --groups fit 3", "do not divide"),
        ("solve A.csv b.csv --ridge 1 --lasso 1", "either --ridge or --lasso"),
        ("smooth b.csv --penalty l1 --penalty-scale 2", "needs --penalty huber"),
        ("smooth b.csv --loss huber --loss-scale 0", "above zero"),
        ("fit A.csv --loss cauchy", "needs a --formula"),
        ("fit A.csv --formula a*column1 --start a=1 --loss l1", "squared, huber, cauchy"),
    ],
)
def test_a_bad_option_is_named(run, line, complaint):
    assert complaint in " ".join(run(line, code=2).stderr.split())
