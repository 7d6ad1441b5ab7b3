"""One linear problem's solutions: the driver's answers, put back in the user's terms."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise, zip_longest

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.limits import NormLimit
from lsqfront.problem import Block, Problem
from lsqfront.requests import Options
from lsqfront.solution import MethodReason, Solution, Status
from lsqfront_server.engine.backend.memory import data_rows
from lsqfront_server.engine.linear.sides import CheckedSolver
from lsqfront_server.engine.problem.lowering import Lowered
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Sharing
from lsqfront_server.shortage import NoRoomError

RUNS_NAMED = 6


class LinearSession:
    """`like` is a session on the same structure, whose model, plans and factors this one shares."""

    def __init__(
        self, problem: Problem, memory_bytes: int, like: LinearSession | None = None
    ) -> None:
        rows = data_rows(problem)
        needed = 16 * (problem.size + rows) * (problem.columns or 1)
        if needed > memory_bytes:
            raise NoRoomError(
                f"The vectors of {problem.size} unknowns and {rows} data alone need "
                f"{needed / 2**20:.0f} MiB.",
                needed,
                vectors=needed,
            )
        self.problem = problem
        self.lowered: Lowered = (
            like.lowered.with_data(problem) if like else Lowered(problem, memory_bytes)
        )
        self.model = self.lowered.model
        self._sides: CheckedSolver = CheckedSolver(self.lowered, like._sides if like else None)
        self.driver = self._sides.driver
        columns = problem.columns
        self.blocks = {
            name: Block(block.start * columns, (*block.shape, columns)) if columns else block
            for name, block in problem.blocks.items()
        }

    @property
    def data_bytes(self) -> int:
        return self._sides.data_bytes

    @property
    def structure_bytes(self) -> int:
        """What it shares with the sessions that are like it, their bases included."""
        # Matrices are counted four times: as given, transposed, and their Gram matrix.
        stored = sum(48 * part.matrix.nnz for part in self.model.parts if "matrix" in vars(part))
        dense = sum(8 * part.operator.entries for part in self.model.parts if part.is_dense)
        return int(stored + dense + self._sides.shared_bytes)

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
        weights, rough = self.weights(named, swept), options.first_order_tolerance
        goal = Goal(options.tolerance, None, needs_x, not swept, first_order_tol=rough)
        if options.wants_statistics and (self.model.has_losses or self.model.limits):
            raise ProblemError(
                "Standard errors, covariances and null spaces need squared costs, and no "
                "inequalities or norm limits."
            )
        x0 = None if options.x0 is None else options.x0.reshape(self.problem.size, -1)
        starts = self.lowered.as_columns(x0)
        answer = self._sides.solve(weights, goal, many, options.method, starts)
        solution = self._solution(named, answer, goal)
        if options.wants_statistics and solution.status.ok:
            from lsqfront_server.engine.linear.uncertainty import with_statistics

            finite = np.where(np.isinf(weights.array), 0.0, weights.array)
            costs = finite @ np.asarray(answer.costs)
            return with_statistics(solution, self.lowered, weights, costs, options)
        return solution

    def _solution(self, named: Mapping[str, float], answer: Answer, goal: Goal) -> Solution:
        problem, lowered = self.problem, self.lowered
        heights = dict(
            zip_longest(problem.constraints, lowered.heights[len(problem.terms) :], fillvalue=1)
        )
        parts = [*self.model.constraints, *(limit.part for limit in self.model.limits)]
        conflicts = {
            name: np.unique(np.asarray(rows, dtype=np.int64) // heights[name])
            for name, rows in zip(problem.constraints, answer.conflicts or (), strict=False)
            if len(rows)
        }
        x = answer.x if goal.needs_x else None
        costs = list(map(sum, np.asarray(answer.costs).tolist()))
        return Solution(
            x=None if x is None else lowered.restored(x).reshape(lowered.x_shape),
            status=_status(answer, goal),
            weights={name: named[name] for name in problem.terms},
            costs=dict(zip(problem.terms, costs, strict=True)),
            error=float(answer.error),
            method=answer.method,
            message=" ".join(filter(None, [_conflict_message(problem, conflicts), answer.message])),
            multipliers={
                part.name: lowered.restored(z, heights[part.name])
                for part, z in zip(parts, answer.multipliers, strict=False)
                if z is not None and part.reports_multipliers
            },
            conflicts=conflicts,
            blocks=dict(self.blocks),
            rank=None if answer.rank is None else int(answer.rank) // lowered.width,
            iterations=int(answer.iterations),
            attempts=tuple(map(MethodReason._make, answer.attempts)),
        )


def _status(answer: Answer, goal: Goal) -> Status:
    if answer.conflicts is not None:
        return Status.INFEASIBLE
    if goal.accepts(answer):
        return Status.SOLVED
    return Status.LIMIT if answer.out_of_iterations else Status.INACCURATE


def _conflict_message(problem: Problem, conflicts: Mapping[str, Array]) -> str:
    def listed(name: str, rows: Array) -> str:
        kind = "groups" if isinstance(problem.constraints[name], NormLimit) else "rows"
        starts = np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1)[: RUNS_NAMED + 1]
        runs = [rows[start:stop] for start, stop in pairwise(starts)]
        words = [f"{r[0]} to {r[-1]}" if len(r) > 3 else ", ".join(map(str, r)) for r in runs]
        more = f" and {len(rows) - starts[-1]} more" if starts[-1] < len(rows) else ""
        return f"{name!r} {kind} {', '.join(words)}{more}"

    named = "; ".join(listed(name, rows) for name, rows in conflicts.items())
    return named and f"These constraints cannot hold together: {named}."
