"""Cholesky factors of band matrices, by LAPACK. They need no compiled kernels of our own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.linalg.factors.pattern import by_unknown

_BLOCKED_FROM = 32
"""The width of the band, and the right-hand sides, from which to solve by blocks. LAPACK takes
them one at a time."""


class Band:
    """With `reorder`, the band is first narrowed by reverse Cuthill-McKee (George, 1971)."""

    bytes_per_entry = 8

    def __init__(self, structure: Sparse, reorder: bool) -> None:
        size = structure.shape[0]
        rows, columns = np.repeat(np.arange(size), np.diff(structure.indptr)), structure.indices
        self._order: Array | slice = slice(None)
        if reorder:
            from scipy.sparse.csgraph import reverse_cuthill_mckee

            self._order = reverse_cuthill_mckee(structure, symmetric_mode=True)
            place = by_unknown(np.arange(size), self._order)
            rows, columns = place[rows], place[columns]
        depths = np.abs(rows - columns)
        self._shape = size, int(depths.max()) + 1
        self._slots = np.minimum(rows, columns) * self._shape[1] + depths
        """Of each entry in LAPACK's storage of the lower band, which its mirror image shares."""
        self.counts = np.minimum(np.arange(size, 0, -1), self._shape[1])

    def factor(self, values: Array) -> BandFactor | None:
        band = np.zeros(self._shape)
        band.ravel()[self._slots] = values
        lower, failed = lapack.dpbtrf(band.T, lower=True, overwrite_ab=True)
        # The blocked routine may carry on through a pivot that is NaN.
        return None if failed or np.isnan(lower[0]).any() else BandFactor(lower, self._order)


@dataclass(frozen=True)
class BandFactor:
    lower: Array
    order: Array | slice

    @property
    def nbytes(self) -> int:
        return self.lower.nbytes

    def solve(self, rhs: Array) -> Array:
        ordered = rhs[self.order]
        if rhs.ndim == 2 and min(rhs.shape[1], len(self.lower)) >= _BLOCKED_FROM:
            return by_unknown(self._by_blocks(np.array(ordered, float, order="C")), self.order)
        return by_unknown(lapack.dpbtrs(self.lower, ordered, lower=True)[0], self.order)

    def pivots(self) -> Array:
        return by_unknown(self.lower[0] ** 2, self.order)

    def _by_blocks(self, x: Array) -> Array:
        """Solves in place. In blocks as wide as the band, the factor is block bidiagonal."""
        width, size = self.lower.shape
        blocks = []
        for start in range(0, size, width):
            band = self.lower[:, start : start + width]
            count, places = band.shape[1], np.arange(band.shape[1])
            panel = np.zeros((count + width, count))
            panel[np.arange(width)[:, None] + places, places] = band
            own, below = x[start : start + count], x[start + count : start + count + width]
            blocks.append((panel[:count], panel[count : count + len(below)], own, below))
        for diagonal, coupling, own, below in blocks:
            own[:] = solve_triangular(diagonal, own, lower=True, check_finite=False)
            below -= coupling @ own
        for diagonal, coupling, own, below in reversed(blocks):
            own -= coupling.T @ below
            own[:] = solve_triangular(diagonal, own, "T", lower=True, check_finite=False)
        return x


def bandwidth(structure: Sparse) -> int:
    """In the given order, for a symmetric pattern with sorted indices and a full diagonal."""
    return int((np.arange(structure.shape[0]) - structure.indices[structure.indptr[:-1]]).max())
