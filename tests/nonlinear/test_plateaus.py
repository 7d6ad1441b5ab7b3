"""Plateaus and runaways are no minima. LSQFRONT_PROBLEMS sets how many poor starts are tried."""

import math
import os
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import lsqfront as lf
from tests.nonlinear import poor_starts
from tests.nonlinear.test_fits import failure

COUNT = int(os.environ.get("LSQFRONT_PROBLEMS", "48"))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
KINDS = ["formula", "callable"]
COOLING = "(a - c) * exp(-t / tau) + c - y"
ONES = {"a": 1, "tau": 1, "c": 1}
minutes = np.arange(60.0, 1261, 120)
degrees = np.array([82.3, 67.9, 56.8, 48.6, 42.3, 37.2, 33.2, 30.6, 28.2, 26.7, 25])
t = np.linspace(0, 4, 40)
noise = 0.02 * np.random.default_rng(0).standard_normal(t.size)


def stated(kind, text, start, data, **fields):
    if kind == "formula":
        return lf.NonlinearProblem(text, start, data=data, **fields)
    return lf.NonlinearProblem(
        lambda p: np.hstack(eval(f"({text},)", vars(np) | data | p)), start, **fields
    )


def cooling(p):
    return (p[0] - p[2]) * np.exp(-minutes / p[1]) + p[2] - degrees


def cooling_jacobian(p):
    left = np.exp(-minutes / p[1])
    return np.column_stack([left, (p[0] - p[2]) * left * minutes / p[1] ** 2, 1 - left])


def by_scipy(residual=cooling, start=(90, 450, 31), **options):
    return least_squares(residual, start, xtol=1e-15, ftol=1e-15, gtol=1e-15, **options).x


@pytest.mark.parametrize("method", ["levenberg-marquardt", "gauss-newton"])
@pytest.mark.parametrize("kind", [*KINDS, "jacobian"])
def test_a_start_on_a_plateau_reaches_the_minimum(solver, kind, method):
    problem = stated(kind, COOLING, ONES, {"t": minutes, "y": degrees})
    if kind == "jacobian":
        problem = lf.NonlinearProblem(cooling, [1, 1, 1], cooling_jacobian)
    assert_allclose(solver.solve(problem, method=method).x, by_scipy(), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [(1.5e27, 1, 39), (1, 1e12, 1), (0, 0.01, 0), (-5, -10, 3)])
def test_other_plateaus_of_the_same_curve(local, kind, start):
    start = dict(zip(ONES, start, strict=True))
    problem = stated(kind, COOLING, start, {"t": minutes, "y": degrees})
    assert_allclose(local.solve(problem).x, by_scipy(), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fields",
    [
        {"loss": "huber"},
        {"loss": "cauchy"},
        {"bounds": (0, np.inf)},
        {"bounds": ([-np.inf, -np.inf, 30], np.inf)},
    ],
)
def test_restarts_keep_to_the_loss_and_the_bounds(local, kind, fields):
    problem = stated(kind, COOLING, ONES, {"t": minutes, "y": degrees}, **fields)
    assert_allclose(local.solve(problem).x, by_scipy(**fields), rtol=1e-6)


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_restarts_keep_to_a_constraint(local, bounds):
    drop = {"drop": lf.Equality([[1, 0, -1]], [65])}
    problem = lf.NonlinearProblem(cooling, [1, 1, 1], constraints=drop, bounds=bounds)
    tau, c = by_scipy(lambda p: cooling([p[1] + 65, *p]), (450, 20))
    assert_allclose(local.solve(problem).x, [c + 65, tau, c], rtol=1e-6)


def test_probes_pass_over_points_where_the_residual_raises(solver):
    def residual(p):
        return np.array([(p[0] - p[2]) * math.exp(-m / p[1]) + p[2] for m in minutes]) - degrees

    assert_allclose(solver.solve(lf.NonlinearProblem(residual, [1, 1, 1])).x, by_scipy(), rtol=1e-6)


def test_a_narrow_peak_in_unix_seconds_is_no_plateau(local):
    times = 1.7e9 + t / 10

    def peak(p):
        return p[0] * np.exp(-(((times - p[1]) / p[2]) ** 2))

    problem = lf.NonlinearProblem(
        lambda p: peak(p) - peak([2, times[18], 0.06]), [1, times[20], 0.08]
    )
    assert_allclose(abs(local.solve(problem).x - [0, times[18] - 1, 0]), [2, 1, 0.06], rtol=1e-5)


def test_a_huge_first_residual_does_not_make_a_later_one_underflow(local):
    problem = lf.NonlinearProblem(
        "a * exp(b * t) - y", {"a": 1, "b": 1}, data={"t": 100 * t, "y": 2 * np.exp(t / 2)}
    )
    assert_allclose(local.solve(problem).x, [2, 0.005])


def test_a_peak_is_moved_to_where_the_data_are(local):
    data = {"t": t + 700, "y": np.exp(-((t - 2.5) ** 2))}
    problem = lf.NonlinearProblem("exp(-(t - m)**2) - y", {"m": 1}, data=data)
    assert local.solve(problem)["m"] == pytest.approx(702.5)


