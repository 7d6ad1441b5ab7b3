"""Minimises a‖A₁x − b₁‖² + b‖A₂x − b₂‖² for dense matrices, at many weights.

One generalised eigendecomposition of the two Gram matrices inverts the normal equations at any
weights in O(n²). Each answer is refined against the matrices themselves, unless it is a ridge
fit whose condition number already bounds its error within `tol`. Weights at which the normal
equations lose too much are declined, and go to QR.
"""

from __future__ import annotations

import math
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.pencil import Pencil
from lsqfront_server.engine.method import Answer, Goal, Method, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets, norm
from lsqfront_server.engine.weights import Weights

MAX_UNKNOWNS = 8000
MAX_CONDITION = 1e-3 / EPS
MAX_STEPS = 6
BOUND_FROM = 200
"""With fewer unknowns, refining costs next to nothing and gains the last digits."""
BACKWARD_ERROR = 64 * EPS
"""Of forming a Gram matrix and diagonalising it, relative to its norm, with a wide margin."""


class Spectral(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if model.constraints or model.blocks:
            raise Unsuited("it takes no constraints or blocks")
        if model.size > MAX_UNKNOWNS or 64 * model.size**2 > model.memory_bytes:
            raise Unsuited("it needs dense matrices of every pair of unknowns")
        self._pair: _Pair | None = None

    def at(self, weights: Weights) -> System:
        tiers = weights.tiers()
        used = np.flatnonzero(np.sum(tiers, axis=0)).tolist()
        if len(used) != 2:
            raise Unsuited("it needs exactly two terms")
        if self._pair is None or list(self._pair.indices) != used:
            self._pair = _Pair(self.model, (used[0], used[1]))
        # At a limit, either the first tier alone fixes x or the system declines as singular.
        return _Diagonalised(self._pair, tiers[0])

    @property
    def nbytes(self) -> int:
        return 0 if self._pair is None else self._pair.pencil.vectors.nbytes


class _Pair:
    """The decomposition of two terms, and what the error bound needs of it."""

    def __init__(self, model: Model, indices: tuple[int, int]) -> None:
        self.model, self.indices = model, indices
        with np.errstate(over="ignore", under="ignore"):
            grams = [model.terms[index].dense_gram() for index in indices]
        self.diagonals = np.array([gram.diagonal() for gram in grams])
        sizes = self.diagonals.max(axis=1)
        if not ((sizes > 1e-150) & (sizes < 1e150)).all():
            raise Unsuited("the squares of the entries leave the range of float64")
        self.is_ridge = (
            len(model.terms) == 2
            and model.size >= BOUND_FROM
            and np.ptp(self.diagonals[1]) == 0
            and np.count_nonzero(grams[1]) == model.size
        )
        self.pencil = Pencil(*grams)
        self._pulls: WeakKeyDictionary[Targets, Array] = WeakKeyDictionary()

    @cached_property
    def lengths(self) -> tuple[Array, Array]:
        """Each vector's squared length: plain, and scaled by each term's column norms."""
        squares = self.pencil.vectors**2
        return squares.sum(axis=0), self.diagonals @ squares

    def pulls(self, targets: Targets) -> Array:
        """ZᵀAᵀWb for both terms."""
        if targets not in self._pulls:
            rows = np.zeros((2, self.model.size))
            for row, index in zip(rows, self.indices, strict=True):
                if (target := targets.terms[index]) is not None:
                    row += self.model.terms[index].pull_back(target)
            self._pulls[targets] = rows @ self.pencil.vectors
        return self._pulls[targets]


class _Diagonalised(System):
    def __init__(self, pair: _Pair, weights: Array) -> None:
        self._pair, self._all_weights = pair, weights / weights.max()
        self._weights = self._all_weights[list(pair.indices)]
        self._spectrum = pair.pencil.spectrum(*self._weights)

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        pair, spectrum = self._pair, self._spectrum
        model, vectors = pair.model, pair.pencil.vectors
        plain, scaled = pair.lengths
        # The trace of the inverse of H scaled to a unit diagonal, which bounds its norm.
        with np.errstate(divide="ignore", invalid="ignore"):
            condition = float(np.sum(self._weights @ scaled / spectrum))
        if len(spectrum) < model.size or not condition < MAX_CONDITION / math.sqrt(model.size):
            raise Unsuited("the normal equations are singular or nearly so")
        coordinates = self._weights @ pair.pulls(targets) / spectrum
        if not goal.polish and (answer := self._as_ridge(coordinates, targets, goal)):
            return answer
        x = vectors @ coordinates
        previous, error = math.inf, math.inf
        for _ in range(MAX_STEPS):
            gradient, costs = model.descent(self._all_weights, targets, x)
            step = vectors @ (gradient @ vectors / spectrum)
            change = model.relative_error(step, x)
            if change > previous / 4:
                # Steps that no longer shrink are rounding, or a sign that Z is too inexact.
                error = 10 * change if change < 1e-12 else math.inf
                break
            if change <= 1e-14 or (change <= goal.tol / 1000 and not goal.polish):
                error = 100 * change
                break
            x, previous = x + step, change
        # Rounding in the residual and in its pull-back, which no step can show.
        reach = math.sqrt(np.sum(plain / spectrum))
        columns = np.sqrt(self._weights @ pair.diagonals)
        noise = norm(columns * x) + math.sqrt(condition * (self._all_weights @ costs))
        floor = EPS * reach * noise / norm(x) if x.any() else (math.inf if noise else 0.0)
        return Answer(x, error + floor, costs, rank=model.size)

    def _as_ridge(self, coordinates: Array, targets: Targets, goal: Goal) -> Answer | None:
        """Where Z is orthogonal, the spectrum gives the condition number and so an error bound."""
        pair, spectrum = self._pair, self._spectrum
        (fit, size), length = pair.indices, norm(coordinates)
        data = targets.terms[fit]
        if not pair.is_ridge or data is None or targets.terms[size] is not None or not length:
            return None
        energy, largest = data @ pair.model.terms[fit].weigh(data), pair.pencil.first.max()
        perturbation = spectrum.max() + self._weights[0] * math.sqrt(largest * energy) / length
        error = BACKWARD_ERROR * perturbation / spectrum.min()
        costs = np.zeros(len(targets.terms))
        costs[fit] = (
            energy + (pair.pencil.first * coordinates - 2 * pair.pulls(targets)[0]) @ coordinates
        )
        costs[size] = length**2
        cancellation = EPS * (energy + largest * length**2)
        if error > goal.tol or cancellation > 1e-3 * goal.tol * costs[fit]:
            return None
        x = pair.pencil.vectors @ coordinates if goal.needs_x else None
        return Answer(x, error, costs, rank=pair.model.size)

    def freedom(self, term: int) -> float | None:
        if term != self._pair.indices[0]:
            return None
        part = self._pair.model.terms[term]
        rows = part.rows if part.row_weights is None else np.count_nonzero(part.row_weights)
        return self._pair.pencil.freedom(self._weights[0], self._weights[1], int(rows))
