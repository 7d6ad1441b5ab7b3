"""Approximate inverses of H = Σ λₖAₖᵀWₖAₖ for blurs and projections on a grid.

The core is the matrix nearest to H among those that the cosine transform diagonalises (T. Chan,
SIAM Journal on Scientific and Statistical Computing, 1988). It is poor where H is far from
shift-invariant: along the edge of a blurred image, which `Edges` corrects, and in holes that no
reading covers, which get a multigrid cycle of their own.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.ndimage import uniform_filter

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.convolution import Convolution, fft_workers
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import DENSE_PRODUCT, iteration_seconds
from lsqfront_server.engine.linalg.cg import Map
from lsqfront_server.engine.linalg.nearby import Nearby
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.products import SAMPLES, Products
from lsqfront_server.engine.solvers.krylov.edges import Edges, edge_costs
from lsqfront_server.engine.solvers.krylov.preconditioning import (
    MULTIGRID_SPREAD,
    Preconditioner,
    multigrid_cycle,
)

EDGES_UP_TO = 1e8
"""The condition number of M up to which `Edges`, which works in float32, is of use."""
CLOSE_SPREAD, LOOSE_SPREAD = 1.6, 3.0
"""Factors of the edges serve weights this far off, which at 3 doubles the iterations."""
FIRST_EDGES = 2.5
"""The first factor of the edges takes as long as this many, with their Gram matrices."""
HOLE = 0.25
"""Cells with less than this share of the mean coverage are holes. The rest slow CG up to twice."""


def grid_of(model: Model) -> tuple[int, ...] | None:
    """The grid that x lies on, if some term spreads each cell too widely for a sparse method."""
    operators = list(model.operators())
    grids = [op.grid for op in operators if isinstance(op, Convolution | Rays | GridDifferences)]
    # With over 30 entries to a column, AᵀA is too full for a factor or for multigrid.
    is_wide = any(
        isinstance(op, Convolution | Rays) or op.entries > 30 * model.size for op in operators
    )
    return next((g for g in grids if math.prod(g) == model.size), None) if is_wide else None


def cosine_filtered(gains: Array, x: Array) -> Array:
    """Multiplies the cosine coefficients of a flat x by gains that have the grid's shape."""
    options = {"norm": "ortho", "workers": fft_workers(x.size)}
    coefficients = scipy.fft.dctn(x.reshape(gains.shape), **options)
    coefficients *= gains
    return np.asarray(scipy.fft.idctn(coefficients, overwrite_x=True, **options)).ravel()


