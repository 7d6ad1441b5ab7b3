"""Solves a grid's equation where the differences have row weights, with a bound on the error.

Contrasts in the weights leave eigenvalues that CG may never notice, so the bound does not rest on
the iteration. H is an M-matrix: for any u > 0, H − diag(Hu / u) is positive semidefinite (Barta's
inequality). With V = Hu / u > 0, a residual r thus leaves an error of at most √(Σ r²/V / min V).
"""

from __future__ import annotations

import math
from functools import cached_property
from itertools import islice

import numpy as np
from scipy.sparse.csgraph import connected_components

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.cg import Outcome
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.solvers.grid.multigrid import graph_kernels as kernels
from lsqfront_server.engine.solvers.grid.multigrid.aggregation import Hierarchy
from lsqfront_server.engine.solvers.grid.multigrid.equation import IMMOVABLE, Equation
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout

MAX_ITERATIONS = 120
"""Three times the usual number. By then a factor would have been quicker."""
RESTART_AT = 1e-11
"""Below this share of the first residual, the recurrence has drifted from the true one."""
NEARBY = 100.0
"""A V that is this much too small costs about five iterations, and a new one costs ten."""


class WeightedGrid:
    """The Laplacian DᵀWD / unit, as a graph whose nodes are the cells in the model's order."""

    def __init__(self, term: WeightedOperator, layout: GridLayout, unit: float) -> None:
        matrix, self.layout = term.operator.to_sparse(), layout
        weights = term.weigh(matrix.data[1::2] ** 2) / unit
        (kept,) = np.nonzero(weights)
        ends = matrix.indices[::2][kept], matrix.indices[1::2][kept]
        self.edges = kernels.Edges.between(*ends, weights[kept], matrix.shape[1])
        self.degrees = kernels.edge_sums(self.edges, None)
        self._components = None
        if kept.size < weights.size:
            count, labels = connected_components(self.edges.upper(), directed=False)
            self._components = labels if count > 1 else None
        self.latest: tuple[Array, Array] | None = None
        """The masses for which a V was last found, and that V."""

    @property
    def nbytes(self) -> int:
        return 12 * self.edges.ends.size + 32 * self.degrees.size

    def laplacian(self, x: Array) -> Array:
        return np.asarray(kernels.multiply(self.edges, np.zeros(x.size), np.array(x)))

    def require_unique(self, equation: Equation) -> None:
        """Zero weights may cut the grid into components, and each needs data of its own."""
        if self._components is not None:
            totals = np.bincount(self._components, self.layout.flatten(equation.field.weights))
            if not (equation.scale and totals.all()):
                raise Unsuited("the differences leave the level of some part of the grid free")


