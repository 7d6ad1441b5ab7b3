"""What the interior point and the polish ask of a factor."""

from __future__ import annotations

from typing import Protocol

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.program import Subproblem


class Newton(Protocol):
    """Solves Rᵀdy = f and R dx − σ dy = v, after a small regularisation that refinement undoes.

    dy is zero in the rows that are absent.
    """

    def factor(self, variance: Array, sub: Subproblem) -> None:
        """For this σ, which stays unchanged until the next call. `sub` says what the terms are."""

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]: ...

    def sees_all(self, sub: Subproblem) -> bool:
        """Whether the terms alone fix x, too firmly for the latest factor to hide a direction."""

    @property
    def nbytes(self) -> int: ...
