"""Pieces of 1, 2, 4, … steps of a time-invariant problem, each made of two of the size before.

This is the doubling form of the Riccati recursion (Anderson, "Second-order convergent algorithms
for the steady-state Riccati equation", 1978). Without a cost on the states, G is the Gramian.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.solvers.riccati.pieces import Pieces, Trace, block_of, pairs_of, runs
from lsqfront_server.engine.solvers.riccati.precision import (
    Wide,
    coarse,
    definite_inverse,
    solve,
    wide,
)
from lsqfront_server.engine.solvers.riccati.structure import Structure

MAX_GROWTH = 16.0
"""An unstable mode may grow this much within a piece; more would drown the other modes."""
TABLE_LEVEL = 6
"""Pieces of up to 2⁶ steps are filled in by one product with a table."""


@dataclass(frozen=True, eq=False)
class Level:
    """The pieces of 2ʲ steps."""

    block: Array
    """The block, stacked on its coarser copy."""
    halves: Array
    """The two maps from a piece's pair to the pairs of its halves."""
    roots: Array
    """Stacked F with ‖F pair‖ the norm of each block of x, of its rounding, and of each cost."""


class Doubling(Pieces):
    """Cuts the time between targets into as few pieces as it can."""

    def __init__(self, structure: Structure, weights: Array) -> None:
        self._layout = layout = structure.layout
        n, m = layout.states, layout.inputs
        squares = 2 * len(layout.widths) + len(structure.running) + 8
        require_fit(
            64.0 * (n + m) ** 2 * squares * layout.steps.bit_length(),
            structure.model.memory_bytes,
            "the levels",
        )
        costs = {"state": np.zeros((n, n), Wide), "input": np.zeros((m, m), Wide)}
        for cost in structure.running:
            costs[cost.source] += weights[cost.term] * (wide(cost.C).T @ cost.C)
        self.final_cost = costs["state"]
        A, B = wide(structure.dynamics.A), structure.dynamics.B
        R_inverse, self.inversion_error = definite_inverse(costs["input"], "some input has no cost")
        gain = R_inverse @ B.T

        state, self._costate = np.eye(n, 2 * n), np.eye(n, 2 * n, n)
        sources = {"state": state, "input": gain.astype(float) @ self._costate}
        self._readouts = [*np.split(state, np.cumsum(layout.groups)[:-1]), sources["input"]]
        measured = [*self._readouts, *map(np.zeros_like, self._readouts)]
        measured += [cost.C @ sources[cost.source] for cost in structure.running]
        roots = np.stack([_root(np.vstack([rows, np.zeros((2 * n, 2 * n))])) for rows in measured])
        self._final_roots = roots[:, :, :n]

        stops = np.unique(np.concatenate([[0, layout.steps], structure.rows.times]))
        gaps = np.diff(stops)
        block = block_of(A, B @ gain, costs["state"])
        self._levels = [Level(np.stack([block, coarse(block)]), np.zeros(0), roots)]
        while 2 ** len(self._levels) <= max(gaps.max(), min(2 * n, layout.steps)) and (
            level := self._doubled()
        ):
            self._levels.append(level)
        self._blocks = np.stack([level.block for level in self._levels], axis=1)
        self._roots = np.stack([level.roots.mT for level in self._levels], axis=1)
        self._cut(gaps, structure.model.memory_bytes)

    def blocks(self, run: slice) -> Array:
        return np.asarray(self._blocks[0].astype(float)[self._piece_levels[run]])

    def act(self, pairs: Array, coarsely: bool) -> Array:
        blocks = self._blocks[int(coarsely), self._batch_levels].astype(pairs.dtype)
        result = np.empty((len(pairs) + 1, pairs.shape[1]), pairs.dtype)
        result[self._batches] = np.einsum("bij,bkj->bki", blocks, self._batched(pairs))
        return result[:-1]

    def forcing(self) -> Array:
        return np.zeros((len(self.times), 2 * self._layout.states), Wide)

    def norms(self, path: Array, is_change: bool) -> Array:
        return self._norms(path, slice(len(self._readouts)))

    def trace(self, path: Array) -> Trace:
        count, norms = len(self._readouts), self._norms(path, slice(None))
        sizes, rounding, costs = norms[:count], norms[count : 2 * count], norms[2 * count :]
        return Trace(sizes, 8 * EPS * (rounding + sizes), costs**2, lambda: self._fill(path))

    def costates(self, path: Array) -> Array:
        costates = np.empty((self._layout.steps, self._layout.states))
        self._expand(path, [self._costate], [costates])
        return costates.ravel()

    def _doubled(self) -> Level | None:
        """The next level, or None where it would be inaccurate."""
        n, last = self._layout.states, self._levels[-1]
        try:
            block, middle = _joined(last.block[0], refinements=2, rounded=wide)
            # Fewer refinements make the coarser copy reveal a refinement that has not converged.
            block = np.stack(
                [block, _joined(coarse(last.block[1]), refinements=1, rounded=coarse)[0]]
            )
        except np.linalg.LinAlgError:
            return None
        rounded = block[0].astype(float)
        if not np.isfinite(rounded).all():
            return None
        if np.abs(np.linalg.eigvals(rounded[n:, :n])).max() > MAX_GROWTH:
            return None
        halves = np.stack([np.eye(2 * n), np.eye(2 * n)])
        halves[0, n:], halves[1, :n] = middle[n:], middle[:n]

        # Splitting a pair rounds each product, and each error reaches x as that entry would.
        count = len(self._readouts)
        variances = (last.roots[:count] ** 2).sum(axis=1) @ (halves**2).sum(axis=0)
        fresh = np.zeros_like(last.roots)
        fresh[count : 2 * count] = np.sqrt(variances)[:, None] * np.eye(2 * n)
        return Level(block, halves, _root(np.hstack([*(last.roots @ h for h in halves), fresh])))

    def _cut(self, gaps: Array, memory_bytes: int) -> None:
        """Writes each gap between targets in binary, longest pieces first."""
        n, top = self._layout.states, len(self._levels) - 1
        descending = np.arange(top, -1, -1)
        counts = gaps[:, None] >> descending
        counts[:, 1:] &= 1
        require_fit(counts.sum() * 200.0 * n * (n + 2), memory_bytes, "the pieces")
        self._piece_levels = np.repeat(np.tile(descending, len(gaps)), counts.ravel())
        self._members = [np.flatnonzero(self._piece_levels == j) for j in range(top + 1)]
        self.times = np.append(0, np.cumsum(1 << self._piece_levels))
        # Equal batches, each of one level and padded with −1, let one call serve all pieces.
        width = len(self._piece_levels) // (4 * len(self._levels)) + 1
        padded = [np.append(members, [-1] * (-len(members) % width)) for members in self._members]
        self._batches = np.concatenate(padded).astype(int).reshape(-1, width)
        self._batch_levels = self._piece_levels[self._batches[:, 0]]

        spread = np.sqrt(np.abs(np.diagonal(self._blocks[0], axis1=1, axis2=2)[:, n:])).astype(
            float
        )
        gap_levels = np.minimum(np.log2(np.maximum(gaps, 2 * n)).astype(int), top)
        levels = np.repeat(gap_levels, counts.sum(axis=1))
        self.scales = np.where(spread > 0, spread, 1.0)[np.append(levels[0], levels)]

    def _norms(self, path: Array, which: slice) -> Array:
        path = path.astype(float)
        pairs, last = self._batched(pairs_of(path)), path[-1, self._layout.states :]
        return np.array(
            [
                math.hypot(norm((pairs @ roots[self._batch_levels]).ravel()), norm(final @ last))
                for roots, final in zip(self._roots[which], self._final_roots[which], strict=True)
            ]
        )

    def _batched(self, pairs: Array) -> Array:
        return np.concatenate([pairs, np.zeros_like(pairs[:1])])[self._batches]

    def _fill(self, path: Array) -> Array:
        x = np.empty(self._layout.size)
        views = self._layout.views(x)
        self._expand(path, self._readouts, views)
        for readout, view in zip(self._readouts[:-1], views, strict=False):
            view[-1] = readout[:, : self._layout.states] @ path[-1, self._layout.states :]
        return x

    def _expand(self, path: Array, readouts: list[Array], outputs: list[Array]) -> None:
        """Writes readout @ (sₜ, pₜ₊₁) into row t of its output, for every step t."""
        knot_pairs = pairs_of(path).astype(float)
        width = knot_pairs.shape[1]
        tables = [[readout[None] for readout in readouts]]
        for level in self._levels[1 : TABLE_LEVEL + 1]:
            tables.append([np.vstack([t @ half for half in level.halves]) for t in tables[-1]])
        pairs, starts = knot_pairs[:0], self.times[:0]
        for j, level in reversed(list(enumerate(self._levels))):
            pairs = np.vstack([pairs, knot_pairs[self._members[j]]])
            starts = np.append(starts, self.times[self._members[j]])
            if j >= len(tables):
                pairs = (pairs @ level.halves.reshape(-1, width).T).reshape(-1, width)
                starts = (starts[:, None] + [0, 1 << (j - 1)]).ravel()
            elif len(starts):
                for table, output in zip(tables[j], outputs, strict=True):
                    _scatter(pairs, table.reshape(-1, width).T.copy(), starts, output)
                pairs, starts = pairs[:0], starts[:0]


