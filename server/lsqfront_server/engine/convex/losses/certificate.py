"""Bounds a point's excess cost by weak duality (Boyd and Vandenberghe, 2004, chapter 5).

Multipliers with Rᵀy = 0, within each loss's price, give a lower bound on the minimum. The gap to it
is summed from Fenchel-Young terms, none of them negative, so large data cause no cancellation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, dot
from lsqfront_server.engine.convex.losses.epigraph import Priced
from lsqfront_server.engine.convex.program import Subproblem

BALANCED = 1e-14
"""Multipliers that leave this share of their size in Rᵀy are exact for rows that near to R."""
LEAST_SIZE = 1e-10
"""A row counts as no smaller than this share of x, since refinement has its own rounding."""
FAR_OUT = 100.0
"""Times the data. An x that drifts further along a null space would hide any violation, and lose
the fit when it is rounded."""


@dataclass(frozen=True, eq=False)
class Objective:
    sub: Subproblem
    losses: list[Priced]

    @cached_property
    def _terms(self) -> Array:
        return np.flatnonzero(self.sub.is_term)

    def residuals(self, image: Array) -> Array:
        """From Rx, which may be extended."""
        high, low = image if image.ndim == 2 else (image, 0.0)
        return np.asarray((high - self.sub.target[0]) + low)

    def cost(self, residuals: Array) -> float:
        own = residuals[self._terms]
        squares = dot(own, own / self.sub.variance[self._terms]) / 2
        return squares + sum(term.cost(residuals) for term in self.losses)

    def cost_at(self, residual: float) -> float:
        """With this in every row."""
        return self.cost(np.full(self.sub.program.height, residual))

    def error(self, x: Array, y: Array, f: Array, residuals: Array) -> tuple[float, float]:
        """The relative excess cost, or the violation of a limit if that is more; and the factor
        that makes y feasible.
        """
        sub = self.sub
        size = max(np.abs(x).max(), sub.data_size) or 1.0
        sizes = sub.program.magnitudes(x) + np.abs(sub.target[0]) + LEAST_SIZE * size
        data = max(np.abs(sub.target[0]).max(), sub.data_size) or math.inf
        violation, slackness = self._limits(y, residuals, np.minimum(sizes, FAR_OUT * data))
        violation = max(violation, EPS * sizes.max() / data / FAR_OUT)
        clipped = np.abs(residuals) + self._clipping(residuals)
        if (clipped <= 4 * EPS * sizes)[self._is_used].all():
            return max(violation, EPS, EPS * sizes.max() / data), 0.0
        # A term on a single unknown can take up that one's imbalance.
        loose = np.abs(f) * size
        with np.errstate(divide="ignore", invalid="ignore"):
            unpaid = np.fmin(f**2 / sub.curvature, loose)
        if (np.abs(f[unpaid == loose]) > BALANCED * np.abs(y).max()).any():
            return math.inf, 1.0
        dual_norm = max((term.overprice(y) for term in self.losses), default=0.0)
        # Under a "max" refinement may shrink y as a whole, so a larger y is tried too.
        shares = {1 / max(dual_norm, 1.0), 1 / dual_norm if dual_norm > 0.99 else 1.0}
        others = unpaid.sum() + slackness
        gap, share = min(
            (self._gap(y, residuals, own) + max(own, 1) ** 2 * others, own) for own in shares
        )
        least = self.cost(residuals) - gap
        gap += self.cost(clipped) - self.cost(residuals) if sub.program.bounded.size else 0.0
        return max(gap / least + 4 * EPS, violation) if least > 0 else math.inf, share

    def _clipping(self, residuals: Array) -> Array | float:
        """The most by which each row moves when x is put within its bounds, as an answer is."""
        program, own = self.sub.program, self.sub.program.bound_numbers
        values, moves = residuals[program.bounds], np.zeros(program.size)
        moves[program.bounded] = values - values.clip(self.sub.lower[own], self.sub.upper[own])
        return program.magnitudes(moves) if moves.any() else 0.0

    def _gap(self, y: Array, residuals: Array, share: float) -> float:
        variance = self.sub.variance[self._terms]
        miss = residuals[self._terms] - share * variance * y[self._terms]
        gap = dot(miss, miss / variance)
        for term in self.losses:
            own = share * y[term.rows]
            conjugate = 0.0 if term.kinks is None else dot(own, own * term.by_row(term.series)) / 2
            gap += abs(term.cost(residuals) - dot(own, residuals[term.rows]) + conjugate)
        return gap

    @cached_property
    def is_present(self) -> Array:
        """Marks the rows that may have a multiplier: not those of a weight 0 or a lifted limit."""
        sub, program = self.sub, self.sub.program
        marks = self._is_used | (sub.variance == 0)
        marks[program.linear] |= (sub.lower > -math.inf) | (sub.upper < math.inf)
        marks[program.spherical] |= np.repeat(sub.radius < math.inf, np.diff(program.groups))
        return np.asarray(marks)

    @cached_property
    def _is_used(self) -> Array:
        is_used = self.sub.is_term.copy()
        for term in self.losses:
            is_used[term.rows] = True
        return is_used

    def _limits(self, y: Array, residuals: Array, sizes: Array) -> tuple[float, float]:
        """The largest violation, beside the largest row of its own constraint or block of bounds;
        and the sum of each multiplier times its slack.
        """
        sub, program = self.sub, self.sub.program
        is_exact, count = sub.variance == 0, sub.lower.size
        misses = np.where(is_exact, np.abs(residuals), 0.0)
        slackness = dot(np.abs(y), misses)
        own = np.flatnonzero(~(program.is_loss | is_exact)[program.linear])
        values, z = residuals[program.linear][own], y[program.linear][own]
        above, below = sub.upper[own] - values, values - sub.lower[own]
        misses[program.linear][own] = -np.minimum(above, below)
        slackness += dot(np.abs(z), np.abs(np.where(z > 0, above, np.where(z < 0, below, 0.0))))
        is_true = ~program.is_loss[program.groups[:-1]] & (sub.radius < math.inf)
        if is_true.any():
            radius, rows = sub.radius[is_true], program.spherical
            lengths, forces = (program.by_limit(each)[count:][is_true] for each in (residuals, y))
            inner = np.add.reduceat(y[rows] * residuals[rows], program.groups[:-1] - rows.start)
            misses[program.groups[:-1][is_true]] = lengths - radius
            slackness += np.abs(radius * forces - inner[is_true]).sum()
        firsts = np.union1d(program.edges, program.linear.start + program.families.clip(0, count))
        firsts = firsts[firsts < program.height]
        shares = np.maximum.reduceat(misses, firsts) / np.maximum.reduceat(sizes, firsts)
        return float(shares.max(initial=0.0)), float(slackness)
