"""Automatic sweeps and choices stay in the useful range, and end."""

import itertools
import time
from dataclasses import replace

import numpy as np
import pytest

import lsqfront as lf
from benchmarks import truths
from lsqfront_server.engine.session.job import Job

RULES = [lf.Auto(), lf.GCV(), lf.Knee(), lf.Discrepancy(0.01)]
SOME = [0.1, 1, 10, np.inf]


def blurred(width=2, side=200):
    return truths.restoration(np.random.default_rng(0), "camera", 0.01, 1, width, side).problem


@pytest.mark.parametrize("width", [1.5, 3])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_choice_for_a_blur_never_leaves_the_cosine_transform(local, width, rule):
    reports = []
    chosen = local.choose(blurred(width), "smooth", rule, progress=reports.append)
    assert {report.stage for report in reports} == {"dct", "scanning weights"}
    assert 1e-3 < chosen.weights["smooth"] < 0.3


def test_a_sweep_of_a_blur_says_where_it_stops_and_why(solver):
    front = solver.sweep(blurred(), "smooth").front()
    assert {(point.status, point.method) for point in front.points} == {(lf.Status.SOLVED, "dct")}
    lowest = front.points[0]
    assert 1e-8 < lowest.weights["smooth"] < 1e-4
    assert f"below {lowest.weights['smooth']:.3g} are left out" in lowest.message
    assert lowest.message in front.summary()
    assert 40 <= len(front) <= 55


def test_a_level_that_no_weight_reaches_is_refused(local):
    with pytest.raises(lf.SolveError, match=r"INFEASIBLE: No weight within reach .* left out"):
        local.choose(blurred(), "smooth", lf.Discrepancy(1e-4))


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_a_scan_of_few_views_has_a_whole_front_and_a_choice(local, bounds):
    trial = truths.scan(np.random.default_rng(0), "shepp_logan_phantom", 28, 10, 0.01)
    problem = trial.problem.extended(bounds=bounds)
    points = list(local.sweep(problem, "smooth"))
    assert all(point.status.ok for point in points)
    chosen = local.choose(problem, "smooth", lf.GCV())
    assert trial.error(chosen.x) < 1.15 * min(trial.error(point.x) for point in points)


def test_no_far_point_is_given_longer_than_all_before_it(local, monkeypatch):
    """On a clock where each decade down takes ten times as long."""
    now, calls, solve = [0.0], [], Job.solve

    def slow(job, point=(), needs_x=True, seconds=np.inf):
        needed = 10 / max(point[0], 1e-9) if point[0] < 1 else 10
        calls.append((point[0], now[0], min(needed, seconds)))
        solution = solve(job, point, needs_x) if needed <= seconds else job.unsolved(point)
        now[0] += calls[-1][2]
        return replace(solution, seconds=calls[-1][2])

    monkeypatch.setattr(Job, "solve", slow)
    samples = np.random.default_rng(0).standard_normal((40, 40))
    front = local.sweep(lf.models.restore_image(samples), "smooth", solutions=False).front()
    assert all(point.status.ok for point in front.points)
    assert all(took <= before for weight, before, took in calls[1:] if weight < 1)
    assert "out of reach" in front.points[0].message


@pytest.mark.parametrize("rule", [*RULES, lf.Budget("smooth", 1.0)], ids=repr)
def test_a_choice_that_runs_out_of_time_gives_its_best_so_far(local, rule):
    problem, reports = blurred(side=64), itertools.count()
    local.solve(problem, method="dct")

    def dawdle(report):
        time.sleep(0.4 * (report.stage == "scanning weights" and next(reports) == 1))

    with pytest.raises(lf.SolveError, match=r"LIMIT.*best weight so far.*time_limit") as caught:
        local.choose(problem, "smooth", rule, time_limit=0.4, progress=dawdle)
    best = caught.value.solution
    np.testing.assert_allclose(best.x, local.solve(problem, best.weights).x, atol=1e-6)


def test_a_choice_that_runs_out_of_iterations_says_so(solver):
    with pytest.raises(lf.SolveError, match=r"LIMIT.*max_iterations") as caught:
        solver.choose(blurred((5, 0.5), 64), "smooth", lf.Auto(), method="cg", max_iterations=2)
    assert caught.value.solution.x.shape == (64, 64)


def test_an_automatic_sweep_that_runs_out_of_time_ends_with_a_marked_point(local):
    sweep = local.sweep(blurred(side=64), "smooth", time_limit=0.3)
    next(sweep)
    time.sleep(0.3)
    with pytest.warns(lf.SweepWarning, match="time_limit"):
        late = [point.status for point in sweep]
    assert late.count(lf.Status.LIMIT) == 1
    assert len(late) <= 3


