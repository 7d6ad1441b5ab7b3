"""The penalty ρ of each block."""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.splitting.basis import inner
from lsqfront_server.engine.convex.splitting.blocks import DifferenceBlock, RowBlock
from lsqfront_server.engine.convex.splitting.form import Split
from lsqfront_server.engine.convex.splitting.proximal import Sum

LOW, HIGH = 0.12, 0.6
BALANCE, TILT = 1.0, 0.2


class Penalties:
    def __init__(self, split: Split, weights: Array, spread: float) -> None:
        self._blocks = blocks = split.blocks
        self._index = max(range(len(blocks)), key=lambda k: _rank(blocks[k]))
        self.lead = blocks[self._index]
        self._stiffness = np.array([block.rows.stiffness or 1.0 for block in blocks])
        size, step = self.lead.rows.basis.size, 0.2 * spread
        levels = np.array([b.weight * b.cost_at(step * b.rows.gain) for b in blocks])
        levels /= size * step * step
        firm = [weights[square.term] * square.rows.stiffness for square in split.squares]
        self._ceiling = 1e8 * min(level for level in (*levels, *firm, 1e290) if level > 0)
        lead = min(levels[self._index] or 1.0, self._ceiling)
        self.values = np.where(levels > 0, np.minimum(levels, lead), 0.1 * lead) / self._stiffness
        self._tilt, self._width = 1.0, 1.0
        self._samples: list[tuple[Array, Array]] | None = None

    def ramp(self, length: int) -> list[float]:
        return list(np.geomspace(LOW**self._width, (HIGH * length) ** self._width, length).tolist())

    def scale(self, ratio: float) -> None:
        self.values = self.values * ratio
        self._ceiling *= max(ratio, 1)
        if self._samples is not None:
            self._samples = [block.sample() for block in self._blocks]

    def adapt(self, primal: float, dual: float, has_risen: bool) -> None:
        samples, index, values = (
            [block.sample() for block in self._blocks],
            self._index,
            self.values,
        )
        if has_risen:
            self._width *= 0.7
        if primal > 0 and 0 < dual < math.inf and self._samples is not None:
            self._tilt *= min(max((BALANCE * primal / dual) ** TILT, 0.5), 2)
        z, y = (float(abs(each).sum(dtype=float)) for each in samples[index])
        lead = values[index]
        wanted = self._tilt * y / z if z else math.inf
        factors = np.full(len(values), min(max(wanted / lead, 1 / 8), 8.0))
        if self._samples is not None and len(values) > 1:
            moves = [
                [inner(move := now - then, move) for now, then in zip(*pair, strict=True)]
                for pair in zip(samples, self._samples, strict=True)
            ]
            with np.errstate(all="ignore"):
                ratios = np.sqrt(np.divide(*np.transpose(moves)[::-1])) / values
                ratios = np.nan_to_num(ratios / ratios[index], nan=1.0)
            factors *= np.sqrt(ratios.clip(1 / 16, 16))
        levels = np.minimum(values * factors * self._stiffness, self._ceiling)
        levels = levels.clip(1e-8 * levels[index], 1e3 * levels[index])
        self.values, self._samples = levels / self._stiffness, samples


def _rank(block: object) -> int:
    if isinstance(block, DifferenceBlock):
        return 3
    assert isinstance(block, RowBlock)
    if block.is_constraint:
        return -1
    function = block.function
    is_square = isinstance(function, Sum) and function.slope == math.inf
    return 0 if is_square else 1 + (block.target is None)
