"""Approximate inverses of H = Σ λₖAₖᵀWₖAₖ from its diagonal or by algebraic multigrid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import Map
from lsqfront_server.engine.linalg.factors.cholesky import factorize
from lsqfront_server.engine.linalg.nearby import Nearby
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import Products

MULTIGRID_FROM = 2000
"""With fewer unknowns, the diagonal converges before a hierarchy could be built."""
COARSEST, MAX_LEVELS = 300, 9
"""A level this small is factored at no cost. The cap is for a matrix that will not coarsen."""
MULTIGRID_SHIFT = 1e-10
"""Keeps M definite, so that a null vector of H shows as a tiny eigenvalue of M⁻¹H."""
MULTIGRID_SPREAD = 4.0
"""A hierarchy serves weights within this spread, which at worst doubles the iterations."""
DIAGONAL_TRIAL = 130
"""If a probe with the diagonal needs more iterations, multigrid repays its set-up."""


@dataclass(frozen=True)
class Preconditioner:
    kind: str
    apply: Map
    root: Map
    """Multiplies by a symmetric matrix whose square is about M."""
    gain: float | Array
    """How much M⁻¹ magnifies noise, in all entries or in each."""
    diagonals: list[float | Array]
    """Each term's diagonal, or its mean; 0 for a term that is not in use."""
    least: float = 1e-12
    """A smaller eigenvalue of M⁻¹H may be the rounding error of zero."""
    max_iterations: int = 10**9
    """Needing more iterations than this shows that it does not suit H."""
    slack: float = 1.0
    """Its set-up is for nearby weights, which may change an eigenvalue by this factor."""
    floor: float = 0.0
    """A proven lower bound on the eigenvalues of M⁻¹H."""
    risk: float = 1e-3
    """The chance of missing an eigenvalue that `probe_smallest` may take."""
    mismatch: float = 0.0
    """The size of the terms that M only approximates, where `gain` is one number."""

    def leakage(self, own_gain: float) -> float:
        """How much a step may grow as those terms move it to frequencies that M magnifies more."""
        passed_on = self.mismatch / max(self.mismatch * own_gain, 1.0)
        return math.sqrt(max(float(self.gain) * passed_on, 1.0))


def multigrid_cycle(matrix: Sparse) -> Map:
    """One symmetric V-cycle of smoothed aggregation (Vaněk, Mandel and Brezina, 1996)."""
    import pyamg

    coarse = sp.csr_array(matrix + MULTIGRID_SHIFT * sp.diags_array(matrix.diagonal()))
    coarse.indices, coarse.indptr = (a.astype(np.int32) for a in (coarse.indices, coarse.indptr))
    levels: list[Any] = []
    near_null = None
    # A level at a time, in CSR: pyamg would go on in BSR, which SciPy sums in a Python loop.
    while coarse.shape[0] > COARSEST and len(levels) < MAX_LEVELS:
        current().require_time(budget.AGGREGATED_ENTRY * coarse.nnz)
        fine, below = pyamg.smoothed_aggregation_solver(
            coarse,
            near_null,
            smooth=("jacobi", {"weighting": "local"}),  # The default uses the global generator.
            presmoother=("gauss_seidel", {"sweep": "forward"}),
            postsmoother=("gauss_seidel", {"sweep": "backward"}),
            improve_candidates=None,
            max_levels=2,
        ).levels
        fine.P, fine.R = fine.P.tocsr(), fine.R.tocsr()
        levels.append(fine)
        coarse, near_null = sp.csr_array(below.A), below.B
    levels.append(pyamg.MultilevelSolver.Level())
    levels[-1].A = coarse
    unused = sp.diags_array(1.0 * (coarse.diagonal() == 0))
    factor = factorize(sp.csr_array((coarse + coarse.T) / 2 + unused))
    # pyamg's own choice, SuperLU, may crash on a singular matrix.
    hierarchy = pyamg.MultilevelSolver(levels, coarse_solver=lambda _, side: factor.solve(side))
    cycle: Map = hierarchy.aspreconditioner().matvec
    return cycle


