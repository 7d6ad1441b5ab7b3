"""A controller's first move, whose rate is measured from the input that it applied last.

A limit on the inputs' rate compares planned inputs. A second limit, on the first input alone,
holds the same sides moved by the last input. So the last input is data, and no unknown.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lsqfront.errors import ProblemError
from lsqfront.limits import AnyLimit, Inequality, NormLimit
from lsqfront.ops.base import Product
from lsqfront.ops.dynamics import Outputs
from lsqfront.rows import per_time

LAST_INPUT = "last_input"


def first_name(rate_name: str) -> str:
    return f"first {rate_name}"


def open_first_move(rate: AnyLimit) -> AnyLimit:
    """The limit that goes with this one on the inputs' rate, before any last input is known."""
    inputs = rate.operator.right
    C = inputs.C if inputs.C.ndim == 2 else inputs.C[0]
    first = Outputs(C, inputs.steps, inputs.groups, inputs.inputs, "input", np.zeros(1))
    if isinstance(rate, Inequality):
        return Inequality(first, -np.inf, np.inf, rate.multipliers)
    return NormLimit(first, np.inf, multipliers=rate.multipliers)


def has_first_move(limits: Mapping[str, AnyLimit], name: str) -> bool:
    first = limits.get(first_name(name))
    if first is None or type(first) is not type(limits.get(name)):
        return False
    match limits[name].operator, first.operator:
        case Product(right=Outputs(source="input")), Outputs(source="input", count=1):
            return True
    return False


def first_moves(limits: Mapping[str, AnyLimit], last_input: Any) -> dict[str, AnyLimit]:
    """The limit on each first move, with the sides of the move after it."""
    moved: dict[str, AnyLimit] = {}
    for name, rate in limits.items():
        if not has_first_move(limits, name):
            continue
        first = limits[first_name(name)]
        last = first.operator.C @ per_time(last_input, LAST_INPUT, 1, first.operator.inputs)[0]
        if isinstance(rate, Inequality):
            side = last + rate.lower[: last.size], last + rate.upper[: last.size]
        else:
            side = (
                rate.at_most[:1],
                last if rate.centre is None else last + rate.centre[: last.size],
            )
        moved[first_name(name)] = first.with_right_hand_side(side)
    if not moved:
        raise ProblemError(
            f"{LAST_INPUT} moves nothing here. Build the trajectory with {LAST_INPUT}, and with a "
            "Limit on the rate of the input that starts at time 1."
        )
    return moved
