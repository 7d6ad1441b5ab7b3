import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
from numpy.polynomial import Chebyshev
from numpy.testing import assert_allclose

X, NOISE, OTHER = np.random.default_rng(0).standard_normal((3, 12))
GROUP = np.arange(12) % 2
YEARS = np.arange(1990.0, 2025)
# Weights 1, 1, 1/4, 1/4, for which the weighted line follows by hand.
WEIGHTED = "x,y,dy\n0,1,1\n1,3,1\n2,2,2\n3,5,2\n4,9,\n"


@pytest.fixture
def fitted(run):
    return lambda options="": json.loads(run(f"fit data.csv {options} --json").stdout)


def write(name, text):
    Path(name).write_text(text)


def table(digits=17, **columns):
    cells = np.column_stack(list(columns.values()))
    np.savetxt("data.csv", cells, f"%.{digits}g", ",", header=",".join(columns), comments="")


def errors(result):
    return values(result, "standard_error")


def values(result, field="value"):
    return {name: parameter[field] for name, parameter in result["parameters"].items()}


def test_fit_a_line(answer):
    write("data.csv", "=cmd,y\n0,1\n1,3\n9,\n2,2\n3,5\n")
    result = answer("fit data.csv -o out.csv --plot out.png")
    assert values(result) == pytest.approx({"intercept": 1.1, "=cmd": 1.1})
    assert values(result, "standard_error")["=cmd"] == pytest.approx((2.7 / 2 / 5) ** 0.5)
    assert (result["rows"], result["rows_left_out"]) == (4, 1)
    assert "\n'=cmd," in Path("out.csv").read_text()


def test_fit_a_polynomial(answer):
    write("data.csv", "t,h\n1,5\n2,16\n3,33\n")
    result = answer("fit data.csv --y h --degree 2 --no-intercept")
    assert values(result) == pytest.approx({"t": 2, "t^2": 3})


@pytest.mark.parametrize(
    "model", ["'Amount_left = a*exp(-k*t)'", "'a*exp(-k*t) - amount_left'", "'a*exp(-k*t)' --y 2"]
)
def test_fit_a_formula(answer, model):
    write("data.csv", "t,Amount left\n0,8\n1,4\n2,2\n3,1\n")
    result = answer(f"fit data.csv --formula {model} --start a=1e0 --start k=0.1")
    assert values(result) == pytest.approx({"a": 8, "k": np.log(2)})


def test_fit_a_moving_average(run, data):
    result = json.loads(run(f"fit '{data}/moving_average/uy_data.csv' --window 3 --json").stdout)
    assert_allclose(result["costs"]["fit"] ** 0.5, 2.488312734522067)


def test_the_dummy_trap(run, answer):
    y = X + GROUP + NOISE
    table(x=X, m=GROUP, f=1 - GROUP, y=y)
    result = answer("fit data.csv -o out.csv")
    assert (result["rank"], result["undetermined"]) == (3, ["intercept", "m", "f"])
    within = X - [X[g == GROUP].mean() for g in GROUP]
    error = (result["costs"]["fit"] / (12 - 3) / (within @ within)) ** 0.5
    assert errors(result) == {"intercept": None, "x": pytest.approx(error), "m": None, "f": None}
    assert values(result)["x"] == pytest.approx(within @ y / (within @ within))
    assert Path("out.csv").read_text().count(",,undetermined (rank 3 of 4)") == 3
    assert "rank: 3 of 4\nundetermined: intercept, m, f" in run("fit data.csv").stdout


@pytest.mark.parametrize(
    ("columns", "options", "rank", "undetermined"),
    [
        ({"a": X, "b": X, "c": OTHER}, "", 3, "a,b"),
        ({"a": X, "b": 0 * X + 3.3}, "", 2, "intercept,b"),
        ({"a": X, "b": 0 * X + 3.3}, "--lower -50 --weight 0", 2, "intercept,b"),
        ({"c": 20 + 5 * X, "f": 68 + 9 * X, "z": OTHER}, "", 3, "intercept,c,f"),
        ({"t": 1.7e9 + 999 * np.arange(12), "d": GROUP}, "--x t,d,t", 3, "t,t (1)"),
        ({"a": X[:2], "b": OTHER[:2]}, "", 2, "intercept,a,b"),
        ({"a": 2 * GROUP}, "--degree 3", 2, "a,a^2,a^3"),
        ({"a": 0 * X}, "--window 2", 0, "lag 0,lag 1"),
        ({"x": X}, "--formula y=a*b*x+c --start a=1,b=2,c=0", 2, "a,b"),
    ],
)
def test_undetermined_coefficients_are_named(fitted, columns, options, rank, undetermined):
    table(15, **columns, y=NOISE[: len(next(iter(columns.values())))])
    result = fitted(options)
    assert (result["rank"], ",".join(result["undetermined"])) == (rank, undetermined)
    assert [name for name, e in errors(result).items() if e is None] == result["undetermined"]


