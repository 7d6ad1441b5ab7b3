"""Differences between the neighbouring cells of a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_shape, assign
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

MAX_AXES = 8

Window = tuple[slice, ...]
_FROM = {0: slice(None), 1: slice(None, -1), -1: slice(1, None)}


@dataclass(frozen=True, eq=False)
class GridDifferences(Operator):
    """One row for each pair of neighbours in a C-ordered grid: the later cell minus the earlier.

    The rows are `np.diff` along each axis in turn. `diagonals` appends, unscaled, the pairs
    that touch only at an edge or corner: 8 neighbours in two dimensions and 26 in three.
    Nothing wraps around, so DᵀD is the grid's graph Laplacian.
    """

    grid: tuple[int, ...]
    diagonals: bool = False

    def __post_init__(self) -> None:
        grid = as_shape(self.grid, "A side of the grid")
        if not 1 <= len(grid) <= MAX_AXES:
            raise ProblemError(f"A grid has 1 to {MAX_AXES} axes, not {len(grid)}.")
        assign(self, grid=grid, diagonals=bool(self.diagonals))

    @property
    def shape(self) -> tuple[int, int]:
        cells = math.prod(self.grid)
        if self.diagonals:
            return (math.prod(3 * side - 2 for side in self.grid) - cells) // 2, cells
        return sum(cells - cells // side for side in self.grid), cells

    @property
    def entries(self) -> float:
        return 2.0 * self.shape[0]

    def apply(self, x: Array) -> Array:
        cells = x.reshape(self.grid)
        rows = np.empty(self.shape[0], np.result_type(x, float))
        for earlier, later, block in self._blocks(rows):
            np.subtract(cells[later], cells[earlier], out=block, dtype=rows.dtype)
        return rows

    def adjoint(self, y: Array) -> Array:
        cells = np.zeros(self.grid, np.result_type(y, float))
        for earlier, later, block in self._blocks(y):
            cells[later] += block
            cells[earlier] -= block
        return cells.ravel()

    def to_sparse(self) -> Sparse:
        rows, columns = self.shape
        index_type = sp.get_index_dtype(maxval=max(2 * rows, columns))
        cells = np.arange(columns, dtype=index_type).reshape(self.grid)
        pairs = np.empty((rows, 2), index_type)
        for earlier, later, block in self._blocks(pairs):
            block[..., 0], block[..., 1] = cells[earlier], cells[later]
        starts = np.arange(0, 2 * rows + 1, 2, dtype=index_type)
        return sp.csr_array((np.tile([-1.0, 1.0], rows), pairs.ravel(), starts), shape=self.shape)

    def spectrum(self) -> Array:
        """The eigenvalues of DᵀD in the basis of `scipy.fft.dctn`, in the grid's shape.

        With diagonals that basis is not exact. The values then belong to a Laplacian whose
        pairs along the border count extra, which makes a close preconditioner.
        """
        axes = np.ix_(*(4 * np.sin(np.pi / 2 * np.arange(n) / n) ** 2 for n in self.grid))
        total, cells_around = np.zeros(()), 1.0
        if not self.diagonals:
            return reduce(np.add, axes, total)
        for axis in (axis for axis in axes if axis.size > 1):
            # 3ᵈ − Π(3 − axis), built up so that small values suffer no cancellation.
            total = total * (3 - axis) + cells_around * axis
            cells_around *= 3
        return total.reshape(self.grid)

    def _blocks(self, rows: Array) -> Iterator[tuple[Window, Window, Array]]:
        """For each direction: the earlier cells, the later cells, and their view of `rows`."""
        steps = [tuple(step) for step in np.eye(len(self.grid), dtype=int).tolist()]
        if self.diagonals:
            every = itertools.product(*((1, 0, -1) if side > 1 else (0,) for side in self.grid))
            steps += [s for s in every if s > (0,) * len(s) and sum(map(abs, s)) > 1]
        start = 0
        for step in steps:
            shape = tuple(side - abs(move) for side, move in zip(self.grid, step, strict=True))
            stop = start + math.prod(shape)
            block = rows[start:stop].reshape(shape + rows.shape[1:])
            yield tuple(_FROM[move] for move in step), tuple(_FROM[-move] for move in step), block
            start = stop
