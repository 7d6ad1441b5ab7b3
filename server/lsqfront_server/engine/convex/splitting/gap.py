"""How far the cost at x may lie above its minimum.

Let r = Σ Kᵀy + Hx − c, the dual residual. By convexity, for a minimiser x* and d = x − x*,

    cost(x) − cost(x*) ≤ Σ Fenchel-Young gaps + rᵀd − ½ dᵀHd.

The last two terms are the dual part. In denoising they are at most ½ rᵀH⁻¹r, and the bound is a
duality gap: a proof. Elsewhere H is singular or nearly so, and rᵀd is the largest of three
estimates. In the first, d is a multiple of the move that x made over the latest ramp, with the
worse sign in each coefficient. The second sees a slope down which x only creeps: d is the step
that r would cause under far gentler penalties. The third is the cost of each weak term, for as
long as r is not small beside that term's own gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.splitting.basis import Basis, inner, rms
from lsqfront_server.engine.convex.splitting.blocks import DifferenceBlock, RowBlock
from lsqfront_server.engine.convex.splitting.form import Split, Square
from lsqfront_server.engine.convex.splitting.penalties import Penalties
from lsqfront_server.engine.convex.splitting.proximal import Peak
from lsqfront_server.engine.convex.splitting.x_step import XStep

RAMPS_LEFT = 6.0
"""d is taken as so many moves. Were the distance to fall only as 1 / steps, it would be two."""
CREEPING = 16.0
"""As so many, where one move already outweighs the gaps by as much: the penalties hold x back."""
WEAK = 0.05
"""A term with less than this share of the cost is weak, and x may have this share of its gradient
left to follow."""
AFTER_STRIDE = 1.3
"""As so many, where the move was mostly the minimiser's own, to a new weight."""
SHORT_RAMP = 55
"""A shorter ramp lets slow modes lag along a sweep, so its move counts as the ratio squared."""
VERTEX_MARGIN, MANY = 30.0, 3000
"""Without a grid, a few unknowns can stall by a vertex with 20 times the estimate still to lose.
Among many, no one vertex counts for as much."""
PEAK_MARGIN = 10.0
"""A few rows decide a max, so it can stall by a vertex at any size."""
SINGLE_EPS = float(np.finfo(np.float32).eps)
ZERO = 100.0
"""A cost within this factor of what rounding x would add is zero."""


class Candidate(NamedTuple):
    x: Array
    costs: Array
    """Of the terms in use, without their weights."""
    total: float
    gaps: Array
    """Each block's Fenchel-Young gap."""
    violations: Array


class Verdict(NamedTuple):
    error: float
    likely: float
    """The error but for the doubt that a majoriser leaves, which is only lifted at the end."""
    dual: float
    """The dual part of the excess."""
    moves: list[float]
    """The squared move of x over the ramp, in each block's `spectrum`; NaN where that is exact."""
    single_error: float


