"""The least-squares problem within each iteration: (H + Σ ρKᵀK) x = c + Σ Kᵀ(ρ(b + z) − y).

H and c belong to the squares. In the basis it is one division, unless some operator is not
diagonal there. Then it takes a few steps of conjugate gradients from the last x.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.threads import over_ranges
from lsqfront_server.engine.convex.splitting import kernels
from lsqfront_server.engine.convex.splitting.basis import Basis, inner, shares_of
from lsqfront_server.engine.convex.splitting.blocks import Block
from lsqfront_server.engine.convex.splitting.form import Split

REDUCTION, MOST_STEPS = 0.3, 50


class XStep:
    def __init__(self, basis: Basis, split: Split, x: Array, weights: Array) -> None:
        self._basis, self._split, self.x = basis, split, x
        self._precision = x.dtype.type
        self._inexact = [block for block in split.blocks if not block.rows.is_exact]
        self.images: dict[Block, Array] = {b: b.rows.apply(x) for b in self._inexact}
        """Kx, for the blocks whose products are expensive."""
        self._coefficients = basis.analyse(x.copy()) if self._inexact else None
        self.products = 0
        self._zero = np.zeros((1,) * (x.ndim - 1) + x.shape[-1:], x.dtype)
        self.curvature = self._linear = self._zero
        """The diagonal of H, and the coefficients of c."""
        for rows, term, target in split.squares:
            weight = 2 * float(weights[term])
            self.curvature = self.curvature + weight * rows.spectrum(self._precision)
            if target is not None:
                scaled = np.multiply(rows.adjoint(target.astype(x.dtype)), weight, order="C")
                self._linear = self._linear + basis.analyse(scaled)

    @property
    def nbytes(self) -> int:
        held = [*vars(self).values(), *self.images.values()]
        return sum(each.nbytes for each in held if isinstance(each, np.ndarray))

    def set_penalties(self, penalties: Array) -> None:
        """Those of the blocks, up to a factor that `solve` is given."""
        self._exact = self._scaled = self._zero
        for block, penalty in zip(self._split.blocks, penalties.tolist(), strict=True):
            part = penalty * block.rows.spectrum(self._precision)
            self._scaled = self._scaled + part
            if self._inexact and block.rows.is_exact:
                self._exact = self._exact + part

    def solve(self, factor: float) -> None:
        residual = np.empty_like(self.x) if self._inexact else self.x
        residual.fill(0)
        for block in self._split.blocks:
            block.add_target(residual, self.images.get(block))
        residual = self._basis.analyse(residual)
        if self._coefficients is None:
            self.x = self._basis.synthesise(self.divided(residual, factor, self._linear))
            return
        diagonal = self.curvature + factor * self._exact
        residual += self._linear
        residual -= diagonal * self._coefficients
        self._descend(residual, diagonal, factor)

    def divided(self, coefficients: Array, factor: float, added: Array | None = None) -> Array:
        """Over the diagonal of the matrix, in place. What no operator sees becomes zero."""
        arrays = coefficients, self._zero if added is None else added, self.curvature, self._scaled
        lines = [each.reshape(len(each), -1, each.shape[-1]) for each in arrays]
        edges = shares_of(math.prod(self.x.shape[1:-1]), self.x.size)
        over_ranges(kernels.divide, edges, *lines, np.array([factor, 0], self._precision))
        return coefficients

    def _descend(self, residual: Array, diagonal: Array, factor: float) -> None:
        assert self._coefficients is not None
        basis, monitor = self._basis, current()
        direction = self.divided(residual.copy(), factor)
        first = energy = inner(direction, residual)
        for count in range(MOST_STEPS):
            move = basis.synthesise(direction.copy())
            images = {block: block.rows.apply(move) for block in self._inexact}
            product = diagonal * direction
            curvature = inner(product, direction)
            curvature += sum(b.penalty * inner(image, image) for b, image in images.items())
            if not curvature > 0:
                return
            length = energy / curvature
            self._coefficients += length * direction
            self.x += length * move
            for block, image in images.items():
                self.images[block] += length * image
            self.products += 1
            if count == MOST_STEPS - 1:
                return
            move.fill(0)
            for block, image in images.items():
                move += block.rows.adjoint(block.penalty * image)
            product += basis.analyse(move)
            residual -= length * product
            preconditioned = self.divided(residual.copy(), factor)
            before, energy = energy, inner(preconditioned, residual)
            if energy <= REDUCTION**2 * first or monitor.is_stopped:
                return
            direction *= energy / before
            direction += preconditioned
