"""The geometry of a trade-off curve, from its points alone.

The curve plots J₁, the weighted sum of the other terms, against the swept cost J₂. Its slope
dJ₁/dJ₂ = −λ is known at every point, so tangents are exact and need no differencing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.solution import Solution

Strength: TypeAlias = Literal["strong", "weak", "absent"]

WEAK_BELOW = 0.05
"""A trade-off is weak if one point brings both costs within this share of their ranges."""
SAMPLES_PER_SEGMENT = 200
SAME = 1e-10
"""Of a cost's range: the rounding in a cost that is all but zero."""
STEEP, UPRIGHT = 1.5, 10.0
"""On log-log axes, an L's first arm falls faster than the first, and its other arm slower than
the second."""
TURN, BEND = math.radians(15), 3.0
"""Between its arms an L turns by this angle, or its slope falls by this factor. Of 45 denoised
photographs none has such a wiggle, and most blurred ones have such a corner."""
UNBOUNDED, SOFT_BEND = 4.0, 1.5
"""A curve that begins this steeply has no end there for a chord, so a softer bend will do."""
SHORTEST_STEEP_ARM, SHORTEST_FLAT_ARM, LONGEST_ARM = 1.1, 1.5, 30.0
"""As ratios of cost. A shorter arm is a hook at the curve's end, and a longer one would lend a
wiggle the slope of a real corner nearby."""
SHORTEST_WHOLE_ARM, LEVEL = 1.6, 1.02
"""An arm that is seen to end needs the first, as limits make short ones by capping the swept cost.
It has ended if its last decade of weights adds less than the second."""


def rest_cost(point: Solution, swept: str) -> float:
    """J₁. A term of infinite weight acts as a constraint, so it does not count."""
    others = [(name, w) for name, w in point.weights.items() if name != swept and 0 < w < math.inf]
    return float(sum(weight * point.costs[name] for name, weight in others))


def cost_slack(weights: Any, rest: Any, swept: Any, errors: Any) -> tuple[Array, Array]:
    """With losses, where an error is a share of J₁ + λJ₂: how much of J₁, or of J₂, that is."""
    errors = 4 * np.maximum(errors, 1e-12)
    with np.errstate(all="ignore"):
        is_inner = (weights > 0) & (weights < math.inf)
        total = rest + weights * swept
        return errors * np.where(is_inner, total, rest), errors * np.where(
            is_inner, total / weights, swept
        )


