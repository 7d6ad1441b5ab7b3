"""Powers of two that take the units out of a matrix's rows and columns, changing no digit."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse

_EVEN = 6
"""Rows and columns whose largest entries lie within 2 to this power need no search."""
_ABSENT = -1e6
"""Below the exponent of any float."""


def column_exponents(matrix: Array) -> Array:
    """The exponents that bring the largest entry of each dense column into [1, 2)."""
    peaks = np.maximum(matrix.max(axis=0, initial=0.0), -matrix.min(axis=0, initial=0.0))
    return np.asarray(1 - np.frexp(peaks)[1])


def balancing_exponents(matrix: Array | Sparse) -> tuple[Array, Array]:
    """Row and column exponents that bring the largest entry of each into [1, 2).

    Many scalings do that, and some leave a full-rank matrix looking singular: scaling columns
    first is misled by one huge row, and rows first by one huge column. A fit to the logarithms
    (Curtis and Reid, 1972) undoes both, but is misled by entries that are nearly zero. So all
    three are tried, and the one that leaves the fewest small entries wins.
    """
    entries = sp.coo_array(matrix)
    present = entries.data != 0
    places = [index[present] for index in entries.coords]
    sizes = np.frexp(entries.data[present])[1] - 1.0

    def peak_shift(axis: int, other: Array | None) -> Array:
        peaks = np.full(matrix.shape[axis], _ABSENT)
        np.maximum.at(peaks, places[axis], sizes if other is None else seen_from(axis, other))
        is_empty = peaks == _ABSENT
        peaks[is_empty] = 0.0 if is_empty.all() else peaks.max()
        return -peaks

    def seen_from(axis: int, other: Array) -> Array:
        return np.asarray(sizes + other[places[1 - axis]])

    def mean_shift(axis: int, other: Array) -> Array:
        totals = np.bincount(places[axis], seen_from(axis, other), matrix.shape[axis])
        return np.asarray(-totals / np.maximum(counts[axis], 1))

    def evenness(exponents: tuple[Array, Array]) -> float:
        return float(np.exp2((seen_from(0, exponents[1]) + exponents[0][places[0]]) / 4).sum())

    rows, columns = peak_shift(0, None), peak_shift(1, None)
    candidates = [(peak_shift(0, columns), columns)]
    if sizes.size and max(np.ptp(rows), np.ptp(columns)) > _EVEN:
        counts = [np.bincount(places[axis], minlength=matrix.shape[axis]) for axis in (0, 1)]
        fitted = np.zeros(matrix.shape[1])
        for _ in range(12 if sizes.size > 100_000 else 40):
            fitted = mean_shift(1, mean_shift(0, fitted))
        for start in (rows, peak_shift(0, np.round(fitted))):
            candidates.append((start, peak_shift(1, start)))
        candidates = [max(candidates, key=evenness)]
    return candidates[0][0].astype(np.int32), candidates[0][1].astype(np.int32)


def scaled(matrix: Array | Sparse, rows: Array, columns: Array) -> Sparse:
    """A dense or CSR matrix with its rows and columns multiplied by 2 to these powers."""
    if isinstance(matrix, np.ndarray):
        return np.ldexp(matrix, rows[:, None] + columns, order="C")
    exponents = np.repeat(rows, np.diff(matrix.indptr)) + columns[matrix.indices]
    values = np.ldexp(matrix.data, exponents)
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
