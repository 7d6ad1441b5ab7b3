"""Exact line integrals through a grid of constant cells (Siddon, Medical Physics, 1985)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_real, as_shape, assign, require_finite
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

FARTHEST = 1e9
"""Beyond this many cells from the origin, rounding would move a ray noticeably."""
MOST_ENTRIES = 2**31 - 1
CROSSINGS_AT_ONCE = 1 << 16
"""Rays are traced in batches whose work arrays stay in the processor's cache."""
SLIVER = 1e-11
"""A shorter piece is the rounding error of a ray that passes through a cell's corner."""


@dataclass(frozen=True, eq=False)
class Rays(Operator):
    """The integral of x along each segment from `starts[i]` to `ends[i]`.

    Points are array coordinates: cell (i, j) is the unit square centred on (i, j), and likewise
    in any number of dimensions. Outside the grid x is zero. A segment that runs along the face
    between two cells counts half in each.
    """

    grid: tuple[int, ...]
    starts: Array
    ends: Array

    def __post_init__(self) -> None:
        grid = as_shape(self.grid, "A size of the rays' grid")
        starts, ends = as_real(self.starts, "starts"), as_real(self.ends, "ends")
        if not grid or starts.shape != ends.shape or starts.shape[1:] != (len(grid),):
            raise ProblemError(
                f"starts and ends have shapes {starts.shape} and {ends.shape}; for a grid of "
                f"shape {grid} give both the shape (rays, {len(grid)})."
            )
        for name, points in (("starts", starts), ("ends", ends)):
            require_finite(points, name)
            if np.abs(points).max(initial=0.0) > FARTHEST:
                raise ProblemError(f"{name} lie over {FARTHEST:g} cells away; shorten the rays.")
        if math.prod(grid) > MOST_ENTRIES:
            raise ProblemError(f"A grid of shape {grid} has too many cells; use a coarser one.")
        assign(self, grid=grid, starts=starts, ends=ends)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), math.prod(self.grid)

    @cached_property
    def entries(self) -> float:
        starts, ends = self.starts + 0.5, self.ends + 0.5
        _, spans = _clipped(starts, ends, self.grid)
        is_between = _is_on_face(starts, ends) & (starts > 0) & (starts < self.grid)
        return float(((np.abs(spans).sum(axis=1) + 1) * 2.0 ** is_between.sum(axis=1)).sum())

    def apply(self, x: Array) -> Array:
        return np.asarray(self._matrix @ x)

    def adjoint(self, y: Array) -> Array:
        return np.asarray(self._matrix.T @ y)

    def to_sparse(self) -> Sparse:
        return self._matrix

    @cached_property
    def _matrix(self) -> Sparse:
        if self.entries > MOST_ENTRIES / 4:
            raise ProblemError(
                f"The rays cross {self.entries:.2g} cells in all, over the limit of "
                f"{MOST_ENTRIES / 4:.2g}; use fewer rays or a coarser grid."
            )
        starts, ends, owners, shares = _off_faces(self.starts + 0.5, self.ends + 0.5, self.grid)
        origins, spans = _clipped(starts, ends, self.grid)
        room = int(np.ceil(np.abs(spans)).sum()) + len(spans) * (len(self.grid) + 1)
        lengths, cells = np.empty(room), np.empty(room, np.int32)
        counts = np.zeros(self.shape[0] + 1, np.int64)
        crossings = int(np.abs(spans).max(axis=0, initial=0).sum()) + len(self.grid)
        batch, filled = max(CROSSINGS_AT_ONCE // crossings, 1), 0
        for first in range(0, len(spans), batch):
            rays = slice(first, first + batch)
            pieces, places = _traced(origins[rays], spans[rays], self.grid)
            kept = pieces > SLIVER
            pieces *= shares[rays, None]
            found = kept.sum(axis=1)
            np.add.at(counts, owners[rays] + 1, found)
            run = slice(filled, filled + int(found.sum()))
            lengths[run], cells[run], filled = pieces[kept], places[kept], run.stop
        pointers = np.cumsum(counts).astype(np.int32)
        matrix = sp.csr_array((lengths[:filled], cells[:filled], pointers), self.shape)
        matrix.sum_duplicates()
        return matrix


def _is_on_face(starts: Array, ends: Array) -> Array:
    return np.asarray((starts == ends) & (starts % 1 == 0))


def _off_faces(
    starts: Array, ends: Array, grid: tuple[int, ...]
) -> tuple[Array, Array, Array, Array]:
    """Replaces each ray along a face by one on either side; gives each its row and its share."""
    owners, shares = np.arange(len(starts)), np.ones(len(starts))
    for axis, size in enumerate(grid):
        on_face = _is_on_face(starts[:, axis], ends[:, axis])
        # Copies outside the grid add nothing, and would double with each axis.
        before, after = on_face & (starts[:, axis] > 0), on_face & (starts[:, axis] < size)
        copies = np.repeat(np.arange(len(starts)), 1 + (before & after))
        is_first = np.diff(copies, prepend=-1) > 0
        shift = on_face[copies] * np.where(is_first & before[copies], -0.5, 0.5)
        starts, ends, owners = starts[copies], ends[copies], owners[copies]
        shares = (shares / (1 + on_face))[copies]
        starts[:, axis] += shift
        ends[:, axis] += shift
    return starts, ends, owners, shares


def _clipped(starts: Array, ends: Array, grid: tuple[int, ...]) -> tuple[Array, Array]:
    """The start and the span of the part of each segment inside the box from 0 to `grid`."""
    spans, corner = ends - starts, np.array(grid)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        low, high = -starts / spans, (corner - starts) / spans
    within = (starts >= 0) & (starts <= corner)
    entry = np.where(spans == 0, ~within, np.minimum(low, high)).max(axis=1).clip(0, 1)
    leave = np.where(spans == 0, 1, np.maximum(low, high)).min(axis=1).clip(entry, 1)
    return starts + entry[:, None] * spans, (leave - entry)[:, None] * spans


def _traced(origins: Array, spans: Array, grid: tuple[int, ...]) -> tuple[Array, Array]:
    """The length and the flat cell of each piece of each ray, padded with empty pieces."""
    times = [np.broadcast_to([0.0, 1.0], (len(spans), 2))]
    for origin, span in zip(origins.T[..., None], spans.T[..., None], strict=True):
        steps = np.arange(1, math.ceil(np.abs(span).max()) + 1)
        planes = np.floor(np.minimum(origin, origin + span)) + steps
        with np.errstate(over="ignore"):
            times.append((planes - origin) / np.where(span == 0, np.inf, span))
    crossings = np.concatenate(times, axis=1).clip(0, 1)
    crossings.sort(axis=1)
    middles = crossings[:, 1:] + crossings[:, :-1]
    cells = np.zeros(middles.shape, np.int32)
    for size, origin, span in zip(grid, origins.T[..., None], spans.T[..., None], strict=True):
        cells *= size
        cells += (origin + middles * (span / 2)).clip(0, size - 1).astype(np.int32)
    return np.diff(crossings, axis=1) * np.linalg.norm(spans, axis=1, keepdims=True), cells
