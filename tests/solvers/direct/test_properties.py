"""Random problems against a 600-digit oracle. LSQFRONT_PROBLEMS sets how many."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import lsqfront as lf
from tests.solvers.direct.random_problems import random_case

COUNT = int(os.environ.get("LSQFRONT_PROBLEMS", "100"))
TOL = 1e-8
GENERAL_METHODS = [
    "dense",
    "spectral",
    "ridge",
    "cholesky",
    "least-norm",
    "kkt",
    "qr",
    "cg",
    "cgls",
    "lsqr",
    "lsmr",
]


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
    allowed = 10 * TOL * np.linalg.norm(case.x) or 1e-20 * case.magnitude
    assert np.linalg.norm(x - case.x) <= allowed, f"{method}, {case.description}"
    return True


@seed(0)
@settings(max_examples=COUNT, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2**32))
def test_no_method_calls_a_wrong_answer_solved(number):
    case = random_case(number)
    for method in GENERAL_METHODS:
        is_solved(case, method)


def test_nearly_all_well_posed_problems_are_solved():
    outcomes = [(case.condition, is_solved(case)) for case in map(random_case, range(COUNT))]
    well_posed = [solved for condition, solved in outcomes if condition < 1e10]
    assert np.mean(well_posed) >= 0.99


@pytest.mark.parametrize("number", [46, 119, 129, 508, 879, 1164, 1960])
@pytest.mark.parametrize("method", ["dense", "kkt", "qr"])
def test_errors_that_refinement_steps_alone_do_not_show(backend, number, method):
    is_solved(random_case(number), method)


@pytest.mark.parametrize(
    ("number", "method"),
    [
        (2003, "lsqr"),
        (2435, "cg"),
        (50083, "lsqr"),
        (51243, "lsmr"),
        (51243, None),
        (53166, "lsqr"),
        (54875, "lsqr"),
    ],
)
def test_iteration_gives_no_false_verdict(number, method):
    is_solved(random_case(number), method)
