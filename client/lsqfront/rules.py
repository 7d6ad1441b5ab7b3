"""Rules by which `choose` picks a weight."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from lsqfront.arrays import as_count, assign
from lsqfront.errors import ProblemError


@dataclass(frozen=True)
class Knee:
    """The corner of the curve: its largest positive curvature on log-log axes."""


@dataclass(frozen=True)
class GCV:
    """Generalised cross-validation: minimises m‖r‖² / (m − trace H)² over the weight.

    `fit` names the term that holds the data; by default it is the first other term. `seed`
    fixes the random probes where the trace is estimated.
    """

    fit: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        assign(self, seed=as_count(self.seed, "The seed", minimum=0))


@dataclass(frozen=True)
class Discrepancy:
    """Fits the data as well as its noise allows: fit cost = observed rows × sigma²."""

    sigma: float
    fit: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.sigma < math.inf:
            raise ProblemError(f"sigma must be finite and not negative, not {self.sigma}.")


@dataclass(frozen=True)
class Budget:
    """The best that the other terms can do while the cost of `term` stays within `at_most`."""

    term: str
    at_most: float

    def __post_init__(self) -> None:
        if not self.at_most >= 0:
            raise ProblemError(f"A budget cannot be negative or NaN, not {self.at_most}.")


Rule: TypeAlias = Knee | GCV | Discrepancy | Budget
