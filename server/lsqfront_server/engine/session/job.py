"""One problem with everything remembered about it, linear or not."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from lsqfront.arrays import Array, changed
from lsqfront.problem import Problem
from lsqfront.requests import AnyProblem, Options
from lsqfront.solution import Progress, Solution, Status, unsolved
from lsqfront_server.engine.backend.memory import Room
from lsqfront_server.engine.backend.monitor import Monitor, Throttled, limit_message
from lsqfront_server.engine.linalg.nearby import Starts
from lsqfront_server.engine.linear.session import LinearSession

if TYPE_CHECKING:
    from lsqfront_server.engine.nonlinear.session import NonlinearSession


class Session:
    """Threads that share a structure take turns, a point at a time."""

    def __init__(self, problem: AnyProblem, room: Room) -> None:
        self.problem, self.room = problem, room
        self.lock = threading.RLock()
        self.longest_solve = 0.0
        """The seconds of the slowest that succeeded, whose work later ones may find cached."""
        self.solver: LinearSession | NonlinearSession
        if isinstance(problem, Problem):
            self.solver = LinearSession(problem, room.limit)
        else:
            from lsqfront_server.engine.nonlinear import session

            self.solver = session.NonlinearSession(problem, room.limit)

    @property
    def linear(self) -> LinearSession | None:
        return self.solver if isinstance(self.solver, LinearSession) else None

    def takes_data_of(self, problem: Problem) -> bool:
        """For a problem of this structure. Complex data may call for another model."""
        return self.linear is not None and self.linear.lowered.takes_data_of(problem)

    def with_data(self, problem: AnyProblem) -> Session:
        """A session for the data of `problem`, with this one's operators, factors and lock."""
        assert self.linear is not None and isinstance(problem, Problem)
        other = changed(self)
        if problem.structure is (known := self.linear.problem).structure:
            other.problem = changed(problem)  # A copy, so that the cache sees the caller's go.
        else:
            other.problem = known.with_right_hand_sides(problem.right_hand_sides)
        with self.lock:
            other.solver = LinearSession(other.problem, self.room.limit, like=self.linear)
        return other


@dataclass
class Job:
    """One request's view of a session: the weights that stay fixed, and the terms that vary."""

    session: Session
    fixed: Mapping[str, float]
    options: Options
    progress: Callable[[Progress], None]
    swept: tuple[str, ...] = ()
    many: bool = False
    _minima: Starts[Array] = field(default_factory=lambda: Starts(32))
    """Of a nonlinear sweep, whose points start from their neighbours'."""
    began: float = field(default_factory=time.monotonic)

    @property
    def deadline(self) -> float:
        """When `time_limit` runs out, on the clock of `time.monotonic`."""
        return self.began + (self.options.time_limit or math.inf)

    def monitor(self, seconds: float = math.inf) -> Monitor:
        """For one solve, which may take `seconds` at most, within the request's own limits."""
        deadline = min(self.deadline, time.monotonic() + seconds)
        if self.linear is None:  # It counts and reports its own steps, not those inside them.
            return Monitor(deadline)
        return Monitor(deadline, self.options.max_iterations or math.inf, self._throttled)

    @cached_property
    def _throttled(self) -> Throttled:
        return Throttled(self.progress)

    @property
    def linear(self) -> LinearSession | None:
        return self.session.linear

    def named(self, point: Collection[float]) -> dict[str, float]:
        return {**self.fixed, **dict(zip(self.swept, map(float, point), strict=True))}

    def solve(
        self, point: Collection[float] = (), needs_x: bool = True, seconds: float = math.inf
    ) -> Solution:
        """The solution at these values of the swept weights; LIMIT if `seconds` are too few."""
        began = time.perf_counter()
        solver, named = self.session.solver, self.named(point)
        with self.session.lock, (monitor := self.monitor(seconds)).watching():
            if isinstance(solver, LinearSession):
                solution = solver.solve(named, self.options, self.swept, needs_x, self.many)
                # A factor's refinements are not limited, and each column has its own count.
                if solution.iterations > (most := self.options.max_iterations or math.inf):
                    solution = replace(solution, iterations=int(most))
            else:
                start = self._minima.nearest(point)
                solution = solver.solve(named, self.options, self.progress, start)
                if monitor.limit and solution.status.ok:  # An unfinished step looks like a minimum.
                    message = limit_message(monitor.limit)
                    solution = replace(solution, status=Status.LIMIT, message=message)
                if point and solution.status.ok and solution.x is not None:
                    self._minima.add(point, solution.x.copy())
        taken = time.perf_counter() - began
        if solution.status.ok:
            self.session.longest_solve = max(self.session.longest_solve, taken)
        return changed(
            solution,
            x=solution.x if needs_x else None,
            exchange_rate=named[self.swept[0]] if len(self.swept) == 1 else None,
            seconds=taken,
        )

    def unsolved(self, point: Collection[float]) -> Solution:
        """Stands for a point that `time_limit` left no time to begin."""
        message = "time_limit ran out before this point was begun."
        return unsolved(
            self.session.problem.default_weights, self.named(point), self.swept, message
        )
