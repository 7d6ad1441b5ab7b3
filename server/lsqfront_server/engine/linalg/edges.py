"""A preconditioner for a blurred image that is right at its edges and corners too.

No one transform diagonalises a lopsided blur with a boundary, and at small weights the mismatch
along the edge costs hundreds of iterations. So the image is shared out by windows whose squares
add up to 1, and M⁻¹ = Σ Wᵢ Hᵢ⁻¹ Wᵢ. The middle is solved as if periodic. A strip along an edge is
transformed along its length, which leaves one small band matrix for each frequency. A corner is
one band matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft
from scipy.linalg import LinAlgError, cho_solve_banded, cholesky_banded

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Identity, Operator
from lsqfront.ops.convolution import Convolution, filtered
from lsqfront.ops.grid import GridDifferences
from lsqfront_server.engine.method import Unsuited

NARROWEST, WIDEST = 16, 48
"""A strip is twice as wide as the blur, within these bounds; a corner costs its sixth power."""


@dataclass(frozen=True)
class _Patch:
    place: tuple[slice, ...]
    along: int | None
    """The axis on which a strip is periodic; None for a corner."""
    window: Array
    bands: list[Array]
    """Each term's Gram matrix, in LAPACK's lower band form."""


class Edges:
    """The local Gram matrices of some shift-invariant operators on a two-dimensional grid."""

    def __init__(self, grid: tuple[int, ...], operators: list[Operator]) -> None:
        blurs = [op for op in operators if isinstance(op, Convolution)]
        self._taps = max([2, *(max(blur.kernel.shape) for blur in blurs)])
        self._width = min(max(2 * self._taps + 2, NARROWEST), WIDEST, min(grid) // 3)
        if len(grid) != 2 or self._width < self._taps:
            raise Unsuited("the blur is too wide for the image")
        self._grid = grid
        self._periods = tuple(scipy.fft.next_fast_len(side, real=True) for side in grid)
        # A small copy of the image has the same edges and corners, and a middle clear of them.
        self._side = self._width + 2 * self._taps
        self._cells = np.arange(self._side**2).reshape(self._side, self._side)
        self._matrices = [self._shrunk(op).to_sparse().tocsc() for op in operators]
        self._rise = np.sin(np.pi / 2 * (np.arange(self._width) + 0.5) / self._width)
        self._middles = [self._middle_window(side) for side in grid]
        self._window = np.outer(*self._middles).astype(np.float32)
        self._spectra = [self._spectrum(matrix) for matrix in self._matrices]
        ends = slice(None, self._width), slice(-self._width, None)
        self._patches = [self._strip(along, end) for along in (0, 1) for end in ends]
        self._patches += [self._corner(place) for place in itertools.product(ends, ends)]

    @property
    def nbytes(self) -> int:
        return sum(band.nbytes for patch in self._patches for band in patch.bands)

    def factors(self, weights: Array) -> list[Array]:
        try:
            return [
                cholesky_banded(_weighted(weights, patch.bands), True, True, check_finite=False)
                for patch in self._patches
            ]
        except LinAlgError:
            raise Unsuited("the blur leaves the image's edge undetermined") from None

    def inverse(self, weights: Array, factors: list[Array]) -> Callable[[Array], Array]:
        """M⁻¹, whose middle is in single precision. The factors may be for nearby weights."""
        gains = (1 / _weighted(weights, self._spectra)).astype(np.float32)
        inside = tuple(slice(side) for side in self._grid)

        def apply(residual: Array) -> Array:
            image = residual.reshape(self._grid)
            middle = np.zeros(self._periods, np.float32)
            np.multiply(image, self._window, out=middle[inside], dtype=np.float32)
            result = np.multiply(filtered(middle, gains)[inside], self._window, dtype=float)
            for patch, factor in zip(self._patches, factors, strict=True):
                local = self._solved(patch, factor, patch.window * image[patch.place])
                result[patch.place] += patch.window * local
            return result.ravel()

        return apply

    def _solved(self, patch: _Patch, factor: Array, piece: Array) -> Array:
        def solve(values: Array) -> Array:
            flat = cho_solve_banded((factor, True), values.ravel(), check_finite=False)
            return np.asarray(flat).reshape(values.shape)

        if patch.along is None:
            return solve(piece)
        period, length = self._periods[patch.along], self._grid[patch.along]
        waves = scipy.fft.rfft(np.moveaxis(piece, patch.along, 0), period, axis=0)
        return np.moveaxis(scipy.fft.irfft(solve(waves), period, axis=0)[:length], 0, patch.along)

    def _shrunk(self, operator: Operator) -> Operator:
        if isinstance(operator, Convolution | GridDifferences):
            return replace(operator, grid=(self._side, self._side))
        return Identity(self._side**2)

    def _middle_window(self, side: int) -> Array:
        return np.concatenate([self._rise, np.ones(side - 2 * self._width), self._rise[::-1]])

    def _edge_window(self, end: slice) -> Array:
        return self._rise[::-1] if end.start is None else self._rise

    def _phases(self, axis: int, count: int) -> Array:
        """Turns couplings to the small image's middle line into this many frequencies."""
        offsets = np.arange(self._side) - self._side // 2
        return np.exp(2j * np.pi / self._periods[axis] * np.outer(np.arange(count), offsets))

    def _couplings(self, matrix: Sparse, cells: Array) -> Array:
        """Some rows of the Gram matrix, each as a small image."""
        rows = (matrix[:, cells].T @ matrix).toarray()
        return np.asarray(rows).reshape(len(cells), self._side, self._side)

    def _spectrum(self, matrix: Sparse) -> Array:
        middle = self._side // 2
        stencil = self._couplings(matrix, self._cells[middle, [middle]])[0]
        rows, columns = self._periods
        waves = self._phases(0, rows) @ stencil @ self._phases(1, columns // 2 + 1).T
        return np.asarray(waves.real.clip(0))

    def _strip(self, along: int, end: slice) -> _Patch:
        cells = np.moveaxis(self._cells, along, 0)[self._side // 2, end]
        phases = self._phases(along, self._periods[along] // 2 + 1)
        bands = []
        for matrix in self._matrices:
            couplings = np.moveaxis(self._couplings(matrix, cells), 1 + along, 0)[:, :, end]
            band = np.tensordot(phases, _band(couplings, self._taps), 1)
            bands.append(band.reshape(-1, self._taps).T)
        window = np.outer(self._middles[along], self._edge_window(end))
        if along == 0:
            return _Patch((slice(None), end), along, window, bands)
        return _Patch((end, slice(None)), along, window.T, bands)

    def _corner(self, place: tuple[slice, ...]) -> _Patch:
        bands = []
        for matrix in self._matrices:
            block = matrix[:, self._cells[place].ravel()]
            if block.nnz > 30 * block.shape[1]:
                block = block[np.unique(block.indices)].toarray()
                gram = block.T @ block
            else:
                gram = (block.T @ block).toarray()
            bands.append(_band(gram, (self._taps - 1) * self._width + self._taps).T)
        return _Patch(place, None, np.outer(*map(self._edge_window, place)), bands)


def _band(matrices: Array, diagonals: int) -> Array:
    """Entry [..., j, k] is matrices[..., j + k, j], and zero past the last row."""
    columns = np.arange(matrices.shape[-1])[:, None]
    rows = columns + np.arange(diagonals)
    return np.asarray(matrices[..., rows.clip(max=columns[-1]), columns] * (rows <= columns[-1]))


def _weighted(weights: Array, arrays: list[Array]) -> Array:
    return np.asarray(sum(w * array for w, array in zip(weights, arrays, strict=True) if w))
