"""Solves at any weights from a pencil of two terms, and bounds the error.

With ZᵀHZ = D + E for a diagonal D, x = Z D⁻¹ ZᵀAᵀWb. The coupling ‖D^-½ E D^-½‖ is the share of an
error, in the energy norm, that a step of refinement leaves.
"""

from __future__ import annotations

import math
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.gradient import extended_gradient
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.direct.pencil import (
    PROBE_CAUTION,
    PROBES,
    ProbedPencil,
    SharpPencil,
)

MAX_COUPLING = 0.25
"""The most of an error, in the energy norm, that one step may leave."""
MAX_STEPS = 12
"""Each costs a pass over the matrices. If more are needed, the next method is quicker."""
REFINED_UP_TO = 100_000
"""With no more entries than this, refining costs next to nothing and gains the last digits."""


class Decomposition:
    """The pencil of the two terms at `indices`, and what the error bounds need of it.

    It comes from their Gram matrices, or else sharpens the pencil of a `rough` decomposition.
    """

    def __init__(
        self, model: Model, indices: list[int], rough: Decomposition | None = None
    ) -> None:
        self.model, self.indices = model, indices
        terms, seconds = [model.terms[k] for k in indices], budget.eigenvector_seconds(model.size)
        # Sharpening takes an SVD.
        current().require_time(3 * seconds if rough else seconds + budget.gram_seconds(terms))
        grams = [term.dense_gram() for term in terms]
        self.diagonals = np.array([gram.diagonal() for gram in grams])
        sizes = self.diagonals.max(axis=1)
        if not ((sizes > 1e-150) & (sizes < 1e150)).all():
            raise Unsuited("the squares of the entries leave the range of float64")
        matrices = list(map(_weighted, terms))
        self.pencil: ProbedPencil | SharpPencil = (
            SharpPencil(matrices, rough.pencil) if rough else ProbedPencil(matrices, grams)
        )
        squares = self.pencil.vectors**2
        self.lengths, self.scaled_lengths = squares.sum(axis=0), self.diagonals @ squares
        """Each vector's, squared: plain, and scaled by each term's column norms."""
        self._data: WeakKeyDictionary[RightHandSide, tuple[Array, Array]] = WeakKeyDictionary()

    @cached_property
    def sharp(self) -> Decomposition:
        return Decomposition(self.model, self.indices, self)

    def data(self, rhs: RightHandSide) -> tuple[Array, Array]:
        """ZᵀAᵀWb and bᵀWb for both terms."""
        if rhs not in self._data:
            projections, squares = np.zeros((2, self.model.size)), np.zeros(2)
            for place, index in enumerate(self.indices):
                if (b := rhs.terms[index]) is not None:
                    projections[place] = self.model.terms[index].weighted_adjoint(b)
                    squares[place] = dot(b, self.model.terms[index].weigh(b))
            self._data[rhs] = projections @ self.pencil.vectors, squares
        return self._data[rhs]


