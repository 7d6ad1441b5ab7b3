"""Approximate inverses of H = Σ λₖAₖᵀWₖAₖ for blurs and projections on a grid.

The core is the matrix nearest to H among those that the cosine transform diagonalises (T. Chan,
SIAM Journal on Scientific and Statistical Computing, 1988). It is poor where H is far from
shift-invariant: along the edge of a blurred image, which `Edges` mends, and in holes that no
reading covers, which get a multigrid cycle of their own.
"""

from __future__ import annotations

import math
from functools import cached_property, lru_cache

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.ndimage import uniform_filter

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.convolution import Convolution, fft_workers
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.linalg.cg import Map
from lsqfront_server.engine.linalg.edges import Edges
from lsqfront_server.engine.linalg.preconditioning import (
    Preconditioner,
    multigrid_cycle,
    rescaling,
    snapped,
)
from lsqfront_server.engine.linalg.products import SAMPLES, Products
from lsqfront_server.engine.method import Unsuited
from lsqfront_server.engine.model import EPS, Model

SINGLE_PRECISION_UP_TO = 1e8
"""The condition number of M up to which it is applied in float32, which is twice as quick."""
EDGES_UP_TO = 30.0
"""Where the other terms outweigh the blur by more, its edges no longer matter."""
HOLE = 0.25
"""A cell lies in a hole if the readings cover it less than this share of the average."""


def grid_of(model: Model) -> tuple[int, ...] | None:
    """The grid that x lies on, if some term spreads each cell too widely for a sparse method."""
    operators = list(model.operators())
    grids = [op.grid for op in operators if isinstance(op, Convolution | Rays | GridDifferences)]
    is_wide = any(
        isinstance(op, Convolution | Rays) or op.entries > 30 * model.size for op in operators
    )
    return next((g for g in grids if math.prod(g) == model.size), None) if is_wide else None


