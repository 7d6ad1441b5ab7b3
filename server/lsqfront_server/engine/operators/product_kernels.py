"""Compiled loops for the products that iterative methods spend their time in."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import (
    even_edges,
    inlined,
    over_ranges,
    summing_kernel,
    unsigned,
)

LANES = 8
"""One for each symmetry of a square, and a whole cache line of doubles."""

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_VALUES = types.Array(types.float64, 1, "C", readonly=True)
_INDICES = types.Array(types.uint32, 1, "C", readonly=True)
_OUT = types.float64[::1]
_RANGE = types.intp, types.intp
_BY_ROWS = _INDICES, _INDICES, _INDICES, _VALUES
_BY_LANES = types.void(_INDICES, _INDICES, _VALUES, _INDICES, _VALUES, _OUT)


def _compiled(signature: Any) -> Any:
    """One signature, compiled on import, serves both read-only and writable arrays."""

    def decorate(function: Any) -> Any:
        kernel = summing_kernel(function)
        kernel.compile(signature)
        kernel.disable_compile()
        return kernel

    return decorate


_intrinsic: Any = intrinsic  # Its stub counts the typing context as an argument.


@_intrinsic
def _new_lanes(_: Any) -> Any:
    """Zeros on the stack, which the compiler can then keep in registers."""
    pointer = types.CPointer(types.float64)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        lanes = cgutils.alloca_once(builder, _VECTOR, zfill=True)
        return builder.bitcast(lanes, context.get_value_type(pointer))

    return pointer(), generate


@_intrinsic
def _add_lanes(_: Any, out: Any, i: Any, values: Any, j: Any, factor: Any) -> Any:
    """Row i of `out` += factor × row j of `values`, for flat arrays with rows of `LANES`.

    Numba unrolls so short a loop into scalar instructions, which take twice as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row(place: int) -> Any:
            kind, start = signature.args[place], arguments[place]
            if isinstance(kind, types.Array):
                start = context.make_array(kind)(context, builder, start).data
            rows = builder.bitcast(start, _VECTOR.as_pointer())
            return builder.gep(rows, [arguments[place + 1]])

        factors = ir.Constant(_VECTOR, None)
        for lane in range(LANES):
            factors = builder.insert_element(factors, arguments[4], ir.IntType(32)(lane))
        scaled = builder.fmul(factors, builder.load(row(2), align=8), flags=["contract"])
        total = builder.fadd(builder.load(row(0), align=8), scaled, flags=["contract"])
        builder.store(total, row(0), align=8)

    return types.void(out, types.intp, values, types.intp, factor), generate


@inlined
def _row_times(first: int, stop: int, columns: Array, values: Array, x: Array) -> float:
    total = 0.0
    for k in range(first, stop):
        total += values[k] * x[columns[k]]
    return total


@inlined
def _add_row(
    first: int, stop: int, columns: Array, values: Array, factor: float, out: Array
) -> None:
    for k in range(first, stop):
        out[columns[k]] += factor * values[k]


@_compiled(types.void(*_BY_ROWS, _VALUES, _OUT))
def multiply_rows(
    rows: Array, pointers: Array, columns: Array, values: Array, x: Array, out: Array
) -> None:
    """Sets some rows of Ax, for a CSR matrix."""
    for row in rows:
        out[row] = _row_times(pointers[row], pointers[row + 1], columns, values, x)


@_compiled(types.void(*_BY_ROWS, _VALUES, _OUT))
def add_rows(
    rows: Array, pointers: Array, columns: Array, values: Array, y: Array, out: Array
) -> None:
    """Adds those rows' share of Aᵀy."""
    for row in rows:
        _add_row(pointers[row], pointers[row + 1], columns, values, y[row], out)


@_compiled(types.float64(*_BY_ROWS, _VALUES, _VALUES, _VALUES, types.float64, _OUT))
def add_row_gradients(
    rows: Array,
    pointers: Array,
    columns: Array,
    values: Array,
    x: Array,
    target: Array,
    row_weights: Array,
    weight: float,
    out: Array,
) -> float:
    """Adds those rows' share of weight × AᵀW(Ax − b) in one pass, and returns their cost.

    An empty `target` stands for zeros, and empty `row_weights` for ones.
    """
    cost = 0.0
    for row in rows:
        first, stop = pointers[row], pointers[row + 1]
        misfit = _row_times(first, stop, columns, values, x)
        if target.size:
            misfit -= target[row]
        weighted = misfit * row_weights[row] if row_weights.size else misfit
        cost += weighted * misfit
        _add_row(first, stop, columns, values, weight * weighted, out)
    return cost


