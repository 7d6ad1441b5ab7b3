import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import lsq_linear

import lsqfront as lf
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.banded.method import Banded


def exact_smooth(y, weights, stiffness, order, positions=None):
    """Gaussian elimination of the normal equations with 150 digits, from Lagrange's formula."""
    size = len(y)
    with localcontext(prec=150):
        t = [Decimal(float(v)) for v in (range(size) if positions is None else positions)]
        stiffness = Decimal(min(max(stiffness, 1e-60), 1e70))
        upper = [{i: Decimal(float(weight))} for i, weight in enumerate(weights)]
        x = [row[i] * Decimal(float(y[i])) for i, row in enumerate(upper)]
        for first in range(size - order):
            span = range(first, first + order + 1)
            row = {
                j: math.factorial(order) / math.prod(t[j] - t[k] for k in span if k != j)
                for j in span
            }
            for i in span:
                for j in range(i, span.stop):
                    upper[i][j] = upper[i].get(j, 0) + stiffness * row[i] * row[j]
        for i, row in enumerate(upper):
            for j in range(i + 1, i + len(row)):
                x[j] -= row[j] / row[i] * x[i]
                for k in range(j, i + len(row)):
                    upper[j][k] -= row[j] / row[i] * row[k]
        for i, row in reversed(list(enumerate(upper))):
            x[i] = (x[i] - sum(entry * x[j] for j, entry in row.items() if j > i)) / row[i]
    return np.array(x, float)


def relative_error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("even", [True, False])
def test_differences_agree_with_their_matrix_and_adjoint(order, even):
    rng = np.random.default_rng(order)
    t = np.arange(12.0) if even else np.cumsum(rng.uniform(0.5, 2, 12))
    operator = lf.ops.Differences(12, order, None if even else t)
    matrix, x, y = operator.to_sparse(), rng.normal(size=12), rng.normal(size=12 - order)
    assert_allclose(operator.apply(x), matrix @ x, atol=1e-11)
    assert_allclose(operator.adjoint(y), matrix.T @ y, atol=1e-11)
    assert_allclose(operator.apply(t**order + t ** (order - 1)), math.factorial(order), rtol=1e-8)


def test_hodrick_prescott_trend(solver, data):
    table = np.loadtxt(data / "hp_filter" / "employment.csv", delimiter=",")
    y = 100 * np.log(table[:, 1])
    trend = solver.solve(lf.models.smooth(y), {"smooth": 1600}).x
    assert_allclose(trend, y - table[:, 4], rtol=0, atol=1e-8)


def test_moving_average_residual(solver, data):
    u, y = np.loadtxt(data / "moving_average" / "uy_data.csv", delimiter=",").T
    solution = solver.solve(lf.models.moving_average(u, y, 3))
    predicted = lf.models.moving_average_output(u, solution.x)
    assert math.sqrt(solution.costs["fit"]) == pytest.approx(2.488312734522067, rel=1e-13)
    assert np.linalg.norm(predicted - y) == pytest.approx(2.488312734522067, rel=1e-13)


def test_moving_average_skips_gaps_and_zeroes_taps_that_nothing_reaches(local):
    problem = lf.models.moving_average([1, 2, 0, 1], [3, 5, np.nan, 3], window=2)
    assert_allclose(local.solve(problem).x, [3, -1])
    problem = lf.models.moving_average([1, 2], [3, 5], window=4)
    assert_allclose(local.solve(problem).x, [3, -1, 0, 0], atol=1e-14)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("gaps", ["scattered", "middle", "ends"])
