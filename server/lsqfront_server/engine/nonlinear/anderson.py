"""Anderson acceleration of Gauss-Newton steps (Walker and Ni, 2011).

Where residuals stay large at the minimum, undamped steps converge only linearly. The last few
steps then reveal the curvature that the linear model leaves out.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dposv

from lsqfront.arrays import Array
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised, Step

_DEPTH = 3
"""Older steps are nearly dependent on these, and from where the model was different."""
_NEAR = 1e-2
"""The share of the cost below which a step's gain shows that the end is near."""
_QUICK = 1e-3
"""Gains that shrink by this factor from step to step need no help."""


class Anderson:
    def __init__(self) -> None:
        self._history: list[Step] = []

    def forget(self) -> None:
        self._history.clear()

    def target(self, model: Linearised, step: Step, cost: float) -> Array | None:
        """Where the undamped steps seem to be heading."""
        if step.damping or step.gain > _NEAR * cost:
            self._history = []
            return None
        earlier = self._history[-_DEPTH:]
        self._history = [*earlier, step]
        if not earlier or step.gain < _QUICK * earlier[-1].gain:
            return None
        changes = step.change - np.array([past.change for past in earlier])
        images = model.point.jacobian @ changes.T
        gram = images.T @ images
        gram.flat[:: len(gram) + 1] *= 1 + 1e-8
        _, shares, failed = dposv(gram, -(changes @ model.point.gradient))
        if failed:
            return None
        ends = step.x - np.array([past.x for past in earlier])
        return model.domain.clip(step.x - shares @ ends)