class Check:
    def __init__(self, basis: Basis, split: Split, weights: Array, tol: float) -> None:
        self._basis, self._split, self._weights, self._tol = basis, split, weights, tol
        self._anchor: Array | None = None
        self._length, self._has_strode = 1, False

    def anchor(self, step: XStep, length: int, has_strode: bool) -> None:
        """Comes before a ramp."""
        self._length, self._has_strode = length, has_strode
        if not (self._split.is_denoising and step.is_exact):
            self._anchor = step.x.copy()

    def verdict(
        self, step: XStep, penalties: Penalties, is_whole: bool
    ) -> tuple[Candidate, Verdict]:
        found, weights = self._candidate(step.x), self._weights
        violation = float(found.violations.max())
        precision, size = float(np.finfo(found.x.dtype).eps), rms(found.x)
        single = float(weights @ self._rounding_costs(SINGLE_EPS * size))
        primal = found.gaps.sum() + 4 * precision * found.total
        primal += single / 4 if precision == SINGLE_EPS else 0  # For the data and bounds.
        room = self._tol / (1 + self._tol) * found.total - primal
        dual, cautious, moves = self._dual_part(found, step, penalties, room, is_whole)
        excess = primal + cautious
        error = excess / (found.total - excess) if excess < found.total else math.inf
        is_zero = (found.costs <= ZERO * self._rounding_costs(precision * size)).all()
        error = max(0 if is_zero and (precision < SINGLE_EPS or not size) else error, violation)
        likely = max((primal + dual) / found.total if found.total else 0.0, violation)
        share = single / found.total if found.total else math.inf
        return found, Verdict(float(error), float(likely), dual, moves, share)

    def _candidate(self, x: Array) -> Candidate:
        """The iterate, or the x that the block with the widest gap would rather have."""
        found = self._measured(x.copy())
        block = self._split.blocks[int(found.gaps.argmax())]
        if isinstance(block, RowBlock) and block.rows.is_identity and not block.is_constraint:
            other = block.copy_of_x()
        elif isinstance(block, DifferenceBlock) and not block.sample()[0].any():
            means = x.mean(axis=tuple(range(1, x.ndim)), dtype=float, keepdims=True)
            other = np.full(x.shape, means, x.dtype)
        else:
            return found
        return min(found, self._measured(other), key=lambda each: each.gaps.sum())

    def _measured(self, x: Array) -> Candidate:
        """It moves x within the bounds."""
        split, costs = self._split, np.zeros(len(self._weights))
        if split.bounds is not None:
            lower, upper = map(self._basis.inward, split.bounds)
            np.clip(x, lower, upper, out=x)
        for square in split.squares:
            misfit = square.misfit(x)
            costs[square.term] = inner(misfit, misfit)
        measures = [block.measure(x) for block in split.blocks]
        for block, measure in zip(split.blocks, measures, strict=True):
            if block.term is not None:
                costs[block.term] = measure.cost
        _, gaps, violations = np.array(measures).T
        return Candidate(x, costs, float(self._weights @ costs), gaps, violations)

    def _dual_part(
        self, found: Candidate, step: XStep, penalties: Penalties, room: float, is_whole: bool
    ) -> tuple[float, float, list[float]]:
        """Its usual size, its cautious size, and `Verdict.moves`. `room` is what `tol` leaves."""
        basis, blocks, curvature = self._basis, self._split.blocks, step.curvature
        (residual, weak), moves = self._dual_residual(found), [math.nan] * len(blocks)
        if self._anchor is None and all(square.rows.is_identity for square in self._split.squares):
            proved = inner(residual, residual) / (2 * float(curvature.flat[0]))
            return proved, proved, moves
        residual = basis.analyse(residual)
        proved = inner(residual / curvature, residual) / 2 if curvature.all() else math.inf
        if (move := self._anchor) is None:
            return proved, proved, moves
        self._anchor = None
        move -= found.x
        move = basis.analyse(move)
        for index, block in enumerate(blocks):
            if not block.rows.is_exact:
                moves[index] = inner(move * block.rows.spectrum(move.dtype), move)
        move *= residual
        moved = float(np.abs(move, out=move).sum(dtype=float))
        left = CREEPING if moved > CREEPING * found.gaps.sum() else RAMPS_LEFT
        moved *= max(AFTER_STRIDE if self._has_strode else left, (SHORT_RAMP / self._length) ** 2)
        gentle = penalties.gentlest(found.total, found.x)
        step.set_penalties(gentle)
        move[...] = residual
        usual = max(moved, weak, inner(step.divided(move, 1.0), residual))
        margin = 1.0 if basis.is_cosine else min(max(MANY / basis.size, 1.0), VERTEX_MARGIN)
        if any(isinstance(b, RowBlock) and isinstance(b.function, Peak) for b in blocks):
            margin = max(margin, PEAK_MARGIN)
        cautious = margin * usual
        if not step.is_exact:
            energy = step.exact_energy(residual)
            if cautious <= room < margin * energy and not current().is_stopped:
                energy = step.energy(residual, gentle, room / margin)
            cautious = max(cautious, margin * energy)
        if not is_whole or self._split.is_denoising:
            cautious = math.inf
        return min(proved, usual), min(proved, cautious), moves

    def _dual_residual(self, found: Candidate) -> tuple[Array, float]:
        """r, and what the weak terms may still lose."""
        x, weighted = found.x, self._weights * found.costs
        total, weak = np.zeros_like(x), []
        for part in self._split.parts:
            is_weak = part.term is not None and 0 < weighted[part.term] < WEAK * found.total
            own = np.zeros_like(x) if is_weak and self._anchor is not None else total
            if isinstance(part, Square):
                misfit = part.misfit(x)
                misfit *= 2 * float(self._weights[part.term])
                own += part.rows.adjoint(misfit, overwrite=True)
            else:
                part.add_dual(own)
            if own is not total:
                weak.append((weighted[part.term], inner(own, own)))
                total += own
        if self._split.bounds is not None:  # A bound that x touches takes any push, at no gap.
            lower, upper = (self._basis.inward(s).astype(x.dtype) for s in self._split.bounds)
            total *= np.where(total > 0, x > lower, x < upper)
        left = inner(total, total) / WEAK if weak else 0.0
        return total, sum(cost * (left / own if left < own else 1) for cost, own in weak if left)

    def _rounding_costs(self, noise: float) -> Array:
        """What each term would charge for errors of this size in x."""
        costs = np.zeros(len(self._weights))
        for square in self._split.squares:
            costs[square.term] = square.rows.count * np.square(noise * square.rows.gain)
        for block in self._split.blocks:
            if block.term is not None and noise * block.rows.gain:
                costs[block.term] = block.cost_at(noise * block.rows.gain)
        return costs
