"""The minimiser with some limits held as equalities, refined in extended precision."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import face_kernels, row_kernels
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess, Subproblem
from lsqfront_server.engine.linalg.refinement import Progress

CONVERGED, PARTS_CONVERGED = 1e-12, 1e-8
"""Relative steps that end refinement: in x and y, and in the y of each term and constraint."""
FLOOR, STALLED_FLOOR = 1e-26, 1e-20
"""Relative steps that are the rounding of extended precision, and that may be so if they stall."""
ROUNDING = 1e-12
"""A relative residual or margin that the rounding of the data could have caused."""
MET = 1e-11
"""An exact row's residual, beside its own size, that refinement and that rounding can leave."""
NULL = 1e-14
"""A vector whose image is this much shorter is a null vector of the rows as they were meant."""
STRAINED = 1e3
"""A ratio of multipliers that makes a check for conflicts worth its few steps."""
MAX_STEPS = 14
"""A factor that needs more is slower than a sturdier one."""


class Unresolved(Unsuited):
    """Refinement with this factor does not converge."""


class Face:
    """x and y are extended. `moved` is the relative change in x since the sides were last set.

    Where the limits that hold are dependent, their multipliers are not unique, and rounding sends
    them anywhere. `damping`, a variance for those rows in the factor alone, keeps them in place.
    """

    def __init__(self, sub: Subproblem, newton: Newton, guess: Guess, damping: float = 0.0) -> None:
        self.sub, self.newton, self._program, self._damping = sub, newton, sub.program, damping
        self.x, self.y = np.zeros((2, guess.x.size)), np.zeros((2, guess.y.size))
        self.x[0], self.y[0], self.sides = guess.x, guess.y, guess.sides.copy()
        self._variance, self._target = sub.variance.copy(), sub.target.copy()
        self._limits = (
            *(sub.program.linear.start, sub.lower, sub.upper),
            *(sub.program.groups, sub.radius, sub.target),
        )
        self._whole = np.array([0, guess.x.size])
        self.moved = self.error = math.inf
        self._is_factor_spent = False
        self._hold()

    @property
    def is_curved(self) -> bool:
        return bool(self.sub.radius.size and self.sides[self.sub.lower.size :].any())

    @property
    def is_strained(self) -> bool:
        """Whether the multipliers of the limits dwarf the terms', as they do near a conflict."""
        terms = self._y_peaks[1][: len(self._program.model.terms)]
        return self.y_size > STRAINED * max(terms, default=0.0) > 0

    def is_adrift(self, guess: Guess) -> bool:
        """Whether the multipliers move far more than x does, from a guess that was near."""
        self.step()
        change = np.abs(self.y[0] - guess.y)[self._program.linear].max(initial=0.0)
        return bool(change > self.moved * self.y_size and (self.wrong() & (self.sides != 0)).any())

    def guess(self) -> Guess:
        y = self.y[0].copy()
        if self.sub.radius.size:
            face_kernels.gather_radial(self._program.rows, self._program.groups, y)
        return Guess(self.x[0].copy(), y, self.sides.copy())

    def pivot(self, is_changed: Array) -> None:
        """Frees or holds the marked limits, and linearises the balls afresh."""
        self.sides = np.where(is_changed, self._nearer * (self.sides == 0), self.sides)
        if self.sub.radius.size:
            face_kernels.gather_radial(self._program.rows, self._program.groups, self.y[0])
        self._hold()

    def is_stable_under(self, wrong: Array) -> bool:
        """Whether x stays put if these barely violated limits hold too. It ends as it began."""
        before = self.x.copy(), self.y.copy(), self.sides
        self.pivot(wrong)
        self.step()
        self.step()
        is_stable = self.moved <= CONVERGED and (
            self._y_step <= CONVERGED * self.y_size or 0 < self._drift() <= ROUNDING
        )
        self.x, self.y, self.sides = before
        self._hold()
        return is_stable

    def step(self) -> None:
        """One step of refinement."""
        current().check()
        program = self._program
        f, v = row_kernels.residuals(
            program.exact_rows, self._variance, self._target, self.x, self.y
        )
        if self._forgiven:
            f, v = f - self._forgiven[0], v - self._forgiven[1]
        dx, dy = self.newton.solve(f, v)
        self._latest = f, v, dx, dy
        self._x_step, self.x_size = row_kernels.advance(self.x, dx, self._whole)[:, 0].tolist()
        self._y_peaks = row_kernels.advance(self.y, dy, program.edges).tolist()
        self._y_step, self.y_size = map(max, self._y_peaks)
        if not self._x_step + self._y_step < math.inf:
            raise Unresolved("its factor overflows")
        self._unit = self.sub.data_size or self.x_size or 1.0
        self.error = row_kernels.relative_change(
            dx, self.x[0], program.relative_scales, program.blocks, self._unit
        )
        self.moved += self.error
        self.x_size = max(self.x_size, self._unit)

    def wrong(self, x_noise: float = 0.0, y_noise: float = 0.0) -> Array:
        """Marks the limits that are violated, or have a negative multiplier, beyond the noise."""
        noise = x_noise or STALLED_FLOOR * self.x_size, y_noise or STALLED_FLOOR * self.y_size
        self.margins, self._nearer, wrong, self._is_clear = face_kernels.margins(
            self._program.exact_rows, self._limits, self.sides, self.x, self.y, noise
        )
        return np.asarray(wrong)

    def refine(self, is_exhaustive: bool = False) -> Array | None:
        """Steps until some limits are clearly wrong, or the rest are clearly right; marks those.

        None says that the limits which are held conflict, and no multiplier shows which to free.
        """
        progress = Progress(MAX_STEPS, reduction=100, window=2)
        x_size, y_size = self.x_size, max(self.y_size, EPS * self.x_size)
        while True:
            progress.record(size := max(self._x_step / x_size, self._y_step / y_size))
            least = max(self._x_step, self._y_step) / max(self.x_size, self.y_size)
            is_floor = self._x_step / x_size <= FLOOR and least <= FLOOR * EPS**0.25
            is_floor |= progress.is_stalled and max(self._x_step / x_size, least) <= STALLED_FLOOR
            is_shrinking = len(progress.sizes) > 1 and size < progress.sizes[-2] / 4
            if is_floor or is_shrinking or size <= CONVERGED:
                y_noise = max(self._y_step, FLOOR * self.y_size, EPS**2 * self.x_size)
                wrong = self.wrong(10 * max(self._x_step, FLOOR * self.x_size), 10 * y_noise)
                if is_floor or wrong.any() or (not is_exhaustive and self._is_converged(size)):
                    return wrong
            if progress.is_over:
                if self._forgiven or not (drift := self._drift()):
                    raise Unresolved("its refinement stalls")
                if drift > ROUNDING:
                    return wrong if (wrong := self.wrong()).any() else None
                progress = Progress(MAX_STEPS, reduction=100, window=2)
            self.step()

    def exhaust(self) -> None:
        """Refines x as far as it will go, for a minimisation that builds on it."""
        if self._is_factor_spent:
            self._factor(self._variance)
        with suppress(Unresolved):
            self.refine(is_exhaustive=True)

    def is_rounding(self, wrong: Array) -> bool:
        """Whether the rounding of the data could explain all of these."""
        sizes = np.where(self.sides[wrong], max(self.y_size, self.x_size), self.x_size)
        return bool((self.margins[wrong] >= -ROUNDING * sizes).all())

    @property
    def is_strict(self) -> Array:
        """Marks the limits that hold at every minimiser, since their multipliers are positive."""
        return np.asarray(
            (self.sides != 0) & (self.margins > ROUNDING * max(self.y_size, self.x_size))
        )

    def is_met(self) -> bool:
        """Whether the exact rows hold. Steps look small beside the multipliers of a conflict."""
        if self.y_size <= STRAINED * self.x_size:
            return True
        program, is_exact = self._program, self._variance == 0
        v = row_kernels.residuals(program.exact_rows, self._variance, self._target, self.x, self.y)[
            1
        ]
        v -= self._forgiven[1] if self._forgiven else 0.0
        sizes = program.magnitudes(self.x[0]) + np.abs(self._target[0])
        return bool((np.abs(v) <= MET * sizes + EPS * self.x_size)[is_exact].all())

    def is_only_minimiser(self) -> bool:
        """A random error must die out under refinement, or else become a null vector."""
        if self.newton.sees_all(self.sub):
            return True
        program, variance = self._program, self._variance.copy()
        if (is_weak := (self.sides != 0) & ~self.is_strict).any():
            linear, balls = np.split(is_weak, [self.sub.lower.size])
            variance[program.linear][linear] = variance[program.radial][balls] = math.inf
            variance[program.spherical][np.repeat(balls, np.diff(program.groups))] = math.inf
            self._factor(variance)
            self._is_factor_spent = True
        x, y, zero = np.zeros_like(self.x), np.zeros_like(self.y), np.zeros_like(self.y)
        x[0] = np.random.default_rng(0).standard_normal(program.size)
        progress = Progress(MAX_STEPS, reduction=100, window=2)
        while not (progress.sizes and progress.is_over):
            current().check()
            dx, dy = self.newton.solve(
                *row_kernels.residuals(program.exact_rows, variance, zero, x, y)
            )
            row_kernels.advance(x, dx, self._whole)
            row_kernels.advance(y, dy, program.edges)
            if (length := norm(x[0])) < 1e-6:
                return True
            progress.record(norm(program.product(x[0])[variance < math.inf]))
            if progress.sizes[-1] <= NULL * length:
                return False
        raise Unresolved("its factor misses a weak direction")

    def _hold(self) -> None:
        sub, state = self.sub, (self.x, self.y, self._variance, self._target)
        curvature = sub.curvature if sub.radius.size else sub.radius
        face_kernels.impose(self._program.exact_rows, self._limits, self.sides, curvature, *state)
        self._factor(self._variance)
        self._forgiven: tuple[Array, Array] | None = None
        self.moved = 0.0
        self.step()

    def _factor(self, variance: Array) -> None:
        if self._damping:
            variance = variance.copy()
            limits = variance[self._program.linear.start :]
            limits[limits == 0] = self._damping
        self.newton.factor(variance, self.sub)

    def _is_converged(self, size: float) -> bool:
        return (
            max(size, self.error) <= CONVERGED
            and all(step <= PARTS_CONVERGED * own for step, own in zip(*self._y_peaks, strict=True))
            and self._is_clear
        )

    def _drift(self) -> float:
        """How far dependent rows or columns disagree, if that is why the steps go on; else 0.

        A disagreement that is only rounding is left out of later residuals.
        """
        program, (f, v, dx, dy) = self._program, self._latest
        exact = np.where(self._variance == 0, dy, 0.0)
        drift = 0.0
        if exact.any() and norm(program.adjoint(exact)) <= 100 * NULL * norm(exact):
            sizes = program.magnitudes(self.x[0]) + np.abs(self._target[0])
            drift = abs(exact @ v) / (np.abs(exact) @ sizes + EPS * self.x_size * norm(exact))
        if dx.any() and norm(program.product(dx)[self._variance < math.inf]) <= NULL * norm(dx):
            sizes = program.adjoint_magnitudes(self.y[0])
            drift = max(drift, min(abs(dx @ f) / (np.abs(dx) @ sizes), ROUNDING))
        if drift <= ROUNDING:
            self._forgiven = row_kernels.residuals(
                program.exact_rows, self._variance, self._target, self.x, self.y
            )
        return float(drift)
