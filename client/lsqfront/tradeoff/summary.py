"""What a sweep found, in words that help to pick a weight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lsqfront.arrays import Array
from lsqfront.groups import group_count
from lsqfront.parts import Term
from lsqfront.problem import Problem
from lsqfront.solution import Solution
from lsqfront.tradeoff.chart import brief, nearest, rest_name
from lsqfront.tradeoff.curve import Curve, cost_slack
from lsqfront.tradeoff.display import is_motion

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import Front

MAX_MESSAGES = 50
NOTABLE_FACTOR = 10
"""A cost that falls by more than this beyond the knee is worth a warning."""
LOOK_AHEAD = 100
"""That warning describes the point at this many times the knee's weight."""
ZERO_SHARE, STILL_SHARE = 1e-12, 1e-7
"""With losses: of a cost's range, what is rounding, and what is no change at the usual `tol`."""


def headline(front: Front) -> str:
    count, unsolved = len(front.points), sum(not point.status.ok for point in front.points)
    text = f"{count} point{'s' * (count != 1)} over {', '.join(map(repr, front.swept))}."
    return f"{text} {unsolved} {'is' if unsolved == 1 else 'are'} not solved." if unsolved else text


def paragraphs(front: Front, auto: str | None = "lf.Auto()") -> list[str]:
    """`auto` is how the reader asks for that rule; None where a weight is already chosen."""
    if len(front.swept) > 1:
        found = [*_surface(front)]
    else:
        found = [*_curve(front, auto)] if len(front.curve.weights) > 1 else []
    return [" ".join([headline(front), *found[:1]]), *found[1:], *messages(front)]


def messages(front: Front) -> list[str]:
    """What the solved points have to say, each thing once."""
    solved = (point for point in front.points if point.status.ok)
    distinct = list(dict.fromkeys(point.message for point in solved if point.message))
    if (more := len(distinct) - MAX_MESSAGES) > 0:
        # A sweep speaks of its range at its ends, so those are kept.
        half = MAX_MESSAGES // 2
        distinct[half:-half] = [f"{more} more messages are in the points."]
    return [text for text in distinct if not any(text in o and text != o for o in distinct)]


def _surface(front: Front) -> Iterator[str]:
    solved = [point.status.ok for point in front.points]
    ranges = [
        f"the {name} cost runs from {_span(np.sort(costs[solved]))}"
        for name, costs in front.costs.items()
        if any(solved) and front.weights[name].any()
    ]
    if ranges:
        yield f"Over the surface, {'; '.join(ranges)}."


def _curve(front: Front, auto: str | None) -> Iterator[str]:
    curve, term, rest = _with_zeros(front), front.swept[0], rest_name(front)
    if front.strength == "absent":
        yield front.knee_reason
        return
    yield (
        f"From weight {brief(curve.weights[0])} to {brief(curve.weights[-1])}, the {rest} cost "
        f"goes from {_span(curve.rest)} and the {term} cost from {_span(curve.swept)}."
        + "".join(_plateaus(curve) if front.problem.has_losses else ())
    )
    knee = front.knee
    yield front.knee_reason if knee is None else " ".join(_knee(front, knee))
    if auto and _data_term(front):
        yield f"A knee takes no account of noise. For noisy data, {auto} estimates the best weight."


def _knee(front: Front, knee: Solution) -> Iterator[str]:
    curve, term, rest = _with_zeros(front), front.swept[0], rest_name(front)
    place = int(np.searchsorted(curve.weights, knee.weights[term]))
    given_up = (curve.rest[place] - curve.rest.min()) / np.ptp(curve.rest)
    gained = (curve.swept.max() - curve.swept[place]) / np.ptp(curve.swept)
    yield (
        f"The knee is at weight {curve.weights[place]:.4g}: it gives up {_share(given_up)} of the "
        f"range of the {rest} cost, and gains {_share(gained)} of that of the {term} cost."
    )
    if (name := _data_term(front)) is not None and isinstance(front.problem, Problem):
        yield from _misfit(front.problem.terms[name], knee.costs[name], front.problem.columns or 1)
    yield front.knee_reason
    last = np.flatnonzero(curve.weights < math.inf)[-1]
    if curve.swept[place] > NOTABLE_FACTOR * curve.swept[last] and curve.rest[place] > 0:
        beyond = curve.weights[place + 1 : last + 1]
        later = place + 1 + nearest(beyond, LOOK_AHEAD * curve.weights[place])
        if not curve.swept[later]:
            return
        fall, rise = curve.swept[place] / curve.swept[later], curve.rest[later] / curve.rest[place]
        yield (
            f"The answer goes on changing beyond it: at weight {brief(curve.weights[later])} "
            f"the {term} cost is {brief(fall)} times smaller, "
            f"and the {rest} cost {brief(rise)} times as large."
        )


def _misfit(fit: Term, cost: float, columns: int) -> Iterator[str]:
    """A cost in the units of the data. Huber's has none, being a square only in part."""
    weights, count = fit.row_weights, fit.A.shape[0]
    if (loss := fit.other_loss) and fit.groups is not None:
        weights, count = loss.group_weights(weights), group_count(fit.groups, count)
    total = columns * (count if weights is None else weights.sum())
    if fit.loss == "squared":
        yield f"It misses the data by {brief(math.sqrt(cost / total))} (root mean square)."
    elif fit.loss == "l1":
        yield f"It misses the data by {brief(cost / total)} on average."
    elif fit.loss == "max" and columns == 1 and (weights is None or weights.dtype == bool):
        yield f"It misses the data by {brief(cost)} at most."


def _with_zeros(front: Front) -> Curve:
    """With losses, a cost that is no more than its error is shown as 0."""
    curve = front.curve
    if not front.problem.has_losses:
        return curve
    slacks = cost_slack(curve.weights, curve.rest, curve.swept, curve.errors)
    rest, swept = (
        np.where(costs > np.maximum(slack, ZERO_SHARE * costs.max()), costs, 0.0)
        for costs, slack in zip((curve.rest, curve.swept), slacks, strict=True)
    )
    return replace(curve, rest=rest, swept=swept) if np.ptp(rest) and np.ptp(swept) else curve


def _plateaus(curve: Curve) -> Iterator[str]:
    """A loss holds the answer still over a range of weights, which matters most at the ends."""
    costs = np.array([curve.rest, curve.swept])
    close = STILL_SHARE * np.ptp(costs, axis=1, keepdims=True)
    for end, words in ((0, "Up to"), (-1, "From")):
        is_still = (abs(costs - costs[:, [end]]) <= close).all(axis=0)
        weights = curve.weights[is_still & (curve.weights > 0) & (curve.weights < math.inf)]
        if len(weights) and is_still.sum() > 1:
            yield f" {words} weight {brief(weights[-1 - end])} the costs do not change."


def _data_term(front: Front) -> str | None:
    """The first term that counts, is not swept, and holds readings, not a motion's targets."""
    problem = front.problem
    if not isinstance(problem, Problem) or is_motion(problem):
        return None
    others = (name for name in problem.terms if name not in front.swept and front.weights[name][0])
    return next((name for name in others if problem.terms[name].b is not None), None)


def _span(costs: Array) -> str:
    # A cost of zero comes back as rounding error, which is about ε² times the others.
    first, last = np.where(costs > 1e-24 * costs.max(), costs, 0)[[0, -1]]
    return f"{brief(first)} to {brief(last)}"


def _share(share: float) -> str:
    if share < 0.001 or share > 0.999:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.0%}" if 0.02 < share < 0.98 else f"{share:.1%}"
