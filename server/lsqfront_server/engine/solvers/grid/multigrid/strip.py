"""A thin grid, solved by elimination and checked by one more solve with its residual.

The grid looks the same from either end, so two threads eliminate from both ends at once, and
meet in a few middle cells.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.threads import Result, kernel, over_ranges, unsigned
from lsqfront_server.engine.solvers.grid.multigrid.band import Band, compiled_bandwidth
from lsqfront_server.engine.solvers.grid.multigrid.equation import IMMOVABLE, Equation, Sums
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout

THREADS_FROM = 30_000
"""On fewer cells, waking a thread takes longer than half of the elimination."""


def whole_band(layout: GridLayout) -> Band:
    return Band(_links_of_a_layer(layout), math.prod(layout.shape))


class Strip:
    """The work arrays for one solve at a time."""

    def __init__(self, layout: GridLayout) -> None:
        links, cells = _links_of_a_layer(layout), math.prod(layout.shape)
        self._layout, self._cells = layout, cells
        middle = min(compiled_bandwidth(links.shape[1]), cells)
        far = (cells - middle) // 2
        self._near = _Half(Band(links, cells - far), cells - far - middle, is_far=False)
        self._far = _Half(Band(links, far + middle), far, is_far=True)

    @property
    def nbytes(self) -> int:
        return 2 * self._near.band.nbytes + 16 * self._cells

    def solve(self, equation: Equation) -> tuple[Array, float, Sums]:
        """x in the model's order, its relative error, and its sums."""
        near, far, x = self._near, self._far, np.empty(self._cells)
        self._on_both(lambda half: half.eliminate(equation))
        self._eliminate_middle()
        self._meet(near.x, far.x)
        sums = Sums(*map(sum, zip(*self._on_both(lambda h: h.measure(equation, x)), strict=True)))
        self._meet(near.step, far.step)
        step = math.sqrt(sum(self._on_both(_Half.squared_step)))
        if not (1e-250 < sums.size < math.inf and step < math.inf):
            return self._layout.flatten(x), math.inf, sums
        # The rounding of the residual itself, which matters where the data nearly cancel.
        unseen = 4 * EPS * equation.field.peak * math.sqrt(x.size)
        error = (4 * step + unseen) / math.sqrt(sums.size) + 4 * EPS
        return self._layout.flatten(x), error, sums

    def _on_both(self, work: Callable[[_Half], Result]) -> list[Result]:
        halves = self._near, self._far
        if self._cells < THREADS_FROM:
            return list(map(work, halves))
        return over_ranges(lambda first, _: work(halves[first]), (0, 1, 2))

    def _eliminate_middle(self) -> None:
        near, far = self._near, self._far
        near.band.masses[near.middle] += far.band.masses[far.middle][::-1]
        own, other = near.band.fill[near.middle], far.band.fill[far.middle]
        for lane in range(len(own) - 1):
            own[: -1 - lane, lane] += other[: -1 - lane, lane][::-1]
        near.band.eliminate(near.middle.start, near.middle.stop)

    def _meet(self, near_x: Array, far_x: Array) -> None:
        """Solves for the middle cells, once both halves have done their forward substitution."""
        band, middle = self._near.band, self._near.middle
        near_x[middle] += far_x[self._far.middle][::-1]
        band.forward(middle.start, middle.stop, near_x)
        band.backward(middle.start, middle.stop, near_x)
        far_x[self._far.middle] = near_x[middle][::-1]


class _Half:
    """The cells from one end to the middle. The near half answers for the middle too."""

    def __init__(self, band: Band, outer: int, is_far: bool) -> None:
        self.band, self.middle = band, slice(outer, band.size)
        self.x, self.step = np.zeros(band.masses.size), np.zeros(band.masses.size)
        self._outer, self._is_far = outer, is_far
        self._owned = outer if is_far else band.size

    def eliminate(self, equation: Equation) -> None:
        _load(*self._given(equation), self.band.masses, self.x)
        if equation.source is not None:
            self.x[: self._owned] += self._own(equation.source)
        self.band.eliminate(0, self._outer)
        self.band.forward(0, self._outer, self.x)

    def measure(self, equation: Equation, whole_x: Array) -> Sums:
        """Completes x, and starts to solve for its residual."""
        self.band.backward(0, self._outer, self.x)
        fit, size = _residual_of_masses(*self._given(equation), self.x, self.step, whole_x)
        roughness = self.band.add_flows(self._owned, self.x, self.step)
        if equation.source is not None:
            self.step[: self._owned] += (source := self._own(equation.source))
            self.step[: self._owned] += EPS * np.abs(source)  # Its rounding, at its worst.
        self.band.forward(0, self._outer, self.step)
        return Sums(fit, roughness, size)

    def squared_step(self) -> float:
        self.band.backward(0, self._outer, self.step)
        return float(np.einsum("i,i", *[self.step[: self._owned]] * 2))

    def _given(self, equation: Equation) -> tuple[int, bool, Array, Array, float]:
        field = equation.field
        return (
            self._owned,
            self._is_far,
            field.weights.ravel(),
            field.target.ravel(),
            equation.scale,
        )

    def _own(self, cells: Array) -> Array:
        return cells.ravel()[:: -1 if self._is_far else 1][: self._owned]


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
def _load(
    count: int, is_far: bool, weights: Array, target: Array, scale: float, masses: Array,
    side: Array,
) -> None:  # fmt: skip
    for k in range(count):
        cell = unsigned(weights.size - 1 - k if is_far else k)
        masses[k] = mass = min(scale * np.float64(weights[cell]), IMMOVABLE)
        side[k] = mass * target[cell]
    masses[count:] = side[count:] = 0


@kernel
def _residual_of_masses(
    count: int, is_far: bool, weights: Array, target: Array, scale: float, x: Array, side: Array,
    whole_x: Array,
) -> tuple[float, float]:  # fmt: skip
    """Also copies x to its place in the whole, and returns Σw(target − x)² and xᵀx."""
    fit = size = 0.0
    for k in range(count):
        cell = unsigned(weights.size - 1 - k if is_far else k)
        weight, misfit = np.float64(weights[cell]), target[cell] - x[k]
        side[k], whole_x[cell] = min(scale * weight, IMMOVABLE) * misfit, x[k]
        fit += weight * misfit * misfit
        size += x[k] * x[k]
    side[count:] = 0
    return fit, size