def test_a_window_on_a_constant_input(fitted):
    table(u=0 * X + 2, y=NOISE)
    assert "only the sum of the lags" in fitted("--window 3")["notes"][0]
    table(u=0 * X + 2, y=[np.nan, np.nan, *NOISE[2:]])
    assert fitted("--window 3")["undetermined"] == ["lag 0", "lag 1", "lag 2"]


@pytest.mark.parametrize(
    ("x", "degree", "last"),
    [
        (YEARS, 3, "x^3"),
        (YEARS, 5, "(x-2007)^5"),
        (-YEARS, 7, "(x+2007)^7"),
        (1.7e9 + 60 * np.arange(101), 4, "(x-1700003000)^4"),
        (1.7e15 + np.arange(101), 1, "(x-1700000000000050)"),
        (1.7e18 + 1e12 * np.arange(101), 9, "((x-1.70005e+18)/1e+13)^9"),
        (np.arange(201.0), 40, "T40((x-100)/100)"),
    ],
)
def test_the_printed_equation_reproduces_the_curve(run, x, degree, last):
    u = (x - x[0]) / np.ptp(x)
    y = np.sin(9 * u) + np.random.default_rng(0).normal(0, 0.1, x.size)
    table(x=x, y=y)
    lines = run(f"fit data.csv --degree {degree}").stdout.splitlines()
    equation = next(line for line in lines if line.startswith("equation: y = "))
    assert equation.endswith(f"*{last}")
    names = {"x": x} | {f"T{k}": Chebyshev.basis(k) for k in range(degree + 1)}
    curve = eval(equation.partition("=")[2].replace("^", "**"), names)
    assert_allclose(curve, Chebyshev.fit(u, y, degree)(u), atol=2e-7)


def test_a_centred_curve_without_an_intercept_meets_the_origin(fitted):
    table(x=YEARS, y=YEARS * (2 + (YEARS - 2007) ** 5))
    found = values(fitted("--degree 6 --no-intercept --plot out.png"))
    expected = dict.fromkeys(found, 0) | {"x": 2, "x*(x-2007)^5": 1}
    assert found == pytest.approx(expected, abs=1e-8)


def test_size_is_the_norm_of_the_printed_coefficients(fitted):
    table(x=YEARS, y=np.sin(YEARS / 4))
    for options, last in ("", "(x-2007)^5"), ("--basis plain", "x^5"):
        result = fitted(f"--degree 5 --weight 1 {options}")
        names, coefficients = zip(*values(result).items(), strict=True)
        assert names[-1] == last
        assert result["costs"]["size"] == pytest.approx(np.sum(np.square(coefficients[1:])))


@pytest.mark.parametrize(
    ("name", "degree"), [("Filip", 10), ("Pontius", 2), ("Wampler1", 5), ("Wampler5", 5)]
)
def test_nist_polynomials_keep_their_plain_powers(fitted, data, name, degree):
    lines = (data / "nist_linear" / f"{name}.dat").read_text().splitlines()
    write("data.csv", "\n".join(["y x", *lines[60:]]))
    certified = np.array([line.split()[1:] for line in lines[30 : 31 + degree]], float)
    result = fitted(f"--degree {degree}")
    assert list(values(result))[-1] == f"x^{degree}"
    found = np.transpose([list(values(result).values()), list(errors(result).values())])
    assert_allclose(found, certified, rtol=1e-6, atol=1e-13)


@pytest.mark.parametrize("model", ["", "--formula y=intercept+b*x --start intercept=0,b=0"])
def test_sigmas(answer, model):
    write("data.csv", WEIGHTED)
    s, sx, sxx, sy, sxy, syy = (Fraction(k, 4) for k in (10, 9, 17, 23, 31, 69))
    determinant = s * sxx - sx**2
    line = [(sxx * sy - sx * sxy) / determinant, (s * sxy - sx * sy) / determinant]
    chi_square = float(syy - line[0] * sy - line[1] * sxy)
    absolute = np.sqrt([float(sxx / determinant), float(s / determinant)])
    result = answer(f"fit data.csv --sigma dy {model}")
    assert_allclose(list(values(result).values()), np.array(line, float))
    assert_allclose(list(errors(result).values()), absolute)
    assert_allclose([result["chi_square"], 2 * result["reduced_chi_square"]], chi_square)
    scaled = answer(f"fit data.csv --sigma dy --relative-sigma {model}")
    assert_allclose(list(errors(scaled).values()), absolute * (chi_square / 2) ** 0.5)
    assert (result["standard_errors"], scaled["standard_errors"]) == ("absolute", "scaled")


def test_sigmas_in_a_window(fitted):
    write("data.csv", WEIGHTED)
    result = fitted("--sigma dy --window 1 --plot out.png")
    assert_allclose([values(result)["lag 0"], errors(result)["lag 0"]], [31 / 17, 2 / 17**0.5])
    assert (result["degrees_of_freedom"], result["rows_left_out"]) == (3, 1)


