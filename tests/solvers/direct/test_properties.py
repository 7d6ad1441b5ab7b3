"""Random problems against a 600-digit oracle. LSQFRONT_PROBLEMS sets how many."""

import os

import numpy as np
import pytest
from scipy.stats import binom

import lsqfront as lf
from tests.solvers.direct.random_problems import random_case

COUNT = int(os.environ.get("LSQFRONT_PROBLEMS", "100"))
TOL = 1e-8
SHARES = {
    None: 0.99,
    "dense": 0.99,
    "qr": 0.94,
    "kkt": 0.66,
    "lsqr": 0.53,
    "lsmr": 0.53,
    "cg": 0.38,
    "least-norm": 0.32,
    "cholesky": 0.24,
    "cgls": 0.24,
    "spectral": 0.18,
}
"""The share of all problems that each method solves, rounded down. None is the planner."""
RIDGE_SHARES = {None: 0.99, "spectral": 0.8, "ridge": 0.63}


def is_solved(case, method=None):
    """Fails if a wrong answer is called solved, or a feasible problem infeasible."""
    with lf.local() as solver:
        try:
            x = solver.solve(case.problem, tol=TOL, method=method).x
        except lf.SolveError as error:
            assert error.solution.status is not lf.Status.INFEASIBLE, case.description
            return False
        except lf.ProblemError:
            assert method is not None, case.description
            return False
    allowed = TOL * np.linalg.norm(case.x) or 1e-20 * case.magnitude
    assert np.linalg.norm(x - case.x) <= allowed, f"{method}, {case.description}"
    return True


def assert_solves(share, cases, method):
    """At any count, a method that solves this share falls short once in a thousand draws."""
    solved = sum(is_solved(case, method) for case in cases)
    assert solved >= binom.ppf(1e-3, len(cases), share)


@pytest.mark.parametrize("method", SHARES)
def test_each_method_solves_its_share_and_calls_no_wrong_answer_solved(method):
    assert_solves(SHARES[method], [random_case(number) for number in range(COUNT)], method)


@pytest.mark.parametrize("method", RIDGE_SHARES)
def test_each_method_solves_its_share_of_ridge_problems(method):
    cases = [random_case(number, is_ridge=True) for number in range(COUNT)]
    assert_solves(RIDGE_SHARES[method], cases, method)


def test_nearly_all_well_posed_problems_are_solved():
    cases = [case for case in map(random_case, range(COUNT)) if case.condition < 1e10]
    assert np.mean([is_solved(case) for case in cases]) >= 0.99


@pytest.mark.parametrize("number", [46, 119, 129, 508, 879, 1164, 1960])
def test_errors_that_refinement_steps_alone_do_not_show(backend, number):
    """Any method may give up on these, but not all of them."""
    solved = [is_solved(random_case(number), method) for method in ("dense", "kkt", "qr")]
    assert any(solved)


@pytest.mark.parametrize(
    ("number", "method"),
    [
        (2003, "lsqr"),
        (2435, "cg"),
        (50083, "lsqr"),
        (51243, "lsmr"),
        (53166, "lsqr"),
        (54875, "lsqr"),
    ],
)
def test_iteration_gives_no_false_verdict(number, method):
    """The method may give up, and so may the planner on an ill-posed problem."""
    case = random_case(number)
    is_solved(case, method)
    assert is_solved(case) or case.condition > 1e10
