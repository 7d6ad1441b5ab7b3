"""Tests that the zero singular values of a tall matrix stand well apart from the others.

A random vector is driven towards the null space, and must either die out or end as a null vector.
A weak direction would stop it short, unless the vector held very little of it; hence several.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, norm

GONE = 1e-5
"""A random vector has a share this small of a given direction once in 10⁵ draws."""
NULL = 4 * EPS
"""A vector that the balanced matrix shrinks this much is null, given its rounded entries."""

Improve = Callable[[Array, float], Array]
"""Moves a vector towards the null space, if it can to within this share of its length."""


def probed_nullity(
    tall: Array | Sparse, lengths: Array, improve: Improve, probes: int
) -> int | None:
    """None if it is `probes` or more. `lengths` are the columns'. May raise `Unsuited`."""

    def balancings() -> Iterator[Array]:
        yield lengths  # One huge row misleads these, and one huge column the next.
        yield row_lengths(tall.T, row_lengths(tall))

    random, found = np.random.default_rng(0).standard_normal, list[Array]()
    for columns in islice(cycle(balancings()), probes):
        null = _null_part(tall, random(columns.size) / columns, columns, improve)
        if null is None:
            if found:
                raise Unsuited("its rank is unclear")
            return 0
        found.append(null / norm(null))
    spread = np.linalg.svd(np.transpose(found), compute_uv=False)
    count = int(np.count_nonzero(spread > 1e-11))
    return count if count < probes and spread[count - 1] > 1e-6 else None


def row_lengths(matrix: Array | Sparse, divisors: Array | None = None) -> Array:
    """After dividing each column."""
    with np.errstate(all="ignore"):
        factors = np.ones(matrix.shape[1]) if divisors is None else divisors**-2.0
        if isinstance(matrix, np.ndarray):
            return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, factors)))
        squares = type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        return np.asarray(np.sqrt(squares @ factors))


def _null_part(
    tall: Array | Sparse, probe: Array, columns: Array, improve: Improve
) -> Array | None:
    start, previous = math.sqrt(columns.size), math.inf
    if not np.isfinite(probe).all():
        raise Unsuited("the squares of its entries leave the range of float64")
    probe = improve(probe, GONE / 4 / start)
    if norm(probe * columns) < GONE:
        return None
    # With these, a typical vector keeps its length.
    rows = row_lengths(tall, columns) * math.sqrt(tall.shape[0]) / start
    while not (size := norm(probe * columns)) < GONE:
        image = norm(tall @ probe / rows)
        if image <= NULL * min(size, 3 * start):
            return probe
        if not image < previous / 4:
            raise Unsuited("it is too ill-conditioned to decide the rank")
        probe, previous = improve(probe, NULL), image
    return None
