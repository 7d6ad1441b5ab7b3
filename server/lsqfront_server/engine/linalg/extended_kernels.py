"""The double-double product of a large sparse matrix, compiled."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.linalg import extended
from lsqfront_server.engine.linalg.threads import exact_kernel, inlined, unsigned

_two_sum = inlined(extended.two_sum)
_two_product = inlined(extended.two_product)


def product(matrix: Sparse, high: Array, low: Array, transposed: bool) -> tuple[Array, Array]:
    result = np.zeros((2, matrix.shape[transposed]))
    inputs = [
        np.ascontiguousarray(array).view()
        for array in (matrix.indptr, matrix.indices, matrix.data, high, low)
    ]
    for array in inputs:
        array.flags.writeable = False  # One compiled signature then serves every caller.
    indptr, indices, values, high, low = inputs
    _accumulate(indptr, indices, values, high, low, transposed, result[0], result[1])
    return result[0], result[1]


@exact_kernel
def _accumulate(
    indptr: Array,
    indices: Array,
    values: Array,
    high: Array,
    low: Array,
    transposed: bool,
    sums: Array,
    losses: Array,
) -> None:
    for row in range(indptr.size - 1):
        for entry in range(unsigned(indptr[row]), unsigned(indptr[row + 1])):
            into, source = unsigned(row), unsigned(indices[entry])
            if transposed:
                into, source = source, into
            term, lost = _two_product(values[entry], high[source])
            total, carry = _two_sum(sums[into], term)
            sums[into] = total
            losses[into] += carry + lost + values[entry] * low[source]
    for k in range(sums.size):
        sums[k], losses[k] = _two_sum(sums[k], losses[k])
