"""A thin grid, solved by elimination and checked by one more solve with its residual."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.threads import kernel, unsigned
from lsqfront_server.engine.solvers.grid.multigrid.band import Band, Lanes
from lsqfront_server.engine.solvers.grid.multigrid.equation import IMMOVABLE, Equation, Sums
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout


class Strip(Band):
    """The whole grid as one band, with the work arrays for one solve at a time."""

    def __init__(self, layout: GridLayout) -> None:
        super().__init__(_links_of_a_layer(layout), math.prod(layout.shape))
        self._step = np.zeros(self.masses.size)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._step.nbytes

    def solve(self, equation: Equation) -> tuple[Array, float, Sums]:
        """x, its relative error, and its sums."""
        field, size = equation.field, self.size
        given = field.weights.ravel(), field.target.ravel(), equation.scale
        x, step = np.empty(self._step.size), self._step
        _load(*given, self.masses, x)
        if equation.source is not None:
            x[:size] += equation.source.ravel()
        self.eliminate()
        self.substitute(x)

        sums = Sums(*_residual(*given, self.lanes, self.links, x, step))
        if equation.source is not None:
            step[:size] += equation.source.ravel()
            step[:size] += EPS * np.abs(equation.source.ravel())  # Its rounding, at its worst.
        self.substitute(step)
        # The rounding of the residual itself matters where the data nearly cancel.
        bound = 4 * (norm(step) + EPS * field.peak * math.sqrt(size))
        is_in_range = 1e-250 < sums.size < math.inf and bound < math.inf
        return x[:size], bound / math.sqrt(sums.size) + 4 * EPS if is_in_range else math.inf, sums


def _links_of_a_layer(layout: GridLayout) -> Array:
    across = layout.sides[1:]
    differences = GridDifferences((2, *across), layout.diagonals, layout.spacing)
    pairs = differences.to_sparse().indices.reshape(-1, 2)
    is_own = pairs[:, 0] < math.prod(across)
    earlier, later = pairs[is_own].T
    links = np.zeros((math.prod(across), (later - earlier).max()))
    links[earlier, later - earlier - 1] = differences.row_gains()[is_own] ** 2
    return links


@kernel
def _load(weights: Array, target: Array, scale: float, masses: Array, side: Array) -> None:
    for k in range(weights.size):
        masses[k] = mass = min(scale * np.float64(weights[k]), IMMOVABLE)
        side[k] = mass * target[k]
    side[weights.size :] = 0


@kernel
def _residual(
    weights: Array, target: Array, scale: float, lanes: Lanes, links: Array, x: Array, out: Array
) -> tuple[float, float, float]:
    """Sets `out` to mass · (target − x) − Lx, and returns the `Sums`."""
    out[:] = 0
    place, fit, roughness, size = 0, 0.0, 0.0, 0.0
    for k in range(weights.size):
        weight, misfit = np.float64(weights[k]), target[k] - x[k]
        inflow, squares = min(scale * weight, IMMOVABLE) * misfit, 0.0
        for j in range(len(lanes)):
            other = unsigned(k + 1 + j)
            rise = x[other] - x[k]
            flow = links[unsigned(place), j] * rise if k + 1 + j < weights.size else 0.0
            out[other] -= flow
            inflow += flow
            squares += flow * rise
        out[k] += inflow
        fit, roughness, size = fit + weight * misfit**2, roughness + squares, size + x[k] ** 2
        place = place + 1 if place + 1 < len(links) else 0
    return fit, roughness, size
