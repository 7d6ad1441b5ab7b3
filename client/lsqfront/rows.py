"""Puts new data, shaped as a builder takes it, in the order of an operator's rows."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array, as_finite_real, as_numbers, frozen, require_finite, snapshot
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator, Product
from lsqfront.ops.channels import Channels
from lsqfront.ops.dynamics import Dynamics, Outputs, apply_each
from lsqfront.ops.rays import Rays

Shape: TypeAlias = tuple[int, ...] | None
"""A problem's `shape`."""


def as_rows(
    values: Any, operator: Operator, row_weights: Array | None, x_shape: Shape
) -> Array | None:
    """A checked vector, or a column for each right-hand side."""
    if values is None:
        return None
    data, rows = as_numbers(values, "The data"), operator.shape[0]
    if data.shape == (rows,):
        return _without_gaps(data, data.shape, row_weights)
    if _is_scaled_throughout(operator) and (data.ndim != 2 or len(data) != rows):
        raise ProblemError(
            f"Its b is the reference times a square root of the cost, of shape ({rows},), "
            f"not {data.shape}. To move the reference of `state`, name it 'reference'."
        )
    shape = _usual_shape(operator, x_shape)
    if data.ndim == 0 or (_shape_in_time(operator) and data.shape in (shape[1:], (1, *shape[1:]))):
        data = snapshot(np.broadcast_to(data, shape), data.dtype)
    if data.shape == shape:
        return _without_gaps(data.reshape(rows), shape, row_weights)
    if data.shape[:-1] in (shape, (rows,)) and data.shape[-1]:
        return _without_gaps(data.reshape(rows, -1), data.shape, row_weights)
    shapes = " or ".join(map(str, dict.fromkeys([shape, (rows,)])))
    raise ProblemError(f"The data has shape {data.shape}; give it shape {shapes}.")


def for_each_row(values: Array, what: str, operator: Operator, x_shape: Shape) -> Array:
    """A limit's numbers as a flat array, of one entry or of one for each row."""
    rows = operator.shape[0]
    if values.size == 1 or values.shape in ((rows,), (rows, 1)):
        return values.ravel()
    shapes = [_usual_shape(operator, x_shape), (rows,)]
    if values.shape == shapes[0]:
        return values.ravel()
    if in_time := _shape_in_time(operator):
        count, width = in_time
        if values.shape in ((width,), (1, width), (count, 1)):
            return frozen(np.broadcast_to(values, in_time).flatten())
        shapes = [(width,), in_time]
    listed = " or ".join(map(str, dict.fromkeys(shapes)))
    raise ProblemError(f"{what} has shape {values.shape}; give one number, or shape {listed}.")


def per_time(values: Any, what: str, count: int, width: int) -> Array:
    """A row for each time, from that, or from one row or one number that holds throughout."""
    rows = as_finite_real(values, what)
    if rows.ndim == 1 and width == 1:
        rows = rows[:, None]
    if rows.shape not in ((), (width,), (1, width), (count, width)):
        raise ProblemError(
            f"{what} has shape {np.shape(values)}; give it shape ({width},) or ({count}, {width})."
        )
    return np.broadcast_to(rows, (count, width))


def reference_rows(reference: Any, outputs: Outputs) -> Array | None:
    """The b that puts the zero of a trajectory's state cost at `reference`."""
    if reference is None:
        return None
    states = per_time(reference, "reference", outputs.count, outputs.C.shape[-1])
    return frozen(apply_each(outputs.C, states).ravel())


def _usual_shape(operator: Operator, x_shape: Shape) -> tuple[int, ...]:
    """A row for each time, a sinogram, an image, or else a vector."""
    rows = operator.shape[0]
    if in_time := _shape_in_time(operator):
        return in_time
    if isinstance(operator, Rays):
        return _sinogram_shape(operator)
    return x_shape if x_shape and math.prod(x_shape) == rows else (rows,)


def _shape_in_time(operator: Operator) -> tuple[int, int] | None:
    """For an operator on a trajectory: the number of times, and of rows at each."""
    match operator:
        case Outputs():
            return operator.count, operator.C.shape[-2]
        case Dynamics():
            return operator.steps, operator.layout.states
        case Product(left=Channels() as rates, right=Outputs() as outputs):
            if rates.count == outputs.C.shape[-2]:
                return rates.operator.shape[0], rates.count
    return None


def _sinogram_shape(rays: Rays) -> tuple[int, ...]:
    """The first run of parallel rays is one angle's detectors."""
    directions, count = rays.ends - rays.starts, rays.shape[0]
    is_parallel = np.isclose(directions, directions[:1], rtol=1e-10).all(axis=1)
    detectors = count if is_parallel.all() else int(is_parallel.argmin())
    return (count // detectors, detectors) if detectors > 1 and not count % detectors else (count,)


def _is_scaled_throughout(operator: Operator) -> bool:
    """Whether it is a trajectory's running cost, whose b is not in the units of the state."""
    if not isinstance(operator, Outputs) or operator.times is not None:
        return False
    return not (np.eye(*operator.C.shape[-2:]) == operator.C).all()


def _without_gaps(data: Array, given_shape: tuple[int, ...], row_weights: Array | None) -> Array:
    """NaN may stand only in rows that do not count."""
    if np.isfinite(data).all():
        return data
    if row_weights is not None:
        data = frozen(np.where(row_weights != 0, data.T, 0).T.copy())
    if (gaps := np.isnan(data)).any():
        index = ", ".join(map(str, np.unravel_index(gaps.argmax(), given_shape)))
        raise ProblemError(
            f"The data is NaN or masked at [{index}], where the problem has no gap. Gaps belong to "
            "the structure, so build a new problem for other gaps."
        )
    require_finite(data.reshape(given_shape), "The data")
    return data
