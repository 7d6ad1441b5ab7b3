"""Rules and automatic sweeps with losses, against known truths and closed forms."""

import math

import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize

import lsqfront as lf
from benchmarks.loss_truths import image, lasso, series
from benchmarks.truths import Trial, gaussian_blur, photograph
from lsqfront_server.engine.session.choice import tiles


def best_error(trial, around, decades=1.0):
    weights = around * np.logspace(-decades, decades, 13)
    return min(
        trial.error(point.x) for point in lf.local().sweep(trial.problem, trial.term, weights)
    )


def soft_threshold(b):
    """Its minimiser at weight λ is b, moved towards 0 by λ/2."""
    identity = lf.ops.Identity(len(b))
    return lf.Problem({"fit": lf.Term(identity, b), "size": lf.Term(identity, loss="l1")})


def polygon(seed):
    rng = np.random.default_rng(seed)
    A, b = rng.standard_normal((12, 4)), rng.standard_normal(12)
    terms = {"fit": lf.Term(A, b, loss="l1"), "size": lf.Term(np.eye(4), loss="l1")}
    return lf.Problem(terms), A, b


def least_misfit(A, b, size):
    """The least ‖Ax − b‖₁ with ‖x‖₁ at most `size`, by HiGHS."""
    rows, columns = A.shape
    is_residual = np.r_[np.zeros(2 * columns), np.ones(2 * rows)]
    split = np.hstack([A, -A, np.eye(rows), -np.eye(rows)])
    return scipy.optimize.linprog(is_residual, [1 - is_residual], [size], split, b).fun


TRIALS = {
    "steps": lambda rng: series(rng, "blocks", 1500, 0.3, 1),
    "correlated": lambda rng: series(rng, "blocks", 1500, 0.2, 1, 0.6),
    "kinks": lambda rng: series(rng, "kinks", 600, 0.1, 2),
    "outliers": lambda rng: series(rng, "staircase", 400, 0.1, 1, 0, 0.1, loss="l1"),
    "wide lasso": lambda rng: lasso(rng, 150, 500, 10, 0.2),
    "photograph": lambda rng: image(rng, "camera", 0.08, side=96),
    "blur": lambda rng: image(rng, "camera", 0.02, 1, 1.2, side=72),
}


@pytest.mark.parametrize("name", TRIALS)
def test_auto_is_near_the_best_weight(name):
    trial = TRIALS[name](np.random.default_rng(0))
    for rule in lf.Auto(), lf.Auto(trial.sigma):
        chosen = lf.local().choose(trial.problem, trial.term, rule)
        assert trial.error(chosen.x) <= 1.2 * best_error(trial, chosen.weights[trial.term], 0.8)
        assert chosen.score == pytest.approx(trial.sigma, rel=0.4)


def photons(rng):
    truth = 300 * photograph("camera", 512)[100:260, 180:340]
    return truth, lf.models.restore_image(rng.poisson(truth), penalty="tv")


def low_counts(rng):
    truth = np.repeat([0.1, 0.6, 0.35, 0.85], 100)
    return truth, lf.models.smooth(rng.poisson(truth), 1, penalty="l1")


def fading_noise(rng):
    truth, psf = photograph("camera", 96), gaussian_blur(2)
    noise = scipy.ndimage.gaussian_filter(rng.normal(0, 0.02, truth.shape), 0.6)
    seen = scipy.ndimage.convolve(truth, psf) + noise
    return truth, lf.models.restore_image(seen, psf=psf, penalty="tv")


def uneven_growth(rng):
    ages = np.sort(rng.uniform(0, 100, 300))
    seen, truth = rng.normal(np.log1p(ages), 0.3), np.log1p(ages)
    return truth, lf.models.smooth(seen, positions=ages, monotone="increasing", penalty="l1")


@pytest.mark.parametrize("make", [photons, low_counts, fading_noise, uneven_growth])
def test_auto_is_near_the_best_weight_on_awkward_data(make):
    truth, problem = make(np.random.default_rng(0))
    trial, chosen = (
        Trial("", "", problem, truth, 0),
        lf.local().choose(problem, "smooth", lf.Auto()),
    )
    assert trial.error(chosen.x) <= 1.2 * best_error(trial, chosen.weights["smooth"], 1.2)


def test_a_blur_with_no_noise_is_undone_without_a_long_search():
    truth, psf = photograph("camera", 64), gaussian_blur(1.5)
    blurred = scipy.ndimage.convolve(truth, psf)
    problem = lf.models.restore_image(blurred, psf=psf, penalty="tv")
    chosen = lf.local().choose(problem, "smooth", lf.Auto(), max_iterations=500)
    assert np.std(chosen.x - truth) < 0.5 * np.std(blurred - truth)


def test_a_budget_may_be_a_numpy_number():
    b = np.arange(1.0, 6)
    chosen = lf.local().choose(soft_threshold(b), "size", lf.Budget("size", b.sum() - 2.5))
    np.testing.assert_allclose(chosen.x, b - 0.5, atol=1e-5)


