"""Reads a formula onto a tape. Python's parser finds the syntax tree; nothing runs it.

A formula is a few lines. `name = expression` names an intermediate array, and every other line
is a block of residuals, or several separated by commas.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.ops import Operator
from lsqfront_server.engine.backend import forking
from lsqfront_server.engine.nonlinear.formula import shaping
from lsqfront_server.engine.nonlinear.formula.functions import ALIASES, FUNCTIONS, TESTS
from lsqfront_server.engine.nonlinear.formula.tape import Node, Tape, numbered
from lsqfront_server.shortage import NoRoomError

MAX_LENGTH, MAX_DEPTH = 20_000, 100
"""Far beyond any written model, and within what Python's parser and stack can take."""

_CONSTANTS = {"pi": math.pi, "e": math.e}
_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "mod",
    ast.FloorDiv: "floor_divide",
}
_SHAPING: dict[str, tuple[Callable[..., Node], int]] = {
    "sum": (shaping.total, 1),
    "mean": (shaping.mean, 1),
    "norm": (shaping.norm, 1),
    "abs": (shaping.absolute, 1),
    "angle": (shaping.angle, 1),
    "real": (shaping.taking(np.real), 1),
    "imag": (shaping.taking(np.imag), 1),
    "conj": (shaping.taking(np.conj), 1),
    "diff": (shaping.diff, 1),
    "reshape": (shaping.reshape, 1),
    "cross": (shaping.cross, 2),
    "clip": (shaping.clip, 3),
    "concatenate": (shaping.concatenate, 0),
    "stack": (shaping.stack, 0),
}
"""Each with its number of array arguments; 0 stands for one list of arrays."""
_TOO_DEEP = f"The formula is nested too deeply (the limit is {MAX_DEPTH}); name its parts."
# Before Python 3.13, `ast.parse` keeps its depth count per process.
_PARSING = forking.held_over_forks(threading.Lock())


def read(problem: NonlinearProblem, tape: Tape) -> Node:
    """Records the problem's formula, and returns its flat residuals."""
    reader = _Reader(problem, tape)
    blocks = []
    for statement in _parse(problem.residual).body:
        try:
            blocks += reader.statement(statement)
        except NoRoomError:
            raise
        except (ValueError, IndexError, TypeError, OverflowError) as error:
            # NumPy's own complaints about an index, axis or shape are clear enough to pass on.
            raise ProblemError(f"Line {statement.lineno} of the formula: {error}") from None
    if not blocks:
        raise ProblemError("The formula has no residual: end it with an expression.")
    residuals = tape.join(blocks)
    if residuals.value is not None:
        raise ProblemError("The formula uses none of the parameters in start.")
    return residuals


def _parse(text: str) -> ast.Module:
    if len(text) > MAX_LENGTH:
        raise ProblemError(
            f"The formula is too long: {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Put numbers in data, and index arrays in place of repeating terms."
        )
    source = "\n".join(line.strip() for line in text.strip().splitlines())
    try:
        with _PARSING:
            # Python warns only of syntax that the grammar goes on to refuse.
            warnings.filterwarnings("ignore", module="<formula>")
            return ast.parse(source, "<formula>")
    except (RecursionError, MemoryError):
        raise ProblemError(_TOO_DEEP) from None
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise ProblemError(_TOO_DEEP) from None
        place = f"line {error.lineno or 1}, column {error.offset or 1}"
        raise ProblemError(f"The formula is malformed at {place}: {error.msg}.") from None
    except ValueError as error:
        raise ProblemError(f"The formula is malformed: {error}.") from None


