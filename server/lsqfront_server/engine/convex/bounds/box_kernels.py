"""The vector work of projected conjugate gradients. `downhill` is minus half the gradient."""

from __future__ import annotations

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, summing_kernel


@inlined
def _within(change: float, value: float, lower: float, upper: float) -> float:
    """The change, or zero if it leads straight out of the bounds."""
    is_blocked = ((value <= lower) & (change <= 0)) | ((value >= upper) & (change >= 0))
    return 0.0 if is_blocked else change


@summing_kernel
def project(
    x: Array, lower: Array, upper: Array, downhill: Array, gains: Array, residual: Array
) -> tuple[float, float, float]:
    """Sets `residual` to the projection of `downhill` on the moves that the bounds allow.

    Returns its scaled products with itself and with the one before, and x's with itself.
    """
    energy = overlap = size = 0.0
    for i in range(x.size):
        new = _within(downhill[i], x[i], lower[i], upper[i])
        energy += gains[i] * new * new
        overlap += gains[i] * new * residual[i]
        size += x[i] * x[i] / gains[i]
        residual[i] = new
    return energy, overlap, size


@summing_kernel
def turn(
    x: Array, lower: Array, upper: Array, residual: Array, gains: Array, beta: float, way: Array
) -> float:
    """Sets the next direction, and returns the slope along it."""
    slope = 0.0
    for i in range(x.size):
        is_held = (residual[i] == 0) & ((x[i] <= lower[i]) | (x[i] >= upper[i]))
        new = _within(gains[i] * residual[i] + beta * way[i], x[i], lower[i], upper[i])
        way[i] = 0.0 if is_held else new
        slope += residual[i] * way[i]
    return slope


@summing_kernel
def advance(x: Array, lower: Array, upper: Array, length: float, way: Array, moved: Array) -> int:
    """Sets `moved` to the clipped step from x, and returns how many entries were clipped."""
    clipped = 0
    for i in range(x.size):
        value = x[i] + length * way[i]
        moved[i] = min(max(value, lower[i]), upper[i])
        clipped += (value < lower[i]) | (value > upper[i])
    return clipped
