"""Small fits as users state them, and the ways in which they can go wrong."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import lsqfront as lf

A0, b0 = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]]), np.array([1.0, 3, 2, 5])
t = np.linspace(0, 4, 40)
DECAY = "a * exp(-k * t) + c - y"
clean = 3 * np.exp(-1.3 * t) + 0.5


def decay(p, y=clean):
    return p[0] * np.exp(-p[1] * t) + p[2] - y


def failure(solver, problem, **options):
    with pytest.raises(lf.SolveError) as caught:
        solver.solve(problem, **options)
    return caught.value.solution


@pytest.mark.parametrize("start", [1e-12, 1e-200, 0.0, 1e12])
@pytest.mark.parametrize("jacobian", [None, lambda p: A0])
def test_the_size_of_the_start_does_not_matter(solver, start, jacobian):
    solution = solver.solve(lf.NonlinearProblem(lambda p: A0 @ p - b0, [start, start], jacobian))
    assert_allclose(solution.x, [1.1, 1.1], rtol=1e-8)
    assert solution.costs["fit"] == pytest.approx(2.7)


@pytest.mark.parametrize("size", [1e-170, 1e-12, 1.0, 1e140])
def test_units_do_not_matter(local, size):
    units = np.array([1e-9, 1e7, 1.0])
    solution = local.solve(lf.NonlinearProblem(lambda p: size * decay(p / units), units))
    assert_allclose(solution.x / units, [3, 1.3, 0.5], rtol=1e-8)


def test_a_peak_in_unix_seconds_is_found_by_differences(local):
    times = 1.7e9 + np.arange(200.0)
    y = 2 * np.exp(-(((times - 1.7e9 - 90) / 15) ** 2))
    problem = lf.NonlinearProblem(
        lambda p: p[0] * np.exp(-(((times - p[1]) / p[2]) ** 2)) - y, [1, 1.7e9 + 100, 20]
    )
    assert_allclose(local.solve(problem).x - [0, 1.7e9, 0], [2, 90, 15], rtol=1e-6)


@pytest.mark.parametrize("returned", [np.float32, np.float64])
def test_a_model_in_single_precision(solver, returned):
    steps = np.arange(8.0)

    def residual(p):
        return ((p[0] + p[1] * steps).astype(np.float32) - (1 + 2 * steps)).astype(returned)

    assert_allclose(solver.solve(lf.NonlinearProblem(residual, [0.5, 0.5])).x, [1, 2], rtol=1e-5)


def test_nan_in_a_jacobian_is_named_and_a_formula_avoids_it(solver):
    s = np.arange(5.0)

    @np.errstate(all="ignore")
    def jacobian(p):
        return np.column_stack([s ** p[1], p[0] * s ** p[1] * np.log(s)])

    with pytest.raises(lf.ProblemError, match=r"Entry \(0, 1\) of the Jacobian.* is NaN"):
        solver.solve(lf.NonlinearProblem(lambda p: p[0] * s ** p[1] - 2 * s**1.5, [1, 1], jacobian))
    for text in "p0 * s**p1 - 2 * s**1.5", "p0 * (s * sqrt(p1 / 1.5))**p1 - 2 * s**1.5":
        formula = lf.NonlinearProblem(text, {"p0": 1, "p1": 0.7}, data={"s": s})
        assert_allclose(solver.solve(formula).x, [2, 1.5], rtol=1e-9)


def test_steps_back_from_nan_and_names_it_where_it_cannot(local):
    assert local.solve(lf.NonlinearProblem("log(a) + 7", {"a": 50}))["a"] == pytest.approx(
        np.exp(-7)
    )
    with pytest.raises(lf.ProblemError, match="residual is NaN at the start"):
        local.solve(lf.NonlinearProblem("log(a)", {"a": -1}))
    walled = lf.NonlinearProblem(lambda p: np.where(p < 1, p - 2, np.nan), [0.0])
    assert "residual is NaN" in failure(local, walled).message


def test_stalls_are_reported(solver):
    far = lf.NonlinearProblem(lambda p: np.exp(-((t + 700 - p["m"]) ** 2)) - clean, {"m": 1e5})
    assert "does not change with m" in failure(solver, far).message
    wrong = lf.NonlinearProblem(lambda p: A0 @ p - b0, [0, 0], lambda p: -A0)
    assert "Check the Jacobian" in failure(solver, wrong).message
    hurried = failure(solver, lf.NonlinearProblem(decay, [1, 9, 9]), max_iterations=2)
    assert (hurried.status, hurried.iterations) == (lf.Status.LIMIT, 2)


def test_leaves_a_saddle_but_stays_at_a_flat_minimum(local):
    saddle = local.solve(lf.NonlinearProblem("a * b - 4, a - b", {"a": 0, "b": 0}))
    assert_allclose(abs(saddle.x), [2, 2])
    saddle = local.solve(lf.NonlinearProblem("a * b + 4", {"a": 0, "b": 0}))
    assert saddle["a"] * saddle["b"] == pytest.approx(-4)
    for start in 0, 3:
        assert abs(local.solve(lf.NonlinearProblem("a**2 + 1", {"a": start}))["a"]) < 1e-6


@pytest.mark.parametrize(
    ("text", "start", "cost"),
    [
        # Moré, Garbow and Hillstrom (1981): problems 2, 6, 13 and 16.
        ("-13 + a + ((5-b)*b - 2)*b, -29 + a + ((b+1)*b - 14)*b", [0.5, -2], 48.9842),
        ("2 + 2*i[:10] - exp(i[:10]*a) - exp(i[:10]*b)", [0.3, 0.4], 124.362),
        ("a + 10*b, sqrt(5)*(c - d), (b - 2*c)**2, sqrt(10)*(a - d)**2", [3, -1, 0, 1], 0),
        ("(a + i/5*b - exp(i/5))**2 + (c + d*sin(i/5) - cos(i/5))**2", [25, 5, -5, -1], 85822.2),
    ],
)
def test_large_residuals_and_singular_minima(local, text, start, cost):
    data = {"i": np.arange(1.0, 21)}
    formula = lf.NonlinearProblem(text, dict(zip("abcd", start, strict=False)), data=data)
    code = lf.NonlinearProblem(lambda p: np.hstack(eval(text, vars(np) | data | p)), formula.start)
    for problem in formula, code:
        assert local.solve(problem).costs["fit"] == pytest.approx(cost, rel=1e-5, abs=1e-20)


def test_an_exception_in_the_residual_reaches_the_caller(solver):
    error = ZeroDivisionError("from the model")

    def residual(p):
        if p[0] > 2:
            raise error
        return decay(p)

    with pytest.raises(ZeroDivisionError) as caught:
        solver.solve(lf.NonlinearProblem(residual, [1, 1, 1]))
    assert caught.value is error


def test_a_callable_takes_named_parameters_and_data(solver):
    problem = lf.NonlinearProblem(
        lambda p, y: decay([p["a"], *p["rest"]], y), {"a": 1, "rest": [1, 1]}, data={"y": clean}
    )
    reports = []
    solution = solver.solve(problem, progress=reports.append)
    assert_allclose([solution["a"], *solution["rest"]], [3, 1.3, 0.5])
    assert [report.iteration for report in reports] == list(range(solution.iterations + 1))
    assert reports[0].cost == pytest.approx(np.sum(decay([1, 1, 1]) ** 2))


def test_gauss_newton_takes_whole_steps(solver):
    reports = []
    problem = lf.NonlinearProblem("a**2 - 2", {"a": 0.1})
    solution = solver.solve(problem, method="gauss-newton", progress=reports.append)
    assert reports[1].x == pytest.approx((0.1 + 2 / 0.1) / 2)
    assert (solution.method, solution["a"]) == ("gauss-newton", pytest.approx(2**0.5))
    diverging = lf.NonlinearProblem("arctan(a)", {"a": 2})
    assert not failure(solver, diverging, method="gauss-newton").status.ok
    assert abs(solver.solve(diverging)["a"]) < 1e-12


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_robust_losses_agree_with_scipy(solver, loss):
    y = (
        clean
        + 0.02 * np.random.default_rng(0).standard_normal(t.size)
        + 4 * (np.arange(40) % 9 == 4)
    )
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    expected = least_squares(decay, [2, 1, 1], loss=loss, f_scale=0.05, args=(y,), **tight)
    start, data = {"a": 2, "k": 1, "c": 1}, {"t": t, "y": y}
    solution = solver.solve(
        lf.NonlinearProblem(DECAY, start, data=data, loss=loss, loss_scale=0.05)
    )
    assert_allclose(solution.x, expected.x, rtol=1e-6)
    assert solution.costs["fit"] == pytest.approx(2 * expected.cost)


@pytest.mark.parametrize("size", [30, 300])
@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_cauchy_loss_does_not_throw_unknowns_into_saturation(local, size, seed):
    A = sp.diags_array([0.3, 1, 0.3], offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    x = 0.5 * np.random.default_rng(seed).standard_normal(size)
    y = np.tanh(A @ x)
    problem = lf.NonlinearProblem(
        lambda p: np.tanh(A @ p) - y, 0 * x, sparsity=A, loss="cauchy", loss_scale=0.1
    )
    assert_allclose(local.solve(problem, max_iterations=20).x, x, atol=1e-9)


@pytest.mark.parametrize("kind", ["smooth", "noisy", "stepped"])
def test_a_sampled_model_sees_through_roughness(solver, kind):
    noise = np.random.default_rng(1)
    residual, within = {
        "smooth": (decay, 1e-7),
        "noisy": (lambda p: decay(p) + 0.01 * noise.standard_normal(t.size), 0.01),
        "stepped": (lambda p: np.round(decay(p) / 0.02) * 0.02, 0.01),
    }[kind]
    solution = solver.solve(lf.NonlinearProblem(residual, [1, 2, 0]), linearisation="sampled")
    assert_allclose(solution.x, [3, 1.3, 0.5], atol=within)


def test_multistart_counts_the_starts_that_reach_each_minimum(solver):
    problem = lf.NonlinearProblem("a**2 - 4, (a - 2) / 2", {"a": -3}, region=(-4, 4))
    solution = solver.solve(problem, starts=12, seed=3)
    assert solution.status is lf.Status.LOCAL_MINIMUM
    assert solution["a"] == pytest.approx(2)
    # The other root of the cost's slope, 4a(a + 2) + 1/2.
    assert_allclose([m.x[0] for m in solution.minima], [2, -1 - 0.875**0.5], rtol=1e-7)
    assert sum(m.starts for m in solution.minima) == 12
    again = solver.solve(problem, starts=12, seed=3)
    assert [m.starts for m in again.minima] == [m.starts for m in solution.minima]


def test_multistart_passes_over_starts_outside_the_model(solver):
    problem = lf.NonlinearProblem("log(a) - 1", {"a": -1}, region=(-5, 5))
    (minimum,) = solver.solve(problem, starts=8).minima
    assert minimum.x == pytest.approx(np.e)
    assert 0 < minimum.starts < 8


@pytest.mark.parametrize("origin", [0.0, 5e6])
def test_beacons(solver, origin):
    positions = origin + np.random.default_rng(2).uniform(-5, 5, (10, 3))
    truth = origin + np.array([1.0, -2, 3])
    ranges = np.linalg.norm(positions - truth, axis=1)
    ranges[4] = np.nan
    for start in None, positions[0]:
        found = solver.solve(lf.models.beacons(positions, ranges, start))["position"]
        assert_allclose(found, truth, rtol=0, atol=1e-7)


def test_beacons_in_a_line_have_two_minima(local):
    positions = np.array([[0.0, 0], [1, 0], [3, 0]])
    problem = lf.models.beacons(positions, np.linalg.norm(positions - [2, 1.5], axis=1))
    assert_allclose(abs(local.solve(problem).x), [2, 1.5])
    assert_allclose(sorted(m.x[1] for m in local.solve(problem, starts=8).minima), [-1.5, 1.5])


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"residual": 3}, {}, "formula or a callable"),
        ({"residual": "a"}, {}, "start as a dict"),
        ({"start": [1, np.nan, 1]}, {}, "start holds NaN"),
        ({"loss": "soft"}, {}, "Unknown loss"),
        ({"bounds": ({"q": 0}, None)}, {}, "not a parameter"),
        ({"terms": {"fit": lf.Term(np.eye(3))}}, {}, "another name"),
        ({"jacobian": lambda p: np.ones((3, 40))}, {}, r"Jacobian has shape \(3, 40\)"),
        ({"sparsity": np.ones((5, 3))}, {}, "5 rows for 40"),
        ({"residual": lambda p: None}, {}, "returned None"),
        ({"residual": lambda p: []}, {}, "empty"),
        ({"residual": lambda p: np.emath.sqrt(p) + 3}, {}, "turns complex"),
        ({"residual": lambda p: p[: 2 + (p[0] == 1)]}, {}, "changes its length"),
        ({}, {"method": "cholesky"}, "Unknown method"),
        ({}, {"linearisation": "guess"}, "Unknown linearisation"),
        ({}, {"weights": {"fit": 0}}, "nothing nonlinear"),
    ],
)
def test_bad_input_names_its_cause(solver, fields, options, cause):
    with pytest.raises(lf.ProblemError, match=cause):
        problem = lf.NonlinearProblem(**{"residual": decay, "start": [1, 1, 1]} | fields)
        solver.solve(problem, **options)


def test_a_small_fit_loads_no_compiler():
    script = (
        "import sys, lsqfront as lf;"
        "lf.local().solve(lf.models.beacons([[0, 0], [1, 0], [0, 1]], [1, 1, 1]));"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
