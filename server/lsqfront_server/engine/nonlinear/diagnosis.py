"""Words the cause when a run cannot start or cannot go on."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.nonlinear.objective import Objective
from lsqfront_server.engine.nonlinear.residual import Matrix

_MOST_NAMED = 5
SADDLE = "The fit stopped at a saddle point, and found no minimum below it. Try another start."
VAGUE = (
    "The cost has stopped falling, but is too flat here to locate a minimum. Start nearer the "
    "answer, set bounds, or use a model with fewer parameters."
)


class BadStartError(ProblemError):
    def __init__(self, obstacle: str) -> None:
        super().__init__(f"{obstacle[:-1]} at the start; every entry must be finite there.")


def bad_residual(values: Array, objective: Objective) -> str:
    if np.isfinite(values).all():
        return "The residual overflows when squared"
    row = int(np.argmin(np.isfinite(values)))
    return f"Entry {objective.entry(row)} of the residual is {_kind(values[row])}"


def bad_jacobian(matrix: Matrix, objective: Objective) -> str:
    entries = sp.coo_array(matrix)
    if np.isfinite(entries.data).all():
        return "The Jacobian overflows when squared"
    place = int(np.argmin(np.isfinite(entries.data)))
    row, column = (int(index[place]) for index in entries.coords)
    return (
        f"Entry ({objective.entry(row)}, {column}) of the Jacobian, the derivative by "
        f"{unknowns(objective.problem, [column])}, is {_kind(entries.data[place])}"
    )


def plateau(idle: list[int], problem: NonlinearProblem) -> str:
    names = unknowns(problem, idle) + (" in combination" if len(idle) > 1 else "")
    return (
        f"The fit stalled on a plateau, where the residual does not change with {names}. Start "
        'nearer the answer, try several starts, or use linearisation="sampled" if the residual '
        "has steps."
    )


def runaway(growing: list[int], problem: NonlinearProblem, involved: Sequence[int] = ()) -> str:
    others = sorted(set(involved) - set(growing))
    following = f", along with changes in {unknowns(problem, others)}" if others else ""
    return (
        "The fit is a runaway: the cost falls towards a plateau as the size of "
        f"{unknowns(problem, growing)} grows without limit{following}. Start nearer the answer, "
        "set bounds, or use a model with fewer parameters."
    )


def diverged(cause: str) -> str:
    return f"Gauss-Newton diverged; use the default method, which damps its steps. {cause}".strip()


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


def unknowns(problem: NonlinearProblem, indices: list[int]) -> str:
    """Names entries of the flat x as the user knows them."""

    def named(index: int) -> str:
        for name, block in problem.blocks.items():
            if index < block.span.stop:
                place = [int(k) for k in np.unravel_index(index - block.start, block.shape)]
                return f"{name}{place or ''}"
        return f"x[{index}]"

    more = " and others" if len(indices) > _MOST_NAMED else ""
    return ", ".join(map(named, indices[:_MOST_NAMED])) + more


def _kind(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
