"""Minimises a subproblem by Mehrotra's predictor-corrector (1992), over orthants and balls.

The path only has to show which limits hold; the polish then finds and checks the answer. Residuals
are updated from the steps and never formed again, so rounding in x sets no floor on the gap.

An elastic path instead minimises the t by which the limits would have to be loosened.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import cone_kernels as kernels
from lsqfront_server.engine.convex.cones import Cones
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess, Subproblem

MAX_STEPS = 120
"""Several times the 10 to 30 that the method usually takes."""
TO_BOUNDARY = 0.99
JAMMED, RAISE = 0.5, 100.0
"""A shorter step, while the limits are not yet met, shows multipliers that are far too small. They
are raised by this factor, as the first are: too large costs a step or two, too small dozens."""
JAMS_BEFORE_DOUBT = 4
FIRST_GAP, GAP_RATIO, LAST_GAP = 1e-7, 1e-3, 1e-30
"""Shares of the cost: where the first guess is made, the fall between guesses, and the end."""
ERRING = 1e-5
"""A step that adds this share of the terms' multipliers to the residual is not accurate."""
FEW_UNKNOWNS = 1000
"""With no more, it costs little to polish even a path that broke off early."""
PROXIMAL = 1e-7
"""On an elastic path the terms only keep the factor regular, at this share of the least weight."""


class Direction(NamedTuple):
    x: Array
    y: Array
    s: Array
    z: Array


