"""SciPy's SuperLU (Demmel and others, 1999): LU and quasi-definite factors, and an ordering."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import SuperLU, spilu

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors.pattern import by_unknown, with_values

_SYMMETRIC: dict[str, Any] = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
_ENTRY_SECONDS, _FLOP_SECONDS = 5e-7, 1e-9
"""SuperLU's time, at worst, for each entry of a matrix and for each flop of a symmetric factor."""


@dataclass
class QuasiDefinite:
    """Such a matrix has a factor in any symmetric order, with no pivoting (Vanderbei, 1995)."""

    structure: Sparse
    order: Array
    counts: Array
    bytes_per_entry = 28

    def factor(self, values: Array) -> _OrderedLU | None:
        matrix = with_values(self.structure, values).T[self.order][:, self.order]
        flops = float(np.square(self.counts, dtype=float).sum())
        try:
            factor = lu(matrix, flops=flops, permc_spec="NATURAL", **_SYMMETRIC)
        except Unsuited:
            return None
        return _OrderedLU(factor, self.order, self.bytes_per_entry // 2 * factor.nnz)


@dataclass(frozen=True)
class _OrderedLU:
    factor: SuperLU
    order: Array
    nbytes: int

    def solve(self, rhs: Array) -> Array:
        return by_unknown(self.factor.solve(rhs[self.order]), self.order)

    def pivots(self) -> Array:
        return by_unknown(self.factor.U.diagonal()[self.factor.perm_c], self.order)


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


def mmd_order(structure: Sparse) -> Array:
    """Minimum degree, with the long columns last: among the rest they would take quadratic time."""
    size = structure.shape[0]
    is_long = np.diff(structure.indptr) > max(10 * size**0.5, 200)
    short = np.flatnonzero(~is_long)
    if not short.size:
        return np.arange(size)
    if short.size < size:
        structure = structure[short][:, short]
    # SciPy offers this ordering only as part of a factor, so make an empty one.
    faint = with_values(structure, np.full(structure.nnz, 1e-12)).T
    dominant = faint + sp.eye_array(short.size, format="csc")
    empty = _spilu(
        0, dominant, 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", panel_size=1, relax=1, **_SYMMETRIC
    )
    return np.concatenate([short[np.argsort(empty.perm_c)], np.flatnonzero(is_long)])
