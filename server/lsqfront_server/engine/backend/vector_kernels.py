"""Passes over many long vectors, which read them from memory only once and call no BLAS.

BLAS's threads spin after each call on a long vector, and would take the cores from these kernels.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import THREADS, over_ranges, summing_kernel

BLOCK = 4096
"""Columns at a time: a block of each other vector stays in the cache."""


def inner_products(vectors: Array, others: list[Array]) -> Array:
    """others @ vectors.T."""
    shares = []
    for k in range(0, len(others), 3):
        # Always three at once, repeating one if need be, which keeps to one compiled signature.
        group = [_read_only(other) for other in others[k : k + 3]]
        sums = over_ranges(_three_products, _edges(vectors), vectors, *(group * 3)[:3])
        shares.append(np.sum(sums, axis=0)[: len(group)])
    return np.concatenate(shares)


def combination(of_double: Array, double: Array, of_single: Array, single: Array) -> Array:
    """of_double @ double + of_single @ single, in double precision."""
    x = np.empty(double.shape[1])
    over_ranges(_combine, _edges(double), of_double, double, of_single, single, x)
    return x


def _edges(vectors: Array) -> list[int]:
    parts = 2 * THREADS
    return [vectors.shape[1] * part // parts for part in range(parts + 1)]


def _read_only(vector: Array) -> Array:
    view = np.ascontiguousarray(vector).view()
    view.flags.writeable = False
    return view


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


@summing_kernel
def _combine(
    first: int,
    stop: int,
    of_double: Array,
    double: Array,
    of_single: Array,
    single: Array,
    x: Array,
) -> None:
    for start in range(first, stop, BLOCK):
        out = x[start : min(start + BLOCK, stop)]
        out[:] = 0.0
        _add_rows(out, of_single, single, start)
        _add_rows(out, of_double, double, start)


@summing_kernel
def _add_rows(out: Array, shares: Array, vectors: Array, start: int) -> None:
    end = start + len(out)
    for row in range(len(vectors) - 4, -1, -4):
        a, b = vectors[row, start:end], vectors[row + 1, start:end]
        c, d = vectors[row + 2, start:end], vectors[row + 3, start:end]
        of_a, of_b, of_c, of_d = shares[row : row + 4]
        for i in range(len(out)):
            out[i] += of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]
    for row in range(len(vectors) % 4):
        a, of_a = vectors[row, start:end], shares[row]
        for i in range(len(out)):
            out[i] += of_a * a[i]