class Fourier:
    def __init__(self, grid: tuple[int, ...], terms: list[Products]) -> None:
        self._grid, self._terms = grid, terms
        self._spectra = [self._spectrum(term) for term in terms]
        self._peaks = np.array([spectrum.max() for spectrum in self._spectra])
        self._means: list[float | Array] = [float(spectrum.mean()) for spectrum in self._spectra]
        self._strengths = np.array([term.strength for term in terms])
        self._is_local = np.array([isinstance(t.core, GridDifferences | Identity) for t in terms])
        self._edge_factors = lru_cache(maxsize=8)(self._new_edge_factors)
        self._hole_cycle = lru_cache(maxsize=8)(self._new_hole_cycle)
        self._balanced_condition = lru_cache(self._new_balanced_condition)
        self.nbytes = sum(spectrum.nbytes for spectrum in self._spectra)

    def at(self, weights: Array) -> Preconditioner:
        condition = self._balanced_condition(tuple(weights > 0))
        if not condition < 1e13:
            raise Unsuited("some waves are all but invisible to every term")
        spectrum = self._combined(self._stiffened(weights))
        peak = float(spectrum.max())
        gains = peak / spectrum
        is_mild = float(gains.max()) < SINGLE_PRECISION_UP_TO
        gain = float(np.linalg.norm(gains.ravel())) / math.sqrt(gains.size) / peak
        local, wide = (weights * self._peaks @ side for side in (self._is_local, ~self._is_local))
        if is_mild and local < EDGES_UP_TO * wide and self._edges is not None:
            # The factors are for weights at which H is about 1, which float32 can hold.
            factors, scale = self._edge_factors(snapped(weights)), rescaling(weights)
            unit = scale * self._peak_at(snapped(weights))
            kind, core = "edges", self._edges.inverse(weights * self._strengths / unit, factors)
        else:
            kind, core, unit = "cosine", self._cosine(gains, is_mild), peak
        fill = self._hole_cycle(snapped(weights)) if local < wide else None

        def apply(residual: Array) -> Array:
            step = core(residual)
            step *= 1 / unit
            if fill is not None:
                step[self._holes] += fill(residual[self._holes]) / rescaling(weights)
            return step

        def root(vector: Array) -> Array:
            return self._cosine(np.sqrt(spectrum), is_mild=False)(vector)

        return Preconditioner(
            kind, apply, root, gain, self._means, max(100 * EPS * condition, 1e-12)
        )

    def _stiffened(self, weights: Array) -> Array:
        """Weights with enough smoothing to blunt projections from too few angles.

        Such rays see some short waves strongly and others not at all. Their mean spectrum then
        suits neither, and M serves best if smoothing dominates it there.
        """
        wanted = sum(
            2 * weight * mean * max(term.core.shape[1] / max(term.observed_rows, 1) - 0.5, 0)
            for weight, mean, term in zip(weights, self._means, self._terms, strict=True)
            if isinstance(term.core, Rays)
        )
        local = (weights * self._peaks) @ self._is_local
        if not 0 < local < wanted:
            return weights
        return np.where(self._is_local, weights / local * wanted, weights)

    def _combined(self, weights: Array) -> Array:
        return np.asarray(sum(w * s for w, s in zip(weights, self._spectra, strict=True) if w))

    def _peak_at(self, weights: tuple[float, ...]) -> float:
        return float(self._peaks @ weights)

    def _new_balanced_condition(self, used: tuple[bool, ...]) -> float:
        """The condition number of M with the terms in use made equally strong."""
        spectrum = self._combined(np.array(used) / np.where(self._peaks > 0, self._peaks, 1))
        return float(spectrum.max() / spectrum.min()) if spectrum.min() > 0 else math.inf

    def _cosine(self, gains: Array, is_mild: bool) -> Map:
        gains = gains.astype(np.float32 if is_mild else float)
        options = {"norm": "ortho", "overwrite_x": True, "workers": fft_workers(gains.size)}

        def apply(residual: Array) -> Array:
            waves = scipy.fft.dctn(residual.reshape(self._grid).astype(gains.dtype), **options)
            waves *= gains
            return np.asarray(scipy.fft.idctn(waves, **options), float).ravel()

        return apply

    def _spectrum(self, term: Products) -> Array:
        """The diagonal of the term's AᵀWA in the cosine basis, or an estimate."""
        core = term.core
        if isinstance(core, Identity):
            return np.broadcast_to(term.strength, self._grid)
        if isinstance(core, GridDifferences) and core.grid == self._grid:
            return term.strength * core.spectrum()
        if isinstance(core, Convolution) and core.grid == self._grid:
            return term.strength * _blur_spectrum(core)
        waves = (scipy.fft.dctn(s.reshape(self._grid), norm="ortho") for s in term.samples())
        return np.asarray(uniform_filter(sum(wave**2 for wave in waves) / SAMPLES, 5)).clip(0)

    @cached_property
    def _edges(self) -> Edges | None:
        cores = [term.core for term in self._terms]
        blurs = [core for core in cores if isinstance(core, Convolution)]
        is_uniform = all(
            isinstance(core, Identity)
            or (isinstance(core, Convolution | GridDifferences) and core.grid == self._grid)
            for core in cores
        )
        if not is_uniform or all(blur.is_cosine_diagonal(1e-6) for blur in blurs):
            return None
        try:
            edges = Edges(self._grid, cores)
        except Unsuited:
            return None
        self.nbytes += 4 * edges.nbytes
        return edges

    def _new_edge_factors(self, weights: tuple[float, ...]) -> list[Array]:
        assert self._edges is not None
        return self._edges.factors(self._strengths * weights / self._peak_at(weights))

    @cached_property
    def _coverage(self) -> Array:
        """How strongly the blurs and projections see each cell, if it moves with its neighbours."""
        ones = np.ones(math.prod(self._grid))
        return np.array(
            [
                abs(term.gradient(ones)[0]) if self._may_have_holes(term) else 0 * ones
                for term in self._terms
            ]
        )

    @cached_property
    def _holes(self) -> Array:
        coverage = self._coverage.sum(axis=0)
        return np.flatnonzero(coverage < HOLE * coverage.mean())

    def _may_have_holes(self, term: Products) -> bool:
        is_masked_blur = isinstance(term.core, Convolution) and term.part.row_weights is not None
        return is_masked_blur or isinstance(term.core, Rays)

    def _new_hole_cycle(self, weights: tuple[float, ...]) -> Map | None:
        shares = np.array(weights) * self._is_local
        if not shares.any() or not any(map(self._may_have_holes, self._terms)):
            return None
        if not self._holes.size:
            return None
        matrix = sp.diags_array(weights @ self._coverage[:, self._holes])
        for share, term in zip(shares, self._terms, strict=True):
            if share:
                matrix = matrix + share * term.part.gram[self._holes][:, self._holes]
        return multigrid_cycle(matrix) if matrix.diagonal().all() else None


def _blur_spectrum(blur: Convolution) -> Array:
    """The squared gain at each frequency, averaged over the mirror images of its wave."""
    lengths = [2 * taps - 1 for taps in blur.kernel.shape]
    values = scipy.fft.ifftn(abs(scipy.fft.fftn(blur.kernel, lengths)) ** 2).real
    for length, side in zip(lengths, blur.grid, strict=True):
        lags = scipy.fft.fftfreq(length, 1 / length)
        values = np.tensordot(
            values, np.cos(np.outer(lags, np.pi / side * np.arange(side))), (0, 0)
        )
    return np.asarray(values).clip(0)
