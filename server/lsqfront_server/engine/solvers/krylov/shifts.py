"""Minimises ‖Ax − b‖² + λ xᵀRx at every λ through one family of systems (G + λ)v = g.

A shift changes neither the eigenvectors of G nor its Krylov spaces, so all λ share one or the
other (Frommer and Maass, SIAM Journal on Scientific Computing, 1999). At a positive λ the residual
ρ of v bounds the error in x, whatever the rank of A, so no probe is needed. The method has two
names, which differ only in G and in how they compute ρ: `ridge` for R = I, and otherwise `lanczos`.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.krylov_space import Solve
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within, products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, System

MAX_PASSES = 8
"""Of refinement. One that needs more is better left to another method."""


def as_shift(weights: Weights, fit: int) -> tuple[float, Array]:
    """λ and the shares s, the largest being 1, that restate the weights as fit + λ Σ sₖ termₖ.

    λ is 0 where the fit is minimised first, and inf where the other terms are.
    """
    levels = weights.lexicographic_levels()
    others = [level * (np.arange(level.size) != fit) for level in levels]
    if len(levels) == 2 and not others[0].any():
        return 0.0, others[1] / others[1].max()
    if math.inf in weights.values and not levels[0][fit]:
        return math.inf, others[0]
    if weights.is_limit or not (weights.values[fit] and others[0].any()):
        raise Unsuited("it needs finite weights on the fit and on a penalty")
    if not 0 < (shift := float(others[0].max()) / weights.values[fit]) < math.inf:
        raise Unsuited("the weights are too far apart")
    return shift, others[0] / others[0].max()


class Iterate(NamedTuple):
    x: Array
    cost: float | None
    """Of the fit, where it came with the residual."""
    residual: Array
    floor: float
    """A bound on the error in x that rounding hides from the residual."""


class Equations(NamedTuple):
    """(G + λ)v = g for one right-hand side, from v = 0."""

    g: Array
    solve: Solve
    add: Callable[[Array], Iterate]
    """Adds a step to v."""
    gain: float
    """The largest error in x for ‖ρ‖ = 1."""
    size: float
    """A guess at ‖x‖."""
    tol: float
    """That of the goal, or less where more digits cost little."""


class Shifted(System):
    def __init__(self, model: Model, fit: int, shift: float, shares: Array) -> None:
        self._model, self._fit, self._shift, self._shares = model, fit, shift, shares

    @abstractmethod
    def equations(self, rhs: RightHandSide, b: Array, goal: Goal) -> Equations:
        """`b` is the fit's part of `rhs`."""

    @property
    def rank(self) -> int:
        return self._model.size

    @np.errstate(all="ignore")
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        model, b = self._model, rhs.terms[self._fit]
        if any(np.any(rhs.terms[index]) for index in np.flatnonzero(self._shares)):
            raise Unsuited("a penalty has a right-hand side")
        if self._shift == math.inf or b is None or not model.terms[self._fit].weigh(b).any():
            return Answer(np.zeros(model.size), 0.0)
        residual, solve, add, gain, size, tol = self.equations(rhs, b, goal)
        # A longer basis and a correction for rounding may each gain nothing until the other comes.
        progress, wanted = Progress(MAX_PASSES, window=2), 0.7 * tol * size / gain
        while True:
            x, cost, residual, floor = add(solve(residual, wanted))
            progress.record(bound := gain * norm(residual))
            error = error_within(model, bound + floor, x) + EPS
            if error <= tol or bound <= floor / 10 or progress.is_over or current().limit:
                break
            wanted = norm(residual) * max(tol / error / 4, 1e-12)
        costs = [
            cost if index == self._fit and cost is not None else term.cost(x, rhs.terms[index])
            for index, term in enumerate(products_of(model))
        ]
        return Answer(x, error, np.array(costs), rank=self.rank, iterations=len(progress.sizes))
