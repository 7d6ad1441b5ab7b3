"""One run from one start: linearise, step, keep or damp, and say why it ended.

A run has converged when the undamped step, which estimates the error in x, is within `tol`. A
short damped step proves nothing, so where steps stop helping the gradient has to vouch instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array
from lsqfront.requests import Options
from lsqfront.solution import Progress, Status
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, norm
from lsqfront_server.engine.nonlinear import diagnosis
from lsqfront_server.engine.nonlinear.control import Control, Damping, TrustRegion
from lsqfront_server.engine.nonlinear.extrapolation import Extrapolation
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.outcome import Ending, Outcome
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.choice import Grams, Stepper
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, Linearised, Step, column_norms
from lsqfront_server.engine.nonlinear.steps.singular import SingularSteps
from lsqfront_server.engine.planner import SMALL

_SMALL_ITERATIONS, _LARGE_ITERATIONS = 2000, 300
_MOST_TRIALS = 60
_MOST_ESCAPES = 5
_CAUTION = 3.0
_POOR_GAIN, _POOR_COST = 0.25, 0.01
"""A step that misses its predicted cost by either share is tried again with a bend."""


class Run:
    """Raises `diagnosis.BadStartError` where the residual or Jacobian at x is not finite."""

    cost: float
    jacobian: Matrix

    def __init__(
        self,
        objective: Objective,
        domain: Domain,
        grams: Grams,
        x: Array,
        options: Options,
        progress: Callable[[Progress], None],
    ) -> None:
        self.objective, self.domain, self.progress = objective, domain, progress
        self.tol, self.is_plain = options.tol, options.method == "gauss-newton"
        default = _SMALL_ITERATIONS if x.size <= SMALL else _LARGE_ITERATIONS
        self.max_iterations = options.max_iterations or default
        self.iterations, self.error, self.obstacle = 0, math.inf, ""
        self.refusals, self.norms = 0, np.zeros(x.size)
        values = objective.values(x)
        length = norm(values)
        if 0 < length < 1e-60 or 1e120 < length < math.inf:
            objective.unit = 1 / length
            values = values / length
        if not self._move(x, values):
            raise diagnosis.BadStartError(self.obstacle)
        self.tiny_cost = EPS**2 * self.cost
        self.stepper = Stepper(domain, grams, objective.fit_rows, self.jacobian)
        self._report()

    def finish(self) -> Outcome:
        escapes = 0
        while True:
            try:
                ending, model = self._descend()
                if ending is Ending.OUT_OF_STEPS:
                    message = f"No minimum within {self.iterations} steps; raise max_iterations."
                    return self._outcome(Status.LIMIT, f"{message} {self.obstacle}")
                if ending is Ending.DIVERGED:
                    message = (
                        "Gauss-Newton diverged; use the default method, which damps its steps."
                    )
                    return self._outcome(Status.INACCURATE, f"{message} {self.obstacle}")
                if self._second_wind(ending, model):
                    continue
                probe = diagnosis.Probe(self.objective, model, self.norms, self.noise)
                if probe.lower is not None and escapes < _MOST_ESCAPES:
                    escapes += 1
                    if self._move(probe.lower, self.objective.values(probe.lower)):
                        continue
                return self._verdict(ending, model, probe)
            except Unsuited as reason:
                if not self.stepper.use_engine():
                    return self._outcome(Status.LIMIT, f"No method could find a step: {reason}")

    def _descend(self) -> tuple[Ending, Linearised]:
        self.stepper.forget_scale()
        control: Control | None = None
        extrapolation, least, last_gain, quiet = Extrapolation(), math.inf, math.inf, 0
        while True:
            model = self.stepper.at(self.x, self.values, self.jacobian, self.norms)
            control = control or self._control(model)
            step = model.step(control.damping(model))
            blur = self.noise * (2 * math.sqrt(self.cost) + self.noise)
            negligible = max(self.tol * self.cost, self.noise**2)
            is_near = step.gain <= max(negligible, blur)
            newton = model.step(0.0) if is_near else step
            is_blurred = is_near and newton.gain <= blur
            step = newton if is_blurred else step
            target = None if self.is_plain else extrapolation.target(model, step, self.cost)
            is_gathering_pace, last_gain = step.damping and step.gain > 2 * last_gain, step.gain
            self.error = math.inf
            if is_near:
                length = self._relative(newton.change)
                further = length if target is None else self._relative(target - self.x)
                self.error = _CAUTION * max(length, further)
                if self.error <= self.tol and newton.gain <= negligible:
                    self._take_last(newton, blur)
                    return Ending.CONVERGED, model
                quiet = quiet + 1 if length > 0.9 * least and not is_gathering_pace else 0
                least = min(least, length)
                patience = 30 if isinstance(model, SingularSteps) and not is_blurred else 3
                if quiet >= patience or newton.gain <= self.noise**2:
                    self._take_last(newton, blur)
                    return Ending.SETTLED, model
            else:
                least, quiet = math.inf, 0
            if self.cost < self.tiny_cost:
                # Forward differences would creep on towards a singular minimum at zero.
                self.tiny_cost = 0.0
                self.objective.residual.sharpen()
            if self.iterations >= self.max_iterations:
                return Ending.OUT_OF_STEPS, model
            if target is not None:
                if self._try(target, self.cost - step.gain / 10 + blur):
                    continue
                extrapolation.forget()
            # Once costs no longer tell steps apart, go on while the steps themselves shrink.
            if is_blurred and not self._try(newton.x, self.cost + 100 * blur):
                return Ending.SETTLED, model
            if not is_blurred and not self._advance(model, control, step, blur):
                return Ending.DIVERGED if self.is_plain else Ending.SETTLED, model
            is_spent = self.iterations >= self.max_iterations and self.x.size > SMALL
            if is_spent and step.gain > 1e4 * negligible:
                # Too far off to be worth a factor for a last check.
                return Ending.OUT_OF_STEPS, model

    def _advance(self, model: Linearised, control: Control, step: Step, blur: float) -> bool:
        """Damps the step until it can be kept, or until its gain is lost in rounding."""
        self.obstacle = ""
        for _ in range(1 if self.is_plain else _MOST_TRIALS):
            end, values, cost = self._trial(model, step)
            is_finite = math.isfinite(cost)
            if not is_finite:
                self.obstacle = diagnosis.bad_residual(values) + " just beyond this point."
            agreement = (self.cost - cost) / step.gain if is_finite and step.gain > 0 else -math.inf
            if control.keeps(model, step, agreement):
                if self._move(end, values, isinstance(control, TrustRegion)):
                    self.iterations += 1
                    self._report()
                    return True
                control.keeps(model, step, -math.inf)
            if 0 <= step.gain <= blur / 100:
                break
            step = model.step(control.damping(model))
        return False

    def _trial(self, model: Linearised, step: Step) -> tuple[Array, Array, float]:
        """A step's end, residuals and cost; bent round a curved valley, if that is better."""
        values = self.objective.values(step.x)
        cost = float(values @ values)
        shortfall = cost - (self.cost - step.gain)
        is_poor = shortfall > min(_POOR_GAIN * step.gain, _POOR_COST * cost)
        if self.is_plain or not is_poor or (end := model.curved(step, values)) is None:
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
            self.iterations += 1
            self._report()
        return is_kept

    def _take_last(self, step: Step, blur: float) -> None:
        """The last step needs no Jacobian at its end, unless a sharper one is to follow."""
        values = self.objective.values(step.x)
        if (cost := float(values @ values)) <= self.cost + blur:
            self.x, self.values, self.cost = step.x, values, cost

    def _move(self, x: Array, values: Array, is_wary: bool = False) -> bool:
        """Goes to the point last evaluated, if everything is finite there."""
        cost = float(values @ values)
        if not math.isfinite(cost):
            self.obstacle = diagnosis.bad_residual(values) + "."
            return False
        jacobian = self.objective.jacobian(x)
        norms = column_norms(jacobian)
        reach = norm(norms * x)
        if not math.isfinite(reach):
            self.obstacle = diagnosis.bad_jacobian(jacobian, self.objective.problem) + "."
            return False
        # A leap that all but silences a parameter tends to land on a plateau, with no way back.
        if is_wary and self.refusals < _MOST_ESCAPES and (norms < 1e-6 * self.norms).any():
            self.refusals += 1
            return False
        self.x, self.values, self.cost, self.jacobian, self.norms = x, values, cost, jacobian, norms
        # The terms that cancel in a residual set its rounding error, not the residual itself.
        self.reach = reach + math.sqrt(cost)
        residual, weight = self.objective.residual, self.objective.root_weight * self.objective.unit
        self.noise = residual.precision * self.reach + weight * residual.roughness
        return True

    def _control(self, model: Linearised) -> Control:
        if self.is_plain:
            return Control()
        return TrustRegion(model) if isinstance(model, SingularSteps) else Damping()

    def _second_wind(self, ending: Ending, model: Linearised) -> bool:
        """Sharpens whatever may have ended the descent too soon."""
        if self.cost == 0:
            return False
        if self.objective.residual.sharpen():
            return self._move(self.x, self.objective.values(self.x))
        if ending is Ending.SETTLED or model.unresolved() > 0.1:
            self.error = max(self.error if self.error < math.inf else 0.0, self._error(model))
            if self.error > self.tol and self.stepper.use_singular_values():
                return self._move(self.x, self.objective.values(self.x))
        is_stale = (model.point.scale > 1e4 * self.norms) & (self.norms > 0)
        return bool(is_stale.any()) and self._move(self.x, self.objective.values(self.x))

    def _error(self, model: Linearised) -> float:
        change = model.solve(0.0, model.held)
        return self._relative(change) / max(1 - model.unresolved(), 1e-6)

    def _verdict(self, ending: Ending, model: Linearised, probe: diagnosis.Probe) -> Outcome:
        problem = self.objective.problem
        # A parameter on its bound, such as a zero amplitude, may rightly silence others.
        is_excused = model.held is not None and model.held.any() and self.norms.any()
        is_lost = probe.idle or (self.cost and not self.norms.any() and not probe.saw_change)
        if probe.lower is not None or (is_lost and not is_excused):
            self.error = math.inf
            return self._outcome(Status.INACCURATE, diagnosis.plateau(probe.idle, problem))
        message = ""
        if ending is Ending.SETTLED and self.error > self.tol:
            if not self._is_stationary(model, probe.sizes):
                return self._outcome(Status.INACCURATE, diagnosis.stalled(self.obstacle, problem))
            message = f"The cost has settled, but fixes x only to about {self.error:.0e}."
        if probe.has_low_rank:
            message += " Other values of x fit as well: the Jacobian has low rank here."
        return self._outcome(Status.LOCAL_MINIMUM, message)

    def _is_stationary(self, model: Linearised, sizes: Array) -> bool:
        """Whether the slope is as near zero as `tol` or the noise allows."""
        flat = max(self.tol * self.cost, 100 * self.noise**2, 10 * self.noise * self.cost**0.5)
        # The second test serves where a column vanishes at the minimum, as in (a² + 1)².
        allowed = np.maximum(math.sqrt(flat) * self.norms, 1e-7 * self.cost / sizes)
        is_level = np.abs(model.point.gradient) <= allowed
        if (is_level if model.held is None else is_level | model.held).all():
            return True
        return model.step(1.0).gain <= flat or self._relative(model.step(0.0).change, True) <= 1e-5

    def _relative(self, change: Array, by_entry: bool = False) -> float:
        """The change against x in the worst block. A zero counts as small beside the whole."""
        floor = np.where(self.norms > 0, 1e-6 * self.reach / self.norms, 0.0)
        sizes = np.maximum(np.abs(self.x), floor)
        blocks = self.objective.problem.blocks
        if by_entry or len(blocks) == change.size or (not blocks and change.size <= SMALL):
            return float((np.abs(change) / np.maximum(sizes, 1e-300)).max())
        spans = [block.span for block in blocks.values()] or [slice(None)]
        return max(norm(change[span]) / max(norm(sizes[span]), 1e-300) for span in spans)

    def _report(self) -> None:
        x = self.x.copy() if self.x.size <= SMALL else None
        self.progress(Progress("step", self.iterations, self._true_cost(), x))

    def _true_cost(self) -> float:
        return self.cost / self.objective.unit / self.objective.unit

    def _outcome(self, status: Status, message: str) -> Outcome:
        error = max(self.error, EPS) if self.cost else EPS
        return Outcome(self.x, self._true_cost(), status, error, self.iterations, message.strip())
