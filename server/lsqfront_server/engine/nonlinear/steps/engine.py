"""Steps that the linear engine solves afresh: slower, but for any constraints and weights."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.problem import Equality, Problem, Term
from lsqfront.requests import Options
from lsqfront.solution import Status
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linear.session import LinearSession
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, Linearised, Point, Step


class EngineSteps(Linearised):
    def __init__(self, point: Point, domain: Domain, fit_rows: int, memory_bytes: int) -> None:
        super().__init__(point, domain)
        terms = {"damping": Term(sp.diags_array(point.scale))}
        for name, rows in ("fit", slice(fit_rows)), ("linear", slice(fit_rows, None)):
            if point.residuals[rows].size:
                terms[name] = Term(point.jacobian[rows], -point.residuals[rows])
        constraints = {}
        if domain.constraints is not None:
            constraints["kept"] = Equality(domain.constraints, multipliers=False)
        room = domain.bounds and (domain.bounds[0] - point.x, domain.bounds[1] - point.x)
        self._session = LinearSession(Problem(terms, constraints, room), memory_bytes)

    def solve(self, damping: float, held: Array | None) -> Array:
        """The engine keeps the bounds by itself, so nothing is held."""
        weights = self._session.problem.default_weights | {"damping": max(damping, 1e-16)}
        solution = self._session.solve(weights, Options(tol=1e-6))
        if solution.x is None or solution.status is Status.INFEASIBLE:
            raise Unsuited(solution.message)
        return np.asarray(solution.x)

    def _find_step(self, damping: float) -> Step:
        return self._judged(self.solve(damping, None), damping)