def test_auto_never_lets_x_follow_lone_outliers():
    trial = image(
        np.random.default_rng([1, 36]), "astronaut", 0.05, 1, None, 0.03, 96, loss="huber"
    )
    chosen = lf.local().choose(trial.problem, "smooth", lf.Auto())
    before = np.abs(trial.problem.terms["fit"].b - trial.truth.ravel())
    assert np.sum(np.abs(chosen.x - trial.truth) > 0.4) < 0.1 * np.sum(before > 0.4)


def test_auto_is_the_same_in_any_units():
    y = series(np.random.default_rng(1), "staircase", 300, 0.2, 1).problem.terms["fit"].b
    plain, scaled = (
        lf.local().choose(lf.models.smooth(each, 1, penalty="l1"), "smooth", lf.Auto())
        for each in (y, 1e7 * y + 1e9)
    )
    assert scaled.weights["smooth"] == pytest.approx(1e7 * plain.weights["smooth"], rel=0.02)


def test_each_column_gets_the_weight_for_its_own_noise():
    rng = np.random.default_rng(2)
    y = np.repeat(rng.standard_normal((8, 1)), 40, axis=0) + rng.normal(0, [0.01, 0.5], (320, 2))
    problem = lf.models.smooth(y, 1, penalty="l1")
    chosen = lf.local().choose(problem, "smooth", lf.Auto(per_column=True))
    assert 15 < chosen.column_weights[1] / chosen.column_weights[0] < 150
    for column, weight in enumerate(chosen.column_weights):
        alone = lf.local().solve(problem.with_data({"fit": y[:, column]}), {"smooth": weight})
        np.testing.assert_allclose(chosen.x[:, column], alone.x, atol=1e-4)


@pytest.mark.parametrize("y", [np.ones(50), np.repeat([0.0, 3.0, 1.0], 30)], ids=["flat", "steps"])
@pytest.mark.parametrize("sigma", [None, 0])
def test_data_without_noise_are_left_alone(y, sigma):
    chosen = lf.local().choose(lf.models.smooth(y, 1, penalty="l1"), "smooth", lf.Auto(sigma))
    np.testing.assert_allclose(chosen.x, y, atol=1e-3)


@pytest.mark.parametrize("name", ["camera", "astronaut in colour"])
def test_tiles_stand_for_a_large_picture(name, monkeypatch):
    trial = image(np.random.default_rng(3), name, 0.1, side=120)
    whole = lf.local().choose(trial.problem, "smooth", lf.Auto())
    monkeypatch.setattr(tiles, "TILE_CELLS", 30**2)
    monkeypatch.setattr(tiles, "TILES", 4)
    by_tiles = lf.local().choose(trial.problem, "smooth", lf.Auto())
    assert 1e-6 < abs(math.log(by_tiles.weights["smooth"] / whole.weights["smooth"])) < 0.3


def test_gcv_counts_a_lassos_degrees_of_freedom():
    """Those are its nonzero coefficients (Zou, Hastie and Tibshirani, Ann. Statist. 35, 2007)."""
    trial = lasso(np.random.default_rng(4), 300, 200, 30, 0.3)
    chosen = lf.local().choose(trial.problem, "size", lf.GCV())
    exact = 300 * chosen.costs["fit"] / (300 - np.count_nonzero(chosen.x)) ** 2
    assert chosen.score == pytest.approx(exact, rel=0.08)


@pytest.mark.parametrize(
    ("loss", "rule", "advice"),
    [("huber", lf.GCV(), "use Auto"), ("max", lf.Discrepancy(1), "Budget")],
)
def test_a_rule_with_no_meaning_for_the_fit_refuses(loss, rule, advice):
    with pytest.raises(lf.ProblemError, match=advice):
        lf.local().choose(lf.models.smooth(np.arange(9.0) ** 2, loss=loss), "smooth", rule)


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_on_an_edge_of_the_front_is_spent_in_full(seed):
    problem, A, b = polygon(seed)
    size = 0.45 * lf.local().solve(problem, {"size": 1e-6}).costs["size"]
    misfit = least_misfit(A, b, size)
    for rule in lf.Budget("size", size), lf.Budget("fit", misfit):
        x = lf.local().choose(problem, "size", rule).x
        found = {"size": np.abs(x).sum(), "fit": np.abs(A @ x - b).sum()}
        assert found == pytest.approx({"size": size, "fit": misfit}, rel=1e-6)
        assert found[rule.term] <= rule.at_most * (1 + 1e-11)


def test_budgets_beyond_the_ends():
    problem, A, b = polygon(0)
    assert np.abs(lf.local().choose(problem, "size", lf.Budget("size", 0)).x).max() < 1e-9
    assert np.abs(lf.local().choose(problem, "size", lf.Budget("fit", 1e3)).x).max() < 1e-9
    with pytest.raises(lf.SolveError, match=f"runs from {least_misfit(A, b, 1e3):.4g}"[:-1]):
        lf.local().choose(problem, "size", lf.Budget("fit", 0.1))


