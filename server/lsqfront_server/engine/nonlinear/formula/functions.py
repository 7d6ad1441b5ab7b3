"""The elementwise operations of a formula, each with its partial derivatives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import special

Kernel: TypeAlias = Callable[..., Any]
Partial: TypeAlias = float | str | tuple[Kernel, str]
"""A number, an operand, or a kernel and its operands. Arguments are a, b, c; the result is y."""


class Function(NamedTuple):
    kernel: Kernel
    partials: tuple[Partial, ...]
    is_real: bool = False
    """Whether it is defined for real arguments only."""


def _of_argument(kernel: Kernel, slope: Kernel) -> Function:
    return Function(kernel, ((slope, "a"),))


def _of_result(kernel: Kernel, slope: Kernel) -> Function:
    return Function(kernel, ((slope, "y"),))


def _as_number(test: Kernel) -> Kernel:
    return lambda *operands: test(*operands) * np.float64(1)


def _test(test: Kernel) -> Function:
    return Function(_as_number(test), (0.0, 0.0), is_real=True)


def _share(part: Any, whole: Any) -> Any:
    """part / whole, and 0 at the tip of a cone."""
    return part / np.where(whole == 0, 1.0, whole)


def _sinc_slope(a: Any, y: Any) -> Any:
    series = -(np.pi**2) * a / 3 * (1 - (np.pi * a) ** 2 / 10)
    return np.where(abs(a) < 1e-3, series, (np.cos(np.pi * a) - y) / a)


def _choice(kernel: Kernel, first: Kernel, second: Kernel) -> Function:
    return Function(kernel, ((_as_number(first), "ab"), (_as_number(second), "ab")))


FUNCTIONS = {
    "add": Function(operator.add, (1.0, 1.0)),
    "subtract": Function(operator.sub, (1.0, -1.0)),
    "negative": Function(operator.neg, (-1.0,)),
    "multiply": Function(operator.mul, ("b", "a")),
    "divide": Function(operator.truediv, ((np.reciprocal, "b"), (lambda b, y: -y / b, "by"))),
    # xlogy keeps the derivative of 0**b at 0, where y log a would be NaN.
    "power": Function(operator.pow, ((lambda a, b: b * a ** (b - 1), "ab"), (special.xlogy, "ya"))),
    "mod": Function(operator.mod, (1.0, (lambda a, b: -(a // b), "ab"))),
    "floor_divide": Function(operator.floordiv, (0.0, 0.0)),
    "square": _of_argument(np.square, lambda a: a + a),
    "sqrt": _of_result(np.sqrt, lambda y: 0.5 / y),
    "cbrt": _of_result(np.cbrt, lambda y: 1 / (3 * y * y)),
    "reciprocal": _of_result(np.reciprocal, lambda y: -y * y),
    "exp": Function(np.exp, ("y",)),
    "exp2": _of_result(np.exp2, lambda y: math.log(2) * y),
    "expm1": _of_argument(np.expm1, np.exp),
    "log": _of_argument(np.log, np.reciprocal),
    "log2": _of_argument(np.log2, lambda a: 1 / (math.log(2) * a)),
    "log10": _of_argument(np.log10, lambda a: 1 / (math.log(10) * a)),
    "log1p": _of_argument(np.log1p, lambda a: 1 / (1 + a)),
    "logaddexp": Function(
        np.logaddexp, ((lambda a, y: np.exp(a - y), "ay"), (lambda b, y: np.exp(b - y), "by"))
    ),
    "sin": _of_argument(np.sin, np.cos),
    "cos": _of_argument(np.cos, lambda a: -np.sin(a)),
    "tan": _of_result(np.tan, lambda y: 1 + y * y),
    "sinc": Function(np.sinc, ((_sinc_slope, "ay"),)),
    "arcsin": _of_argument(np.arcsin, lambda a: 1 / np.sqrt((1 - a) * (1 + a))),
    "arccos": _of_argument(np.arccos, lambda a: -1 / np.sqrt((1 - a) * (1 + a))),
    "arctan": _of_argument(np.arctan, lambda a: 1 / (1 + a * a)),
    "arctan2": Function(
        np.arctan2,
        ((lambda a, b: b / (a * a + b * b), "ab"), (lambda a, b: -a / (a * a + b * b), "ab")),
    ),
    "sinh": _of_argument(np.sinh, np.cosh),
    "cosh": _of_argument(np.cosh, np.sinh),
    "tanh": _of_argument(np.tanh, lambda a: np.cosh(a) ** -2),
    "arcsinh": _of_result(np.arcsinh, lambda y: 1 / np.cosh(y)),
    "arccosh": _of_argument(np.arccosh, lambda a: 1 / (np.sqrt(a - 1) * np.sqrt(a + 1))),
    "arctanh": _of_argument(np.arctanh, lambda a: 1 / ((1 - a) * (1 + a))),
    "deg2rad": Function(np.deg2rad, (math.pi / 180,)),
    "rad2deg": Function(np.rad2deg, (180 / math.pi,)),
    "erf": _of_argument(special.erf, lambda a: 2 / math.sqrt(math.pi) * np.exp(-a * a)),
    "erfc": _of_argument(special.erfc, lambda a: -2 / math.sqrt(math.pi) * np.exp(-a * a)),
    "hypot": Function(np.hypot, ((_share, "ay"), (_share, "by"))),
    "abs": _of_argument(np.abs, lambda a: np.copysign(1.0, a)),
    "sign": Function(np.sign, (0.0,)),
    "floor": Function(np.floor, (0.0,)),
    "ceil": Function(np.ceil, (0.0,)),
    "round": Function(np.rint, (0.0,)),
    "maximum": _choice(np.maximum, operator.ge, operator.lt),
    "minimum": _choice(np.minimum, operator.le, operator.gt),
    "where": Function(
        np.where, (0.0, (_as_number(lambda a: a != 0), "a"), (_as_number(np.logical_not), "a"))
    ),
}
_REAL = "mod floor_divide cbrt logaddexp arctan2 deg2rad rad2deg hypot abs sign floor ceil round"
FUNCTIONS |= {
    name: FUNCTIONS[name]._replace(is_real=True) for name in [*_REAL.split(), "maximum", "minimum"]
}
TESTS = {
    "Lt": _test(operator.lt),
    "LtE": _test(operator.le),
    "Gt": _test(operator.gt),
    "GtE": _test(operator.ge),
    "Eq": _test(operator.eq),
    "NotEq": _test(operator.ne),
    "BitAnd": _test(np.logical_and),
    "BitOr": _test(np.logical_or),
}
"""By the name of the operator's class in `ast`. True is 1 and false is 0."""
ALIASES = {
    "absolute": "abs",
    "fabs": "abs",
    "pow": "power",
    "rint": "round",
    "remainder": "mod",
    "radians": "deg2rad",
    "degrees": "rad2deg",
} | {"a" + name[3:]: name for name in FUNCTIONS if name.startswith("arc")}
