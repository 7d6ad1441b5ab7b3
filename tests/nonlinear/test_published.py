"""Problems whose answers others have published."""

import numpy as np
import pytest

import lsqfront as lf
from tests.nonlinear import reference


@pytest.mark.parametrize("name", reference.NIST)
def test_nist_formulas_reach_certified_values_and_standard_errors(local, data, name):
    fit = reference.nist(data, name)
    for start in fit.starts:
        solution = local.solve(fit.formula(start), standard_errors=True)
        assert solution.status is lf.Status.LOCAL_MINIMUM
        assert reference.digits(solution.x, fit.certified) >= 8
        # Lanczos1's residuals are near 1e-13, so double precision holds few of their digits.
        wanted = 2.5 if name == "Lanczos1" else 6
        assert reference.digits(solution.standard_errors, fit.standard_errors) >= wanted


@pytest.mark.parametrize("name", reference.NIST)
def test_nist_callables_reach_certified_values_without_a_jacobian(local, data, name):
    fit = reference.nist(data, name)
    for start in fit.starts:
        solution = local.solve(lf.NonlinearProblem(fit.function, start))
        assert reference.digits(solution.x, fit.certified) >= 6


@pytest.mark.parametrize("name", reference.POSE_GRAPHS)
def test_pose_graphs_reach_published_objectives(local, data, name):
    problem = reference.pose_graph(data, name)
    solution = local.solve(problem)
    cost = reference.pose_cost(problem, solution.x)
    assert cost == pytest.approx(reference.POSE_GRAPHS[name], rel=2e-4)
    assert solution.costs["fit"] == pytest.approx(cost, rel=1e-9)
    assert solution.error <= 1e-8
    assert np.array_equal(solution["pose"][0], [0, 0, 0])


def test_bundle_adjustment_falls_below_the_published_cost(remote, data):
    problem = reference.bundle_adjustment(data)
    assert reference.bundle_cost(problem, problem.flat_start) / 2 == pytest.approx(850912.46)
    solution = remote.solve(problem, tol=1e-5)
    assert reference.bundle_cost(problem, solution.x) <= reference.BUNDLE_COST
    assert solution.error > 1e-5
    assert "settled" in solution.message
