"""Rules by which `choose` picks a weight."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

from lsqfront.arrays import as_count, as_real, assign
from lsqfront.errors import ProblemError

MAX_SIGMA = math.sqrt(sys.float_info.max)


@dataclass(frozen=True)
class Auto:
    """The weight of least estimated error in x, for white or correlated noise.

    `sigma` is the noise's standard deviation, where that is known. `fit` names the term that
    holds the data; by default it is the first other term. `per_column` gives each right-hand
    side a weight of its own.
    """

    sigma: float | None = None
    fit: str | None = None
    per_column: bool = False

    def __post_init__(self) -> None:
        if self.sigma is not None:
            assign(self, sigma=_as_sigma(self.sigma))
        assign(self, per_column=bool(self.per_column))


@dataclass(frozen=True)
class Knee:
    """The corner of an L on log-log axes, or else the point farthest from the curve's chord."""


@dataclass(frozen=True)
class GCV:
    """Generalised cross-validation: minimises m‖r‖² / (m − trace H)² over the weight.

    `fit` names the term that holds the data; by default it is the first other term. `seed`
    fixes the random probes where the trace is estimated. The loss of `fit` must be the square.
    """

    fit: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        assign(self, seed=as_count(self.seed, "The seed", minimum=0))


@dataclass(frozen=True)
class Discrepancy:
    """Fits the data as well as its noise allows: fit cost = observed rows × sigma².

    An "l1" or "huber" fit has outliers, so a quantile of its residuals is matched instead.
    """

    sigma: float
    fit: str | None = None

    def __post_init__(self) -> None:
        assign(self, sigma=_as_sigma(self.sigma))


@dataclass(frozen=True)
class Budget:
    """The best that the other terms can do while the cost of `term` stays within `at_most`."""

    term: str
    at_most: float

    def __post_init__(self) -> None:
        if not self.at_most >= 0:
            raise ProblemError(f"A budget cannot be negative or NaN, not {self.at_most}.")
        assign(self, at_most=float(self.at_most))


Rule: TypeAlias = Auto | Knee | GCV | Discrepancy | Budget


def _as_sigma(value: Any) -> float:
    sigma = as_real(value, "sigma")
    if sigma.size != 1 or not 0 <= sigma.item() < MAX_SIGMA:
        raise ProblemError(
            f"sigma must be finite and not negative, with a finite square, not {value}."
        )
    return float(sigma.item())
