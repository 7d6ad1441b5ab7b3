"""Factors by CHOLMOD, and by SciPy's SuperLU in symmetric mode, with their orderings."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import SuperLU, spilu

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.memory import as_memory_error
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import suitesparse_calls
from lsqfront_server.engine.linalg.factors.pattern import Factor, by_unknown, with_values

_SYMMETRIC: dict[str, Any] = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
_ENTRY_SECONDS, _FLOP_SECONDS = 5e-7, 1e-9
"""SuperLU's time, at worst, for each entry of a matrix and for each flop of a symmetric factor."""


class ByCholmod:
    bytes_per_entry = 14

    def __init__(self, structure: Sparse, quasi_definite: bool) -> None:
        from sksparse import cholmod

        self._structure, self._quasi_definite = structure, quasi_definite
        mode = "simplicial" if quasi_definite else "auto"
        try:
            with as_memory_error():
                self._symbolic = cholmod.CholeskyFactor(
                    _filled(structure, 1.0), supernodal_mode=mode, order="amd"
                )
        except cholmod.CholmodError:
            raise Unsuited("its factor would be too large") from None
        self.counts = _owned(self._symbolic.colcount)
        self._order = _owned(self._symbolic.perm)

    def factor(self, values: Array) -> Factor | None:
        from sksparse import cholmod

        matrix, scale = _balanced(self._structure, values, self._quasi_definite)
        if scale is None:
            return None
        # Refactoring a used factor is many times slower than starting from the analysis.
        factor = self._symbolic.copy()
        try:
            with as_memory_error():
                factor.factorize(matrix, ldl=self._quasi_definite)
        except cholmod.CholmodError:
            return None
        return _CholmodFactor(
            factor, scale, self._order, self.bytes_per_entry * int(self.counts.sum())
        )


