"""Sparse symmetric factors: analyse a pattern once, factor any values on it, solve.

CHOLMOD does the work where scikit-sparse is installed, and SuperLU in symmetric mode elsewhere.
Large definite matrices take only the ordering from them, and go to the multifrontal factor.
Every matrix here is symmetric with both triangles stored, so CSR and CSC are the same arrays.
"""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import SuperLU, spilu, splu

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.method import Unsuited

if TYPE_CHECKING:
    from lsqfront_server.engine.linalg.frontal import Fronts, Tree

BACKEND = "CHOLMOD" if importlib.util.find_spec("sksparse") else "SuperLU"
_FRONTAL_FROM = 100_000 if BACKEND == "CHOLMOD" else 30_000
"""The size from which the multifrontal factor repays loading its compiled kernels."""
_COUNTED_FROM = 3000
"""SuperLU predicts no fill. Up to this size, assuming a full factor is cheaper than counting."""
_SYMMETRIC = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
_COUNTS, _ORDER = attrgetter("colcount"), methodcaller("get_perm")


class NotDefinite(Unsuited):
    """A pivot was zero, or negative in a matrix that should be positive definite."""

    def __init__(self, message: str = "the matrix is singular to working precision") -> None:
        super().__init__(message)


class Pattern:
    """The union of some symmetric patterns and the diagonal, with their values laid out on it."""

    def __init__(self, matrices: Sequence[Sparse]) -> None:
        matrices = [_canonical(matrix) for matrix in matrices]
        union = sp.eye_array(matrices[0].shape[0], format="csr", dtype=bool)
        for matrix in matrices:
            union = union + _with_values(matrix, np.ones(matrix.nnz, dtype=bool))
        self.structure = union
        self.values = [self.spread(matrix) for matrix in matrices]

    def spread(self, matrix: Sparse) -> Array:
        """The matrix's value at each entry of the pattern, which must contain it."""
        matrix, union = _canonical(matrix), self.structure
        same_rows = np.array_equal(matrix.indptr, union.indptr)
        if same_rows and np.array_equal(matrix.indices, union.indices):
            return np.asarray(matrix.data, dtype=float)
        marks = _with_values(matrix, np.full(matrix.nnz, 2, dtype=np.int8)) + union
        if marks.nnz != union.nnz:
            raise ValueError("The matrix has entries outside the analysed pattern.")
        values = np.zeros(union.nnz)
        values[marks.data == 3] = matrix.data
        return values

    def matrix(self, values: Array) -> Sparse:
        return _with_values(self.structure, values)

    def combine(self, weights: Sequence[float] | Array) -> Sparse:
        """Σ weight × matrix. A weight of zero leaves the pattern whole."""
        total = weights[0] * self.values[0]
        for weight, values in zip(weights[1:], self.values[1:], strict=True):
            total += weight * values
        return self.matrix(total)


class Factor(Protocol):
    @property
    def nbytes(self) -> int: ...

    def solve(self, rhs: Array) -> Array:
        """A⁻¹ rhs, for a vector or for columns."""

    def pivots(self) -> Array:
        """The pivots of a definite matrix, in the order of elimination."""


@dataclass(frozen=True)
class _LibraryFactor:
    """A factor of S A S, where the diagonal S brings A's diagonal near ±1."""

    backend: Any
    scale: Array
    order: Array | None
    nbytes: int

    def solve(self, rhs: Array) -> Array:
        scale = self.scale if rhs.ndim == 1 else self.scale[:, None]
        scaled = rhs * scale
        if self.order is None:
            # The methods measure their own error, so scikit-sparse's guess at it is only noise.
            warnings.filterwarnings("ignore", "Matrix is nearly singular", module=__name__)
            scaled = self.backend.solve(scaled).reshape(rhs.shape)
        else:
            scaled[self.order] = self.backend.solve(scaled[self.order])
        scaled *= scale
        return np.asarray(scaled)

    def pivots(self) -> Array:
        if isinstance(self.backend, SuperLU):
            order, pivots = np.argsort(self.backend.perm_c), self.backend.U.diagonal()
        else:
            order, pivots = _read(self.backend, _ORDER), self.backend.L.diagonal() ** 2
        return np.asarray(
            pivots / self.scale[order if self.order is None else self.order[order]] ** 2
        )


