"""The exceptions and warnings of the public interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lsqfront.solution import Solution


class ProblemError(ValueError):
    """Bad input. The message names the cause, and is the same locally and remotely."""


class SolveError(RuntimeError):
    """The solver has no answer that it can vouch for. `solution` holds its best attempt."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        return f"{self.solution.status.name}: {self.solution.message}"


class SweepWarning(UserWarning):
    """A sweep holds at least one point that is not solved."""
