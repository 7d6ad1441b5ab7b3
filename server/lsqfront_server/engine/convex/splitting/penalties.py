"""The penalty ρ of each block.

Its level follows the ratio of how far y and z move (Applegate and others, 2021, section 3.3).
Around that level all penalties rise together, in a ramp: low ones move whole regions, and high
ones flatten them. On images that takes about half the steps of the best fixed ρ. The drop after
each ramp can feed an oscillation, so ramps flatten whenever one fails to help.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.splitting.basis import inner
from lsqfront_server.engine.convex.splitting.blocks import Block, DifferenceBlock, RowBlock
from lsqfront_server.engine.convex.splitting.form import Split
from lsqfront_server.engine.convex.splitting.proximal import Sum

LOW, HIGH, LEVEL = 0.3, 0.5, 0.6
"""A ramp of n steps runs from LOW to HIGH × n times its level, which is LEVEL times the ratio of
the moves. These did best on photographs and phantoms, and a factor of 2 in any costs a fifth."""
DETAIL = 0.2
"""The share of x's spread that a residual is taken to have, before any is seen."""
GENTLE = 0.1
"""A third of where ramps start."""
WIDEST_RATIO = 1e8
"""Between two levels. Beyond it, rounding in the stiffer block would drown the other."""


class Penalties:
    def __init__(self, split: Split, weights: Array, spread: float) -> None:
        self._blocks = blocks = split.blocks
        self._lead = max(range(len(blocks)), key=lambda index: _precedence(blocks[index]))
        self._stiffness = np.array([block.rows.stiffness or 1.0 for block in blocks])
        """Times ρ it is a level, which is comparable between blocks."""
        self._spread = spread
        lengths = np.array([DETAIL * spread * (block.rows.gain or 1.0) for block in blocks])
        costs = [
            b.weight * b.cost_at(n) / b.rows.count for b, n in zip(blocks, lengths, strict=True)
        ]
        levels = self._stiffness * costs / lengths / lengths
        fixed = [weights[square.term] * square.rows.stiffness for square in split.squares]
        self._least_fixed = min(fixed, default=math.inf)
        self._ceiling = WIDEST_RATIO * min(each for each in (*levels, *fixed, 1e290) if each > 0)
        lead = min(levels[self._lead] or 1.0, self._ceiling)
        limits = max([lead, *fixed]) / 10  # They hold against the strongest term.
        self.values = np.where(levels > 0, np.minimum(levels, lead), limits) / self._stiffness
        self._first = self.values
        # A majoriser damps oscillations less than an exact step does.
        self._width = self._widest = 1.0 if all(block.rows.is_exact for block in blocks) else 0.5
        self._samples: list[tuple[Array, Array]] = []
        self._latest = math.inf, math.inf

    @property
    def lead(self) -> Block:
        """The block whose weight sets the scale of all duals."""
        return self._blocks[self._lead]

    @property
    def nbytes(self) -> int:
        return sum(z.nbytes + y.nbytes for z, y in self._samples)

    def ramp(self, length: int) -> list[float]:
        """The factor on `values` at each step."""
        return list((np.geomspace(LOW, HIGH * length, length) ** self._width).tolist())

    def gentlest(self, cost: float, x: Array) -> Array:
        """Below those in use, those at the start, and those that the cost itself suggests."""
        is_grid = [isinstance(block, DifferenceBlock) for block in self._blocks]
        detail = x.size * np.square(DETAIL * max(self._spread, float(x.std())))
        suggested = np.where(is_grid, math.inf, cost / detail / self._stiffness)
        return np.asarray(GENTLE * np.fmin.reduce([self.values, self._first, suggested]))

    def scale(self, ratio: float) -> None:
        """For a new weight, at which the duals were scaled by this ratio."""
        self.values, self._first = self.values * ratio, self._first * ratio
        self._ceiling *= max(ratio, 1)
        self._width, self._latest = (self._width + self._widest) / 2, (math.inf, math.inf)
        for _, y in self._samples:
            y *= ratio

    def adapt(self, gaps: Array, dual: float, moves: list[float]) -> None:
        """Comes after a ramp, with the parts of its excess. Higher penalties narrow the gaps."""
        primal = float(gaps.sum())
        if primal > 0.8 * self._latest[0] and primal + dual > 0.8 * sum(self._latest):
            self._width /= 2
        self._latest = primal, dual
        if self._samples:
            factors = np.array([self._by_moves(*each) for each in enumerate(moves)])
            if dual > 100 * primal:
                factors /= max(factors.max(), 1)
        else:
            self._samples = [block.sample() for block in self._blocks]
            z, y = (float(abs(each).sum(dtype=float)) for each in self._samples[self._lead])
            ratio = y / z / self.values[self._lead] if z else 1.0
            factors = np.full(gaps.size, np.clip(ratio, 1 / 8, 8))
        # A block whose gap outweighs all the rest is raised, whatever the moves say.
        leads = gaps / np.maximum(dual + primal - gaps, 1e-3 * primal + 1e-300)
        factors = np.where(leads > 1, np.maximum(factors, np.minimum(np.cbrt(leads), 3)), factors)
        levels = np.minimum(self.values * factors * self._stiffness, self._ceiling)
        is_limit = np.array([block.is_constraint for block in self._blocks])
        # A limit that has long been slack must still be able to take hold at the next weight.
        least = is_limit * min(levels[~is_limit].min(), self._least_fixed) / 100
        self.values = np.maximum(levels, least.clip(levels.max() / WIDEST_RATIO)) / self._stiffness

    def _by_moves(self, index: int, primal_move: float) -> float:
        """Half way to the ratio of the moves, on a log scale, and by at most a factor of 4."""
        before, self._samples[index] = self._samples[index], self._blocks[index].sample()
        for then, now in zip(before, self._samples[index], strict=True):
            then -= now
        z, y = (inner(move, move) for move in before)
        z = z if math.isnan(primal_move) else 4 * primal_move  # A majoriser overstates ρ.
        ratio = LEVEL * math.sqrt(y / z) / self.values[index] if z else math.inf if y else 1.0
        return min(max(math.sqrt(ratio), 1 / 4), 4.0)


def _precedence(block: Block) -> int:
    """A penalty goes before a fit, and a loss with a kink before a square."""
    if not isinstance(block, RowBlock):
        return 3
    if block.is_constraint:
        return -1
    is_square = isinstance(block.function, Sum) and block.function.slope == math.inf
    return 0 if is_square else 1 + (block.target is None)
