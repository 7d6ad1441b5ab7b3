"""`time_limit`, `max_iterations` and `progress`, for every linear method."""

import itertools
import time
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

import lsqfront as lf
from lsqfront import ops
from lsqfront_server.engine.backend import monitor
from lsqfront_server.engine.linalg import budget
from tests.method_cases import (
    DIRECT,
    ITERATIVE,
    Case,
    dense,
    expected,
    posed,
    rows_of,
    scattered,
    true_error,
)

each_iterative = pytest.mark.parametrize("case", ITERATIVE.values(), ids=ITERATIVE)
each_direct = pytest.mark.parametrize("case", DIRECT.values(), ids=DIRECT)


@contextmanager
def time_running_out(look):
    """A clock that is past the limit from this look at it onwards."""
    looks = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor.Monitor, "is_out_of_time", property(lambda _: next(looks) >= look))
        yield looks


def assert_solved(case, solution):
    assert solution.status is lf.Status.SOLVED, solution.message
    assert true_error(solution, expected(case)) < 1e-7


def assert_stopped(case, solution, option):
    assert solution.status is lf.Status.LIMIT
    assert option in solution.message
    assert solution.error > 1e-8
    assert solution.error >= true_error(solution, expected(case))
    for name, cost in solution.costs.items():
        A, b = rows_of(case.problem, name)
        assert cost == pytest.approx(np.sum((A @ solution.x - b) ** 2), rel=1e-6, abs=1e-12)
    assert case.problem.bounds is None or solution.x.min() >= 0


