"""The point that the `at` of a plot or a report names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from lsqfront.errors import ProblemError
from lsqfront.parts import as_weight
from lsqfront.problem import Problem
from lsqfront.requests import Options
from lsqfront.solution import Solution
from lsqfront.tradeoff.chart import nearest

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import Front

At: TypeAlias = Solution | float | Mapping[str, float] | None


def chosen_point(front: Front, at: At, wants_x: bool) -> Solution | None:
    """A bare weight is solved in this process, unless the front holds what is wanted of it."""
    if at is None:
        return None
    if isinstance(at, Solution):
        _require_same_problem(front, at)
        return at
    if not isinstance(at, Mapping):
        at = {front.swept[0]: at}
    if set(at) != set(front.swept):
        raise ProblemError(f"at must be a Solution, or a dict of weights for {list(front.swept)}.")
    weights = {term: as_weight(at[term], f"at: the weight of {term!r}") for term in front.swept}
    known = next((point for point in front.points if has_weights(point, weights)), None)
    if known is not None and (known.x is not None or not wants_x or not known.status.ok):
        return known
    try:
        return _solved(front, weights)
    except (ModuleNotFoundError, ProblemError) as error:
        if known is not None:
            return known
        raise ProblemError(
            f"The sweep has no point at {weights}, and it cannot be solved here: {error} "
            "Pass the Solution at that weight as `at`."
        ) from error


def has_weights(point: Solution, weights: Mapping[str, float]) -> bool:
    return all(math.isclose(point.weights[t], w, rel_tol=1e-12) for t, w in weights.items())


def _require_same_problem(front: Front, solution: Solution) -> None:
    problem = front.problem
    has_shape = solution.x is None or solution.x.shape == problem.x_shape
    if not has_shape or set(solution.weights) != set(problem.default_weights):
        raise ProblemError("at is a solution of another problem: its terms or its shape differ.")


def _solved(front: Front, weights: dict[str, float]) -> Solution:
    # The solver's module imports this package.
    from lsqfront.in_process import local

    if not front.points:
        raise ProblemError("the front has no points.")
    term = front.swept[0]
    neighbour = front.points[nearest(front.weights[term], weights[term])]
    # The sweep's own tolerance is not kept, and a tighter one may be out of reach.
    worst = max((point.error for point in front.points if point.status.ok), default=0.0)
    usual = Options().first_order_tolerance if front.problem.has_losses else Options().tolerance
    tol = worst if worst > usual else None
    start = None if isinstance(front.problem, Problem) else neighbour.x
    axes = {name: [weight] for name, weight in weights.items()}
    fixed = {name: weight for name, weight in neighbour.weights.items() if name not in axes}
    # A sweep takes a weight of 0 as a limit, where a solve would drop the term.
    with local() as solver:
        (point,) = solver.sweep(front.problem, axes, fixed=fixed, tol=tol, x0=start)
    return point
