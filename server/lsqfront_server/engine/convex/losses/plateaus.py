"""Weights at which an earlier answer is still a minimiser, as past the end of an "l1" front.

The least total cost V is concave and increasing in the weights, and V(cλ) = cV(λ). So if λ is at
least a mixture of solved weights, V(λ) is at least that mixture of their lower bounds.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.solvers.contract import Answer, Goal

REMEMBERED = 64
"""Solved weights. The x is kept only for the one of least cost in each term."""


class Plateaus:
    def __init__(self) -> None:
        self._bounds: list[tuple[Array, float]] = []
        self._ends: dict[int, tuple[Array, Answer]] = {}

    @property
    def nbytes(self) -> int:
        vectors = {id(answer): answer.x for _, answer in self._ends.values()}
        return sum(np.asarray(x).nbytes for x in vectors.values())

    def add(self, weights: Array, answer: Answer) -> None:
        costs = np.asarray(answer.costs)
        lightest = weights if answer.least_weights is None else answer.least_weights
        self._bounds = [
            *self._bounds[1 - REMEMBERED :],
            (lightest, weights @ costs / (1 + answer.error)),
        ]
        for term, cost in enumerate(costs):
            if term not in self._ends or cost < np.asarray(self._ends[term][1].costs)[term]:
                self._ends[term] = weights, replace(answer)

    def answer(self, weights: Array, goal: Goal) -> Answer | None:
        if not self._bounds or not 0 < (least := self._least(weights)) < np.inf:
            return None
        for own, known in self._ends.values():
            is_same = np.array_equal(own, weights)
            error = max(weights @ np.asarray(known.costs) / least - 1, known.error)
            answer = replace(known, error=error, iterations=0, attempts=())
            # Multipliers change with the weights even where x does not.
            if goal.accepts(answer) and (is_same or all(z is None for z in known.multipliers)):
                return answer
        return None

    @np.errstate(all="ignore")
    def _least(self, weights: Array) -> float:
        """The best of the mixtures of two solved weights, found where two terms are tight."""
        solved, bounds = map(np.array, zip(*self._bounds, strict=True))
        best = float(np.max(np.fmin.reduce(weights / solved, axis=1) * bounds))
        shares = solved / weights
        for i, j in zip(*np.triu_indices(weights.size, 1), strict=True):
            lean = shares[:, i] - shares[:, j]
            one, other = np.nonzero((lean[:, None] > 0) & (lean < 0))
            mix = lean[other] / (lean[other] - lean[one])
            rest = lean[one] / (lean[one] - lean[other])
            mixed = mix[:, None] * solved[one] + rest[:, None] * solved[other]
            values = mix * bounds[one] + rest * bounds[other]
            best = np.fmax.reduce(np.fmin.reduce(weights / mixed, axis=1) * values, initial=best)
        return best
