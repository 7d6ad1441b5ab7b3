"""Signs of a runaway that need no rank: they serve for large problems, and for zero residuals."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear.descent import Descent
from lsqfront_server.engine.nonlinear.setting import Setting

_GROWN = 1e3
"""Growth from the start that is worth a look; it proves nothing, since starts may be poor."""


def has_grown(setting: Setting, x: Array) -> Array:
    return np.asarray(np.abs(x) > _GROWN * setting.first_sizes)


def has_grown_whole(setting: Setting, descent: Descent) -> Array:
    """The unknowns of parameters that have mostly grown.

    A few entries of a large array, such as the distant points of a scene, may belong at infinity.
    """
    is_grown = has_grown(setting, descent.x)
    for span in [block.span for block in descent.objective.problem.blocks.values()] or [
        slice(None)
    ]:
        is_grown[span] &= is_grown[span].mean() > 0.5
    return is_grown


def cancellation(descent: Descent) -> float:
    """The size of the model, or of the residual, as a share of the terms that it is the sum of."""
    total = max(norm(descent.jacobian @ descent.x), descent.cost**0.5)
    return total / descent.magnitude if descent.magnitude else 1.0


def _is_swamped(setting: Setting, descent: Descent) -> bool:
    """Whether unknowns have grown until rounding leaves the model no slope to go by."""
    if not descent.cost or not has_grown_whole(setting, descent).any():
        return False
    precision = descent.objective.residual.precision
    if cancellation(descent) < 1e4 * precision:
        return True
    if descent.cost > 100 * descent.noise**2:
        return False
    # In sin(a) at a = 1e20, even the last digits of a reach beyond the linear model.
    point = descent.domain.clip((1 - 100 * precision) * descent.x)
    change = setting.values(descent.objective, point) - descent.values
    return not norm(change) >= 1e-3 * norm(descent.jacobian @ (point - descent.x))


def running_away(setting: Setting, descent: Descent) -> list[int]:
    """Unknowns that have grown, if the cost does not mind their growing further."""
    x, is_grown = descent.x, has_grown_whole(setting, descent)
    if _is_swamped(setting, descent):
        return np.flatnonzero(is_grown).tolist()
    # In a small problem the rank tells growth from redundancy, and this test could not.
    for is_moved in descent.has_drifted, is_grown & (x.size > SMALL):
        if is_moved.any():
            further = np.where(is_moved, 2 * x, x)
            if (
                descent.domain.constraints is None
                and (descent.domain.clip(further) == further).all()
            ):
                length = norm(setting.values(descent.objective, further))
                if length <= (1 + 1e-9) * descent.cost**0.5 + 10 * descent.noise:
                    return np.flatnonzero(is_moved).tolist()
    return []


def is_exact(setting: Setting, descent: Descent) -> bool:
    """Whether the residual is zero or all rounding, and did not get so only in the limit."""
    if descent.has_drifted.any() or descent.length > 1e-6 * setting.budget.first_length:
        return False
    if _is_swamped(setting, descent):
        return False
    # Terms that have run away and cancel would make any residual pass for rounding.
    if not descent.cost or (
        descent.cost <= 100 * descent.noise**2 and cancellation(descent) > 1e-6
    ):
        return True
    # On the way to a root at zero, rounding shrinks as fast as the residual does.
    is_zero = np.abs(descent.x) < 1e-6 * setting.first_sizes
    root = descent.domain.clip(np.where(is_zero, 0.0, descent.x))
    return (
        bool(is_zero.any()) and norm(setting.values(descent.objective, root)) <= 10 * descent.noise
    )
