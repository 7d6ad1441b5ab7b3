"""Approximate inverses of H = Σ λₖAₖᵀWₖAₖ from its diagonal or by algebraic multigrid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.linalg.cg import Map
from lsqfront_server.engine.linalg.products import Products
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, Model, norm

MULTIGRID_FROM = 2000
MULTIGRID_SHIFT = 1e-10
"""Keeps M definite, so that a null vector of H shows as a tiny eigenvalue of M⁻¹H."""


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
    patience: int = 10**9
    """Needing more iterations than this shows that it does not suit H."""


def snapped(weights: Array) -> tuple[float, ...]:
    """The weights at which dear set-up is done: their ratios are rounded to powers of ten."""
    first = weights[np.flatnonzero(weights)[0]]
    with np.errstate(divide="ignore"):
        ratios = 10 ** np.round(np.log10(weights / first))
    return tuple((ratios / ratios.max()).tolist())


def rescaling(weights: Array) -> float:
    """The factor between `snapped(weights)` and weights of the given size."""
    first = np.flatnonzero(weights)[0]
    return float(weights[first] / snapped(weights)[first])


def multigrid_cycle(matrix: Sparse) -> Map:
    """One symmetric V-cycle of smoothed aggregation."""
    import pyamg

    shifted = sp.csr_array(matrix + MULTIGRID_SHIFT * sp.diags_array(matrix.diagonal()))
    shifted.indices, shifted.indptr = (
        a.astype(np.int32) for a in (shifted.indices, shifted.indptr)
    )
    hierarchy = pyamg.smoothed_aggregation_solver(
        shifted,
        smooth=("jacobi", {"weighting": "local"}),  # The default draws from the global generator.
        presmoother=("gauss_seidel", {"sweep": "forward"}),
        postsmoother=("gauss_seidel", {"sweep": "backward"}),
        improve_candidates=None,
        max_coarse=300,
        coarse_solver="splu",
    )
    cycle: Map = hierarchy.aspreconditioner().matvec
    return cycle


class Algebraic:
    """Multigrid where a differencing term outweighs the rest, and otherwise the diagonal."""

    def __init__(self, model: Model, terms: list[Products]) -> None:
        self._model, self._terms = model, terms
        self._cycle = lru_cache(maxsize=2)(self._new_cycle)
        self.nbytes = 0

    def at(self, weights: Array) -> Preconditioner:
        pairs = list(zip(weights, self._terms, strict=True))
        diagonals: list[float | Array] = [term.diagonal if w else 0.0 for w, term in pairs]
        total = np.asarray(sum(w * term.diagonal for w, term in pairs if w))
        if not total.all() and not self._model.constraints:
            raise Unsuited("some unknowns are in no term, so x is not unique")
        if total.all() and self._suits_multigrid(weights, total):
            cycle, scale = self._cycle(snapped(weights)), 1 / rescaling(weights)
            roots = np.sqrt(total)
            noise = np.random.default_rng(0).standard_normal(total.size)
            gain = scale * norm(roots * cycle(roots * noise)) / norm(noise) / total
            return Preconditioner(
                "multigrid",
                lambda r: scale * cycle(r),
                lambda r: roots * r,
                gain,
                diagonals,
                1e-4,
                patience=500,
            )
        gains = 1 / np.where(total > 0, total, total.max() or 1.0)
        return Preconditioner(
            "diagonal", lambda r: gains * r, lambda r: r / np.sqrt(gains), gains, diagonals
        )

    def _suits_multigrid(self, weights: Array, diagonal: Array) -> bool:
        if self._constant_costs is None:
            return False
        # Scaled by its diagonal, H has an eigenvalue no larger than a constant vector's quotient.
        quotient = (weights @ self._constant_costs) / diagonal.sum()
        return bool(1e3 * EPS < quotient < 0.01 or self._has_bare_regions(weights, diagonal))

    def _has_bare_regions(self, weights: Array, diagonal: Array) -> bool:
        """Whether many unknowns are held only by their neighbours, as in a hole."""
        pairs = zip(weights, self._row_sums, strict=True)
        is_bare = abs(sum(w * sums for w, sums in pairs)) < 1e-3 * diagonal
        return bool(0.05 < is_bare.mean() < 1)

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

    def _new_cycle(self, weights: tuple[float, ...]) -> Map:
        pairs = zip(weights, self._model.terms, strict=True)
        matrix: Sparse = sum(w * part.gram for w, part in pairs if w)
        self.nbytes = 100 * matrix.nnz
        return multigrid_cycle(matrix)