@dataclass(frozen=True)
class Curve:
    """The solved points of a one-term sweep, by rising weight."""

    weights: Array
    rest: Array
    swept: Array
    errors: Array
    has_losses: bool = False
    """Then an error is a share of the total cost, and one point may serve a range of weights."""

    @classmethod
    def through(cls, points: Iterable[Solution], term: str, has_losses: bool = False) -> Curve:
        rows = {
            point.weights[term]: (rest_cost(point, term), point.costs[term], point.error)
            for point in points
            if point.status.ok and not math.isnan(sum(point.costs.values()))
        }
        table = np.array([(weight, *rows[weight]) for weight in sorted(rows)]).reshape(-1, 4)
        weights, rest, swept, errors = table.T
        return cls(weights, rest, swept, errors, has_losses)

    @property
    def slacks(self) -> tuple[Array, Array]:
        return cost_slack(self.weights, self.rest, self.swept, self.errors)

    def repeats(self) -> Array:
        """With losses: whether the two ends of each segment are one point, within their errors."""
        rest, swept = (
            np.abs(np.diff(costs)) <= slack[1:] + slack[:-1] + SAME * np.ptp(costs)
            for costs, slack in zip((self.rest, self.swept), self.slacks, strict=True)
        )
        return np.asarray(rest & swept & self.has_losses)

    def _distinct(self) -> Curve:
        """Each run of repeats as its middle point, whose tangent halves the vertex."""
        if not len(self.weights):
            return replace(self, has_losses=False)
        edges = np.flatnonzero(np.r_[True, ~self.repeats(), True])
        kept = (edges[:-1] + edges[1:] - 1) // 2
        return Curve(*(each[kept] for each in (self.weights, self.rest, self.swept, self.errors)))

    def curvature(self, span: int = 2) -> Array:
        """The log-log curvature between each point and the one `span` places on.

        A corner that points at the origin is positive. Where the two points are too close
        for their accuracy, or one is at a limit, the result is NaN.
        """
        with np.errstate(all="ignore"):
            usable = (self.weights > 0) & np.isfinite(self.weights)
            usable &= (self.rest > 0) & (self.swept > 0)
            angles = np.where(usable, np.arctan2(self.weights * self.swept, self.rest), np.nan)
            places = np.log([self.rest, self.swept])
            chords = np.hypot(*(places[:, span:] - places[:, :-span]))
            noise = 100 * np.maximum(self.errors[span:] + self.errors[:-span], 1e-9)
            return np.where(chords > noise, (angles[span:] - angles[:-span]) / chords, np.nan)

    def knee(self) -> tuple[float | None, str]:
        """The weight at the corner that a person sees, or None; and which kind it is, or why."""
        if (corner := self.corner()) is not None:
            return corner, "The knee is the corner of the L that the curve makes on log-log axes."
        if len(self.weights) < 3 or (slope := self.chord_slope()) is None:
            return None, "The sweep has too few distinct points to show a knee."
        totals = self.rest + slope * self.swept
        farthest, slack = int(np.argmin(totals)), 0.0
        if self.has_losses:  # Of the weights that give one vertex, that nearest to the slope.
            slack = float(4 * max(self.errors[farthest], SAME) * totals[farthest])
            with np.errstate(divide="ignore"):
                distances = np.abs(np.log(self.weights / slope))
            farthest = int(np.where(totals <= totals.min() + slack, distances, np.inf).argmin())
        if totals[farthest] >= min(totals[0], totals[-1]) - slack:
            return None, "The curve has no corner: no point lies below the chord between its ends."
        return float(self.weights[farthest]), (
            "The log-log curve has no corner, so the knee is the point on linear axes that is "
            "farthest from the chord between the curve's ends."
        )

    def chord_slope(self) -> float | None:
        """ΔJ₁/ΔJ₂ between the ends, which is the weight of the point farthest from that chord."""
        rise, fall = self.rest[-1] - self.rest[0], self.swept[0] - self.swept[-1]
        return float(rise / fall) if rise > 0 and fall > 0 else None

    def corner(self) -> float | None:
        """The weight at the sharpest peak of log-log curvature that has the two arms of an L."""
        if self.has_losses:
            return self._distinct().corner()
        bends = self.curvature()
        padded = np.pad(bends, 1, constant_values=np.nan)
        peaks = np.flatnonzero((bends > 0) & (bends > padded[:-2]) & (bends >= padded[2:]))
        sharpest_first = 1 + peaks[np.argsort(-bends[peaks])]
        return next((float(self.weights[k]) for k in sharpest_first if self._has_arms(k)), None)

    def _has_arms(self, place: int) -> bool:
        """Whether a steep arm of some length ends here, and a much flatter one begins."""
        with np.errstate(all="ignore"):
            across = np.abs(np.log(self.rest / self.rest[place]))
            down = np.abs(np.log(self.swept / self.swept[place]))
            slopes = down / across
        beside = self.swept[self.weights >= 10 * self.weights[0]][:2]
        has_ended = self.weights[0] == 0 or self.swept[0] <= LEVEL * beside.max(initial=0)
        if has_ended and self.swept[0] < SHORTEST_WHOLE_ARM * self.swept[place]:
            return False
        offsets = np.arange(len(slopes)) - place
        near = ((down <= math.log(LONGEST_ARM)) | (abs(offsets) == 1)) & (slopes >= 0)
        before = near & (offsets < 0) & (down >= math.log(SHORTEST_STEEP_ARM))
        after = near & (offsets > 0) & (across + down >= math.log(SHORTEST_FLAT_ARM))
        steep, flat = slopes[before].max(initial=0), slopes[after].min(initial=math.inf)
        if 0 < UNBOUNDED * self.weights[0] * self.swept[0] < self.rest[0]:
            return bool(steep >= max(STEEP, SOFT_BEND * flat))
        is_bent = math.atan(steep) - math.atan(flat) >= TURN or steep >= BEND * flat
        return bool(is_bent and steep >= STEEP and flat <= UPRIGHT)

    def is_single_point(self, rest_scale: float, swept_scale: float) -> bool:
        """Whether either cost stays put within its accuracy. A scale is the cost at x = 0."""
        if self.has_losses:
            return self._is_within_slack(rest_scale, swept_scale)
        # Errors are cautious, and errors alone would not keep both costs in step with the weight.
        is_orderly = len(self.weights) > 4 and (np.diff([self.rest, -self.swept]) > 0).all()
        error = 4 * max(0.0 if is_orderly else self.errors.max(), 1e-15)
        for costs, scale in ((self.rest, rest_scale), (self.swept, swept_scale)):
            size = math.sqrt(max(scale, costs.max()))
            if np.ptp(np.sqrt(costs)) <= error * size:
                return True
        return False

    def _is_within_slack(self, rest_scale: float, swept_scale: float) -> bool:
        """Whether the errors could explain the change in both costs."""
        sides = zip((self.rest, self.swept), self.slacks, (rest_scale, swept_scale), strict=True)
        return all(
            (costs - slack).max() <= (costs + slack).min() + 1e-14 * scale
            for costs, slack, scale in sides
        )

    def strength(self, rest_scale: float, swept_scale: float) -> Strength:
        is_single = self.is_single_point(rest_scale, swept_scale)
        if is_single or not (np.ptp(self.rest) and np.ptp(self.swept)):
            return "absent"
        _, rest, swept = self.filled_in()
        regrets = [(costs - costs.min()) / np.ptp(costs) for costs in (rest, swept)]
        return "weak" if np.maximum(*regrets).min() < WEAK_BELOW else "strong"

    def filled_in(self, is_polygon: bool = False) -> tuple[Array, Array, Array]:
        """Weights, J₁ and J₂ along the parabolas that join the points with their tangents.

        A polygon's points may be neighbouring vertices, so only their chords are sure to be met.
        """
        if len(self.weights) < 2:
            return self.weights, self.rest, self.swept
        low, high = self.weights[:-1], self.weights[1:]
        rise = np.maximum(np.diff(self.rest), 0)
        fall = np.maximum(-np.diff(self.swept), 0)
        with np.errstate(all="ignore"):
            # The tangents meet this far down from each segment's first point.
            early = np.clip(np.nan_to_num((fall - rise / high) / (1 - low / high)), 0, fall)
            lift = np.minimum(low * early, rise)
            if is_polygon:
                early, lift = fall / 2, rise / 2
            t = np.linspace(0, 1, SAMPLES_PER_SEGMENT)[:, None]
            rest = self.rest[:-1] + 2 * t * (1 - t) * lift + t**2 * rise
            swept = self.swept[:-1] - 2 * t * (1 - t) * early - t**2 * fall
            slopes = ((1 - t) * lift + t * (rise - lift)) / ((1 - t) * early + t * (fall - early))
            weights = np.clip(np.where(np.isnan(slopes), low, slopes), low, high)
        return weights.T.ravel(), rest.T.ravel(), swept.T.ravel()
