"""Rules that set the damping of each step and say whether to keep it."""

from __future__ import annotations

import math

from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised, Step
from lsqfront_server.engine.nonlinear.steps.singular import SingularSteps

_LEAST_AGREEMENT = 1e-4


class Control:
    """Plain Gauss-Newton: every step is undamped, and is kept."""

    def damping(self, model: Linearised) -> float:
        return 0.0

    def keeps(self, model: Linearised, step: Step, agreement: float) -> bool:
        """`agreement` is the true fall in cost over the predicted one, and -inf for NaN."""
        return True


class TrustRegion(Control):
    """Levenberg-Marquardt with a bound on ‖Dp‖ (Moré, 1978), where any damping is cheap."""

    def __init__(self, model: Linearised) -> None:
        point = model.point
        # The residuals' size keeps a start near zero from giving a radius near zero.
        self._radius = max(norm(point.scale * point.x), 0.1 * norm(point.residuals))

    def damping(self, model: Linearised) -> float:
        assert isinstance(model, SingularSteps)
        return model.damping_within(self._radius)

    def keeps(self, model: Linearised, step: Step, agreement: float) -> bool:
        scaled = model.point.scale * step.change
        length = math.sqrt(scaled @ scaled) or self._radius
        if agreement < 0.25:
            self._radius = min(length, self._radius) * (0.5 if agreement > -1 else 0.25)
        elif agreement > 0.75:
            self._radius = max(self._radius, 2 * length)
        return agreement > _LEAST_AGREEMENT


class Damping(Control):
    """Levenberg-Marquardt that steers the damping itself, so that a step takes one factor."""

    def __init__(self) -> None:
        self._damping, self._growth = 0.0, 2.0

    def damping(self, model: Linearised) -> float:
        return self._damping

    def keeps(self, model: Linearised, step: Step, agreement: float) -> bool:
        if agreement > _LEAST_AGREEMENT:
            self._damping *= max(0.1, 1 - (2 * min(agreement, 1.0) - 1) ** 3)
            self._growth = 2.0
            return True
        self._damping = self._damping * self._growth or 1e-4
        self._growth *= 2
        return False