class Diagonalised(System):
    def __init__(self, known: Decomposition, weights: Array) -> None:
        self._known, self._model, self._vectors = known, known.model, known.pencil.vectors
        self._unit, self._all_weights = weights.max(), weights / weights.max()
        self._weights = self._all_weights[known.indices]
        self._spectrum = known.pencil.spectrum(*self._weights)
        self._is_sharp = isinstance(known.pencil, SharpPencil)
        # The trace of the inverse of H scaled to a unit diagonal, which bounds its norm.
        self._condition = float(np.sum(self._weights @ known.scaled_lengths / self._spectrum))
        lost = self._condition ** (0.5 if self._is_sharp else 1) * self._model.size**0.5 * EPS
        is_regular = self._spectrum.size == self._model.size and lost < 1e-2
        self._coupling = known.pencil.coupling(self._weights) + lost if is_regular else math.inf
        if not self._coupling < MAX_COUPLING:
            raise Unsuited("the normal equations are singular or nearly so")
        self.inverse_root = math.sqrt(np.sum(known.lengths / self._spectrum) / (1 - self._coupling))
        """A bound on ‖H^-½‖: the most that an error of 1 in the energy norm can mean for x."""

    @property
    def rank(self) -> int:
        return self._model.size

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        model = self._model
        coordinates = self._weights @ self._known.data(rhs)[0] / self._spectrum
        is_small = sum(term.operator.entries for term in model.terms) <= REFINED_UP_TO
        if not (goal.polish or is_small) and (answer := self._unrefined(coordinates, rhs, goal)):
            return answer
        wanted = 1e-14 if goal.polish else goal.tol / (1000 if is_small else 2)
        x, progress = Pair.of(self._vectors @ coordinates), Progress(MAX_STEPS, reduction=2)
        while True:  # It stops before a step, so that the costs are those of x.
            gradient, costs = self._descent(rhs, x)
            projected, size = gradient @ self._vectors, norm(x.high)
            bound = 2 * self.inverse_root * norm(projected / np.sqrt(self._spectrum))
            if bound <= wanted * size:
                break
            step = self._vectors @ (projected / self._spectrum)
            progress.record(bound)
            bound = min(bound, 2 * norm(step) + self._coupling * bound)
            if bound <= wanted * size or progress.is_over:
                break
            x = x + step if self._is_sharp else Pair.of(x.high + step)
        if costs is None:
            costs = model.costs(rhs, x.high)
        # Rounding in the residual and in its product with Aᵀ, which no step can show.
        columns = np.sqrt(self._weights @ self._known.diagonals)
        noise = norm(columns * x.high) + math.sqrt(self._condition * (self._all_weights @ costs))
        bound += (64 * EPS**2 if self._is_sharp else EPS) * self.inverse_root * noise
        error = bound / size + EPS if size else (math.inf if bound else 0.0)
        return Answer(x.high, error if error < math.inf else math.inf, costs, rank=model.size)

    def solve_columns(self, columns: Array) -> Array:
        if self._is_sharp or self._coupling > 0.01:
            raise Unsuited("it is too ill-conditioned to take many right-hand sides at once")
        inverse = 1 / (self._unit * self._spectrum)
        return np.asarray(self._vectors @ (inverse[:, None] * (self._vectors.T @ columns)))

    def residual_dof(self, term: int) -> float | None:
        if term != self._known.indices[0]:
            return None
        rows = int(np.count_nonzero(self._model.terms[term].weight_diagonal()))
        return self._known.pencil.residual_dof(self._weights[0], self._weights[1], rows)

    def _descent(self, rhs: RightHandSide, x: Pair) -> tuple[Array, Array | None]:
        if not self._is_sharp:
            return self._model.descent(self._all_weights, rhs, x.high)
        return extended_gradient(self._model, self._all_weights, rhs.terms, x).descent, None

    def _unrefined(self, coordinates: Array, rhs: RightHandSide, goal: Goal) -> Answer | None:
        """An answer with no pass over the matrices, if the decomposition's errors allow it.

        Random samples of those errors, and of the rounding in Aᵀb, go through the inverse.
        """
        known, pencil, length = self._known, self._known.pencil, norm(coordinates)
        if not isinstance(pencil, ProbedPencil) or not length:
            return None
        projections, squares = known.data(rhs)
        rounding = 4 * EPS * np.sqrt(known.scaled_lengths * squares[:, None])
        misses = length * pencil.misses + rounding[:, :, None] * pencil.noise[::-1]
        samples = np.tensordot(self._weights, misses, 1) / self._spectrum[:, None]
        samples *= PROBE_CAUTION / math.sqrt(PROBES) / (1 - self._coupling)
        x, size = None, math.sqrt(known.lengths @ coordinates**2)
        floor, bound = 4 * EPS * size, math.sqrt(np.sum(known.lengths @ samples**2))
        # Beside a ridge the vectors are orthogonal. Otherwise those two norms are only guesses.
        if not any(self._model.terms[index].ridge_weight for index in known.indices):
            if bound > 10 * goal.tol * size:
                return None
            size = norm(x := self._vectors @ coordinates)
            bound = self.inverse_root * math.sqrt(np.sum(self._spectrum @ samples**2))
            if bound > goal.tol * size / 2:
                bound = float(np.linalg.norm(self._vectors @ samples))
        error = (bound + floor) / size
        if not error <= goal.tol:
            return None
        costs = np.full(len(rhs.terms), math.nan)
        expanded = squares + (pencil.values * coordinates - 2 * projections) @ coordinates
        cost_errors = PROBE_CAUTION * abs(coordinates @ misses).mean(axis=1) + 4 * EPS * squares
        costs[known.indices] = np.where(cost_errors <= goal.tol * expanded, expanded, math.nan)
        if x is None and (goal.needs_x or np.isnan(costs).any()):
            x = self._vectors @ coordinates
        for index in np.flatnonzero(np.isnan(costs)):
            assert x is not None
            misfit = self._model.terms[index].misfit(x, rhs.terms[index])
            costs[index] = dot(misfit, self._model.terms[index].weigh(misfit))
        return Answer(x, float(error), costs, rank=self.rank)


def _weighted(part: WeightedOperator) -> Array | Sparse:
    """√W A."""
    matrix = part.dense_or_csr()
    if part.row_weights is None:
        return matrix
    return sp.diags_array(np.sqrt(part.weight_diagonal())) @ matrix
