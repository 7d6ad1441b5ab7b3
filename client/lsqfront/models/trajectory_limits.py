"""Limits on a trajectory's states, inputs and outputs, and on their rates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from lsqfront.arrays import Array, as_finite_real
from lsqfront.errors import ProblemError
from lsqfront.limits import AnyLimit, Inequality, NormLimit
from lsqfront.ops.base import Operator, as_operator
from lsqfront.ops.channels import Channels
from lsqfront.ops.differences import Differences
from lsqfront.ops.dynamics import Dynamics, Layout, Outputs, as_times


@dataclass(frozen=True, eq=False)
class Limit:
    """At each time, keeps a vector between `lower` and `upper`, or within `at_most` of `centre`.

    The vector is the block that `on` names, times the matrix `output` if there is one. With
    `rate` it is the change in that since the time before. The numbers hold throughout, or have a
    row for each time. `times` defaults to all, but for time 0 of a state, which is given.
    """

    lower: Any = None
    upper: Any = None
    _: KW_ONLY
    at_most: Any = None
    centre: Any = None
    on: str = "state"
    output: Any = None
    rate: bool = False
    times: Any = None
    multipliers: bool = True


def as_constraint(limit: Limit, dynamics: Dynamics, block_names: Sequence[str]) -> AnyLimit:
    """`block_names` are those of each group of states, and then of the input."""
    has_sides = limit.lower is not None or limit.upper is not None
    if has_sides == (limit.at_most is not None) or (has_sides and limit.centre is not None):
        raise ProblemError("Give either lower and upper, or at_most and centre.")
    source, C = _block(limit.on, dynamics.layout, block_names)
    if limit.output is not None:
        output = np.atleast_2d(as_finite_real(limit.output, "output"))
        if output.shape[-1] != len(C):
            raise ProblemError(
                f"output has {output.shape[-1]} columns; {limit.on!r} has {len(C)} entries."
            )
        C = output @ C
    operator: Operator
    if limit.rate:
        operator = _rates(dynamics.outputs(C, source=source), limit.times)
    elif limit.times is None and source == "state":
        operator = dynamics.outputs(C, np.arange(1, dynamics.steps + 1))
    else:
        operator = dynamics.outputs(C, limit.times, source)
    if has_sides:
        return Inequality(operator, limit.lower, limit.upper, limit.multipliers)
    return NormLimit(operator, limit.at_most, limit.centre, C.shape[-2], limit.multipliers)


def covers_first_move(limit: Limit, constraint: AnyLimit) -> bool:
    """Whether it limits the inputs' rate from the earliest time at which they have one."""
    is_input_rate = limit.rate and constraint.operator.right.source == "input"
    return is_input_rate and (limit.times is None or bool(as_times(limit.times)[0] == 1))


def _block(name: str, layout: Layout, block_names: Sequence[str]) -> tuple[str, Array]:
    """Whether a block is of the state or the input, and the matrix that picks it from that."""
    state, inputs = np.eye(layout.states), ("input", np.eye(layout.inputs))
    groups = [("state", rows) for rows in np.split(state, np.cumsum(layout.groups)[:-1])]
    blocks = dict(zip(block_names, [*groups, inputs], strict=True))
    blocks |= {"state": ("state", state), "input": inputs}
    if not isinstance(name, str) or name not in blocks:
        raise ProblemError(f"on must be one of {', '.join(map(repr, blocks))}, not {name!r}.")
    return blocks[name]


def _rates(outputs: Outputs, times: Any) -> Operator:
    if outputs.count == 1:
        raise ProblemError("A rate of the input needs at least two steps.")
    differences: Operator = Differences(outputs.count)
    if times is not None:
        times = as_times(times, outputs.count - 1)
        if not times.all():
            raise ProblemError("A rate is the change since the time before, so times start at 1.")
        differences = as_operator(differences.to_sparse()[times - 1])
    rates: Operator = Channels(differences, outputs.C.shape[-2]) @ outputs
    return rates