@each_iterative
def test_max_iterations_stops_with_an_honest_answer_and_leaves_no_trace(local, case):
    needed = case.run(lf.local()).iterations
    for most in sorted({1, 3, needed // 2, 3 * needed // 4}):
        reports = []
        solution = case.run(local, max_iterations=most, progress=reports.append)
        if most <= 3 or not solution.status.ok:  # The last ones may only sharpen the costs.
            assert_stopped(case, solution, "max_iterations")
            assert solution.iterations == most
        assert max(report.iteration for report in reports) <= most
        local.close()
    case.run(local, max_iterations=3)
    assert_solved(case, case.run(local))
    assert_solved(case, case.run(lf.local(), max_iterations=needed))


@each_iterative
@pytest.mark.parametrize("seconds", [1e-9, 1e9], ids=["draft first", "probes first"])
def test_time_running_out_anywhere_leaves_the_solver_sound(case, seconds):
    with time_running_out(np.inf) as looks:
        assert_solved(case, case.run(lf.local(), time_limit=seconds))
    for look in np.linspace(0, next(looks) - 2, 5).astype(int):
        with lf.local() as solver:
            with time_running_out(look):
                solution = case.run(solver, time_limit=seconds)
            if not solution.status.ok:
                assert_stopped(case, solution, "time_limit")
            assert look or not solution.status.ok
            assert_solved(case, solution if solution.status.ok else case.run(solver))


@each_iterative
@pytest.mark.parametrize("report", [0, 2])
def test_an_exception_from_progress_passes_and_leaves_the_solver_sound(local, case, report):
    def progress(_):
        if next(count) == report:
            raise ValueError("enough")

    count = itertools.count()
    with pytest.raises(ValueError, match="enough"):
        case.run(local, progress=progress)
    assert_solved(case, case.run(local))


@pytest.mark.parametrize("name", ["cg", "cgls", "lsqr", "lsmr", "exact fit"])
def test_the_iterations_allowed_go_to_x_and_none_to_a_probe(local, monkeypatch, name):
    monkeypatch.setattr(monitor, "REPORT_SECONDS", 0.0)
    case, reports = ITERATIVE[name], []
    solution = case.run(local, max_iterations=10, progress=reports.append)
    assert [(r.stage, r.iteration) for r in reports] == [(case.method, k) for k in range(11)]
    A, b = rows_of(case.problem, "fit")
    assert solution.costs["fit"] < 0.9 * b @ b
    if name != "cg":  # It has a preconditioner.
        np.testing.assert_allclose(solution.x, lsqr(A, b, iter_lim=10)[0], atol=1e-8)


def test_a_large_wide_fit_stops_where_it_iterates(local):
    case = Case(posed(scattered(5100, 9000, each=8)), None, {})
    solution = case.run(local, max_iterations=5)
    assert (solution.status, solution.iterations) == (lf.Status.LIMIT, 5)
    fit = case.problem.terms["fit"]
    x = lsqr(fit.A.to_sparse(), fit.b, atol=1e-13, btol=1e-13)[0]
    assert true_error(case.run(local), x) < 1e-7


def test_no_later_method_starts_at_a_limit(local):
    reports, problem = [], posed(scattered(2400, 1200), ops.Differences(1200, 1).to_sparse())
    solution = Case(problem, None, {}).run(local, max_iterations=2, progress=reports.append)
    assert solution.status is lf.Status.LIMIT
    assert reports[-1].stage == solution.method == "cg"


def test_each_column_has_all_the_iterations(local):
    A, B = scattered(300, 150), np.random.default_rng(0).standard_normal((300, 9))
    solution = Case(lf.Problem({"fit": lf.Term(A, B)}), "lsqr", {}).run(local, max_iterations=4)
    assert (solution.status, solution.iterations) == (lf.Status.LIMIT, 4)
    for x, b in zip(solution.x.T, B.T, strict=True):
        np.testing.assert_allclose(x, lsqr(A, b, iter_lim=4)[0], atol=1e-10)


@each_direct
def test_a_direct_solve_reports_and_needs_no_iterations(local, case):
    reports = []
    solution = case.run(local, max_iterations=1, progress=reports.append)
    assert_solved(case, solution)
    assert solution.iterations <= 1
    assert (reports[0].stage, reports[0].iteration) == (case.method, 0)


def test_a_trajectory_and_many_columns_report_and_need_no_iterations(local):
    B = np.random.default_rng(0).standard_normal((300, 9))
    hovercraft = lf.models.hovercraft([20, 60], [(4, 3), (1, 0)])
    for problem in hovercraft, lf.Problem({"fit": lf.Term(scattered(300, 50), B)}):
        reports = []
        assert local.solve(problem, max_iterations=1, progress=reports.append).iterations <= 1
        assert reports


def test_an_answer_within_tol_is_solved_though_the_time_ran_out(local):
    with time_running_out(1):
        assert_solved(DIRECT["cholesky"], DIRECT["cholesky"].run(local, time_limit=1))


@pytest.mark.parametrize(
    "case",
    [DIRECT[name] for name in ("dense", "ridge", "cholesky", "least-norm", "kkt", "qr", "levelled")]
    + [ITERATIVE["ridge path"]],
    ids=lambda case: case.method,
)
def test_a_factor_is_not_begun_with_too_little_time_left(local, monkeypatch, case):
    with monkeypatch.context() as patch:
        for cost in "DENSE_PRODUCT", "ANALYSIS":
            patch.setattr(budget, cost, 1e3)
        assert_stopped(case, case.run(local, time_limit=100), "time_limit")
    assert_solved(case, case.run(local))


def test_many_columns_wait_for_no_factor_either(local, monkeypatch):
    A, B = (np.random.default_rng(k).standard_normal((400, n)) for k, n in enumerate((250, 9)))
    case = Case(lf.Problem({"fit": lf.Term(A, B)}), None, {})
    with monkeypatch.context() as patch:
        patch.setattr(budget, "DENSE_PRODUCT", 1e3)
        assert case.run(local, time_limit=100).status is lf.Status.LIMIT
    np.testing.assert_allclose(case.run(local).x, np.linalg.lstsq(A, B)[0], atol=1e-9)


def test_statistics_stop_too_and_keep_x(local):
    case = Case(posed(sp.eye_array(400, format="csr") * 2.0), "cholesky", {})
    with time_running_out(1):
        solution = case.run(local, standard_errors=True, time_limit=1)
    assert solution.status is lf.Status.LIMIT
    assert solution.standard_errors is None
    np.testing.assert_allclose(solution.x, case.problem.terms["fit"].b / 2)


@pytest.mark.filterwarnings("ignore::lsqfront.errors.SweepWarning")
def test_a_sweep_gives_its_remaining_points_at_once(local, monkeypatch):
    sweep = local.sweep(dense(60, 40), "p0", np.arange(1.0, 7.0), time_limit=1000)
    assert next(sweep).status.ok
    assert next(sweep).status.ok
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 1000)
    for point in (rest := list(sweep)):
        assert (point.status, point.x, point.error) == (lf.Status.LIMIT, None, np.inf)
        assert "time_limit" in point.message
    assert len(rest) == 4
    assert [point.weights["p0"] for point in sweep.front().points] == [1, 2, 3, 4, 5, 6]


def test_reports_thin_out(local, monkeypatch):
    monkeypatch.setattr(monitor, "REPORT_SECONDS", np.inf)
    reports = []
    list(local.sweep(dense(6, 4), "p0", np.arange(1.0, 101.0), progress=reports.append))
    assert len(reports) == 7  # The powers of two up to 100.