@pytest.mark.parametrize("even", [True, False])
def test_every_weight_is_right_and_its_error_honest(local, order, gaps, even):
    rng, size = np.random.default_rng(order), 600
    y = 50 + 5 * np.sin(np.arange(size) / 70) + rng.normal(size=size)
    inside = np.abs(np.arange(size) - size / 2) < size / 4
    known = {"scattered": rng.random(size) < 0.2, "middle": ~inside, "ends": inside}[gaps]
    positions = None if even else np.cumsum(rng.exponential(size=size))
    weights = np.ones(size) if even else 10 ** rng.uniform(-3, 3, size)
    problem = lf.models.smooth(np.where(known, y, np.nan), order, weights, positions)
    swept = [0, 1e-16, 1e-3, 1e4, 1e10, 1e16, np.inf]
    front = list(local.sweep(problem, "smooth", swept, method="banded"))
    assert len(front) == len(swept)
    for point in front:
        expected = exact_smooth(y, weights * known, point.weights["smooth"], order, positions)
        assert point.status is lf.Status.SOLVED
        assert relative_error(point.x, expected) <= 3 * point.error
        roughness = np.sum(problem.terms["smooth"].A.apply(expected) ** 2)
        assert point.costs["smooth"] == pytest.approx(roughness, rel=1e-6, abs=1e-15)
        misfit = np.sum(weights * known * (expected - y) ** 2)
        assert point.costs["fit"] == pytest.approx(misfit, rel=1e-6, abs=1e-15)


@pytest.mark.parametrize("weight", [1e14, 1e16, np.inf])
@pytest.mark.parametrize("size", [50, 1_000_000])
def test_a_line_survives_any_weight_and_gap(local, weight, size):
    line = 3 + 0.5 * np.arange(size)
    y = np.ma.masked_inside(line, size / 8, size / 4)
    x = local.solve(lf.models.smooth(y), {"smooth": weight}).x
    assert relative_error(x, line) < 1e-10


def test_an_infinite_weight_fits_a_polynomial(solver):
    t = np.linspace(-1, 1, 100_000)
    y = np.exp(t) + np.random.default_rng(0).normal(size=t.size)
    x = solver.solve(lf.models.smooth(y, order=3), {"smooth": np.inf}).x
    assert relative_error(x, np.polyval(np.polyfit(t, y, 2), t)) < 1e-9


def test_a_further_identity_term_shrinks_the_curve(local):
    y = np.random.default_rng(1).normal(size=300)
    problem = lf.models.smooth(y).extended({"size": lf.Term(lf.ops.Identity(300), weight=3)})
    solution = local.solve(problem, {"smooth": 20}, method="banded")
    expected = exact_smooth(y / 4, np.full(300, 4), 20, 2)
    assert relative_error(solution.x, expected) < 1e-13
    assert solution.costs["size"] == pytest.approx(expected @ expected)


@pytest.mark.parametrize("weight", [10, 1e16])
def test_a_target_for_the_differences_shifts_the_curve(local, weight):
    y, shift = np.random.default_rng(2).integers(-99, 99, (2, 300))
    bends = lf.Term(lf.ops.Differences(300, 3), np.diff(shift, 3))
    problem = lf.models.smooth(y, order=3).extended({"smooth": bends})
    x = local.solve(problem, {"smooth": weight}, method="banded").x
    assert relative_error(x, shift + exact_smooth(y - shift, np.ones(300), weight, 3)) < 1e-8


@pytest.mark.parametrize(
    ("y", "weight", "expected"),
    [
        ([np.nan, 6, np.nan], 1, [6, 6, 6]),  # Of all lines through one point, the smallest.
        ([1, np.nan, 5], 0, [1, 0, 5]),  # A solve drops a term of weight 0.
        ([4, 7], 1, [4, 7]),  # Too short to have a second difference.
    ],
)
def test_undetermined_samples_take_the_least_norm(local, y, weight, expected):
    assert_allclose(local.solve(lf.models.smooth(y), {"smooth": weight}).x, expected, atol=1e-12)


