from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image


@pytest.fixture(autouse=True)
def files(run):
    np.save("I.npy", np.eye(4))
    np.save("p.npy", [3.0, 4.0, 0.0, -12.0])
    Path("upper.csv").write_text("upper\n1\ninf\n1\n1\n")
    Path("labels.csv").write_text("7\n7\n2\n2\n")
    Path("limits.csv").write_text(
        "side,code,low,high\nright,999,−∞,1\nright,999,-1e30,∞\nleft,1,-2,1e20\nleft,1,-2,1\n",
        encoding="utf-8",
    )
    Path("gaps.csv").write_text("side,high\nleft,1\nleft,1\nleft,\n,1\n")
    np.savez("all.npz", A=np.eye(4), b=np.load("p.npy"), G=[[1, 1, 0, 0]], l=-np.inf, u=[5])


@pytest.mark.parametrize(
    ("options", "x", "multipliers"),
    [
        ("--inequality I.npy -2 upper.csv", [1, 4, 0, -2], {"inequality 1": [2, 0, 0, -10]}),
        ("--inequality all.npz all.npz all.npz", [2, 3, 0, -12], {"inequality 1": [1]}),
        ("--norm-limit I.npy 0 6.5", [1.5, 2, 0, -6], {"norm limit 1": [6.5]}),
        ("--group-limit I.npy 0 1 2", [0.6, 0.8, 0, -1], {"group limit 1": [4, 11]}),
        ("--group-limit I.npy 0 1 labels.csv", [0.6, 0.8, 0, -1], {"group limit 1": [11, 4]}),
        ("--group-limit I.npy 0 1 limits.csv:side", [0.6, 0.8, 0, -1], {"group limit 1": [11, 4]}),
        ("--group-limit I.npy 0 1 limits.csv:code", [0.6, 0.8, 0, -1], {"group limit 1": [11, 4]}),
        (
            "--inequality I.npy limits.csv:low limits.csv:high",
            [1, 4, 0, -2],
            {"inequality 1": [2, 0, 0, -10]},
        ),
    ],
)
def test_limits_from_files(answer, options, x, multipliers):
    result = answer(f"solve I.npy p.npy {options}")
    assert_allclose(result["x"], x, atol=1e-7)
    assert result["multipliers"] == {n: pytest.approx(z, abs=1e-6) for n, z in multipliers.items()}


def test_a_harwell_boeing_file_gives_the_matrix_of_a_limit(answer):
    Path("ones.rra").write_text(
        f"{'The sum of x, and 2 as its right-hand side':<80}\n"
        + "".join(f"{count:14}" for count in (4, 1, 1, 1, 1))
        + f"\n{'RRA':<14}{1:14}{4:14}{4:14}{0:14}\n"
        + f"{'(5I2)':<16}{'(4I2)':<16}{'(4F4.1)':<20}{'(1F4.1)':<20}\n"
        + f"{'F':<14}{1:14}{0:14}\n"
        + " 1 2 3 4 5\n 1 1 1 1\n 1.0 1.0 1.0 1.0\n 2.0\n"
    )
    for option in "--inequality ones.rra ones.rra inf", "--constraint ones.rra ones.rra":
        assert_allclose(answer(f"solve I.npy p.npy {option}")["x"], np.load("p.npy") + 1.75)


def test_the_summary_counts_the_limits_that_bind(run):
    lines = run("solve I.npy p.npy --inequality I.npy -inf 1").stdout.splitlines()
    assert ["inequality", "1", "4", "2", "3"] in [line.split() for line in lines]


def test_limits_that_conflict_fail_and_write_nothing(answer, run):
    limits = "--inequality I.npy 2 inf --group-limit I.npy 0 1 4 -o x.npy"
    result = answer(f"solve I.npy p.npy {limits}", code=1)
    assert result["status"] == "INFEASIBLE"
    assert set(result["conflicts"]) == {"inequality 1", "group limit 1"}
    assert "INFEASIBLE" in run(f"sweep I.npy p.npy {limits}", code=1).stderr
    assert "nan" not in run(f"solve I.npy p.npy {limits}", code=1).stdout
    assert not Path("x.npy").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--inequality I.npy 1 0", "'inequality 1': lower exceeds upper"),
        ("--inequality 3 0 1", "not a matrix"),
        ("--norm-limit I.npy 0 -1", "cannot be negative"),
        ("--group-limit I.npy 0 1 3", "do not divide into groups of 3"),
        ("--group-limit I.npy 0 1 2.5", "whole number"),
        ("--inequality I.npy 0 gaps.csv:high", "line 4, 'high': '' is a gap. For no limit, write"),
        ("--group-limit I.npy 0 1 gaps.csv:side", "line 5, 'side': '' is a gap. Fill the cell"),
    ],
)
def test_a_bad_limit_is_bad_input(run, options, message):
    assert message in run(f"solve I.npy p.npy {options}", code=2).stderr


def test_hovercraft_with_limited_thrust(answer, run):
    Path("stops.csv").write_text("time,east,north\n3,3,4\n")
    result = answer("hovercraft stops.csv --max-thrust 1.8 --plot path.png")
    assert_allclose([result["costs"]["fuel"], result["peak_thrust"]], [1.8**2 + 1.4**2, 1.8])
    assert Image.open("path.png").width > 300
    assert "max_thrust" in run("hovercraft stops.csv --max-thrust 1", code=1).stderr


@pytest.mark.parametrize(
    ("shape", "x"),
    [("--monotone increasing", [0, 4, 4]), ("--curvature convex", [13 / 6, 16 / 6, 19 / 6])],
)
def test_smooth_keeps_a_shape(answer, shape, x):
    Path("series.csv").write_text("y\n0\n7\n1\n")
    assert_allclose(answer(f"smooth series.csv {shape} --weight 0")["x"], x, atol=1e-7)
