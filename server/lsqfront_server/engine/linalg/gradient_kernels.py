"""Σ λAᵀW(b − Ax) in double-double arithmetic, in one compiled pass over each sparse matrix."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import Pair, two_sum
from lsqfront_server.engine.backend.extended_kernels import frozen, times
from lsqfront_server.engine.backend.threads import exact_kernel, inlined, unsigned
from lsqfront_server.engine.operators.part import WeightedOperator

_two_sum = inlined(two_sum)
_ABSENT = np.zeros(0)


def descent(terms: Sequence[tuple[float, WeightedOperator, Array | None]], x: Pair) -> Array:
    """Each term is given as its weight, its operator and its b."""
    sums = np.zeros((2, x.high.size))
    for weight, term, target in terms:
        matrix = term.matrix
        row_weights = (
            None if term.row_weights is None else term.row_weights.astype(float, copy=False)
        )
        given = matrix.indptr, matrix.indices, matrix.data, target, row_weights, x.high, x.low
        _add_term(
            tuple(frozen(_ABSENT if array is None else array) for array in given),
            float(weight),
            sums[0],
            sums[1],
        )
    return np.asarray(sums[0] + sums[1])


@exact_kernel
def _add_term(given: tuple[Array, ...], weight: float, sums: Array, losses: Array) -> None:
    indptr, indices, values, target, row_weights, high, low = given
    for row in range(indptr.size - 1):
        entries = range(unsigned(indptr[row]), unsigned(indptr[row + 1]))
        misfit, rest = target[row] if target.size else 0.0, 0.0
        for entry in entries:
            column = unsigned(indices[entry])
            term, lost = times(-values[entry], high[column], low[column])
            misfit, carry = _two_sum(misfit, term)
            rest += carry + lost
        misfit, rest = times(weight, misfit, rest)
        if row_weights.size:
            misfit, rest = times(row_weights[row], misfit, rest)
        for entry in entries:
            column = unsigned(indices[entry])
            term, lost = times(values[entry], misfit, rest)
            sums[column], carry = _two_sum(sums[column], term)
            losses[column] += carry + lost
