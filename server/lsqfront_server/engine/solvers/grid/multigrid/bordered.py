"""CG on a grid whose x must also meet some further rows, Gx = d.

The preconditioner M is bordered by G, so every step keeps Gx as it is and CG converges as fast as
without it (Gould, Hribar and Nocedal, SIAM J. Sci. Comput. 23, 2001). That costs one
application of M⁻¹ for each row and weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.cg import Map, Outcome, PlainIteration, conjugate_gradients
from lsqfront_server.engine.solvers.grid.multigrid.equation import IMMOVABLE, Equation
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout

MAX_CONDITION = 1e12
"""Beyond this the Schur complement's inverse has too few digits for a projection."""
KEEPS_RESPONSES_UP_TO = 16
"""With more rows, applying M⁻¹ again is quicker than reading M⁻¹Gᵀ from memory."""


class Bordered:
    """The rows have length 1. Vectors are flat, in the order of the layout."""

    def __init__(
        self,
        layout: GridLayout,
        equation: Equation,
        rows: Sparse,
        sides: Array,
        invert: Callable[[Array], Map],
    ) -> None:
        self._layout, self._rows, self._columns, self._sides = layout, rows, rows.T, sides
        with np.errstate(over="ignore"):
            self._masses = np.minimum(equation.scale * equation.field.weights.ravel(), IMMOVABLE)
        self._target = equation.field.target.ravel()
        self._source = 0.0 if equation.source is None else equation.source.ravel()
        regularised = self._masses + self._regularising_mass()
        self._inverse, self._mean_mass = invert(regularised), float(regularised.mean())
        self._source_rounding = equation.source_rounding
        count = rows.shape[0]
        responses = map(self._response, range(count))
        self._responses = np.array(list(responses)) if count <= KEEPS_RESPONSES_UP_TO else None
        each = responses if self._responses is None else self._responses
        self.schur_inverse, self._condition = _inverted(np.array([rows @ one for one in each]))
        """(G M⁻¹Gᵀ)⁻¹, which is how the rows' multipliers change with Gx."""

    def solve(
        self, start: Array | None, tol: float, smallest: float, max_iterations: int
    ) -> Outcome:
        """Its x is `start` itself if that is within `tol`."""
        start, sides = self._target if start is None else start, self._sides
        feasible = start + self._restoring_step(sides - self._rows @ start)
        feasible += self._restoring_step(sides - self._rows @ feasible)
        iteration = PlainIteration(
            lambda p: self._projected(self._masses * p + self._layout.laplacian(p)),
            self._precondition,
            lambda x: self._projected(self._residual(x)),
            _relative,
        )
        outcome = conjugate_gradients(iteration, feasible, 0.8 * tol, smallest, max_iterations)
        x = outcome.x
        rounding = 8 * EPS * norm(x) * np.random.default_rng(0).choice([-1, 1], sides.size)
        bound = self._drift(x) + sum(
            norm(self._restoring_step(m)) for m in (sides - self._rows @ x, rounding)
        )
        outcome.error += _relative(np.array([bound]), x) + EPS * self._condition
        if x is feasible and outcome.error + (moved := _relative(x - start, x)) <= tol:
            outcome.x, outcome.error = start, outcome.error + moved
        return outcome

    def multipliers(self, x: Array) -> Array:
        return self._estimated_multipliers(self._residual(x))

    def _response(self, row: int) -> Array:
        current().check()
        return self._inverse(self._rows[[row]].toarray().ravel())

    def _drift(self, x: Array) -> float:
        """How far rounding in the source and in Lx can move the mean of x, unseen."""
        size = norm(x) or 1.0
        slopes = size * math.sqrt(abs(dot(x / size, self._layout.laplacian(x)) / size))
        return (self._source_rounding + 16 * EPS * slopes / math.sqrt(x.size)) / self._mean_mass

    def _restoring_step(self, change: Array) -> Array:
        """The smoothest step in x that changes Gx by this much."""
        multipliers = self.schur_inverse @ change
        if self._responses is None:
            return self._inverse(self._columns @ multipliers)
        return np.asarray(np.einsum("i,ij", multipliers, self._responses))

    def _estimated_multipliers(self, residual: Array) -> Array:
        """Those for which the step from this residual leaves Gx as it is."""
        if self._responses is None:
            return np.asarray(self.schur_inverse @ (self._rows @ self._inverse(residual)))
        return np.asarray(self.schur_inverse @ np.einsum("ij,j", self._responses, residual))

    def _residual(self, x: Array) -> Array:
        return np.asarray(
            self._masses * (self._target - x) + (self._source - self._layout.laplacian(x))
        )

    def _projected(self, residual: Array) -> Array:
        return np.asarray(residual - self._columns @ self._estimated_multipliers(residual))

    def _precondition(self, residual: Array) -> Array:
        step = self._inverse(residual)
        return np.asarray(step - self._restoring_step(self._rows @ step))

    def _regularising_mass(self) -> float:
        """A mass that keeps M regular, and is well below the least eigenvalue where Gx = 0.

        That eigenvalue is at least (2 cos / side)², for the angle between a row and a constant.
        """
        cosine = np.abs(self._rows.sum(axis=1)).max() / math.sqrt(self._masses.size)
        side = max(self._layout.shape)
        mass = 0.3 * float(cosine / side / max(self._layout.spacing)) ** 2
        if mass + self._masses.mean() < 1e-9 / side**2:
            raise Unsuited("neither the terms nor the constraints fix the mean of x")
        return mass


def _inverted(schur: Array) -> tuple[Array, float]:
    """The inverse of G M⁻¹ Gᵀ, and its condition number once it is balanced."""
    if not (schur.diagonal() > 1e10 / IMMOVABLE).all():
        raise Unsuited("a constraint moves only cells that are held fast")
    scales = np.outer(*[schur.diagonal() ** -0.5] * 2)
    values, vectors = np.linalg.eigh(schur * scales)
    if not values[0] * MAX_CONDITION > values[-1]:
        raise Unsuited("the constraints are dependent, or nearly so")
    return (vectors / values) @ vectors.T * scales, float(values[-1] / values[0])


def _relative(change: Array, x: Array) -> float:
    distance, size = norm(change), norm(x)
    return 0.0 if distance == 0 else distance / size if 0 < size < math.inf else math.inf
