"""CG on a grid, preconditioned by the V-cycle.

x and its true residual are in double precision. The correction between two restarts may be in
single precision, which halves the memory traffic and lets a megapixel stay in the cache.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lsqfront.arrays import Array, frozen
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.linalg.cg import Iteration
from lsqfront_server.engine.solvers.grid.multigrid import passes
from lsqfront_server.engine.solvers.grid.multigrid.cycle import Cycle
from lsqfront_server.engine.solvers.grid.multigrid.equation import Equation, Sums
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout, over_slabs


class GridIteration(Iteration):
    """The work arrays for one solve at a time. `pose` readies them for another."""

    def __init__(self, layout: GridLayout, dtype: Any) -> None:
        self.reach = 3e-6 if dtype == np.float32 else 1e-13
        self._layout, self._shape = layout, layout.shape
        self._cycle = Cycle(layout, dtype)
        self._mass, self._r, self._z = self._cycle.finest[:3]
        self._p, self._q, self._change = (np.zeros(self._r.shape, dtype) for _ in range(3))
        self._cells = math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._cycle.nbytes + 3 * self._p.nbytes

    def pose(self, equation: Equation) -> None:
        field, scale, source = equation.field, equation.scale, equation.source
        self._source = frozen(np.empty((0, 0, 0))) if source is None else source
        self._peak = max(field.peak, float(np.abs(self._source).max(initial=0.0)))
        self._field, self._scale, self._is_coarsened = field, scale, False
        # With next to no mass, rounding in the residual would swamp the mean of x. The mean then
        # comes from Σw(target − x) = 0, and CG is deflated so as to leave that sum alone.
        self._is_singular = equation.mean_mass < 0.01 / max(self._shape) ** 2
        self._drift = 0.0 if self._is_singular else equation.source_rounding / equation.mean_mass
        if self._is_singular:
            self._shares = np.zeros_like(self._r)
            np.divide(field.weights, field.total, out=self._unpadded(self._shares))

    def restart(self, x: Array) -> None:
        self._x, self._change_norm, self._steps = self._layout.spread(x), 0.0, 0
        self._unit = self._peak
        balance, fit, roughness, size, squares = self._measure()
        self.sums = Sums(*(s * self._unit * self._unit for s in (fit, max(roughness, 0.0), size)))
        typical = math.sqrt(squares / self._cells)
        if 0 < typical < 1e-9:  # Its squares would leave the range of single precision.
            self._unit *= max(typical, 1e-100)
            balance, fit, _, size, _ = self._measure()
        self._x_norm = math.sqrt(size)
        self._noise = self._drift / self._unit
        self._shift = balance / self._field.total if self._is_singular else 0.0
        if self._is_singular:
            self._noise = EPS * math.sqrt(fit / self._field.total * self._cells)
            self._r -= (balance * self._scale) * self._shares
        if not self._is_coarsened:
            self._cycle.coarsen(self._is_singular)
            self._is_coarsened = True

    def precondition(self) -> tuple[float, float]:
        energy, squares = self._cycle.run()
        if self._is_singular:
            self._unpadded(self._z)[...] -= np.einsum("ijk,ijk", self._shares, self._z)
            squares = float(np.einsum("ijk,ijk", self._z, self._z))
        step = math.sqrt(squares)
        if not self._steps:
            step += abs(self._shift) * math.sqrt(self._cells) + self._noise
        size = max(self._x_norm, self._change_norm)
        return energy, step / size if 0 < size < math.inf else math.inf

    def turn(self, beta: float) -> float:
        grid = self._z, self._shape[2], self._layout.links, self._mass
        return sum(over_slabs(passes.turn, self._shape, *grid, beta, self._p, self._q))

    def advance(self, alpha: float) -> None:
        moved = alpha, self._p, self._q, not self._steps, self._change, self._r
        self._change_norm = math.sqrt(sum(over_slabs(passes.advance, self._shape, *moved)))
        self._steps += 1

    def corrected(self) -> Array:
        out = np.empty(self._shape)
        parts = self._x, self._change, self._shift, self._unit
        over_slabs(passes.add_change, self._shape, *parts, out)
        return self._layout.flatten(out)

    def _measure(self) -> list[float]:
        field = self._field
        given = self._x, self._layout.links, self._source, field.target, field.weights
        factors = self._scale, 1 / self._unit
        sums = over_slabs(passes.measure, self._shape, *given, *factors, self._mass, self._r)
        return list(np.sum(sums, axis=0).tolist())

    def _unpadded(self, cells: Array) -> Array:
        return cells[..., : self._shape[2]]
