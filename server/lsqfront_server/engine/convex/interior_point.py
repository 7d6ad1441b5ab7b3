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
    """Each row of `gives` has how far the cones give for a unit of one t, which has a price."""

    y: Array

    def __init__(self, sub: Subproblem, newton: Newton, elastic: Array | None = None) -> None:
        """`elastic` has how far each limit gives for a unit of t."""
        self.sub, self.newton = sub, newton
        self.x = x = self._first_x()
        program, self._is_term = sub.program, sub.is_term
        self._exact = np.flatnonzero(sub.variance == 0)
        self.cones = cones = Cones(sub)
        self._cones, self.heads, self.h = cones.arrays, cones.heads, cones.h
        image = program.product(x)
        self.y = np.where(sub.is_term, self.y, 0.0)
        self._cost_at_zero = np.sum(sub.target[0, sub.is_term] ** 2 / sub.variance[sub.is_term])
        self._unmet = np.where(sub.variance == 0, sub.target[0] - image, 0.0)
        self.meets_equalities = np.abs(self._unmet).max() <= 1e-13 * np.abs(image).max()
        self._scaling = np.ones(self.h.size), np.ones(self._cones[3].size)
        self.is_elastic = elastic is not None
        self.gives = np.zeros((int(self.is_elastic), self.h.size))
        self.prices, self.t = np.ones(len(self.gives)), np.zeros(len(self.gives))
        if elastic is not None:
            self.gives[0, self.heads], self.y[:] = elastic[cones.limits], 0.0
        slack = kernels.recover(program.rows, self._cones, self._scaling, x, self.h, self.h)[0]
        self.s, self.z = slack.copy(), np.zeros(slack.size)
        self._start(slack)
        self._offset, self.first_gap = slack - self.s, self.gap
        kernels.set_multipliers(self._cones, self.z, self.y)
        self.f = -program.adjoint(self.y)
        self.remaining, self.length, self.jams = 1.0, 1.0, 0
        """The share of the first residuals that is left, the latest step, and the short ones."""
        self.is_active = np.zeros(self.heads.size, bool)

    @property
    def gap(self) -> float:
        return dot(self.s, self.z)

    def guess(self) -> Guess:
        return Guess(self.x, self.y, self.cones.sides(self.is_active))

    def steps(self, sturdier: Callable[[Newton], Newton]) -> Iterator[bool]:
        """Says after each whether the limits now seem to conflict, which it does once at most.

        A factor that errs gives way to `sturdier`.
        """
        for _ in range(MAX_STEPS):
            residual, jams = np.abs(self.f).max(), self.jams
            if not self.step():
                return
            largest = np.abs(self.y[self.sub.has_cost]).max(initial=0.0)
            if np.abs(self.f).max() > residual + ERRING * largest:
                self.newton = sturdier(self.newton)
            if self.length < JAMMED and self._is_outside():
                self.jams += 1
                self._raise_multipliers()
            yield jams < self.jams == JAMS_BEFORE_DOUBT

    def guesses(self, sturdier: Callable[[Newton], Newton]) -> Iterator[Guess | None]:
        """The face that the path points to, whenever that has steadied at a smaller gap.

        None, once, says that the limits may conflict.
        """
        next_gap, waited, was_active = FIRST_GAP, 0, self.is_active
        for is_in_doubt in self.steps(sturdier):
            if is_in_doubt:
                yield None
            scale = max(cost := self._latest_cost(), LAST_GAP**0.5 * self.first_gap)
            if cost < 10 * self.gap:  # The data may be fitted exactly.
                scale = max(scale, FIRST_GAP * self._cost_at_zero)
            if self.gap <= next_gap * scale and self.remaining < 1e-6:
                changes, waited = np.count_nonzero(self.is_active != was_active), waited + 1
                if changes <= 1e-4 * np.count_nonzero(was_active) or waited > 5:
                    yield self.guess()
                    next_gap, waited = GAP_RATIO * self.gap / scale, 0
                    if next_gap < LAST_GAP:
                        return
            was_active = self.is_active
        if self.jams < JAMS_BEFORE_DOUBT and self.remaining > 1e-12:
            yield None
        if self.x.size <= FEW_UNKNOWNS or self.gap <= FIRST_GAP**0.5 * self._latest_cost():
            yield self.guess()

    @np.errstate(all="ignore")
    def step(self) -> bool:
        """False if rounding leaves no step to take."""
        sub, cones, s, z = self.sub, self._cones, self.s, self.z
        sub.step(self.x)
        self.variance = variance = sub.variance.copy()
        kernels.scale(sub.program.rows, cones, s, z, self._scaling, variance)
        if np.isnan(variance).any():
            return False
        if self.is_elastic:
            own = variance[sub.program.linear.start : sub.program.radial.start]
            softest = own.max(initial=0.0, where=own < math.inf)
            variance[self._is_term] *= softest / PROXIMAL
        self.newton.factor(variance, sub)
        by_t = [self._solved(0 * self.f, 0 * self._unmet, gives, 0 * z) for gives in self.gives]

        affine, _ = self._direction(-z, by_t)
        length, gap = self._longest(affine, 1.0), self.gap
        reached = 1 - length + length**2 * dot(affine.s, affine.z) / gap
        aims = gap * self._aims(min(max(reached, 0.0), 1.0))
        q = kernels.corrector(cones, self._scaling, s, z, affine.s, affine.z, aims, length)
        way, dt = self._direction(q, by_t)
        length = self._longest(way, max(TO_BOUNDARY, 1 - max(reached, 1e-4)))
        if not (length > 1e-8 and np.isfinite(way.x).all() and np.isfinite(way.z).all()):
            return False
        self._advance(way, dt, length)
        return True

    def _advance(self, way: Direction, dt: Array, length: float) -> None:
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

    def _direction(self, q: Array, by_t: list[Direction]) -> tuple[Direction, Array]:
        way = self._solved(self.f, self._unmet, self._offset, q)
        if not by_t:
            return way, self.t
        slopes = np.array([[dot(gives, other.z) for other in by_t] for gives in self.gives])
        unpaid = self.prices - [dot(gives, self.z + way.z) for gives in self.gives]
        dt = np.linalg.solve(slopes, unpaid) if slopes.diagonal().all() else math.nan * unpaid
        for share, other in zip(dt, by_t, strict=True):
            for own, change in zip(way, other, strict=True):
                own += share * change
        return way, dt

    def _solved(self, f: Array, v: Array, offset: Array, q: Array) -> Direction:
        cones, scaling = self._cones, self._scaling
        kernels.set_targets(cones, scaling, self.variance, offset, q, v, np.empty(q.size))
        dx, dy = self.newton.solve(f, v)
        ds, dz = kernels.recover(self.sub.program.rows, cones, scaling, dx, offset, q)
        kernels.match_multipliers(cones, scaling, self.variance, dy, q, ds, dz)
        return Direction(dx, dy, ds, dz)

    def _longest(self, way: Direction, share: float) -> float:
        pairs = (self.s, way.s), (self.z, way.z)
        return 1 / max(*(kernels.shrinkage(self._cones, *pair) / share for pair in pairs), 1.0)

    def _latest_cost(self) -> float:
        y = self.y[self._is_term]
        return dot(y, y * self.sub.variance[self._is_term])

    def _aims(self, reached: float) -> Array:
        """Each cone's share of the gap, after a predictor that would leave this share of it."""
        return np.full(self.heads.size, reached**3 / self.heads.size)

    def _is_outside(self) -> bool:
        return self.remaining > 1e-6 or dot(self.z, np.abs(self._offset)) > self.gap / 10

    def _raise_multipliers(self) -> None:
        if not self.gap < RAISE * self._latest_cost():
            return
        change, rise = np.zeros(self.y.size), (RAISE - 1) * self.z
        kernels.set_multipliers(self._cones, rise, change)
        self.z += rise
        self.y += change
        self.f -= self.sub.program.adjoint(change)

    def _first_x(self) -> Array:
        """It also sets y."""
        self.newton.factor(self.sub.variance, self.sub)
        x, self.y = self.newton.solve(np.zeros(self.sub.program.size), self.sub.target[0])
        return x

    @property
    def _size(self) -> float:
        return float(max(np.abs(self.x).max(), self.sub.data_size)) or 1.0

    def _start(self, slack: Array) -> None:
        """Sets s and z, with equal products. It adds to the slack what the t give."""
        if not (room := self.cones.room(slack)).size:
            raise Unsuited("there is no limit to search")
        if self.is_elastic:
            gives = self.gives[0, self.heads]
            self.t[0] = 2 * max((-room / gives).max(), 0.0) + 1e-12 * self._size / gives.max()
            self.s[self.heads] += self.t * gives
            slack[:], product = self.s, float(1 / np.sum(gives / (room + self.t * gives)))
        else:
            product = self._move_inside(room, np.arange(room.size)) / room.size
        self.z[self.heads] = product / self.s[self.heads]

    def _move_inside(self, room: Array, chosen: Array) -> float:
        """Shifts these cones' slacks by each limit's own largest violation. Returns a first gap."""
        room, size = room[chosen], self._size
        shifts, edges = np.empty(room.size), self.sub.program.families
        family = np.searchsorted(edges, self.cones.limits[chosen], "right")
        for own in (family == number for number in np.unique(family)):
            shifts[own] = max(-room[own].min(), np.median(np.abs(room[own])), 1e-9 * size)
        self.s[self.heads[chosen]] += np.maximum(-room, 0.0) + shifts
        violation = np.sum(np.minimum(room, 0.0) ** 2)
        return float(RAISE * max(self._latest_cost(), 1e-4 * violation, 1e-24 * size**2))
