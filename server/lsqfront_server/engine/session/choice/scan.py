"""Explores a curve a decade at a time, out from the weight at which its terms balance."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from lsqfront.errors import SolveError
from lsqfront.solution import Progress, Solution, Status
from lsqfront.tradeoff.curve import STEEP, Curve, cost_slack, rest_cost
from lsqfront.tradeoff.front import cost_scales
from lsqfront_server.engine.linalg.budget import iteration_seconds
from lsqfront_server.engine.session.choice.balance import balancing_decade, clustering_decades
from lsqfront_server.engine.session.job import Job
from lsqfront_server.engine.solvers.contract import Sharing

MAX_DECADES = 36
"""On either side: the square of any condition number that float64 can resolve."""
SATURATED = 0.01
"""A side ends where this share of the change in cost is left."""
AMPLIFIED, SLOWLY_AMPLIFIED = 20.0, 3.0
"""Up the steep arm of an L, x is mostly amplified noise once the swept cost has grown by the
first. The second shows the arm well enough where each point takes many iterations."""
SMALL, LOOK_AHEAD = 500, 11
"""Up to this many unknowns, or where each weight is cheap, a point this many decades down shows
what lies ahead. The limit itself can cost a hundred sweeps where the rank is unclear."""
SHORT_ARM = 1e5
"""A small problem whose swept cost grows by less than this keeps its whole arm, limit and all."""
FEW_ITERATIONS, MANY_ITERATIONS, MAX_ITERATIONS = 100, 800, 1500
"""After a point with many, a side goes on only for a rule that needs it; after the most, never."""
LEAST_SECONDS, ORDINARY_ITERATIONS = 1.0, 200
"""A far point may always take as long as an ordinary one, since the rest may have been cached."""
CLUSTERED = 2
"""Positions are clustered if their shortest steps stiffen the penalty by this many decades."""
INTERPOLATING = 3
"""This many decades below the centre, x meets the mean of each cluster to a thousandth."""

LIMITS = {-1: 0.0, +1: math.inf}


class Scan:
    """The points found so far on one curve, by weight, without their x.

    If it `stops_at_limits`, a finite weight that `time_limit` or `max_iterations` cuts short
    raises `SolveError`.
    """

    def __init__(self, job: Job, stops_at_limits: bool = False) -> None:
        self.job, self._stops_at_limits = job, stops_at_limits
        plain = replace(job.options, null_space=False, standard_errors=False, covariance=None)
        self._search = replace(job, options=plain)
        (self.term,) = job.swept
        self.points: dict[float, Solution] = {}
        self.has_losses = job.session.problem.has_losses
        self._latest: dict[float, Solution] = {}
        """With losses no basis makes a second solve cheap, so the last two points keep their x."""
        self.seconds = 0.0
        """Spent on all of them together."""
        self.abandoned: set[float] = set()
        """The weights that outlasted the `allowance`."""
        self._unneeded: set[int] = set()
        """The directions in which the latest walk stopped by choice."""
        with job.session.lock:
            self.balance = balancing_decade(job)
        clustering = 0 if self.has_losses else clustering_decades(job)
        self.is_clustered = clustering >= CLUSTERED
        self.centre = self.balance + clustering * self.is_clustered
        self.candidate = self.weight(0)
        """What a choice settles for if it is cut short."""

    @property
    def curve(self) -> Curve:
        return Curve.through(self.points.values(), self.term, self.has_losses)

    @property
    def is_quick(self) -> bool:
        """Whether the solved points are linear solves that took few iterations."""
        most = max((p.iterations for p in self.points.values() if p.status.ok), default=0)
        return self.job.linear is not None and most <= FEW_ITERATIONS

    @property
    def is_small(self) -> bool:
        return self.job.session.problem.size <= SMALL and self.is_quick

    @property
    def is_single_point(self) -> bool:
        """Whether one x is best for both costs, at every weight."""
        curve, problem = self.curve, self.job.session.problem
        if len(curve.weights) < 3:
            return False
        return curve.is_single_point(*cost_scales(problem, self.points[self.weight(0)], self.term))

    @property
    def allowance(self) -> float:
        """The seconds that a far point or a limit may take: as many as all the rest."""
        return max(self.seconds, self._least_allowance)

    @cached_property
    def _least_allowance(self) -> float:
        if (linear := self.job.linear) is None:
            return math.inf
        ordinary = ORDINARY_ITERATIONS * iteration_seconds(linear.model) * linear.lowered.count
        return max(ordinary, LEAST_SECONDS, 2 * self.job.session.longest_solve)

    @cached_property
    def _cost_ahead(self) -> float | None:
        """The swept cost far below the centre, or inf if it is still rising or unsolved there.

        None where that is not worth finding.
        """
        if (linear := self.job.linear) is None or not self.is_quick or self.has_losses:
            return None
        with self.job.session.lock:
            if not (self.is_small or linear.sharing(self.job.options, True) is Sharing.NONE):
                return None
        costs = []
        for decades in (1 - LOOK_AHEAD, -LOOK_AHEAD):
            point = self._search.solve((self.weight(decades),), False, self.allowance)
            if not point.status.ok:
                return math.inf
            costs.append(point.costs[self.term])
        return costs[1] if costs[1] <= (1 + 10 * SATURATED) * costs[0] else math.inf

    def weight(self, decades: float) -> float:
        """This many decades above the centre."""
        return float(10.0 ** (self.centre + decades))

    def finite_weights(self) -> list[float]:
        """Those that were solved, in order."""
        return sorted(w for w in self.points if 0 < w < math.inf and self.is_solved(w))

    def is_solved(self, weight: float) -> bool:
        return weight in self.points and self.points[weight].status.ok

    def has_limit(self, direction: int) -> bool:
        """Two weights cannot both be infinite, and a nonlinear fit has no limits."""
        is_taken = direction > 0 and math.inf in self.job.fixed.values()
        return self.job.linear is not None and not is_taken

    def visit(self, weight: float, needs_x: bool = False, is_far: bool = False) -> Solution:
        if weight in self.points and not needs_x:
            return self.points[weight]
        if weight in self._latest:
            return self._latest[weight]
        keeps_x = self.has_losses and self._stops_at_limits
        needs_x, seconds = needs_x or keeps_x, self.allowance if is_far else math.inf
        job = self._search if self._stops_at_limits and not needs_x else self.job
        is_late = self.points and job.monitor().is_out_of_time
        solution = job.unsolved((weight,)) if is_late else job.solve((weight,), needs_x, seconds)
        if is_far and solution.status.ok and math.isnan(sum(solution.costs.values())):
            solution = replace(solution, status=Status.LIMIT)  # No place on the curve.
        if self.is_at_users_limit(solution):
            if self._stops_at_limits and 0 < weight < math.inf:
                raise SolveError(solution)
        elif is_far and solution.status is Status.LIMIT:
            self.abandoned.add(weight)
        if solution.seconds < seconds:  # Or each point that runs out would double the next one's.
            self.seconds += solution.seconds
        self.points[weight] = replace(solution, x=None, multipliers={})
        if keeps_x and solution.status.ok:
            self._latest = dict([*list(self._latest.items())[-1:], (weight, solution)])
        self.job.progress(Progress("scanning weights", len(self.points)))
        return solution

    def is_at_users_limit(self, point: Solution) -> bool:
        """Whether `time_limit` or `max_iterations` cut this point short."""
        is_spent = point.iterations >= (self.job.options.max_iterations or math.inf)
        return point.status is Status.LIMIT and (is_spent or self.job.monitor().is_out_of_time)

    def walk(
        self, direction: int, needs_x: bool = False, until: Callable[[], bool] | None = None
    ) -> Iterator[Solution]:
        """New points down (-1) or up (+1): over the useful range, or as far as a rule needs.

        Half steps keep a point whose iterations grow with 1/√weight cheaper than all before it.
        """
        last, decades = self.visit(self.weight(0)), 0.0
        while abs(decades) < MAX_DECADES and (last.status.ok or not decades):
            is_halved = (direction < 0 or self.has_losses) and last.iterations > FEW_ITERATIONS
            decades += direction / 2 if is_halved or decades % 1 else direction
            if (weight := self.weight(decades)) not in self.points:
                most = MAX_ITERATIONS if until else MANY_ITERATIONS
                if direction < 0 and last.iterations > most and abs(decades) > 1:
                    return
                if until() if until else self.has_ended(direction):
                    self._unneeded.add(direction)
                    return
                self._unneeded.discard(direction)
                yield self.visit(weight, needs_x, is_far=True)
            last = self.points[weight]

    def visit_limits(self, needs_x: bool = False) -> Iterator[Solution]:
        """Those not yet tried; that at 0 only if the curve is seen to approach it."""
        for direction, limit in LIMITS.items():
            is_wanted = direction > 0 or (self.has_saturated(direction) and not self.is_clustered)
            if self.has_limit(direction) and limit not in self.points and is_wanted:
                yield self.visit_limit(direction, needs_x)

    def visit_limit(self, direction: int, needs_x: bool = False) -> Solution:
        return self.visit(LIMITS[direction], needs_x, is_far=True)

    def at_end(self, direction: int, edge: float) -> Solution:
        """The limit, with its x; if that is out of reach, the weight `edge`, which says so."""
        limit = LIMITS[direction]
        is_level = self.has_saturated(direction) or self.is_single_point
        is_near = is_level and (direction > 0 or self.is_quick)
        is_worth_trying = self.has_limit(direction) and is_near and limit not in self.points
        if self.is_solved(limit) or is_worth_trying:
            solution = self.visit(limit, True, is_far=is_worth_trying)
            if solution.status.ok:
                return solution
        solution = self.visit(edge, needs_x=True)
        return replace(solution, message=f"{solution.message} {self.omission(direction)}".strip())

    def has_ended(self, direction: int) -> bool:
        """Whether x would no longer change usefully beyond the points so far."""
        if direction < 0 and self.is_clustered:
            return self._has_reached_clusters
        return self.has_saturated(direction) or (direction < 0 and self.amplifies_noise())

    @property
    def _has_reached_clusters(self) -> bool:
        return self.is_clustered and min(self.points) <= self.weight(-INTERPOLATING)

    def has_saturated(self, direction: int) -> bool:
        """Whether the cost that grows in this direction has all but reached its limit."""
        marks = sorted(w for w in self.points if not 0 < w < math.inf or _is_decade(w))
        outward = [self.points[weight] for weight in marks[::direction] if self.is_solved(weight)]
        costs = [p.costs[self.term] if direction < 0 else rest_cost(p, self.term) for p in outward]
        if len(costs) < 2:
            return False
        noise = 100 * max(outward[-1].error, outward[-2].error, 1e-14) * max(costs)
        if self.has_losses:
            ends = Curve.through(outward[-2:], self.term)
            slacks = cost_slack(ends.weights, ends.rest, ends.swept, ends.errors)
            noise = float(slacks[direction < 0].max(initial=0.0))
        allowed = SATURATED * (max(costs) - min(costs))
        last_step = costs[-1] - costs[-2]
        if self.is_solved(LIMITS[direction]):
            return last_step <= allowed + noise
        if LIMITS[direction] in self.points and self.is_quick:
            allowed = 0.0  # The limit is out of reach, so only level costs rule out a plateau.
        # With no limit to compare with, sum the steps to come as a geometric series.
        before = costs[-2] - costs[-3] if len(costs) > 2 else -math.inf
        ratio = last_step / before if before > 0 else math.inf
        is_shrinking = ratio < 0.5 and last_step * ratio / (1 - ratio) <= allowed
        if len(costs) < 3 or not (is_shrinking or last_step <= noise):
            return False
        is_past = outward[-1].weights[self.term] <= self.weight(-LOOK_AHEAD)
        ahead = None if direction > 0 or is_past else self._cost_ahead
        return ahead is None or ahead - costs[-1] <= allowed + noise

    def amplifies_noise(self) -> bool:
        """Whether the lowest weight lies well up the steep arm of an L, with no end in sight."""

        def is_steep(weight: float) -> bool:
            point = self.points[weight]
            return STEEP * weight * point.costs[self.term] <= rest_cost(point, self.term)

        weights = self.finite_weights()
        if self.has_losses and all(map(is_steep, weights)):
            return False  # A cost that nears 0 falls as steeply, and makes no L.
        lower = takewhile(lambda weight: weight <= self.weight(0) and is_steep(weight), weights)
        arm = [self.points[weight].costs[self.term] for weight in lower]
        growth = AMPLIFIED if self.is_quick else SLOWLY_AMPLIFIED
        if not arm or not arm[0] > growth * arm[-1] > 0:
            return False
        ahead = self._cost_ahead if self.is_small else None
        return ahead is None or max(arm[0], ahead) > SHORT_ARM * arm[-1]

    def omission(self, direction: int) -> str:
        """Says what lies beyond the last solved weight on this side, if anything is missing."""
        weights, limit = self.finite_weights()[::direction], LIMITS[direction]
        if not weights:
            return ""
        beyond = f"Weights {'above' if direction > 0 else 'below'} {weights[-1]:.3g} are left out"
        if direction < 0 and self._has_reached_clusters:
            return f"{beyond}: they only separate samples at nearly the same position."
        if self.has_saturated(direction):
            if self.is_solved(limit) or not self.has_limit(direction):
                return ""
            return f"The limit at weight {limit:g} is left out: it is out of reach."
        if direction < 0 and self.amplifies_noise():
            return f"{beyond}: they fit little better, at a far higher cost of {self.term!r}."
        if direction in self._unneeded:
            return f"{beyond}: the rule's measure has levelled off there."
        return f"{beyond}: they are out of reach, or take longer than all the others together."


def _is_decade(weight: float) -> bool:
    return abs(math.remainder(math.log10(weight), 1)) < 1e-9
