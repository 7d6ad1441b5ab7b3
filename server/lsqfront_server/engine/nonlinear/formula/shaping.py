"""The operations of a formula that move or add up entries, with NumPy's meanings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.ops import Operator
from lsqfront_server.engine.nonlinear.formula.functions import FUNCTIONS, Function, Kernel
from lsqfront_server.engine.nonlinear.formula.tape import Node, Tape, numbered

_ROOT_OF_SQUARES = Function(np.sqrt, ((lambda y: 0.5 / np.where(y == 0, np.inf, y), "y"),))


def index(tape: Tape, source: Node, key: tuple[Any, ...]) -> Node:
    places = numbered(source.shape)
    arrays = [part for part in key if isinstance(part, np.ndarray) and part.dtype != bool]
    if arrays:
        # Index arrays broadcast against each other, so find the size before making the result.
        rest = places[tuple(0 if any(part is a for a in arrays) else part for part in key)]
        tape.charge(math.prod(np.broadcast_shapes(*(a.shape for a in arrays))) * rest.size)
    positions = np.asarray(places[key])
    if positions.size == 0:
        raise ProblemError("The index selects nothing.")
    return tape.select(source, positions.copy())


def transpose(tape: Tape, source: Node) -> Node:
    return tape.select(source, numbered(source.shape).T.copy())


def reshape(tape: Tape, source: Node, shape: Any) -> Node:
    return tape.select(source, numbered(source.shape).reshape(shape))


def total(tape: Tape, source: Node, axis: Any = None, keepdims: Any = False) -> Node:
    shape = np.empty(source.shape, bool).any(axis=axis, keepdims=True).shape
    rows = np.broadcast_to(numbered(shape), source.shape).ravel()
    entries = (np.ones(rows.size), (rows, np.arange(rows.size)))
    matrix = sp.csr_array(entries, shape=(math.prod(shape), rows.size))
    kept = shape if keepdims else np.empty(shape, bool).squeeze(axis).shape
    return tape.transform(matrix, source, kept)


def mean(tape: Tape, source: Node, axis: Any = None, keepdims: Any = False) -> Node:
    summed = total(tape, source, axis, keepdims)
    return tape.apply(FUNCTIONS["divide"], summed, tape.number(source.size / summed.size))


def norm(tape: Tape, source: Node, axis: Any = None, keepdims: Any = False) -> Node:
    sizes = absolute(tape, source) if source.is_complex else source
    squares = total(tape, tape.apply(FUNCTIONS["square"], sizes), axis, keepdims)
    return tape.apply(_ROOT_OF_SQUARES, squares)


def taking(kernel: Kernel) -> Callable[[Tape, Node], Node]:
    return lambda tape, source: tape.part(kernel, source)


def absolute(tape: Tape, source: Node) -> Node:
    if not source.is_complex:
        return tape.apply(FUNCTIONS["abs"], source)
    return tape.apply(FUNCTIONS["hypot"], tape.part(np.real, source), tape.part(np.imag, source))


def angle(tape: Tape, source: Node) -> Node:
    return tape.apply(FUNCTIONS["arctan2"], tape.part(np.imag, source), tape.part(np.real, source))


def diff(tape: Tape, source: Node, *, axis: Any = -1) -> Node:
    places = numbered(source.shape)
    if places.shape[axis] < 2:
        raise ProblemError("diff needs at least two entries.")
    later, earlier = (tape.select(source, np.delete(places, end, axis)) for end in (0, -1))
    return tape.apply(FUNCTIONS["subtract"], later, earlier)


def cross(tape: Tape, left: Node, right: Node) -> Node:
    if left.shape[-1:] != (3,) or right.shape[-1:] != (3,):
        raise ProblemError("cross needs a last axis of length 3.")

    def product(first: list[int], second: list[int]) -> Node:
        factors = index(tape, left, (..., first)), index(tape, right, (..., second))
        return tape.apply(FUNCTIONS["multiply"], *factors)

    ahead, behind = [1, 2, 0], [2, 0, 1]
    return tape.apply(FUNCTIONS["subtract"], product(ahead, behind), product(behind, ahead))


def clip(tape: Tape, source: Node, lower: Node, upper: Node) -> Node:
    return tape.apply(FUNCTIONS["minimum"], tape.apply(FUNCTIONS["maximum"], source, lower), upper)


def concatenate(tape: Tape, parts: Sequence[Node], axis: Any = 0) -> Node:
    joined = tape.join(parts)
    return tape.select(joined, np.concatenate(_places_when_joined(parts), axis))


def stack(tape: Tape, parts: Sequence[Node], axis: Any = 0) -> Node:
    joined = tape.join(parts)
    return tape.select(joined, np.stack(_places_when_joined(parts), axis))


def product(tape: Tape, left: Node | Operator, right: Node) -> Node:
    """left @ right."""
    inner = right.shape[-2:][:1]
    if not left.shape or left.shape[-1:] != inner:
        raise ProblemError(f"Cannot multiply shapes {left.shape} and {right.shape} with @.")
    if isinstance(left, Operator) or (left.value is not None and len(left.shape) == 2):
        if len(right.shape) <= 2:
            return _fixed_product(tape, left, right)
        if isinstance(left, Operator):
            raise ProblemError("A sparse matrix multiplies only a vector or a matrix.")
    if len(right.shape) == 1:
        return total(tape, tape.apply(FUNCTIONS["multiply"], left, right), -1)
    if len(left.shape) > 1:
        right = index(tape, right, (..., None, slice(None), slice(None)))
    return total(tape, tape.apply(FUNCTIONS["multiply"], index(tape, left, (..., None)), right), -2)


def _fixed_product(tape: Tape, left: Node | Operator, right: Node) -> Node:
    copies = math.prod(right.shape[1:])
    entries = left.size if isinstance(left, Node) else min(left.entries, math.prod(left.shape))
    tape.charge(int(entries + left.shape[0]) * copies)
    matrix = sp.csr_array(left.value) if isinstance(left, Node) else left.to_sparse()
    if copies > 1:
        matrix = sp.kron(matrix, sp.eye_array(copies), format="csr")
    return tape.transform(matrix, right, (left.shape[0], *right.shape[1:]))


def _places_when_joined(parts: Sequence[Node]) -> list[Array]:
    ends = np.cumsum([part.size for part in parts])
    return [numbered(part.shape) + end - part.size for part, end in zip(parts, ends, strict=True)]
