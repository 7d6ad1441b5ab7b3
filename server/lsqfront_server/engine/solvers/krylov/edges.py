"""A preconditioner for a blurred image or volume that is right at its edges and corners too.

No one transform diagonalises a lopsided blur with a boundary, and at small weights the mismatch
along the edge costs hundreds of iterations. So each axis is cut into two ends and a middle, whose
windows W have squares that add up to 1, and M⁻¹ = Σ W H⁻¹ W over the patches that they make. A
patch is taken as periodic on each axis where it lies in the middle. A Fourier transform along
those axes leaves one band matrix for each frequency, over the other axes. This is an overlapping
additive Schwarz method (Toselli and Widlund, Domain Decomposition Methods, 2005).
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.linalg import LinAlgError, cholesky_banded, get_lapack_funcs

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Operator
from lsqfront.ops.convolution import PAD_MODES, Convolution, filtered
from lsqfront.ops.grid import GridDifferences
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.cg import Map

NARROWEST, WIDEST = {1: 48, 2: 16, 3: 10}, 48
"""Bounds on the width of an end, by dimension. An image's corner costs the sixth power of it."""


@dataclass(frozen=True)
class _Zone:
    """An end of one axis, its middle, or all of it."""

    side: int
    taps: int
    """Of the widest filter on this axis, so cells further apart are not coupled."""
    cells: slice
    window: Array
    period: int = 0
    """The length of its Fourier transform; 0 where it has a boundary."""

    @property
    def count(self) -> int:
        """The cells that differ in their couplings. Those of a periodic zone are all alike."""
        return 1 if self.period else len(self.window)

    def couplings(self, taps: int, boundary: str, widest: int) -> Sparse:
        """Entry [(a, b), (i, k)] counts the outputs at which tap a reads cell i and b reads i + k.

        The offset k runs from 1 − `widest`.
        """
        count, offsets = self.count, 2 * widest - 1
        a, b = np.indices((taps, taps)).reshape(2, -1, 1)
        if self.period:
            own, other, is_kept = 0 * a, a - b, a >= 0
        else:
            side = min(self.side, count + 2 * taps)
            first = 0 if self.cells.start is None else side - count
            extent = (taps - 1) // 2, taps // 2
            read = np.pad(np.arange(1, side + 1), extent, PAD_MODES[boundary]) - 1 - first
            own, other = (read[np.arange(side) + taps - 1 - tap] for tap in (a, b))
            is_kept = (np.minimum(own, other) >= 0) & (np.maximum(own, other) < count)
        pairs = np.broadcast_to(a * taps + b, own.shape)[is_kept]
        places = (own * offsets + other - own + widest - 1)[is_kept]
        return sp.csr_array((np.ones(pairs.size), (pairs, places)), (taps**2, count * offsets))


