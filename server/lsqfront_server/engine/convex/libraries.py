"""Guesses from PIQP (Schwan and others, 2023) and Clarabel (Goulart and Chen, 2024).

Both judge residuals and not x, so no verdict of theirs is trusted.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.cones import Cones
from lsqfront_server.engine.convex.program import Guess, Subproblem

TOLERANCE = 1e-10
"""Nearly always enough to tell which limits hold."""
MAX_STEPS = 60
"""A run that takes more has most likely met a conflict, which the elastic path finds sooner."""
USUAL = 1e12
"""Scales beyond this, or below its inverse, are extreme."""
DENSE_ENTRIES = 30_000
"""Up to this size of R, sparse matrices take longer to make than the solve."""


class _Quadratic:
    """The subproblem as the minimum of ½xᵀPx + qᵀx, in the caller's units or else of size one."""

    def __init__(self, sub: Subproblem, is_dense: bool, is_as_given: bool) -> None:
        self.sub, program, unit = sub, sub.program, sub.data_size or 1.0
        self.terms, self.exact = np.flatnonzero(sub.is_term), np.flatnonzero(sub.variance == 0)
        matrix = program.matrix().copy()
        self._columns, self.gains, self._cost = (
            np.full(program.size, unit),
            np.full(program.height, 1 / unit),
            unit**-2,
        )
        if is_as_given:
            self._columns, self.gains = 1 / program.scales, 1 / program.row_scales
            self._cost = sub.weight_unit
            matrix.data *= (
                np.repeat(self.gains, np.diff(matrix.indptr)) * self._columns[matrix.indices]
            )
        self.target = sub.target[0] * self.gains
        self.matrix = matrix.toarray() if is_dense else matrix
        roots = np.sqrt(self._cost / sub.variance[self.terms]) / self.gains[self.terms]
        A = self.matrix[self.terms]
        if is_dense:
            A *= roots[:, None]
        else:
            A.data *= np.repeat(roots, np.diff(A.indptr))
        self.P, self.q = self.converted(A.T @ A), -(A.T @ (roots * self.target[self.terms]))

    def rows(self, chosen: Array) -> Any:
        return self.converted(self.matrix[chosen])

    def converted(self, matrix: Array | Sparse) -> Any:
        if isinstance(matrix, np.ndarray):
            return np.asfortranarray(matrix)
        converted = sp.csc_matrix(matrix)
        converted.sum_duplicates()  # PIQP misreads indices that are not sorted.
        return converted

    def guess(self, x: Array, y: Array, steps: int) -> Guess | None:
        """y comes with the multipliers of the constraints. Those that outweigh their slack hold."""
        current().iterations += steps
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            return None
        sub, terms, program = self.sub, self.terms, self.sub.program
        x, y = x * self._columns, y * self.gains / self._cost
        image = program.product(x) - sub.target[0]
        y[terms] = image[terms] / sub.variance[terms]
        signs = np.append(np.sign(y[program.linear]), np.ones(sub.radius.size)).astype(np.int8)
        values = program.by_limit(image)
        slack = np.where(
            signs > 0,
            np.append(sub.upper, sub.radius) - values,
            values - np.append(sub.lower, sub.radius),
        )
        sub.iterates[:] = [x]
        return Guess(x, y, signs * (np.abs(program.by_limit(y)) > slack))


def by_piqp(sub: Subproblem) -> Guess | None:
    import piqp

    program = sub.program
    is_dense = program.height * program.size <= DENSE_ENTRIES
    # Its settings suit problems as people state them, unless their units are extreme.
    sizes = program.scales.min(), program.scales.max(), sub.weight_unit, sub.data_size or 1.0
    scaled = _Quadratic(sub, is_dense, all(1 / USUAL < size < USUAL for size in sizes))
    lower, upper = (side * scaled.gains[program.linear] for side in (sub.lower, sub.upper))
    count = program.bounds.start - program.linear.start
    general = np.flatnonzero(np.isfinite(lower[:count]) | np.isfinite(upper[:count]))
    box = np.full((2, program.size), [[-math.inf], [math.inf]])
    box[:, program.bounded] = lower[count:], upper[count:]
    solver = piqp.DenseSolver() if is_dense else piqp.SparseSolver()
    for setting in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"):
        setattr(solver.settings, setting, TOLERANCE)
    solver.settings.max_iter = _steps_left()
    equalities = scaled.rows(scaled.exact), scaled.target[scaled.exact]
    inequalities = scaled.rows(program.linear.start + general), lower[general], upper[general]
    solver.setup(scaled.P, scaled.q, *equalities, *inequalities, *box)
    solver.solve()
    found, y = solver.result, np.zeros(program.height)
    x = np.array(found.x)
    y[scaled.exact] = found.y
    y[program.linear.start + general] = found.z_u - found.z_l
    y[program.bounds] += (found.z_bu - found.z_bl)[program.bounded]
    return scaled.guess(x, y, found.info.iter)


def by_clarabel(sub: Subproblem) -> Guess | None:
    import clarabel

    program, scaled, cones = sub.program, _Quadratic(sub, False, False), Cones(sub)
    exact, count = scaled.exact, cones.signs.size
    lift = cones.lift(program.height)
    rows = scaled.converted(sp.vstack([scaled.matrix[exact], lift @ scaled.matrix]))
    kinds = [clarabel.ZeroConeT(exact.size), clarabel.NonnegativeConeT(count)]
    kinds += map(clarabel.SecondOrderConeT, np.diff(cones.ball_edges).tolist())
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_iter = False, _steps_left()
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = TOLERANCE
    sides = np.concatenate([scaled.target[exact], cones.h * scaled.gains[0]])
    P = sp.triu(scaled.P, format="csc")
    found = clarabel.DefaultSolver(P, scaled.q, rows, sides, kinds, settings).solve()
    y = lift.T @ np.array(found.z[exact.size :])
    y[exact] = found.z[: exact.size]
    return scaled.guess(np.array(found.x), y, found.iterations)


def _steps_left() -> int:
    monitor = current()
    monitor.require_step()
    return int(max(min(MAX_STEPS, monitor.max_iterations - monitor.iterations), 1))
