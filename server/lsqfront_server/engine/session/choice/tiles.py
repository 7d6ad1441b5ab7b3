"""Tiles that stand for a large image or volume while its weight is chosen."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Channels, Convolution, GridDifferences, Identity, Operator
from lsqfront.problem import Problem, Term
from lsqfront_server.engine.session.choice.layout import core_of
from lsqfront_server.engine.session.choice.resampling import Sample, job_for
from lsqfront_server.engine.session.job import Job

TILE_CELLS, TILES, LEAST_SAVING = 2**14, 16, 3
"""Together they fix the weight as well as a 512² picture does. A grid must be the last times as
large as they are."""


def tiles_of(job: Job, fit: str) -> list[Sample]:
    """Spread evenly over the grid. There are none unless every term is local to it."""
    assert job.linear is not None
    problem = job.linear.problem
    whole, blur = (core_of(problem.terms[name].A) for name in (job.swept[0], fit))
    if problem.constraints or problem.blocks or not isinstance(whole, GridDifferences):
        return []
    grid = np.array(whole.grid)
    margins = np.array(blur.kernel.shape) - 1 if isinstance(blur, Convolution) else 0 * grid
    if len(margins) != len(grid) or len(grid) < 2:
        return []
    inner = np.minimum(grid, math.ceil(TILE_CELLS ** (1 / len(grid))))
    while 2 * inner.prod() < TILE_CELLS and (inner < grid).any():
        inner = np.minimum(grid, inner + inner // 4 + 1)
    sides = np.minimum(inner + 2 * margins, grid)
    if grid.prod() < LEAST_SAVING * TILES * sides.prod():
        return []
    shape = tuple(sides.tolist())
    models = {name: _on_tile(term, whole.grid, shape) for name, term in problem.terms.items()}
    if not all(models.values()):
        return []
    # A tile's blur misses what lies beyond its edge, so the fit is not judged there.
    channels, rim = problem.size // int(grid.prod()), margins * (sides < grid)
    is_judged = np.pad(np.ones(sides - 2 * rim, bool), rim[:, None]).repeat(channels)
    samples = []
    for corner in _spread(len(grid)) * (grid - sides + 1):
        cells = np.ravel_multi_index(
            np.ix_(*map(np.arange, corner.astype(int), corner.astype(int) + sides)), grid
        )
        picked = (cells.reshape(-1, 1) * channels + np.arange(channels)).ravel()
        terms = {
            n: _with_rows(tile, problem.terms[n], picked) for n, tile in models.items() if tile
        }
        weights, bounds = terms[fit].row_weights, problem.bounds
        if weights is None or weights[is_judged].any():
            bounds = bounds and (_picked(bounds[0], picked), _picked(bounds[1], picked))
            tile = job_for(job, Problem(terms, bounds=bounds))
            samples.append(Sample(tile, is_judged if rim.any() else None, shape))
    return samples


def _spread(axes: int) -> Array:
    """A lattice in the unit cube, even along each axis."""
    counts = np.arange(TILES)[:, None] * [1, 7, 3, 5, 9, 11, 13, 15][:axes]
    return np.asarray((counts % TILES + 0.5) / TILES)


def _picked(values: Array, rows: Array) -> Array:
    return values if values.size == 1 else values[rows]


def _with_rows(tile: Term, whole: Term, rows: Array) -> Term:
    b, weights = (None if each is None else each[rows] for each in (whole.b, whole.row_weights))
    return replace(tile, b=b, row_weights=weights)


def _on_tile(term: Term, grid: tuple[int, ...], sides: tuple[int, ...]) -> Term | None:
    """Without its data. Its groups are those of the first corner."""
    if (operator := _cropped(term.A, grid, sides)) is None:
        return None
    core, groups = core_of(term.A), term.groups
    if not isinstance(core, GridDifferences):
        return replace(term, A=operator) if groups is None else None
    if term.b is not None or term.row_weights is not None or isinstance(groups, int):
        return None
    if groups is not None:
        is_in = np.zeros(grid, bool)
        is_in[tuple(map(slice, sides))] = True
        is_kept = is_in.ravel()[core.row_cells()] & (core.apply(is_in.ravel().astype(float)) == 0)
        groups = np.unique(groups.reshape(is_kept.size, -1)[is_kept], return_inverse=True)[
            1
        ].ravel()
    return replace(term, A=operator, groups=groups)


def _cropped(operator: Operator, grid: tuple[int, ...], sides: tuple[int, ...]) -> Operator | None:
    match operator:
        case Identity():
            return Identity(operator.shape[0] // math.prod(grid) * math.prod(sides))
        case GridDifferences() | Convolution() if operator.grid == grid:
            return replace(operator, grid=sides)
        case Channels() if inner := _cropped(operator.operator, grid, sides):
            return Channels(inner, operator.count)
    return None
