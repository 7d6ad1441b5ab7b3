"""The interface that `local()` and `connect()` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from typing import Any, Self, TypeAlias

from lsqfront.errors import SolveError
from lsqfront.requests import (
    AnyProblem,
    ChooseRequest,
    Options,
    Request,
    SolveRequest,
    SweepRequest,
    sweep_axes,
)
from lsqfront.rules import Rule
from lsqfront.solution import Progress, Solution
from lsqfront.sweep import Sweep

OnProgress: TypeAlias = Callable[[Progress], None]


def vouched(solution: Solution) -> Solution:
    """The solution, or a `SolveError` where its status says that it cannot be trusted."""
    if not solution.status.ok:
        raise SolveError(solution)
    return solution


class Solver(ABC):
    """Solves, sweeps and chooses. Keyword `options` are the fields of `Options`."""

    @abstractmethod
    def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> Generator[Solution, None, None]:
        """Yields a request's solutions as they are ready. Closing the generator cancels it."""

    @abstractmethod
    def close(self) -> None:
        """Frees the caches or the connection."""

    def solve(
        self,
        problem: AnyProblem,
        weights: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Solution:
        """The minimiser at these weights. A weight of 0 drops its term; `inf` puts it first."""
        request = SolveRequest(problem, {} if weights is None else weights, Options(**options))
        (solution,) = self.run(request, progress)
        return vouched(solution)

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
    ) -> Sweep:
        """The trade-off as the weight of `term` varies; a dict of terms sweeps a surface."""
        axes = sweep_axes(term, weights)
        request = SweepRequest(problem, axes, fixed or {}, Options(**options), solutions)
        return Sweep(request, lambda asked: self.run(asked, progress))

    def choose(
        self,
        problem: AnyProblem,
        term: str,
        rule: Rule,
        fixed: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Solution:
        """The solution at the weight of `term` that `rule` picks."""
        request = ChooseRequest(problem, term, rule, fixed or {}, Options(**options))
        (solution,) = self.run(request, progress)
        return vouched(solution)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
