"""One linear problem's solutions: the driver's answers, put back in the user's terms."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.problem import Block, Problem
from lsqfront.requests import Options
from lsqfront.solution import Solution, Status
from lsqfront_server.engine.columns import MANY_COLUMNS, Columns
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
        columns = problem.columns
        self._blocks = {
            name: Block(block.start * columns, (*block.shape, columns)) if columns else block
            for name, block in problem.blocks.items()
        }

    @property
    def nbytes(self) -> int:
        # Matrices are counted four times: as given, transposed, and their Gram matrix.
        stored = sum(48 * part.matrix.nnz for part in self.model.parts if "matrix" in vars(part))
        dense = sum(8 * part.operator.entries for part in self.model.parts if part.is_dense)
        targets = sum(2 * b.nbytes for b in self.lowered.sides if b is not None)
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
        weights, goal = self.weights(named, swept), Goal(options.tol, None, needs_x, not swept)
        answer = None
        if self.lowered.count >= MANY_COLUMNS:
            answer = self._columns.solve(weights, goal, many, options.method)
        answer = answer or self._one_by_one(weights, goal, many, options)
        solution = self._solution(named, answer, goal)
        if options.wants_statistics and solution.status.ok:
            from lsqfront_server.engine.uncertainty import with_statistics

            finite = np.where(np.isinf(weights.array), 0.0, weights.array)
            costs = finite @ np.asarray(answer.costs)
            return with_statistics(solution, self.lowered, weights, costs, options)
        return solution

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.driver, self.lowered.sides)

    def _one_by_one(self, weights: Weights, goal: Goal, many: bool, options: Options) -> Answer:
        """The worst right-hand side's answer, with a column for each in its arrays."""
        lowered, model = self.lowered, self.model
        x0 = None if options.x0 is None else options.x0.reshape(self.problem.size, -1)
        answers = []
        for targets, start in zip(
            lowered.targets, lowered.split(lowered.as_columns(x0)), strict=True
        ):
            own = goal if start is None else replace(goal, start=start)
            answer = self.driver.solve(weights, targets, own, many, options.method)
            if answer.costs is None:
                unknown = np.full(len(model.terms), math.nan)
                answer.costs = unknown if answer.x is None else model.costs(targets, answer.x)
            answers.append(answer)
        worst = max(
            answers, key=lambda a: (a.conflicts is not None, not a.error <= goal.tol, a.error)
        )
        multipliers = zip_longest(*(answer.multipliers for answer in answers))
        return replace(
            worst,
            x=_side_by_side([answer.x for answer in answers]) if goal.needs_x else None,
            costs=_side_by_side([answer.costs for answer in answers]),
            multipliers=tuple(map(_side_by_side, multipliers)) if goal.needs_x else (),
            iterations=sum(answer.iterations for answer in answers),
        )

    def _solution(self, named: Mapping[str, float], answer: Answer, goal: Goal) -> Solution:
        problem, lowered = self.problem, self.lowered
        conflicts = {
            name: np.unique(np.asarray(rows, dtype=np.int64) // lowered.width)
            for name, rows in zip(problem.constraints, answer.conflicts or (), strict=False)
            if len(rows)
        }
        x = answer.x if goal.needs_x else None
        costs = np.asarray(answer.costs).sum(axis=1).tolist()
        return Solution(
            x=None if x is None else lowered.restored(x).reshape(lowered.x_shape),
            status=_status(answer, goal.tol),
            weights={name: named[name] for name in problem.terms},
            costs=dict(zip(problem.terms, costs, strict=True)),
            error=float(answer.error),
            method=answer.method,
            message=" ".join(filter(None, [_conflict_message(conflicts), answer.message])),
            multipliers={
                part.name: lowered.restored(z)
                for part, z in zip(self.model.constraints, answer.multipliers, strict=False)
                if z is not None and part.reports_multipliers
            },
            conflicts=conflicts,
            blocks=dict(self._blocks),
            rank=None if answer.rank is None else int(answer.rank) // lowered.width,
            iterations=int(answer.iterations),
        )


def _side_by_side(vectors: Sequence[Array | None]) -> Array | None:
    present = [vector for vector in vectors if vector is not None]
    if len(present) < len(vectors):
        return None
    return np.asarray(present[0])[:, None] if len(present) == 1 else np.stack(present, axis=1)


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
