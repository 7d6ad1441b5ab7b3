"""Costs and multipliers by sparse Gaussian elimination of the KKT system, to 150 digits."""

import decimal
from collections import defaultdict
from decimal import Decimal

import numpy as np


def costs_and_multipliers(problem, weights):
    """For finite weights, independent constraints and no bounds. Also returns x."""
    with decimal.localcontext(prec=150):
        size, system = problem.size, defaultdict(lambda: defaultdict(Decimal))
        side = defaultdict(Decimal)
        terms = {name: _rows(t.A, t.b, t.row_weights) for name, t in problem.terms.items()}
        for name, rows in terms.items():
            for row, b, w in rows if weights[name] else ():
                for i, entry in row.items():
                    scaled = Decimal(weights[name]) * w * entry
                    side[i] += scaled * b
                    for j, other in row.items():
                        system[i][j] += scaled * other
        places, count = {}, size
        for name, constraint in problem.constraints.items():
            places[name] = range(count, count + constraint.C.shape[0])
            for row, d, _ in _rows(constraint.C, constraint.d, None):
                for j, entry in row.items():
                    system[count][j] = system[j][count] = entry
                side[count], count = d, count + 1
        found = _solved(system, side, count)
        costs = {
            name: float(
                sum(w * (sum(a * found[j] for j, a in row.items()) - b) ** 2 for row, b, w in rows)
            )
            for name, rows in terms.items()
        }
    values = np.array([float(found[k]) for k in range(count)])
    return costs, {name: values[place] for name, place in places.items()}, values[:size]


def _rows(operator, target, weights):
    matrix = operator.to_sparse()
    return [
        (
            dict(zip(matrix.indices[a:b].tolist(), map(Decimal, matrix.data[a:b]), strict=True)),
            Decimal(0.0 if target is None else target[k]),
            Decimal(1.0 if weights is None else float(weights[k])),
        )
        for k, (a, b) in enumerate(zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True))
    ]


def _solved(system, side, count):
    """A diagonal of ±1e-70 makes the matrix quasi-definite, so the sparsest pivot will do."""
    for k in range(count):
        system[k][k] += Decimal("1e-70") * (1 if system[k][k] else -1)
    eliminated = []
    while system:
        k = min(system, key=lambda k: len(system[k]))
        row = system.pop(k)
        pivot = row.pop(k)
        eliminated.append((k, pivot, row))
        for i in row:
            ratio = system[i].pop(k) / pivot
            side[i] -= ratio * side[k]
            for j, entry in row.items():
                system[i][j] -= ratio * entry
    found = {}
    for k, pivot, row in reversed(eliminated):
        found[k] = (side[k] - sum(entry * found[j] for j, entry in row.items())) / pivot
    return found
