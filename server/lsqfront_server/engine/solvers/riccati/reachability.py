"""Finds the exact rows that the inputs cannot move, once the rows before them hold.

It follows the subspace in which the state is still free, by Gaussian elimination. An entry counts
as zero only where its terms cancel, a test that neither units nor the time between targets affect.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import Dynamics
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.solvers.riccati.structure import Rows

CANCELLED = 1e-13
"""A sum this far below its terms is within a few hundred roundings of zero."""


class Reachability:
    def __init__(self, dynamics: Dynamics) -> None:
        self._A, self._B = dynamics.A, dynamics.B
        self._is_constant = self._A.ndim == self._B.ndim == 2
        A, B = (_stack(matrix).any(axis=0) for matrix in (self._A, self._B))
        self._moved = B.any(axis=1)
        for _ in A:
            self._moved |= A @ self._moved
        self._everything = np.eye(len(A))[:, self._moved]
        """The states that some chain of nonzero entries links to an input."""

    def independent(self, rows: Rows) -> Array:
        """Marks the rows that do not follow from the start, earlier times and earlier rows."""
        order = np.argsort(rows.times, kind="stable")
        times, C = rows.times[order], rows.C[order]
        edges = np.flatnonzero(np.diff(times, prepend=-1, append=-1)).tolist()
        free, now = self._everything[:, :0], 0
        marks = np.zeros(len(rows), bool)
        # Thousands of targets repeat the same few cases.
        carried: dict[tuple[bytes, int], Array] = {}
        pinned: dict[tuple[bytes, bytes], tuple[Array, Array]] = {}
        stops = times[edges[:-1]]
        reachable, longest = self._reachable() if self._is_constant and edges else (free, math.inf)
        freed = self._plainly_freed(stops).tolist()
        for (first, stop), time, is_freed in zip(
            pairwise(edges), stops.tolist(), freed, strict=True
        ):
            if is_freed:
                free = self._everything
            elif time - now >= longest:
                free = reachable
            elif self._is_constant:
                case = free.tobytes(), time - now
                if case not in carried:
                    carried[case] = self._carried(free, 0, case[1])
                free = carried[case]
            else:
                free = self._carried_varying(free, now, time)
            key = free.tobytes(), C[first:stop].tobytes()
            if key not in pinned:
                pinned[key] = _pinned(free, C[first:stop])
            (marks[first:stop], free), now = pinned[key], time
        return marks[np.argsort(order)]

    def _reachable(self) -> tuple[Array, float]:
        """All that constant dynamics ever free, and the steps that it takes them."""
        free, steps = self._everything[:, :0], 0
        while (wider := self._carried(free, 0, 1)).shape[1] > free.shape[1]:
            free, steps = wider, steps + 1
        return free, steps

    def _plainly_freed(self, stops: Array) -> Array:
        """Marks, all at once, the times at which the last few inputs clearly free everything."""
        states, gaps = len(self._everything), np.diff(stops, prepend=0)
        freed = np.zeros(len(stops), bool)
        if self._is_constant or not self._moved.any():
            return freed
        for window in 2 ** np.arange(states.bit_length() + 1):
            pending = np.flatnonzero(~freed & (gaps >= window))
            controllability = np.zeros((len(pending), states, 0))
            for back in range(window, 0, -1):
                matrices = _stack(self._A), _stack(self._B)
                A, B = (m[(stops[pending] - back) % len(m)] for m in matrices)
                controllability = np.concatenate([_product(A, controllability), B], axis=2)
            controllability = controllability[:, self._moved]
            lengths = np.linalg.norm(controllability, axis=2, keepdims=True)
            controllability /= np.where(lengths > 0, lengths, 1)
            freed[pending] = (
                np.linalg.eigvalsh(np.nan_to_num(controllability @ controllability.mT))[:, 0]
                > 1e-12
            )
        return freed

    def _carried_varying(self, free: Array, start: int, stop: int) -> Array:
        """Looks back no further than it takes the inputs alone to free the whole state."""
        window = 1
        while window < stop - start:
            if self._carried(free[:, :0], stop - window, stop) is self._everything:
                return self._everything
            window *= 4
        return self._carried(free, start, stop)

    def _carried(self, free: Array, start: int, stop: int) -> Array:
        """The free subspace at `stop`, from that at `start`."""
        for time in range(start, stop):
            current().check()
            A, B = (m if m.ndim == 2 else m[time] for m in (self._A, self._B))
            free = _basis(np.hstack([B, _product(A, free)]))
        return self._everything if free.shape == self._everything.shape else free


def _stack(matrices: Array) -> Array:
    return matrices.reshape(-1, *matrices.shape[-2:])


def _pinned(free: Array, C: Array) -> tuple[Array, Array]:
    """Which rows each take away a free direction, and the directions left."""
    marks = np.zeros(len(C), bool)
    work = np.vstack([_product(C, free), free])
    while (moving := work[: len(C)].any(axis=1)).any():
        row = int(moving.argmax())
        marks[row] = True
        _, work = _eliminated(work, row)
    return marks, work[len(C) :]


def _basis(columns: Array) -> Array:
    """Independent columns with the same span, each with 1 as its largest entry."""
    basis = [columns[:, :0]]
    while columns.any():
        pivot, columns = _eliminated(columns, int(np.abs(columns).max(axis=1).argmax()))
        basis.append(pivot)
    return np.hstack(basis)


def _eliminated(columns: Array, row: int) -> tuple[Array, Array]:
    """The column that leads in a row, and the others once it has cleared that row."""
    lead = int(np.abs(columns[row]).argmax())
    pivot = columns[:, [lead]] / columns[row, lead]
    others = np.delete(columns, lead, axis=1)
    update = pivot * others[row]
    return pivot, _flushed(others - update, np.abs(update))


def _product(left: Array, right: Array) -> Array:
    return _flushed(left @ right, np.abs(left) @ np.abs(right))


def _flushed(sums: Array, terms: Array) -> Array:
    return np.where(np.abs(sums) > CANCELLED * terms, sums, 0.0)
