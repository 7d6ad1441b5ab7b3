"""Finds the exact rows that the inputs cannot move, once the rows before them hold.

It follows the subspace in which the state is still free. Orthonormal bases decide each rank, where
Gramians would square the condition number and grow with the time between targets.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import Dynamics
from lsqfront_server.engine.dynamics.structure import Rows

NEGLIGIBLE = 1e-13


def state_units(A: Array, B: Array) -> Array:
    """About how far unit inputs move each state in a few steps; 0 where they never do."""
    A, B = (np.abs(matrix).reshape(-1, *matrix.shape[-2:]).max(axis=0) for matrix in (A, B))
    A = A / max(np.abs(np.linalg.eigvals(A)).max(), 1.0)
    units = B.max(axis=1)
    for _ in range(len(A) - 1):
        units = np.maximum(units, (A * units).max(axis=1))
    return np.asarray(units)


class Reach:
    def __init__(self, dynamics: Dynamics) -> None:
        self._A, self._B = dynamics.A, dynamics.B
        self._is_constant = self._A.ndim == self._B.ndim == 2
        units = state_units(self._A, self._B)
        self._moved = units > 0
        self._units = units[self._moved]
        self._everything = np.eye(len(self._units))

    def independent(self, rows: Rows) -> Array:
        """Marks the rows that do not follow from the start, earlier times and earlier rows."""
        order = np.argsort(rows.times, kind="stable")
        times, C = rows.times[order], _unit_rows(rows.C[order][:, self._moved] * self._units)
        edges = np.flatnonzero(np.diff(times, prepend=-1, append=-1)).tolist()
        free, now = self._everything[:, :0], 0
        marks = np.zeros(len(rows), bool)
        # Thousands of targets repeat the same few cases.
        carried: dict[tuple[bytes, int], Array] = {}
        pinned: dict[tuple[bytes, bytes], tuple[Array, Array]] = {}
        for first, stop in pairwise(edges):
            time = int(times[first])
            if self._is_constant:
                # By Cayley and Hamilton, more steps than states reach nothing new.
                case = free.tobytes(), min(time - now, len(self._units))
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
            A, B = (m if m.ndim == 2 else m[time] for m in (self._A, self._B))
            A = A[self._moved][:, self._moved] * self._units / self._units[:, None]
            pushes = _unit_rows((B[self._moved] / self._units[:, None]).T).T
            spanning = np.hstack([A @ free / (np.abs(A).max(initial=0) or 1), pushes])
            vectors, sizes, _ = np.linalg.svd(spanning, full_matrices=False)
            free = vectors[:, sizes > NEGLIGIBLE]
        return self._everything if free.shape == self._everything.shape else free


def _pinned(free: Array, C: Array) -> tuple[Array, Array]:
    """Which rows each take away a free direction, and the directions left."""
    marks = np.zeros(len(C), bool)
    while (moving := np.linalg.norm(C @ free, axis=1) > NEGLIGIBLE).any():
        row = int(moving.argmax())
        marks[row] = True
        free = free @ np.linalg.svd((C[row] @ free)[None])[2][1:].T
    return marks, free


def _unit_rows(matrix: Array) -> Array:
    peaks = np.abs(matrix).max(axis=1, keepdims=True, initial=0)
    return np.asarray(matrix / np.where(peaks > 0, peaks, 1))
