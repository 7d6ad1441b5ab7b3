"""Sparse symmetric factors: analyse a pattern once, factor any values on it, solve.

A definite matrix that is small or narrow is factored as a band, and any other by the multifrontal
method. A quasi-definite one goes to SuperLU.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.factors import suitesparse, superlu
from lsqfront_server.engine.linalg.factors.band import Band, bandwidth
from lsqfront_server.engine.linalg.factors.pattern import (
    Elimination,
    Factor,
    Pattern,
    has_same_pattern,
)

_LARGE = 12_000
"""From this size the multifrontal factor repays loading its kernels, unless the band is narrow."""
_QUICK_FLOPS = 1.5e8
"""These take some 20 ms, which is not worth the kernels or a second ordering."""
_NARROW = 16
"""With columns this short, a factor costs little more than a solve with it."""
_DISSECTED_FROM = 10_000
"""Flops for each entry of the matrix from which nested dissection may beat minimum degree."""


class NotDefinite(Unsuited):
    """A pivot was zero, or negative in a matrix that should be positive definite."""

    def __init__(self, message: str = "the matrix is singular to working precision") -> None:
        super().__init__(message)


class Symbolic(NamedTuple):
    """All of an analysis that depends on the pattern alone."""

    structure: Sparse
    elimination: Elimination

    @property
    def nbytes(self) -> int:
        """The pattern, the elimination's copy of it, and a few indices for each unknown."""
        return int(16 * self.structure.nnz + 64 * self.structure.shape[0])


class Analysis:
    """The plan and predicted cost of factors of matrices within the union of some patterns.

    `quasi_definite` allows negative pivots, as in [[H, Cᵀ], [C, −δI]]. `least_fill` is for a
    pattern that serves dozens of factors or hundreds of solves. `known` is a model's `symbolic`:
    an analysis of the same pattern is taken from there, and a new one is left there.
    `entries`, `flops`, `nbytes` and `seconds` predict one factor.
    """

    def __init__(
        self,
        *matrices: Sparse,
        quasi_definite: bool = False,
        least_fill: bool = False,
        known: dict[bool, Symbolic] | None = None,
    ) -> None:
        current().require_time(budget.ANALYSIS * max(matrix.nnz for matrix in matrices))
        self.pattern = Pattern(matrices)
        structure, size = self.pattern.structure, matrices[0].shape[0]
        known = {} if known is None else known
        found = known.get(quasi_definite)
        if found is None or not has_same_pattern(found.structure, structure):
            found = Symbolic(structure, _elimination(structure, quasi_definite, least_fill))
        known[quasi_definite], self._elimination = found, found.elimination
        self.entries = int(self._elimination.counts.sum())
        self.flops = _flops(self._elimination)
        self.is_narrow = size >= _LARGE and self.flops <= _NARROW**2 * size
        """Whether a factor at each weight is cheaper than sharing a few."""
        self.nbytes = self._elimination.bytes_per_entry * self.entries
        # SuperLU goes at nearer the speed of sparse products than of dense ones.
        rate = budget.SPARSE_PRODUCT / 4 if quasi_definite else budget.DENSE_PRODUCT
        self.seconds = rate * self.flops + budget.FACTOR_ENTRY * self.entries

    def require_fit(self, memory_bytes: float) -> None:
        """Raises `Unsuited` if a factor would not fit."""
        require_fit(self.nbytes, memory_bytes, "its factor")

    def factor(self, matrix: Sparse) -> Factor:
        """Factors a matrix within the analysed pattern, or raises `NotDefinite`."""
        current().require_time(self.seconds)
        values = self.pattern.spread(matrix)
        factor = self._elimination.factor(values) if np.isfinite(values).all() else None
        if factor is None:
            raise NotDefinite
        return factor


def factorize(matrix: Sparse, quasi_definite: bool = False, memory_bytes: float = np.inf) -> Factor:
    """Analyses and factors one matrix."""
    analysis = Analysis(matrix, quasi_definite=quasi_definite)
    analysis.require_fit(memory_bytes)
    return analysis.factor(matrix)


def minimum_degree_order(structure: Sparse) -> Array:
    """An order of elimination that fills a symmetric pattern in little."""
    return (suitesparse.amd_order if suitesparse.is_usable() else superlu.mmd_order)(structure)


def _elimination(structure: Sparse, quasi_definite: bool, least_fill: bool) -> Elimination:
    if not quasi_definite and bandwidth(structure) < _NARROW:
        return Band(structure, reorder=False)
    if not (quasi_definite or least_fill) and structure.shape[0] < _LARGE:
        band = Band(structure, reorder=True)
        if _flops(band) <= _QUICK_FLOPS:
            return band
    from lsqfront_server.engine.linalg.factors import dissection, frontal

    tree = frontal.Tree(structure, minimum_degree_order(structure))
    if _flops(tree) > max(_DISSECTED_FROM * structure.nnz, _QUICK_FLOPS):
        dissected = frontal.Tree(structure, dissection.dissection_order(*tree.pattern))
        tree = min(tree, dissected, key=_flops)
    return superlu.QuasiDefinite(structure, tree.order, tree.counts) if quasi_definite else tree


def _flops(elimination: Elimination) -> float:
    return float(np.square(elimination.counts, dtype=float).sum())
