"""The least-squares problem within each iteration: (H + Σ ρKᵀK) x = c + Σ Kᵀ(ρ(b + z) − y).

H and c belong to the squares. In the basis it is one division. Where KᵀK is not diagonal there,
a diagonal M ⪰ KᵀK takes its place, and the step stays near the last x by ρ(M − KᵀK). That is
near-circulant splitting (Ryu, Ko and Won, SIAM Journal on Scientific Computing, 2020).
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.threads import even_edges, over_ranges
from lsqfront_server.engine.convex.splitting import kernels
from lsqfront_server.engine.convex.splitting.basis import Basis, inner
from lsqfront_server.engine.convex.splitting.form import Split
from lsqfront_server.engine.linalg.cg import PlainIteration

REDUCTION, MOST_STEPS = 1e-3, 500
"""Of the residual, in `energy`: a weak direction with less of it than this stays unseen."""


class XStep:
    def __init__(self, basis: Basis, split: Split, x: Array, weights: Array) -> None:
        self._basis, self._split, self.x = basis, split, x
        self.is_exact = all(block.rows.is_exact for block in split.blocks)
        self._coefficients = None if self.is_exact else basis.analyse(x.copy())
        self._zero = np.zeros((1,) * (x.ndim - 1) + x.shape[-1:], x.dtype)
        self._scaled = self._exact = self._inexact = self._zero
        self.curvature = self._linear = self._zero
        """The diagonal of H, and the coefficients of c."""
        for rows, term, target in split.squares:
            weight = 2 * float(weights[term])
            self.curvature = self.curvature + weight * rows.spectrum(x.dtype)
            if target is not None:
                scaled = np.multiply(rows.adjoint(target.astype(x.dtype)), weight, order="C")
                self._linear = self._linear + basis.analyse(scaled)

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in vars(self).values() if isinstance(held, np.ndarray))

    def set_penalties(self, penalties: Array) -> None:
        """Those of the blocks, up to the factor that `solve` and `divided` are given."""
        self._scaled = self._exact = self._inexact = self._zero
        for block, penalty in zip(self._split.blocks, penalties.tolist(), strict=True):
            part = penalty * block.rows.spectrum(self.x.dtype)
            if block.rows.is_exact:
                self._exact = self._exact + part
            else:
                self._inexact = self._inexact + part
        self._scaled = self._exact if self.is_exact else self._exact + self._inexact

    def solve(self, factor: float) -> None:
        for index, block in enumerate(self._split.blocks):
            block.add_target(self.x, is_first=not index)
        coefficients = self._basis.analyse(self.x)
        if self._coefficients is not None:
            self._coefficients *= self._inexact
            self._coefficients *= factor
            coefficients += self._coefficients
        self.divided(coefficients, factor, self._linear)
        if self._coefficients is not None:
            self._coefficients[...] = coefficients
        self.x = self._basis.synthesise(coefficients)

    def divided(self, coefficients: Array, factor: float, added: Array | None = None) -> Array:
        """Over the diagonal of the matrix, in place. What no operator sees becomes zero."""
        arrays = coefficients, self._zero if added is None else added, self.curvature, self._scaled
        lines = [each.reshape(len(each), -1, each.shape[-1]) for each in arrays]
        edges = even_edges(math.prod(self.x.shape[1:-1]), self.x)
        over_ranges(kernels.divide, edges, *lines, np.array([factor, 0], self.x.dtype))
        return coefficients

    def exact_energy(self, residual: Array) -> float:
        """A bound on `energy`, from the exact part of the matrix alone. It may be infinite.

        Differences leave out each channel's constant, where the majorisers are close.
        """
        diagonal = self.curvature + self._exact
        if diagonal.size - np.count_nonzero(diagonal) > len(diagonal) * self._basis.is_cosine:
            return math.inf
        return inner(residual / np.where(diagonal > 0, diagonal, np.inf), residual)

    def energy(self, residual: Array, penalties: Array, enough: float) -> float:
        """rᵀ(H + Σ ρKᵀK)⁻¹r with no majorisers, which hide an operator's weak directions.

        Conjugate gradients approach it from below, and stop once what is left cannot take it past
        `enough`. It is infinite if they pass that, or fail.
        """
        basis, shape, precision = self._basis, residual.shape, residual.dtype
        each = zip(self._split.blocks, penalties.tolist(), strict=True)
        inexact = [(block.rows, penalty) for block, penalty in each if not block.rows.is_exact]

        at_most = math.inf

        def product(flat: Array) -> Array:
            x = basis.synthesise(flat.reshape(shape).astype(precision))
            total = sum(penalty * rows.adjoint(rows.apply(x)) for rows, penalty in inexact)
            exact = (self.curvature + self._exact) * flat.reshape(shape)
            return np.ravel(basis.analyse(np.asarray(total)) + exact)

        def precondition(flat: Array) -> Array:
            nonlocal at_most
            at_most = self.exact_energy(flat.reshape(shape))
            return self.divided(flat.reshape(shape).astype(precision), 1.0).ravel()

        flat = residual.ravel().astype(float)
        iteration = PlainIteration(product, precondition, lambda _: flat, lambda *_: 0.0)
        iteration.restart(np.zeros(flat.size))
        first = left = iteration.precondition()[0]
        total, beta, unit = 0.0, 0.0, inner(flat, flat)
        for _ in range(MOST_STEPS):
            if total + unit * at_most <= enough:
                return total + unit * at_most
            if left <= REDUCTION**2 * first:
                return total
            if (
                total > enough
                or current().is_stopped
                or not (curvature := iteration.turn(beta)) > 0
            ):
                break
            iteration.advance(left / curvature)
            total += unit * left * left / curvature
            before, left = left, iteration.precondition()[0]
            beta = left / before
        return math.inf
