"""The products of rays that repeat in turned or mirrored copies, as evenly spaced beams do."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.operators import product_kernels
from lsqfront_server.engine.operators.sparse_products import accumulate, equal_shares

SYMMETRIES = np.array(
    [np.diag(signs)[::order] for order in (1, -1) for signs in itertools.product((1, -1), repeat=2)]
)
"""The eight turns and reflections of a square."""
FEWEST_COPIES = 1.8
"""With fewer copies of the average ray, the plain matrix is quicker."""
LONGEST = 4
"""The copies are traced on a square, which would dwarf a strip of a higher aspect ratio."""
TILE = 8
"""Cells are visited by tiles, so that the turned copies also read whole cache lines."""
TRANSPOSE_SECONDS = 5e-8
"""To move one entry from its row to its column."""


class SymmetricRays:
    """One copy of each ray is traced, and runs through the image turned each way at once.

    `slots` holds 8 × the distinct ray + the symmetry, for each of the original rays.
    """

    def __init__(self, grid: tuple[int, ...], distinct: Rays, slots: Array) -> None:
        self._slots = slots
        self._size, self._lanes = grid[0] * grid[1], 8 * distinct.shape[0]
        places = np.indices(distinct.grid).reshape(2, -1)
        by_tile = np.lexsort(places[::-1] // TILE)
        traced = distinct.to_sparse()
        matrix = background.call(
            TRANSPOSE_SECONDS * traced.nnz, lambda: sp.csc_array(traced)[:, by_tile]
        )
        crossed = np.flatnonzero(np.diff(matrix.indptr))
        self._pointers = np.append(matrix.indptr[crossed], matrix.nnz).astype(np.uint32)
        self._entries = matrix.indices.astype(np.uint32), matrix.data
        self._edges = equal_shares(self._pointers)
        offsets = places.T[by_tile[crossed]] - distinct.grid[0] // 2
        copies = offsets @ SYMMETRIES + np.array(grid) // 2
        is_inside = ((copies >= 0) & (copies < grid)).all(axis=-1)
        # Cells beyond the image read a zero that is appended to x.
        sources = np.where(is_inside, copies @ [grid[1], 1], self._size)
        self._sources = np.ascontiguousarray(sources.T, np.uint32)

    def apply(self, x: Array) -> Array:
        slotted = self._run(product_kernels.spread_columns, np.append(x, 0.0), self._lanes)
        return np.asarray(slotted[self._slots])

    def adjoint(self, y: Array) -> Array:
        slotted = np.bincount(self._slots, y, self._lanes)
        return self._run(product_kernels.gather_columns, slotted, self._size + 1)[:-1]

    def _run(self, kernel: Callable[..., None], values: Array, size: int) -> Array:
        def work(first: int, stop: int, out: Array) -> None:
            sources = self._sources[first:stop].ravel()
            kernel(self._pointers[first : stop + 1], *self._entries, sources, values, out)

        total = np.zeros(size)
        accumulate(work, self._edges, total)
        return total


def symmetric_rays(rays: Rays) -> SymmetricRays | None:
    """None unless the rays have enough copies, and taking those as one changes only rounding."""
    if len(rays.grid) != 2 or max(rays.grid) > LONGEST * min(rays.grid):
        return None
    distinct, slots = _distinct_rays(rays)
    if distinct.entries > rays.entries / FEWEST_COPIES:
        return None
    symmetric = SymmetricRays(rays.grid, distinct, slots)
    # Rounding can move a ray that grazes the faces of cells from one row of them to the next.
    spans = abs(rays.ends - rays.starts)
    grazes = spans.min(axis=1) <= 0.01 * spans.max(axis=1)
    noise = np.random.default_rng(0).standard_normal(rays.shape[1])
    found = symmetric.apply(noise)
    expected = Rays(rays.grid, rays.starts[grazes], rays.ends[grazes]).apply(noise)
    return symmetric if norm(found[grazes] - expected) <= 1e-12 * norm(found) else None


def _distinct_rays(rays: Rays) -> tuple[Rays, Array]:
    """One ray for each family of copies, on a square grid centred on the image's middle cell."""
    middle = np.array(rays.grid) // 2
    ends = np.stack([rays.starts, rays.ends], axis=1) - middle
    # Every member of a family picks the same copy: the furthest in some arbitrary direction.
    directions = np.sqrt([[1.0, 2.0], [3.0, 5.0]]) @ SYMMETRIES
    directions = np.concatenate([directions, directions[:, ::-1]])
    picks = np.einsum("rej,sej->rs", ends, directions).argmax(axis=1)
    ends = np.where(picks[:, None, None] < 8, ends, ends[:, ::-1])
    picked = np.einsum("rij,rej->rei", SYMMETRIES[picks % 8], ends).reshape(-1, 4)
    keys = np.round(picked * 2**20) + 0.0
    _, firsts, families = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    rounding = 16 * EPS * abs(picked).max(axis=1)
    strays = np.flatnonzero(abs(picked - picked[firsts[families]]).max(axis=1) > rounding)
    families[strays] = len(firsts) + np.arange(len(strays))
    radius = int(middle.max())
    points = picked[np.append(firsts, strays)] + radius
    distinct = Rays((2 * radius + 1,) * 2, points[:, :2], points[:, 2:])
    return distinct, 8 * families + picks % 8
