"""Approximate inverses of H = Σ λₖAₖᵀWₖAₖ from its diagonal or by algebraic multigrid."""

from __future__ import annotations

import math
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
WEAK_DOMINANCE, WEAK_AT_HIGH_FILL_IN = 0.02, 0.002
"""Below this mean of |row sum| / diagonal, the diagonal takes over a hundred iterations, and
multigrid repays its set-up. Beside a random pattern it has less to gain."""
HOLE_SHARE = 0.05
"""So many unknowns with no data of their own are likely to form a region that is slow to fill."""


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

    def at(self, weights: Array) -> Preconditioner:
        pairs = list(zip(weights, self._terms, strict=True))
        diagonals: list[float | Array] = [term.diagonal if w else 0.0 for w, term in pairs]
        total = np.asarray(sum(w * term.diagonal for w, term in pairs if w))
        if not total.all() and not self._model.constraints:
            raise Unsuited("some unknowns are in no term, so x is not unique")
        gains = 1 / np.where(total > 0, total, total.max() or 1.0)
        roots = 1 / np.sqrt(gains)
        plain = Preconditioner(
            "diagonal",
            apply=gains.__mul__,
            root=roots.__mul__,
            gain=gains,
            diagonals=diagonals,
            risk=1e-5,  # One repeated column is common, and only the probe can find it.
        )
        if not (total.all() and self._is_sparse and self._is_laplacian_like(weights, total)):
            return plain
        near = self._cycles.at(weights, MULTIGRID_SPREAD, self._new_cycle)
        cycle, scale = near.value, near.scale
        noise = np.random.default_rng(0).standard_normal(total.size)
        return replace(
            plain,
            kind="multigrid",
            apply=lambda residual: cycle(residual) / scale,
            gain=norm(roots * cycle(roots * noise)) / norm(noise) / scale * gains,
            least=1e-4,
            max_iterations=500,
            slack=near.slack,
        )

    def _is_laplacian_like(self, weights: Array, diagonal: Array) -> bool:
        """Whether the rows of H nearly add up to zero: on average, or in a hole in the data.

        If they all do exactly, H is singular.
        """
        used = weights > 0
        dominance = abs(weights[used] @ self._row_sums[used]) / diagonal
        if self._model.has_high_fill_in:
            return bool(1e3 * EPS < dominance.mean() < WEAK_AT_HIGH_FILL_IN)
        has_hole = HOLE_SHARE < np.mean(dominance < WEAK_AT_HIGH_FILL_IN / 2) < 1
        return bool(has_hole or 1e3 * EPS < dominance.mean() < WEAK_DOMINANCE)

    @cached_property
    def _row_sums(self) -> Array:
        return np.array([term.gram_product(np.ones(self._model.size)) for term in self._terms])

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether H is large enough, and has few enough entries, for multigrid."""
        parts, size = self._model.terms, self._model.size
        if size < MULTIGRID_FROM or any(p.operator.entries > 30 * (p.rows + size) for p in parts):
            return False
        pairs = sum(float((np.diff(part.matrix.indptr) ** 2.0).sum()) for part in parts)
        return pairs <= min(300 * size, self._model.memory_bytes / 50, 2**31 - size)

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
