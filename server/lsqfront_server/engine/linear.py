"""One linear problem's solutions: the driver's answers, put back in the user's terms."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.problem import Block, Problem
from lsqfront.requests import Options
from lsqfront.solution import Solution, Status
from lsqfront_server.engine.driver import Driver
from lsqfront_server.engine.lowering import Lowered
from lsqfront_server.engine.method import Answer, Goal, Sharing
from lsqfront_server.engine.weights import Weights

ROWS_NAMED = 10


class LinearSession:
    def __init__(self, problem: Problem, memory_bytes: int) -> None:
        rows = sum(term.A.shape[0] for term in problem.terms.values())
        needed = 16 * (problem.size + rows) * (problem.columns or 1)
        if needed > memory_bytes:
            raise ProblemError(
                f"The vectors of {problem.size} unknowns and {rows} rows alone need "
                f"{needed / 1e9:.3g} GB; one job may use {memory_bytes / 1e9:.3g} GB."
            )
        self.problem = problem
        self.lowered = Lowered(problem, memory_bytes)
        self.model = self.lowered.model
        self.driver = Driver(self.model)

    @property
    def nbytes(self) -> int:
        # Matrices are counted four times: as given, transposed, and their Gram matrix.
        stored = sum(48 * part.matrix.nnz for part in self.model.parts if "matrix" in vars(part))
        dense = sum(8 * part.operator.entries for part in self.model.parts if part.is_dense)
        targets = sum(b.nbytes for t in self.lowered.targets for b in t.terms if b is not None)
        return int(stored + dense + targets + self.driver.nbytes)

    def weights(self, named: Mapping[str, float], swept: Collection[str] = ()) -> Weights:
        """The weights in the model's order. A swept weight of 0 is the limit from above."""
        names = list(self.problem.terms)
        vanishing = frozenset(names.index(name) for name in swept if named[name] == 0)
        return Weights(tuple(named[name] for name in names), vanishing)

    def sharing(self, options: Options, many: bool) -> Sharing:
        """How the method that is tried first shares work between weights."""
        methods = self.driver.methods(many, options.method)
        return next((method.sharing for _, method in methods), Sharing.NONE)

    def solve(
        self,
        named: Mapping[str, float],
        options: Options,
        swept: Collection[str] = (),
        needs_x: bool = True,
        many: bool = False,
    ) -> Solution:
        weights = self.weights(named, swept)
        x0 = None if options.x0 is None else options.x0.reshape(self.problem.size, -1)
        answers = []
        for targets, start in zip(self.lowered.targets, self.lowered.split(x0), strict=True):
            goal = Goal(options.tol, start, needs_x, polish=not swept)
            answer = self.driver.solve(weights, targets, goal, many, options.method)
            if answer.costs is None and answer.x is not None:
                answer.costs = self.model.costs(targets, answer.x)
            answers.append(answer)
        solution = self._solution(named, answers, options.tol, needs_x)
        if options.wants_statistics and solution.status.ok:
            return self._with_statistics(solution, weights, answers, options)
        return solution

    def _solution(
        self, named: Mapping[str, float], answers: list[Answer], tol: float, needs_x: bool
    ) -> Solution:
        problem, width = self.problem, self.lowered.width
        worst = max(answers, key=lambda a: (a.conflicts is not None, not a.error <= tol, a.error))
        conflicts = {
            name: np.unique(np.asarray(rows, dtype=np.int64) // width)
            for name, rows in zip(problem.constraints, worst.conflicts or (), strict=False)
            if len(rows)
        }
        unknown = np.full(len(problem.terms), math.nan)
        costs = sum(unknown if answer.costs is None else answer.costs for answer in answers)
        x = self._joined([answer.x for answer in answers]) if needs_x else None
        multipliers = {
            part.name: self._joined([a.multipliers[i] if a.multipliers else None for a in answers])
            for i, part in enumerate(self.model.constraints)
            if needs_x and part.reports_multipliers
        }
        extra = (problem.columns,) if problem.columns else ()
        return Solution(
            x=None if x is None else x.reshape(problem.x_shape),
            status=_status(worst, tol),
            weights={name: named[name] for name in problem.terms},
            costs=dict(zip(problem.terms, np.asarray(costs).tolist(), strict=True)),
            error=float(worst.error),
            method=worst.method,
            message=" ".join(filter(None, [_conflict_message(conflicts), worst.message])),
            multipliers={name: z for name, z in multipliers.items() if z is not None},
            conflicts=conflicts,
            blocks={
                name: Block(block.start * (problem.columns or 1), block.shape + extra)
                for name, block in problem.blocks.items()
            },
            rank=None if worst.rank is None else int(worst.rank) // width,
            iterations=int(sum(answer.iterations for answer in answers)),
        )

    def _joined(self, vectors: list[Array | None]) -> Array | None:
        present = [vector for vector in vectors if vector is not None]
        return self.lowered.join(present) if len(present) == len(vectors) else None

    def _with_statistics(
        self, solution: Solution, weights: Weights, answers: list[Answer], options: Options
    ) -> Solution:
        from lsqfront_server.engine import statistics

        model, is_doubled = self.model, self.lowered.width == 2
        if options.null_space:
            basis = statistics.null_space(model, weights)
            if is_doubled and basis.size:
                basis = scipy.linalg.orth(basis[::2] + 1j * basis[1::2], rcond=0.1)
            basis = basis.reshape(self.problem.size, -1)
            solution = replace(solution, null_space=basis, rank=len(basis) - basis.shape[1])
        if options.covariance is not None:
            pairs = self.lowered.width * options.covariance
            entries = statistics.covariance(model, weights, pairs)
            if is_doubled:
                below = pairs + np.array([1, 0])
                entries = entries + 1j * statistics.covariance(model, weights, below)
            solution = replace(solution, covariance=entries)
        if options.standard_errors:
            finite = np.where(np.isinf(weights.array), 0.0, weights.array)
            at_unit_cost = statistics.standard_errors(model, weights, 1.0)
            errors = [at_unit_cost * np.sqrt(finite @ np.asarray(a.costs)) for a in answers]
            joined = np.abs(self.lowered.join(errors)).reshape(self.problem.x_shape)
            solution = replace(solution, standard_errors=joined)
        return solution


def _status(answer: Answer, tol: float) -> Status:
    if answer.conflicts is not None:
        return Status.INFEASIBLE
    if answer.error <= tol:
        return Status.SOLVED
    return Status.LIMIT if answer.out_of_iterations else Status.INACCURATE


def _conflict_message(conflicts: Mapping[str, Array]) -> str:
    def listed(rows: Array) -> str:
        more = f" and {len(rows) - ROWS_NAMED} more" if len(rows) > ROWS_NAMED else ""
        return ", ".join(map(str, rows[:ROWS_NAMED])) + more

    named = "; ".join(f"{name!r} rows {listed(rows)}" for name, rows in conflicts.items())
    return named and f"These constraints cannot hold together: {named}."