@_compiled(_BY_LANES)
def spread_columns(
    pointers: Array, rows: Array, values: Array, sources: Array, x: Array, out: Array
) -> None:
    """Adds CSC columns to `out` in each lane; in lane j, column c takes x[sources[8c + j]]."""
    for column in range(pointers.size - 1):
        lanes = _new_lanes()
        for lane in range(LANES):
            lanes[lane] = x[sources[unsigned(LANES * column + lane)]]
        for k in range(pointers[column], pointers[column + 1]):
            _add_lanes(out, rows[k], lanes, 0, values[k])


@_compiled(_BY_LANES)
def gather_columns(
    pointers: Array, rows: Array, values: Array, sources: Array, y: Array, out: Array
) -> None:
    """The adjoint of `spread_columns`."""
    for column in range(pointers.size - 1):
        lanes = _new_lanes()
        for k in range(pointers[column], pointers[column + 1]):
            _add_lanes(lanes, 0, y, rows[k], values[k])
        for lane in range(LANES):
            out[sources[unsigned(LANES * column + lane)]] += lanes[lane]


@_compiled(types.void(*_RANGE, types.float64[:, ::1], _VALUES, _VALUES, _OUT, _OUT))
def add_projections(
    first: int, stop: int, directions: Array, x: Array, y: Array, of_x: Array, of_y: Array
) -> None:
    """Adds the parts of x and of y along some unit vectors, which it takes four at a time."""
    for row in range(first, stop, 4):
        a, b, c, d = directions[row], directions[row + 1], directions[row + 2], directions[row + 3]
        ax = bx = cx = dx = ay = by = cy = dy = 0.0
        for k in range(x.size):
            ax, bx, cx, dx = ax + a[k] * x[k], bx + b[k] * x[k], cx + c[k] * x[k], dx + d[k] * x[k]
            ay, by, cy, dy = ay + a[k] * y[k], by + b[k] * y[k], cy + c[k] * y[k], dy + d[k] * y[k]
        for k in range(x.size):
            along_x = ax * a[k] + bx * b[k] + cx * c[k] + dx * d[k]
            along_y = ay * a[k] + by * b[k] + cy * c[k] + dy * d[k]
            of_x[k] += along_x
            of_y[k] += along_y


@_compiled(types.float64(*_RANGE, types.intp[::1], _VALUES, types.float64, _OUT))
def _add_differences(
    first: int, stop: int, spans: Array, x: Array, weight: float, out: Array
) -> float:
    """Adds the weighted gradient of a grid's differences at some cells; returns their cost.

    On each axis, neighbours are the next of the `spans` apart, within runs of its own.
    """
    cost = 0.0
    for low in range(first, stop, 4096):
        high = min(low + 4096, stop)
        for axis in range(spans.size - 1):
            span, stride = spans[axis], spans[axis + 1]
            for run in range(low - low % span, high, span):
                start, end = max(run, low), min(run + span - stride, high)
                own, ahead, sums = x[start:end], x[start + stride :], out[start:end]
                for k in range(own.size):
                    step = ahead[k] - own[k]
                    cost += step * step
                    sums[k] -= weight * step
                start, end = max(run + stride, low), min(run + span, high)
                own, behind, sums = x[start:end], x[start - stride :], out[start:end]
                for k in range(own.size):
                    sums[k] += weight * (own[k] - behind[k])
    return cost


def add_laplacian(grid: tuple[int, ...], total: Array, weight: float, x: Array) -> float:
    """Adds weight × DᵀDx to `total` for a grid's differences D, and returns ‖Dx‖²."""
    spans = np.array([math.prod(grid[axis:]) for axis in range(len(grid) + 1)])
    edges = even_edges(x.size, x)
    return float(sum(over_ranges(_add_differences, edges, spans, x.ravel(), weight, total)))
