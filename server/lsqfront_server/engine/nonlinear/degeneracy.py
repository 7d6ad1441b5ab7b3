"""Tells what it means when the Jacobian has low rank where a descent has ended.

A smooth model has the same rank almost everywhere, its generic rank. So:

- if the rank is no higher elsewhere, the parameters are redundant, as in a*b*x;
- if any small move restores it, x is a singular point, such as 0 for a² + 1 or a zero amplitude;
- if only a large move does, the model has saturated: x is on a plateau, or far along a valley
  that leads to infinity. The slope there is lost in rounding, and proves nothing.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear import runaway
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.differences import Differenced
from lsqfront_server.engine.nonlinear.influence import Influence
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.setting import Setting
from lsqfront_server.engine.nonlinear.steps.linearised import Point, as_dense, column_norms
from lsqfront_server.engine.nonlinear.steps.svd import SvdSteps

_WEAK = 1e-2
"""A direction with a smaller singular value is lost if its undamped step is also this large,
relative to x. Along a valley to infinity that step never shrinks."""
_FAINT = 1e-7
"""An unknown has no effect if its whole size changes the residual by less than this share."""
_RESTORED = 20.0
"""A lost singular value is back once it has grown so many times; a mere move changes it less."""
_NEARBY = 0.3
"""A point is near x if no scaled column of the Jacobian differs by more."""
_CANCELLING = 3e-2
"""Terms that cancel to this share have outgrown the data, like merging peaks of opposite sign."""
_MOST_PROBED = 20
"""Bounds the evaluations spent on single unknowns; the weakest come first."""


class Kind(enum.Enum):
    REGULAR = enum.auto()
    REDUNDANT = enum.auto()
    SINGULAR = enum.auto()
    SATURATED = enum.auto()


class Degeneracy:
    """The directions that the Jacobian has lost at the end of a descent."""

    def __init__(self, setting: Setting, descent: Descent) -> None:
        self._setting, self._descent = setting, descent
        self._x, self._norms = x, norms = descent.x, descent.norms
        self._length = max(math.sqrt(descent.cost), 1e3 * descent.noise, 1e-150)
        self._resolution = descent.objective.residual.resolution
        self._rng = np.random.default_rng(0)
        self.sizes = np.where(x == 0, setting.typical(x), np.abs(x))
        """The scale of each unknown: its magnitude, unless it sits at a zero."""
        self.idle: list[int] = []
        """The unknowns that have an effect elsewhere, but none here."""
        self.involved: list[int] = []
        """The unknowns that the lost directions move."""
        self.lost, self._is_sloping = 0, False
        self.silent: list[int] = []
        """The unknowns without effect that are not at a zero, whether or not they are idle."""
        effects = norms * np.maximum(self.sizes, 1e-3 * setting.typical(x)) / self._length
        is_faint = (effects <= _FAINT) & ~setting.is_fixed
        is_sampled = setting.options.linearisation == "sampled"
        if x.size <= SMALL and descent.stepper.can_decompose() and not is_sampled:
            if self._find_lost():
                self._resolution = max(self._resolution, self._jacobian_noise())
                self._probe(
                    (norms * self.sizes <= _WEAK * self._length) & ~setting.is_fixed, effects
                )
                self._find_lost()
        else:
            # Singular values would cost more than the fit, or be those of the samples' noise.
            self._probe(is_faint, effects, _MOST_PROBED // 2)
            if self.idle:
                self.involved = np.flatnonzero(is_faint).tolist()
                self.lost = len(self.involved)

    @cached_property
    def kind(self) -> Kind:
        """REDUNDANT may yet be overturned by `is_restored_at` other points."""
        if not self.lost:
            return Kind.REGULAR
        if self.idle or (len(self.silent) == self._x.size and not self._restored_nearby):
            return Kind.SATURATED
        if self._restored_nearby:
            is_generic = self._restored_nearby >= min(self.lost, self._restored_afar)
            return Kind.SINGULAR if is_generic and not self._is_cancelling else Kind.SATURATED
        return Kind.SATURATED if self._is_sloping or self._restored_afar else Kind.REDUNDANT

    @property
    def is_suspect(self) -> bool:
        """Whether a point that passes for redundant or singular is worth a search for restarts."""
        if self.silent or self.kind is Kind.SINGULAR:
            # Whole parts of the model have vanished or merged.
            return bool(self.silent) or self.lost > 1
        sizes = self.sizes[self.involved]
        decades = np.abs(np.log10(sizes / self._setting.first_sizes[self.involved]))
        # A spike or a step that passes through single samples acts on too few residuals.
        columns = as_dense(self._descent.jacobian[:, self.involved]) / self._scale[self.involved]
        rows = np.sum(np.abs(columns).max(axis=1) > _WEAK * np.abs(columns).max())
        return bool(decades.max() > 3 or self._is_cancelling or rows < min(columns.shape))

    @property
    def _is_cancelling(self) -> bool:
        return runaway.cancellation(self._descent) < _CANCELLING

    def is_restored_at(self, points: Iterable[Array]) -> bool:
        return any(self._restored_at(point) for point in points)

    @cached_property
    def nearby(self) -> list[tuple[Array, int]]:
        """A point on either side of x, and how many lost directions are back there."""
        setting, objective, x = self._setting, self._descent.objective, self._x
        shares = self._rng.uniform(0.3, 1, x.size) * self._rng.choice([-1, 1], x.size)
        here, found = self._descent.jacobian, []
        for move in shares * self.sizes, -shares * self.sizes:
            share = 0.3
            # Only a kink is still not near after this many.
            for _ in range(12):
                point = setting.beside(x, share * move)
                setting.values(objective, point)
                there = objective.jacobian(point)
                distance = (column_norms(there - here) / self._scale).max()
                if distance <= _NEARBY:
                    break
                share *= max(0.1, 0.7 * _NEARBY / distance)
            is_finite = np.isfinite(column_norms(there)).all()
            if not (count := is_finite and self._restored(there, self._scale, self._resolution)):
                return []
            found.append((point, int(count)))
        return found

    @property
    def _restored_nearby(self) -> int:
        return min((count for _, count in self.nearby), default=0)

    @cached_property
    def _restored_afar(self) -> int:
        most = 0
        for point in self._far_points():
            most = max(most, self._restored_at(point))
            if most > self._restored_nearby or most == self.lost:
                break
        return most

    def _far_points(self) -> Iterator[Array]:
        """The start; then x with the involved unknowns rescaled; then all drawn towards 1."""
        setting, x = self._setting, self._x
        yield setting.start
        is_involved = np.isin(np.arange(x.size), self.involved)
        for power, is_moved in (1, is_involved), (0.5, True), (0, True):
            factors = 10 ** self._rng.uniform(-1, 1, x.size)
            for factor in factors, 1 / factors:
                moved = np.copysign(factor * self.sizes**power, x)
                yield setting.nearest(np.where(is_moved, moved, x))

    def _restored_at(self, point: Array) -> int:
        objective = self._setting.new_objective()
        # Forward differences are cheap, but their error can pass for rank.
        count = self._restored_for(objective, point)
        if count and objective.residual.sharpen():
            count = self._restored_for(objective, point)
        return count

    def _restored_for(self, objective: Objective, point: Array) -> int:
        length = norm(self._setting.values(objective, point))
        if not math.isfinite(length):
            return 0
        jacobian = objective.jacobian(point)
        norms = column_norms(jacobian)
        if not np.isfinite(norms).all():
            return 0
        sizes = np.where(point == 0, self.sizes, np.abs(point))
        scale = np.maximum(norms, max(_WEAK * length, 1e-150) / sizes)
        return self._restored(jacobian, scale, math.sqrt(self._resolution))

    def _restored(self, jacobian: Matrix, scale: Array, floor: float) -> int:
        values = self._spectrum(jacobian, scale)[0][-self.lost :]
        return int(np.sum(values > np.maximum(floor, _RESTORED * self._values[-self.lost :])))

    def _jacobian_noise(self) -> float:
        """Differences magnify any roughness of the residual; a tiny move shows how much."""
        setting, objective = self._setting, self._descent.objective
        if not isinstance(objective.residual, Differenced):
            return 0.0
        point = setting.domain.clip(self._x * (1 - 1e3 * objective.residual.precision))
        setting.values(objective, point)
        changes = column_norms(objective.jacobian(point) - self._descent.jacobian) / self._scale
        return min(_WEAK, 10 * norm(np.nan_to_num(changes)))

    def _probe(self, is_weak: Array, effects: Array, most: int = _MOST_PROBED) -> None:
        weak = np.flatnonzero(is_weak)
        weak = weak[np.argsort(effects[weak], kind="stable")]
        # Each named parameter has a turn, however many entries the others have.
        blocks = self._descent.objective.problem.blocks.values()
        owners = np.searchsorted([block.span.stop for block in blocks], weak, side="right")
        firsts = weak[np.unique(owners, return_index=True)[1]]
        chosen = [*firsts.tolist(), *weak[-2:].tolist(), *weak[:most].tolist()]
        for index in list(dict.fromkeys(chosen))[:most]:
            influence = Influence(self._setting, self._descent, index, self._length)
            if size := influence.scale_at_zero():
                self.sizes[index] = size
            elif effects[index] <= _FAINT:
                self.silent.append(index)
                if influence.is_felt_elsewhere():
                    self.idle.append(index)

    def _find_lost(self) -> int:
        descent = self._descent
        # Unit columns, except where an unknown's whole effect is smaller than the residual.
        self._scale = scale = np.maximum(self._norms, self._length / self.sizes)
        self._held = self._setting.held(descent) if self._setting.domain.bounds else None
        self._values, slopes, directions, basis = self._spectrum(descent.jacobian, scale)
        values = self._values[: slopes.size]
        steps = np.abs(slopes / values**2) * np.abs(directions / (scale * self.sizes)).max(axis=1)
        is_lost = (values <= self._resolution) | (values <= _WEAK) & (steps > _WEAK)
        rank = int(np.argmax(is_lost)) if is_lost.any() else values.size
        self.lost = self._values.size - rank
        # Redundancy leaves the cost level, to within the errors of the residual and Jacobian.
        level = 10 * self._resolution * self._length + 100 * descent.noise
        self._is_sloping = bool((np.abs(slopes[rank:]) > level).any())
        if self.lost:
            room = 1.0 if basis is None else np.sum(basis**2, axis=1)
            shares = np.sqrt(np.maximum(room - np.sum(directions[:rank] ** 2, axis=0), 0))
            moves = np.where(shares > 1e-6, shares / (scale * self.sizes), 0)
            order = np.argsort(-moves, kind="stable")
            self.involved = order[moves[order] > 1e-3 * moves.max()].tolist()
        return self.lost

    def _spectrum(self, jacobian: Matrix, scale: Array) -> tuple[Array, Array, Array, Array | None]:
        """A falling `Spectrum`, with singular values for squares and 0 for those dropped."""
        point = Point(self._x, self._descent.values, jacobian, scale)
        squares, slopes, directions, basis = SvdSteps(point, self._setting.domain).decompose(
            self._held
        )
        order = np.argsort(-squares)
        values = np.zeros(scale.size if basis is None else basis.shape[1])
        values[: order.size] = np.sqrt(squares[order])
        return values, slopes[order], directions[order], basis
