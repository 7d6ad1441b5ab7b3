"""The one place where the client reaches the server package, and only when asked to."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

from lsqfront.requests import ExplainRequest, Request
from lsqfront.solution import Explanation, Solution
from lsqfront.solver import OnProgress, Solver


class LocalSolver(Solver):
    def __init__(self, **settings: int) -> None:
        self._engine = _server_module("engine").Engine(**settings)

    def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> Generator[Solution, None, None]:
        yield from self._engine.run(request, progress)

    def close(self) -> None:
        self._engine.clear()

    def _explanation(self, request: Callable[[], ExplainRequest]) -> Explanation:
        return self._engine.explain(request())


def local(**settings: int) -> Solver:
    """A solver in this process. It takes `memory_bytes` (for one job) and `cache_bytes`."""
    return LocalSolver(**settings)


def serve(arguments: Sequence[str]) -> None:
    """Runs `lsqfront serve` with these command-line arguments."""
    _server_module("service.command").main(list(arguments))


def _server_module(name: str) -> Any:
    try:
        return importlib.import_module(f"lsqfront_server.{name}")
    except ModuleNotFoundError as error:
        if error.name != "lsqfront_server":
            raise
        raise ModuleNotFoundError(
            "lsqfront-client holds no solver. Connect to a server, or install the full "
            "lsqfront package in its place."
        ) from None
