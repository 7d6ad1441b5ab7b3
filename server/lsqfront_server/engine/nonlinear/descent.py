"""Minimises ‖r(x)‖² from one point, by Levenberg-Marquardt (Moré, 1978) or Gauss-Newton.

Each step linearises r, and is kept or damped further by its gain ratio: the fall in cost over the
fall that the linear model predicts.

A descent has converged when the undamped step, which estimates the error in x, is within `tol`. A
short damped step proves nothing, so where steps stop helping the gradient has to vouch instead.
"""

from __future__ import annotations

import enum
import math
from collections import deque

import numpy as np

from lsqfront.arrays import Array
from lsqfront.requests import Options
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear import diagnosis
from lsqfront_server.engine.nonlinear.anderson import Anderson
from lsqfront_server.engine.nonlinear.budget import Budget
from lsqfront_server.engine.nonlinear.damping import Control, Damping, TrustRegion
from lsqfront_server.engine.nonlinear.objective import Objective, scaled_rows
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.choice import Grams, Stepper
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, Linearised, Step, column_norms
from lsqfront_server.engine.nonlinear.steps.svd import SvdSteps

_MOST_TRIALS = 60
"""Each at least halves the step, so the last is below rounding."""
CAUTION = 3.0
"""Steps that shrink by 2/3 each add up to this many times the first."""
_POOR_GAIN, _POOR_COST = 0.25, 0.01
"""A step that misses its predicted cost by either share is retried with geodesic acceleration."""
_SETTLED = 1e-8
"""The share of the cost that a step may still gain at the default tol."""
_REWEIGHTED_GAIN = 1e-3
"""Reweighted steps converge slowly, so they end once they gain less than this share of the cost."""
_TRAIL = 7
"""Iterates remembered: enough to tell a steady drift from the last steps to a minimum."""


class Ending(enum.Enum):
    PAUSED = enum.auto()
    """There are more steps to take."""
    CONVERGED = enum.auto()
    SETTLED = enum.auto()
    """The cost has stopped falling, though the undamped step is not within `tol`."""
    DIVERGED = enum.auto()


