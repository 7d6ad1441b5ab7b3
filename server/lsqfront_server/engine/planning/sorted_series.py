"""Reduces a series with positions in any order, or repeated, to one unknown for each position.

`models.smooth` states it in the caller's order: differences of one chosen sample at each position,
and constraints that tie the other samples to those. Sorted and merged, it suits the banded method.
Limits on the chosen samples keep their rows, and so their multipliers and conflicts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.limits import AnyLimit, Inequality
from lsqfront.ops import Differences, Identity, Matrix, Operator, Product
from lsqfront.parts import Term
from lsqfront.problem import Problem
from lsqfront.requests import ChooseRequest, Request
from lsqfront.rules import Budget
from lsqfront.solution import Solution


@dataclass(frozen=True, eq=False)
class SortedSeries:
    problem: Problem
    places: Array
    """For each of the caller's unknowns, the index of its position."""
    scatter: dict[str, float]
    """By term, the cost of the samples about the mean at their position, which no x changes."""
    growth: float
    """The most by which repeating entries can raise a relative error."""

    def request(self, given: Request) -> Request | None:
        """None where the answer needs the problem as it was stated."""
        if given.options.wants_statistics:
            return None
        options = replace(given.options, tol=given.options.tolerance / self.growth, x0=None)
        request = replace(given, problem=self.problem, options=options)
        if isinstance(request, ChooseRequest) and isinstance(budget := request.rule, Budget):
            left = budget.at_most - self.scatter[budget.term]
            return replace(request, rule=replace(budget, at_most=left)) if left > 0 else None
        return request

    def restored(self, solution: Solution) -> Solution:
        return replace(
            solution,
            x=None if solution.x is None else solution.x[self.places],
            costs={name: cost + self.scatter[name] for name, cost in solution.costs.items()},
            error=solution.error * self.growth,
            rank=solution.rank and solution.rank + len(self.places) - self.problem.size,
        )


_known: WeakKeyDictionary[Problem, SortedSeries] = WeakKeyDictionary()
"""The engine's cache goes by a problem's identity."""


def sorted_series(problem: object) -> SortedSeries | None:
    if not isinstance(problem, Problem):
        return None
    if problem in _known:
        return _known[problem]
    others = [term for term in problem.terms.values() if not isinstance(term.A, Identity)]
    fits = [term for term in problem.terms.values() if isinstance(term.A, Identity)]
    match others:
        case [Term(A=Product(left=Differences() as differences, right=selection)) as rough]:
            chosen = _columns(selection, [1.0])
        case _:
            return None
    is_plain = not (
        problem.blocks or problem.shape or any(b.size > 1 for b in problem.bounds or ())
    )
    if chosen is None or not is_plain or (places := _places(problem, chosen[:, 0])) is None:
        return None
    limits = {name: _on_chosen(limit, chosen) for name, limit in problem.limits.items()}
    if None in limits.values():
        return None
    has_repeats = len(places) > len(chosen)
    if any(term.other_loss and (has_repeats or term.groups is not None) for term in fits):
        return None  # Only squares can be merged about a mean.
    terms, scatter = {}, dict.fromkeys(problem.terms, 0.0)
    for name, term in problem.terms.items():
        if term is rough:
            terms[name] = replace(term, A=differences)
        else:
            terms[name], scatter[name] = _merged(term, places)
    growth = 1.0 if problem.has_losses else math.sqrt(np.bincount(places).max())
    _known[problem] = SortedSeries(Problem(terms, limits, problem.bounds), places, scatter, growth)
    return _known[problem]


def _columns(operator: Operator, values: list[float]) -> Array | None:
    """For a sparse matrix with just these values in each row, the columns that they lie in."""
    if not isinstance(operator, Matrix) or operator.is_dense:
        return None
    matrix, width = operator.values, len(values)
    if (np.diff(matrix.indptr) != width).any() or (matrix.data.reshape(-1, width) != values).any():
        return None
    return np.asarray(matrix.indices.reshape(-1, width))


def _on_chosen(limit: AnyLimit, chosen: Array) -> AnyLimit | None:
    """The limit on the sorted series, if it reads x through the same selection as the penalty."""
    operator = limit.operator
    picked = _columns(operator.right, [1.0]) if isinstance(operator, Product) else None
    if picked is None or not np.array_equal(picked, chosen):
        return None
    if isinstance(limit, Inequality):
        return replace(limit, G=operator.left)
    return replace(limit, F=operator.left)


def _places(problem: Problem, chosen: Array) -> Array | None:
    """None unless the constraints tie each other sample to a chosen one, and do nothing else."""
    places, count = np.full(problem.size, -1), len(chosen)
    places[chosen] = np.arange(count)
    for constraint in problem.equalities.values():
        pairs = _columns(constraint.C, [-1.0, 1.0])
        if pairs is None or constraint.d is not None or constraint.multipliers:
            return None
        places[pairs[:, 1]] = places[pairs[:, 0]]
        count += len(pairs)
    return places if count == problem.size and places.min() >= 0 else None


def _merged(term: Term, places: Array) -> tuple[Term, float]:
    """The summed weight and the weighted mean at each position, and the scatter about it."""
    weights = np.ones(len(places)) if term.row_weights is None else term.row_weights.astype(float)
    totals = np.bincount(places, weights)
    shared = None if (totals == 1).all() else totals
    merged = replace(term, A=Identity(len(totals)), b=None, row_weights=shared, groups=None)
    if term.b is None:
        return merged, 0.0
    shares = weights / np.where(totals > 0, totals, 1.0)[places]
    means = sp.csr_array((shares, (places, np.arange(len(places))))) @ term.b
    return replace(merged, b=means), float(np.sum(weights @ abs(term.b - means[places]) ** 2))