def test_a_plateau_is_left_in_a_large_fit(local):
    heights = np.linspace(20, 90, 210)
    data = {"t": minutes, "y": np.outer(heights, np.exp(-minutes / 400))}
    start = {"a": np.ones(210), "tau": 1}
    problem = lf.NonlinearProblem("a[:, None] * exp(-t / tau) - y", start, data=data)
    assert_allclose(local.solve(problem).x, [*heights, 400], rtol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "names", "y", "named"),
    [
        ("exp(-a)", "a", t, "a"),
        ("tanh(a) - 2", "a", t, "a"),
        ("1 / a**2 + 1", "a", t, "a"),
        ("a * b - 1, b, 1", "ab", t, "a"),
        ("a * t / (b + t) - y", "ab", t + t**2 / 10, "b"),
        ("a * (1 - exp(-b * t)) - y", "ab", t + t**2 / 10, "a"),
        ("a / (1 + exp(-b * (t - c))) - y", "abc", 1.0 * (t > 2), "b"),
    ],
)
def test_a_minimum_at_infinity_is_refused_and_named(local, kind, text, names, y, named):
    problem = stated(kind, text, dict.fromkeys(names, 1), {"t": t, "y": y}, bounds=(0, None))
    refused = failure(local, problem)
    assert "plateau" in refused.message
    assert (
        named in refused.message.partition("plateau")[2].replace(",", " ").replace(".", " ").split()
    )
    assert refused.error == np.inf


def test_a_runaway_is_refused_in_a_large_fit(local):
    data = {"t": t[::8], "y": np.outer(np.linspace(20, 90, 210), (t + t**2 / 10)[::8])}
    start = {"a": np.ones(210), "b": 1}
    problem = lf.NonlinearProblem(
        "a[:, None] * t / (b + t) - y", start, data=data, bounds=(0, None)
    )
    assert "runaway" in failure(local, problem).message


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 1e9])
@pytest.mark.parametrize("text", ["a * b * t", "(a + b) * t", "a * t + 0 * b", "a * exp(b) * t"])
def test_redundant_parameters_are_a_minimum(local, kind, scale, text):
    y = scale * (3 * t + noise)
    solution = local.solve(stated(kind, f"{text} - y", {"a": 1, "b": 1}, {"t": t, "y": y}))
    assert solution.costs["fit"] == pytest.approx(np.linalg.lstsq(t[:, None], y)[1].item())
    assert "low rank" in solution.message


def test_free_rotation_and_shift_are_a_minimum_and_need_no_restarts(local):
    rng, (i, j), seen = np.random.default_rng(1), np.triu_indices(6, 1), []
    points = rng.uniform(0, 5, (6, 2))
    errors = 0.01 * rng.standard_normal(i.size)

    def residual(p):
        seen.append(p)
        return np.hypot(*(p[i] - p[j]).T) - np.hypot(*(points[i] - points[j]).T) - errors

    solution = local.solve(lf.NonlinearProblem(residual, points + 0.1))
    assert solution.costs["fit"] < errors @ errors
    assert np.abs(seen).max() < 1e3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "y", "cost"),
    [
        ("a * exp(-b * t) - y", noise - 1, np.sum((noise - 1) ** 2)),
        ("a * exp(-b * t) - y", 0 * t, 0),
        ("maximum(0, 50 - a * b)", t, 0),
        ("(a - 3)**4 + 1, b", t, 1),
    ],
)
def test_zero_amplitudes_exact_fits_and_flat_minima_stand(local, kind, text, y, cost):
    problem = stated(kind, text, {"a": 1, "b": 1}, {"t": t, "y": y}, bounds=(0, None))
    assert local.solve(problem).costs["fit"] == pytest.approx(cost)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bound_ends_a_runaway(local, kind):
    y = t + t**2 / 10
    start, bounds = {"a": 1, "b": 1}, (0, {"b": 1e3})
    solution = local.solve(
        stated(kind, "a * t / (b + t) - y", start, {"t": t, "y": y}, bounds=bounds)
    )
    assert_allclose(solution.x, [*np.linalg.lstsq((t / (1e3 + t))[:, None], y)[0], 1e3])


@pytest.mark.parametrize("kind", KINDS)
def test_no_poor_start_ends_at_a_false_minimum(local, kind):
    verdicts = {}
    for seed in range(COUNT):
        case = poor_starts.drawn(seed)
        verdicts[seed] = poor_starts.verdict(local, case, poor_starts.stated(case, kind))[0]
    assert [seed for seed, verdict in verdicts.items() if verdict == "false"] == []
    assert Counter(verdicts.values())["best"] >= 0.85 * COUNT


def test_the_judge_tells_a_minimum_from_a_plateau():
    case = poor_starts.drawn(0)
    minimum = by_scipy(case.residual, case.truth)
    assert not poor_starts.descends(case, minimum)
    assert poor_starts.descends(case, 1.01 * minimum)
    assert poor_starts.descends(case, [case.y[0], case.t[1] / 100, case.y[1:].mean()])
