"""Extends a tape with the operations that give its exact sparse Jacobian.

Runs of elementwise operations are differentiated in reverse, down to the arrays that indexing,
sums and products feed them. Those are linear maps, so their Jacobians follow forwards. Patterns
are worked out here, once; only the entries are left on the tape.
"""

from __future__ import annotations

import heapq
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.nonlinear.formula.functions import Partial
from lsqfront_server.engine.nonlinear.formula.tape import Node, Shape, Tape, numbered


@dataclass(frozen=True)
class Jacobian:
    """A CSR matrix with sorted columns, a row for each entry of an array."""

    starts: Array
    columns: Array
    entries: Node

    @property
    def rows(self) -> Array:
        return np.repeat(np.arange(self.starts.size - 1), np.diff(self.starts))


def chain(outer: Any, inner: Any) -> Any:
    """The chain rule's product, with 0 × NaN = 0: a branch that has no say cannot spoil it."""
    return np.where((outer == 0) | (inner == 0), 0.0, outer * inner)


def differentiate(tape: Tape, result: Node) -> Jacobian:
    return _Differentiator(tape).run(result)


class _Differentiator:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.one = tape.number(1.0)
        self.known: dict[Node, Jacobian] = {}

    def run(self, result: Node) -> Jacobian:
        # Two passes over the tape in place of recursion, which a long formula would exhaust.
        needed, slopes = {result}, {}
        nodes = self.tape.nodes[1 : result.slot + 1]
        for node in reversed(nodes):
            if node in needed and node.function is not None and node.value is None:
                slopes[node] = self.slopes(node)
                needed.update(leaf for leaf in slopes[node] if not self.is_parameter(leaf))
            elif node in needed:
                needed.update(node.arguments)
        for node in nodes:
            if node in slopes:
                self.known[node] = self.combined(node.shape, slopes[node])
            elif node in needed:
                self.known[node] = self.linear(node)
        return self.known[result]

    def is_parameter(self, node: Node) -> bool:
        return node.positions is not None and node.arguments[0] is self.tape.x

    def slopes(self, root: Node) -> dict[Node, Node]:
        """The derivative of each entry of the root by the matching entry of each input."""
        tape = self.tape
        slopes, pending = {root: self.one}, [-root.slot]
        while pending:
            node = tape.nodes[-heapq.heappop(pending)]
            if node.function is None:
                continue
            outer = slopes.pop(node)
            for argument, rule in zip(node.arguments, node.function.partials, strict=True):
                if argument.value is not None or rule == 0.0:
                    continue
                slope = self.times(outer, self.partial(node, rule))
                if argument in slopes:
                    slope = tape.elementwise(operator.add, slopes[argument], slope)
                else:
                    heapq.heappush(pending, -argument.slot)
                slopes[argument] = slope
        return slopes

    def partial(self, node: Node, rule: Partial) -> Node:
        def operand(letter: str) -> Node:
            return node if letter == "y" else node.arguments["abc".index(letter)]

        if isinstance(rule, tuple):
            return self.tape.elementwise(rule[0], *map(operand, rule[1]))
        return operand(rule) if isinstance(rule, str) else self.tape.number(rule)

    def times(self, outer: Node, inner: Node) -> Node:
        if outer is self.one or inner is self.one:
            return inner if outer is self.one else outer
        return self.tape.elementwise(chain, outer, inner)

    def empty(self, rows: int) -> Jacobian:
        return Jacobian(np.zeros(rows + 1, int), np.zeros(0, int), self.tape.constant(np.zeros(0)))

    def linear(self, node: Node) -> Jacobian:
        if node.value is not None:
            return self.empty(node.size)
        if node.positions is not None and self.is_parameter(node):
            ones = self.tape.constant(np.ones(node.size))
            return Jacobian(np.arange(node.size + 1), node.positions.ravel(), ones)
        parts = [self.known[argument] for argument in node.arguments]
        if node.positions is not None:
            return self.picked(parts[0], node.positions.ravel())
        if node.part is not None:
            return replace(parts[0], entries=self.tape.part(node.part, parts[0].entries))
        if node.matrix is not None:
            picked = self.picked(parts[0], node.matrix.indices)
            factors = self.tape.constant(np.repeat(node.matrix.data, np.diff(picked.starts)))
            entries = self.times(factors, picked.entries)
            return self.merged(
                node.size, [Jacobian(picked.starts[node.matrix.indptr], picked.columns, entries)]
            )
        counts = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        columns = np.concatenate([part.columns for part in parts])
        return Jacobian(np.cumsum(counts), columns, self.tape.join([p.entries for p in parts]))

    def picked(self, source: Jacobian, rows: Array) -> Jacobian:
        counts = np.diff(source.starts)[rows]
        starts = np.concatenate([[0], np.cumsum(counts)])
        self.tape.charge(int(starts[-1]))
        places = np.arange(starts[-1]) + np.repeat(source.starts[rows] - starts[:-1], counts)
        return Jacobian(starts, source.columns[places], self.tape.select(source.entries, places))

    def combined(self, shape: Shape, slopes: dict[Node, Node]) -> Jacobian:
        """Σ diag(slope) × the input's Jacobian, with each input broadcast to the shape."""
        size = math.prod(shape)
        if not slopes:
            return self.empty(size)
        if all(map(self.is_parameter, slopes)):
            return self.side_by_side(shape, slopes)
        parts = []
        for leaf, slope in slopes.items():
            part = self.known.get(leaf) or self.linear(leaf)
            if leaf.shape != shape:
                part = self.picked(part, _spread(leaf.shape, shape))
            if slope.shape:
                slope = self.tape.select(slope, _spread(slope.shape, shape)[part.rows])
            parts.append(Jacobian(part.starts, part.columns, self.times(slope, part.entries)))
        return self.merged(size, parts)

    def side_by_side(self, shape: Shape, slopes: dict[Node, Node]) -> Jacobian:
        """Where every input is picked from x, each row is just the slopes."""
        leaves = sorted(slopes, key=lambda leaf: np.asarray(leaf.positions).item(0))
        size, width = math.prod(shape), len(leaves)

        kind = complex if any(slope.is_complex for slope in slopes.values()) else float

        def interleaved(*values: Any, dtype: type = kind) -> Array:
            table: Array = np.empty((*shape, width), dtype)
            for place, value in enumerate(values):
                table[..., place] = value
            return table.ravel()

        entries = self.tape.record(interleaved, (size * width,), *map(slopes.__getitem__, leaves))
        columns = interleaved(*(leaf.positions for leaf in leaves), dtype=int)
        result = Jacobian(np.arange(0, columns.size + 1, width), columns, entries)
        table = columns.reshape(size, width)
        return result if (table[:, 1:] > table[:, :-1]).all() else self.merged(size, [result])

    def merged(self, rows: int, parts: list[Jacobian]) -> Jacobian:
        """The sum of matrices whose rows may be unsorted and may repeat a column."""
        width = self.tape.x.size
        keys = np.concatenate([part.rows * width + part.columns for part in parts])
        if len(parts) == 1 and (keys[1:] > keys[:-1]).all():
            return parts[0]
        entries = self.tape.join([part.entries for part in parts])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_new = np.diff(keys, prepend=-1) > 0
        if is_new.all():
            entries = self.tape.select(entries, order)
        else:
            keys, groups = keys[is_new], np.empty_like(order)
            groups[order] = np.cumsum(is_new) - 1
            entries = self.tape.record(lambda v: _sums(groups, v), keys.shape, entries)
        return Jacobian(np.searchsorted(keys, np.arange(rows + 1) * width), keys % width, entries)


def _sums(groups: Array, values: Array) -> Array:
    sums = np.bincount(groups, values.real)
    return sums + 1j * np.bincount(groups, values.imag) if values.dtype.kind == "c" else sums


def _spread(shape: Shape, onto: Shape) -> Array:
    """For each entry of a broadcast array, its position in the original."""
    return np.broadcast_to(numbered(shape), onto).ravel()
