"""How far the cost at x may lie above its minimum.

Let r = Σ Kᵀy + Hx − c, the dual residual. By convexity, for a minimiser x* and d = x − x*,

    cost(x) − cost(x*) ≤ Σ Fenchel-Young gaps + rᵀd − ½ dᵀHd.

Where H is definite, the last two are at most ½ rᵀH⁻¹r, and the bound is a duality gap. Elsewhere
d is unknown. The latest move of x then stands for it, with each coefficient given the worse sign.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.splitting.basis import inner, rms
from lsqfront_server.engine.convex.splitting.blocks import Measure
from lsqfront_server.engine.convex.splitting.form import Split

CAUTION = 1.5


class Candidate(NamedTuple):
    x: Array
    costs: Array
    """Of the terms in use, without their weights."""
    total: float
    measures: list[Measure]

    @property
    def gap(self) -> float:
        return sum(measure.gap for measure in self.measures)

    @property
    def violation(self) -> float:
        return max(measure.violation for measure in self.measures)


def measured(split: Split, weights: Array, x: Array) -> Candidate:
    costs, measures = np.zeros(len(weights)), [block.measure(x) for block in split.blocks]
    for square in split.squares:
        misfit = square.misfit(x)
        costs[square.term] = inner(misfit, misfit)
    for block, measure in zip(split.blocks, measures, strict=True):
        if block.term is not None:
            costs[block.term] = measure.cost
    return Candidate(x, costs, float(weights @ costs), measures)


def dual_residual(split: Split, weights: Array, x: Array) -> Array:
    total = np.zeros_like(x)
    for square in split.squares:
        misfit = square.misfit(x)
        misfit *= 2 * float(weights[square.term])
        total += square.rows.adjoint(misfit)
    for block in split.blocks:
        block.add_dual(total)
    return total


def rounding_costs(split: Split, terms: int, x: Array) -> Array:
    """What each term would charge for errors in the last place of x."""
    costs, noise = np.zeros(terms), float(np.finfo(x.dtype).eps) * rms(x)
    for square in split.squares:
        costs[square.term] = square.rows.count * (noise * square.rows.gain) ** 2
    for block in split.blocks:
        if block.term is not None and noise:
            costs[block.term] = block.cost_at(noise * block.rows.gain)
    return costs


def relative_excess(total: float, excess: float) -> float:
    return excess / (total - excess) if excess < total else math.inf