@pytest.mark.parametrize(("size", "order"), [(10_000, 4), (1000, 6)])
def test_a_stiff_smoother_needs_no_other_method_for_its_costs(local, size, order):
    samples = np.random.default_rng(0).normal(np.sin(np.linspace(0, 12.5, size)), 0.3)
    problem, reports = lf.models.smooth(samples, order), []
    front = local.sweep(problem, "smooth", progress=reports.append).front()
    assert {report.stage for report in reports} == {"banded", "scanning weights"}
    # Along the curve dJ₁/dJ₂ = −λ, so each chord's slope lies between the weights at its ends.
    weights, slopes = front.curve.weights, -np.diff(front.curve.rest) / np.diff(front.curve.swept)
    assert weights[-1] == np.inf
    assert ((weights[:-1] < slopes) & (slopes < weights[1:])).all()


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("is_blind", [False, True])
def test_a_dense_sweep_ends_at_the_best_polynomial(local, order, is_blind):
    """A blind matrix sees no constant, so the answer of least norm has none."""
    random = np.random.default_rng(0)
    A, b = random.standard_normal((90, 60)), random.standard_normal(90)
    A = np.rint(8 * A)
    A = A - np.roll(A, 1, axis=1) if is_blind else A
    positions = np.cumsum(random.integers(1, 4, 60))
    penalty = lf.Term(lf.ops.Differences(60, order, positions))
    points = local.sweep(lf.Problem({"fit": lf.Term(A, b), "smooth": penalty}), "smooth", SOME)
    (end,) = (point for point in points if point.weights["smooth"] == np.inf)
    basis = np.linalg.qr(np.vander(positions / 100, order, increasing=True))[0][:, is_blind:]
    np.testing.assert_allclose(end.x, basis @ np.linalg.lstsq(A @ basis, b)[0], atol=1e-10)
    assert end.status is lf.Status.SOLVED
    assert (end.method == "spectral") != is_blind


@pytest.mark.parametrize(("repeated", "offset"), [(1, 1e-3), (1, 1e-12), (30, 1e-9)])
def test_positions_that_nearly_repeat_are_smoothed_as_well_as_any(local, repeated, offset):
    times = np.arange(30) / 5
    times = np.sort(np.r_[times, times[-repeated:] + offset / 5])
    excesses = []
    for noise in np.random.default_rng(0).normal(0, 0.2, (3, times.size)):
        problem = lf.models.smooth(np.sin(times) + noise, positions=times)
        points = list(local.sweep(problem, "smooth"))
        assert sum(1e-5 < point.weights["smooth"] < 10 for point in points) > 30
        chosen = [local.choose(problem, "smooth", rule()) for rule in (lf.Auto, lf.GCV, lf.Knee)]
        errors = [np.std(point.x - np.sin(times)) for point in chosen + points]
        assert min(errors) < 0.12
        excesses.append(errors[:3] / min(errors))
    # With so few samples, single draws mislead a rule at any positions.
    assert (np.median(excesses, axis=0) < 1.5).all()


@pytest.mark.parametrize("rule", [lf.GCV(), lf.Auto()])
@pytest.mark.parametrize("bounds", [None, ([0] + [-np.inf] * 5, None)])
@pytest.mark.parametrize("radius", [15, 60])
def test_columns_of_very_different_sizes_do_not_end_the_search_early(local, rule, bounds, radius):
    u = np.linspace(-1, 1, 31)
    y = 5 + 10 * u + 4 * u**2 - 3 * u**3 + 0.3 * np.random.default_rng(0).standard_normal(31)
    powers = np.vander(radius * u, 6, increasing=True)
    terms = {"fit": lf.Term(powers, y), "size": lf.Term(np.eye(6)[1:])}
    chosen = local.choose(lf.Problem(terms, bounds=bounds), "size", rule)
    assert chosen.costs["fit"] < 1.2 * np.polyfit(u, y, 5, full=True)[1].item()


@pytest.mark.parametrize("bounds", [([0] + [-np.inf] * 5, None), (None, [0] + [np.inf] * 5)])
def test_plain_powers_of_years_within_a_bound_are_not_smoothed_flat(local, bounds):
    u = np.linspace(-1, 1, 31)
    y = 5 + 10 * u + 4 * u**2 - 3 * u**3 + 0.3 * np.random.default_rng(0).standard_normal(31)
    powers = np.vander(np.arange(1990.0, 2021), 6, increasing=True)
    terms = {"fit": lf.Term(powers, y), "size": lf.Term(np.eye(6)[1:])}
    chosen = local.choose(lf.Problem(terms, bounds=bounds), "size", lf.GCV())
    assert chosen.costs["fit"] < 1.2 * np.polyfit(u, y, 3, full=True)[1].item()


@pytest.mark.parametrize("rule", [lf.GCV(), lf.Auto()])
def test_an_ill_posed_problem_is_not_solved_at_weight_zero(local, monkeypatch, rule):
    weights, solve = [], Job.solve
    monkeypatch.setattr(Job, "solve", lambda j, w, *more: weights.append(*w) or solve(j, w, *more))
    t = np.linspace(0, 1, 300)
    A = np.exp(-(((t[:, None] - t[::2]) / 0.1) ** 2))
    b = np.random.default_rng(0).normal(A @ np.sin(7 * t[::2]), 0.01)
    problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(np.eye(150))})
    assert local.choose(problem, "size", rule).costs["fit"] == pytest.approx(0.03, rel=0.2)
    assert min(weights) > 0
