"""Short vectors for kernels, which the compiler keeps in SIMD registers on any processor.

Numba vectorises only long loops over few arrays, and the butterflies of a transform are neither.
Lanes add and subtract, and a number on their left scales them.
"""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
"""A cache line of floats."""

_intrinsic: Any = intrinsic  # Its stub counts the typing context as an argument.
_register: Any = register_model


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@_register(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        entry = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(entry, WIDTH))


def _address(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, context.get_value_type(_Lanes(kind.dtype)).as_pointer())


def _picked(builder: Any, one: Any, other: Any, places: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), places)
    return builder.shuffle_vector(one, other, mask)


@_intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """`array[start : start + WIDTH]` of a flat array, unchecked."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=4)

    return _Lanes(array.dtype)(array, types.intp), generate


@_intrinsic
def store(_: Any, array: Any, start: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, values), generate


@_intrinsic
def interleaved(_: Any, one: Any, other: Any) -> Any:
    """Their entries in turn: the first half of those, and the second."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = [k // 2 + k % 2 * WIDTH for k in range(2 * WIDTH)]
        halves = [
            _picked(builder, arguments[0], arguments[1], places[k : k + WIDTH]) for k in (0, WIDTH)
        ]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(one, 2)(one, other), generate


def _define(function: Any, instruction: str) -> None:
    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            one, other = arguments
            if left != right:
                one = builder.insert_element(other, one, ir.IntType(32)(0))
                one = _picked(builder, one, one, [0] * WIDTH)
            return getattr(builder, instruction)(one, other, flags=["contract"])

        return right(right if left == right else right.dtype, right), generate

    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(b, _Lanes) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
