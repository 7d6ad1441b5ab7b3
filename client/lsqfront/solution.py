"""What a solver sends back."""

from __future__ import annotations

import enum
import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lsqfront.arrays import Array
from lsqfront.problem import Block


class Status(enum.Enum):
    SOLVED = 1
    """A cautious estimate of `error` is within `tol`."""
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


class MethodReason(NamedTuple):
    """A method, with why it is planned or why it gave way."""

    method: str
    reason: str


class Explanation(tuple[MethodReason, ...]):
    """The methods that would be tried, in order. It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        digits, longest = len(str(len(self))), max((len(name) for name, _ in self), default=0)
        lines = []
        for number, (method, reason) in enumerate(self, 1):
            label = f"{number:{digits}}. {method:{longest}}  "
            lines.append(textwrap.fill(label + reason, 100, subsequent_indent=" " * len(label)))
        return "\n".join(lines) or "No method suits this problem."


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The answer at one set of weights. `solution["name"]` is a named block of x."""

    x: Array | None
    """None in a sweep with `solutions=False`."""
    status: Status
    weights: Mapping[str, float]
    costs: Mapping[str, float]
    """Each term's ‖Ax − b‖², or its other loss, without its weight."""
    error: float
    """The estimated relative 2-norm error of x, in its worst block. Where some term has a loss
    other than the square, it is the total cost's relative excess over its minimum.
    """
    method: str
    message: str = ""
    """Why the solver stopped, where the status alone does not say."""
    multipliers: Mapping[str, Array] = field(default_factory=dict)
    """By constraint: the z of Σ λAᵀAx + Cᵀz = Σ λAᵀb. A `NormLimit` has one for each group."""
    conflicts: Mapping[str, Array] = field(default_factory=dict)
    """By constraint: the rows, or the groups of a `NormLimit`, that cannot hold together."""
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
    attempts: tuple[MethodReason, ...] = ()
    """The methods that were tried before `method`, each with why it gave way."""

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


def unsolved(
    terms: Collection[str], weights: Mapping[str, float], swept: Sequence[str], message: str
) -> Solution:
    """Stands for a point that a limit left without any x."""
    return Solution(
        x=None,
        status=Status.LIMIT,
        weights={name: weights[name] for name in terms},
        costs=dict.fromkeys(terms, math.nan),
        error=math.inf,
        method="none",
        message=message,
        exchange_rate=weights[swept[0]] if len(swept) == 1 else None,
    )


@dataclass(frozen=True, eq=False)
class Progress:
    """A report from work under way."""

    stage: str
    iteration: int = 0
    cost: float | None = None
    x: Array | None = None
    """The current iterate of a small nonlinear problem."""
