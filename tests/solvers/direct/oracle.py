"""Least-norm minimisers by Gauss-Jordan elimination in 600-digit arithmetic."""

import decimal

import numpy as np
import scipy.sparse as sp

ZERO = decimal.Decimal("1e-300")
exact = np.vectorize(lambda value: decimal.Decimal(float(value)), otypes=[object])


def minimiser(*rounds):
    """Minimises each round in turn, then ‖x‖. A round is a list of (A, b, weight, row weights)."""
    size = rounds[0][0][0].shape[1]
    with decimal.localcontext(prec=600):
        x, free = exact(np.zeros(size)), exact(np.eye(size))
        for terms in [*rounds, [(np.eye(size), np.zeros(size), 1.0, 1.0)]]:
            if not free.shape[1]:
                break
            gram, pull = 0, 0
            for A, b, weight, row_weights in terms:
                A = exact(A.toarray() if sp.issparse(A) else A)
                reduced = A @ free
                weighted = reduced.T * (exact(weight) * exact(row_weights))
                gram, pull = gram + weighted @ reduced, pull + weighted @ (exact(b) - A @ x)
            step, null = _solve_semidefinite(gram, pull)
            x, free = x + free @ step, free @ null
        return np.where(abs(x) > ZERO, x, 0).astype(float)


def _solve_semidefinite(gram, pull):
    """One solution, and a basis of the null space."""
    table, pivots = np.column_stack([gram, pull]), []
    for index in range(len(gram)):
        if table[index, index] > ZERO:
            row = table[index] / table[index, index]
            table = table - np.outer(table[:, index], row)
            table[index] = row
            pivots.append(index)
    others = [index for index in range(len(gram)) if index not in pivots]
    step, null = exact(np.zeros(len(gram))), exact(np.eye(len(gram)))[:, others]
    step[pivots] = table[pivots, -1]
    null[pivots] = -table[pivots][:, others]
    return step, null


def solve_exactly(matrix, vector):
    """For a positive definite matrix of fractions."""
    return _solve_semidefinite(matrix, vector)[0]
