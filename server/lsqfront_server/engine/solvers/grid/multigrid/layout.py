"""The order in which the kernels hold a grid's cells."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences
from lsqfront_server.engine.backend.threads import THREADS, over_ranges
from lsqfront_server.engine.solvers.grid.multigrid import passes
from lsqfront_server.engine.solvers.grid.multigrid.band import BANDWIDTHS

CELLS_PER_THREAD = 100_000
"""With fewer, waking a thread takes longer than the work that it saves."""
SHORT_ROW = 200
"""Starting a shorter row costs the kernels about as much as its arithmetic."""
FEW_SLABS = 32
"""Too few to share among threads."""
WEAK = 0.4
"""Relaxation does not smooth along an axis whose links are less than this of the strongest."""


class GridLayout:
    """Maps flat vectors to the kernels' three axes, with rows long enough to vectorise.

    A thin grid has its longest axis first instead, which makes its matrix a narrow band.
    """

    def __init__(self, differences: GridDifferences) -> None:
        grid, diagonals = differences.grid, differences.diagonals
        sizes = zip(differences.spacing or (1.0,) * len(grid), grid, strict=True)
        spacing = np.array([size for size, side in sizes if side > 1])
        self.unit = float(spacing.min()) ** -2
        """The strongest link. The kernels' Laplacian is DᵀD divided by it."""
        spacing /= spacing.min()
        self._given = [side for side in grid if side > 1]
        self._order = list(range(len(self._given)))
        self.diagonals = diagonals and len(self._given) > 1
        self.neighbours = 3 ** len(self._given) - 1 if self.diagonals else 2 * len(self._given)
        longest = int(np.argmax(self._given))
        across = [side for axis, side in enumerate(self._given) if axis != longest]
        bandwidth = math.prod(across) + self.diagonals * (1 + sum(across[1:]))
        self.is_thin = bandwidth <= BANDWIDTHS[-1]
        if self.is_thin:
            self._order.insert(0, self._order.pop(longest))
        elif self._given[-1] < min(SHORT_ROW, max(self._given) / 2):
            self._order.append(self._order.pop(longest))
        if not self.is_thin and spacing[self._order[-1]] ** -2 < WEAK:
            # The cycle always merges columns, so their links must be strong.
            self._order.append(self._order.pop(int(spacing[self._order].argmin())))
        outer = [self._given[axis] for axis in self._order[:-1]]
        if outer and outer[0] < min(FEW_SLABS, outer[-1] / 2):
            self._order[:2] = self._order[1::-1]
        self.sides = [self._given[axis] for axis in self._order]
        *outer, width = self.sides
        slabs, rows, *_ = *outer, 1, 1
        self.shape = slabs, rows, width
        self.spacing = tuple(spacing[self._order].tolist())
        *outer_sizes, last = self.spacing
        whole = GridDifferences(self.shape, self.diagonals, (*(*outer_sizes, 1.0, 1.0)[:2], last))
        self.links = np.zeros((2, 2, 2))
        """The weight of a link, by whether it crosses slabs, rows and columns."""
        for step in whole.steps():
            self.links[tuple(map(abs, step))] = whole.gain(step) ** 2

    @property
    def stiffness(self) -> list[float]:
        """The links that join two layers, summed, per cell. The cycle has these for diagonals."""
        counts = [np.array([1, 2 - 2 / side]) for side in self.shape]
        return [
            float(first @ self.links.take(1, axis) @ second)
            for axis, (first, second) in zip(
                (2, 1, 0), itertools.combinations(counts, 2), strict=True
            )
        ][::-1]

    def spread(self, flat: Array) -> Array:
        """Always read-only, since Numba would compile a kernel again for a writable array."""
        cells = np.ascontiguousarray(flat.reshape(self._given).transpose(self._order))
        cells = cells.reshape(self.shape)
        cells.flags.writeable = False
        return cells

    def flatten(self, cells: Array) -> Array:
        return cells.reshape(self.sides).transpose(np.argsort(self._order)).ravel()

    def laplacian(self, cells: Array) -> Array:
        """Lx, flat, for an x that is in the kernels' order already."""
        out, cells = np.empty(self.shape), cells.reshape(self.shape)
        cells.flags.writeable = False
        over_slabs(passes.laplacian, self.shape, cells, self.links, out)
        return out.ravel()


def over_slabs(work: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> list[Any]:
    """The results of `work(first, stop, *arguments)` on all cores. Each `first` is even."""
    slabs = shape[0]
    threads = min(THREADS, slabs // 8, math.prod(shape) // CELLS_PER_THREAD)
    if threads < 2:
        return [work(0, slabs, *arguments)]
    parts = max(threads, min(2 * threads, slabs // 64))
    edges = [slabs * part // parts // 2 * 2 for part in range(parts)]
    return over_ranges(work, [*edges, slabs], *arguments)
