"""Quicker ways to the products of big sparse matrices, rays and blurs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import scipy.fft
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Operator
from lsqfront.ops.convolution import Convolution, filtered
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.model import norm

THREADS = min(os.cpu_count() or 1, 4)
"""Memory bandwidth runs out beyond a few."""
SYMMETRIES = np.array(
    [np.diag(signs)[::order] for order in (1, -1) for signs in itertools.product((1, -1), repeat=2)]
)
"""The eight turns and reflections of a square."""

_helpers = ThreadPoolExecutor(THREADS, "products")


class Multiplier(Protocol):
    def apply(self, x: Array) -> Array: ...

    def adjoint(self, y: Array) -> Array: ...


def in_parallel(work: Callable[[Any], Array], shares: Sequence[Any]) -> list[Array]:
    others = [_helpers.submit(work, share) for share in shares[1:]]
    return [work(shares[0]), *(other.result() for other in others)]


def summed(parts: list[Array]) -> Array:
    """Adds into the first part."""
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def quickest(operator: Operator) -> Multiplier:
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
        return np.concatenate(in_parallel(lambda block: block[0] @ x, self._blocks))

    def adjoint(self, y: Array) -> Array:
        return summed(in_parallel(lambda block: block[1] @ y[block[2]], self._blocks))


class SymmetricRays:
    """Evenly spaced beams repeat each ray in up to eight turned or mirrored copies.

    So one copy is traced, and runs through the image turned and mirrored each way at once.
    `slots` holds 8 × the distinct ray + the symmetry, for each of the original rays.
    """

    def __init__(self, grid: tuple[int, ...], distinct: Rays, slots: Array) -> None:
        from lsqfront_server.engine.linalg import product_kernels

        self._kernels, self._slots = product_kernels, slots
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
        return self._run(self._kernels.spread_columns, np.append(x, 0.0), self._lanes)[self._slots]

    def adjoint(self, y: Array) -> Array:
        slotted = np.bincount(self._slots, y, self._lanes)
        return self._run(self._kernels.gather_columns, slotted, self._size + 1)[:-1]

    def _run(self, kernel: Callable[..., None], values: Array, size: int) -> Array:
        def work(share: tuple[Array, ...]) -> Array:
            out = np.zeros(size)
            kernel(*share, values, out)
            return out

        return summed(in_parallel(work, self._shares))


class BlurGram:
    """AᵀA of a blur: one periodic filter, with the layers near each face redone exactly."""

    def __init__(self, blur: Convolution) -> None:
        self._grid = blur.grid
        self._periods = tuple(scipy.fft.next_fast_len(side, real=True) for side in blur.grid)
        self._gains = abs(blur.transfer(self._periods)) ** 2
        self._faces = []
        for axis, taps in enumerate(blur.kernel.shape):
            # The two ends of an axis, joined, are a thin image with the same boundary.
            layers = np.r_[: 2 * taps, -2 * taps : 0]
            thin = replace(blur, grid=(*blur.grid[:axis], 4 * taps, *blur.grid[axis + 1 :]))
            self._faces.append((layers, np.r_[:taps, -taps:0], thin))

    def __call__(self, x: Array) -> Array:
        image = x.reshape(self._grid)
        result = filtered(image, self._gains, self._periods)[tuple(map(slice, self._grid))]
        for axis, (layers, kept, thin) in enumerate(self._faces):
            exact = thin.adjoint(thin.apply(image.take(layers, axis).ravel())).reshape(thin.grid)
            np.moveaxis(result, axis, 0)[kept] = np.moveaxis(exact, axis, 0)[kept]
        return result.ravel()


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
    cuts = np.searchsorted(pointers, np.linspace(0, pointers[-1], THREADS + 1)[1:-1])
    return list(itertools.pairwise([0, *map(int, cuts), len(pointers) - 1]))
