"""Independent solutions of trajectory problems, in exact or many-digit arithmetic."""

from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee


def exact_flight(times, waypoints, miss_weight=None):
    """A hovercraft's thrust, multipliers, fuel and miss, from rational arithmetic.

    The position at time a is Σₜ (a − 1 − t)₊ uₜ, so the least fuel has u = −Σₖ zₖ (aₖ − 1 − t)₊.
    """
    times = [int(time) for time in times]

    def overlap(a, b):
        count, lead = max(min(a, b) - 1, 0), abs(a - b)
        return Fraction(count * (count + 1) * (2 * count + 1 + 3 * lead), 6)

    gram = np.array([[overlap(a, b) for b in times] for a in times])
    slack = 0 if miss_weight is None else 1 / Fraction(miss_weight)
    points = np.vectorize(Fraction)(np.asarray(waypoints, float))
    z = -_eliminate(gram + slack * np.eye(len(times), dtype=int).astype(object), points)
    thrust = np.zeros((max(times), z.shape[1]))
    for first, stop in pairwise(sorted({0, *times})):
        ahead = [(time, row) for time, row in zip(times, z, strict=True) if time >= stop]
        last = -sum((time - stop) * row for time, row in ahead)
        slope = -sum(row for _, row in ahead)
        to_go = np.arange(stop - first)[::-1, None]
        thrust[first:stop] = last.astype(float) + to_go * slope.astype(float)
    fuel, miss = (z * (gram @ z)).sum(), ((slack * z) ** 2).sum()
    return thrust, z.astype(float), float(fuel), float(miss)


def precise_solution(problem, weights=None, digits=80):
    """x and the stacked multipliers of a small problem with independent constraints."""
    weights = problem.default_weights | (weights or {})
    with localcontext(prec=digits):
        lift = np.vectorize(Decimal, otypes=[object])
        C = np.vstack([c.C.to_sparse().toarray() for c in problem.constraints.values()])
        size = problem.size
        kkt = lift(np.block([[np.zeros((size, size)), C.T], [C, np.zeros((len(C), len(C)))]]))
        sides = [
            np.zeros(c.C.shape[0]) if c.d is None else c.d for c in problem.constraints.values()
        ]
        side = lift(np.concatenate([np.zeros(size), *sides]))
        for name, term in problem.terms.items():
            for i, row in enumerate(term.A.to_sparse().toarray()):
                used = np.flatnonzero(row)
                weight = Decimal(weights[name])
                weight *= 1 if term.row_weights is None else Decimal(float(term.row_weights[i]))
                entries = lift(row[used])
                kkt[np.ix_(used, used)] += np.outer(entries * weight, entries)
                side[used] += entries * (weight * (0 if term.b is None else Decimal(term.b[i])))
        order = reverse_cuthill_mckee(csr_array(kkt != 0), symmetric_mode=True)
        solved = np.empty(len(side))
        solved[order] = _eliminate(kkt[np.ix_(order, order)], side[order, None])[:, 0]
    return solved[:size], solved[size:]


def _eliminate(matrix, sides):
    """Gaussian elimination with pivoting, on numbers of any type, skipping the zeros."""
    size = len(matrix)
    work = np.hstack([matrix, sides])
    for k in range(size):
        pivot = max(k + np.flatnonzero(work[k:, k]), key=lambda i: abs(work[i, k]))
        work[[k, pivot]] = work[[pivot, k]]
        used = np.flatnonzero(work[k])
        work[k, used] = work[k, used] / work[k, k]
        for i in k + 1 + np.flatnonzero(work[k + 1 :, k]):
            work[i, used] -= work[k, used] * work[i, k]
            work[i, k] = 0
    for k in reversed(range(size)):
        for i in np.flatnonzero(work[:k, k]):
            work[i, size:] -= work[k, size:] * work[i, k]
    return work[:, size:]