class Descent:
    """Raises `diagnosis.BadStartError` where the residual or Jacobian at x is not finite."""

    cost: float
    norms: Array
    jacobian: Matrix
    model: Linearised

    def __init__(
        self,
        objective: Objective,
        domain: Domain,
        grams: Grams,
        x: Array,
        options: Options,
        budget: Budget,
    ) -> None:
        self.objective, self.domain, self.budget = objective, domain, budget
        self.tol, self.is_plain = options.tolerance, options.method == "gauss-newton"
        self.ending, self.steps, self.error, self.obstacle = Ending.PAUSED, 0, math.inf, ""
        self.start, self._is_reweighting = x, True
        if not self._begin(x):
            raise diagnosis.BadStartError(self.obstacle)
        self._trail: deque[Array] = deque(maxlen=_TRAIL)
        self.has_drifted = np.zeros(x.size, bool)
        """The unknowns that kept growing when the residual had all but vanished."""
        self.tiny_cost = EPS**2 * self.cost
        self.stepper = Stepper(domain, grams, objective.fit_rows, self.jacobian)

    @property
    def length(self) -> float:
        """The root of the cost in the problem's own units, which cannot overflow."""
        return math.sqrt(self.cost) / self.objective.unit

    @property
    def gradient(self) -> Array:
        """Half that of the cost."""
        return np.asarray(self.values @ self.jacobian)

    @property
    def _cost_error(self) -> float:
        return self.noise * (2 * math.sqrt(self.cost) + self.noise)

    def run(self, steps: float = math.inf) -> None:
        """Goes on to an ending, or pauses after so many steps."""
        last = self.steps + steps
        while True:
            try:
                self._reweight(last)
                ending = self._descend(last)
                # A linear solve that was cut short gives a short step, which is no minimum.
                self.budget.require_time()
                self.ending = ending
                if self.ending in (Ending.PAUSED, Ending.DIVERGED) or not self._resume():
                    return
            except Unsuited:
                self.budget.require_time()
                if not self.stepper.use_engine():
                    raise

    def is_stationary(self, typical: Array) -> bool:
        """Whether the slope is as near zero as `tol` or the noise allows."""
        model, sizes = self.model, np.maximum(np.abs(self.x), 1e-3 * typical)
        flat = max(self.tol * self.cost, 100 * self.noise**2, 10 * self.noise * self.cost**0.5)
        # The second test serves where a column vanishes at the minimum, as in (a² + 1)².
        allowed = np.maximum(math.sqrt(flat) * self.norms, 1e-7 * self.cost / sizes)
        is_level = np.abs(model.point.gradient) <= allowed
        if (is_level if model.held is None else is_level | model.held).all():
            return True
        return model.step(1.0).gain <= flat or self._relative(model.step(0.0).change, True) <= 1e-5

    def _begin(self, x: Array) -> bool:
        """Goes to x, in a unit that keeps the squares of its residuals within range."""
        values = self.objective.values(x)
        length = norm(values)
        if 1e-300 < length < 1e-60 or 1e120 < length < math.inf:
            self.objective.unit = 1 / length
            values = values / length
        return self._move(x, values)

    def _relinearise(self) -> bool:
        return self._move(self.x, self.objective.values(self.x))

    def _change_unit(self) -> bool:
        """The unit of a huge first residual would make an ordinary one underflow."""
        old = self.objective.unit
        if old >= 1 or self.cost >= 1e-120:
            return False
        # As large as the squares of the Jacobian allow.
        self.objective.unit = new = min(
            1.0, 1e150 * old / max(self.norms.max(), self.magnitude, 1.0)
        )
        is_changed = new > 1e10 * old and self._relinearise()
        self.objective.unit = new if is_changed else old
        return is_changed

    def _reweight(self, last: float) -> None:
        """Under a robust loss, the first steps are those of iteratively reweighted least squares.

        A step that aims to zero the root of a large residual's loss overshoots severalfold, and can
        throw its unknowns onto a plateau. Reweighting (Holland and Welsch, 1977) does not.
        """
        control: Control | None = None
        while self._is_reweighting and self.steps < last:
            factors = self._reweighting
            # Without large residuals the two models agree.
            if factors is None or not 1.1 < factors.max() < math.inf:
                break
            jacobian = scaled_rows(self.jacobian, factors)
            model = self.stepper.at(self.x, self.values / factors, jacobian, column_norms(jacobian))
            control = control or self._control(model)
            step = model.step(control.damping(model))
            if step.gain <= _REWEIGHTED_GAIN * self.cost:
                break
            self.budget.require_step()
            self._is_reweighting = self._advance(model, control, step)
        self._is_reweighting &= self.steps >= last

    def _descend(self, last: float) -> Ending:
        """Linearises, tests for an ending, and steps, until step number `last`."""
        self.stepper.forget_scale()
        control: Control | None = None
        anderson, last_gain = Anderson(), math.inf
        # The shortest undamped step near this minimum, and the steps since one was shorter.
        shortest, idle_steps = math.inf, 0
        while True:
            self.budget.require_time()
            self.model = model = self.stepper.at(self.x, self.values, self.jacobian, self.norms)
            control = control or self._control(model)
            step = model.step(control.damping(model))
            cost_error = self._cost_error
            negligible = max(self.tol * self.cost, self.noise**2)
            # The undamped step costs a factor, so it is found only where the end may be near.
            is_near = step.gain <= max(negligible, cost_error)
            newton = model.step(0.0) if is_near else step
            is_in_noise = is_near and newton.gain <= cost_error
            step = newton if is_in_noise else step
            target = None if self.is_plain else anderson.target(model, step, self.cost)
            is_accelerating, last_gain = step.damping and step.gain > 2 * last_gain, step.gain
            self.error = math.inf
            if is_near:
                length = self._relative(newton.change)
                further = length if target is None else self._relative(target - self.x)
                self.error = CAUTION * max(length, further)
                if self.error <= self.tol and newton.gain <= negligible:
                    self._take_last(newton)
                    return Ending.CONVERGED
                is_small = isinstance(model, SvdSteps)
                # A loose tol does not make a slow descent a settled one, where steps are cheap.
                is_falling = is_accelerating or (
                    is_small and step.gain > max(_SETTLED * self.cost, cost_error)
                )
                idle_steps = 0 if is_falling or not length > 0.9 * shortest else idle_steps + 1
                shortest = min(shortest, length)
                patience = 30 if is_small and not is_in_noise else 3
                if idle_steps >= patience or newton.gain <= self.noise**2:
                    self._take_last(newton)
                    return Ending.SETTLED
            else:
                shortest, idle_steps = math.inf, 0
            if self.cost < self.tiny_cost:
                # Forward differences would creep on towards a singular minimum at zero.
                self.tiny_cost = 0.0
                self.objective.residual.sharpen()
            if self.steps >= last:
                return Ending.PAUSED
            self.budget.require_step()
            if target is not None:
                if self._try(target, self.cost - step.gain / 10 + cost_error):
                    continue
                anderson.forget()
            # Once costs no longer tell steps apart, go on while the steps themselves shrink.
            if is_in_noise and not self._try(newton.x, self.cost + 100 * cost_error):
                return Ending.SETTLED
            if not is_in_noise and not self._advance(model, control, step):
                return Ending.DIVERGED if self.is_plain else Ending.SETTLED
            if self.x.size > SMALL and step.gain > 1e4 * negligible:
                # After the last step allowed, this is too far off to be worth a factor for a check.
                self.budget.require_step()
            if self._change_unit():
                return self._descend(last)

    def _advance(self, model: Linearised, control: Control, step: Step) -> bool:
        """Damps the step until it can be kept, or until its gain is lost in rounding."""
        self.obstacle = ""
        for _ in range(1 if self.is_plain else _MOST_TRIALS):
            self.budget.require_time()
            end, values, cost = self._trial(model, step)
            is_finite = math.isfinite(cost)
            if not is_finite:
                self.obstacle = (
                    diagnosis.bad_residual(values, self.objective) + " just beyond this point."
                )
            gain_ratio = (
                (self.cost - cost) / step.gain if is_finite and step.gain > 0 else -math.inf
            )
            if control.keeps(model, step, gain_ratio):
                if self._move(end, values):
                    self._count()
                    return True
                control.keeps(model, step, -math.inf)
            if 0 <= step.gain <= self._cost_error / 100:
                break
            step = model.step(control.damping(model))
        return False

    def _trial(self, model: Linearised, step: Step) -> tuple[Array, Array, float]:
        """A step's end, residuals and cost; with geodesic acceleration, if that is better."""
        values = self.objective.values(step.x)
        cost = float(values @ values)
        shortfall = cost - (self.cost - step.gain)
        is_poor = shortfall > min(_POOR_GAIN * step.gain, _POOR_COST * cost)
        is_straight = self.is_plain or self._is_reweighting or not is_poor
        if is_straight or (end := model.curved(step, values)) is None:
            return step.x, values, cost
        curved = self.objective.values(end)
        if (lower := float(curved @ curved)) < cost:
            return end, curved, lower
        # A Jacobian is taken where the values were last, which matters only if the step is kept.
        return step.x, self.objective.values(step.x) if cost < self.cost else values, cost

    def _try(self, x: Array, highest_cost: float) -> bool:
        values = self.objective.values(x)
        is_kept = float(values @ values) <= highest_cost and self._move(x, values)
        if is_kept:
            self._count()
        return is_kept

    def _take_last(self, step: Step) -> None:
        """The last step needs no Jacobian at its end, unless a sharper one is to follow."""
        values = self.objective.values(step.x)
        if (cost := float(values @ values)) <= self.cost + self._cost_error:
            self.x, self.values, self.cost = step.x, values, cost

    def _move(self, x: Array, values: Array) -> bool:
        """Goes to the point last evaluated, if everything is finite there."""
        cost = float(values @ values)
        if not math.isfinite(cost):
            self.obstacle = diagnosis.bad_residual(values, self.objective) + "."
            return False
        jacobian = self.objective.jacobian(x)
        norms = column_norms(jacobian)
        magnitude = norm(norms * x)
        if not math.isfinite(magnitude):
            self.obstacle = diagnosis.bad_jacobian(jacobian, self.objective) + "."
            return False
        self.x, self.values, self.cost, self.jacobian, self.norms = x, values, cost, jacobian, norms
        self._reweighting = self.objective.reweighting() if self._is_reweighting else None
        # The terms that cancel in a residual set its rounding error, not the residual itself.
        self.magnitude = magnitude + math.sqrt(cost)
        residual, weight = self.objective.residual, self.objective.root_weight * self.objective.unit
        self.noise = residual.precision * self.magnitude + weight * residual.roughness
        return True

    def _control(self, model: Linearised) -> Control:
        if self.is_plain:
            return Control()
        return TrustRegion(model) if isinstance(model, SvdSteps) else Damping()

    def _resume(self) -> bool:
        """Sharpens whatever may have ended the descent too soon."""
        model = self.model
        if self._change_unit():
            return True
        if self.cost == 0:
            return False
        if self.objective.residual.sharpen():
            return self._relinearise()
        if self.ending is Ending.SETTLED or model.unresolved() > 0.1:
            self.error = max(self.error if self.error < math.inf else 0.0, self._error(model))
            if self.error > self.tol and self.stepper.use_singular_values():
                return self._relinearise()
        is_stale = (model.point.scale > 1e4 * self.norms) & (self.norms > 0)
        return bool(is_stale.any()) and self._relinearise()

    def _error(self, model: Linearised) -> float:
        change = model.solve(0.0, model.held)
        return self._relative(change) / max(1 - model.unresolved(), 1e-6)

    def _relative(self, change: Array, by_entry: bool = False) -> float:
        """The change against x in the worst block. A zero counts as small beside the whole."""
        floor = np.where(self.norms > 0, 1e-6 * self.magnitude / self.norms, 0.0)
        sizes = np.maximum(np.abs(self.x), floor)
        blocks = self.objective.problem.blocks
        if by_entry or len(blocks) == change.size or (not blocks and change.size <= SMALL):
            return float((np.abs(change) / np.maximum(sizes, 1e-300)).max())
        spans = [block.span for block in blocks.values()] or [slice(None)]
        return max(norm(change[span]) / max(norm(sizes[span]), 1e-300) for span in spans)

    def _count(self) -> None:
        self.steps += 1
        self.budget.iterations += 1
        self.budget.record(self.x, self.length)
        if self.length < 1e-4 * self.budget.first_length:
            self._trail.append(np.abs(self.x))
            if len(self._trail) == _TRAIL:
                growth = np.diff(self._trail, axis=0)
                is_steady = (growth > 1e-3 * self._trail[-1]).all(axis=0)
                self.has_drifted = is_steady & (growth[-1] > growth[0] / 2) | self.has_drifted
