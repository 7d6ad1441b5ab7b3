"""One run from one start: linearise, step, keep or damp, and say why it ended.

A run has converged when the undamped step, which estimates the error in x, is within `tol`. A
short damped step proves nothing, so where steps stop helping the gradient has to vouch instead.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.requests import Options
from lsqfront.solution import Progress, Status
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, norm
from lsqfront_server.engine.nonlinear import diagnosis
from lsqfront_server.engine.nonlinear.control import Control, Damping, TrustRegion
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.steps.choice import Grams, Stepper
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, Linearised, Step, column_norms
from lsqfront_server.engine.nonlinear.steps.singular import SingularSteps
from lsqfront_server.engine.planner import SMALL

_SMALL_ITERATIONS, _LARGE_ITERATIONS = 2000, 300
_MOST_TRIALS = 60
_MOST_ESCAPES = 5


class Ending(enum.Enum):
    CONVERGED = enum.auto()
    SETTLED = enum.auto()
    """The cost has stopped falling, though the undamped step is not within `tol`."""
    OUT_OF_STEPS = enum.auto()
    DIVERGED = enum.auto()


@dataclass
class Outcome:
    x: Array
    cost: float
    status: Status
    error: float
    iterations: int
    message: str


class Run:
    """Raises `diagnosis.BadStartError` where the residual or Jacobian at x is not finite."""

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
        values = objective.values(x)
        length = norm(values)
        if 0 < length < 1e-60 or 1e120 < length < math.inf:
            objective.unit = 1 / length
            values = values / length
        if not self._move(x, values):
            raise diagnosis.BadStartError(self.obstacle)
        self.first_norms = self.norms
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
                probe = diagnosis.probe_idle(self.objective, model, self.norms, self.noise)
                if probe.lower is not None and escapes < _MOST_ESCAPES:
                    escapes += 1
                    if self._move(probe.lower, self.objective.values(probe.lower)):
                        continue
                return self._verdict(ending, model, probe.idle)
            except Unsuited as reason:
                if not self.stepper.use_engine():
                    return self._outcome(Status.LIMIT, f"No method could find a step: {reason}")

    def _descend(self) -> tuple[Ending, Linearised]:
        self.stepper.forget_scale()
        control: Control | None = None
        last_gain, quiet = math.inf, 0
        while True:
            model = self.stepper.at(self.x, self.values, self.jacobian, self.norms)
            control = control or self._control(model)
            step = model.step(control.damping(model))
            cost, blur = self.cost, self.noise * (2 * math.sqrt(self.cost) + self.noise)
            negligible = max(self.tol * cost, self.noise**2)
            self.error = math.inf
            if step.gain <= max(negligible, blur):
                newton = model.step(0.0)
                rate = math.sqrt(max(newton.gain, 0.0) / last_gain) if last_gain > 0 else 1.0
                last_gain = newton.gain
                self.error = self._relative(newton.change) / (1 - min(rate, 0.9))
                if self.error <= self.tol and newton.gain <= negligible:
                    self._take_last(newton, blur)
                    return Ending.CONVERGED, model
                quiet = quiet + 1 if rate > 0.9 else 0
                if newton.gain <= blur:
                    # Costs no longer tell steps apart, so go on while the steps themselves shrink.
                    if quiet or newton.gain <= self.noise**2 / 100 or not self._try(newton, blur):
                        return Ending.SETTLED, model
                    continue
                if quiet >= (30 if isinstance(model, SingularSteps) else 3):
                    return Ending.SETTLED, model
            else:
                last_gain, quiet = math.inf, 0
            if self.iterations >= self.max_iterations:
                return Ending.OUT_OF_STEPS, model
            if not self._advance(model, control, step, blur):
                return Ending.DIVERGED if self.is_plain else Ending.SETTLED, model

    def _advance(self, model: Linearised, control: Control, step: Step, blur: float) -> bool:
        """Damps the step until it can be kept, or until its gain is lost in rounding."""
        for _ in range(1 if self.is_plain else _MOST_TRIALS):
            values = self.objective.values(step.x)
            cost = float(values @ values)
            is_finite = math.isfinite(cost)
            if not is_finite:
                self.obstacle = diagnosis.bad_residual(values) + " just beyond this point."
            agreement = (self.cost - cost) / step.gain if is_finite and step.gain > 0 else -math.inf
            if control.keeps(model, step, agreement):
                if self._move(step.x, values):
                    self.iterations += 1
                    self._report()
                    return True
                control.keeps(model, step, -math.inf)
            if 0 <= step.gain <= blur / 100:
                break
            step = model.step(control.damping(model))
        return False

    def _try(self, step: Step, blur: float) -> bool:
        if self.iterations >= self.max_iterations:
            return False
        values = self.objective.values(step.x)
        is_kept = values @ values <= self.cost + 100 * blur and self._move(step.x, values)
        if is_kept:
            self.iterations += 1
            self._report()
        return is_kept

    def _take_last(self, step: Step, blur: float) -> None:
        """The last step needs no Jacobian at its end, unless a sharper one is to follow."""
        values = self.objective.values(step.x)
        if (cost := float(values @ values)) <= self.cost + blur:
            self.x, self.values, self.cost = step.x, values, cost

    def _move(self, x: Array, values: Array) -> bool:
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

    def _verdict(self, ending: Ending, model: Linearised, idle: Array) -> Outcome:
        problem = self.objective.problem
        faded = idle[self.first_norms[idle] > 0]
        if idle.size and (faded.size or not self.norms.any()):
            self.error = math.inf
            names = diagnosis.unknowns(problem, faded if faded.size else idle)
            return self._outcome(
                Status.INACCURATE,
                f"The fit stalled where the residual does not change with {names}. Start nearer "
                'the answer, try several starts, or use linearisation="sampled" if it has steps.',
            )
        message = ""
        if ending is Ending.SETTLED and self.error > self.tol:
            flat = max(self.tol * self.cost, 100 * self.noise**2, 10 * self.noise * self.cost**0.5)
            if model.step(1.0).gain > flat and self._relative(model.step(0.0).change, True) > 1e-5:
                return self._outcome(Status.INACCURATE, diagnosis.stalled(self.obstacle, problem))
            message = f"The cost has settled, but fixes x only to about {self.error:.0e}."
        if (
            isinstance(model, SingularSteps)
            and model.spectrum.squares.size < model.spectrum.freedom
        ):
            message += " Other values of x fit as well: the Jacobian has low rank here."
        return self._outcome(Status.LOCAL_MINIMUM, message)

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
