"""The weight that a command chooses, its report, and its limits."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lsqfront as lf
from lsqfront.cli import job
from lsqfront.in_process import LocalSolver
from tests.report_pages import Report

SERIES = np.sin(np.arange(200) / 20) + np.random.default_rng(0).normal(0, 0.2, 200)
DAYS = np.datetime64("2023-12-01") + 7 * np.arange(200)


@pytest.fixture
def run(run):
    rows = (f"{day},{value!r}\n" for day, value in zip(DAYS, SERIES.tolist(), strict=True))
    Path("series.csv").write_text("Week,Level\n" + "".join(rows))
    return run


@pytest.mark.parametrize(
    ("flags", "rule"),
    [("", lf.Auto()), ("--choose auto", lf.Auto()), ("--choose auto=0.5", lf.Auto(0.5))],
)
def test_auto_is_the_default_and_its_message_is_shown(run, local, flags, rule):
    expected = local.choose(lf.models.smooth(SERIES), "smooth", rule)
    assert expected.message in run(f"smooth series.csv {flags} --report r.html").stdout
    opening = Report("r.html").opening
    assert float(opening["weights"][0]) == pytest.approx(expected.weights["smooth"], rel=1e-3)
    assert opening["message"] == expected.message


@pytest.mark.parametrize("flags", ["", "--time week"])
def test_the_report_of_a_series_has_its_dates(run, flags):
    run(f"smooth series.csv {flags} --weight 30 --weights 1,10,100 --report r.html --plot p.png")
    report = Report("r.html")
    assert report.panels["Data and answer"]["labels"] == ["Week", "Level"]
    np.testing.assert_array_equal(report.line(report.data["data"])[0].astype("M8[ms]"), DAYS)


@pytest.mark.parametrize("weight", [1e-9, 1e13])
def test_the_curve_reaches_past_the_chosen_weight(run, weight):
    result = json.loads(run(f"smooth series.csv --weight {weight} --curve c.svg --json").stdout)
    weights = [float(point["weights"]["smooth"]) for point in result["points"]]
    assert weights == sorted(set(weights))
    assert weights[1] < weight < weights[-2]
    assert "chosen, weight" in Path("c.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "line", ["fit series.csv --y level --x level", "hovercraft A.csv", "solve A.csv b.csv"]
)
def test_every_report_opens_at_the_command_s_weight(run, line):
    Path("A.csv").write_text("2,0\n3,1\n5,2\n7,3\n")
    run(f"{line} --weight 0.37 --weights 0.1,1,10 --report r.html")
    assert Report("r.html").opening["weights"] == ["0.37"]


def test_a_solved_sweep_s_messages_are_printed_and_fail_nothing(run, monkeypatch):
    solve = LocalSolver.run
    monkeypatch.setattr(
        LocalSolver,
        "run",
        lambda *given, **more: (replace(p, message="Left out.") for p in solve(*given, **more)),
    )
    assert run("sweep A.csv b.csv --weights 1,10").stdout.count("Left out.") == 1
    assert json.loads(run("sweep A.csv b.csv --json").stdout)["messages"] == ["Left out."]


def test_one_time_limit_covers_the_choice_and_the_sweep(run, monkeypatch):
    solve, clock, limits = LocalSolver.run, [0.0], []

    def slowly(solver, request, progress=None):
        limits.append(request.options.time_limit)
        clock[0] += 100
        return solve(solver, request, progress)

    monkeypatch.setattr(LocalSolver, "run", slowly)
    monkeypatch.setattr(job, "monotonic", lambda: clock[0])
    run("smooth series.csv --weights 1,10 --time-limit 1000")
    assert limits == [1000, 900]
    result = run(
        "smooth series.csv --weights 1,10 --time-limit 50 -o x.csv --report r.html", code=1
    )
    assert "2 of 2 points are not solved. LIMIT: --time-limit 50" in result.stderr
    assert Path("x.csv").exists()


@pytest.mark.parametrize("limit", ["--max-iterations 2", "--time-limit 1e-09"])
def test_running_out_is_a_failure_that_names_its_option(run, limit):
    np.savez("ill.npz", A=np.diag(np.logspace(0, -3, 60)) + 0.01, b=np.arange(60))
    result = run(f"solve ill.npz --method lsqr {limit} -o x.npy --json", code=1)
    assert json.loads(result.stdout)["status"] == "LIMIT"
    assert limit in result.stderr
    assert not Path("x.npy").exists()