class Path:
    def __init__(self, sub: Subproblem, newton: Newton, elastic: Array | None = None) -> None:
        """`elastic` has how far each limit gives for a unit of t."""
        newton.factor(sub.variance, sub)
        x, y = newton.solve(np.zeros(sub.program.size), sub.target[0])
        self.sub, self.newton, self.x = sub, newton, x
        program, self._is_term = sub.program, sub.is_term
        self._exact = np.flatnonzero(sub.variance == 0)
        self.cones = cones = Cones(sub)
        self._cones, self.heads, self.h = cones.arrays, cones.heads, cones.h
        image = program.product(x)
        self.y = np.where(sub.is_term, y, 0.0)
        self.cost = self._latest_cost()
        self._cost_at_zero = np.sum(sub.target[0, sub.is_term] ** 2 / sub.variance[sub.is_term])
        self._unmet = np.where(sub.variance == 0, sub.target[0] - image, 0.0)
        self.meets_equalities = np.abs(self._unmet).max() <= 1e-13 * np.abs(image).max()
        self._scaling = np.ones(self.h.size), np.ones(self._cones[3].size)
        self.gives, self.t = np.zeros(self.h.size), 0.0
        self.is_elastic = elastic is not None
        if elastic is not None:
            self.gives[self.heads], self.y[:] = elastic[cones.limits], 0.0
        self._start(kernels.recover(program.rows, self._cones, self._scaling, x, self.h, self.h)[0])
        kernels.set_multipliers(self._cones, self.z, self.y)
        self.f = -program.adjoint(self.y)
        self.remaining, self.length = 1.0, 1.0
        """The share of the first residuals that is left, and the latest step."""
        self.is_active = np.zeros(self.heads.size, bool)

    @property
    def gap(self) -> float:
        return dot(self.s, self.z)

    def guess(self) -> Guess:
        return Guess(self.x, self.y, self.cones.sides(self.is_active))

    def guesses(self, sturdier: Callable[[Newton], Newton]) -> Iterator[Guess | None]:
        """The face that the path points to, whenever that has steadied at a smaller gap.

        None, once, says that the limits may conflict. A factor that errs gives way to `sturdier`.
        """
        next_gap, waited, jams = FIRST_GAP, 0, 0
        for _ in range(MAX_STEPS):
            was_active, residual = self.is_active, np.abs(self.f).max()
            if not self.step():
                break
            if np.abs(self.f).max() > residual + ERRING * np.abs(self.y[self._is_term]).max(
                initial=0.0
            ):
                self.newton = sturdier(self.newton)
            is_outside = dot(self.z, np.abs(self._offset)) > self.gap / 10
            if self.length < JAMMED and (is_outside or self.remaining > 1e-6):
                if (jams := jams + 1) == JAMS_BEFORE_DOUBT:
                    yield None
                if self.gap < RAISE * self._latest_cost():
                    self._raise_multipliers()
            scale = max(cost := self._latest_cost(), LAST_GAP**0.5 * self._first_gap)
            if cost < 10 * self.gap:  # The data may be fitted exactly.
                scale = max(scale, FIRST_GAP * self._cost_at_zero)
            if self.gap <= next_gap * scale and self.remaining < 1e-6:
                changes, waited = np.count_nonzero(self.is_active != was_active), waited + 1
                if changes <= 1e-4 * np.count_nonzero(was_active) or waited > 5:
                    yield self.guess()
                    next_gap, waited = GAP_RATIO * self.gap / scale, 0
                    if next_gap < LAST_GAP:
                        return
        if jams < JAMS_BEFORE_DOUBT and self.remaining > 1e-12:
            yield None
        if self.x.size <= FEW_UNKNOWNS or self.gap <= FIRST_GAP**0.5 * self._latest_cost():
            yield self.guess()

    @np.errstate(all="ignore")
    def step(self) -> bool:
        """False if rounding leaves no step to take."""
        sub, cones, s, z = self.sub, self._cones, self.s, self.z
        sub.step(self.x)
        self._variance = variance = sub.variance.copy()
        kernels.scale(sub.program.rows, cones, s, z, self._scaling, variance)
        if not (variance >= 0).all():
            return False
        if self.is_elastic:
            softest = variance[(sub.variance == math.inf) & (variance < math.inf)].max()
            variance[self._is_term] *= softest / PROXIMAL
        self.newton.factor(variance, sub)
        by_t = None
        if self.is_elastic:
            by_t = self._solved(0 * self.f, 0 * self._unmet, self.gives, 0 * z)

        affine, _ = self._direction(-z, by_t)
        length, gap = self._longest(affine, 1.0), self.gap
        reached = 1 - length + length**2 * dot(affine.s, affine.z) / gap
        aim = min(max(reached, 0.0), 1.0) ** 3 * gap / self.heads.size
        q = kernels.corrector(cones, self._scaling, s, z, affine.s, affine.z, aim, length)
        way, dt = self._direction(q, by_t)
        length = self._longest(way, max(TO_BOUNDARY, 1 - max(reached, 1e-4)))
        if not (length > 1e-8 and np.isfinite(way.x).all() and np.isfinite(way.z).all()):
            return False
        self._advance(way, dt, length)
        return True

    def _advance(self, way: Direction, dt: float, length: float) -> None:
        program = self.sub.program
        for change in way:
            change *= length
        self.is_active = kernels.is_closing(self._cones, self.s, self.z, way.s, way.z)
        kernels.set_multipliers(self._cones, way.z, way.y)
        if self.is_elastic:
            way.y[self._is_term] = 0.0
        self.f -= program.adjoint(way.y)
        if self._exact.size:
            self._unmet[self._exact] -= program.product(way.x)[self._exact]
        for total, change in zip((self.x, self.y, self.s, self.z), way, strict=True):
            total += change
        self._offset *= 1 - length
        self.t += length * dt
        self.remaining, self.length = self.remaining * (1 - length), length

    def _direction(self, q: Array, by_t: Direction | None) -> tuple[Direction, float]:
        way = self._solved(self.f, self._unmet, self._offset, q)
        if by_t is None:
            return way, 0.0
        dt = (1 - dot(self.gives, self.z + way.z)) / dot(self.gives, by_t.z)
        return Direction(*(own + dt * other for own, other in zip(way, by_t, strict=True))), dt

    def _solved(self, f: Array, v: Array, offset: Array, q: Array) -> Direction:
        cones, scaling = self._cones, self._scaling
        kernels.set_targets(cones, scaling, self._variance, offset, q, v, np.empty(q.size))
        dx, dy = self.newton.solve(f, v)
        ds, dz = kernels.recover(self.sub.program.rows, cones, scaling, dx, offset, q)
        kernels.match_multipliers(cones, scaling, self._variance, dy, q, ds, dz)
        return Direction(dx, dy, ds, dz)

    def _longest(self, way: Direction, share: float) -> float:
        pairs = (self.s, way.s), (self.z, way.z)
        return 1 / max(*(kernels.shrinkage(self._cones, *pair) / share for pair in pairs), 1.0)

    def _latest_cost(self) -> float:
        y = self.y[self._is_term]
        return dot(y, y * self.sub.variance[self._is_term])

    def _raise_multipliers(self) -> None:
        change = np.zeros(self.y.size)
        kernels.set_multipliers(self._cones, (RAISE - 1) * self.z, change)
        self.z *= RAISE
        self.y += change
        self.f -= self.sub.program.adjoint(change)

    def _start(self, slack: Array) -> None:
        """Moves each limit's slacks inside by its own largest violation, with equal products."""
        if not (room := self.cones.room(slack)).size:
            raise Unsuited("there is no limit to search")
        size = max(np.abs(self.x).max(), self.sub.data_size) or 1.0
        self.s, self.z = slack.copy(), np.zeros(slack.size)
        if self.is_elastic:
            gives = self.gives[self.heads]
            self.t = float(2 * max((-room / gives).max(), 0.0) + 1e-12 * size / gives.max())
            self.s[self.heads] += self.t * gives
            slack, product = self.s, float(1 / np.sum(gives / (room + self.t * gives)))
        else:
            shifts, edges = np.empty(room.size), self.sub.program.families
            family = np.searchsorted(edges, self.cones.limits, "right")
            for own in (family == number for number in np.unique(family)):
                shifts[own] = max(-room[own].min(), np.median(np.abs(room[own])), 1e-9 * size)
            self.s[self.heads] += np.maximum(-room, 0.0) + shifts
            violation = np.sum(np.minimum(room, 0.0) ** 2)
            product = RAISE * max(self.cost, 1e-4 * violation, 1e-24 * size**2) / room.size
        self._offset = slack - self.s
        self.z[self.heads] = product / self.s[self.heads]
        self._first_gap = self.gap
