"""The basis in which the x-step is diagonal, or nearly so, and each operator's values there."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Channels, Convolution, GridDifferences, Identity, Operator, Rays
from lsqfront.ops.convolution import fft_workers
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.backend.threads import THREADS
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import Products
from lsqfront_server.engine.solvers.grid.cosine import Spectrum
from lsqfront_server.engine.solvers.krylov.fourier import blur_spectrum, sampled_spectrum

SHORT_LINE = 16
"""Kernels run along the last axis, so one with fewer cells changes places with the longest."""
THREADED_FROM = 150_000
"""On fewer cells, waking the threads takes as long as they save."""


class Basis:
    """Cosines on the model's grid; without one, the unknowns themselves.

    The method holds x in `shape`: a plane for each channel, and then the grid's axes.
    """

    def __init__(self, model: Model) -> None:
        kinds = GridDifferences, Convolution, Rays
        cores = (per_channel(part.tags.core) for part in model.parts)
        found = next(((op.grid, count) for op, count in cores if isinstance(op, kinds)), None)
        self.is_cosine = found is not None
        self.grid, self.channels = found or ((model.size,), 1)
        self.axes = [axis for axis, side in enumerate(self.grid) if side > 1] or [0]
        if self.grid[self.axes[-1]] < SHORT_LINE:
            self.axes.sort(key=lambda axis: self.grid[axis])
        self.shape = (self.channels, *(self.grid[axis] for axis in self.axes))
        self.size = model.size
        self._options = {
            "axes": range(1, len(self.shape)),
            "norm": "ortho",
            "workers": fft_workers(model.size // 2),
            "overwrite_x": True,
        }

    def inward(self, flat: Array) -> Array:
        """A view in `shape`. Values that all channels share give one plane."""
        sides = [self.grid[axis] for axis in sorted(self.axes)]
        return np.asarray(flat).reshape(*sides, -1).transpose(self._order)

    def outward(self, planes: Array) -> Array:
        return planes.transpose(np.argsort(self._order)).ravel()

    def analyse(self, planes: Array) -> Array:
        """The coefficients. It overwrites `planes`."""
        return np.asarray(scipy.fft.dctn(planes, **self._options)) if self.is_cosine else planes

    def synthesise(self, coefficients: Array) -> Array:
        """Undoes `analyse`, and overwrites `coefficients`."""
        if not self.is_cosine:
            return coefficients
        return np.asarray(scipy.fft.idctn(coefficients, **self._options))

    def on_grid(self, core: Operator) -> Operator | None:
        """What the operator does to each channel, if that is to difference or blur this grid."""
        inner, _ = per_channel(core)
        is_known = isinstance(inner, GridDifferences | Convolution) and inner.grid == self.grid
        return inner if is_known and self.is_cosine else None

    @cached_property
    def _order(self) -> tuple[int, ...]:
        return len(self.axes), *map(sorted(self.axes).index, self.axes)


class Rows:
    """An operator K without its row weights: its products, and the diagonal of KᵀK in the basis.

    It is `exact` if KᵀK has nothing off that diagonal.
    """

    def __init__(self, basis: Basis, part: WeightedOperator) -> None:
        self.basis, self.count, tags = basis, part.rows, part.tags
        self.products = Products(WeightedOperator(part.name, part.operator))
        self.scale, is_plain = tags.scale, tags.row_scales is None
        self.is_identity = is_plain and isinstance(tags.core, Identity)
        self.core = basis.on_grid(tags.core) if is_plain else None
        self._gains: Array | None = None
        if isinstance(self.core, Convolution):
            with suppress(Unsuited):
                values = Spectrum(WeightedOperator(part.name, self.core)).values
                self._gains = np.multiply(basis.inward(np.asarray(values)), self.scale, order="C")
        self.is_differences = isinstance(self.core, GridDifferences) and not self.core.diagonals
        self.is_exact = self.is_identity or self.is_differences or self._gains is not None
        self._spectra: dict[type, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self._gains, *self._spectra.values()) if a is not None)

    @cached_property
    def gain(self) -> float:
        """The root mean square of the lengths of the rows."""
        return self.products.gain * math.sqrt(self.basis.size / max(self.count, 1))

    @property
    def stiffness(self) -> float:
        """The mean of the diagonal of KᵀK."""
        return self.products.gain**2

    def apply(self, x: Array) -> Array:
        """Kx as a new array, flat and in the operator's own order of rows."""
        basis = self.basis
        if self.is_identity:
            return self.scale * basis.outward(x)
        if self._gains is not None:
            return basis.outward(self._blurred(x.copy()))
        image = self.products.quick.apply(basis.outward(x).astype(float, copy=False))
        return image.astype(x.dtype)

    def adjoint(self, y: Array) -> Array:
        """Kᵀy, which the caller must not change."""
        if self.is_identity:
            return self.basis.inward(y if self.scale == 1 else self.scale * y)
        if self._gains is not None:
            return self._blurred(self.basis.inward(y).copy())
        image = self.products.quick.adjoint(y.astype(float, copy=False))
        return self.basis.inward(image.astype(y.dtype, copy=False))

    def spectrum(self, precision: type) -> Array:
        """It broadcasts to the basis's shape."""
        if precision not in self._spectra:
            self._spectra[precision] = np.asarray(self._spectrum(), precision, order="C")
        return self._spectra[precision]

    def _spectrum(self) -> Array | float:
        basis, core = self.basis, self.core
        if self.is_identity:
            return self.scale**2
        if self._gains is not None:
            return self._gains**2
        if isinstance(core, GridDifferences):
            return basis.inward(self.scale**2 * core.spectrum())
        if isinstance(core, Convolution):
            return basis.inward(self.scale**2 * blur_spectrum(core))
        if not basis.is_cosine:
            return basis.inward(self.products.diagonal)
        samples = (basis.inward(sample).copy() for sample in self.products.samples())
        planes = (plane for sample in samples for plane in sample)
        return sampled_spectrum(planes)[None]

    def _blurred(self, planes: Array) -> Array:
        coefficients = self.basis.analyse(planes)
        coefficients *= self._gains
        return self.basis.synthesise(coefficients)


def per_channel(core: Operator) -> tuple[Operator, int]:
    return (core.operator, core.count) if isinstance(core, Channels) else (core, 1)


def shares_of(lines: int, cells: int) -> list[int]:
    """The edges between the threads' lines."""
    parts = THREADS if cells >= THREADED_FROM else 1
    return [lines * part // parts for part in range(parts + 1)]


def inner(one: Array, other: Array) -> float:
    """Summed in double precision by runs, and without BLAS, whose threads would spin."""
    one, other, run = one.ravel(), other.ravel(), 1024
    whole = one.size // run * run
    sums = np.einsum("ij,ij->i", one[:whole].reshape(-1, run), other[:whole].reshape(-1, run))
    return float(sums.sum(dtype=float)) + float(np.einsum("i,i", one[whole:], other[whole:]))


def rms(values: Array) -> float:
    return math.sqrt(inner(values, values) / max(values.size, 1))