class BySuperLU:
    """SuperLU predicts no fill: without a given order and its counts, a full factor is assumed."""

    bytes_per_entry = 28

    def __init__(
        self, structure: Sparse, quasi_definite: bool, counted: tuple[Array, Array] | None = None
    ) -> None:
        self._structure, self._quasi_definite = structure, quasi_definite
        self._order = counted[0] if counted else None
        self.counts = counted[1] if counted else np.arange(structure.shape[0], 0, -1)

    def factor(self, values: Array) -> Factor | None:
        matrix, scale = _balanced(self._structure, values, self._quasi_definite)
        if scale is None:
            return None
        ordering = "MMD_AT_PLUS_A"
        if self._order is not None:
            matrix, ordering = matrix[self._order][:, self._order], "NATURAL"
        try:
            flops = float(np.square(self.counts, dtype=float).sum())
            factor = lu(matrix, flops=flops, permc_spec=ordering, **_SYMMETRIC)
        except Unsuited:
            return None
        if not self._quasi_definite and not (factor.U.diagonal() > 0).all():
            return None
        return _SuperLUFactor(factor, scale, self._order, self.bytes_per_entry // 2 * factor.nnz)


def lu(
    matrix: Sparse, diag_pivot_thresh: float = 1.0, flops: float = np.inf, **settings: Any
) -> SuperLU:
    """The LU factor of a CSC matrix, as an incomplete factor that drops nothing.

    `splu` carries on past a zero pivot, and may then corrupt the heap. `spilu` fails cleanly.
    `flops` is a rough bound on the work, which says whether Ctrl-C could be held up.
    """
    try:
        return _spilu(
            flops, matrix, 0.0, drop_rule="basic", diag_pivot_thresh=diag_pivot_thresh, **settings
        )
    except RuntimeError as error:
        raise Unsuited(f"its LU factorisation failed: {error}") from None


def _spilu(flops: float, matrix: Sparse, *arguments: Any, **settings: Any) -> Any:
    if not background.is_needed(_ENTRY_SECONDS * matrix.nnz + _FLOP_SECONDS * flops):
        return spilu(matrix, *arguments, **settings)
    held: list[SuperLU] = []
    released: SimpleQueue[None] = SimpleQueue()

    def factor() -> _LentLU:
        held.append(spilu(matrix, *arguments, **settings))
        lent = _LentLU(held)
        weakref.finalize(lent, released.put, None).atexit = False
        return lent

    def free() -> None:
        if held:
            released.get()
            held.clear()

    return background.hand_over(factor, free)


class _LentLU:
    """Stands for a factor that another thread holds: only the one that made it can free it."""

    def __init__(self, held: list[SuperLU]) -> None:
        self._held = held

    def solve(self, *arguments: Any) -> Array:
        return np.asarray(self._held[0].solve(*arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._held[0], name)


def amd_order(structure: Sparse) -> Array:
    return suitesparse_calls.amd_order(_filled(structure, 1.0))


def superlu_order(structure: Sparse) -> Array:
    """Minimum degree, with the long columns last: among the rest they would take quadratic time."""
    size = structure.shape[0]
    is_long = np.diff(structure.indptr) > max(10 * size**0.5, 200)
    short = np.flatnonzero(~is_long)
    if not short.size:
        return np.arange(size)
    if short.size < size:
        structure = structure[short][:, short]
    # SciPy offers this ordering only as part of a factor, so make an empty one.
    dominant = _filled(structure, 1e-12) + sp.eye_array(short.size, format="csc")
    empty = _spilu(
        0, dominant, 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", panel_size=1, relax=1, **_SYMMETRIC
    )
    return np.concatenate([short[np.argsort(empty.perm_c)], np.flatnonzero(is_long)])


@dataclass(frozen=True)
class _CholmodFactor:
    """A factor of S A S, where the diagonal S brings A's diagonal near ±1."""

    backend: Any
    scale: Array
    order: Array
    nbytes: int

    def solve(self, rhs: Array) -> Array:
        # The methods measure their own error, so scikit-sparse's guess at it is only noise.
        warnings.filterwarnings("ignore", "Matrix is nearly singular", module=__name__)
        scale = self.scale if rhs.ndim == 1 else self.scale[:, None]
        return np.asarray(self.backend.solve(rhs * scale).reshape(rhs.shape) * scale)

    def pivots(self) -> Array:
        return np.asarray((by_unknown(self.backend.L.diagonal(), self.order) / self.scale) ** 2)


@dataclass(frozen=True)
class _SuperLUFactor:
    """The same, of a matrix that was first put in `order`, if that is given."""

    backend: SuperLU
    scale: Array
    order: Array | None
    nbytes: int

    def solve(self, rhs: Array) -> Array:
        scale = self.scale if rhs.ndim == 1 else self.scale[:, None]
        scaled, order = rhs * scale, slice(None) if self.order is None else self.order
        scaled[order] = self.backend.solve(scaled[order])
        return np.asarray(scaled * scale)

    def pivots(self) -> Array:
        pivots = self.backend.U.diagonal()[self.backend.perm_c]
        return np.asarray(
            (pivots if self.order is None else by_unknown(pivots, self.order)) / self.scale**2
        )


def _filled(structure: Sparse, value: float) -> Sparse:
    return with_values(structure, np.full(structure.nnz, value)).T


def _balanced(
    structure: Sparse, values: Array, quasi_definite: bool
) -> tuple[Sparse, Array | None]:
    """S A S as CSC, and S; or None for S, if A's diagonal already rules a factor out."""
    diagonal = with_values(structure, values).diagonal()
    if not (diagonal != 0 if quasi_definite else diagonal > 0).all():
        return None, None
    scale = np.ldexp(1.0, -(np.frexp(diagonal)[1] // 2))
    scaled = np.repeat(scale, np.diff(structure.indptr))
    scaled *= values
    scaled *= scale[structure.indices]
    return with_values(structure, scaled).T, scale


def _owned(array: Array) -> Array:
    """Turns an array from a CHOLMOD factor into a copy, in place.

    scikit-sparse 0.5.0 keeps each view in the factor that the view refers to, a cycle that is never
    collected. An array that is given a state, as in unpickling, lets go of its base.
    """
    if array.base is not None:
        array.__setstate__(array.__reduce__()[2])  # type: ignore[arg-type]
    return array
