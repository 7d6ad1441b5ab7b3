"""The basis in which the x-step is diagonal, or nearly so, and each operator's values there."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal
from scipy.ndimage import uniform_filter

from lsqfront.arrays import Array
from lsqfront.ops import Channels, Convolution, GridDifferences, Identity, Operator, Rays
from lsqfront_server.engine.backend.cosine_transform import cosine_transform
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import SAMPLES, Products
from lsqfront_server.engine.solvers.grid.cosine import Spectrum
from lsqfront_server.engine.solvers.krylov.fourier import blur_spectrum

SHORT_LINE = 16
"""Kernels run along the last axis, so one with fewer cells changes places with the longest."""
LANCZOS_STEPS, MARGIN = 20, 1.1
"""So many steps from a random start find the largest eigenvalue to well within this factor."""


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
        self.keeps_order = self.channels == 1 and self.axes == sorted(self.axes)
        self._transformed = range(1, len(self.shape) if self.is_cosine else 1)

    def inward(self, flat: Array) -> Array:
        """A view in `shape`. Values that all channels share give one plane."""
        sides = [self.grid[axis] for axis in sorted(self.axes)]
        return np.asarray(flat).reshape(*sides, -1).transpose(self._order)

    def outward(self, planes: Array) -> Array:
        return planes.transpose(np.argsort(self._order)).ravel()

    def analyse(self, planes: Array) -> Array:
        """The coefficients. It overwrites `planes`."""
        return cosine_transform(planes, self._transformed)

    def synthesise(self, coefficients: Array) -> Array:
        """Undoes `analyse`, and overwrites `coefficients`."""
        return cosine_transform(coefficients, self._transformed, inverse=True)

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
        self._spectra: dict[np.dtype, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self._gains, *self._spectra.values()) if a is not None)

    @property
    def likeness(self) -> float:
        """The multiple of x that Kx resembles, as a blur does; 0 if there is none."""
        if isinstance(self.core, Convolution) and (self.core.kernel >= 0).all():
            return self.scale * float(self.core.kernel.sum())
        return self.scale * self.is_identity

    @cached_property
    def gain(self) -> float:
        """The root mean square of the lengths of the rows."""
        return self.products.gain * math.sqrt(self.basis.size / max(self.count, 1))

    @property
    def stiffness(self) -> float:
        """The mean of the `spectrum`."""
        return self.products.gain**2 if self.is_exact else float(self._majoriser.mean())

    def apply(self, x: Array) -> Array:
        """Kx as a new array, flat and in the operator's own order of rows."""
        basis = self.basis
        if self.is_identity:
            return self.scale * basis.outward(x)
        if self._gains is not None:
            return basis.outward(self._blurred(x.copy()))
        image = self.products.quick.apply(basis.outward(x).astype(float, copy=False))
        return image.astype(x.dtype)

    def adjoint(self, y: Array, overwrite: bool = False) -> Array:
        """Kᵀy, which the caller must not change."""
        if self.is_identity:
            return self.basis.inward(y if self.scale == 1 else self.scale * y)
        if self._gains is not None:
            return self._blurred(
                np.array(self.basis.inward(y), order="C", copy=not overwrite or None)
            )
        image = self.products.quick.adjoint(y.astype(float, copy=False))
        return self.basis.inward(image.astype(y.dtype, copy=False))

    def spectrum(self, precision: Any) -> Array:
        """KᵀK in the basis, or unless it `is_exact`, a diagonal above it. It may broadcast."""
        precision = np.dtype(precision)
        if self._gains is not None:  # Quick to square, and as large as the image to keep.
            return np.square(self._gains, dtype=precision)
        if precision not in self._spectra:
            found = self._exact_spectrum() if self.is_exact else self._majoriser
            self._spectra[precision] = np.asarray(found, precision, order="C")
        return self._spectra[precision]

    def _exact_spectrum(self) -> Array | float:
        if isinstance(self.core, GridDifferences):
            return self.basis.inward(self.scale**2 * self.core.spectrum())
        return self.scale**2

    @cached_property
    def _majoriser(self) -> Array:
        basis, shape = self.basis, self._rough_spectrum()
        roots = np.divide(1, np.sqrt(shape), out=np.zeros(shape.shape), where=shape > 0)

        def scaled_gram(coefficients: Array) -> Array:
            image = self.apply(basis.synthesise(roots * coefficients))
            return np.asarray(roots * basis.analyse(self.adjoint(image).copy()))

        return np.asarray(MARGIN * _largest_eigenvalue(scaled_gram, basis.shape) * shape)

    def _rough_spectrum(self) -> Array:
        """With a floor, since edges and streaks reach the frequencies that K all but loses."""
        basis, core = self.basis, self.core
        if not basis.is_cosine:
            return basis.inward(self.products.diagonal)
        if isinstance(core, GridDifferences):
            return basis.inward(core.spectrum())
        if isinstance(core, Convolution):
            values = blur_spectrum(core)
            return np.asarray(basis.inward(values) + 0.1 * values.mean())
        squares = (basis.analyse(basis.inward(s).copy()) ** 2 for s in self.products.samples())
        values = np.asarray(sum(squares)) / SAMPLES
        values = np.maximum(values, uniform_filter(values, 5))
        return np.asarray(values + np.clip(10 * values, 1e-6 * values.mean(), values.mean()))

    def _blurred(self, planes: Array) -> Array:
        coefficients = self.basis.analyse(planes)
        coefficients *= self._gains
        return self.basis.synthesise(coefficients)


def _largest_eigenvalue(product: Callable[[Array], Array], shape: tuple[int, ...]) -> float:
    """Of a symmetric map, by Lanczos's method."""
    vector, before = np.random.default_rng(0).standard_normal(shape), np.zeros(shape)
    vector /= math.sqrt(inner(vector, vector))
    diagonal, beside = [], [0.0]
    for _ in range(LANCZOS_STEPS):
        current().check()
        image = product(vector) - beside[-1] * before
        diagonal.append(inner(image, vector))
        image -= diagonal[-1] * vector
        beside.append(math.sqrt(inner(image, image)))
        if not math.isfinite(beside[-1]):
            raise Unsuited("an operator's products leave float64")
        if beside[-1] <= 1e-8 * max(diagonal):
            break
        vector, before = image / beside[-1], vector
    return float(eigvalsh_tridiagonal(np.array(diagonal), np.array(beside[1:-1]))[-1])


def per_channel(core: Operator) -> tuple[Operator, int]:
    return (core.operator, core.count) if isinstance(core, Channels) else (core, 1)


def inner(one: Array, other: Array) -> float:
    """Summed in double precision by runs, and without BLAS, whose threads would spin."""
    one, other, run = one.ravel(), other.ravel(), 1024
    whole = one.size // run * run
    sums = np.einsum("ij,ij->i", one[:whole].reshape(-1, run), other[:whole].reshape(-1, run))
    return float(sums.sum(dtype=float)) + float(np.einsum("i,i", one[whole:], other[whole:]))


def rms(values: Array) -> float:
    return math.sqrt(inner(values, values) / max(values.size, 1))
