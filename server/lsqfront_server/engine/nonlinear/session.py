"""One nonlinear problem's solutions, from one start or many."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import FIT, MAX_STARTS, OUT_OF_TIME, NonlinearProblem, merge_starts
from lsqfront.problem import Equality, Problem, Term
from lsqfront.requests import Options
from lsqfront.solution import Minimum, Progress, Solution, Status
from lsqfront_server.engine.backend.monitor import Monitor, current
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear.budget import Budget
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.diagnosis import BadStartError
from lsqfront_server.engine.nonlinear.differences import Differenced, find_layout
from lsqfront_server.engine.nonlinear.formula.compiled import Formula
from lsqfront_server.engine.nonlinear.linear_parts import (
    FeasibleSet,
    InfeasibleError,
    weighted_rows,
)
from lsqfront_server.engine.nonlinear.minimise import minimise
from lsqfront_server.engine.nonlinear.objective import Objective, robust
from lsqfront_server.engine.nonlinear.residual import CheckedCallback, Residual
from lsqfront_server.engine.nonlinear.sampled import Sampled
from lsqfront_server.engine.nonlinear.setting import Setting
from lsqfront_server.engine.nonlinear.steps.choice import Grams
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, as_dense
from lsqfront_server.engine.problem.lowering import Lowered
from lsqfront_server.engine.problem.weights import Weights

METHODS = ("levenberg-marquardt", "gauss-newton")


class NonlinearSession:
    def __init__(self, problem: NonlinearProblem, memory_bytes: int) -> None:
        self.problem, self._memory_bytes = problem, memory_bytes
        with np.errstate(all="ignore"):
            self._callback: Callback = problem.callback or Formula(problem, memory_bytes)
        self._layout_for = cache(partial(find_layout, problem, memory_bytes))
        self._grams = Grams(memory_bytes)
        self._feasible_sets: dict[str | None, FeasibleSet] = {}

    def solve(
        self,
        weights: Mapping[str, float],
        options: Options,
        progress: Callable[[Progress], None],
        start: Array | None = None,
    ) -> Solution:
        """The best minimum from `start`, `x0` or the problem's start, and from seeded others."""
        _check(weights, options)
        given = next(x for x in (start, options.x0, self.problem.flat_start) if x is not None)
        numbers = range(options.first_start, options.first_start + options.starts)
        solutions = []
        # Trial steps may overflow or leave the model's domain; each value is checked instead.
        # The linear solves within a step neither count as steps nor report.
        with np.errstate(all="ignore"), Monitor(deadline=current().deadline).watching():
            try:
                feasible = self._feasible_set(weights)
                for number in numbers:
                    x = feasible.nearest(
                        self._drawn(options.seed, number) if number else given.flatten()
                    )
                    if current().is_out_of_time:
                        untried = self._unsolved(x, weights, options, OUT_OF_TIME)
                        solutions.append(
                            replace(untried, status=Status.LIMIT, costs=self._costs(x))
                        )
                        break
                    try:
                        solutions.append(self._from(x, weights, options, progress))
                    except BadStartError as error:
                        if numbers == range(1):
                            raise ProblemError(str(error)) from None
                        solutions.append(self._unsolved(x, weights, options, str(error)))
            except InfeasibleError as error:
                cause = error.solution
                message = (
                    OUT_OF_TIME
                    if cause.status is Status.LIMIT and current().is_out_of_time
                    else cause.message
                )
                failure = self._unsolved(given, weights, options, message)
                solutions.append(replace(failure, status=cause.status, conflicts=cause.conflicts))
        return solutions[0] if len(solutions) == 1 else merge_starts(solutions, self.problem)

    def _from(
        self,
        x: Array,
        weights: Mapping[str, float],
        options: Options,
        progress: Callable[[Progress], None],
    ) -> Solution:
        problem, feasible = self.problem, self._feasible_set(weights)
        linear = [
            weighted_rows(term, weights[name])
            for name, term in problem.terms.items()
            if 0 < weights[name] < math.inf
        ]
        fit_weight = weights[FIT] if weights[FIT] < math.inf else 1.0
        callback = CheckedCallback(self._callback)

        def objective() -> Objective:
            residual = self._residual(callback, options, feasible.box)
            return Objective(problem, residual, fit_weight, linear)

        unsampled = Objective(problem, Residual(callback), fit_weight, linear)
        budget = Budget(x, options.max_iterations, progress)
        outcome = minimise(
            Setting(objective, unsampled, callback, feasible, x, self._grams, options, budget)
        )
        run = outcome.descent
        shaped = outcome.x.reshape(problem.x_shape)
        solution = replace(
            self._unsolved(outcome.x, weights, options, outcome.message),
            status=outcome.status,
            costs=self._costs(outcome.x),
            error=outcome.error,
            minima=(Minimum(shaped, run.length * run.length, 1),) if outcome.status.ok else (),
            iterations=budget.iterations,
        )
        if outcome.status.ok and problem.constraints:
            gradient = run.gradient / run.objective.unit / run.objective.unit
            solution = replace(solution, multipliers=feasible.multipliers(outcome.x, gradient))
        if outcome.status.ok and options.wants_statistics:
            return self._with_statistics(solution, run, options)
        return solution

    def _residual(self, callback: CheckedCallback, options: Options, box: Domain) -> Residual:
        if options.linearisation == "sampled":
            low, high = self.problem.search_box()
            return Sampled(callback, (high - low) / 2, box, options.seed, self._memory_bytes)
        if callback.has_jacobian:
            return Residual(callback)
        return Differenced(callback, self._layout_for, box)

    def _feasible_set(self, weights: Mapping[str, float]) -> FeasibleSet:
        first = next((name for name in self.problem.terms if weights[name] == math.inf), None)
        if first not in self._feasible_sets:
            self._feasible_sets[first] = FeasibleSet(self.problem, first, self._memory_bytes)
        return self._feasible_sets[first]

    def _drawn(self, seed: int, number: int) -> Array:
        """Depends on its number alone, so that workers can share the starts in any way."""
        return np.random.default_rng([seed, number]).uniform(*self.problem.search_box())

    def _costs(self, x: Array) -> dict[str, float]:
        values = self._callback.residuals(x[None])[0]
        values = values.astype(np.result_type(values, float))
        if self.problem.loss != "squared":
            values = robust(values, self.problem)[0]
        costs = {FIT: float(np.vdot(values, values).real)}
        for name, term in self.problem.terms.items():
            matrix, target = weighted_rows(term, 1.0)
            costs[name] = float(np.sum((matrix @ x - target) ** 2))
        return costs

    def _unsolved(
        self, x: Array, weights: Mapping[str, float], options: Options, message: str
    ) -> Solution:
        problem = self.problem
        return Solution(
            x=x.reshape(problem.x_shape),
            status=Status.INACCURATE,
            weights={name: weights[name] for name in problem.default_weights},
            costs=dict.fromkeys(problem.default_weights, math.nan),
            error=math.inf,
            method=options.method or METHODS[0],
            message=message,
            blocks=problem.blocks,
        )

    def _with_statistics(self, solution: Solution, run: Descent, options: Options) -> Solution:
        """Those of the linear problem that the Jacobian at the minimum states."""
        from lsqfront_server.engine.linear.uncertainty import with_statistics

        problem, feasible = self.problem, self._feasible_set(solution.weights)
        terms = {FIT: _linearised(run)}
        is_constrained = problem.constraints or math.inf in map(solution.weights.get, problem.terms)
        constraints = {"constraints": Equality(feasible.rows[0])} if is_constrained else {}
        lowered = Lowered(Problem(terms, constraints, shape=problem.x_shape), self._memory_bytes)
        costs = np.array([solution.minima[0].cost])
        return with_statistics(solution, lowered, Weights((1.0,)), costs, options)


