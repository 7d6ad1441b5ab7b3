"""Tests that the zero singular values of a tall matrix T stand well apart from the others.

A random vector is driven towards the null space, and must either die out or end as a null vector.
A weak direction would stop it short, unless the vector held very little of it. So it takes
several vectors, or one that goes on far below rounding, as it can if T is exactly singular.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited

GONE = 1e-5
"""A random vector has a share this small of a given direction once in 10⁵ draws."""
NULL = 4 * EPS
"""A vector that the balanced matrix shrinks this much is null, given its rounded entries."""
EXACTLY_NULL = NULL / 300
"""A probe that gets this far can hold so little of a weak direction only by a rare chance."""
LOCAL_COLUMNS, LOCAL_WORK = 300, 3e8
"""Up to these, a dense QR of the columns in a null space costs only a few iterations."""

Fit = Callable[[Array, float], Array]
"""A y with Ty near these rows; if it can, with this error in y times the column lengths."""


def probed_nullity(
    tall: Array | Sparse, lengths: Array, fit: Fit, probes: int, is_expensive: bool = False
) -> tuple[int | None, Array | None]:
    """The nullity, or None if it was too large to count; and a random null vector, if there is one.

    `lengths` are the columns'. If a probe `is_expensive`, the first tries to spare the others.
    Raises `Unsuited` if the rank is unclear.
    """

    def balancings() -> Iterator[_Balancing]:
        # One huge row misleads the first, and one huge column the second.
        yield _Balancing(tall, lengths, lengths)
        yield _Balancing(tall, lengths, row_lengths(tall.T, row_lengths(tall)))

    random, found = np.random.default_rng(0).standard_normal, list[Array]()
    decisive = EXACTLY_NULL * lengths.min() / lengths.max()
    for balancing in islice(cycle(balancings()), probes):
        aim = decisive if is_expensive and not found else NULL
        null, shrinkage = balancing.null_part(random(lengths.size), fit, aim)
        if null is None:
            if found:
                raise Unsuited("its rank is unclear")
            return 0, None
        if is_expensive and shrinkage <= decisive:
            return None, null
        found.append(null)
    spread = np.linalg.svd([null / norm(null) for null in found], compute_uv=False)
    count = int(np.count_nonzero(spread > 1e-11))
    return count if count < probes and spread[count - 1] > 1e-6 else None, found[0]


def counted_nulls(growth: Array, shift_growth: float) -> int | None:
    """From how each pivot of TᵀT + shift grows with the shift: a null vector's is in proportion."""
    shares = np.log(growth) / math.log(shift_growth)
    # Two pivots may share one null vector. The rest are rounded singly, lest noise add up.
    count = np.where(abs(shares - shares.round()) < 0.02, shares.round(), shares).sum()
    return round(count) if abs(count - round(count)) < 0.25 else None


class NullSpace:
    """An orthonormal basis of the null space of T, which involves only some of its columns.

    `vectors` are orthonormal rows that T shrinks to `residual`, and `least` is T's least singular
    value that is not zero: all with the columns of T divided by their `lengths`.
    """

    def __init__(
        self, columns: Array, lengths: Array, vectors: Array, residual: float, least: float
    ) -> None:
        self._columns, self._basis = columns, np.linalg.qr((vectors / lengths).T)[0]
        self.dimension = len(vectors)
        self.error = float(residual / least * lengths.max() / lengths.min())
        """The relative error of `removed_from`, by the sin θ theorem (Wedin, BIT, 1972)."""

    def removed_from(self, vector: Array) -> Array:
        result = vector.copy()
        result[self._columns] -= self._basis @ (vector[self._columns] @ self._basis)
        return result