class _Patch:
    """One zone of each axis."""

    def __init__(self, zones: tuple[_Zone, ...], terms: list[list[Convolution]]) -> None:
        self._zones = zones
        self.cells = tuple(zone.cells for zone in zones)
        self.window = reduce(np.multiply.outer, [z.window.astype(np.float32) for z in zones])
        self._order = sorted(range(len(zones)), key=lambda axis: not zones[axis].period)
        self.periods = tuple(zone.period for zone in zones if zone.period)
        self._grams = [self._gram(filters) for filters in terms]

    @property
    def nbytes(self) -> int:
        return sum(gram.nbytes for _, gram in self._grams) + self.window.nbytes

    def windowed(self, image: Array) -> Array:
        return np.multiply(image[self.cells], self.window, dtype=np.float32)

    def gains(self, weights: Array) -> Array:
        """H⁻¹ of a patch that is periodic on every axis."""
        spectrum = sum(w * gram for w, (_, gram) in zip(weights, self._grams, strict=True) if w)
        return np.reshape(1 / spectrum, (*self.periods[:-1], -1)).astype(np.float32)

    def factor(self, weights: Array) -> Array:
        """Found in double precision, and kept in single."""
        first = self._grams[0][1]
        band = np.zeros((len(first), max(d.max() for d, _ in self._grams) + 1), first.dtype)
        for weight, (diagonals, gram) in zip(weights, self._grams, strict=True):
            if weight:
                band[:, diagonals if len(diagonals) < band.shape[1] else slice(None)] += (
                    weight * gram
                )
        try:
            factor = cholesky_banded(band.T, overwrite_ab=True, lower=True, check_finite=False)
        except LinAlgError:
            raise Unsuited("the blur leaves the image's edge undetermined") from None
        factor[abs(factor) < 1e-15] = 0  # Subnormal numbers are very slow.
        return np.asarray(factor, np.complex64 if self.periods else np.float32)

    def solve(self, factor: Array, piece: Array) -> Array:
        """H⁻¹ of a patch that has a boundary."""
        values, axes = piece.transpose(self._order), range(len(self.periods))
        kept = tuple(map(slice, values.shape))
        if self.periods:
            values = scipy.fft.rfftn(values, self.periods, axes)
        substitute = get_lapack_funcs("pbtrs", [factor])
        values = substitute(factor, values.ravel(), lower=True)[0].reshape(values.shape)
        if self.periods:
            values = scipy.fft.irfftn(values, self.periods, axes)[kept]
        return values.transpose(np.argsort(self._order))

    def _gram(self, filters: list[Convolution]) -> tuple[Array, Array]:
        """Which diagonals of the lower band a term fills, and their entries as columns."""
        zones = [self._zones[axis] for axis in self._order]
        kernels = [one.kernel.transpose(self._order) for one in filters]
        widest = np.max([kernel.shape for kernel in kernels], axis=0).tolist()
        pairs = zip(kernels, filters, strict=True)
        stencils = reduce(np.add, [_stencils(k, f.boundary, zones, widest) for k, f in pairs])
        offsets, periodic = [np.arange(1 - taps, taps) for taps in widest], len(self.periods)
        distances = np.zeros(1, int)
        for zone, steps in zip(zones[periodic:], offsets[periodic:], strict=True):
            distances = np.add.outer(distances * zone.count, steps).ravel()
        stencils = stencils.reshape(-1, distances.size)
        used = np.flatnonzero((distances == 0) | ((distances > 0) & stencils.any(axis=0)))
        diagonals, places = np.unique(distances[used], return_inverse=True)
        merge = sp.csr_array((np.ones(used.size), (used, places)), (distances.size, diagonals.size))
        gram = (stencils @ merge).reshape(*map(len, offsets[:periodic]), -1)
        for axis, period in reversed(list(enumerate(self.periods))):
            frequencies = np.arange(period // 2 + 1 if axis == periodic - 1 else period) / period
            phases = np.exp(-2j * np.pi * np.outer(frequencies, offsets[axis]))
            gram = np.moveaxis(np.tensordot(phases, gram, (1, axis)), 0, axis)
        gram = gram.real.clip(0) if periodic == len(zones) else gram
        return diagonals, gram.reshape(-1, diagonals.size)


def _stencils(kernel: Array, boundary: str, zones: list[_Zone], widest: list[int]) -> Array:
    """A filter's Gram matrix, by the periodic zones' offsets, the others' cells, their offsets."""
    pairs, shape = np.kron(kernel, kernel), []
    for zone, taps, extent in zip(zones, kernel.shape, widest, strict=True):
        pairs = pairs.reshape(taps**2, -1).T @ zone.couplings(taps, boundary, extent)
        shape += [zone.count, 2 * extent - 1]
    cut, end = 2 * sum(zone.period > 0 for zone in zones), len(shape)
    return pairs.reshape(shape).transpose(*range(cut), *range(cut, end, 2), *range(cut + 1, end, 2))


class Edges:
    """The local Gram matrices of blurs, differences and identities on one grid."""

    def __init__(self, grid: tuple[int, ...], operators: list[Operator]) -> None:
        self._grid = grid
        terms = [_as_filters(operator, grid) for operator in operators]
        blurs = [operator for operator in operators if isinstance(operator, Convolution)]
        patches = [_Patch(zones, terms) for zones in itertools.product(*_zones(grid, blurs))]
        self._middle = patches.pop(0) if len(patches[0].periods) == len(grid) else None
        self._patches = patches

    @property
    def nbytes(self) -> int:
        return sum(patch.nbytes for patch in (self._middle, *self._patches) if patch)

    def factors(self, weights: Array) -> list[Array]:
        return [patch.factor(weights) for patch in self._patches]

    def inverse(self, weights: Array, factors: list[Array], scale: float, unit: float) -> Map:
        """`unit` × M⁻¹, worked in single precision. The factors are for about `weights / scale`."""
        middle, inside = self._middle, tuple(map(slice, self._grid))
        gains = middle.gains(weights) if middle else np.zeros(0)

        def apply(residual: Array) -> Array:
            image = residual.reshape(self._grid)
            if middle:
                result = filtered(middle.windowed(image), gains, middle.periods)[inside]
                result *= middle.window
            else:
                result = np.zeros(self._grid, np.float32)
            for patch, factor in zip(self._patches, factors, strict=True):
                local = patch.solve(factor, patch.windowed(image))
                result[patch.cells] += patch.window * local / scale
            return np.multiply(result, unit, dtype=float).ravel()

        return apply


def edge_costs(grid: tuple[int, ...], blurs: list[Convolution]) -> tuple[float, float]:
    """The multiplications in `Edges.factors`, and the entries of the bands and the set-up."""
    if len(grid) not in NARROWEST or len({blur.boundary == "wrap" for blur in blurs}) > 1:
        return math.inf, math.inf
    axes = _zones(grid, blurs)
    products, entries = 0.0, float(max(max(blur.kernel.shape) ** 3 for blur in blurs))
    for zones in itertools.product(*axes):
        band = 0
        for zone in zones:
            band = band if zone.period else band * len(zone.window) + zone.taps - 1
        filled = band * math.prod(len(zone.window) for zone in zones)
        products, entries = products + filled * (band + 100), entries + filled
    return products, entries + max(blur.kernel.size**2 for blur in blurs) / 4


def _zones(grid: tuple[int, ...], blurs: list[Convolution]) -> list[list[_Zone]]:
    """For each axis, its middle and then its ends."""
    axes = []
    for axis, side in enumerate(grid):
        taps = max(2, *(blur.kernel.shape[axis] for blur in blurs))
        width = min(max(int(1.6 * taps) + 2, NARROWEST[len(grid)]), WIDEST)
        if any(blur.boundary == "wrap" for blur in blurs):
            axes.append([_Zone(side, taps, slice(None), np.ones(side), side)])
        elif side <= width:
            axes.append([_Zone(side, taps, slice(None), np.ones(side))])
        else:
            width = min(width, side // 2)
            rise = np.sin(np.pi / 2 * (np.arange(width) + 0.5) / width)
            middle = np.concatenate([rise, np.ones(side - 2 * width), rise[::-1]])
            axes.append(
                [
                    _Zone(side, taps, slice(None), middle, scipy.fft.next_fast_len(side, True)),
                    _Zone(side, taps, slice(None, width), rise[::-1]),
                    _Zone(side, taps, slice(-width, None), rise),
                ]
            )
    return axes


def _as_filters(operator: Operator, grid: tuple[int, ...]) -> list[Convolution]:
    """Convolutions whose Gram matrices add up to the operator's, or nearly so with diagonals."""
    if isinstance(operator, Convolution):
        return [operator]
    if not isinstance(operator, GridDifferences):
        return [Convolution(grid, np.ones((1,) * len(grid)))]
    filters = []
    for step in operator.steps():
        kernel = np.zeros(np.abs(step) + 1)
        kernel[tuple(int(move > 0) for move in step)] = 1
        kernel[tuple(int(move < 0) for move in step)] = -1
        filters.append(Convolution(grid, operator.gain(step) * kernel, "nearest"))
    return filters