@pytest.mark.parametrize("weight", [1e-30, 1e-15, 1.0, 1e6, np.inf])
def test_degrees_of_freedom_match_the_spectrum(weight):
    differences = lf.ops.Differences(40, 2)
    model = Model(
        40, (WeightedOperator("fit", lf.ops.Identity(40)), WeightedOperator("smooth", differences))
    )
    squares = np.linalg.svd(np.diff(np.eye(40), 2, axis=0), compute_uv=False) ** 2
    expected = np.sum(squares / (squares + 1 / weight))
    freedom = Banded(model).at(Weights((1.0, weight))).residual_dof(0)
    assert freedom == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lf.models.smooth([np.nan, np.nan]), "every one is a gap"),
        (lambda: lf.models.smooth([1, np.inf, 2]), "inf at index 1"),
        (lambda: lf.models.smooth([1, 2, 3], order=0), "at least 1"),
        (lambda: lf.models.smooth([1, 2, 3], order=10**6), "the limit is 32"),
        (lambda: lf.ops.Differences(3, positions=[0, 1, 1]), "entry 2 does not"),
        (lambda: lf.models.smooth([1, 2, 3], positions=[0, 1]), "2 entries for 3"),
        (lambda: lf.models.smooth([1, 2, 3], sample_weights=[1, -1, 1]), "negative"),
        (lambda: lf.models.moving_average([1, 2], [1, 2, 3], 1), "u has 2 samples"),
        (lambda: lf.models.moving_average([1, 2], [1, 2], 10**12), "above the limit"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(lf.ProblemError, match=message):
        build()


@pytest.mark.parametrize(("size", "window"), [(50, 1), (50, 7), (5, 9), (700, 300)])
def test_lags_agree_with_their_toeplitz_matrix(size, window):
    rng = np.random.default_rng(window)
    u, x, y, weights = rng.normal(size=size), rng.normal(size=window), *rng.random((2, size))
    lags, matrix = lf.ops.Lags(u, window), toeplitz(u, np.zeros(window))
    assert_allclose(lags.to_sparse().toarray(), matrix)
    assert_allclose(lags @ x, matrix @ x, atol=1e-11)
    assert_allclose(lags.adjoint(y), matrix.T @ y, atol=1e-11)
    assert_allclose(lags.gram(), matrix.T @ matrix, atol=1e-11)
    assert_allclose(lags.gram(weights), (matrix.T * weights) @ matrix, atol=1e-11)


@pytest.mark.parametrize(("blur", "method"), [(0.1, "toeplitz"), (0.8, "toeplitz"), (3, "dense")])
def test_a_long_filter_is_recovered_from_white_and_smooth_inputs(solver, blur, method):
    rng = np.random.default_rng(0)
    u = np.round(2**24 * gaussian_filter1d(np.pad(rng.normal(size=1500), 250), blur, truncate=9))
    taps = rng.integers(-99, 99, 220)
    y = np.convolve(u, taps)[: u.size]  # Whole numbers, so the taps are the exact answer.
    y[[5, 600, 601]] = np.nan
    solution = solver.solve(lf.models.moving_average(u, y, taps.size))
    assert (solution.method == "toeplitz") == (method == "toeplitz")
    assert relative_error(solution.x, taps) <= solution.error


def test_a_filter_sweep_agrees_with_the_singular_values(local):
    u, y = np.random.default_rng(1).normal(size=(2, 3000))
    U, s, Vt = np.linalg.svd(toeplitz(u, np.zeros(50)), full_matrices=False)
    for point in local.sweep(lf.models.moving_average(u, y, 50), "size", [0, 1, 1e4, 1e16]):
        expected = Vt.T @ (s / (s**2 + point.weights["size"]) * (U.T @ y))
        assert relative_error(point.x, expected) < 1e-11


@pytest.mark.parametrize("even", [True, False])
def test_many_series_at_once(local, even):
    rng = np.random.default_rng(3)
    y, weights = rng.normal(size=(300, 12)), rng.uniform(1, 5, 300)
    positions = None if even else np.cumsum(rng.uniform(0.5, 2, 300))
    solution = local.solve(lf.models.smooth(y, 3, weights, positions), {"fit": 2, "smooth": 100})
    assert solution.method == "banded"
    assert (
        relative_error(solution.x[:, 7], exact_smooth(y[:, 7], weights, 50, 3, positions)) < 1e-11
    )


@pytest.mark.parametrize("window", [100, 260])
def test_an_input_that_only_missing_outputs_see_changes_nothing(local, window):
    u, y = np.random.default_rng(window).normal(size=(2, 1500))
    u[700], y[700 : 700 + window] = 1e30, np.nan
    A, b = toeplitz(u, np.zeros(window))[~np.isnan(y)], y[~np.isnan(y)]
    assert_allclose(lf.ops.Lags(u, window).gram(~np.isnan(y)), A.T @ A, atol=1e-10)
    problem = lf.models.moving_average(u, y, window)
    for bounds in (-np.inf, np.inf), (-0.01, 0.01):
        expected = lsq_linear(A, b, bounds, method="bvls")
        solution = local.solve(problem.extended(bounds=bounds))
        assert relative_error(solution.x, expected.x) < 1e-10
        assert solution.costs["fit"] == pytest.approx(2 * expected.cost, rel=1e-10)


def shuffled_series(size, distinct):
    rng = np.random.default_rng(size)
    places = np.cumsum(rng.uniform(0.5, 2, distinct))
    index = rng.permutation(np.arange(size) % distinct)
    y = np.sin(places[index] / 9) + rng.normal(scale=0.2, size=size)
    y[::7] = np.nan
    return y, rng.uniform(0.5, 2, size), places, index


def dense_smooth(y, weights, stiffness, places, index):
    """By `lstsq`, with one unknown for each position. Also gives the two costs."""
    slopes = np.diff(np.eye(len(places)), axis=0) / np.diff(places)[:, None]
    bends = 2 * np.diff(slopes, axis=0) / (places[2:] - places[:-2])[:, None]
    roots = np.sqrt(weights * ~np.isnan(y))
    stacked = np.vstack([roots[:, None] * np.eye(len(places))[index], stiffness**0.5 * bends])
    z = np.linalg.lstsq(stacked, np.pad(roots * np.nan_to_num(y), (0, len(bends))))[0]
    costs = {"fit": np.nansum(weights * (z[index] - y) ** 2), "smooth": np.sum((bends @ z) ** 2)}
    return z[index], costs


@pytest.mark.parametrize("distinct", [300, 299, 40])
def test_positions_may_be_in_any_order_and_repeat(solver, distinct):
    y, weights, places, index = shuffled_series(300, distinct)
    problem = lf.models.smooth(y, 2, weights, places[index])
    for point in solver.sweep(problem, "smooth", [0.1, 30, 1e4]):
        x, costs = dense_smooth(y, weights, point.weights["smooth"], places, index)
        assert_allclose(point.x, x, atol=1e-8)
        assert dict(point.costs) == pytest.approx(costs, rel=1e-7)
        assert point.method == ("banded" if distinct > 200 else "dense")
    budget = lf.Budget("fit", dense_smooth(y, weights, 30, places, index)[1]["fit"])
    assert solver.choose(problem, "smooth", budget).weights["smooth"] == pytest.approx(30, 0.05)


def test_a_shuffled_series_is_extended_in_its_own_order(solver):
    y, weights, places, index = shuffled_series(60, 25)
    problem = lf.models.smooth(y, 2, weights, places[index])
    pinned = problem.extended(constraints={"pin": lf.Equality(np.eye(60)[[1]], 5)})
    weights[1], y[1] = 1e12, 5
    x = dense_smooth(y, weights, 3, places, index)[0]
    assert_allclose(solver.solve(pinned, {"smooth": 3}).x, x, atol=1e-6)


def test_the_order_of_the_samples_does_not_sway_the_choice(solver):
    y, _, places, index = shuffled_series(400, 400)
    chosen, in_order = (
        solver.choose(lf.models.smooth(y[rows], positions=places[index][rows]), "smooth", lf.Auto())
        for rows in (slice(None), np.argsort(index))
    )
    assert_allclose(chosen.x, in_order.x[index], atol=1e-6)


def test_dates_as_positions_count_in_their_typical_step(solver):
    y = np.random.default_rng(0).normal(size=40)
    quarters = np.arange("2000-01", "2010-01", 3, dtype="M8[M]").astype("M8[ns]")
    x = solver.solve(lf.models.smooth(y, positions=quarters), {"smooth": 1600}).x
    assert_allclose(x, dense_smooth(y, np.ones(40), 1600, np.arange(40), np.arange(40))[0])