def local_null_space(tall: Sparse, lengths: Array, null: Array, least: float) -> NullSpace | None:
    """By a dense SVD, if a random null vector involves few columns, such as repeated ones."""
    sizes = abs(null * lengths)
    columns = np.flatnonzero(sizes > 1e-13 * norm(sizes))
    if columns.size > LOCAL_COLUMNS or isinstance(tall, np.ndarray):
        return None
    lengths, block = lengths[columns], tall[:, columns]
    block = block[np.diff(block.indptr) > 0]
    if block.shape[0] * lengths.size**2 > LOCAL_WORK:
        return None
    square = np.linalg.qr(np.vstack([block.toarray() / lengths, 0 * np.diag(lengths)]), "r")
    _, values, vectors = np.linalg.svd(square)
    is_null = values <= (rounding := 8 * NULL * values[0])
    if not is_null.any() or (values[~is_null] < least / 2).any():
        return None  # The null space goes beyond these columns.
    return NullSpace(columns, lengths, vectors[is_null], rounding, least)


def small_null_space(
    tall: Sparse, lengths: Array, null: Array, least: float, fit: Fit, most: int
) -> NullSpace | None:
    """By a probe for each null vector, if there are at `most` so many, as with fixed effects.

    Each probe starts orthogonal to the vectors found, so the first to die out shows that they are
    all. That needs a `fit` that is least in the scaled columns, and a rank known to be clear.
    """
    # The null part of white noise has a χ² length, whose mean is the nullity.
    if norm(null * lengths) ** 2 > most + 4 * math.sqrt(2 * most):
        return None
    balancing, random = _Balancing(tall, lengths, lengths), np.random.default_rng(1)
    found = [null * lengths]
    while len(found) <= most:
        vectors = np.linalg.qr(np.transpose(found))[0].T
        noise = random.standard_normal(lengths.size)
        further, _ = balancing.null_part(noise - vectors @ noise @ vectors, fit, NULL)
        if further is None:
            residual = norm((tall @ (vectors / lengths).T).ravel()) + 8 * NULL
            return NullSpace(np.arange(lengths.size), lengths, vectors, residual, least)
        found.append(further * lengths)
    return None


def row_lengths(matrix: Array | Sparse, divisors: Array | None = None) -> Array:
    """After dividing each column."""
    with np.errstate(all="ignore"):
        factors = np.ones(matrix.shape[1]) if divisors is None else divisors**-2.0
        if isinstance(matrix, np.ndarray):
            return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, factors)))
        squares = type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        return np.asarray(np.sqrt(squares @ factors))


class _Balancing:
    """Units for the columns and rows, in which a probe and its image are measured."""

    def __init__(self, tall: Array | Sparse, lengths: Array, columns: Array) -> None:
        if not (np.isfinite(columns).all() and columns.all()):
            raise Unsuited("the squares of its entries leave the range of float64")
        self._tall, self._lengths, self._columns = tall, lengths, columns

    def null_part(self, noise: Array, fit: Fit, aim: float) -> tuple[Array | None, float]:
        """None if there is none; and how much the matrix shrinks it."""
        start, previous = math.sqrt(noise.size), math.inf
        probe, share = Pair.of(noise / self._columns), GONE / 4 / start
        image = self._tall @ probe.high
        while True:
            probe += fit(-image, share * norm(probe.high * self._lengths))
            if (size := norm(probe.high * self._columns)) < GONE:
                return None, 1.0
            image = product(self._tall, probe).high if aim < NULL else self._tall @ probe.high
            residual = norm(image / self._rows)
            shrinkage, is_stalled = residual / min(size, 3 * start), not residual < previous / 4
            if shrinkage <= (NULL if is_stalled else aim):
                return probe.high, shrinkage
            if is_stalled:
                raise Unsuited("it is too ill-conditioned to decide the rank")
            share, previous = aim, residual

    @cached_property
    def _rows(self) -> Array:
        """With these, the image of a typical vector is as long as the vector."""
        rows, columns = self._tall.shape
        return row_lengths(self._tall, self._columns) * math.sqrt(rows / columns)
