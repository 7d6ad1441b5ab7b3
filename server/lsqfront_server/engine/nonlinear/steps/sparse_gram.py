"""JᵀJ for any sparse pattern. SciPy's product would find the pattern anew and drop its zeros."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.backend.threads import kernel
from lsqfront_server.engine.linalg.factors.cholesky import Analysis
from lsqfront_server.engine.linalg.factors.pattern import with_values
from lsqfront_server.engine.nonlinear.steps.linearised import column_norms
from lsqfront_server.engine.nonlinear.steps.normal_equations import Inverse


class SparseGram:
    """For Jacobians with the pattern of the one given."""

    def __init__(self, jacobian: Sparse, constraints: Sparse, memory_bytes: int) -> None:
        size = jacobian.shape[1]
        require_fit(
            48 * int(np.diff(jacobian.indptr).max()) ** 2, memory_bytes, "the factor of a dense row"
        )
        marked = with_values(jacobian, np.ones(jacobian.nnz, bool))
        marked = sp.vstack([marked, sp.eye_array(size, format="csr", dtype=bool)])
        # The conversion from CSC sorts the indices in linear time.
        pattern = (marked.T @ marked).tocsr()
        self._matrix, self._constraints = pattern.astype(float), constraints
        layout = jacobian.indptr, jacobian.indices, pattern.indptr, pattern.indices
        self._layout = list(map(indices, (*layout, *by_columns(jacobian))))
        rows = np.repeat(np.arange(size), np.diff(pattern.indptr))
        self._on_diagonal = np.flatnonzero(rows == pattern.indices)
        if constraints is not None:
            pattern = sp.block_array([[pattern, constraints.T], [constraints, None]], format="csr")
        self._analysis = Analysis(pattern, quasi_definite=constraints is not None, least_fill=True)
        self._analysis.require_fit(memory_bytes)

    def update(self, jacobian: Sparse) -> None:
        self._matrix.data = _gram(writable(jacobian.data), *self._layout)
        self._diagonal = self._matrix.data[self._on_diagonal]

    def factor(self, shift: Array) -> Inverse:
        self._matrix.data[self._on_diagonal] = self._diagonal + shift
        if self._constraints is None:
            return self._analysis.factor(self._matrix).solve
        return self._constrained(self._diagonal + shift)

    def _constrained(self, diagonal: Array) -> Inverse:
        """Factors a regularised KKT matrix, and refines against the true one."""
        rows, size = self._constraints, diagonal.size
        exact = sp.block_array([[self._matrix, rows.T], [rows, None]], format="csr")
        lengths = column_norms((rows / np.sqrt(diagonal)).T.tocsr())
        lengths[lengths == 0] = 1.0
        margin = sp.diags_array(np.concatenate([1e-11 * diagonal, -1e-9 * lengths**2]))
        factor = self._analysis.factor(exact + margin)

        def inverse(rhs: Array) -> Array:
            padded, answer = np.pad(rhs, (0, lengths.size)), np.zeros(exact.shape[0])
            for _ in range(20):
                correction = factor.solve(padded - exact @ answer)
                answer += correction
                drift = norm(rows @ answer[:size] / lengths)
                length = max(norm(answer[:size] * diagonal**0.5), 1e-6 * norm(rhs / diagonal**0.5))
                if (
                    drift <= 1e-13 * length
                    and norm(correction[:size] * diagonal**0.5) <= length / 9
                ):
                    return answer[:size]
            raise Unsuited("its factor cannot keep the constraints")

        return inverse


def by_columns(matrix: Sparse) -> tuple[Array, Array, Array]:
    """Where each column starts, then the row and the place in `data` of each of its entries."""
    places = with_values(matrix, np.arange(matrix.nnz)).tocsc()
    return places.indptr, places.indices, places.data


def indices(array: Array) -> Array:
    """Unsigned, which spares the kernels a test for negative indices."""
    return array.astype(np.uint32)


def writable(array: Array) -> Array:
    """Read-only arrays are another type to numba, and would compile a kernel twice."""
    return np.require(array, float, ["C", "W"])


@kernel
def _gram(
    data: Array,
    row_starts: Array,
    row_columns: Array,
    starts: Array,
    columns: Array,
    column_starts: Array,
    column_rows: Array,
    column_places: Array,
) -> Array:
    """The entries of JᵀJ on its CSR pattern: each row's upper part is summed, then mirrored.

    J comes by rows, and by columns with the place in `data` of each entry.
    """
    size = starts.size - 1
    values, sums, mirrors = np.empty(columns.size), np.zeros(size), starts.copy()
    for column in range(size):
        for entry in range(column_starts[column], column_starts[column + 1]):
            first = column_places[entry]
            value = data[first]
            for place in range(first, row_starts[column_rows[entry] + 1]):
                sums[row_columns[place]] += value * data[place]
        for place in range(mirrors[column], starts[column + 1]):
            other = columns[place]
            values[place] = values[mirrors[other]] = sums[other]
            mirrors[other] += 1
            sums[other] = 0.0
    return values
