"""The inner loops, for ½‖b − Ax‖² + Σ tⱼ|xⱼ − cⱼ| within bounds.

`downhill` is Aᵀ(b − Ax). `pieces` has a row for each unknown: t, c, and its bounds, between which
c lies. The support is the unknowns that are at neither a kink nor a bound.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, summing_kernel, unsigned

DEPENDENT = 1e-12
"""A column with less than this share of its square outside the others' span depends on them."""
SHIFT = 4e-15
"""Of the factor's diagonal. It outweighs the Gram matrix's rounding, so each step goes downhill."""
LONGEST_EXCHANGE = 1e3
"""Times the size of x. A longer step in the null space would end on mere rounding."""
WORK_PER_CALL = 2e8
"""Products: about a tenth of a second, after which limits and Ctrl-C are heeded."""


@inlined
def _best(value: float, downhill: float, square: float, pieces: Array, j: int) -> float:
    """Where the cost is least along one axis."""
    moved = value - pieces[j, 1] + downhill / square
    shrunk = max(abs(moved) - pieces[j, 0] / square, 0.0)
    return min(max(pieces[j, 1] + math.copysign(shrunk, moved), pieces[j, 2]), pieces[j, 3])


@inlined
def _is_inside(value: float, pieces: Array, j: int) -> bool:
    return pieces[j, 2] < value < pieces[j, 3] and (value != pieces[j, 1] or pieces[j, 0] == 0)


@inlined
def _slope(value: float, pieces: Array, j: int) -> float:
    return math.copysign(pieces[j, 0], value - pieces[j, 1])


@inlined
def _end(value: float, change: float, pieces: Array, j: int) -> float:
    """The next kink or bound in the direction of `change`."""
    if pieces[j, 0] > 0 and (value > pieces[j, 1]) != (change > 0):
        return float(pieces[j, 1])
    return float(pieces[j, 3] if change > 0 else pieces[j, 2])


@inlined
def _subtract(target: Array, factor: float, row: Array) -> None:
    for i in range(target.size):
        target[i] -= factor * row[i]


@inlined
def _dot(one: Array, other: Array) -> float:
    total = 0.0
    for i in range(one.size):
        total += one[i] * other[i]
    return total


