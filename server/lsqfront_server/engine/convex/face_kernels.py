"""Which limits hold, and how they enter a face. Limits are the linear rows, then the balls."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import two_sum
from lsqfront_server.engine.backend.extended_kernels import times
from lsqfront_server.engine.backend.threads import exact_kernel, inlined
from lsqfront_server.engine.convex.row_kernels import ExactRows, Rows, extended_dot, set_radial_row

Limits: TypeAlias = tuple[int, Array, Array, Array, Array, Array]
"""The first linear row, `lower`, `upper`, `groups`, `radius`, and the target with the centres."""

_two_sum = inlined(two_sum)


@inlined
def _offset(rows: ExactRows, row: int, x: Array, centre: Array) -> float:
    high, low = extended_dot(rows, row, x)
    return (high - centre[0, row]) + (low - centre[1, row])


@exact_kernel
def margins(
    rows: ExactRows, limits: Limits, sides: Array, x: Array, y: Array, noise: tuple[float, float]
) -> tuple[Array, Array, Array, bool]:
    """Each active limit's multiplier or else its slack; its nearer side; whether that margin is
    negative beyond the noise in x or y; and whether all are positive beyond it.
    """
    first, lower, upper, groups, radius, centre = limits
    found, nearer = np.empty(sides.size), np.ones(sides.size, np.int8)
    for k in range(lower.size):
        if sides[k]:
            found[k] = sides[k] * y[0, first + k]
        else:
            high, low = extended_dot(rows, first + k, x)
            above, below = (upper[k] - high) - low, (high - lower[k]) + low
            found[k], nearer[k] = (above, 1) if above < below else (below, -1)
    for ball in range(radius.size):
        k, squares = lower.size + ball, 0.0
        if sides[k]:
            found[k] = y[0, groups[-1] + ball]
        else:
            for row in range(groups[ball], groups[ball + 1]):
                squares += (_offset(rows, row, x, centre) / radius[ball]) ** 2
            found[k] = radius[ball] * (1 - np.sqrt(squares))
    wrong, is_clear = np.empty(sides.size, np.bool_), True
    for k in range(sides.size):
        least = noise[1] if sides[k] else noise[0]
        wrong[k], is_clear = found[k] < -least, is_clear and found[k] > least
    return found, nearer, wrong, is_clear


@exact_kernel
def impose(
    rows: ExactRows,
    limits: Limits,
    sides: Array,
    curvature: Array,
    x: Array,
    y: Array,
    variance: Array,
    target: Array,
) -> None:
    """Sets the variances, targets and multipliers of the limits' rows for these sides.

    A ball is linearised as in the semismooth Newton method for v = project(v + ρy), where v is
    Fx − c. Its radial row is exact, and its own rows carry the curvature.
    """
    indptr, indices, values, _ = rows
    first, lower, upper, groups, radius, centre = limits
    for k in range(lower.size):
        side = upper[k] if sides[k] > 0 else lower[k]
        if sides[k] and abs(side) < np.inf:
            variance[first + k], target[0, first + k] = 0.0, side
            continue
        sides[k] = 0
        if lower[k] > -np.inf or upper[k] < np.inf or variance[first + k]:
            variance[first + k], y[0, first + k], y[1, first + k] = np.inf, 0.0, 0.0
    normal = np.empty(groups[-1] - groups[0])
    for ball in range(radius.size):
        start, stop, radial, r = groups[ball], groups[ball + 1], groups[-1] + ball, radius[ball]
        if not (sides[lower.size + ball] and r < np.inf):
            sides[lower.size + ball] = 0
            variance[radial], y[0, radial], y[1, radial] = np.inf, 0.0, 0.0
            for row in range(start, stop if r < np.inf else start):
                variance[row], y[0, row], y[1, row] = np.inf, 0.0, 0.0
            continue
        force = compliance = 0.0
        for row in range(start, stop):
            force += y[0, row] ** 2
            for entry in range(indptr[row], indptr[row + 1]):
                compliance += values[entry] ** 2 / curvature[indices[entry]] / (stop - start)
        if not compliance < np.inf:
            compliance = r / np.sqrt(force) if force else 1.0
        length = 0.0
        for row in range(start, stop):
            normal[row - start] = (_offset(rows, row, x, centre) + compliance * y[0, row]) / r
            length += normal[row - start] ** 2
        length = np.sqrt(length)
        along, high, low = 0.0, r, 0.0
        for row in range(start, stop):
            normal[row - start] = normal[row - start] / length if length else 1.0 * (row == start)
            along += normal[row - start] * y[0, row]
            term, lost = times(normal[row - start], centre[0, row], centre[1, row])
            high, carry = _two_sum(high, term)
            low += carry + lost
        set_radial_row((indptr, indices, values), start, stop, radial, normal)
        variance[radial], y[0, radial], y[1, radial] = 0.0, along, 0.0
        target[0, radial], target[1, radial] = high, low
        # The multiplier gives the same curvature, without the cancellation in length − 1.
        stiffness = (length - 1) / compliance if length > 1 + 1e-6 else max(along, 0.0) / r
        for row in range(start, stop):
            variance[row], y[1, row] = 1 / stiffness, 0.0
            y[0, row] = y[0, row] - along * normal[row - start] if stiffness else 0.0
            target[0, row], carry = _two_sum(centre[0, row], r * normal[row - start])
            target[1, row] = carry + centre[1, row]


@exact_kernel
def gather_radial(rows: Rows, groups: Array, y: Array) -> None:
    """Moves the radial rows' multipliers to the balls' own rows."""
    indptr, _, values = rows
    for ball in range(groups.size - 1):
        radial = groups[-1] + ball
        shift = indptr[radial] - indptr[groups[ball]]
        for row in range(groups[ball], groups[ball + 1] if y[radial] else 0):
            for entry in range(indptr[row], indptr[row + 1]):
                if values[entry]:  # The radial row holds this row's entries times its share of n.
                    y[row] += y[radial] * values[entry + shift] / values[entry]
                    break
        y[radial] = 0.0
