"""Guesses from PIQP (Schwan and others, 2023) and Clarabel (Goulart and Chen, 2024).

Both judge residuals and not x, so they get a scaled problem, and no verdict of theirs is trusted.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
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
DENSE_ENTRIES = 30_000
"""Up to this size of R, sparse matrices take longer to make than the solve."""


@dataclass
class _Scaled:
    """The subproblem in x / unit, as the minimum of ½xᵀPx + qᵀx."""

    sub: Subproblem
    is_dense: bool

    def __post_init__(self) -> None:
        sub, program = self.sub, self.sub.program
        self.unit = sub.data_size or 1.0
        self.target = sub.target[0] / self.unit
        self.terms = np.flatnonzero(sub.is_term)
        self.exact = np.flatnonzero(sub.variance == 0)
        self.matrix = program.matrix().toarray() if self.is_dense else program.matrix()
        roots = sub.variance[self.terms] ** -0.5
        A = self.matrix[self.terms]
        if self.is_dense:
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

    def guess(self, x: Array, y: Array, sides: Array, steps: int) -> Guess | None:
        """y comes with the multipliers of the constraints."""
        current().iterations += steps
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            return None
        sub, terms = self.sub, self.terms
        y[terms] = (sub.program.product(x)[terms] - self.target[terms]) / sub.variance[terms]
        sub.iterates[:] = [self.unit * x]
        return Guess(self.unit * x, self.unit * y, sides)


def by_piqp(sub: Subproblem) -> Guess | None:
    import piqp

    program = sub.program
    scaled = _Scaled(sub, program.height * program.size <= DENSE_ENTRIES)
    lower, upper = sub.lower / scaled.unit, sub.upper / scaled.unit
    count = program.bounds.start - program.linear.start
    general = np.flatnonzero(np.isfinite(lower[:count]) | np.isfinite(upper[:count]))
    box = np.full((2, program.size), [[-math.inf], [math.inf]])
    box[:, program.bounded] = lower[count:], upper[count:]
    solver = piqp.DenseSolver() if scaled.is_dense else piqp.SparseSolver()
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
    image, forces = program.product(x)[program.linear], y[program.linear]
    slack = np.where(forces > 0, upper - image, image - lower)
    sides = np.sign(forces).astype(np.int8) * _outweighs(np.abs(forces), slack)
    return scaled.guess(x, y, sides, found.info.iter)


def by_clarabel(sub: Subproblem) -> Guess | None:
    import clarabel

    program, scaled, cones = sub.program, _Scaled(sub, is_dense=False), Cones(sub)
    exact, count = scaled.exact, cones.signs.size
    lift = cones.lift(program.height)
    rows = scaled.converted(sp.vstack([scaled.matrix[exact], lift @ scaled.matrix]))
    kinds = [clarabel.ZeroConeT(exact.size), clarabel.NonnegativeConeT(count)]
    kinds += map(clarabel.SecondOrderConeT, np.diff(cones.ball_edges).tolist())
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_iter = False, _steps_left()
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = TOLERANCE
    sides = np.concatenate([scaled.target[exact], cones.h / scaled.unit])
    P = sp.triu(scaled.P, format="csc")
    found = clarabel.DefaultSolver(P, scaled.q, rows, sides, kinds, settings).solve()
    s, z = np.array(found.s[exact.size :]), np.array(found.z[exact.size :])
    y = lift.T @ z
    y[exact] = found.z[: exact.size]
    is_active = _outweighs(z[cones.heads], cones.room(s))
    return scaled.guess(np.array(found.x), y, cones.sides(is_active), found.iterations)


def _outweighs(multipliers: Array, slacks: Array) -> Array:
    return np.asarray(multipliers > slacks)


def _steps_left() -> int:
    monitor = current()
    monitor.require_step()
    return int(max(min(MAX_STEPS, monitor.max_iterations - monitor.iterations), 1))
