"""The linear terms, constraints and bounds of a nonlinear problem, served by the linear engine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.problem import Equality, Problem, Term
from lsqfront.requests import Options
from lsqfront.solution import Solution, Status
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.linear.session import LinearSession
from lsqfront_server.engine.nonlinear.objective import scaled_rows
from lsqfront_server.engine.nonlinear.steps.linearised import Domain


class InfeasibleError(Exception):
    def __init__(self, solution: Solution) -> None:
        self.solution = solution


def weighted_rows(term: Term, weight: float) -> tuple[Sparse, Array]:
    """The matrix and target whose plain misfit has the term's weighted cost."""
    rows = term.A.shape[0]
    roots = np.sqrt(weight * (np.ones(rows) if term.row_weights is None else term.row_weights))
    target = np.zeros(rows) if term.b is None else term.b.ravel()
    matrix, target = scaled_rows(term.A.to_sparse(), roots), roots * target
    return (matrix, target) if roots.all() else (matrix[roots > 0], target[roots > 0])


class FeasibleSet:
    """The constraints and bounds. A term of infinite weight is one more constraint."""

    def __init__(self, problem: NonlinearProblem, first: str | None, memory_bytes: int) -> None:
        self._problem, self._memory_bytes = problem, memory_bytes
        self._constraints = dict(problem.constraints)
        size, bounds = problem.size, problem.bounds
        self.box = Domain(bounds and (np.resize(bounds[0], size), np.resize(bounds[1], size)))
        if first is not None:
            # Every minimiser of a linear term has the same image.
            matrix = weighted_rows(problem.terms[first], 1.0)[0]
            best = self._solved(problem.terms[first])
            self._constraints[f"term {first}"] = Equality(matrix, matrix @ best).checked()

    @cached_property
    def rows(self) -> tuple[Sparse, Array]:
        """All of C and d."""
        parts = [weighted_rows(Term(c.C, c.d), 1.0) for c in self._constraints.values()]
        matrix = sp.vstack([part[0] for part in parts], format="csr")
        matrix.eliminate_zeros()
        return matrix, np.concatenate([part[1] for part in parts])

    def nearest(self, x: Array) -> Array:
        """Raises `InfeasibleError` if there is no feasible point."""
        x = self.box.clip(x)
        if not self._constraints:
            return x
        matrix, target = self.rows
        if (abs(matrix @ x - target) <= 4 * EPS * (abs(matrix) @ abs(x))).all():
            return x
        return self._solved(Term(sp.eye_array(x.size), x))

    def around(self, x: Array) -> Domain:
        """Where a feasible x may go. Constraints that only fix unknowns become bounds."""
        if not self._constraints:
            return self.box
        matrix = self.rows[0]
        if np.diff(matrix.indptr).max(initial=0) > 1:
            return Domain(self.box.bounds, matrix)
        is_fixed = np.isin(np.arange(x.size), matrix.indices)
        lower, upper = self.box.bounds or (-math.inf, math.inf)
        return Domain((np.where(is_fixed, x, lower), np.where(is_fixed, x, upper)))

    def multipliers(self, x: Array, gradient: Array) -> Mapping[str, Array]:
        """The least z with Cᵀz = −gradient in the unknowns that are off their bounds."""
        matrix = self.rows[0]
        used = np.isin(np.arange(x.size), matrix.indices)
        if self.box.bounds is not None:
            used &= (self.box.bounds[0] < x) & (x < self.box.bounds[1])
        stacked: Array | None = np.zeros(matrix.shape[0])
        if used.any():
            balance = Problem({"balance": Term(matrix.T.tocsr()[used], -gradient[used])})
            solution = self._solve(balance)
            stacked = None if solution.status is Status.LIMIT else solution.x
        found, first = {}, 0
        for name, part in self._problem.constraints.items():
            if part.multipliers and stacked is not None:
                found[name] = stacked[first : first + part.C.shape[0]]
            first += part.C.shape[0]
        return found

    def _solved(self, term: Term) -> Array:
        solution = self._solve(Problem({"term": term}, self._constraints, self.box.bounds))
        if solution.x is None or not (
            solution.error < 1e-6 and solution.status != Status.INFEASIBLE
        ):
            raise InfeasibleError(solution)
        return self.box.clip(solution.x.ravel())

    def _solve(self, problem: Problem) -> Solution:
        weights = dict.fromkeys(problem.terms, 1.0)
        return LinearSession(problem, self._memory_bytes).solve(weights, Options(tol=1e-10))