class Analysis:
    """The ordering and predicted cost of factors of matrices within the union of some patterns.

    `quasi_definite` allows negative pivots (LDLᵀ without pivoting), as in [[H, Cᵀ], [C, −δI]].
    `entries`, `flops` and `nbytes` predict one factor.
    """

    def __init__(self, *matrices: Sparse, quasi_definite: bool = False) -> None:
        self.pattern = Pattern(matrices)
        self.quasi_definite = quasi_definite
        self._symbolic: Any = None
        self._order: Array | None = None
        self._tree: Tree | None = None
        size, stored = self.pattern.structure.shape[0], self.pattern.structure.nnz
        self._is_frontal = size >= _FRONTAL_FROM and stored > 3 * size and not quasi_definite
        if BACKEND == "CHOLMOD" and not self._is_frontal:
            counts = self._analyse_cholmod()
        elif size <= _COUNTED_FROM and not self._is_frontal:
            counts = np.arange(size, 0, -1)
        else:
            from lsqfront_server.engine.linalg import frontal

            self._order = self._minimum_degree()
            self._tree = frontal.Tree(self.pattern.structure, self._order)
            counts = self._tree.counts
        counts = counts.astype(float)
        self.entries = int(counts.sum())
        self.flops = float(counts @ counts)
        self.nbytes = (14 if BACKEND == "CHOLMOD" or self._is_frontal else 28) * self.entries

    def ordering(self) -> Array:
        """The permutation p for which A[p][:, p] fills in little."""
        if self._symbolic is not None:
            return _read(self._symbolic, _ORDER)
        return self._minimum_degree() if self._order is None else self._order

    def require_fit(self, memory_bytes: float) -> None:
        """Raises `Unsuited` if a factor would not fit."""
        if self.nbytes > memory_bytes:
            raise Unsuited(f"its factor would take {self.nbytes / 1e9:.1f} GB")

    def factor(self, matrix: Sparse) -> Factor:
        """Factors a matrix within the analysed pattern, or raises `NotDefinite`."""
        matrix = self.pattern.matrix(self.pattern.spread(matrix))
        if self._is_frontal:
            factor = self._fronts.factor(matrix.data) if np.isfinite(matrix.data).all() else None
            if factor is None:
                raise NotDefinite
            return factor
        diagonal = np.abs(matrix.diagonal()) if self.quasi_definite else matrix.diagonal()
        if not ((diagonal > 0).all() and np.isfinite(matrix.data).all()):
            raise NotDefinite
        scale = np.ldexp(1.0, -(np.frexp(diagonal)[1] // 2))
        values = np.repeat(scale, np.diff(matrix.indptr))
        values *= matrix.data
        values *= scale[matrix.indices]
        factorize = self._factor_superlu if self._symbolic is None else self._factor_cholmod
        return _LibraryFactor(factorize(self._csc(values)), scale, self._order, self.nbytes)

    @cached_property
    def _fronts(self) -> Fronts:
        assert self._tree is not None
        return self._tree.fronts()

    def _csc(self, values: Array) -> Sparse:
        return self.pattern.matrix(values).T

    def _analyse_cholmod(self) -> Array:
        mode = "simplicial" if self.quasi_definite else "auto"
        ones = self._csc(np.ones(self.pattern.structure.nnz))
        try:
            self._symbolic = _cholmod().CholeskyFactor(ones, supernodal_mode=mode, order="amd")
        except _cholmod().CholmodError:
            raise Unsuited("its factor would be too large") from None
        return _read(self._symbolic, _COUNTS)

    def _factor_cholmod(self, matrix: Sparse) -> Any:
        # Refactoring a used factor is many times slower than starting from the analysis.
        factor = self._symbolic.copy()
        try:
            factor.factorize(matrix, ldl=self.quasi_definite)
        except _cholmod().CholmodError as error:
            raise NotDefinite(f"its factorisation failed: {error}") from None
        return factor

    def _minimum_degree(self) -> Array:
        structure = self.pattern.structure
        if BACKEND == "CHOLMOD":
            from sksparse.amd import amd

            return np.asarray(amd(self._csc(np.ones(structure.nnz))))
        # SciPy offers this ordering only as part of a factor, so make an empty one.
        dominant = self._csc(np.full(structure.nnz, 1e-12)) + sp.eye_array(structure.shape[0])
        empty = spilu(dominant.tocsc(), 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", **_SYMMETRIC)
        return np.argsort(empty.perm_c)

    def _factor_superlu(self, matrix: Sparse) -> Any:
        ordering = "MMD_AT_PLUS_A"
        if self._order is not None:
            matrix, ordering = matrix[self._order][:, self._order], "NATURAL"
        try:
            factor = splu(matrix, permc_spec=ordering, **_SYMMETRIC)
        except (RuntimeError, MemoryError) as error:
            raise NotDefinite(f"its factorisation failed: {error}") from None
        if not self.quasi_definite and not (factor.U.diagonal() > 0).all():
            raise NotDefinite
        return factor


def factorize(matrix: Sparse, quasi_definite: bool = False, memory_bytes: float = np.inf) -> Factor:
    """Analyses and factors one matrix."""
    analysis = Analysis(matrix, quasi_definite=quasi_definite)
    analysis.require_fit(memory_bytes)
    return analysis.factor(matrix)


@cache
def _cholmod() -> Any:
    from sksparse import cholmod

    # CHOLMOD reports each singular matrix on standard output, where a command's results go.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(cholmod.__file__).SuiteSparse_config_printf_func_set(None)
    return cholmod


def _read(factor: Any, part: Callable[[Any], Any]) -> Array:
    """Copies a view of a CHOLMOD factor, and drops the references that the view leaks."""
    value = np.array(part(factor))
    for _ in range(_stray_references(part)):
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(factor))
    return value


@cache
def _stray_references(part: Callable[[Any], Any]) -> int:
    """scikit-sparse 0.5 leaks one with each view. They are counted, as a later release may not."""
    factor = _cholmod().cho_factor(sp.eye_array(2, format="csc"))
    before = sys.getrefcount(factor)
    part(factor)
    return sys.getrefcount(factor) - before


def _canonical(matrix: Sparse) -> Sparse:
    matrix = matrix.T if matrix.format == "csc" else matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _with_values(matrix: Sparse, values: Array) -> Sparse:
    result = sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
    result.has_canonical_format = True
    return result
