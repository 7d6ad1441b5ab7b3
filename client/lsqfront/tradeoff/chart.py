"""Where a front's points lie on a chart. The plot and the report both draw from this."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lsqfront.arrays import Array
from lsqfront.solution import Solution
from lsqfront.tradeoff.curve import cost_slack, rest_cost

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import Front

LINES_PER_WEIGHT = 13
LABELS_ON_A_CURVE = 7
LABEL_SIZE = (0.11, 0.045)
"""The room that a weight takes, as shares of the chart's width and height."""


@dataclass(frozen=True)
class Line:
    """The points of a surface at which one of its first two terms has one weight."""

    family: int
    weight: float
    points: list[Solution]


@dataclass(frozen=True)
class Mark:
    """A weight, written on the chart."""

    family: int
    text: str
    place: Array


class Chart:
    """A curve has J₂ across and J₁ up. A surface has the first two swept costs."""

    def __init__(self, front: Front) -> None:
        self.front = front
        self.is_surface = len(front.swept) > 1
        up = front.swept[1] if self.is_surface else rest_name(front)
        self.labels = f"{front.swept[0]} cost", f"{up} cost"
        inner = [p for p in front.points if all(0 < p.weights[t] < math.inf for t in front.swept)]
        self._floor = np.zeros(2)
        places = self.places(inner, log=front.problem.has_losses)
        # At a limit one cost is often zero but for rounding, which would stretch log axes.
        lowest = np.min(places, axis=0, where=places > 0, initial=math.inf) / 100
        self._floor = np.where(lowest < math.inf, lowest, 0)

    def places(self, points: Sequence[Solution], log: bool = False) -> Array:
        """A row (across, up) for each point: NaN if it is unsolved, or off the log axes."""
        first, *others = self.front.swept
        places = np.full((len(points), 2), np.nan)
        for place, point in zip(places, points, strict=True):
            if point.status.ok:
                up = point.costs[others[0]] if others else rest_cost(point, first)
                place[:] = point.costs[first], up
        if log and self.front.problem.has_losses:
            places[places <= self._slack(points)] = np.nan
        if log:
            places[~(places > self._floor).all(axis=1)] = np.nan
        return places

    def _slack(self, points: Sequence[Solution]) -> Array:
        """A loss reaches 0 at a finite weight, where its cost is then no more than its error."""
        first, *others = self.front.swept
        slack = np.empty((len(points), 2))
        for row, point in zip(slack, points, strict=True):
            up, across = _slack_about(point, first)
            row[:] = across, _slack_about(point, others[0])[1] if others else up
        return slack

    def curve_marks(self, log: bool) -> list[Mark]:
        """Weights to write beside a curve, evenly spread along it."""
        places = self.places(self.front.points, log)
        (shown,) = np.nonzero(~np.isnan(places).any(axis=1))
        if len(shown) < 2:
            return []
        shares = _shares(places[shown], log)
        length = np.append(0, np.cumsum(np.hypot(*np.diff(shares, axis=0).T)))
        wanted = np.linspace(0, length[-1], LABELS_ON_A_CURVE)
        closest = np.abs(length - wanted[:, None]).argmin(axis=1)
        weights = self.front.weights[self.front.swept[0]]
        spaced = shown[closest[_apart(shares[closest])]]
        return [Mark(0, brief(weights[index], 2), places[index]) for index in spaced]

    def line_marks(self, lines: Sequence[Line], log: bool) -> list[Mark]:
        """The weight of each line of a surface at its start, where there is room."""
        along = [self.places(line.points, log) for line in lines]
        along = [places[~np.isnan(places).any(axis=1)] for places in along]
        marks = [
            Mark(line.family, brief(line.weight), places[0])
            for line, places in zip(lines, along, strict=True)
            if len(places)
        ][::-1]
        if not marks:
            return []
        shares = _shares(np.vstack([*(mark.place for mark in marks), *along]), log)
        # The two families are written on different sides, so only kin can collide.
        shares = shares[: len(marks)] + [[2 * mark.family] for mark in marks]
        return [marks[index] for index in _apart(shares)]

    def section(self, through: Solution | None) -> list[Solution]:
        """The points over the first two weights, with any others nearest to those of `through`."""
        kept = np.ones(len(self.front), bool)
        for term in self.front.swept[2:]:
            values = np.unique(self.front.weights[term])
            place = len(values) // 2 if through is None else nearest(values, through.weights[term])
            kept &= self.front.weights[term] == values[place]
        return [point for point, keep in zip(self.front.points, kept, strict=True) if keep]

    def lines(self, section: Sequence[Solution]) -> Iterator[Line]:
        for family, term in enumerate(self.front.swept[:2]):
            values = np.unique([point.weights[term] for point in section])
            for weight in values[spread(len(values), LINES_PER_WEIGHT)]:
                yield Line(family, weight, [p for p in section if p.weights[term] == weight])


def rest_name(front: Front) -> str:
    """The name of J₁, the weighted sum of the terms that are not swept."""
    others = {
        name: weights[0]
        for name, weights in front.weights.items()
        if name not in front.swept and len(weights) and 0 < weights[0] < math.inf
    }
    return " + ".join(n if w == 1 else f"{w:g} × {n}" for n, w in others.items()) or "other"


def spread(count: int, most: int) -> Array:
    """At most `most` evenly spaced indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def nearest(weights: Array, weight: float) -> int:
    """The index of the weight that is nearest by ratio."""
    logs = np.log(np.clip(np.append(weights, weight), 1e-300, 1e300))
    return int(np.abs(logs[:-1] - logs[-1]).argmin())


def brief(value: float, digits: int = 3) -> str:
    """Rounded, but as 6350 and not 6.35e+03."""
    return f"{float(f'{value:.{digits}g}'):g}"


def _slack_about(point: Solution, term: str) -> tuple[Array, Array]:
    weight = np.float64(point.weights[term])
    return cost_slack(weight, rest_cost(point, term), point.costs[term], max(point.error, 1e-9))


def _shares(places: Array, log: bool) -> Array:
    places = np.log(places) if log else places
    return np.asarray((places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-300))


def _apart(shares: Array) -> list[int]:
    """The indices of the labels that overlap no earlier one."""
    kept: list[int] = []
    for index, place in enumerate(shares):
        if (np.abs(shares[kept] - place) > LABEL_SIZE).any(axis=1).all():
            kept.append(index)
    return kept
