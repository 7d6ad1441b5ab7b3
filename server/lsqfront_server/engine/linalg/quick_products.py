"""Quicker ways to the products of big sparse matrices and rays, on several cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Operator
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.linalg import product_kernels
from lsqfront_server.engine.linalg.threads import THREADS, over_ranges
from lsqfront_server.engine.model import norm

SHARES = min(THREADS, 4)
"""Memory bandwidth runs out beyond a few."""
SYMMETRIES = np.array(
    [np.diag(signs)[::order] for order in (1, -1) for signs in itertools.product((1, -1), repeat=2)]
)
"""The eight turns and reflections of a square."""


def _in_parallel(work: Callable[[Any], Array], shares: Sequence[Any]) -> list[Array]:
    return over_ranges(lambda first, _: work(shares[first]), range(len(shares) + 1))


def _summed(parts: list[Array]) -> Array:
    """Adds into the first part."""
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def quickest(operator: Operator) -> RowBlocks | SymmetricRays:
    plain = RowBlocks(operator.to_sparse())
    if not (isinstance(operator, Rays) and len(operator.grid) == 2):
        return plain
    distinct, slots = _distinct_rays(operator)
    if distinct.entries > operator.entries / 2.5:
        return plain
    # Rays that nearly coincide were taken as one, which must make no difference beyond rounding.
    symmetric = SymmetricRays(operator.grid, distinct, slots)
    noise = np.random.default_rng(0).standard_normal(operator.shape[1])
    expected = plain.apply(noise)
    return symmetric if norm(symmetric.apply(noise) - expected) <= 2e-12 * norm(expected) else plain


class RowBlocks:
    """A CSR matrix of which each thread takes some rows. The entries are not copied."""

    def __init__(self, matrix: Sparse) -> None:
        self._blocks = []
        for first, stop in _equal_shares(matrix.indptr):
            run = slice(matrix.indptr[first], matrix.indptr[stop])
            block = sp.csr_array((stop - first, matrix.shape[1]))
            transposed = sp.csc_array(block.shape[::-1])
            # The constructors would copy a small view of a large array.
            for view in (block, transposed):
                view.data, view.indices = matrix.data[run], matrix.indices[run]
                view.indptr = matrix.indptr[first : stop + 1] - run.start
            self._blocks.append((block, transposed, slice(first, stop)))

    def apply(self, x: Array) -> Array:
        return np.concatenate(_in_parallel(lambda block: block[0] @ x, self._blocks))

    def adjoint(self, y: Array) -> Array:
        return _summed(_in_parallel(lambda block: block[1] @ y[block[2]], self._blocks))


class SymmetricRays:
    """Evenly spaced beams repeat each ray in up to eight turned or mirrored copies.

    So one copy is traced, and runs through the image turned and mirrored each way at once.
    `slots` holds 8 × the distinct ray + the symmetry, for each of the original rays.
    """

    def __init__(self, grid: tuple[int, ...], distinct: Rays, slots: Array) -> None:
        self._slots = slots
        self._size, self._lanes = grid[0] * grid[1], 8 * distinct.shape[0]
        matrix = distinct.to_sparse().tocsc()
        cells = np.flatnonzero(np.diff(matrix.indptr))
        pointers = np.append(matrix.indptr[cells], matrix.nnz).astype(np.uint32)
        offsets = np.stack(np.unravel_index(cells, distinct.grid), axis=1) - distinct.grid[0] // 2
        places = offsets @ SYMMETRIES + np.array(grid) // 2
        is_inside = ((places >= 0) & (places < grid)).all(axis=-1)
        # Cells beyond the image read a zero that is appended to x.
        sources = np.where(is_inside, places @ [grid[1], 1], self._size).astype(np.uint32).T
        rows = matrix.indices.astype(np.uint32)
        self._shares = [
            (pointers[first : stop + 1], rows, matrix.data, sources[first:stop].ravel())
            for first, stop in _equal_shares(pointers)
        ]

    def apply(self, x: Array) -> Array:
        return self._run(product_kernels.spread_columns, np.append(x, 0.0), self._lanes)[
            self._slots
        ]

    def adjoint(self, y: Array) -> Array:
        slotted = np.bincount(self._slots, y, self._lanes)
        return self._run(product_kernels.gather_columns, slotted, self._size + 1)[:-1]

    def _run(self, kernel: Callable[..., None], values: Array, size: int) -> Array:
        def work(share: tuple[Array, ...]) -> Array:
            out = np.zeros(size)
            kernel(*share, values, out)
            return out

        return _summed(_in_parallel(work, self._shares))


def projection(directions: Array, x: Array) -> Array:
    """The part of x in the span of some orthonormal rows."""

    def work(first: int, stop: int) -> Array:
        out = np.zeros(x.size)
        product_kernels.add_projections(directions[first:stop].ravel(), x, out)
        return out

    return _summed(over_ranges(work, [len(directions) * k // SHARES for k in range(SHARES + 1)]))


def _distinct_rays(rays: Rays) -> tuple[Rays, Array]:
    """One ray for each family of copies, on a square grid centred on the image's middle cell."""
    middle = np.array(rays.grid) // 2
    ends = np.stack([rays.starts, rays.ends], axis=1) - middle
    copies = np.einsum("sij,rej->rsei", SYMMETRIES, ends)
    copies = np.concatenate([copies, copies[:, :, ::-1]], axis=1).reshape(len(ends), 16, 4)
    # Every member of a family picks the same copy: the furthest in some arbitrary direction.
    picks = (copies @ np.sqrt([1.0, 2.0, 3.0, 5.0])).argmax(axis=1)
    picked = copies[np.arange(len(ends)), picks]
    keys = np.round(picked * 2**20) + 0.0
    _, firsts, families = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    radius = int(middle.max())
    points = picked[firsts] + radius
    distinct = Rays((2 * radius + 1,) * 2, points[:, :2], points[:, 2:])
    return distinct, 8 * families + picks % 8


def _equal_shares(pointers: Array) -> list[tuple[int, int]]:
    cuts = np.searchsorted(pointers, np.linspace(0, pointers[-1], SHARES + 1)[1:-1])
    return list(itertools.pairwise([0, *map(int, cuts), len(pointers) - 1]))
