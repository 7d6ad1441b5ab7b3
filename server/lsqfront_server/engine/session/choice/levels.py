"""The rules that bring a measure to a given level: `Budget` and `Discrepancy`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from lsqfront.errors import ProblemError
from lsqfront.solution import Solution, Status
from lsqfront.solver import vouched
from lsqfront.tradeoff.curve import rest_cost
from lsqfront.tradeoff.front import cost_scales
from lsqfront_server.engine.session.choice.fits import (
    fitted_values,
    standardised,
    term_cost,
)
from lsqfront_server.engine.session.choice.scan import LIMITS, Scan

MAX_STEPS = 60
"""Of false position. Bisection alone would close a decade to rounding level in fewer."""
NEAR_ENOUGH = 10
"""A cost within this many times the tolerance of its level, and below it, meets it."""
SHARE, NORMAL_SIZE = 0.7, 1.0364
"""The quantile that is matched, and the noise's in sigmas. The median would smooth too much, since
an "l1" fit leaves many residuals at exactly 0."""
OUTLYING, MOST_OUTLIERS = 3.5, 0.4
"""A residual of the first many sigmas is an outlier's, in at most the second share of the rows."""
UNSEEN_OUTLIERS = 0.6
"""Some outliers fall within that. They, and the others' pull, raise the quantile by about this many
times the share that is seen."""
CLEARLY_ABOVE = 1.4
"""A quantile this many times the noise's will not come back down at a heavier weight."""
PRECISION = 1.05
"""A ratio of weights. The quantile's own scatter moves the weight by more."""


def meet_noise(scan: Scan, fit: str, sigma: float) -> Solution:
    problem = scan.job.session.problem
    term = problem.terms[fit]
    if term.loss == "max":
        raise ProblemError(
            f"Discrepancy cannot say how large the worst residual of {fit!r} should be; "
            f"state that by Budget({fit!r}, at_most)."
        )
    if term.loss != "squared" and sigma:
        return _meet_quantile(scan, fit, sigma)
    rows = term.observed_rows * math.prod(problem.x_shape)
    return meet_cost(scan, fit, rows / problem.size * sigma**2, exactly=True)


def meet_cost(scan: Scan, name: str, level: float, exactly: bool) -> Solution:
    """Where the cost of `name` reaches `level`, as in Morozov's discrepancy principle.

    Unless `exactly`, a lower cost will do.
    """
    rising = -1 if name == scan.term else +1

    def excess(weight: float) -> float:
        found = vouched(scan.visit(weight)).costs[name] - level
        if abs(found) < abs(scan.points[scan.candidate].costs[name] - level):
            scan.candidate = weight
        return found

    near = scan.weight(0)
    is_over = excess(near) > 0
    direction = -rising if is_over else rising
    limit = LIMITS[direction]

    def is_beyond_the_limit() -> bool:
        if not (scan.has_limit(direction) and scan.has_saturated(direction)):
            return False
        return scan.visit_limit(direction).status.ok and (excess(limit) > 0) == is_over

    for point in scan.walk(direction, until=is_beyond_the_limit):
        if not point.status.ok:
            break
        if (excess(far := point.weights[scan.term]) > 0) != is_over:
            if scan.has_losses:
                solution = _mixed_to_level(scan, name, level, near, far)
                return replace(solution, score=solution.costs[name])
            weight = 10.0 ** brentq(lambda t: excess(10.0**t), *np.log10([near, far]), xtol=5e-8)
            # End on the permitted side of the level.
            nudge = 2e-7
            while (solution := scan.visit(weight, needs_x=True)).costs[name] > level and nudge < 1:
                weight, nudge = weight * math.exp(-rising * nudge), 4 * nudge
            return replace(solution, score=solution.costs[name])
        near = far
    solution = vouched(scan.at_end(direction, near))
    solution = replace(solution, score=solution.costs[name])
    at_zero = sum(cost_scales(scan.job.session.problem, solution, name))
    gap = abs(math.sqrt(solution.costs[name]) - math.sqrt(level))
    if scan.has_losses:  # No root of a cost is of use, and its error is a share of the total.
        slack = 4 * solution.error * level + 1e-12 * at_zero
        gap *= abs(solution.costs[name] - level) > slack
    if (not exactly and solution.costs[name] <= level) or gap <= 1e-14 * math.sqrt(
        max(at_zero, level)
    ):
        return solution
    if direction < 0 or scan.is_quick:  # Light weights can take long, only to word a message.
        list(scan.walk(-direction))
    list(scan.visit_limits())
    costs = [point.costs[name] for point in scan.points.values() if point.status.ok]
    message = (
        f"No weight {'within reach ' * (not scan.is_solved(limit))}brings the cost of {name!r} to "
        f"{level:.6g}: it runs from {min(costs):.6g} to {max(costs):.6g}. {solution.message}"
    )
    return replace(solution, status=Status.INFEASIBLE, message=message.strip())


