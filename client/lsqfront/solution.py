"""What a solver sends back."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lsqfront.arrays import Array
from lsqfront.problem import Block


class Status(enum.Enum):
    SOLVED = 1
    """A cautious estimate of the error in x is within `tol`."""
    LOCAL_MINIMUM = 2
    """A nonlinear problem converged. There may be a lower minimum elsewhere."""
    INACCURATE = 3
    """No method brought the error estimate within `tol`."""
    INFEASIBLE = 4
    """The constraints conflict, or no weight meets the rule."""
    LIMIT = 5
    """The solver ran out of time, iterations or memory."""

    @property
    def ok(self) -> bool:
        return self in (Status.SOLVED, Status.LOCAL_MINIMUM)


@dataclass(frozen=True, eq=False)
class Minimum:
    """One distinct minimum of a multistart, with how many starts reached it."""

    x: Array
    cost: float
    starts: int


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The answer at one set of weights. `solution["name"]` is a named block of x."""

    x: Array | None
    """None in a sweep with `solutions=False`."""
    status: Status
    weights: Mapping[str, float]
    costs: Mapping[str, float]
    """Each term's ‖Ax − b‖², without its weight."""
    error: float
    """The estimated relative 2-norm error of x, in its worst block."""
    method: str
    message: str = ""
    """Why the solver stopped, where the status alone does not say."""
    multipliers: Mapping[str, Array] = field(default_factory=dict)
    """By constraint: the z of Σ λAᵀAx + Cᵀz = Σ λAᵀb."""
    conflicts: Mapping[str, Array] = field(default_factory=dict)
    """By constraint: the rows that cannot hold together."""
    blocks: Mapping[str, Block] = field(default_factory=dict)
    exchange_rate: float | None = None
    """On a curve: how much the other terms' weighted cost rises per unit of swept cost saved."""
    score: float | None = None
    """From `choose`: the rule's own measure here, such as the GCV value or the curvature."""
    rank: int | None = None
    """The rank of the stacked terms and constraints, where the method found it."""
    null_space: Array | None = None
    standard_errors: Array | None = None
    """Infinite for an entry of x that the problem leaves undetermined."""
    covariance: Array | None = None
    minima: tuple[Minimum, ...] = ()
    iterations: int = 0
    seconds: float = 0.0
    column_weights: Array | None = None
    """From `Auto(per_column=True)`: the weight that was chosen for each right-hand side."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.blocks:
            raise KeyError(f"No block named {name!r}; this problem has {list(self.blocks)}.")
        if self.x is None:
            raise KeyError(f"This point holds no x, so no {name!r}; use solutions=True.")
        return self.blocks[name].of(self.x)

    def __repr__(self) -> str:
        costs = ", ".join(f"{name}={cost:.6g}" for name, cost in self.costs.items())
        weights = ", ".join(f"{name}={weight:.6g}" for name, weight in self.weights.items())
        return (
            f"Solution({self.status.name} by {self.method}, error {self.error:.1e}, "
            f"weights: {weights}; costs: {costs})"
        )


@dataclass(frozen=True, eq=False)
class Progress:
    """A report from work under way."""

    stage: str
    iteration: int = 0
    cost: float | None = None
    x: Array | None = None
    """The current iterate of a small nonlinear problem."""
