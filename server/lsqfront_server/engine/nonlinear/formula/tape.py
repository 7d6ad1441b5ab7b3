"""A formula as a list of array operations, with constants folded and repeats shared."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront.errors import ProblemError
from lsqfront_server.engine.nonlinear.formula.functions import Function, Kernel
from lsqfront_server.shortage import NoRoomError

Shape = tuple[int, ...]
MAX_OPERATIONS = 200_000
"""Far beyond any written model and its derivatives. It bounds the work of compiling one."""
BYTES_PER_ENTRY = 16
"""A value at two points."""
STILL_TO_COME = 2
"""A whole fit, with its derivatives and steps, takes about this many times the tape so far."""


@dataclass(eq=False, slots=True)
class Node:
    """An array on the tape. At most one of `function`, `positions`, `matrix` and `part` is set."""

    slot: int
    shape: Shape
    value: Any = None
    """Set where the array does not depend on x."""
    arguments: tuple[Node, ...] = ()
    function: Function | None = None
    positions: Array | None = None
    """The entries of the flat argument that this array picks."""
    matrix: Sparse = None
    """The linear map from the flat argument to this array."""
    part: Kernel | None = None
    """The real part, imaginary part or conjugate. x is real, so it commutes with derivatives."""
    is_mask: bool = False
    is_complex: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Tape:
    """Records operations on x. Each array is charged against the memory before it is made."""

    def __init__(self, size: int, memory_bytes: int) -> None:
        self.x = Node(0, (size,))
        self.nodes = [self.x]
        self.steps: list[tuple[Kernel, int, tuple[int, ...]]] = []
        self._known: dict[Any, Node] = {}
        self._memory_bytes, self._charged = memory_bytes, 0

    def charge(self, entries: int) -> None:
        if len(self.nodes) > MAX_OPERATIONS:
            raise ProblemError(f"The formula has more than {MAX_OPERATIONS:,} operations.")
        self._charged += BYTES_PER_ENTRY * entries
        if self._charged > self._memory_bytes:
            raise NoRoomError(
                f"The formula outgrows the memory limit at an array of {entries:,} entries; "
                "check that the shapes broadcast as intended.",
                STILL_TO_COME * self._charged,
                vectors=8 * entries,
            )

    def constant(self, value: Any) -> Node:
        is_complex = value.dtype.kind == "c"
        scalar = np.complex128 if is_complex else np.float64
        node = Node(len(self.nodes), value.shape, value if value.shape else scalar(value))
        node.is_complex = is_complex
        self.nodes.append(node)
        return node

    def number(self, value: float) -> Node:
        if value not in self._known:
            self._known[value] = self.constant(np.float64(value))
        return self._known[value]

    def record(self, kernel: Kernel, shape: Shape, *arguments: Node) -> Node:
        """The result of a kernel, worked out now if its arguments are constant."""
        is_complex = any(argument.is_complex for argument in arguments)
        self.charge(math.prod(shape) * (1 + is_complex))
        for argument in arguments:
            if argument.value is None:
                break
        else:
            return self.constant(kernel(*[argument.value for argument in arguments]))
        node = Node(len(self.nodes), shape, None, arguments, is_complex=is_complex)
        self.nodes.append(node)
        self.steps.append((kernel, node.slot, tuple([argument.slot for argument in arguments])))
        return node

    def elementwise(self, kernel: Kernel, *arguments: Node) -> Node:
        key = (kernel, *arguments)
        if key not in self._known:
            self._known[key] = self.record(kernel, common_shape(arguments), *arguments)
        return self._known[key]

    def apply(self, function: Function, *arguments: Node) -> Node:
        if function.is_real and any(argument.is_complex for argument in arguments):
            raise ProblemError(
                "Comparing, rounding and the like need real numbers, not complex ones; "
                "take real, imag or abs first."
            )
        node = self.elementwise(function.kernel, *arguments)
        node.function = function
        return node

    def part(self, kernel: Kernel, source: Node) -> Node:
        """`np.real`, `np.imag` or `np.conj` of the source."""
        node = self.elementwise(kernel, source)
        node.part, node.is_complex = kernel, source.is_complex and kernel is np.conj
        return node

    def select(self, source: Node, positions: Array) -> Node:
        if source.value is None and source.positions is not None:
            positions = np.asarray(source.positions.take(positions))
            source = source.arguments[0]
        # `take` gives a scalar for a scalar position, as indexing does, but slowly.
        is_entry = positions.ndim == 0 and len(source.shape) == 1
        pick: Kernel = operator.methodcaller("take", positions)
        node = self.record(
            operator.itemgetter(int(positions)) if is_entry else pick, positions.shape, source
        )
        node.positions, node.is_mask = positions, source.is_mask
        return node

    def transform(self, matrix: Sparse, source: Node, shape: Shape) -> Node:
        node = self.record(lambda value: (matrix @ value.ravel()).reshape(shape), shape, source)
        node.matrix, node.is_complex = matrix, source.is_complex or matrix.dtype.kind == "c"
        return node

    def join(self, parts: Sequence[Node]) -> Node:
        """The flat parts, one after another."""
        if len(parts) == 1 and len(parts[0].shape) == 1:
            return parts[0]
        return self.record(_joined, (sum(part.size for part in parts),), *parts)


def common_shape(nodes: Sequence[Node]) -> Shape:
    shape: Shape = ()
    for node in nodes:
        if node.shape and node.shape != shape:
            try:
                shape = np.broadcast_shapes(shape, node.shape) if shape else node.shape
            except ValueError:
                raise ProblemError(f"Shapes {shape} and {node.shape} do not match.") from None
    return shape


def numbered(shape: Shape) -> Array:
    """Each entry's position in the flat array."""
    return np.arange(math.prod(shape)).reshape(shape)


def _joined(*parts: Any) -> Array:
    return np.concatenate(parts, axis=None)
