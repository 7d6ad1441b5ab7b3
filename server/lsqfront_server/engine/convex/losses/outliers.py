"""Winsorises vast outliers, whose cost would otherwise use up all of `tol`.

On the linear part of a loss only a residual's sign counts. So data that are moved nearer, and keep
their signs, have the same minimisers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.contract import Answer

VAST, CLIPPED = 1e3, 30.0
"""Times the spread of most of the data: what counts as vast, and where it is put."""
SAMPLED = 10_000
"""Enough for a spread."""


class Winsorised:
    """`rhs` is the one to solve, and `rows` has those that were moved, by term."""

    def __init__(self, model: Model, given: RightHandSide) -> None:
        self._model, self._given, sides = model, given, list(given.terms)
        self.rows: dict[int, Array] = {}
        for number, (term, b) in enumerate(zip(model.terms, given.terms, strict=True)):
            loss = term.loss
            if (
                b is None
                or not (loss and term.has_loss)
                or loss.kind == "max"
                or loss.groups is not None
            ):
                continue
            counted = b if term.row_weights is None else b[term.row_weights != 0]
            sample = counted[:: counted.size // SAMPLED + 1]
            middle = np.median(sample)
            spread = np.quantile(np.abs(sample - middle), 0.75, method="lower")
            if spread and max(counted.max() - middle, middle - counted.min()) > VAST * spread:
                spread += loss.scale * (loss.kind == "huber")
                sides[number] = clipped = np.clip(
                    b, middle - CLIPPED * spread, middle + CLIPPED * spread
                )
                self.rows[number] = np.flatnonzero(term.weigh(clipped != b))
        self.rhs = replace(given, terms=tuple(sides)) if self.rows else given

    @property
    def nbytes(self) -> int:
        return sum(np.asarray(self.rhs.terms[number]).nbytes for number in self.rows)

    def restored(self, answer: Answer) -> Answer | None:
        """With the costs of the given data; None if x reaches for a row that was moved."""
        if (x := answer.x) is None or answer.costs is None:
            return None
        costs = answer.costs.copy()
        for number, rows in self.rows.items():
            term, b, clipped = (
                self._model.terms[number],
                self._given.terms[number],
                self.rhs.terms[number],
            )
            assert term.loss is not None and b is not None and clipped is not None
            kink = term.loss.scale * (term.loss.kind == "huber")
            moved = (b - clipped)[rows]
            beyond = -term.misfit(x, clipped)[rows] * np.sign(moved) - kink
            if (beyond <= np.abs(clipped[rows] - np.median(clipped)) / CLIPPED).any():
                return None
            costs[number] += (2 * kink or 1.0) * term.weight_diagonal()[rows] @ np.abs(moved)
        return replace(answer, costs=costs)
