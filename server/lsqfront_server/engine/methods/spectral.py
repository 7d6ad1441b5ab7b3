"""Minimises a‖A₁x − b₁‖² + b‖A₂x − b₂‖² for dense matrices, at many weights.

One generalised eigendecomposition of the two Gram matrices inverts the normal equations at any
weights in O(n²). Each answer is refined against the matrices themselves, unless it is a ridge
fit whose condition number already bounds its error within `tol`. Where the normal equations lose
too much, the decomposition is sharpened once by an SVD, and residuals take extended precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.direct.attempts import Attempts
from lsqfront_server.engine.direct.normal import exact_descent
from lsqfront_server.engine.linalg.extended import Pair
from lsqfront_server.engine.linalg.pencil import ProbedPencil, SharpPencil
from lsqfront_server.engine.method import Answer, Goal, Method, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

MAX_UNKNOWNS = 8000
MAX_COUPLING = 0.25
"""The most of an error, in the energy norm, that one step may leave."""
MAX_STEPS = 12
BOUND_FROM = 200
"""With fewer unknowns, refining costs next to nothing and gains the last digits."""
BACKWARD_ERROR = 64 * EPS
"""Of forming a Gram matrix and diagonalising it, relative to its norm, with a wide margin."""


class Spectral(Method):
    takes_columns = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if model.constraints or model.blocks:
            raise Unsuited("it takes no constraints or blocks")
        if model.size > MAX_UNKNOWNS or 96 * model.size**2 > model.memory_bytes:
            raise Unsuited("it needs dense matrices of every pair of unknowns")
        self._terms: _TwoTerms | None = None

    def at(self, weights: Weights) -> System:
        tiers = weights.tiers()
        used = np.flatnonzero(np.sum(tiers, axis=0)).tolist()
        if len(used) != 2:
            raise Unsuited("it needs exactly two terms")
        if self._terms is None or self._terms.indices != used:
            self._terms = _TwoTerms(self.model, used)
        # At a limit, either the first tier alone fixes x or the system declines as singular.
        return _RoughThenSharp(self._terms, tiers[0], weights.is_limit)

    @property
    def nbytes(self) -> int:
        copies = 0 if self._terms is None else 4 if "sharp" in vars(self._terms) else 1
        return 8 * copies * self.model.size**2


class _TwoTerms:
    def __init__(self, model: Model, indices: list[int]) -> None:
        self.model, self.indices = model, indices
        self.parts = [model.terms[index] for index in indices]
        with np.errstate(over="ignore", under="ignore"):
            grams = [part.dense_gram() for part in self.parts]
        self.diagonals = np.array([gram.diagonal() for gram in grams])
        sizes = self.diagonals.max(axis=1)
        if not ((sizes > 1e-150) & (sizes < 1e150)).all():
            raise Unsuited("the squares of the entries leave the range of float64")
        with np.errstate(all="ignore"):
            self.rough = _Decomposition(self, ProbedPencil(list(map(_weighted, self.parts)), grams))

    @cached_property
    def sharp(self) -> _Decomposition:
        return _Decomposition(
            self, SharpPencil(list(map(_weighted, self.parts)), self.rough.pencil)
        )


class _Decomposition:
    """A pencil, and what the error bounds need of it."""

    def __init__(self, terms: _TwoTerms, pencil: ProbedPencil | SharpPencil) -> None:
        self.model, self.indices, self.diagonals = terms.model, terms.indices, terms.diagonals
        self.pencil = pencil
        squares = pencil.vectors**2
        self.lengths, self.scaled_lengths = squares.sum(axis=0), self.diagonals @ squares
        """Each vector's, squared: plain, and scaled by each term's column norms."""
        self._pulls: WeakKeyDictionary[Targets, Array] = WeakKeyDictionary()

    def pulls(self, targets: Targets) -> Array:
        """ZᵀAᵀWb for both terms."""
        if targets not in self._pulls:
            rows = np.zeros((2, self.model.size))
            for row, index in zip(rows, self.indices, strict=True):
                if (target := targets.terms[index]) is not None:
                    row += self.model.terms[index].pull_back(target)
            self._pulls[targets] = rows @ self.pencil.vectors
        return self._pulls[targets]


class _RoughThenSharp(Attempts):
    def __init__(self, terms: _TwoTerms, weights: Array, is_limit: bool) -> None:
        def builders() -> Iterator[Callable[[], _Diagonalised]]:
            yield lambda: _Diagonalised(terms.rough, weights)
            if not is_limit and terms.rough.lengths.size == terms.model.size:
                yield lambda: _Diagonalised(terms.sharp, weights)

        super().__init__(builders())

    def solve_columns(self, pulls: Array) -> Array:
        return self._first.solve_columns(pulls)

    def freedom(self, term: int) -> float | None:
        return self._first.freedom(term)

    @property
    def _first(self) -> _Diagonalised:
        first = self._built[0]
        assert isinstance(first, _Diagonalised)
        return first


class _Diagonalised(System):
    def __init__(self, known: _Decomposition, weights: Array) -> None:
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
        self._reach = math.sqrt(np.sum(known.lengths / self._spectrum) / (1 - self._coupling))
        """The most that an error of 1 in the energy norm can mean for x."""

    @np.errstate(all="ignore")
    def solve(self, targets: Targets, goal: Goal) -> Answer:
        model = self._model
        coordinates = self._weights @ self._known.pulls(targets) / self._spectrum
        if not goal.polish and (answer := self._as_ridge(coordinates, targets, goal)):
            return answer
        wanted = 1e-14 if goal.polish else goal.tol / (1000 if model.size < BOUND_FROM else 2)
        x, previous = Pair.of(self._vectors @ coordinates), math.inf
        for steps_left in reversed(range(MAX_STEPS)):
            gradient, costs = self._descent(targets, x)
            pull, size = gradient @ self._vectors, norm(x.high)
            bound = 2 * self._reach * norm(pull / np.sqrt(self._spectrum))
            if bound <= wanted * size:
                break
            step = self._vectors @ (pull / self._spectrum)
            is_stalled, previous = not bound < previous / 2, bound
            bound = min(bound, 2 * norm(step) + self._coupling * bound)
            if bound <= wanted * size or is_stalled or not steps_left:
                break
            x = x + step if self._is_sharp else Pair.of(x.high + step)
        if costs is None:
            costs = model.costs(targets, x.high)
        # Rounding in the residual and in its pull-back, which no step can show.
        columns = np.sqrt(self._weights @ self._known.diagonals)
        noise = norm(columns * x.high) + math.sqrt(self._condition * (self._all_weights @ costs))
        bound += (64 * EPS**2 if self._is_sharp else EPS) * self._reach * noise
        error = bound / size + EPS if size else (math.inf if bound else 0.0)
        return Answer(x.high, error if error < math.inf else math.inf, costs, rank=model.size)

    def solve_columns(self, pulls: Array) -> Array:
        if self._is_sharp or self._coupling > 0.01:
            raise Unsuited("it is too ill-conditioned to take many right-hand sides at once")
        inverse = 1 / (self._unit * self._spectrum)
        return np.asarray(self._vectors @ (inverse[:, None] * (self._vectors.T @ pulls)))

    def freedom(self, term: int) -> float | None:
        if term != self._known.indices[0]:
            return None
        rows = int(np.count_nonzero(self._model.terms[term].weight_diagonal()))
        return self._known.pencil.freedom(self._weights[0], self._weights[1], rows)

    def _descent(self, targets: Targets, x: Pair) -> tuple[Array, Array | None]:
        if not self._is_sharp:
            return self._model.descent(self._all_weights, targets, x.high)
        terms = zip(self._all_weights, self._model.terms, targets.terms, strict=True)
        return exact_descent([term for term in terms if term[0]], x.high, x.low), None

    def _as_ridge(self, coordinates: Array, targets: Targets, goal: Goal) -> Answer | None:
        """Where Z is orthogonal, the spectrum gives the condition number and so an error bound."""
        known, model, spectrum = self._known, self._model, self._spectrum
        (fit, size), length = known.indices, norm(coordinates)
        data, values = targets.terms[fit], known.pencil.values[0]
        if len(model.terms) > 2 or model.size < BOUND_FROM or not model.terms[size].ridge_weight:
            return None
        if data is None or targets.terms[size] is not None or not length:
            return None
        energy, largest = data @ model.terms[fit].weigh(data), values.max()
        perturbation = spectrum.max() + self._weights[0] * math.sqrt(largest * energy) / length
        error = BACKWARD_ERROR * perturbation / spectrum.min()
        costs = np.zeros(2)
        costs[fit] = energy + (values * coordinates - 2 * known.pulls(targets)[0]) @ coordinates
        costs[size] = length**2
        cancellation = EPS * (energy + largest * length**2)
        if not (error <= goal.tol and cancellation <= 1e-3 * goal.tol * costs[fit]):
            return None
        x = self._vectors @ coordinates if goal.needs_x else None
        return Answer(x, error, costs, rank=model.size)


def _weighted(part: Part) -> Array | Sparse:
    """√W A."""
    matrix = part.dense_or_csr()
    if part.row_weights is None:
        return matrix
    return sp.diags_array(np.sqrt(part.weight_diagonal())) @ matrix
