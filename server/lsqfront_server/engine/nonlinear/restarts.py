"""New starts for a fit that has saturated, found as a person would find them.

Each nonlinear parameter is tried at many magnitudes. At each, the parameters that enter linearly
are solved for (variable projection; Golub and Pereyra, 1973), so that a good shape is not hidden
by a poor amplitude.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.nonlinear.setting import Setting
from lsqfront_server.engine.nonlinear.steps.linearised import column_norms

_FACTORS = 10.0 ** np.arange(-4, 4.5, 0.5)
"""For a value that is wrong by a few decades."""
_MAGNITUDES = 10.0 ** np.arange(-6, 7)
"""For a value that says nothing, such as one that has run away."""
_MOST_SCANNED = 8
"""Each parameter scanned takes about 50 projections."""
_MOST_SEPARATED = 40
"""Finding and solving for linear parameters takes evaluations in step with their number."""
_DRAWS = 150
"""Points that move all nonlinear parameters at once, where no single one is to blame."""
_KEPT = 3
"""Starts offered from each search; the lowest cost does not always descend the furthest."""


class Restarts:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._objective = setting, setting.unsampled
        self._rng = np.random.default_rng(0)
        self._lengths: list[float] = []
        """Of the points offered so far. Another of the same cost is on the same plateau."""
        self._has_scanned_start = False
        is_few = setting.start.size <= _MOST_SEPARATED
        self._free: list[int] = np.flatnonzero(~setting.is_fixed).tolist() if is_few else []

    def around(
        self, x: Array, length: float, involved: list[int], is_thorough: bool
    ) -> Iterator[Array]:
        """Starts to try in turn, for a descent that ended at x. Each search waits until needed.

        Only the `involved` unknowns are moved, unless the search `is_thorough`.
        """
        setting = self._setting
        self._lengths.append(length)
        suspects = dict.fromkeys(involved + (self._free if is_thorough else []))
        nonlinear = [k for k in suspects if k not in self._linear]
        scanned = nonlinear[: _MOST_SCANNED if is_thorough else _MOST_SCANNED // 2]
        bases = [x]
        # The descent may have spoilt sound parameters to make up for one on a plateau.
        if not self._has_scanned_start and (is_thorough or (x != setting.start)[scanned].any()):
            bases, self._has_scanned_start = [setting.start, x], True
        for base in bases:
            lines = [self._line(base, [k], self._values(base, k)[:, None]) for k in scanned]
            if len(nonlinear) > 1:
                lines.append(self._line(base, nonlinear, np.outer(_FACTORS, base[nonlinear])))
            yield from self._best(itertools.chain(*lines))
        if len(scanned) > 1:
            pools = [np.append(self._values(setting.start, k), self._values(x, k)) for k in scanned]
            draws = np.column_stack([self._rng.choice(pool, _DRAWS) for pool in pools])
            # Half the draws keep the parts of the model that still work.
            is_sound = ~np.isin(scanned, involved)
            if not is_sound.all():
                draws[::2, is_sound] = x[scanned][is_sound]
            yield from self._best(self._line(x, scanned, draws))

    def _best(self, candidates: Iterable[tuple[float, Array]]) -> Iterator[Array]:
        offered = 0
        for length, point in sorted(candidates, key=lambda candidate: candidate[0]):
            if offered < _KEPT and self._is_new(length):
                offered += 1
                self._lengths.append(length)
                yield point

    def _is_new(self, length: float) -> bool:
        return length < math.inf and all(abs(length - old) > 1e-5 * old for old in self._lengths)

    def _line(self, base: Array, indices: list[int], rows: Array) -> list[tuple[float, Array]]:
        """The base with each row of values in turn, where that is lower than its neighbours."""
        found = []
        for row in rows:
            point = base.copy()
            point[indices] = row
            point[self._linear] = 0.0
            point = self._setting.nearest(self._projected(self._setting.domain.clip(point)))
            if self._is_new(length := norm(self._setting.values(self._objective, point))):
                found.append((length, point))
        lengths = [math.inf, *(length for length, _ in found), math.inf]
        return [each for k, each in enumerate(found) if each[0] <= min(lengths[k : k + 3])]

    def _values(self, base: Array, index: int) -> Array:
        value, problem = base[index], self._objective.problem
        parts = [value * _FACTORS, -value * _FACTORS[::4], _MAGNITUDES, -_MAGNITUDES[::2]]
        parts.append(self._data_quantiles)
        if problem.bounds is not None or problem.region is not None:
            low, high = problem.search_box()
            parts.append(np.linspace(low[index], high[index], 7))
        values = np.concatenate(parts)
        if (bounds := self._setting.domain.bounds) is not None:
            values = np.clip(values, bounds[0][index], bounds[1][index])
        return np.unique(values)

    @cached_property
    def _data_quantiles(self) -> Array:
        """Places within the first few data arrays, where a peak or a step could lie."""
        data = self._objective.problem.data.values()
        arrays = [a for a in data if isinstance(a, np.ndarray) and a.dtype.kind in "fi" and a.size]
        places = np.ravel([np.quantile(a, [0.1, 0.3, 0.5, 0.7, 0.9]) for a in arrays[:3]])
        return np.asarray(places[np.isfinite(places)])

    def _projected(self, x: Array) -> Array:
        """x, whose linear parameters are near 0, with those at their least-squares values."""
        if not self._linear:
            return x
        x = x.copy()
        values = self._plain(x)
        moves = self._moves(x)[self._linear]
        columns = np.column_stack(
            [self._plain(x + move) - values for move in self._along(self._linear, moves)]
        )
        norms = column_norms(columns)
        if not np.isfinite([*norms, norm(values)]).all():
            return x
        # A column lost in rounding would only lead to another plateau.
        scale = np.where(norms > 1e4 * EPS * norm(values), norms, np.inf)
        x[self._linear] += moves / scale * np.linalg.lstsq(columns / scale, -values, rcond=1e-6)[0]
        return x

    @cached_property
    def _linear(self) -> list[int]:
        """Parameters in which the residual is jointly affine, judged where each has an effect."""
        setting, start = self._setting, self._setting.start
        linear: list[int] = []
        unknown = self._free
        for attempt in range(24):
            if not unknown:
                break
            # About the start and about 1 by turns, since either may be on a plateau.
            sizes = setting.first_sizes ** (attempt % 2)
            x = setting.domain.clip(sizes * 10 ** self._rng.uniform(-3, 3, start.size))
            values, moves = self._plain(x), self._moves(x) / 2
            if not np.isfinite(values).all():
                continue
            for index, move in zip(unknown, self._along(unknown, moves[unknown]), strict=True):
                first = self._plain(x + move) - values
                if norm(first) <= 1e-6 * norm(values):
                    continue
                unknown = [k for k in unknown if k != index]
                moved = x + move + sum(self._along(linear, moves[linear]))
                second = self._plain(moved + move) - (there := self._plain(moved))
                if norm(second - first) <= 1e-6 * norm(first) + 10 * EPS * norm(there) < math.inf:
                    linear.append(index)
        return linear

    def _moves(self, x: Array) -> Array:
        """Long, so that the change stands out of rounding, and towards the further bound."""
        length = 1e3 * np.maximum(self._setting.typical(x), 1.0)
        up, down = (self._setting.domain.clip(x + move) - x for move in (length, -length))
        return np.where(up >= -down, up, down)

    def _along(self, indices: list[int], moves: Array) -> Array:
        return np.asarray(np.eye(self._setting.start.size)[indices] * moves[:, None])

    def _plain(self, x: Array) -> Array:
        """A robust loss would hide which parameters are linear."""
        self._setting.budget.require_time()
        return self._objective.values(self._setting.domain.clip(x), is_robust=False)
