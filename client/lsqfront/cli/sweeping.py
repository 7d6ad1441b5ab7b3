"""A command's sweep, with its progress shown and the chosen weight within its range."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.progress import showing
from lsqfront.requests import AnyProblem
from lsqfront.tradeoff.front import ordered_front

BELOW, ABOVE = 3.0, 10.0
"""How far a curve goes past the chosen weight. Small weights are the slow ones to solve."""
PER_DECADE, MOST_ADDED = 3, 12


def followed(
    solver: lf.Solver, problem: AnyProblem, term: str, weights: Array | None, **options: Any
) -> lf.Front:
    """The front of a sweep, with progress shown as it goes."""
    with (
        showing("Sweeping", None if weights is None else len(weights)) as line,
        solver.sweep(problem, term, weights, progress=line.on_progress, **options) as sweep,
    ):
        for point in sweep:
            line.arrived(f"{term} = {point.weights[term]:.3g}")
        return sweep.front()


def extended(front: lf.Front, weight: float, sweep: Callable[[Array], lf.Front]) -> lf.Front:
    """The front with points added out to a little past `weight`, where it stops short of that."""
    weights = front.curve.weights
    inner = weights[(weights > 0) & (weights < math.inf)]
    if not len(inner) or not 0 < weight < math.inf:
        return front
    more = [*_steps(inner[0], min(weight / BELOW, inner[0]))]
    more += [*_steps(inner[-1], max(weight * ABOVE, inner[-1]))]
    if not more:
        return front
    # Nobody asked for these points, so one that fails is left out and fails nothing.
    with warnings.catch_warnings(action="ignore", category=lf.SweepWarning):
        added = [entry for entry in sweep(np.array(more)).entries if entry[0].status.ok]
    return ordered_front(front.problem, front.swept, [*front.entries, *added])


def _steps(start: float, end: float) -> Array:
    count = min(round(PER_DECADE * abs(math.log10(end / start))), MOST_ADDED)
    return np.geomspace(start, end, count + 1)[1:]
