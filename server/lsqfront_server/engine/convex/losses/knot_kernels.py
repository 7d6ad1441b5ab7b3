"""Fits ½ Σ w(x − y)² + Σ u β by a spline with given knots, where β are its jumps.

Of order 1 it is constant from each knot to the next, and its last knot is one past the samples. Of
order 2 it is linear between them, and β are the jumps in its slope. u is zero at the end knots.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel, summing_kernel

Samples: TypeAlias = tuple[Array, Array, Array]
"""Positions, weights and values."""


@summing_kernel
def moments(samples: Samples, knots: Array) -> Array:
    """Σ of w, wd, wd², wy and wyd from each knot up to the next, with d the distance from it."""
    t, w, y = samples
    found = np.zeros((knots.size, 5))
    for j in range(knots.size):
        first, stop = knots[j], knots[j + 1] if j + 1 < knots.size else y.size
        places, weights, values = t[first:stop], w[first:stop], y[first:stop]
        s0 = s1 = s2 = y0 = y1 = 0.0
        for i in range(places.size):
            weight, d = weights[i], places[i] - places[0]
            s0, s1, s2 = s0 + weight, s1 + weight * d, s2 + weight * d * d
            y0, y1 = y0 + weight * values[i], y1 + weight * values[i] * d
        found[j, 0], found[j, 1], found[j, 2], found[j, 3], found[j, 4] = s0, s1, s2, y0, y1
    return found


@kernel
def _fit(order: int, t: Array, knots: Array, sums: Array, u: Array, c: Array, beta: Array) -> None:
    """Sets the values c at the knots, and the jumps."""
    count = knots.size
    if order == 1:
        for j in range(count - 1):
            c[j] = (sums[j, 3] + u[j + 1] - u[j]) / sums[j, 0]
            beta[j] = c[j] - c[j - 1] if j else 0.0
        return
    diagonal = side = 0.0
    for j in range(count - 1):  # Thomas's algorithm, with its multipliers in beta.
        inverse = 1 / (t[knots[j + 1]] - t[knots[j]])
        first, second = sums[j, 1] * inverse, sums[j, 2] * inverse**2
        moved = (sums[j, 4] + u[j + 1] - u[j]) * inverse
        pivot = 1 / (diagonal + sums[j, 0] - 2 * first + second)
        c[j], beta[j] = (side + sums[j, 3] - moved) * pivot, (first - second) * pivot
        diagonal, side = second - beta[j] * (first - second), moved - c[j] * (first - second)
    c[count - 1], later = (side + sums[count - 1, 3]) / (diagonal + sums[count - 1, 0]), 0.0
    for j in range(count - 2, -1, -1):
        c[j] -= beta[j] * c[j + 1]
        slope = (c[j + 1] - c[j]) / (t[knots[j + 1]] - t[knots[j]])
        beta[j + 1], later = later - slope, slope


@kernel
def reduced(
    order: int, t: Array, knots: Array, sums: Array, u: Array, known: Array, reach: int
) -> tuple[int, Array, Array]:
    """Drops knots, in place, until each jump has the sign of its u. Gives their count, c and β.

    On the way from the `known` jumps to the fit, a knot goes if it is the first to reach zero
    within `reach` knots. With a reach over all of them, the cost can only fall.
    """
    count = knots.size
    c, beta, lengths = np.zeros(count), np.zeros(count), np.empty(count)
    while True:
        _fit(order, t, knots[:count], sums, u, c, beta)
        least = np.inf
        for j in range(count):
            lengths[j] = known[j] / (known[j] - beta[j]) if beta[j] * u[j] < 0 else np.inf
            least = min(least, lengths[j])
        if least == np.inf:
            return count, c, beta
        kept = 1
        for j in range(1, count):
            is_first = lengths[j] < np.inf
            for other in range(max(j - reach, 0), min(j + reach + 1, count) if is_first else 0):
                if lengths[other] < lengths[j]:
                    is_first = False
                    break
            if is_first:
                d, into = t[knots[j]] - t[knots[kept - 1]], sums[kept - 1]
                into[2] += sums[j, 2] + d * (2 * sums[j, 1] + d * sums[j, 0])
                into[1] += sums[j, 1] + d * sums[j, 0]
                into[4] += sums[j, 4] + d * sums[j, 3]
                into[0] += sums[j, 0]
                into[3] += sums[j, 3]
                continue
            knots[kept], u[kept] = knots[j], u[j]
            known[kept] = known[j] + least * (beta[j] - known[j])
            for k in range(5):
                sums[kept, k] = sums[j, k]
            kept += 1
        count = kept


@summing_kernel
def evaluated(
    order: int, samples: Samples, knots: Array, u: Array, c: Array, x: Array, dual: Array
) -> tuple[float, float]:
    """Sets x, and u between the knots. Gives Σ w(x − y)², and the same of what u leaves unmet."""
    t, w, y = samples
    fit = unmet = before = 0.0
    for j in range(knots.size - 1):
        first, stop = knots[j], knots[j + 1]
        total, dual[first] = 0.0, u[j]
        if order == 1:
            for i in range(first, stop):
                x[i], dual[i] = c[j], u[j] + total
                total += w[i] * (c[j] - y[i])
                fit += w[i] * (c[j] - y[i]) ** 2
            unmet += (u[j + 1] - u[j] - total) ** 2 / w[stop - 1]
            continue
        inverse, rise, x[first] = 1 / (t[stop] - t[first]), 0.0, c[j]
        slope = (c[j + 1] - c[j]) * inverse
        for i in range(first + 1, stop):
            x[i], dual[i] = c[j] + slope * (t[i] - t[first]), total
            rise += w[i] * (y[i] - x[i])
            total += rise * (t[i + 1] - t[i])
            fit += w[i] * (x[i] - y[i]) ** 2
        tilt, miss = (u[j + 1] - u[j] - total) * inverse, y[first] - c[j]
        for i in range(first + 1, stop):
            dual[i] += u[j] + tilt * (t[i] - t[first])
        fit += w[first] * miss**2
        unmet += (w[first] * miss - tilt + before) ** 2 / w[first]
        before = tilt + rise
    if order == 2:
        x[-1], miss = c[knots.size - 1], y[-1] - c[knots.size - 1]
        fit += w[-1] * miss**2
        unmet += (w[-1] * miss + before) ** 2 / w[-1]
    return fit, unmet


@kernel
def extended(
    knots: Array, beta: Array, dual: Array, prices: Array, margin: float
) -> tuple[Array, Array, Array, float]:
    """The knots, their u and their jumps, with a new one at the peak of each run in which u
    exceeds its price; and the largest such ratio.
    """
    room = knots[-1] + 1
    found, u, known = np.empty(room, np.int64), np.empty(room), np.empty(room)
    count, worst = 0, 1.0
    for j in range(knots.size):
        found[count], known[count] = knots[j], beta[j] if 0 < j < knots.size - 1 else 0.0
        u[count] = dual[knots[j]] if j < knots.size - 1 else 0.0
        count, peak = count + 1, 0.0
        for i in range(knots[j] + 1, knots[j + 1] if j + 1 < knots.size else 0):
            if abs(dual[i]) <= prices[i]:
                peak = 0.0
                continue
            ratio = dual[i] / prices[i]
            worst = max(worst, abs(ratio))
            if abs(ratio) > 1 + margin and (ratio * peak <= 0 or abs(ratio) > abs(peak)):
                count += ratio * peak <= 0
                peak, found[count - 1], known[count - 1] = ratio, i, 0.0
                u[count - 1] = np.copysign(prices[i], ratio)
    return found[:count], u[:count], known[:count], worst
