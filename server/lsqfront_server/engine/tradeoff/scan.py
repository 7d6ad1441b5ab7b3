"""Explores a curve a decade at a time, out from the weight at which its terms balance."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lsqfront.solution import Progress, Solution
from lsqfront.tradeoff.curve import Curve, rest_cost
from lsqfront_server.engine.model import norm
from lsqfront_server.engine.products.terms import products_of
from lsqfront_server.engine.session import Job

MAX_DECADES = 36
"""On either side: the square of any condition number that float64 can resolve."""
SATURATED = 0.01
"""A side ends where this share of the change in cost is left."""
FEW_ITERATIONS = 100
MAX_ITERATIONS = 1500
"""A point that takes more ends its side, since the next would take longer still."""


class Scan:
    """The points found so far on one curve, by weight, without their x."""

    def __init__(self, job: Job) -> None:
        self.job = job
        (self.term,) = job.swept
        self.points: dict[float, Solution] = {}
        with job.session.lock:
            self.centre = _balancing_decade(job)
            linear = job.linear
            self.is_costly = (
                linear is None
                or linear.model.bounds is not None
                or linear.sharing(job.options, True).iterates
            )
            """Whether points far from the centre, and the limits, may take very long."""

    @property
    def curve(self) -> Curve:
        return Curve.through(self.points.values(), self.term)

    @property
    def is_still_quick(self) -> bool:
        """Whether the points so far are plain linear solves that took few iterations."""
        linear = self.job.linear
        most = max(point.iterations for point in self.points.values())
        return linear is not None and linear.model.bounds is None and most <= FEW_ITERATIONS

    @property
    def limits(self) -> tuple[float, ...]:
        """Two weights cannot both be infinite."""
        return (0.0,) if math.inf in self.job.fixed.values() else (0.0, math.inf)

    def finite_weights(self) -> list[float]:
        return sorted(weight for weight in self.points if 0 < weight < math.inf)

    def visit(self, weight: float, needs_x: bool = False) -> Solution:
        if needs_x or weight not in self.points:
            solution = self.job.solve((weight,), needs_x)
            self.points[weight] = replace(solution, x=None, multipliers={})
            self.job.progress(Progress("scanning weights", len(self.points)))
            return solution
        return self.points[weight]

    def weight(self, decades: float) -> float:
        """This many decades above the centre."""
        return float(10.0 ** (self.centre + decades))

    def walk(
        self,
        direction: int,
        needs_x: bool = False,
        stop: Callable[[], bool] | None = None,
        per_decade: int = 1,
    ) -> Iterator[Solution]:
        """Steps down (-1) or up (+1) until `stop`; by default, until the curve ends."""
        last = self.visit(self.weight(0))
        for step in range(1, MAX_DECADES * per_decade + 1):
            if (step > 1 and not last.status.ok) or last.iterations > MAX_ITERATIONS:
                return
            if stop() if stop else self.has_saturated(direction):
                return
            last = self.visit(self.weight(direction * step / per_decade), needs_x)
            yield last

    def has_saturated(self, direction: int) -> bool:
        """Whether the cost that grows in this direction has all but reached its limit."""
        marks = {0.0, math.inf, *map(self.weight, range(-MAX_DECADES, MAX_DECADES + 1))}
        solved = [
            self.points[w] for w in sorted(marks & {*self.points}) if self.points[w].status.ok
        ]
        outward = solved[::direction]
        costs = [p.costs[self.term] if direction < 0 else rest_cost(p, self.term) for p in outward]
        if len(costs) < 2:
            return not costs
        noise = 100 * max(outward[-1].error, outward[-2].error, 1e-14) * max(costs)
        allowed = SATURATED * (max(costs) - min(costs)) + noise
        last_step = costs[-1] - costs[-2]
        if outward[-1].weights[self.term] in (0, math.inf):
            return last_step <= allowed
        # With no limit to compare with, look for steps that are small and shrinking.
        return len(costs) > 2 and last_step <= min(10 * allowed, (costs[-2] - costs[-3]) / 5)


def _balancing_decade(job: Job) -> int:
    """The power of ten at which the swept term and the rest stretch a random vector alike."""
    if job.linear is None:
        return 0
    model = job.linear.model
    probe = np.random.default_rng(0).random(model.size) - 0.5
    sizes = {}
    for part, products in zip(model.terms, products_of(model), strict=True):
        if 0 < job.fixed.get(part.name, 1.0) < math.inf:
            image = products.quick.apply(probe)
            sizes[part.name] = norm(part.weigh(image)) ** 0.5 * norm(image) ** 0.5
    swept = sizes.pop(job.swept[0])
    rest = math.hypot(*(job.fixed[name] ** 0.5 * size for name, size in sizes.items()))
    if not (swept > 0 and rest > 0):
        return 0
    return int(np.clip(round(2 * (math.log10(rest) - math.log10(swept))), -270, 270))
