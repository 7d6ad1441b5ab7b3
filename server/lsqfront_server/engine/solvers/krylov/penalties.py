"""The pseudoinverse of a penalty R = Σ share × AᵀWA whose null space is at most the constants."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences, Identity
from lsqfront_server.engine.backend.norms import dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors.cholesky import Analysis
from lsqfront_server.engine.problem.products import Products
from lsqfront_server.engine.solvers.krylov.fourier import cosine_filtered

MAX_CONDITION = 1e10
"""Beyond this, rounding in the factor of R leaves too few digits to refine."""
ALWAYS_AFFORDABLE = 3000
"""Up to this size even a full factor is small."""
Mixture = list[tuple[float, Products]]


class Penalty(ABC):
    is_singular: bool
    peak: float
    """About R's largest eigenvalue."""
    gain: float
    """At least the largest eigenvalue of R⁺."""
    total_gain: float
    """About the trace of R⁺."""
    nbytes = 0

    @abstractmethod
    def inverse(self, gradient: Array) -> Array:
        """R⁺ gradient."""

    def error_bound(self, x: Array, gradient: Callable[[], Array]) -> float:
        """√(eᵀRe) for e = x − R⁺ gradient, where `inverse` may err by more than its input does."""
        return 0.0


class CosinePenalty(Penalty):
    """For differences on a grid and the identity, which the cosine transform diagonalises."""

    def __init__(self, mixture: Mixture, grid: tuple[int, ...]) -> None:
        spectrum = np.zeros(grid)
        for share, term in mixture:
            core, is_even = term.core, term.part.row_weights is None
            is_grid = isinstance(core, GridDifferences) and core.grid == grid and not core.diagonals
            if not (is_even and (is_grid or isinstance(core, Identity))):
                raise Unsuited(f"the cosine transform does not diagonalise {term.part.name!r}")
            eigenvalues = core.spectrum() if isinstance(core, GridDifferences) else 1.0
            spectrum += share * term.strength * eigenvalues
        if np.count_nonzero(spectrum) < max(spectrum.size - 1, 1):
            raise Unsuited("the penalties are zero")
        self._gains = 1 / np.where(spectrum > 0, spectrum, np.inf)
        self.is_singular, self.peak = spectrum.flat[0] == 0, float(spectrum.max())
        self.gain, self.total_gain = float(self._gains.max()), float(self._gains.sum())

    def inverse(self, gradient: Array) -> Array:
        return cosine_filtered(self._gains, gradient)


class FactoredPenalty(Penalty):
    """For sparse terms whose Cholesky factor has at most `max_entries`."""

    def __init__(self, mixture: Mixture, max_entries: float) -> None:
        if not sum(term.part.operator.entries for _, term in mixture) < max_entries:
            raise Unsuited("the penalties are too full to factor")
        self._mixture, size = mixture, mixture[0][1].core.shape[1]
        gram = sp.csr_array(sum(share * term.part.gram for share, term in mixture))
        self.peak = float(abs(gram).sum(axis=0).max())
        if not 1e-60 < self.peak < 1e60:
            raise Unsuited("the penalties are zero, or their squares leave the range of float64")
        self.is_singular = not any(term.gradient(np.ones(size))[1] for _, term in mixture)
        if self.is_singular:  # Holding one unknown at zero changes x by only a constant.
            gram = gram + sp.diags_array(self.peak * np.eye(1, size, size // 2)[0])
        analysis = Analysis(gram, least_fill=True)
        if analysis.entries > max_entries and size > ALWAYS_AFFORDABLE:
            raise Unsuited("the penalties are too full to factor")
        self._factor, self.nbytes = analysis.factor(gram), analysis.nbytes
        vector = np.random.default_rng(0).standard_normal(size)
        trace = abs(dot(vector, self.inverse(vector)))
        for _ in range(10):  # Inverse iteration, which the margin below completes.
            vector = self.inverse(vector / norm(vector))
        self.gain = 1.5 * norm(vector)
        self.total_gain = self.gain + trace
        if not self.gain * self.peak < MAX_CONDITION:
            raise Unsuited("the penalties leave more than a constant free, or nearly so")

    def inverse(self, gradient: Array) -> Array:
        if not self.is_singular:
            return self._factor.solve(gradient)
        x = self._factor.solve(gradient - gradient.mean())
        return np.asarray(x - x.mean())

    def error_bound(self, x: Array, gradient: Callable[[], Array]) -> float:
        residual = gradient() - sum(share * term.gradient(x)[0] for share, term in self._mixture)
        return math.sqrt(abs(dot(residual, self.inverse(residual))))
