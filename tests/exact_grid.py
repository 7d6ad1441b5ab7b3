"""Constrained grid problems, by band elimination in 250-digit arithmetic."""

import decimal

import numpy as np

from tests.solvers.direct.oracle import exact

NEGLIGIBLE = decimal.Decimal("1e-130")
"""The weight of ‖x‖², which picks the minimiser of least norm."""


def exact_solution(problem, weights):
    """x, the multipliers and the costs. A weight of 1e±40 stands for a limit."""
    with decimal.localcontext(prec=250):
        size = problem.size
        hessian, pull = exact(np.zeros((size, size))), exact(np.zeros(size))
        hessian[np.diag_indices(size)] = NEGLIGIBLE
        rows = {name: list(_rows(term)) for name, term in problem.terms.items()}
        for name, weight in weights.items():
            for cells, entries, target, row_weight in rows[name]:
                weighted = decimal.Decimal(float(weight)) * row_weight * entries
                hessian[np.ix_(cells, cells)] += np.outer(weighted, entries)
                pull[cells] += weighted * target

        held = problem.constraints.values()
        matrix = exact(np.vstack([np.zeros((0, size)), *(c.C.to_sparse().toarray() for c in held)]))
        sides = exact(np.concatenate([[], *(np.broadcast_to(c.d, c.C.shape[0]) for c in held)]))
        solved = _solve(hessian, np.column_stack([pull, matrix.T]))
        x, responses = solved[:, 0], solved[:, 1:]
        z = _solve(matrix @ responses, (matrix @ x - sides)[:, None])[:, 0]
        x = x - responses @ z

        costs = {
            name: float(sum(w * (entries @ x[cells] - b) ** 2 for cells, entries, b, w in own))
            for name, own in rows.items()
        }
    multipliers = np.split(z.astype(float), np.cumsum([c.C.shape[0] for c in held]).astype(int))
    return x.astype(float), dict(zip(problem.constraints, multipliers, strict=False)), costs


def _rows(term):
    matrix = term.A.to_sparse()
    count = matrix.shape[0]
    cells, entries = (
        np.split(a, matrix.indptr[1:-1]) for a in (matrix.indices, exact(matrix.data))
    )
    targets = exact(np.zeros(count) if term.b is None else term.b)
    weights = exact(np.ones(count) if term.row_weights is None else term.row_weights)
    return zip(cells, entries, targets, weights, strict=True)


def _solve(matrix, sides):
    """For a positive definite matrix. It overwrites both arguments."""
    reach = np.abs(np.subtract(*np.nonzero(matrix))).max(initial=0)
    later = [slice(k + 1, k + 1 + reach) for k in range(len(matrix))]
    for k, rest in enumerate(later):
        shares = matrix[rest, k] / matrix[k, k]
        matrix[rest, rest] -= np.outer(shares, matrix[k, rest])
        sides[rest] -= np.outer(shares, sides[k])
    for k, rest in reversed(list(enumerate(later))):
        sides[k] = (sides[k] - matrix[k, rest] @ sides[rest]) / matrix[k, k]
    return sides
