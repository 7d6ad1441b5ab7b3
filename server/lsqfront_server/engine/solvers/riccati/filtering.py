"""Solves a trajectory step by step with a Kalman filter, and refines on exact residuals.

Every cost or target on the states is a measurement, and the inputs are the noise. That takes a
fraction of the work of a pivoted factor. It declines where a variance cancels or overflows.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.extended_kernels import frozen
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.contract import Goal
from lsqfront_server.engine.solvers.riccati import filter_kernels as kernels
from lsqfront_server.engine.solvers.riccati.filter_kernels import Factor, TimedRows, Unknowns
from lsqfront_server.engine.solvers.riccati.precision import definite_inverse
from lsqfront_server.engine.solvers.riccati.structure import Running, Structure

MAX_STEPS = 6
"""Each step must gain a factor of 8, or the pivoted factor takes over."""
POLISHED = 1e-11
"""A single solve goes on until a step is this small, which leaves about its square."""
TRUSTED = 1e-4
"""A step this small shows that the filter is accurate enough for steps to measure the error."""


@dataclass(frozen=True, eq=False)
class Filtered:
    x: Array
    error: float
    refinements: int
    unknowns: Unknowns
    z: Array
    """The multipliers of the structure's rows."""


@dataclass(frozen=True, eq=False)
class _UnsortedRows:
    """Rows in any order; the attributes are as in `TimedRows`."""

    times: Array
    places: Array
    C: Array
    slack: Array
    values: Array


def by_filter(
    structure: Structure, weights: Array, slack: Array, rhs: RightHandSide, goal: Goal
) -> Filtered:
    """`slack` has an entry for each of the structure's rows, and is inf for those left out."""
    layout, model = structure.layout, structure.model
    steps, n, m = layout.steps, layout.states, layout.inputs
    running = [cost for cost in structure.running if weights[cost.term]]
    height = sum(cost.C.shape[-2] for cost in running)
    require_fit(
        8.0 * steps * (n * n + 3 * m * m + (n + 12) * height + 12 * n),
        model.memory_bytes,
        "the filter",
    )
    used = np.flatnonzero(slack < math.inf)
    rows, values = structure.rows, structure.values(rhs)
    unsorted = {"state": [_UnsortedRows(rows.times[used], used, rows.C, slack[used], values[used])]}
    unsorted["input"] = []
    for cost in running:
        unsorted[cost.source].append(_running_rows(structure, cost, weights[cost.term], rhs))
    if not unsorted["input"]:
        raise Unsuited("some input has no cost")
    (on_states, order), (on_inputs, _) = (_timed(each, steps) for each in unsorted.values())
    input_cost = sum(_gram(cost, weights[cost.term]) for cost in running if cost.source == "input")
    R_inverse, _ = definite_inverse(np.asarray(input_cost), "some input has no cost")
    A, B = (frozen(matrices) for matrices in (structure.dynamics.A, structure.dynamics.B))
    A, B, R_inverse = (frozen(M.reshape(-1, *M.shape[-2:])) for M in (A, B, R_inverse))
    factor = Factor(np.empty((steps + 1, n, n)), np.empty((len(order), n)), np.empty(len(order)))
    seconds = 4 * budget.SPARSE_PRODUCT * steps * (n + m) * n**2
    if not background.call(seconds, kernels.factorize, A, B, R_inverse, on_states, factor):
        raise Unsuited("the filter loses too many digits")

    shapes: tuple[tuple[int, ...], ...] = (steps + 1, n), (steps, m), (steps + 1, n), order.shape
    unknowns, step = (Unknowns(*(np.zeros(shape) for shape in shapes)) for _ in range(2))
    wanted = min(goal.tol, POLISHED if goal.polish else TRUSTED)
    progress = Progress(MAX_STEPS, reduction=8)
    for refinements in itertools.count():
        step.s[0] = structure.side(rhs, structure.start_part)
        step.s[1:] = structure.side(rhs, structure.dynamics_part).reshape(steps, n)
        kernels.residual(A, B, on_states, on_inputs, unknowns, step)
        if refinements and step.z[factor.precisions == 0].any():
            raise Unsuited("a target is out of the inputs' reach")
        kernels.solve(A, B, R_inverse, on_states, factor, step)
        for total, change in zip(unknowns, step, strict=True):
            total += change
        if refinements:
            x = layout.joined(unknowns.s, unknowns.u)
            error = 2 * model.relative_error(layout.joined(step.s, step.u), x) + EPS
            if error <= wanted:
                z = np.zeros(len(rows))
                z[used[order[order < used.size]]] = unknowns.z[order < used.size]
                return Filtered(x, error, refinements, unknowns, z)
            progress.record(error)
            if progress.is_over:
                break
    raise Unsuited("the filter's refinement stalls")


def _running_rows(
    structure: Structure, cost: Running, weight: float, rhs: RightHandSide
) -> _UnsortedRows:
    height, width = cost.C.shape[-2:]
    count = structure.layout.steps + (cost.source == "state")
    times = np.arange(count).repeat(height)
    places = np.arange(times.size) if cost.C.ndim == 3 else np.tile(np.arange(height), count)
    reference = structure.reference(cost, rhs)
    values = np.zeros(times.size) if reference is None else reference.ravel()
    if cost.row_weights is None:
        slack = np.full(times.size, 1 / weight)
    else:
        used = np.flatnonzero(cost.row_weights)
        times, places, values = times[used], places[used], values[used]
        slack = 1 / (weight * cost.row_weights.ravel()[used])
    return _UnsortedRows(times, places, cost.C.reshape(-1, width), slack, values)


def _timed(groups: list[_UnsortedRows], steps: int) -> tuple[TimedRows, Array]:
    """The rows of all the groups, and where each was among them."""
    times = np.concatenate([group.times for group in groups])
    order = np.argsort(times, kind="stable")
    offsets = np.cumsum([0, *(len(group.C) for group in groups)])
    places = [group.places + offset for group, offset in zip(groups, offsets, strict=False)]
    rows = TimedRows(
        np.append(0, np.bincount(times, minlength=steps + 1).cumsum()).view(np.uint64),
        np.concatenate(places)[order].view(np.uint64),
        np.ascontiguousarray(np.vstack([group.C for group in groups])),
        np.concatenate([group.slack for group in groups], dtype=float)[order],
        np.concatenate([group.values for group in groups], dtype=float)[order],
    )
    return rows, order


def _gram(cost: Running, weight: float) -> Array:
    """CᵀWC, for each time if that varies."""
    C = cost.C
    if cost.row_weights is None:
        return np.asarray(weight * C.mT @ C)
    if C.ndim == 3:
        return np.asarray((C.mT * (weight * cost.row_weights[:, None])) @ C)
    return np.tensordot(weight * cost.row_weights, C[:, :, None] * C[:, None, :], axes=1)
