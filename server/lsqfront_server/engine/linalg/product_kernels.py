"""Compiled loops for the products that iterative methods spend their time in."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.threads import summing_kernel

LANES = 8

_VALUES = types.Array(types.float64, 1, "C", readonly=True)
_INDICES = types.Array(types.uint32, 1, "C", readonly=True)
_OUT = types.float64[::1]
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
def _add_lanes(_: Any, out: Any, i: Any, values: Any, j: Any, factor: Any) -> Any:
    """Row i of `out` += factor × row j of `values`, for flat arrays with rows of `LANES`.

    Numba unrolls so short a loop into scalar instructions, which take twice as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)

        def row(place: int) -> Any:
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            rows = builder.bitcast(array.data, vector.as_pointer())
            return builder.gep(rows, [arguments[place + 1]])

        factors = ir.Constant(vector, None)
        for lane in range(LANES):
            factors = builder.insert_element(factors, arguments[4], ir.IntType(32)(lane))
        scaled = builder.fmul(factors, builder.load(row(2), align=8), flags=["contract"])
        total = builder.fadd(builder.load(row(0), align=8), scaled, flags=["contract"])
        builder.store(total, row(0), align=8)

    return types.void(out, types.intp, values, types.intp, factor), generate


@_compiled(_BY_LANES)
def spread_columns(
    pointers: Array, rows: Array, values: Array, sources: Array, x: Array, out: Array
) -> None:
    """Adds CSC columns to `out` in each lane; in lane j, column c takes x[sources[8c + j]]."""
    lanes = np.empty(LANES)
    for column in range(pointers.size - 1):
        for lane in range(LANES):
            lanes[lane] = x[sources[LANES * column + lane]]
        for k in range(pointers[column], pointers[column + 1]):
            _add_lanes(out, rows[k], lanes, 0, values[k])


@_compiled(_BY_LANES)
def gather_columns(
    pointers: Array, rows: Array, values: Array, sources: Array, y: Array, out: Array
) -> None:
    """The adjoint of `spread_columns`."""
    lanes = np.empty(LANES)
    for column in range(pointers.size - 1):
        for lane in range(LANES):
            lanes[lane] = 0.0
        for k in range(pointers[column], pointers[column + 1]):
            _add_lanes(lanes, 0, y, rows[k], values[k])
        for lane in range(LANES):
            out[sources[LANES * column + lane]] += lanes[lane]


@_compiled(types.void(_VALUES, _VALUES, _OUT))
def add_projections(directions: Array, x: Array, out: Array) -> None:
    """Adds the part of x along each of some unit vectors, reading them from memory once."""
    for start in range(0, directions.size, x.size):
        direction = directions[start : start + x.size]
        length = 0.0
        for k in range(x.size):
            length += direction[k] * x[k]
        for k in range(x.size):
            out[k] += length * direction[k]


@_compiled(types.float64(_VALUES, types.intp, types.intp, types.float64, _OUT))
def add_differences(x: Array, span: int, stride: int, weight: float, out: Array) -> float:
    """Adds the weighted gradient of the differences along one axis; returns their cost.

    Neighbours are `stride` apart, within runs of `span` entries.
    """
    cost = 0.0
    for start in range(0, x.size, span):
        for first in range(start, start + span - stride, 2048):
            stop = min(first + 2048, start + span - stride)
            earlier, later = x[first:stop], x[first + stride : stop + stride]
            behind, ahead = out[first:stop], out[first + stride : stop + stride]
            for k in range(earlier.size):
                step = later[k] - earlier[k]
                cost += step * step
                behind[k] -= weight * step
            for k in range(earlier.size):
                ahead[k] += weight * (later[k] - earlier[k])
    return cost
