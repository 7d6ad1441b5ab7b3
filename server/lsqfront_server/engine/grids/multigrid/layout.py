"""The order in which the kernels hold a grid's cells."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.grids.multigrid import passes
from lsqfront_server.engine.grids.multigrid.band import REACHES
from lsqfront_server.engine.grids.multigrid.slabs import over_slabs

SHORT_ROW = 200
FEW_SLABS = 32
"""Too few to share among threads."""


class GridLayout:
    """Maps flat vectors to the kernels' three axes, with rows long enough to vectorise.

    A thin grid has its longest axis first instead, which makes its matrix a narrow band.
    """

    def __init__(self, grid: tuple[int, ...], diagonals: bool) -> None:
        self._given = [side for side in grid if side > 1]
        self._order = list(range(len(self._given)))
        longest = int(np.argmax(self._given))
        across = [side for axis, side in enumerate(self._given) if axis != longest]
        self.diagonals = diagonals and len(self._given) > 1
        self.neighbours = 3 ** len(self._given) - 1 if self.diagonals else 2 * len(self._given)
        reach = math.prod(across) + self.diagonals * (1 + sum(across[1:]))
        self.is_thin = reach <= REACHES[-1]
        if self.is_thin:
            self._order.insert(0, self._order.pop(longest))
        elif self._given[-1] < min(SHORT_ROW, max(self._given) / 2):
            self._order.append(self._order.pop(longest))
        outer = [self._given[axis] for axis in self._order[:-1]]
        if outer and outer[0] < min(FEW_SLABS, outer[-1] / 2):
            self._order[:2] = self._order[1::-1]
        self.sides = [self._given[axis] for axis in self._order]
        *outer, width = self.sides
        slabs, rows, *_ = *outer, 1, 1
        self.shape = slabs, rows, width

    @property
    def stiffness(self) -> list[float]:
        """How many links join two layers, per cell. The cycle has these for the diagonals."""
        reach = [3 - 2 / side if self.diagonals else 1.0 for side in self.shape]
        return [math.prod(reach) / own for own in reach]

    def spread(self, flat: Array) -> Array:
        """Always read-only, since Numba would compile a kernel again for a writable array."""
        cells = np.ascontiguousarray(flat.reshape(self._given).transpose(self._order))
        cells = cells.reshape(self.shape)
        cells.flags.writeable = False
        return cells

    def flatten(self, cells: Array) -> Array:
        return cells.reshape(self.sides).transpose(np.argsort(self._order)).ravel()

    def bends(self, cells: Array) -> Array:
        """Lx, flat, for an x that is in the kernels' order already."""
        out, cells = np.empty(self.shape), cells.reshape(self.shape)
        cells.flags.writeable = False
        over_slabs(passes.laplacian, self.shape, cells, self.diagonals, out)
        return out.ravel()
