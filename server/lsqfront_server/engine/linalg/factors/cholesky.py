"""Sparse symmetric factors: analyse a pattern once, factor any values on it, solve.

Large definite matrices go to the envelope factor if they are narrow, and else to the multifrontal
one. The rest, and the ordering, go to CHOLMOD where it is usable and to SuperLU elsewhere.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.factors import library_factors, suitesparse
from lsqfront_server.engine.linalg.factors.pattern import (
    Elimination,
    Factor,
    Pattern,
    has_same_pattern,
)

_COMPILED_FROM = 12_000
"""The size from which our own factors repay loading their compiled kernels."""
_COUNTED_FROM = 3000
"""Up to this size, assuming that SuperLU's factor is full is cheaper than counting."""
_SUPERLU_FLOPS = 1e8
"""A definite factor that is more expensive than this is worth the kernels at any size."""
_DISSECTED_FROM = 10_000
"""Flops for each entry of the matrix from which a second ordering is worth trying."""
_NARROW = 16
"""An envelope of this width is as quick as a reordered factor."""
_CHOLMOD_ENTRIES, _CHOLMOD_SECONDS = 5e6, 1.5
"""CHOLMOD holds the GIL, and so holds up Ctrl-C. Beyond these the others are as quick."""


class NotDefinite(Unsuited):
    """A pivot was zero, or negative in a matrix that should be positive definite."""

    def __init__(self, message: str = "the matrix is singular to working precision") -> None:
        super().__init__(message)


class Symbolic(NamedTuple):
    """All of an analysis that depends on the pattern alone."""

    structure: Sparse
    elimination: Elimination
    is_narrow: bool
    """Whether a factor costs little more than a solve with it."""

    @property
    def nbytes(self) -> int:
        """The pattern, the elimination's copy of it, and a few indices for each unknown."""
        return int(16 * self.structure.nnz + 64 * self.structure.shape[0])


class Analysis:
    """The plan and predicted cost of factors of matrices within the union of some patterns.

    `quasi_definite` allows negative pivots (LDLᵀ without pivoting), as in [[H, Cᵀ], [C, −δI]].
    `entries`, `flops`, `nbytes` and `seconds` predict one factor. `known` is a model's `symbolic`:
    an analysis of the same pattern is taken from there, and a new one is left there.
    """

    def __init__(
        self,
        *matrices: Sparse,
        quasi_definite: bool = False,
        known: dict[bool, Symbolic] | None = None,
    ) -> None:
        current().require_time(budget.ANALYSIS * max(matrix.nnz for matrix in matrices))
        self.pattern = Pattern(matrices)
        structure = self.pattern.structure
        known = {} if known is None else known
        found = known.get(quasi_definite)
        if found is None or not has_same_pattern(found.structure, structure):
            found = known[quasi_definite] = _analysed(structure, quasi_definite)
        self._elimination, self.is_narrow = found.elimination, found.is_narrow
        self.entries = int(self._elimination.counts.sum())
        self.flops = _flops(self._elimination.counts)
        self.nbytes = self._elimination.bytes_per_entry * self.entries
        is_counted = structure.shape[0] > _COUNTED_FROM or suitesparse.is_usable()
        self.seconds = is_counted * _seconds(self._elimination.counts, quasi_definite)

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
    if suitesparse.is_usable():
        return library_factors.amd_order(structure)
    return library_factors.superlu_order(structure)


def _analysed(structure: Sparse, quasi_definite: bool) -> Symbolic:
    is_compiled = structure.shape[0] >= _COMPILED_FROM and not quasi_definite
    if is_compiled and (narrow := _narrow_envelope(structure)):
        return Symbolic(structure, narrow, True)
    return Symbolic(structure, _reordered(structure, is_compiled, quasi_definite), False)


def _narrow_envelope(structure: Sparse) -> Elimination | None:
    from lsqfront_server.engine.linalg.factors.envelope import Envelope

    envelope = Envelope(structure)
    return envelope if _flops(envelope.counts) <= _NARROW**2 * structure.shape[0] else None


def _reordered(structure: Sparse, is_compiled: bool, quasi_definite: bool) -> Elimination:
    if not is_compiled and suitesparse.is_usable():
        if structure.nnz <= _CHOLMOD_ENTRIES:
            by_cholmod = library_factors.ByCholmod(structure, quasi_definite)
            if _seconds(by_cholmod.counts, quasi_definite) <= _CHOLMOD_SECONDS:
                return by_cholmod
    elif not is_compiled and structure.shape[0] <= _COUNTED_FROM:
        return library_factors.BySuperLU(structure, quasi_definite)
    from lsqfront_server.engine.linalg.factors import dissection, frontal

    tree = frontal.Tree(structure, minimum_degree_order(structure))
    if _flops(tree.counts) > max(_DISSECTED_FROM * structure.nnz, _SUPERLU_FLOPS):
        dissected = frontal.Tree(structure, dissection.dissection_order(*tree.pattern))
        tree = min(tree, dissected, key=lambda tree: _flops(tree.counts))
    if is_compiled or (_flops(tree.counts) > _SUPERLU_FLOPS and not quasi_definite):
        return tree
    return library_factors.BySuperLU(structure, quasi_definite, (tree.order, tree.counts))


def _seconds(counts: Array, quasi_definite: bool) -> float:
    # Without supernodes, a factor goes at the speed of sparse products.
    rate = budget.SPARSE_PRODUCT / 4 if quasi_definite else budget.DENSE_PRODUCT
    return rate * _flops(counts) + budget.FACTOR_ENTRY * int(counts.sum())


def _flops(counts: Array) -> float:
    return float(np.square(counts, dtype=float).sum())