class WeightedEquation:
    """In units of the largest datum. Without masses, one cell is grounded and x shifted after."""

    @np.errstate(all="ignore")
    def __init__(self, grid: WeightedGrid, equation: Equation, source_sizes: Array | None) -> None:
        """`source_sizes` adds up, for each cell, the sizes of the terms in its source."""
        self._grid, flatten, field = grid, grid.layout.flatten, equation.field
        sizes = np.zeros(1) if source_sizes is None else source_sizes
        self._unit = unit = 2.0 ** math.frexp(max(field.peak, sizes.max()) / 2)[1]
        self._source = 0.0 if equation.source is None else flatten(equation.source) / unit
        self._source_sizes, self._target = sizes / unit, flatten(field.target) / unit
        weights = flatten(field.weights)
        self._masses = np.minimum(equation.scale * weights, IMMOVABLE)
        self._guess = flatten(equation.guess())
        self._shares, self._spread = None, 1.0
        if equation.scale == 0:
            self._masses[grid.degrees.argmax()] = IMMOVABLE
            self._shares = weights / field.total
            self._spread += norm(self._shares) * math.sqrt(weights.size)

    @np.errstate(all="ignore")  # Ends as an infinite error.
    def solve(self, start: Array | None, tol: float) -> Outcome:
        """Its x is `start` itself if that is within `tol`."""
        x = (self._guess if start is None else start) / self._unit
        if start is not None and self._shares is None:
            residual, rounding = self._residual(x)
            if (error := self._relative(self._bound(residual) + rounding, x)) <= tol:
                return Outcome(start, error, None, 0, False)
        if self._shares is not None:
            x += (self._target - x)[self._masses.argmax()]
        # A heavy cell that is off its target would drown the others' residuals.
        x = np.where(self._masses > 1e3 * self._grid.degrees, self._target, x)
        monitor, iterations, error = current(), 0, math.inf
        restarts = Progress(reduction=2)
        while monitor.step():
            residual, rounding = self._residual(x)
            floor = RESTART_AT * self._bound(residual)
            for change, left in self._hierarchy.steps(residual):
                iterations, bound = iterations + 1, self._bound(left)
                # The margin is for the rounding, which is added below.
                is_done = not bound > floor or self._relative(bound, x + change) <= 0.7 * tol
                if is_done or iterations >= MAX_ITERATIONS or not monitor.step():
                    break
            # The bound is for x + change before rounding, whose residual is far smaller.
            left = residual - kernels.multiply(self._grid.edges, self._masses, change)
            rounding += self._rounding(self._masses * change, change)
            x += change
            restarts.record(error := self._relative(self._bound(left) + rounding, x))
            if error <= tol or restarts.is_over or iterations >= MAX_ITERATIONS:
                break
        is_spent = not error <= tol and (iterations >= MAX_ITERATIONS or monitor.is_stopped)
        return Outcome(self._unit * self._shifted(x), error, None, iterations, is_spent)

    @cached_property
    def _hierarchy(self) -> Hierarchy:
        return Hierarchy(self._grid.edges, self._masses)

    def _residual(self, x: Array) -> tuple[Array, float]:
        """Also how far its rounding may move x."""
        fit = self._masses * (self._target - x)
        residual = fit + (self._source - self._grid.laplacian(x))
        return residual, self._rounding(np.abs(fit) + self._source_sizes, x)

    def _rounding(self, terms: Array, x: Array) -> float:
        return 4 * EPS * self._bound(np.abs(terms) + kernels.edge_sums(self._grid.edges, x))

    def _bound(self, residual: Array) -> float:
        """On the norm of H⁻¹ residual."""
        return norm(self._bound_factors * residual)

    def _relative(self, bound: float, x: Array) -> float:
        size = norm(self._shifted(x))
        lost = 2 * EPS * (size if self._shares is None else norm(x) + norm(self._target))
        return (
            (self._spread * bound + lost) / size if bound + size < math.inf and size else math.inf
        )

    def _shifted(self, x: Array) -> Array:
        return x if self._shares is None else x + dot(self._shares, self._target - x)

    @cached_property
    def _bound_factors(self) -> Array:
        roots = np.sqrt(self._lower_diagonal())
        return np.asarray(1 / roots / roots.min())

    def _lower_diagonal(self) -> Array:
        """V: from u = 1 where the masses have no gaps, and else from a rough solve of Hu = 1."""
        grid, masses = self._grid, self._masses
        if NEARBY * masses.min() > np.minimum(masses, grid.degrees).mean():
            return masses
        if (latest := grid.latest) is not None:
            old_masses, old = latest
            if ((masses <= NEARBY * old_masses) & (old_masses <= NEARBY * masses)).all():
                share = float(np.nanmin(masses / old_masses, initial=1.0))
                return share * old
        for u, left in islice(self._hierarchy.steps(np.ones(masses.size)), MAX_ITERATIONS // 2):
            current().check()
            if left.max() < 0.7:
                image = kernels.multiply(grid.edges, masses, u)
                image -= 4 * EPS * (masses * u + kernels.edge_sums(grid.edges, u))
                if min(u.min(), image.min()) > 0:
                    grid.latest = masses, image / u
                    return np.asarray(image / u)
                break
        raise Unsuited("the weights of the differences leave some cells all but free")