@summing_kernel
def subtract_product(target: Array, gram: Array, x: Array) -> None:
    """Reads only the rows at which x is not zero, four at a time."""
    rows = np.flatnonzero(x)
    for k in range(3, rows.size, 4):
        a, b, c, d = rows[k - 3], rows[k - 2], rows[k - 1], rows[k]
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        ga, gb, gc, gd = gram[a], gram[b], gram[c], gram[d]
        for i in range(target.size):
            target[i] -= xa * ga[i] + xb * gb[i] + xc * gc[i] + xd * gd[i]
    for j in rows[rows.size // 4 * 4 :]:
        _subtract(target, x[j], gram[j])


@summing_kernel
def gram_passes(
    gram: Array, pieces: Array, slack: Array, x: Array, downhill: Array, is_factored: Array
) -> bool:
    """Cycles until no slope is beyond its `slack`, and says so; or for as long as it would take
    to bring the factor up to date, so that the cheaper of the two always gets its chance.
    """
    spent = 0.0
    while True:
        moved = support = stale = 0
        for j in range(x.size):
            new = _best(x[j], downhill[j], gram[j, j], pieces, j) if gram[j, j] else x[j]
            if abs(new - x[j]) * gram[j, j] > slack[j] or (
                new != x[j] and not _is_inside(new, pieces, j)
            ):
                _subtract(downhill, new - x[j], gram[j])
                x[j], moved = new, moved + 1
            is_inside = gram[j, j] > 0 and _is_inside(x[j], pieces, j)
            support, stale = support + is_inside, stale + (is_inside != is_factored[j])
        spent += (moved + 1) * x.size
        if not moved or spent >= min(stale * support**2 / 8, WORK_PER_CALL):
            return not moved


@summing_kernel
def column_pass(
    starts: Array,
    rows: Array,
    entries: Array,
    squares: Array,
    pieces: Array,
    slack: Array,
    x: Array,
    residual: Array,
) -> bool:
    """One cycle over the columns of a CSC matrix. Says whether every slope was within `slack`."""
    is_settled = True
    for j in range(x.size):
        downhill, first, stop = 0.0, unsigned(starts[j]), unsigned(starts[j + 1])
        for k in range(first, stop):
            downhill += entries[k] * residual[unsigned(rows[k])]
        new = _best(x[j], downhill, squares[j], pieces, j)
        change, x[j] = new - x[j], new
        is_settled &= abs(change) * squares[j] <= slack[j]
        if change != 0:
            for k in range(first, stop):
                residual[unsigned(rows[k])] -= change * entries[k]
    return is_settled


@summing_kernel
def _forward(upper: Array, vector: Array) -> None:
    for i in range(vector.size):
        vector[i] /= upper[i, i]
        _subtract(vector[i + 1 :], vector[i], upper[i, i + 1 :])


@summing_kernel
def _backward(upper: Array, vector: Array) -> None:
    for i in range(vector.size - 1, -1, -1):
        vector[i] = (vector[i] - _dot(vector[i + 1 :], upper[i, i + 1 :])) / upper[i, i]


@summing_kernel
def _remove(upper: Array, order: Array, count: int, place: int) -> None:
    """Takes a column out of the factor, and restores its triangle by Givens rotations."""
    last = count - 1
    for i in range(place + 1):
        row = upper[i, place:count]
        for k in range(row.size - 1):
            row[k] = row[k + 1]
    for i in range(place, last):
        order[i] = order[i + 1]
        above, below, shifted = upper[i, i:last], upper[i + 1, i + 1 : count], upper[i + 1, i:last]
        length = math.hypot(above[0], below[0])
        cosine, sine, turned = above[0] / length, below[0] / length, np.empty(above.size)
        for k in range(above.size):
            turned[k] = cosine * below[k] - sine * above[k]
            above[k] = cosine * above[k] + sine * below[k]
        for k in range(above.size):
            shifted[k] = turned[k]


@summing_kernel
def _prune(x: Array, pieces: Array, upper: Array, order: Array, is_factored: Array) -> int:
    """Takes out of the factor what has left the support, and counts the rest."""
    count = int(is_factored.sum())
    for place in range(count - 1, -1, -1):
        if not _is_inside(x[order[place]], pieces, order[place]):
            is_factored[order[place]] = False
            _remove(upper, order, count, place)
            count -= 1
    return count


@summing_kernel
def _room(x: Array, pieces: Array, unknowns: Array, change: Array, sign: float) -> float:
    """The step along ±`change` to the first kink or bound."""
    step = np.inf
    for k, j in enumerate(unknowns):
        if change[k] != 0:
            step = min(step, abs((_end(x[j], sign * change[k], pieces, j) - x[j]) / change[k]))
    return sign * step


@summing_kernel
def _advance(x: Array, pieces: Array, unknowns: Array, change: Array, step: float) -> None:
    """An unknown that reaches a kink or bound lands on it exactly."""
    for k, j in enumerate(unknowns):
        end = _end(x[j], math.copysign(1.0, step) * change[k], pieces, j)
        has_arrived = abs(step * change[k]) > (1 - 1e-14) * abs(end - x[j])
        x[j] = end if has_arrived else x[j] + step * change[k]


@summing_kernel
def solve_on_support(
    gram: Array,
    pieces: Array,
    x: Array,
    downhill: Array,
    upper: Array,
    order: Array,
    is_factored: Array,
) -> bool:
    """Moves to the minimum over the support, less the unknowns that meet a kink on the way.

    `upper` is the Cholesky factor for the unknowns in `order`, and is updated to suit. Returns
    False if it paused, to be called again.
    """
    count, before, work = _prune(x, pieces, upper, order, is_factored), x.copy(), 0.0
    for new in range(x.size):
        while not is_factored[new] and _is_inside(x[new], pieces, new) and gram[new, new]:
            if work >= WORK_PER_CALL:
                break
            change, order[count], work = np.empty(count + 1), new, work + count * count
            unknowns = order[: count + 1]
            for k, j in enumerate(unknowns):
                change[k] = gram[new, j]
            _forward(upper, change[:count])
            pivot = (1 + SHIFT) * change[count] - _dot(change[:count], change[:count])
            if pivot > DEPENDENT * change[count]:
                change[count] = math.sqrt(pivot)
                for k in range(count + 1):
                    upper[k, count] = change[k]
                is_factored[new], count = True, count + 1
                break
            # Ax is constant along this direction, so x follows it until some unknown leaves.
            _backward(upper, change[:count])
            change[count], descent, size = -1.0, 0.0, 0.0
            for k, j in enumerate(unknowns):
                descent += change[k] * (downhill[j] - _slope(x[j], pieces, j))
                size += abs(x[j] - pieces[j, 1]) * math.sqrt(gram[j, j] / gram[new, new])
            step = _room(x, pieces, unknowns, change, math.copysign(1.0, descent))
            if not abs(step) <= LONGEST_EXCHANGE * size:
                step = _room(x, pieces, unknowns, change, -math.copysign(1.0, descent))
            if not abs(step) <= LONGEST_EXCHANGE * size:
                break
            _advance(x, pieces, unknowns, change, step)
            count = _prune(x, pieces, upper, order, is_factored)
    subtract_product(downhill, gram, x - before)
    before = x.copy()
    left = 1.0  # Each partial step leaves this share of every slope that is to be cancelled.
    while left > 0 and work < WORK_PER_CALL:
        change, unknowns, work = np.empty(count), order[:count], work + 2 * count * count
        for k, j in enumerate(unknowns):
            change[k] = left * (downhill[j] - _slope(x[j], pieces, j))
        _forward(upper, change)
        _backward(upper, change)
        step = min(_room(x, pieces, unknowns, change, 1.0), 1.0)
        _advance(x, pieces, unknowns, change, step)
        count, left = _prune(x, pieces, upper, order, is_factored), left * (1 - step)
    subtract_product(downhill, gram, x - before)
    return not left > 0


@summing_kernel
def excesses(pieces: Array, x: Array, downhill: Array) -> Array:
    """How far each slope is beyond what keeps its unknown at the kink; inf for one that has left.

    It is negative for a slope that is within that.
    """
    found = np.empty(x.size)
    for j in range(x.size):
        is_blocked = pieces[j, 3 if downhill[j] > 0 else 2] == x[j]
        found[j] = (0.0 if is_blocked else abs(downhill[j])) - pieces[j, 0]
        if x[j] != pieces[j, 1] or (pieces[j, 0] == 0 and _is_inside(x[j], pieces, j)):
            found[j] = np.inf
    return found


@summing_kernel
def scaled_dual(pieces: Array, x: Array, downhill: Array, errors: Array) -> tuple[float, float]:
    """The factor that makes the residual dual feasible, and the l1 terms' share of the gap then.

    Both hold for any slopes within `errors` of `downhill`.
    """
    scale = 1.0
    for j in range(x.size):
        rising = downhill[j] + errors[j] if x[j] < pieces[j, 3] else 0.0
        falling = errors[j] - downhill[j] if x[j] > pieces[j, 2] else 0.0
        if scale * max(rising, falling) > pieces[j, 0]:
            scale = pieces[j, 0] / max(rising, falling)
    gap = 0.0
    for j in range(x.size):
        along = downhill[j] if x[j] > pieces[j, 1] else -downhill[j]
        gap += abs(x[j] - pieces[j, 1]) * max(pieces[j, 0] - scale * (along - errors[j]), 0.0)
    return scale, gap
