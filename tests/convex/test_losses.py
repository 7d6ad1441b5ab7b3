"""Costs that are not squares, against Clarabel and closed forms."""

import os

import pytest

import lsqfront as lf
from tests.convex.loss_problems import (
    by_clarabel,
    in_other_units,
    random_problem,
    total_cost,
    violation,
)

pytestmark = pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
COUNT = 3 * int(os.environ.get("LSQFRONT_PROBLEMS", "100"))


def outcome(solver, problem, weights=None, **options):
    try:
        return solver.solve(problem, weights, **options)
    except lf.SolveError as failure:
        return failure.solution


def test_random_problems_against_clarabel(local):
    undecided = []
    for seed in range(COUNT):
        problem, tol = random_problem(seed), [1e-8, 1e-8, 1e-8, 1e-4, 1e-6][seed % 5]
        posed, units = in_other_units(problem, seed) if seed % 2 else (problem, 1)
        solution, peer = outcome(local, posed, tol=tol), by_clarabel(problem)
        if solution.status is lf.Status.INFEASIBLE:
            assert peer is None, seed
        elif not solution.status.ok:
            undecided.append(seed)
        else:
            cost = total_cost(problem, solution.x * units)
            assert violation(problem, solution.x * units) <= 10 * tol, seed
            assert cost <= total_cost(problem, peer) * (1 + tol) + 1e-10, seed
            reported = sum(solution.weights[name] * c for name, c in solution.costs.items())
            assert cost < 1e-9 or reported == pytest.approx(total_cost(posed, solution.x)), seed
    assert len(undecided) <= COUNT / 100, undecided
