"""Rules that set the damping of each step and say whether to keep it."""

from __future__ import annotations

import math

from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised, Step
from lsqfront_server.engine.nonlinear.steps.svd import SvdSteps

_LEAST_GAIN_RATIO = 1e-4
"""MINPACK's threshold for keeping a step."""


class Control:
    """Plain Gauss-Newton: every step is undamped, and is kept."""

    def damping(self, model: Linearised) -> float:
        return 0.0

    def keeps(self, model: Linearised, step: Step, gain_ratio: float) -> bool:
        """`gain_ratio` is the true fall in cost over the predicted one, and -inf for NaN."""
        return True


class TrustRegion(Control):
    """Levenberg-Marquardt with a bound on ‖Dp‖ (Moré, 1978), where any damping is cheap."""

    def __init__(self, model: Linearised) -> None:
        point = model.point
        # The residuals' size keeps a start near zero from giving a radius near zero.
        self._radius = max(norm(point.scale * point.x), 0.1 * norm(point.residuals))

    def damping(self, model: Linearised) -> float:
        assert isinstance(model, SvdSteps)
        return model.damping_within(self._radius)

    def keeps(self, model: Linearised, step: Step, gain_ratio: float) -> bool:
        scaled = model.point.scale * step.change
        length = math.sqrt(scaled @ scaled) or self._radius
        if gain_ratio < 0.25:
            self._radius = min(length, self._radius) * (0.5 if gain_ratio > -1 else 0.25)
        elif gain_ratio > 0.75:
            self._radius = max(self._radius, 2 * length)
        return gain_ratio > _LEAST_GAIN_RATIO


class Damping(Control):
    """Levenberg-Marquardt that updates the damping itself (Nielsen, 1999): one factor a step."""

    def __init__(self) -> None:
        self._damping, self._growth = 0.0, 2.0

    def damping(self, model: Linearised) -> float:
        return self._damping

    def keeps(self, model: Linearised, step: Step, gain_ratio: float) -> bool:
        if gain_ratio > _LEAST_GAIN_RATIO:
            self._damping *= max(0.1, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
            self._growth = 2.0
            return True
        self._damping = self._damping * self._growth or 1e-4
        self._growth *= 2
        return False