def test_discrepancy_of_a_squared_fit():
    b = np.random.default_rng(5).standard_normal(200)
    chosen = lf.local().choose(soft_threshold(b), "size", lf.Discrepancy(0.5))
    exact = scipy.optimize.brentq(lambda w: np.mean(np.minimum(abs(b), w / 2) ** 2) - 0.25, 0, 9)
    assert chosen.weights["size"] == pytest.approx(exact, rel=1e-4)
    assert chosen.score == pytest.approx(50, rel=1e-6)


def test_discrepancy_by_a_first_order_method():
    trial = image(np.random.default_rng(6), "camera", 0.1, side=96)
    chosen = lf.local().choose(trial.problem, "smooth", lf.Discrepancy(0.1), method="splitting")
    misfit = chosen.x.ravel() - trial.problem.terms["fit"].b
    assert np.mean(misfit**2) == pytest.approx(0.01, rel=2e-3)


@pytest.mark.parametrize("loss", ["l1", "huber"])
def test_discrepancy_of_a_robust_fit_passes_over_outliers(loss):
    trial = series(np.random.default_rng(7), "staircase", 500, 0.1, 1, 0, 0.1, loss=loss)
    chosen = lf.local().choose(trial.problem, "smooth", lf.Discrepancy(0.1))
    misfits = np.abs(chosen.x - trial.problem.terms["fit"].b)
    assert np.quantile(misfits[misfits < 0.35], 0.7) == pytest.approx(0.10364, rel=0.1)
    assert np.percentile(np.abs(chosen.x - trial.truth), 95) < 0.15


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_an_automatic_sweep_spans_the_front_and_ends_with_it(unit):
    b = unit * np.random.default_rng(8).standard_normal(60)
    front = lf.local().sweep(soft_threshold(b), "size").front()
    weights, sizes = front.weights["size"], front.costs["size"] / np.abs(b).sum()
    assert (weights[0], weights[-1]) == (0, math.inf)
    assert np.abs(np.diff(sizes)).max() < 0.07
    assert np.count_nonzero(weights > 2 * np.abs(b).max()) <= 7
    assert front.knee.weights["size"] == pytest.approx(b @ b / np.abs(b).sum(), rel=1e-6)


def test_a_dropped_loss_takes_nothing_from_an_earlier_solve():
    (problem, A, b), solver = polygon(1), lf.local()
    solver.solve(problem, {"size": 10})
    assert solver.solve(problem, {"size": 0}).costs["fit"] == pytest.approx(least_misfit(A, b, 99))


def test_the_knee_of_a_polygon_is_its_farthest_vertex():
    problem, A, b = polygon(1)
    front = lf.local().sweep(problem, "size").front()
    largest = front.costs["size"][0]
    slope = (np.abs(b).sum() - least_misfit(A, b, largest)) / largest
    least = min(least_misfit(A, b, size) + slope * size for size in np.linspace(0, largest, 30))
    for knee in front.knee, lf.local().choose(problem, "size", lf.Knee()):
        assert knee.costs["fit"] + slope * knee.costs["size"] <= least + 1e-6


def test_the_knee_of_noisy_steps_is_where_the_noise_is_gone():
    trial = series(np.random.default_rng(9), "staircase", 500, 0.2, 1)
    knee = lf.local().choose(trial.problem, "smooth", lf.Knee())
    assert "corner of the L" in knee.message
    assert trial.error(knee.x) < 1.5 * best_error(trial, knee.weights["smooth"])


@pytest.mark.parametrize("loss", ["squared", "l1"])
def test_a_limit_on_thrust_makes_no_corner_at_the_end_of_the_front(loss):
    times, places = [20, 45, 75], [[3, -2], [-4, 1], [2, 5]]
    for most in 0.005, 0.01, 0.02:
        problem = lf.models.hovercraft(times, places, exact=False, max_thrust=most, loss=loss)
        for term in "fuel", "miss":
            front = lf.local().sweep(problem, term).front()
            assert front.costs["fuel"].min() < 1e-3 * front.costs["fuel"].max()
            assert front.knee.costs["fuel"] < 0.7 * front.costs["fuel"].max()


@pytest.mark.parametrize("loss", ["squared", "l1"])
def test_a_search_that_is_cut_short_gives_an_answer_for_the_given_data(loss):
    trial = series(np.random.default_rng(10), "kinks", 500, 0.1, 2, loss=loss)
    with pytest.raises(lf.SolveError, match="cut short") as failure:
        lf.local().choose(trial.problem, "smooth", lf.Auto(), max_iterations=2)
    stopped = failure.value.solution
    misfits = np.abs(stopped.x - trial.problem.terms["fit"].b)
    assert stopped.status is lf.Status.LIMIT
    assert stopped.costs["fit"] == pytest.approx(np.sum(misfits ** (1 if loss == "l1" else 2)))


def test_weights_that_a_rule_did_not_need_are_not_called_out_of_reach():
    messages = []
    for seed in range(4):
        y = np.random.default_rng(seed).normal(np.floor(np.linspace(0, 3.99, 5000)), 0.3)
        problem = lf.models.smooth(y, monotone="increasing")
        messages.append(lf.local().choose(problem, "smooth", lf.Auto()).message)
    assert any("levelled off" in message for message in messages)
    assert not any("out of reach" in message for message in messages)