class Algebraic:
    """Multigrid where a differencing term outweighs the rest, and otherwise the diagonal."""

    def __init__(self, model: Model, terms: list[Products]) -> None:
        self._model, self._terms = model, terms
        self._cycles: Nearby[Map] = Nearby(capacity=3)
        self.nbytes = 0

    def at(self, weights: Array) -> Iterator[Preconditioner]:
        """Those worth trying, the cheapest first."""
        pairs = list(zip(weights, self._terms, strict=True))
        diagonals: list[float | Array] = [term.diagonal if w else 0.0 for w, term in pairs]
        total = np.asarray(sum(w * term.diagonal for w, term in pairs if w))
        if not total.all() and not self._model.constraints:
            raise Unsuited("some unknowns are in no term, so x is not unique")
        gains = 1 / np.where(total > 0, total, total.max() or 1.0)
        roots = 1 / np.sqrt(gains)
        curvatures = [(w, term.part.curvature) for w, term in pairs if w]
        plain = Preconditioner(
            "diagonal",
            apply=gains.__mul__,
            root=roots.__mul__,
            gain=gains,
            diagonals=diagonals,
            floor=float((gains * sum(w * c for w, c in curvatures if c is not None)).min()),
            risk=1e-5,  # One repeated column is common, and only the probe can find it.
        )
        if not total.all() or self._constant_costs is None:
            yield plain
            return
        # A constant's Rayleigh quotient bounds the least eigenvalue of the scaled H from above.
        quotient = (weights @ self._constant_costs) / total.sum()
        is_stiff = 1e3 * EPS < quotient < (1e-3 if self._model.has_high_fill_in else 0.01)
        if not is_stiff and (self._model.has_high_fill_in or not self._has_holes(weights, total)):
            yield plain
            return
        if quotient > 1e-3:
            yield replace(plain, max_iterations=DIAGONAL_TRIAL)
        near = self._cycles.at(weights, MULTIGRID_SPREAD, self._new_cycle)
        cycle, scale = near.value, near.scale
        noise = np.random.default_rng(0).standard_normal(total.size)
        yield replace(
            plain,
            kind="multigrid",
            apply=lambda residual: cycle(residual) / scale,
            gain=norm(roots * cycle(roots * noise)) / norm(noise) / scale * gains,
            least=1e-4,
            floor=0.0,
            max_iterations=500,
            slack=near.slack,
        )

    def _has_holes(self, weights: Array, diagonal: Array) -> bool:
        """Whether many unknowns are only in differences with their neighbours, as in a hole."""
        pairs = zip(weights, self._row_sums, strict=True)
        is_in_hole = abs(sum(w * sums for w, sums in pairs)) < 1e-3 * diagonal
        return bool(0.05 < is_in_hole.mean() < 1)

    @cached_property
    def _row_sums(self) -> list[Array]:
        return [term.gradient(np.ones(self._model.size))[0] for term in self._terms]

    @cached_property
    def _constant_costs(self) -> Array | None:
        """Each term's cost at x = 1, or None where H is too small or too full for multigrid."""
        parts, size = self._model.terms, self._model.size
        if size < MULTIGRID_FROM or any(p.operator.entries > 30 * (p.rows + size) for p in parts):
            return None
        pairs = sum(float((np.diff(part.matrix.indptr) ** 2.0).sum()) for part in parts)
        if pairs > min(300 * size, self._model.memory_bytes / 50, 2**31 - size):
            return None
        return np.array([sums.sum() for sums in self._row_sums])

    def _new_cycle(self, weights: Array) -> Map:
        matrix: Sparse = sum(
            weights[k] * self._coupled(k) for k in np.flatnonzero(weights).tolist()
        )
        self.nbytes = 100 * matrix.nnz
        return multigrid_cycle(matrix)

    def _coupled(self, index: int) -> Sparse:
        """A term's Gram matrix, or its diagonal where a random pattern would defeat multigrid."""
        term = self._terms[index]
        is_differencing = abs(self._row_sums[index]).sum() < 1e-3 * term.diagonal.sum()
        if is_differencing or not self._model.has_high_fill_in:
            return term.part.gram
        return sp.diags_array(term.diagonal, format="csr")
