"""The V-cycle's work on one level: red-black sweeps, fused with the moves between levels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel, summing_kernel, unsigned

RED = 0
MARGIN = 8
"""Zeros at each end of a row in the rings. One would do, but eight keep the loads aligned."""


class Level(NamedTuple):
    """One grid. Its rows are padded to an even length, with cells that nothing links to."""

    mass: Array
    residual: Array
    step: Array
    inverses: Array
    """One over the diagonal, indexed by [slab, row, colour, column // 2]."""
    slabs: Array
    """For each slab its width, and its conductances to the slabs before and after."""
    rows: Array
    columns: Array
    """As `slabs`, but indexed by [parity, quantity, column // 2]."""


@kernel
def prepare(first: int, stop: int, level: Level, coarse: Array) -> None:
    """Inverts the diagonal, and sums the coarse masses, each in series with the links round it.

    However heavy one cell is, it holds its surroundings only through those links. A plain sum
    would pin the whole coarse cell, and scattered pixels would take half as many cycles again.
    """
    mass, _, _, inverses, slabs, rows, columns = level
    one, tiny = mass.dtype.type(1), mass.dtype.type(1e-30)
    by_slab, by_row = _shifts(mass, coarse)
    coarse[first >> by_slab : (stop + by_slab) >> by_slab] = 0
    for i in range(first, stop):
        for j in range(mass.shape[1]):
            area = slabs[0, i] * rows[0, j]
            across = rows[0, j] * (slabs[1, i] + slabs[2, i])
            across += slabs[0, i] * (rows[1, j] + rows[2, j])
            merged = coarse[i >> by_slab, j >> by_row]
            for parity in range(2):
                colour = (i + j + parity) & 1
                for k in range(columns.shape[2]):
                    own = mass[i, j, unsigned(2 * k + parity)]
                    along = columns[parity, 1, k] + columns[parity, 2, k]
                    links = across * columns[parity, 0, k] + area * along + tiny
                    inverses[i, j, colour, k] = one / (own + links)
                    merged[k] += own * ((links + links) / (own + links + links))


@kernel
def relax(
    first: int, stop: int, level: Level, coarse: Array, sweeps: int, upward: bool
) -> tuple[float, float]:
    """Half a cycle on one level, in one pass through memory.

    Stages relax red and black in turn, starting from zero. They follow each other one slab
    apart, through rings of slabs that stay in the cache and hold each colour contiguously.
    Downward, only the residual is kept, in `coarse`. Upward, the same stages run again, which
    is quicker than storing them; red then gains the coarse step, and as many stages follow.
    """
    _, residual, step, inverses, slabs, rows, columns = level
    count, height, _, half = inverses.shape
    last = 4 * sweeps - 2 if upward else 2 * sweeps
    # A power of two, so that masking a slab's number finds its place.
    size = 4 * sweeps if count > 1 else 1
    values = np.zeros((2, size, height + 2, half + 2 * MARGIN), step.dtype)
    sources = np.empty((2, size, height, half), step.dtype)
    # Where all columns are alike, their width and conductance need no loads.
    is_even = columns[0, 0, 0] == columns[1, 0, half - 1]
    usual = columns[0, 0, 0] if is_even else step.dtype.type(0), columns[0, 2, 0]
    energy = squares = 0.0
    by_slab, by_row = _shifts(step, coarse)
    if not upward:
        coarse[first >> by_slab : (stop + by_slab) >> by_slab] = 0
    for lead in range(max(first - last, 0), stop + last):
        for stage in range(last + 1):
            i, colour = lead - stage, stage & 1
            if not max(first - last + stage, 0) <= i < count:
                continue
            ring = i & (size - 1)
            for j in range(height):
                even, odd = (i + j) & 1, (i + j + 1) & 1
                at = _neighbourhood(slabs, rows, size, colour, i, j)
                ci, cj = i >> by_slab, j >> by_row
                if stage == 0:
                    for k in range(half):
                        sources[even, ring, j, k] = residual[i, j, unsigned(2 * k)]
                        sources[odd, ring, j, k] = residual[i, j, unsigned(2 * k + 1)]
                    for k in range(half):
                        total = sources[RED, ring, j, k]
                        values[RED, ring, j + 1, k + MARGIN] = inverses[i, j, RED, k] * total
                elif upward or stage < last:
                    for k in range(half):
                        total = sources[colour, ring, j, k] + _neighbour_sum(
                            values, columns, usual, at, k
                        )
                        values[colour, ring, j + 1, k + MARGIN] = inverses[i, j, colour, k] * total
                else:
                    # Black has no residual left. After one sweep, red's is its neighbours' sum.
                    for k in range(half):
                        coarse[ci, cj, k] += _neighbour_sum(values, columns, usual, at, k)
                    if sweeps > 1:
                        for k in range(half):
                            held = values[RED, ring, j + 1, k + MARGIN] / inverses[i, j, RED, k]
                            coarse[ci, cj, k] += sources[RED, ring, j, k] - held
                if upward and stage == 2 * sweeps - 2:
                    for k in range(half):
                        values[RED, ring, j + 1, k + MARGIN] += coarse[ci, cj, k]
                if upward and stage == last:
                    for k in range(half):
                        pair = (
                            values[even, ring, j + 1, k + MARGIN],
                            values[odd, ring, j + 1, k + MARGIN],
                        )
                        step[i, j, unsigned(2 * k)], step[i, j, unsigned(2 * k + 1)] = pair
                    row_energy, row_squares = _products(residual, step, i, j)
                    energy += row_energy
                    squares += row_squares
    return energy, squares


@kernel
def _shifts(fine: Array, coarse: Array) -> tuple[int, int]:
    """For slabs and for rows: 1 if the coarse level merges them in pairs, or else 0."""
    return int(coarse.shape[0] < fine.shape[0]), int(coarse.shape[1] < fine.shape[1])


@kernel
def _neighbourhood(slabs: Array, rows: Array, size: int, colour: int, i: int, j: int) -> Any:
    """For `_neighbour_sum` on one colour of one row: places in the rings, and conductances."""
    rings = i & (size - 1), (i - 1) & (size - 1), (i + 1) & (size - 1)
    slab, row = slabs[0, i], rows[0, j]
    links = slab * row, row * slabs[1, i], row * slabs[2, i], slab * rows[1, j], slab * rows[2, j]
    return 1 - colour, (i + j + colour) & 1, j + 1, rings, links


@inlined
def _neighbour_sum(values: Array, columns: Array, usual: Any, at: Any, k: int) -> Any:
    """The sum of conductance times neighbour, over one cell's six neighbours."""
    other, parity, j, (ring, before, after), (area, back, ahead, up, down) = at
    here = k + MARGIN
    across = back * values[other, before, j, here] + ahead * values[other, after, j, here]
    if values.shape[2] > 3:
        across += up * values[other, ring, j - 1, here] + down * values[other, ring, j + 1, here]
    left, right = values[other, ring, j, here + parity - 1], values[other, ring, j, here + parity]
    width, link = usual
    if width > 0:
        return width * across + area * link * (left + right)
    along = columns[parity, 1, k] * left + columns[parity, 2, k] * right
    return columns[parity, 0, k] * across + area * along


@summing_kernel
def _products(residual: Array, step: Array, i: int, j: int) -> tuple[float, float]:
    energy = squares = step.dtype.type(0)
    for k in range(step.shape[2]):
        energy += residual[i, j, k] * step[i, j, k]
        squares += step[i, j, k] * step[i, j, k]
    return energy, squares