class _Reader:
    def __init__(self, problem: NonlinearProblem, tape: Tape) -> None:
        self.tape = tape
        self.depth = 0
        self.adds_axes = "None" in problem.residual or "keepdims" in problem.residual
        self.indexed: dict[tuple[Node, str], Node] = {}
        self.names: dict[str, Node | Operator] = {}
        for name, block in problem.blocks.items():
            self.names[name] = tape.select(tape.x, np.asarray(numbered(block.shape) + block.start))
        for name, value in problem.data.items():
            if isinstance(value, Operator):
                self.names[name] = value
            else:
                self.names[name] = node = tape.constant(
                    np.asarray(value, np.result_type(value, float))
                )
                node.is_mask = value.dtype == bool

    def statement(self, tree: ast.stmt) -> list[Node]:
        """The blocks of residuals that a line adds."""
        match tree:
            case ast.Expr(value):
                return self.arrays(value)
            case ast.Assign([ast.Name(name)], value):
                self.define(name, self.array(value))
            case ast.Assign([ast.Tuple(targets)], value):
                values = self.arrays(value)
                if len(values) == 1 and values[0].shape[:1] == (len(targets),):
                    values = [
                        shaping.index(self.tape, values[0], (k,)) for k in range(len(targets))
                    ]
                names = [target.id for target in targets if isinstance(target, ast.Name)]
                if not len(names) == len(targets) == len(values):
                    raise ProblemError("The left of = needs one plain name for each value.")
                for name, node in zip(names, values, strict=True):
                    self.define(name, node)
            case _:
                raise _outside_grammar(tree)
        return []

    def define(self, name: str, node: Node) -> None:
        if name in self.names:
            raise ProblemError(f"{name!r} already has a value; pick another name.")
        self.names[name] = node

    def arrays(self, tree: ast.expr) -> list[Node]:
        parts = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
        return [self.array(part) for part in parts]

    def array(self, tree: ast.expr) -> Node:
        return _require_array(self.operand(tree))

    def operand(self, tree: ast.expr) -> Node | Operator:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ProblemError(_TOO_DEEP)
        result: Node | Operator
        match tree:
            case ast.Name(name):
                result = self.names.get(name) or self.named_constant(name)
            case ast.BinOp():
                result = self.chain(tree)
            case ast.Constant(int() | float() as number):
                result = self.tape.number(float(number))
            case ast.Constant(complex() as imaginary):
                result = self.tape.constant(np.complex128(imaginary))
            case ast.Call(ast.Name(name)):
                result = self.call(ALIASES.get(name, name), tree)
            case ast.UnaryOp(ast.USub(), inner):
                result = self.tape.apply(FUNCTIONS["negative"], self.array(inner))
            case ast.UnaryOp(ast.UAdd(), inner):
                result = self.array(inner)
            case ast.Subscript(inner, key):
                result = self.subscript(self.array(inner), key)
            case ast.Attribute(inner, "T"):
                result = shaping.transpose(self.tape, self.array(inner))
            case ast.Compare(left, [test], [right]) if type(test).__name__ in TESTS:
                result = self.binary(test, self.array(left), self.array(right))
            case ast.List([_, *_]):
                result = shaping.stack(self.tape, self.arrays(tree))
            case _:
                raise _outside_grammar(tree)
        self.depth -= 1
        return result

    def named_constant(self, name: str) -> Node:
        if name not in _CONSTANTS:
            hint = _nearest(name, self.names) or " Put it in start or data."
            raise ProblemError(f"Unknown name {name!r}.{hint}")
        return self.tape.number(_CONSTANTS[name])

    def chain(self, tree: ast.expr) -> Node | Operator:
        """a + b + c + ... leans left, and is read in a loop so that its length is not depth."""
        links = []
        while isinstance(tree, ast.BinOp):
            links.append(tree)
            tree = tree.left
        result = self.operand(tree)
        for link in reversed(links):
            result = self.binary(link.op, result, self.array(link.right))
        return result

    def binary(self, symbol: ast.AST, left: Node | Operator, right: Node) -> Node:
        if isinstance(symbol, ast.MatMult):
            return shaping.product(self.tape, left, right)
        left, kind = _require_array(left), type(symbol)
        short, long = sorted((left.shape, right.shape), key=len)
        if long == (*short, 1) and len(short) == 1 and short != (1,) and not self.adds_axes:
            raise ProblemError(
                f"Shapes {short} and {long} would pair every entry with every other. "
                "Flatten the column, or write a[None, :] if that is meant."
            )
        if kind is ast.Pow and not right.shape and right.value == 2 and not right.is_complex:
            return self.tape.apply(FUNCTIONS["square"], left)
        if kind in _ARITHMETIC:
            return self.tape.apply(FUNCTIONS[_ARITHMETIC[kind]], left, right)
        if kind.__name__ not in TESTS:
            raise ProblemError("^, << and >> are not allowed; write ** for a power.")
        result = self.tape.apply(TESTS[kind.__name__], left, right)
        result.is_mask = True
        return result

    def call(self, name: str, tree: ast.Call) -> Node:
        if name in FUNCTIONS and name not in _SHAPING:
            count = len(FUNCTIONS[name].partials)
            if len(tree.args) != count or tree.keywords:
                raise ProblemError(f"{name} takes {count} argument{'s' * (count > 1)}.")
            return self.tape.apply(FUNCTIONS[name], *[self.array(part) for part in tree.args])
        if name not in _SHAPING:
            hint = _nearest(name, [*FUNCTIONS, *_SHAPING])
            raise ProblemError(f"Unknown function {name!r}.{hint}")
        operation, count = _SHAPING[name]
        arguments: list[Any] = [
            self.array(part) if count else self.arrays(part) for part in tree.args[: count or 1]
        ]
        given = len(arguments)
        arguments += [self.setting(part) for part in tree.args[given:]]
        keywords = {str(word.arg): self.setting(word.value) for word in tree.keywords}
        try:
            inspect.signature(operation).bind(self.tape, *arguments, **keywords)
        except TypeError as error:
            raise ProblemError(f"{name}: {error}.") from None
        if given < (count or 1):
            raise ProblemError(f"{name} takes its arrays by position.")
        return operation(self.tape, *arguments, **keywords)

    def subscript(self, source: Node, tree: ast.expr) -> Node:
        key = self.setting(tree)
        known = source, ast.dump(tree)
        if known not in self.indexed:
            key = key if isinstance(key, tuple) else (key,)
            self.indexed[known] = shaping.index(self.tape, source, key)
        return self.indexed[known]

    def setting(self, tree: ast.expr | None, nested: bool = False) -> Any:
        """An index, axis or shape: whole numbers that do not depend on the parameters."""
        match tree:
            case None | ast.Constant(None):
                return None
            case ast.Constant(value) if value is Ellipsis:
                return value
            case ast.Tuple(parts) if not nested:
                return tuple(self.setting(part, nested=True) for part in parts)
            case ast.Slice(lower, upper, step):
                return slice(*(self.setting(part, nested=True) for part in (lower, upper, step)))
        node = self.array(tree)
        if node.value is None:
            raise ProblemError("An index, axis or shape cannot depend on the parameters.")
        whole = np.real(np.asarray(node.value)).astype(bool if node.is_mask else np.intp)
        if (whole != node.value).any():
            raise ProblemError("An index, axis or shape must hold whole numbers.")
        return whole if whole.ndim else int(whole)


def _require_array(operand: Node | Operator) -> Node:
    if isinstance(operand, Operator):
        raise ProblemError("A sparse matrix or operator can only stand on the left of @.")
    return operand


def _outside_grammar(tree: ast.AST) -> ProblemError:
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute):
        return ProblemError("Attributes are not allowed; call functions by name, as in exp(x).")
    kind = type(tree.value if isinstance(tree, ast.Constant) else tree).__name__
    return ProblemError(
        f"Python's {kind} is not allowed; a formula holds numbers, names, arithmetic, "
        "indexing and elementary functions."
    )


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {word!r}?" for word in difflib.get_close_matches(name, known, 1))
