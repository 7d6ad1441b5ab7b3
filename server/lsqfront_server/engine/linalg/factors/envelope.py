"""LDLᵀ in the given order, for matrices whose entries lie near the diagonal.

Each row of the factor runs from the row's first entry to the diagonal, where it holds 1 / pivot.
A few full rows at the end, as from a wrap-around or a shared parameter, cost little.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.threads import kernel, unsigned


class Envelope:
    bytes_per_entry = 8

    def __init__(self, structure: Sparse) -> None:
        unknowns = np.arange(structure.shape[0])
        self._pattern = structure.indptr.astype(np.int64), structure.indices.astype(np.uint32)
        firsts = structure.indices[structure.indptr[:-1]]
        self.counts = np.cumsum(np.bincount(firsts, minlength=unknowns.size)) - unknowns
        self._diagonals = np.cumsum(np.append(-1, unknowns + 1 - firsts))

    def factor(self, values: Array) -> EnvelopeFactor | None:
        rows = np.zeros(self._diagonals[-1] + 1)
        values = np.require(values, requirements=["C", "W"])
        is_definite = _factor(*self._pattern, values, self._diagonals, rows)
        return EnvelopeFactor(self._diagonals, rows) if is_definite else None


class EnvelopeFactor:
    def __init__(self, diagonals: Array, rows: Array) -> None:
        self._diagonals, self._rows = diagonals, rows
        self.nbytes = rows.nbytes

    def solve(self, rhs: Array) -> Array:
        """A⁻¹ rhs, for a vector or for columns."""
        x = np.array(rhs.T, float, order="C")
        for column in np.atleast_2d(x):
            _solve(self._diagonals, self._rows, column)
        return x.T

    def pivots(self) -> Array:
        return np.asarray(1 / self._rows[self._diagonals[1:]])


@kernel
def _factor(indptr: Array, indices: Array, values: Array, diagonals: Array, rows: Array) -> bool:
    """Row i ends at `diagonals[i + 1]`, so its entry in column j is at that − i + j."""
    for i in range(indptr.size - 1):
        base, first = diagonals[i + 1] - i, diagonals[i] + 1 - diagonals[i + 1] + i
        for entry in range(unsigned(indptr[i]), unsigned(indptr[i + 1])):
            if indices[entry] > i:
                break
            rows[unsigned(base + indices[entry])] = values[entry]
        for j in range(first + 1, i):
            other, total = diagonals[unsigned(j + 1)] - j, rows[unsigned(base + j)]
            for k in range(max(first, diagonals[unsigned(j)] + 1 - other), j):
                total -= rows[unsigned(base + k)] * rows[unsigned(other + k)]
            rows[unsigned(base + j)] = total
        pivot = rows[unsigned(base + i)]
        for j in range(first, i):
            undivided = rows[unsigned(base + j)]
            rows[unsigned(base + j)] = multiplier = (
                undivided * rows[unsigned(diagonals[unsigned(j + 1)])]
            )
            pivot -= undivided * multiplier
        if not pivot > 1e-300:
            return False
        rows[unsigned(base + i)] = 1 / pivot
    return True


@kernel
def _solve(diagonals: Array, rows: Array, x: Array) -> None:
    for i in range(x.size):
        shift, total = diagonals[i + 1] - i, x[i]
        for at in range(diagonals[i] + 1, diagonals[i + 1]):
            total -= rows[unsigned(at)] * x[unsigned(at - shift)]
        x[i] = total
    for i in range(x.size):
        x[i] *= rows[unsigned(diagonals[i + 1])]
    for i in range(x.size - 1, 0, -1):
        end, known = diagonals[unsigned(i + 1)], x[unsigned(i)]
        for at in range(diagonals[unsigned(i)] + 1, end):
            x[unsigned(at - end + i)] -= rows[unsigned(at)] * known
