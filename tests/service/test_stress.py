"""Short runs of the load, fault and fuzz tests, and the faults that they have found."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import lsqfront as lf
from lsqfront.requests import SolveRequest
from lsqfront_server.engine import Engine
from stress import cases

ROOT = Path(__file__).resolve().parents[2]


def stress(*arguments):
    command = [sys.executable, "-m", "stress", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_clients_at_once_get_right_answers():
    printed = stress("load", "--clients", "16", "--seconds", "3", "--workers", "1")
    for kind in ("small solve", "upload", "image sweep"):
        assert re.search(rf"{kind} +[1-9]\d* +0 ", printed)


def test_a_modest_token_gets_right_answers_beside_a_greedy_one():
    printed = stress("sharing", "--seconds", "4")
    assert re.search(r"[1-9]\d* small solves.*\n[1-9]\d* sweeps", printed)


def test_no_fault_loses_repeats_or_spoils_a_point():
    printed = stress("faults", "--each", "2")
    for kind in ("kill", "restart", "cut", "cancel", "evict"):
        assert re.search(rf"{kind} +2 +\d+ +0 ", printed)


def test_mutated_inputs_are_accepted_or_refused():
    printed = stress("fuzz", "--each", "4000")
    assert len(re.findall(r"4000 distinct inputs.* \d+ accepted, \d+ refused", printed)) == 2


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda a, b: [a], r"Lost \[2"),
        (lambda a, b: [a, b, b], r"repeated \[2"),
        (lambda a, b: [a, replace(b, x=b.x * (1 + 1e-7))], "off by"),
        (lambda a, b: [a, replace(b, x=b.x * np.nan)], "off by"),
        (lambda a, b: [a, replace(b, status=lf.Status.INACCURATE)], "INACCURATE"),
    ],
)
def test_the_check_notices_a_bad_sweep(local, spoil, complaint):
    case = cases.ridge(np.random.default_rng(0), 5)
    points = [local.solve(case.problem, {case.term: weight}) for weight in (1, 2)]
    case.check(points, [1, 2])
    with pytest.raises(cases.WrongAnswerError, match=complaint):
        case.check(spoil(*points), [1, 2])


@pytest.mark.parametrize("text", ["1if a else 2", r"a + '\d'"])
def test_a_refused_formula_leaves_no_warning_in_the_log(local, recwarn, text):
    with pytest.raises(lf.ProblemError, match="not allowed"):
        local.solve(lf.NonlinearProblem(text, {"a": 1.0}))
    assert not recwarn.list


def test_solved_problems_leave_no_memory_behind():
    """A CHOLMOD analysis that is never freed would take 2 MB each time."""
    engine, random = Engine(cache_bytes=0), np.random.default_rng(0)

    def memory_after(solves):
        for _ in range(solves):
            (solution,) = engine.run(SolveRequest(cases.gains(random, 50_000).problem))
            assert solution.status.ok
        return psutil.Process().memory_info().rss

    before = memory_after(10)
    assert memory_after(50) - before < 40e6
