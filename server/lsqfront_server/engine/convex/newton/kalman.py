"""Newton systems of a trajectory, by a Kalman filter (Anderson and Moore, Optimal Filtering, 1979).

This is the dual of the Riccati recursion of Rao, Wright and Rawlings (1998). In covariance form an
exact row needs no regularisation, and a limit that does not hold costs nothing.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.newton import kalman_kernels as kernels
from lsqfront_server.engine.convex.program import Program, Subproblem

MAX_GROWTH = 4
"""Copies of earlier entries may make the state this many times its size with the inputs."""
UNROLLED = ((2, 1), (4, 2), (6, 3))
"""The sizes of a point mass in one to three dimensions. Unrolled loops are thrice as quick."""
PRODUCT_SECONDS = 1e-9
"""For a step of the filter, over the cube of the number of states."""


class Kalman:
    def __init__(self, program: Program) -> None:
        if (trajectory := program.trajectory) is None:
            raise Unsuited("it is not a trajectory from a given start")
        layout = trajectory.dynamics.layout
        steps, states, inputs = layout.steps, layout.states, layout.inputs
        times, components = np.empty((2, program.size), np.int32)
        blocks = zip(layout.views(times), layout.views(components), layout.spans, strict=True)
        columns: list[tuple[int, int]] = []
        for own_times, own_components, span in blocks:
            count, width = own_times.shape
            own_times[:], own_components[:] = (
                np.arange(count)[:, None],
                len(columns) + np.arange(width),
            )
            columns += [(span.start + k, width) for k in range(width)]
        self._columns = np.array(columns)

        # The start and the dynamics are the filter itself, and no measurements.
        own_rows = [program.parts[k] for k in (trajectory.start_part, trajectory.dynamics_part)]
        self._edges = tuple(rows.start for rows in own_rows)
        depths, phase = np.zeros(states + inputs, np.int64), np.full(program.height, -1)
        (indptr, indices, values), first = program.rows, 0
        for rows in (*sorted(own_rows, key=lambda rows: rows.start), slice(program.height, None)):
            between = indptr[first : rows.start + 1], indices, values
            phase[first : rows.start] = kernels.phases(between, times, components, states, depths)
            first = rows.stop
        if (size := states + int(depths.sum())) > MAX_GROWTH * (states + inputs):
            raise Unsuited("a row spans too many steps")
        copies = states + np.cumsum(depths) - depths
        slots = kernels.slots(program.rows, phase, times, components, states, copies)
        self._rows, self._timing = (indptr, slots, values), kernels.schedule(phase, 2 * steps + 1)
        units = program.scales[self._columns[:, 0]]
        self._A, self._B = _carrying(trajectory.dynamics.A, trajectory.dynamics.B, units, depths)

        measured = self._timing[1].size
        shapes = (steps + 1, size, size), (steps, inputs, inputs), (measured, max(size, inputs))
        means = (steps + 1, size), (steps, inputs), (steps, inputs)
        self.nbytes = 8 * int(sum(map(np.prod, shapes + means))) + 12 * measured + slots.nbytes
        require_fit(self.nbytes, program.model.memory_bytes, "the filter")
        self._factor = (*map(np.empty, shapes), np.empty(measured))
        self._means = tuple(map(np.empty, means))
        self._seconds = PRODUCT_SECONDS * steps * size**3
        is_unrolled = size == states and (states, inputs) in UNROLLED
        self._sizes = ((0,) * states, (0,) * inputs) if is_unrolled else ((), ())
        self._has_costs = False

    def factor(self, variance: Array, sub: Subproblem) -> None:
        current().require_time(self._seconds)
        system = self._A, self._B, self._rows, self._timing
        arguments = *system, variance, sub.has_cost, self._factor, self._sizes
        self._has_costs = background.call(self._seconds, kernels.factorize, *arguments)

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]:
        system = self._A, self._B, self._rows, self._timing, self._columns, self._edges
        dx, dy = np.empty(f.size), np.zeros(v.size)
        kernels.solve(*system, self._factor, f, v, self._means, dx, dy, self._sizes)
        return dx, dy

    def sees_all(self, sub: Subproblem) -> bool:
        return self._has_costs


def _carrying(A: Array, B: Array, units: Array, depths: Array) -> tuple[Array, Array]:
    """Stacks of the scaled A and B, for a state with so many copies of each component."""
    states, size = B.shape[-2], B.shape[-2] + depths.sum()
    A, B = (M.reshape(-1, *M.shape[-2:]) / units[:states, None] for M in (A, B))
    wide, tall = np.zeros((len(A), size, size)), np.zeros((len(B), size, B.shape[-1]))
    wide[:, :states, :states], tall[:, :states] = A * units[:states], B * units[states:]
    copy = states
    for component, depth in enumerate(depths):
        for lag in range(depth):
            if lag or component < states:
                wide[:, copy, copy - 1 if lag else component] = 1.0
            else:
                tall[:, copy, component - states] = 1.0
            copy += 1
    return wide, tall