def _joined(
    block: Array, refinements: int, rounded: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The block of two such pieces in a row, and the map from its pair to the middle (s, p)."""
    n = len(block) // 2
    H, Phi, G = block[:n, :n], -block[n:, :n], -block[n:, n:]
    coupling, sides = np.eye(2 * n, dtype=block.dtype), np.zeros_like(block)
    coupling[:n, n:], coupling[n:, :n] = -G, H
    sides[:n, :n], sides[n:, n:] = Phi, Phi.T
    middle = rounded(solve(coupling, sides, refinements))
    joined = -np.vstack([np.dot(Phi.T, middle[n:]), np.dot(Phi, middle[:n])])
    joined[:n, :n] += H
    joined[n:, n:] -= G
    return rounded(joined), middle


def _scatter(pairs: Array, table: Array, starts: Array, output: Array) -> None:
    """Writes each pair times the table into the rows of `output` from its start."""
    length = table.shape[1]
    windows = sliding_window_view(output.reshape(-1), length, writeable=True)[:: output.shape[1]]
    for run in runs(len(starts), length):
        windows[starts[run]] = pairs[run] @ table


def _root(rows: Array) -> Array:
    """A square matrix with the same norms of products as these rows."""
    return np.asarray(np.linalg.qr(rows, mode="r"))
