"""Compiled passes for a sum of the lengths of a grid's differences.

x has the axes (channel, line, cell). The state s has (group, member, line, cell), where the groups
at one cell and their members run through the channels and then the grid's axes. A share q for
each group splits s into the dual part qs and the primal part (1 − q)s. Along axis a of the grid,
the next line is `strides[a]` further on, within runs of `sides[a]`; the last axis is the cells'.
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
    """Adds Dᵀ(a(1 − q) − bq)s to `out`, for the `numbers` a, b and 1."""
    one = numbers[2]
    for line in range(first, stop):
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
