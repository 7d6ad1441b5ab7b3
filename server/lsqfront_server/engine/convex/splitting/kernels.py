"""The compiled passes of one step. Their `numbers` come in the precision of their arrays.

For a grid's differences, x has the axes (channel, line, cell), and the state s has (group, member,
line, cell). The groups at one cell, and their members, run through the channels and then the
grid's axes. A share q for each group splits s into a dual part qs and a primal part (1 − q)s.
Along axis a of the grid, the next line is `strides[a]` further on, within runs of `sides[a]`.
The last axis is that of the cells.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel, summing_kernel


@inlined
def _neighbours(
    x: Array, line: int, row: int, strides: Array, sides: Array
) -> tuple[Array, Array, int]:
    """The earlier and the later cells of one line of differences, and its axis."""
    channel, axis = divmod(row, sides.size)
    own = x[channel, line]
    if axis == sides.size - 1:
        return own[:-1], own[1:], axis
    if line // strides[axis] % sides[axis] == sides[axis] - 1:
        return own[:0], own[:0], axis
    return own[:], x[channel, line + strides[axis]][:], axis


@kernel
def update(
    first: int,
    stop: int,
    x: Array,
    s: Array,
    q: Array,
    strides: Array,
    sides: Array,
    gains: Array,
    numbers: Array,
) -> None:
    """Moves s by the relaxed primal residual, and finds q from the proximal map."""
    relaxation, carried, share, most, one = numbers
    squares = np.empty(x.shape[2], x.dtype)
    for line in range(first, stop):
        for group in range(s.shape[0]):
            shares = q[group, line]
            squares[:] = 0
            for member in range(s.shape[1]):
                row = group * s.shape[1] + member
                earlier, later, axis = _neighbours(x, line, row, strides, sides)
                state, gain = s[group, member, line], gains[axis]
                for k in range(earlier.size):
                    z = (one - shares[k]) * state[k]
                    residual = gain * (later[k] - earlier[k]) - z
                    moved = z + carried * shares[k] * state[k] + relaxation * residual
                    state[k] = moved
                    squares[k] += moved * moved
            for k in range(squares.size):
                cut = most / np.sqrt(squares[k])
                shares[k] = cut if cut < share else share


@kernel
def add_adjoint(
    first: int,
    stop: int,
    out: Array,
    s: Array,
    q: Array,
    strides: Array,
    sides: Array,
    gains: Array,
    numbers: Array,
) -> None:
    """Adds Dᵀ(a(1 − q) − bq)s to `out`, for the `numbers` a, b, 1 and whether to clear it."""
    one = numbers[2]
    for line in range(first, stop):
        for channel in range(out.shape[0] if numbers[3] else 0):
            out[channel, line][:] = 0
        for group in range(s.shape[0]):
            for member in range(s.shape[1]):
                channel, axis = divmod(group * s.shape[1] + member, sides.size)
                a, b, total = gains[axis] * numbers[0], gains[axis] * numbers[1], out[channel, line]
                state, shares = s[group, member, line], q[group, line]
                for k in range(total.size):
                    total[k] -= (a * (one - shares[k]) - b * shares[k]) * state[k]
                if axis == sides.size - 1:
                    total = total[1:]
                elif line // strides[axis] % sides[axis]:
                    before = line - strides[axis]
                    state, shares = s[group, member, before], q[group, before]
                else:
                    continue
                for k in range(total.size):
                    total[k] += (a * (one - shares[k]) - b * shares[k]) * state[k]


@summing_kernel
def measure(
    first: int,
    stop: int,
    x: Array,
    s: Array,
    q: Array,
    strides: Array,
    sides: Array,
    gains: Array,
    knee: float,
) -> tuple[float, float, float, float]:
    """In double precision: the lengths beyond the knee, the squares up to it, qs·Dx and ‖qs‖²."""
    beyond = within = paired = dual = 0.0
    squares = np.empty(x.shape[2])
    for line in range(first, stop):
        for group in range(s.shape[0]):
            shares = q[group, line]
            squares[:] = 0
            for member in range(s.shape[1]):
                row = group * s.shape[1] + member
                earlier, later, axis = _neighbours(x, line, row, strides, sides)
                state, gain = s[group, member, line], gains[axis]
                for k in range(earlier.size):
                    step = gain * (np.float64(later[k]) - np.float64(earlier[k]))
                    part = np.float64(shares[k] * state[k])
                    squares[k] += step * step
                    paired += part * step
                    dual += part * part
            for k in range(squares.size):
                length = np.sqrt(squares[k])
                inside = length if length < knee else knee
                beyond += length - inside
                within += inside * inside
    return beyond, within, paired, dual


@kernel
def divide(
    first: int, stop: int, x: Array, linear: Array, fixed: Array, scaled: Array, numbers: Array
) -> None:
    """Sets x to (x + linear) / (fixed + factor × scaled), and to 0 where the divisor is.

    All have the axes (channel, line, cell), and all but x may have one channel or line for all.
    """
    factor, zero = numbers
    for channel in range(x.shape[0]):
        for line in range(first, stop):
            own = x[channel, line]
            added = linear[channel % linear.shape[0], line % linear.shape[1]]
            firm = fixed[channel % fixed.shape[0], line % fixed.shape[1]]
            varying = scaled[channel % scaled.shape[0], line % scaled.shape[1]]
            for k in range(own.size):
                divisor = firm[k] + factor * varying[k]
                own[k] = (own[k] + added[k]) / divisor if divisor > zero else zero


@kernel
def move(
    first: int, stop: int, image: Array, target: Array, z: Array, y: Array, numbers: Array
) -> None:
    """Sets z to s: itself, the relaxed primal residual, and y/ρ. An empty `target` is zero."""
    scale, relaxation, reciprocal = numbers
    image, target, z, y = image[first:stop], target[first:stop], z[first:stop], y[first:stop]
    for k in range(z.size):
        residual = scale * image[k] - target[k] if target.size else scale * image[k]
        z[k] += relaxation * (residual - z[k]) + reciprocal * y[k]


@kernel
def shrink(first: int, stop: int, s: Array, y: Array, weights: Array, numbers: Array) -> None:
    """Splits s for a squared, l1 or Huber loss of single rows. Empty `weights` are ones."""
    step, flatness, slope, penalty, zero = numbers
    s, y, weights = s[first:stop], y[first:stop], weights[first:stop]
    for k in range(s.size):
        own = step * weights[k] if weights.size else step
        excess, most = own / (own + flatness) * s[k], slope * own
        excess = most if excess > most else -most if excess < -most else excess
        excess = excess if own > zero else zero
        s[k] -= excess
        y[k] = penalty * excess


@kernel
def clip(
    first: int, stop: int, s: Array, y: Array, lower: Array, upper: Array, numbers: Array
) -> None:
    """Splits s for an interval."""
    s, y, lower, upper = s[first:stop], y[first:stop], lower[first:stop], upper[first:stop]
    penalty = numbers[0]
    for k in range(s.size):
        own, low, high = s[k], lower[k], upper[k]
        inside = low if own < low else high if own > high else own
        s[k], y[k] = inside, penalty * (own - inside)


@kernel
def add_target(
    first: int,
    stop: int,
    out: Array,
    z: Array,
    y: Array,
    target: Array,
    image: Array,
    numbers: Array,
) -> None:
    """Adds a(z + target − image) − by, for the `numbers` a, b and whether to clear `out`."""
    a, b, clears = numbers
    out, z, y = out[first:stop], z[first:stop], y[first:stop]
    target, image = target[first:stop], image[first:stop]
    if clears:
        out[:] = 0
    for k in range(out.size):
        wanted = z[k] + target[k] if target.size else z[k]
        out[k] += a * (wanted - image[k] if image.size else wanted) - b * y[k]