def _mixed_to_level(scan: Scan, name: str, level: float, *bracket: float) -> Solution:
    """With losses, a cost may jump past its level at one weight, along an edge of the front.

    Every mixture of that edge's ends is then a minimiser, and one of them meets the level. Where
    the front is curved, a mixture of two near points is within `tol`, which saves steps.
    """
    options, problem = scan.job.options, scan.job.linear.problem  # type: ignore[union-attr]
    latest, other = (vouched(scan.visit(weight, True)) for weight in bracket[::-1])
    under, over = sorted([latest, other], key=lambda point: point.costs[name])
    damping, is_stuck, was_over = [1.0, 1.0], False, None
    for _ in range(MAX_STEPS):
        is_rough = max(under.error, over.error) > options.tolerance
        tol = options.first_order_tolerance if is_rough else options.tolerance
        below, above = level - under.costs[name], over.costs[name] - level
        if below <= NEAR_ENOUGH * tol * level:
            return under
        weight, share = latest.weights[scan.term], below / (below + above)
        x = np.asarray(under.x) + share * (np.asarray(over.x) - np.asarray(under.x))
        if problem.bounds is not None:
            x = np.clip(x.ravel(), *problem.bounds).reshape(x.shape)
        costs = {each: term_cost(term, x) for each, term in problem.terms.items()}
        mixed = replace(latest, x=x, costs=costs)
        least = _total(latest, scan.term, weight) / (1 + latest.error)
        error = max(_total(mixed, scan.term, weight) / least - 1, latest.error)
        if error <= tol and -1e-12 <= 1 - costs[name] / level <= NEAR_ENOUGH * tol:
            return replace(mixed, error=error)
        low, high = (point.weights[scan.term] for point in (under, over))
        if abs(math.log(low / high)) < tol:
            break
        below, above = damping[0] * below, damping[1] * above
        weight = low * (high / low) ** (below / (below + above))
        if is_stuck and (fall := under.costs[scan.term] - over.costs[scan.term]):
            edge = (rest_cost(over, scan.term) - rest_cost(under, scan.term)) / fall
            weight = edge if min(low, high) < edge < max(low, high) else weight
        scan.candidate, latest = low, vouched(scan.visit(weight, True))
        is_over = latest.costs[name] > level
        is_stuck = math.isclose(latest.costs[name], (under, over)[is_over].costs[name], rel_tol=tol)
        # The Illinois rule: an end that stays put counts for half as much each time.
        damping[is_over] = 1.0
        damping[not is_over] /= 2 if is_over == was_over else 1
        under, over, was_over = (under, latest, True) if is_over else (latest, over, False)
    return under


def _total(point: Solution, swept: str, weight: float) -> float:
    return rest_cost(point, swept) + weight * point.costs[swept]


def _meet_quantile(scan: Scan, fit: str, sigma: float) -> Solution:
    """A robust fit's cost counts its outliers, so a quantile of the other residuals is matched."""
    problem = scan.job.linear.problem  # type: ignore[union-attr]
    term, ratios = problem.terms[fit], dict[float, float]()
    usual = sigma * (math.sqrt(-math.log(1 - SHARE)) if problem.is_complex else NORMAL_SIZE)

    def ratio(weight: float) -> float:
        if weight not in ratios:
            sizes = standardised(term, fitted_values(term, vouched(scan.visit(weight, True)).x))
            outliers = min(np.mean(sizes > OUTLYING * sigma), MOST_OUTLIERS)
            size = np.quantile(sizes, SHARE * (1 - outliers))
            ratios[weight] = float(size / usual / (1 + UNSEEN_OUTLIERS * outliers))
            scan.candidate = min(ratios, key=lambda each: abs(ratios[each] - 1))
        return ratios[weight]

    def explore(direction: int, is_enough: Callable[[], bool]) -> None:
        def has_ended() -> bool:
            if scan.has_saturated(direction) and scan.has_limit(direction):
                scan.visit_limit(direction)  # Which may show that this was a plateau.
            return scan.has_saturated(direction)

        for point in scan.walk(direction, until=lambda: is_enough() or has_ended()):
            if point.status.ok:
                ratio(point.weights[scan.term])

    # An x that follows the outliers can meet the level too, so the heaviest weight is taken.
    ratio(scan.weight(0))
    explore(+1, lambda: ratios[max(ratios)] > CLEARLY_ABOVE)
    explore(-1, lambda: min(ratios.values()) <= 1)
    low = max((weight for weight in ratios if ratios[weight] <= 1), default=0.0)
    high = min((weight for weight in ratios if weight > low), default=math.inf)
    if low and high < math.inf:
        while high > PRECISION * low:
            middle = math.sqrt(low) * math.sqrt(high)
            low, high = (low, middle) if ratio(middle) > 1 else (middle, high)
        solution = vouched(scan.visit(min(low, high, key=lambda w: abs(ratios[w] - 1)), True))
        return replace(solution, score=solution.costs[fit])
    solution = vouched(scan.at_end(+1, low) if low else scan.at_end(-1, high))
    sizes = usual * np.array(list(ratios.values()))
    message = (
        f"No weight brings the {SHARE:.0%} quantile of the residuals of {fit!r} to {usual:.6g}, "
        f"which is the noise's: those tried give {sizes.min():.6g} to {sizes.max():.6g}."
    )
    return replace(solution, status=Status.INFEASIBLE, score=solution.costs[fit], message=message)
