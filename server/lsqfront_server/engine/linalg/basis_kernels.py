"""Inner products of several vectors with a large basis, which is read from memory only once."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.threads import THREADS, over_ranges, summing_kernel

BLOCK = 8192
"""Columns at a time: a block of each of the other vectors stays in the cache."""


def inner_products(vectors: Array, others: list[Array]) -> Array:
    """others @ vectors.T. BLAS would make a pass for each, or copy the basis to pack it."""
    edges = np.linspace(0, vectors.shape[1], 2 * THREADS + 1).astype(int).tolist()
    shares = []
    for k in range(0, len(others), 3):
        # Always three at once, repeating one if need be, which keeps to one compiled signature.
        group = others[k : k + 3]
        sums = over_ranges(_three_products, edges, vectors, *(group * 3)[:3])
        shares.append(np.sum(sums, axis=0)[: len(group)])
    return np.concatenate(shares)


@summing_kernel
def _three_products(first: int, stop: int, vectors: Array, a: Array, b: Array, c: Array) -> Array:
    sums = np.zeros((3, len(vectors)))
    for start in range(first, stop, BLOCK):
        end = min(start + BLOCK, stop)
        part_a, part_b, part_c = a[start:end], b[start:end], c[start:end]
        for row in range(len(vectors)):
            part = vectors[row, start:end]
            with_a = with_b = with_c = 0.0
            for i in range(len(part)):
                with_a += part[i] * part_a[i]
                with_b += part[i] * part_b[i]
                with_c += part[i] * part_c[i]
            sums[0, row] += with_a
            sums[1, row] += with_b
            sums[2, row] += with_c
    return sums
