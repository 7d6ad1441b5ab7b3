"""Takes a few well-conditioned constraints out of a dense problem, as x = x₀ + Ny with CN = 0."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.linalg.null_probes import row_lengths
from lsqfront_server.engine.method import Answer, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets, norm

MAX_CONDITION = 1e4


class Elimination:
    """`reduced` is the model in y. N has orthonormal columns, and x₀ is orthogonal to them."""

    def __init__(self, model: Model) -> None:
        self._model, count = model, sum(part.rows for part in model.constraints)
        if not 0 < count < model.size:
            raise Unsuited("the constraints are empty, or leave no choice")
        rows = np.vstack([part.dense() for part in model.constraints])
        self._lengths = row_lengths(rows)
        if not ((self._lengths > 1e-100) & (self._lengths < 1e100)).all():
            raise Unsuited("a constraint is zero, or its squares leave the range of float64")
        basis, triangle = scipy.linalg.qr(rows.T / self._lengths)
        self._across, self._along, self._triangle = (
            basis[:, :count],
            basis[:, count:],
            triangle[:count],
        )
        self._condition = float(np.linalg.cond(self._triangle))
        if not self._condition < MAX_CONDITION:
            raise Unsuited("the constraints are dependent or nearly so")
        terms = [replace(t, operator=Matrix(t.dense_or_csr() @ self._along)) for t in model.terms]
        self.reduced = Model(model.size - count, tuple(terms), memory_bytes=model.memory_bytes)
        self._sizes = np.array(
            [norm(row_lengths(t.dense_or_csr()) * t.weight_diagonal() ** 0.5) for t in model.terms]
        )
        self._shifted: WeakKeyDictionary[Targets, tuple[Array, Targets]] = WeakKeyDictionary()

    def targets(self, given: Targets) -> Targets:
        """Of the reduced model."""
        if given not in self._shifted:
            model, zero = self._model, np.zeros(self._model.size)
            d = [
                -part.misfit(zero, d)
                for part, d in zip(model.constraints, given.constraints, strict=True)
            ]
            origin = self._across @ np.linalg.solve(
                self._triangle.T, np.concatenate(d) / self._lengths
            )
            sides = (
                -term.misfit(origin, b) for term, b in zip(model.terms, given.terms, strict=True)
            )
            self._shifted[given] = origin, Targets(tuple(sides))
        return self._shifted[given][1]

    def restored(self, answer: Answer, given: Targets, weights: Array, reach: float) -> Answer:
        """`reach` is the largest ‖y‖ whose cost, at these weights, is 1."""
        assert answer.x is not None
        model, x = self._model, self._shifted[given][0] + self._along @ answer.x
        gradient, costs = model.descent(weights, given, x)
        # Rounding turns N, which moves x, its misfit, and a share of the constraints' force.
        size, misfit = norm(np.sqrt(weights) * self._sizes), float(np.sqrt(weights @ costs))
        turned = self._condition * (norm(x) * (1 + reach * size) + reach**2 * norm(gradient))
        bound = answer.error * norm(answer.x) + 4 * EPS * (
            turned + reach**2 * size * misfit / model.size**0.5
        )
        forces = scipy.linalg.solve_triangular(
            self._triangle, gradient @ self._across, check_finite=False
        )
        cuts = np.cumsum([part.rows for part in model.constraints])[:-1]
        multipliers = tuple(np.split(forces / self._lengths, cuts))
        error = model.relative_error(np.array([bound]), x)
        return Answer(x, error, costs, multipliers, rank=model.size)
