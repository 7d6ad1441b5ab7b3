"""What a term charges for its residuals: their squares, their lengths, or the longest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lsqfront.arrays import Array, as_real
from lsqfront.errors import ProblemError
from lsqfront.groups import Groups, group_count, group_labels

LOSSES = ("squared", "l1", "huber", "max")
BLOCK_ROWS = 2**15
"""Lengths are summed by blocks that stay in the cache, and so need no copy of a large image."""


def checked_loss(
    loss: Any, scale: Any, known: Sequence[str] = LOSSES, what: str = "loss_scale"
) -> float:
    """The scale, as a number."""
    if not isinstance(loss, str) or loss not in known:
        raise ProblemError(f"Unknown loss {loss!r}; the losses are {', '.join(known)}.")
    number = as_real(scale, what)
    if number.size != 1 or not 0 < number.item() < np.inf:
        raise ProblemError(f"{what} must be one positive number, not {scale}.")
    return float(number.item())


def huber(lengths: Array, scale: float | Array) -> Array:
    """ρ² up to s, and then 2sρ − s²."""
    inner = np.minimum(lengths, scale)
    return np.asarray(inner * (2 * lengths - inner))


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss other than the square. A row of weight 0 is left out of its group."""

    kind: str
    scale: float = 1.0
    groups: Groups | None = None
    """None where each row stands alone."""

    def labels(self, rows: int) -> Array:
        return group_labels(1 if self.groups is None else self.groups, rows)

    def lengths(self, residuals: Array, row_weights: Array | None = None) -> Array:
        """Of each group."""

        def sizes(rows: slice) -> Array:
            values = residuals[rows]
            return np.abs(values if row_weights is None else values * (row_weights[rows] != 0))

        if (groups := self.groups) is None:
            return sizes(slice(None))
        step = groups * (BLOCK_ROWS // groups + 1) if isinstance(groups, int) else BLOCK_ROWS
        blocks = [slice(start, start + step) for start in range(0, len(residuals), step)]
        if not 0 < (unit := np.max([sizes(rows).max() for rows in blocks], initial=0.0)) < np.inf:
            return self._largest(sizes(slice(None)))
        totals = np.zeros(group_count(groups, len(residuals)))
        for rows in blocks:
            squares = (sizes(rows) / unit) ** 2  # So that none overflows.
            if isinstance(groups, int):
                sums = squares.reshape(-1, groups) @ np.ones(groups)
                totals[rows.start // groups : rows.stop // groups] = sums
            else:
                np.add.at(totals, groups[rows], squares)
        np.sqrt(totals, out=totals)
        totals *= unit
        return totals

    def group_weights(self, row_weights: Array | None) -> Array | None:
        if row_weights is None or self.groups is None:
            return row_weights
        return self._largest(row_weights)

    def cost(self, residuals: Array, row_weights: Array | None = None) -> float:
        costs, weights = self.lengths(residuals, row_weights), self.group_weights(row_weights)
        if self.kind == "huber":
            costs = huber(costs, self.scale)
        if weights is not None:
            costs = costs * weights
        return float(costs.max(initial=0.0) if self.kind == "max" else costs.sum())

    def require_shared_weights(self, row_weights: Array | None) -> None:
        if row_weights is None or self.groups is None or row_weights.dtype == bool:
            return
        shared = self._largest(row_weights)[self.labels(row_weights.size)]
        if (differs := (row_weights != shared) & (row_weights != 0)).any():
            row = differs.argmax()
            raise ProblemError(
                f"Row {row} has the weight {row_weights[row]:g}, and another of its group has "
                f"{shared[row]:g}. A group has one weight; to weigh its rows apart, scale A and b."
            )

    def _largest(self, values: Array) -> Array:
        assert self.groups is not None
        largest = np.zeros(group_count(self.groups, values.size), values.dtype)
        np.maximum.at(largest, self.labels(values.size), values)
        return largest
