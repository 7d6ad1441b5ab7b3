"""The exact solve that ends a V-cycle, once coarsening has left a single line of cells."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.threads import kernel


@kernel
def solve_line(
    mass: Array, residual: Array, step: Array, links: Array, stride: int, floats: bool
) -> tuple[float, float]:
    """Tridiagonal elimination in positive terms alone, so that no small mass cancels away.

    Cell k is at `k * stride` of the flat arrays, and `links[k]` joins it to the next. If the
    line `floats`, its last cell is held at zero. Returns residual·step and step·step.
    """
    count = links.size
    kept, moved = np.empty(count), np.empty(count)
    held = pull = 0.0
    for k in range(count):
        held, pull = held + mass[k * stride], pull + residual[k * stride]
        inverse = 0.0 if floats and k == count - 1 else 1 / (held + links[k])
        kept[k], moved[k] = links[k] * inverse, pull * inverse
        held, pull = held * kept[k], pull * kept[k]
    value = energy = squares = 0.0
    for k in range(count - 1, -1, -1):
        value = moved[k] + kept[k] * value
        step[k * stride] = value
        energy += residual[k * stride] * value
        squares += value * value
    return energy, squares
