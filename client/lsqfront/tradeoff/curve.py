"""The geometry of a trade-off curve, from its points alone.

The curve plots J₁, the weighted sum of the other terms, against the swept cost J₂. Its slope
dJ₁/dJ₂ = −λ is known at every point, so tangents are exact and need no differencing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.solution import Solution

Strength: TypeAlias = Literal["strong", "weak", "absent"]

WEAK_BELOW = 0.05
"""A trade-off is weak if one point brings both costs within this share of their ranges."""
SAMPLES_PER_SEGMENT = 200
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

    @classmethod
    def through(cls, points: Iterable[Solution], term: str) -> Curve:
        rows = {
            point.weights[term]: (rest_cost(point, term), point.costs[term], point.error)
            for point in points
            if point.status.ok and not math.isnan(sum(point.costs.values()))
        }
        table = np.array([(weight, *rows[weight]) for weight in sorted(rows)]).reshape(-1, 4)
        return cls(*table.T)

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
        farthest = int(np.argmin(self.rest + slope * self.swept))
        if farthest in (0, len(self.weights) - 1):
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
        # Errors are cautious, and errors alone would not keep both costs in step with the weight.
        is_orderly = len(self.weights) > 4 and (np.diff([self.rest, -self.swept]) > 0).all()
        error = 4 * max(0.0 if is_orderly else self.errors.max(), 1e-15)
        for costs, scale in ((self.rest, rest_scale), (self.swept, swept_scale)):
            size = math.sqrt(max(scale, costs.max()))
            if np.ptp(np.sqrt(costs)) <= error * size:
                return True
        return False

    def is_within_slack(self, rest_scale: float, swept_scale: float) -> bool:
        """The same with losses: whether the errors could explain the change in both costs."""
        slacks = cost_slack(self.weights, self.rest, self.swept, self.errors)
        sides = zip((self.rest, self.swept), slacks, (rest_scale, swept_scale), strict=True)
        return all(
            (costs - slack).max() <= (costs + slack).min() + 1e-14 * scale
            for costs, slack, scale in sides
        )

    def strength(self, rest_scale: float, swept_scale: float, has_losses: bool = False) -> Strength:
        is_single = self.is_within_slack if has_losses else self.is_single_point
        if is_single(rest_scale, swept_scale) or not (np.ptp(self.rest) and np.ptp(self.swept)):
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
