"""A symmetric V-cycle: red-black Gauss-Seidel, and coarse cells that merge two along each axis.

Coarse levels are finite-volume discretisations, so an odd side just ends in a narrower cell. A
cycle relaxes red then black on the way down, and black then red on the way up. It is therefore
symmetric and positive definite whatever the coarse masses are, as CG needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.solvers.grid.multigrid.band import Band
from lsqfront_server.engine.solvers.grid.multigrid.layout import WEAK, GridLayout, over_slabs
from lsqfront_server.engine.solvers.grid.multigrid.relaxation import Level, prepare, relax

SWEEPS = (1, 1, 2)
"""Sweeps on each level; the last holds for all coarser ones. A hole whose edges follow those of
the coarse cells looks too wide from there, and the extra sweeps damp the overshoot."""


class Cycle:
    """The levels of a grid, down to one line. Fill `finest.mass`, then call `coarsen`."""

    def __init__(self, layout: GridLayout, dtype: Any) -> None:
        widths, stiffness = [np.ones(side) for side in layout.shape], layout.stiffness
        self._levels = [_level(widths, stiffness, dtype)]
        while len(self._levels) == 1 or sum(axis.size > 1 for axis in widths) > 1:
            widths = _coarser(widths, stiffness)
            self._levels.append(_level(widths, stiffness, dtype))
        self.finest, self._width = self._levels[0], layout.shape[2]
        sweeps = itertools.chain(SWEEPS, itertools.repeat(SWEEPS[-1]))
        self._visits = list(zip(self._levels, self._levels[1:], sweeps, strict=False))
        along = int(np.argmax([axis.size for axis in widths]))
        self._line = [cells[..., : widths[2].size] for cells in self._levels[-1][:3]]
        area = math.prod(axis[0] for k, axis in enumerate(widths) if k != along)
        links = np.append(area * _conductances(widths[along], stiffness[along]), 0.0)
        self._band = Band(links[:, None], links.size)

    @property
    def nbytes(self) -> int:
        return self._band.nbytes + sum(array.nbytes for level in self._levels for array in level)

    def coarsen(self, is_singular: bool = False) -> None:
        """A grid that `is_singular` has next to no mass; its steps are right up to a constant."""
        for level, coarse, _ in self._visits:
            over_slabs(prepare, level.mass.shape, level, coarse.mass)
        self._solve_line = self._band.inverse(self._line[0].ravel(), is_singular)

    def run(self) -> tuple[float, float]:
        """Sets the finest `step` from its `residual`. Returns residual·step and step·step."""
        for level, coarse, sweeps in self._visits:
            over_slabs(relax, level.mass.shape, level, coarse.residual, sweeps, False)
        _, residual, step = self._line
        step.flat = self._solve_line(residual.ravel())
        for level, coarse, sweeps in reversed(self._visits):
            sums = over_slabs(relax, level.mass.shape, level, coarse.step, sweeps, True)
        energy, squares = map(sum, zip(*sums, strict=True))
        return energy, squares

    def inverse(self, masses: Array) -> Callable[[Array], Array]:
        """The cycle at these masses, as a map of flat vectors."""
        mass, residual, step = (cells[..., : self._width] for cells in self.finest[:3])
        mass[...] = masses.reshape(mass.shape)
        self.coarsen()

        def apply(vector: Array) -> Array:
            residual[...] = vector.reshape(residual.shape)
            self.run()
            return step.astype(float).ravel()

        return apply


def _coarser(widths: list[Array], stiffness: list[float]) -> list[Array]:
    """Semicoarsening: weakly linked slabs or rows stay apart until the other axes catch up."""
    links = [(w.size > 1) * s / w[0] ** 2 for w, s in zip(widths, stiffness, strict=True)]
    merges = [link >= WEAK * max(links) for link in links[:2]] + [True]
    return [
        np.add.reduceat(axis, np.arange(0, axis.size, 2)) if merge else axis
        for axis, merge in zip(widths, merges, strict=True)
    ]


def _conductances(widths: Array, stiffness: float) -> Array:
    return np.asarray(2 * stiffness / (widths[1:] + widths[:-1]))


def _level(widths: list[Array], stiffness: list[float], dtype: Any) -> Level:
    tables = []
    for axis, factor in zip(widths, stiffness, strict=True):
        table = np.zeros((3, axis.size + axis.size % 2), dtype)
        table[0, : axis.size] = axis
        table[1, 1 : axis.size] = table[2, : axis.size - 1] = _conductances(axis, factor)
        tables.append(table)
    slabs, rows, columns = tables
    shape = (widths[0].size, widths[1].size, columns.shape[1])
    mass, residual, step = (np.zeros(shape, dtype) for _ in range(3))
    inverses = np.zeros((*shape[:2], 2, shape[2] // 2), dtype)
    by_parity = np.stack([columns[:, ::2], columns[:, 1::2]])
    return Level(mass, residual, step, inverses, slabs, rows, by_parity)
