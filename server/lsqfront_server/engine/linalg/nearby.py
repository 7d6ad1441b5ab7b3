"""A cache of set-ups, such as factors and multigrid hierarchies, that also serve nearby weights.

H(λ) = Σ λₖHₖ with semidefinite Hₖ. So the eigenvalues of H(μ)⁻¹H(λ) lie between the least and the
greatest of the ratios λₖ/μₖ, and a set-up for μ preconditions λ with their quotient, the spread,
as its condition number.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from lsqfront.arrays import Array

Value = TypeVar("Value")


@dataclass(frozen=True)
class Match(Generic[Value]):
    """A stored value, as seen from the weights that were asked for."""

    value: Value
    log_ratios: Array
    """Of those weights to the value's own, for the terms in use."""

    @property
    def spread(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(np.ptp(self.log_ratios)))

    @property
    def scale(self) -> float:
        """The multiple of the value's own H that is nearest to the H asked for."""
        return math.exp((self.log_ratios.min() + self.log_ratios.max()) / 2)

    @property
    def slack(self) -> float:
        """The factor, either way, by which that multiple may be off."""
        return math.sqrt(self.spread)


class Nearby(Generic[Value]):
    """Values by their finite weights. Beyond `capacity`, the oldest is dropped."""

    def __init__(self, capacity: int | None = None) -> None:
        self._entries: deque[tuple[Array, Value]] = deque(maxlen=capacity)

    def __iter__(self) -> Iterator[Value]:
        return (value for _, value in self._entries)

    def add(self, weights: Array, value: Value) -> None:
        self._entries.append((weights, value))

    def drop_oldest(self) -> None:
        self._entries.popleft()

    def matches(self, weights: Array, max_spread: float = math.inf) -> list[Match[Value]]:
        """The values for the same terms within this spread: the nearest, then the newest, first."""
        used = weights > 0
        found = (
            Match(value, np.log(weights[used]) - np.log(own[used]))
            for own, value in reversed(self._entries)
            if np.array_equal(own > 0, used)
        )
        return sorted((m for m in found if m.spread <= max_spread), key=lambda m: m.spread)

    def at(
        self, weights: Array, max_spread: float, build: Callable[[Array], Value]
    ) -> Match[Value]:
        """The nearest value within this spread, or else a new one."""
        if found := self.matches(weights, max_spread):
            return found[0]
        self.add(weights, value := build(weights))
        return Match(value, np.zeros(np.count_nonzero(weights)))


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Start = TypeVar("Start", bound=Sized)


class Starts(Generic[Start]):
    """Recent answers, of which the one at the nearest weights starts the next solve."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._answers: dict[tuple[float, ...], Start] = {}

    @property
    def nbytes(self) -> int:
        return sum(start.nbytes for start in self._answers.values())

    def add(self, weights: Collection[float], start: Start) -> None:
        self._answers.pop(key := tuple(weights), None)
        self._answers[key] = start
        if len(self._answers) > self._capacity:
            del self._answers[next(iter(self._answers))]

    def nearest(self, weights: Collection[float]) -> Start | None:
        if (key := tuple(weights)) not in self._answers and self._answers:
            known = list(reversed(self._answers))
            # A limit counts as a far weight. The 1 stands for the weights that never change.
            logs = np.log(np.clip([(*each, 1.0) for each in (*known, key)], 1e-100, 1e100))
            ratios = logs[:-1] - logs[-1]
            key = known[int(np.ptp(ratios, axis=1).argmin())]
        return self._answers.get(key)
