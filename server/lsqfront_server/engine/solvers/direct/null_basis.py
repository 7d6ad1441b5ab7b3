"""Takes a few well-conditioned constraints out of a dense problem, as x = x₀ + Ny with CN = 0.

This is the null-space method (Lawson and Hanson, 1974, chapter 20).
"""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend import background, lapack
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.null_probes import row_lengths
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.contract import Answer

MAX_CONDITION = 1e4
"""Rounding turns N by ε times this, which leaves the terms four digits above the usual `tol`."""


class NullBasis:
    """`reduced` is the model in y. N has orthonormal columns, and x₀ is orthogonal to them."""

    def __init__(self, model: Model) -> None:
        self._model, count = model, sum(part.rows for part in model.constraints)
        if not 0 < count < model.size:
            raise Unsuited("the constraints are empty, or leave no choice")
        rows = np.vstack([part.dense() for part in model.constraints])
        lengths = row_lengths(rows)
        if not ((lengths > 1e-100) & (lengths < 1e100)).all():
            raise Unsuited("a constraint is zero, or its squares leave the range of float64")
        basis, triangle = lapack.by_numpy(np.linalg.qr, rows.T / lengths, "complete")
        self._across, self._along = basis[:, :count], basis[:, count:]
        self._condition = float(lapack.by_numpy(np.linalg.cond, triangle[:count]))
        if not self._condition < MAX_CONDITION:
            raise Unsuited("the constraints are dependent or nearly so")
        self._inverse = np.linalg.inv(triangle[:count]) / lengths[:, None]
        terms = [
            replace(t, operator=Matrix(background.matmul(t.dense_or_csr(), self._along)))
            for t in model.terms
        ]
        self.reduced = Model(model.size - count, tuple(terms), memory_bytes=model.memory_bytes)
        squares = [t.weight_diagonal() @ row_lengths(t.dense_or_csr()) ** 2 for t in model.terms]
        self._sizes = np.sqrt(squares)
        self._shifted: WeakKeyDictionary[RightHandSide, tuple[Array, RightHandSide]] = (
            WeakKeyDictionary()
        )

    def rhs(self, given: RightHandSide) -> RightHandSide:
        """Of the reduced model."""
        if given not in self._shifted:
            rows = zip(self._model.constraints, given.constraints, strict=True)
            values = np.concatenate([np.zeros(part.rows) if d is None else d for part, d in rows])
            origin = self._across @ (values @ self._inverse)
            terms = zip(self._model.terms, given.terms, strict=True)
            self._shifted[given] = (
                origin,
                RightHandSide(tuple(-t.misfit(origin, b) for t, b in terms)),
            )
        return self._shifted[given][1]

    def restored(
        self, answer: Answer, given: RightHandSide, weights: Array, inverse_root: float
    ) -> Answer:
        """From the reduced model's answer. `inverse_root` is the largest ‖y‖ whose cost is 1."""
        assert answer.x is not None
        model, x = self._model, self._shifted[given][0] + self._along @ answer.x
        gradient, costs = model.descent(weights, given, x)
        size, reaction = norm(np.sqrt(weights) * self._sizes), norm(gradient)
        # Rounding turns N, which moves x, its misfit, and a share of Cᵀz.
        from_basis = self._condition * (
            norm(x) * (1 + inverse_root * size) + inverse_root**2 * reaction
        )
        from_residual = inverse_root**2 * size * np.sqrt(weights @ costs / model.size)
        bound = answer.error * norm(answer.x) + 4 * EPS * (from_basis + from_residual)
        error = model.relative_error(np.array([bound]), x)
        # Under a heavy weight, rounding in the gradient can swamp Cᵀz.
        noise = norm(gradient @ self._along) + EPS * size**2 * norm(x) / model.size
        if noise and any(part.reports_multipliers for part in model.constraints):
            error = max(error, self._condition * noise / (reaction or EPS * noise) / 10)
        multipliers = self._inverse @ (gradient @ self._across)
        cuts = np.cumsum([part.rows for part in model.constraints])[:-1]
        return Answer(x, error, costs, tuple(np.split(multipliers, cuts)), rank=model.size)
