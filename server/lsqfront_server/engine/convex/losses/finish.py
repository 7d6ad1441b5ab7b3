"""From a point near the minimum to a checked one, with exact zeros where it can.

Each step of refinement, in extended precision, balances the multipliers and meets the rows that
are exact. The polish also holds at zero the groups that tend to it, and on their sides the active
limits; on single rows it pivots as the primal-dual active-set method does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex import face_kernels, row_kernels
from lsqfront_server.engine.convex.face import MAX_STEPS, STALLED_FLOOR
from lsqfront_server.engine.convex.losses.certificate import BALANCED, Objective
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess
from lsqfront_server.engine.linalg.refinement import Progress

MARGIN = 1e-13
"""A multiplier that is wrong by this share of the largest is left to the gap."""


@dataclass(frozen=True, eq=False)
class Point:
    x: Array
    """In extended precision."""
    y: Array
    imbalance: Array
    """−Rᵀy."""
    share: float
    """Of y, that is feasible."""
    residuals: Array
    error: float
    is_stalled: bool = False
    """Whether the factor was too inexact for refinement."""
    sides: Array | None = None
    """Of a polished point, as in a `Guess`. A loss's group has 1 if it is held at zero."""


def refined(objective: Objective, newton: Newton, guess: Guess) -> Point:
    """With the factor as the path left it."""
    sub = objective.sub
    return _refined(objective, newton, guess, sub.variance, sub.target, math.inf)


def proved_by(objective: Objective, point: Point, dual: Point) -> Point:
    """With the other's multipliers. A polish keeps exact zeros, but upsets those of a "max"."""
    error, share = objective.error(point.x[0], dual.y, dual.imbalance, point.residuals)
    return replace(
        dual, x=point.x, residuals=point.residuals, sides=point.sides, error=error, share=share
    )


def polished(
    objective: Objective, newton: Newton, guess: Guess, variance: Array, patience: int
) -> Point:
    """`variance` is the path's. Curved groups, balls and a "max" keep that, and stay near it."""
    sub, program = objective.sub, objective.sub.program
    linear, is_true = program.linear, ~(program.is_loss | (sub.variance == 0))[program.linear]
    fewest = math.inf
    while True:
        y, sides = guess.y.copy(), guess.sides.copy()
        factored, aimed, target = variance.copy(), sub.variance.copy(), sub.target.copy()
        own = sides[: is_true.size]
        held = is_true & (own != 0)
        factored[linear][is_true], y[linear][is_true & ~held] = math.inf, 0.0
        factored[linear][held] = aimed[linear][held] = 0.0
        target[0, linear][held] = np.where(own > 0, sub.upper, sub.lower)[held]
        for term in objective.losses:
            is_zero, rows = sides[term.limits] != 0, term.rows
            if term.is_piecewise:
                factored[rows] = math.inf
                y[rows] = np.where(is_zero, y[rows], np.copysign(term.prices, y[rows]))
            held, series = term.by_row(is_zero), term.by_row(term.series)
            factored[rows][held] = aimed[rows][held] = series[held]
            if term.loss.groups is not None:
                factored[
                    program.radial.start + term.limits.start - own.size + np.flatnonzero(is_zero)
                ] = math.inf
        newton.factor(factored, sub)
        point = _refined(objective, newton, Guess(guess.x, y, sides), aimed, target, STALLED_FLOOR)
        changed = _pivoted(objective, point, sides, is_true)
        count = int(np.count_nonzero(changed != sides))
        patience -= count > 0.8 * fewest
        if not count or point.is_stalled or patience < 0:
            return point
        fewest, guess = min(fewest, count), Guess(point.x[0], point.y, changed)
        sub.step(guess.x)


def _pivoted(objective: Objective, point: Point, sides: Array, is_true: Array) -> Array:
    sub, sides, y, residuals = objective.sub, sides.copy(), point.y, point.residuals
    near, weak = 100 * STALLED_FLOOR * np.abs(point.x[0]).max(), MARGIN * np.abs(y).max()
    own, values, z = sides[: is_true.size], residuals[sub.program.linear], y[sub.program.linear]
    is_free = is_true & (own == 0)
    own[is_true & (own * z < -weak)] = 0
    own[is_free & (values > sub.upper + near)] = 1
    own[is_free & (values < sub.lower - near)] = -1
    for term in objective.losses:
        if term.is_piecewise:
            z, kinks = y[term.rows], 0.0 if term.kinks is None else term.kinks
            stays_zero = np.abs(z) <= term.prices * (1 + MARGIN)
            has_crossed = np.sign(z) * residuals[term.rows] < kinks - near
            sides[term.limits] = np.where(sides[term.limits], stays_zero, has_crossed)
    return sides


def _refined(
    objective: Objective, newton: Newton, guess: Guess, aimed: Array, target: Array, floor: float
) -> Point:
    """Rows with a finite `aimed` variance meet their target, and the others have none.

    It ends when the multipliers balance and x moves by less than the share `floor`.
    """
    program, is_loose = objective.sub.program, aimed == math.inf
    x, y = np.zeros((2, guess.x.size)), np.zeros((2, guess.y.size))
    x[0], y[0], aimed = guess.x, guess.y * objective.is_present, np.where(is_loose, 0.0, aimed)
    progress, moved, is_done = Progress(MAX_STEPS, reduction=30, window=2), math.inf, False
    for steps in range(MAX_STEPS + 1):
        current().check()
        f, v = row_kernels.residuals(program.exact_rows, aimed, target, x, y)
        v[is_loose] = 0.0
        size = max(np.abs(x[0]).max(), objective.sub.data_size) or 1.0
        unmet = max(np.abs(f).max() / (np.abs(y[0]).max() or 1.0), np.abs(v).max() / size)
        is_done = steps > 0 and unmet <= BALANCED / 10
        progress.record(unmet)
        if (is_done and moved <= floor * size) or progress.is_over or not unmet < math.inf:
            break
        dx, dy = newton.solve(f, v)
        face_kernels.gather_radial(program.rows, program.groups, dy)
        moved = row_kernels.advance(x, dx, np.array([0, dx.size]))[0, 0]
        row_kernels.advance(y, dy, np.array([0, dy.size]))
    residuals = objective.residuals(row_kernels.extended_product(program.exact_rows, x))
    error, share = objective.error(x[0], y[0], f, residuals)
    sides = guess.sides if floor < math.inf else None
    error = error if error >= 0 else math.inf
    return Point(x, y[0], f, share, residuals, error, not is_done, sides)