@pytest.mark.parametrize("model", ["", "--formula y=intercept+b*t --start intercept=0,b=0"])
def test_bounds(answer, model):
    write("data.csv", "t,y\n0,1\n1,3\n2,2\n3,5\n")
    result = answer(f"fit data.csv --bounds intercept=2: -o out.csv {model}")
    assert_allclose(list(values(result).values()), [2, 5 / 7])
    assert list(values(result, "at_bound").values()) == ["lower", None]
    assert "at lower bound" in Path("out.csv").read_text()
    assert_allclose(list(values(answer(f"fit data.csv --upper 1 {model}")).values()), 1)
    fixed = answer(f"fit data.csv --bounds intercept=2:2 {model}")
    assert list(errors(fixed).values()) == [None, pytest.approx((27 / 7 / 3 / 14) ** 0.5)]


@pytest.mark.parametrize(
    "starts", ["k=0.5,3.2,5", "k=0.5 --start k=3.2", "k=2:4", "k=1 --starts 30"]
)
def test_several_starts_find_the_frequency(answer, starts):
    t = np.linspace(0, 10, 60)
    table(t=t, y=2 * np.sin(3.3 * t))
    result = answer(f"fit data.csv --formula y=a*sin(k*t) --bounds k=0:6 --start a=1,{starts}")
    assert values(result) == pytest.approx({"a": 2, "k": 3.3})
    assert result["minima"][0]["cost"] < 1e-12 < result["minima"][1]["cost"]


def test_a_start_outside_the_formulas_domain_is_passed_over(fitted):
    table(x=X, y=3 * X)
    assert values(fitted("--formula y=sqrt(a)*x --start a=-1,1")) == pytest.approx({"a": 9})


def test_an_impedance_spectrum(answer):
    def impedance(w, r0, r1, c):
        return (r0 + r1 / (1 + 1j * w * r1 * c)).view(float)

    w = np.geomspace(10, 1e5, 12)
    z = impedance(w, 10, 100, 1e-5) + np.concatenate([NOISE, OTHER])
    table(w=w, re=z[::2], im=z[1::2], s=w**0)
    expected, covariance = scipy.optimize.curve_fit(
        impedance, w, z, [10, 100, 1e-5], absolute_sigma=True
    )
    model = "'re + 1j*im = R0 + R1/(1 + 1j*w*R1*C)' --start R0=5,R1=50,C=5e-6"
    result = answer(f"fit data.csv --formula {model} --sigma s --plot out.png")
    assert_allclose(list(values(result).values()), expected, rtol=1e-5)
    assert_allclose(list(errors(result).values()), covariance.diagonal() ** 0.5, rtol=1e-4)
    assert result["degrees_of_freedom"] == 21


@pytest.mark.parametrize("options", ["", "--x when", "--formula level=a+b*when --start a=0,b=0"])
@pytest.mark.parametrize(
    ("dates", "unit"),
    [
        (["2023Q2", "2023Q1", "2023Q3", "2024Q1"], "quarter"),
        (["1/14/23", "1/13/23", "1/15/23", "1/17/23"], "day"),
        (["2023-02-01", "2023-01-01", "2023-03-01", "2023-05-01"], "month"),
    ],
)
def test_dates_count_from_the_earliest_in_their_step(run, fitted, dates, unit, options):
    rows = [f"{date},{level}\n" for date, level in zip([*dates, ""], [7, 5, 9, 13, 0], strict=True)]
    write("data.csv", "when,level\n" + "".join(rows))
    result = fitted(options)
    assert_allclose(list(values(result).values()), [5, 2])
    assert result["dates"] == {"when": {"unit": unit, "origin": dates[1]}}
    assert f"from {dates[1]} in steps of 1 {unit}" in run(f"fit data.csv {options}").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sigma zero", "line 3, 'zero': '0'"),
        ("--sigma minus --window 1", "line 2, 'minus': '-1'"),
        ("--relative-sigma", "need a --sigma"),
        ("--bounds x=1", "takes NAME=LOW:HIGH"),
        ("--lower x=nan", "takes NAME=VALUE"),
        ("--bounds z=0:1", "the parameters are 'intercept', 'x'"),
        ("--bounds x=2:1", "lower bound of 'x' exceeds"),
        ("--degree 7 --lower intercept=0", "--basis centred"),
        ("--starts 5", "--starts needs both"),
    ],
)
def test_bad_options_name_their_cause(run, options, message):
    write("data.csv", "x,y,zero,minus\n2001,1,1,-1\n2002,3,0,1\n2004,2,1,1\n")
    assert message in run(f"fit data.csv --x x {options}", code=2).stderr


def test_a_tall_fit_loads_no_compiler():
    script = """
import sys, numpy as np, lsqfront as lf
A = np.random.default_rng(0).normal(size=(120_000, 7))
terms = {"fit": lf.Term(A[:, 1:], A.sum(axis=1)), "size": lf.Term(np.eye(6)[1:], weight=0)}
lf.local().solve(lf.Problem(terms), standard_errors=True)
sys.exit("numba" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
