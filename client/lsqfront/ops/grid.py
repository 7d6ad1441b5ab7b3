"""Differences between the neighbouring cells of a grid."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_finite_real, as_shape, assign, frozen
from lsqfront.errors import ProblemError
from lsqfront.groups import label_type
from lsqfront.ops.base import Operator

MAX_AXES = 8
SPACINGS = 1e-30, 1e30
"""Their squares, and the ratios of those, stay well within float64."""

Window = tuple[slice, ...]
_FROM = {0: slice(None), 1: slice(None, -1), -1: slice(1, None)}


@dataclass(frozen=True, eq=False)
class GridDifferences(Operator):
    """One row for each pair of neighbours in a C-ordered grid: the later cell minus the earlier.

    The rows are `np.diff` along each axis in turn. `diagonals` appends, unscaled, the pairs
    that touch only at an edge or corner: 8 neighbours in two dimensions and 26 in three.
    Nothing wraps around, so DᵀD is the grid's graph Laplacian.

    `spacing` is a cell's size along each axis, by which the differences are divided. A diagonal
    pair is divided by the root mean square of the sizes along the axes that it crosses.
    """

    grid: tuple[int, ...]
    diagonals: bool = False
    spacing: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        grid = as_shape(self.grid, "A side of the grid")
        if not 1 <= len(grid) <= MAX_AXES:
            raise ProblemError(f"A grid has 1 to {MAX_AXES} axes, not {len(grid)}.")
        spacing = None if self.spacing is None else _as_spacing(self.spacing, len(grid))
        assign(self, grid=grid, diagonals=bool(self.diagonals), spacing=spacing)

    def gain(self, step: Sequence[int]) -> float:
        """The factor on the differences between cells that lie `step` apart."""
        if self.spacing is None:
            return 1.0
        crossed = [size for size, move in zip(self.spacing, step, strict=True) if move]
        return math.sqrt(len(crossed)) / math.hypot(*crossed)

    def row_gains(self) -> Array:
        gains = np.empty(self.shape[0])
        for *_, block, gain in self._blocks(gains):
            block[...] = gain
        return gains

    def row_cells(self) -> Array:
        """The flat index of the cell at which each row starts: total variation's `groups`."""
        rows, columns = self.shape
        labels: Array = np.empty(rows, label_type(rows))
        cells: Array = np.arange(columns, dtype=labels.dtype).reshape(self.grid)
        for earlier, _, block, _ in self._blocks(labels):
            block[...] = cells[earlier]
        return frozen(labels)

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
        for earlier, later, block, gain in self._blocks(rows):
            np.subtract(cells[later], cells[earlier], out=block, dtype=rows.dtype)
            if gain != 1:
                block *= gain
        return rows

    def adjoint(self, y: Array) -> Array:
        cells = np.zeros(self.grid, np.result_type(y, float))
        for earlier, later, block, gain in self._blocks(y):
            scaled = block if gain == 1 else np.float64(gain) * block
            cells[later] += scaled
            cells[earlier] -= scaled
        return cells.ravel()

    def to_sparse(self) -> Sparse:
        rows, columns = self.shape
        index_type = sp.get_index_dtype(maxval=max(2 * rows, columns))
        cells = np.arange(columns, dtype=index_type).reshape(self.grid)
        pairs = np.empty((rows, 2), index_type)
        for earlier, later, block, _ in self._blocks(pairs):
            block[..., 0], block[..., 1] = cells[earlier], cells[later]
        starts = np.arange(0, 2 * rows + 1, 2, dtype=index_type)
        values = np.tile([-1.0, 1.0], rows)
        if self.spacing is not None:
            values *= self.row_gains().repeat(2)
        return sp.csr_array((values, pairs.ravel(), starts), shape=self.shape)

    def spectrum(self) -> Array:
        """The eigenvalues of DᵀD in the basis of `scipy.fft.dctn`, in the grid's shape.

        With diagonals that basis is not exact. The values then belong to a Laplacian whose
        pairs along the border count extra, which makes a close preconditioner.
        """
        axes = np.ix_(*(4 * np.sin(np.pi / 2 * np.arange(n) / n) ** 2 for n in self.grid))
        total = np.zeros(())
        for step, count in Counter(tuple(map(abs, step)) for step in self.steps()).items():
            # 2 − 2 Π cos, built up so that small values suffer no cancellation.
            crossed = itertools.compress(axes, step)
            total = total + count * self.gain(step) ** 2 * reduce(_joined, crossed)
        return total

    def steps(self) -> list[tuple[int, ...]]:
        """From a cell to each of its later neighbours, in the order of the rows."""
        steps = [tuple(step) for step in np.eye(len(self.grid), dtype=int).tolist()]
        if self.diagonals:
            every = itertools.product(*((1, 0, -1) if side > 1 else (0,) for side in self.grid))
            steps += [s for s in every if s > (0,) * len(s) and sum(map(abs, s)) > 1]
        return steps

    def _blocks(self, rows: Array) -> Iterator[tuple[Window, Window, Array, float]]:
        """For each direction: the earlier and later cells, their view of `rows`, and the gain."""
        start = 0
        for step in self.steps():
            shape = tuple(side - abs(move) for side, move in zip(self.grid, step, strict=True))
            stop = start + math.prod(shape)
            block = rows[start:stop].reshape(shape + rows.shape[1:])
            earlier, later = (tuple(_FROM[way * move] for move in step) for way in (1, -1))
            yield earlier, later, block, self.gain(step)
            start = stop


def _joined(first: Array, second: Array) -> Array:
    return np.asarray(first + second * (1 - first / 2))


def _as_spacing(spacing: object, axes: int) -> tuple[float, ...] | None:
    """None stands for all ones."""
    sizes, (least, most) = as_finite_real(spacing, "spacing"), SPACINGS
    if sizes.shape not in ((), (axes,)):
        raise ProblemError(f"spacing has shape {sizes.shape}; give a size for each of {axes} axes.")
    if not ((sizes >= least) & (sizes <= most)).all():
        raise ProblemError(f"spacing is {sizes.tolist()}; a size lies from {least} to {most}.")
    return None if (sizes == 1).all() else tuple(np.broadcast_to(sizes, axes).tolist())
