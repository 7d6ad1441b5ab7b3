"""The interface that `local()`, `connect()` and `aio.connect()` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar

from lsqfront.errors import SolveError
from lsqfront.requests import (
    AnyProblem,
    ChooseRequest,
    ExplainRequest,
    Options,
    Request,
    SolveRequest,
    SweepRequest,
    sweep_axes,
)
from lsqfront.rules import Rule
from lsqfront.solution import Explanation, Progress, Solution
from lsqfront.sweep import Sweep

OnProgress: TypeAlias = Callable[[Progress], None]
Answer = TypeVar("Answer")
Points = TypeVar("Points")
Plan = TypeVar("Plan")


def vouched(solution: Solution) -> Solution:
    """The solution, or a `SolveError` where its status says that it cannot be trusted."""
    if not solution.status.ok:
        raise SolveError(solution)
    return solution


class Calls(ABC, Generic[Answer, Points, Plan]):
    """Solves, sweeps and chooses. Keyword `options` are the fields of `Options`."""

    def solve(
        self,
        problem: AnyProblem,
        weights: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Answer:
        """The minimiser at these weights. A weight of 0 drops its term; `inf` puts it first."""
        given = {} if weights is None else weights
        return self._answer(lambda: SolveRequest(problem, given, Options(**options)), progress)

    def sweep(
        self,
        problem: AnyProblem,
        term: str | Mapping[str, Any],
        weights: Any = None,
        fixed: Mapping[str, float] | None = None,
        solutions: bool = True,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Points:
        """The trade-off as the weight of `term` varies; a dict of terms sweeps a surface."""
        axes = sweep_axes(term, weights)
        request = SweepRequest(problem, axes, fixed or {}, Options(**options), solutions)
        return self._points(request, progress)

    def choose(
        self,
        problem: AnyProblem,
        term: str,
        rule: Rule,
        fixed: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Answer:
        """The solution at the weight of `term` that `rule` picks."""
        return self._answer(
            lambda: ChooseRequest(problem, term, rule, fixed or {}, Options(**options)), progress
        )

    def explain(
        self,
        problem: AnyProblem,
        weights: Mapping[str, float] | None = None,
        *,
        sweep: bool = False,
        **options: Any,
    ) -> Plan:
        """The methods that `solve` would try, in order, each with its reason. It solves nothing.

        With `sweep`, they are those of a sweep or a choice.
        """
        given = {} if weights is None else weights
        return self._explanation(lambda: ExplainRequest(problem, given, Options(**options), sweep))

    @abstractmethod
    def _explanation(self, request: Callable[[], ExplainRequest]) -> Plan: ...

    @abstractmethod
    def _answer(self, request: Callable[[], Request], progress: OnProgress | None) -> Answer:
        """The one solution. The request is made here, so a coroutine can raise when awaited."""

    @abstractmethod
    def _points(self, request: SweepRequest, progress: OnProgress | None) -> Points: ...


class Solver(Calls[Solution, Sweep, Explanation]):
    """Solves, sweeps and chooses, and waits for the answers."""

    @abstractmethod
    def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> Generator[Solution, None, None]:
        """Yields a request's solutions as they are ready. Closing the generator cancels it."""

    @abstractmethod
    def close(self) -> None:
        """Frees the caches or the connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, request: Callable[[], Request], progress: OnProgress | None) -> Solution:
        (solution,) = self.run(request(), progress)
        return vouched(solution)

    def _points(self, request: SweepRequest, progress: OnProgress | None) -> Sweep:
        return Sweep(request, partial(self.run, progress=progress))