def _linearised(run: Descent) -> Term:
    """The Jacobian, with columns that are dependent to within its error made exactly so."""
    objective = run.objective
    values = objective.values(run.x)
    matrix = objective.jacobian(run.x) / objective.unit
    if objective.residual.callback.is_complex:  # A real residual among them counts once.
        is_observed = (values != 0) | (abs(matrix).sum(axis=1) > 0)
        is_observed[: objective.fit_rows : 2] = is_observed[objective.fit_rows :] = True
        matrix = matrix[np.flatnonzero(is_observed)]
    if run.x.size > SMALL or not run.stepper.can_decompose():
        return Term(matrix)
    from lsqfront_server.engine.linalg.householder import with_clear_rank

    return Term(with_clear_rank(as_dense(matrix), objective.residual.resolution))


def _check(weights: Mapping[str, float], options: Options) -> None:
    if options.method not in (None, *METHODS):
        raise ProblemError(
            f"Unknown method {options.method!r}; a nonlinear problem takes {' or '.join(METHODS)}."
        )
    if options.linearisation not in (None, "sampled"):
        raise ProblemError(
            f'Unknown linearisation {options.linearisation!r}; use "sampled" or leave it out.'
        )
    if options.starts > MAX_STARTS:
        raise ProblemError(f"starts is {options.starts:,}; the limit is {MAX_STARTS:,}.")
    if options.x0 is not None and options.x0.dtype.kind == "c":
        raise ProblemError("x0 must be real, not complex.")
    if weights[FIT] == 0:
        raise ProblemError(
            f"A weight of 0 on {FIT!r} leaves nothing nonlinear; give it a small positive weight, "
            "or state the other terms as an lf.Problem."
        )
    if weights[FIT] == math.inf and sum(weight > 0 for weight in weights.values()) > 1:
        raise ProblemError(
            f"The nonlinear term {FIT!r} cannot come first with an infinite weight; "
            "give it a large finite one."
        )