class Fourier:
    def __init__(self, model: Model, grid: tuple[int, ...], terms: list[Products]) -> None:
        self._model, self._grid, self._terms = model, grid, terms
        self._spectra = [self._spectrum(term) for term in terms]
        self._peaks = np.array([spectrum.max() for spectrum in self._spectra])
        self._means: list[float | Array] = [float(spectrum.mean()) for spectrum in self._spectra]
        self._strengths = np.array([term.strength for term in terms])
        self._is_local = np.array([isinstance(t.core, GridDifferences | Identity) for t in terms])
        self._is_matched = self._is_local & [t.part.row_weights is None for t in terms]
        self._edges: Edges | None = None
        self._edge_factors: Nearby[list[Array]] = Nearby(capacity=16)
        self._hole_cycles: Nearby[Map | None] = Nearby(capacity=8)
        self._conditions: dict[bytes, float] = {}

    @property
    def nbytes(self) -> int:
        factors = [factor for factors in self._edge_factors for factor in factors]
        held = sum(array.nbytes for array in (*self._spectra, *factors))
        return held + (self._edges.nbytes if self._edges else 0)

    def at(self, weights: Array) -> Preconditioner:
        condition = self._balanced_condition(weights > 0)
        if not condition < 1e13:
            raise Unsuited("some frequencies are all but lost in every term")
        spectrum = self._combined(self._with_more_smoothing(weights))
        gains, peak = 1 / spectrum, float(spectrum.max())
        inverse = Preconditioner(
            "cosine",
            apply=partial(cosine_filtered, gains),
            root=lambda noise: cosine_filtered(np.sqrt(spectrum), noise),
            gain=norm(gains.ravel()) / math.sqrt(gains.size),
            diagonals=self._means,
            least=max(100 * EPS * condition, 1e-12),
            mismatch=float(weights * self._peaks @ ~self._is_matched),
        )
        local, wide = (weights * self._peaks @ side for side in (self._is_local, ~self._is_local))
        if peak * gains.max() < EDGES_UP_TO and self._are_edges_quicker(local, wide):
            inverse = self._with_edges(inverse, weights, peak)
        return self._with_holes(inverse, weights) if local < wide else inverse

    def _with_edges(self, inverse: Preconditioner, weights: Array, peak: float) -> Preconditioner:
        if self._edges is None:
            current().require_time(FIRST_EDGES * self._edge_seconds)
            self._edges = Edges(self._grid, [term.core for term in self._terms])
        strengths = weights * self._strengths / peak  # So float32 can hold H and its inverse.
        is_cheap = self._edge_seconds < 3 * iteration_seconds(self._model)
        spread = CLOSE_SPREAD if is_cheap else LOOSE_SPREAD
        near = self._edge_factors.at(strengths, spread, self._new_edge_factors)
        apply = self._edges.inverse(strengths, near.value, near.scale, 1 / peak)
        return replace(inverse, kind="edges", apply=apply, slack=near.slack)

    def _new_edge_factors(self, strengths: Array) -> list[Array]:
        assert self._edges is not None
        current().require_time(self._edge_seconds)
        return self._edges.factors(strengths)

    def _with_holes(self, inverse: Preconditioner, weights: Array) -> Preconditioner:
        near = self._hole_cycles.at(weights, MULTIGRID_SPREAD, self._new_hole_cycle)
        if (cycle := near.value) is None:
            return inverse

        def apply(residual: Array) -> Array:
            step = inverse.apply(residual)
            step[self._holes] += cycle(residual[self._holes]) / near.scale
            return step

        return replace(inverse, apply=apply)

    def _with_more_smoothing(self, weights: Array) -> Array:
        """Weights with enough smoothing to precondition projections from too few angles.

        Such rays see some high frequencies strongly and others not at all. Their mean spectrum then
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

    def _balanced_condition(self, used: Array) -> float:
        """The condition number of M with the terms in use made equally strong."""
        if (key := used.tobytes()) not in self._conditions:
            spectrum = self._combined(used / np.where(self._peaks > 0, self._peaks, 1))
            self._conditions[key] = spectrum.max() / spectrum.min() if spectrum.all() else math.inf
        return self._conditions[key]

    def _spectrum(self, term: Products) -> Array:
        """The diagonal of the term's AᵀWA in the cosine basis, or an estimate."""
        core = term.core
        if isinstance(core, Identity):
            return np.broadcast_to(term.strength, self._grid)
        if isinstance(core, GridDifferences) and core.grid == self._grid:
            return term.strength * core.spectrum()
        if isinstance(core, Convolution) and core.grid == self._grid:
            return term.strength * blur_spectrum(core)
        samples = (scipy.fft.dctn(s.reshape(self._grid), norm="ortho") for s in term.samples())
        return np.asarray(uniform_filter(sum(each**2 for each in samples) / SAMPLES, 5)).clip(0)

    def _are_edges_quicker(self, local: float, wide: float) -> bool:
        # Measured: the cosine transform's iterations grow as the cube root of the blur's lead.
        spared = 37 * (wide / max(local, 1e-6 * wide)) ** (1 / 3) - 13
        seconds = self._edge_seconds * (1 if self._edges else FIRST_EDGES)
        return bool(spared * iteration_seconds(self._model) >= seconds)

    @cached_property
    def _edge_seconds(self) -> float:
        """What one factor of the edges takes; infinite where they do not suit the terms."""
        cores = [term.core for term in self._terms]
        blurs = [core for core in cores if isinstance(core, Convolution)]
        is_uniform = all(
            isinstance(core, Identity)
            or (isinstance(core, Convolution | GridDifferences) and core.grid == self._grid)
            for core in cores
        )
        if not is_uniform or all(blur.is_cosine_diagonal(1e-6) for blur in blurs):
            return math.inf
        products, entries = edge_costs(self._grid, blurs)
        fits = 100 * entries < self._model.memory_bytes
        return DENSE_PRODUCT * products + 1.5e-8 * entries + 0.003 if fits else math.inf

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

    def _new_hole_cycle(self, weights: Array) -> Map | None:
        shares = weights * self._is_local
        if not (shares.any() and any(map(self._may_have_holes, self._terms)) and self._holes.size):
            return None
        matrix = sp.diags_array(weights @ self._coverage[:, self._holes])
        for share, term in zip(shares, self._terms, strict=True):
            if share:
                matrix = matrix + share * term.part.gram[self._holes][:, self._holes]
        return multigrid_cycle(matrix) if matrix.diagonal().all() else None


def blur_spectrum(blur: Convolution) -> Array:
    """The squared gain at each frequency, averaged over its mirror images."""
    lengths = [2 * taps - 1 for taps in blur.kernel.shape]
    values = scipy.fft.ifftn(abs(scipy.fft.fftn(blur.kernel, lengths)) ** 2).real
    for length, side in zip(lengths, blur.grid, strict=True):
        lags = scipy.fft.fftfreq(length, 1 / length)
        values = np.tensordot(
            values, np.cos(np.outer(lags, np.pi / side * np.arange(side))), (0, 0)
        )
    return np.asarray(values).clip(0)
