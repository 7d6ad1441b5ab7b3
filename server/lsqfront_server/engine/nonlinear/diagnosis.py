"""Finds and words the cause when a run cannot start or cannot go on."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.residual import Matrix
from lsqfront_server.engine.nonlinear.steps.linearised import Linearised

_MOST_PROBED = 20
_MOST_NAMED = 5


class BadStartError(ProblemError):
    def __init__(self, obstacle: str) -> None:
        super().__init__(f"{obstacle[:-1]} at the start; every entry must be finite there.")


class Probe(NamedTuple):
    idle: Array
    """The unknowns on a plateau."""
    lower: Array | None = None
    """A nearby point of lower cost."""


def probe_idle(objective: Objective, model: Linearised, norms: Array, noise: float) -> Probe:
    """Tells a minimum from a saddle or a plateau in the unknowns that have no slope."""
    x, values, domain = model.point.x, model.point.residuals, model.domain
    cost = float(values @ values)
    sizes = np.where(x == 0, 1.0, np.abs(x))
    slack = norms * sizes <= 1e-7 * math.sqrt(cost)
    if not slack.any() or cost <= 100 * noise**2:
        return Probe(np.zeros(0, int))
    sizes = np.where(norms == 0, np.maximum(sizes, 1.0), sizes)
    if domain.constraints is not None:
        slack[domain.constraints.indices] = False
    if domain.bounds is not None:
        slack &= domain.bounds[0] < domain.bounds[1]
    chosen = np.flatnonzero(slack)[:_MOST_PROBED]
    margin = max(1e-9 * cost, 10 * noise * math.sqrt(cost))
    together = sizes * slack * np.random.default_rng(0).uniform(0.5, 1.0, x.size)
    directions = [sizes * (np.arange(x.size) == j) for j in chosen]
    if chosen.size > 1:
        directions += [together, together * (-1) ** np.cumsum(slack)]
    is_flat = []
    for direction in directions:
        rises = []
        for share in (0.01, -0.01, 0.5, -0.5):
            point = domain.clip(x + share * direction)
            probed = objective.values(point)
            rise = float(probed @ probed) - cost
            if rise < -margin:
                return Probe(np.zeros(0, int), point)
            rises.append(rise if (point != x).any() else math.inf)
        is_flat.append(any(abs(rise) <= margin for rise in rises[2:]))
    return Probe(chosen[np.array(is_flat[: chosen.size], bool)])


def bad_residual(values: Array) -> str:
    if np.isfinite(values).all():
        return "The residual overflows when squared"
    row = int(np.argmin(np.isfinite(values)))
    return f"Entry {row} of the residual is {_kind(values[row])}"


def bad_jacobian(matrix: Matrix, problem: NonlinearProblem) -> str:
    entries = sp.coo_array(matrix)
    if np.isfinite(entries.data).all():
        return "The Jacobian overflows when squared"
    place = int(np.argmin(np.isfinite(entries.data)))
    row, column = (int(index[place]) for index in entries.coords)
    return (
        f"Entry ({row}, {column}) of the Jacobian, the derivative by "
        f"{unknowns(problem, np.array([column]))}, is {_kind(entries.data[place])}"
    )


def stalled(obstacle: str, problem: NonlinearProblem) -> str:
    opening = "The fit stalled: the slope is not zero, yet no step lowers the cost."
    if obstacle:
        return f"{opening} {obstacle} Bounds can keep the parameters where the model holds."
    suspect = ""
    if problem.callback is not None and problem.callback.has_jacobian:
        suspect = " Check the Jacobian against the residual."
    elif problem.sparsity is not None:
        suspect = " Check that the sparsity covers every dependence."
    return f'{opening}{suspect} For a noisy or rough residual, use linearisation="sampled".'


def unknowns(problem: NonlinearProblem, indices: Array) -> str:
    """Names entries of the flat x as the user knows them."""

    def named(index: int) -> str:
        for name, block in problem.blocks.items():
            if index < block.span.stop:
                place = [int(k) for k in np.unravel_index(index - block.start, block.shape)]
                return f"{name}{place or ''}"
        return f"x[{index}]"

    more = " and others" if indices.size > _MOST_NAMED else ""
    return ", ".join(map(named, indices[:_MOST_NAMED].tolist())) + more


def _kind(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
