"""Proves an answer that fits the data exactly, as when they were made from a sparse x.

The multipliers are then all zero, and prove nothing. What holds x in place is that no
move into the box goes unseen: ‖Aδ‖ ≥ γ‖δ on the pinned variables‖₁, which a vector y shows.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array, frozen
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.convex.bounds.box import Optimum, Stage
from lsqfront_server.engine.convex.bounds.ridge_path import follow_ridge
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights

NEAR = (1e-3, 1e-6, 1e-9)
"""Variables this close to a bound, relative to x, are pinned; each is tried in turn."""
MAX_ENTRIES = 5e7
"""The proof works on dense copies of A, which then take 400 MB each."""


def exact_fit(stage: Stage, guess: Array, tol: float) -> Optimum | None:
    """The only minimiser, if `guess` is near a point on the bounds where every cost is zero."""
    model = stage.model
    if model.constraints or sum(term.rows for term in model.terms) * model.size > MAX_ENTRIES:
        return None
    costs = (model.costs(stage.rhs, x) @ stage.weights.array for x in (guess, 0 * guess))
    if not next(costs) < 1e-14 * next(costs):
        return None
    roots = np.concatenate([np.sqrt(w * term.weight_diagonal()) for w, term, _ in stage.terms])
    A = roots[:, None] * np.vstack([term.dense() for term in model.terms])
    b = roots * np.concatenate([target for _, _, target in stage.terms])
    lengths = np.linalg.norm(A, axis=0)
    lengths[lengths == 0] = 1.0
    room = np.minimum(guess - stage.lower, stage.upper - guess) * lengths
    nearer = np.where(guess - stage.lower <= stage.upper - guess, -1, 1)
    for near in NEAR:
        sides = nearer * (room <= near * np.abs(guess * lengths).max())
        free = sides == 0
        if not 0 < free.sum() < min(A.shape):
            continue
        x = np.where(free, guess, np.where(sides > 0, stage.upper, stage.lower))
        Q, R = scipy.linalg.qr(A[:, free] / lengths[free], mode="economic")
        if not (weakest := scipy.linalg.svdvals(R)[-1]) > 1e-8:
            continue
        for _ in range(2):
            x[free] += scipy.linalg.solve_triangular(R, Q.T @ (b - A @ x)) / lengths[free]
        x = stage.clipped(x)
        # The image of any minimiser is as near as this. Weighting the rows rounded them.
        residual_bound = norm((product(A, Pair.of(-x)) + b).high) + 2 * EPS * norm(
            np.abs(A) @ np.abs(x)
        )
        if residual_bound > 1e-13 * norm(x * lengths) * math.sqrt(free.sum()):
            continue
        movable = ~free & ~stage.fixed
        moves = A[:, movable] * (-sides / lengths)[movable]
        sharpness = _sharpness(moves - Q @ (Q.T @ moves), model.memory_bytes) - 64 * EPS / weakest
        if sharpness <= 0:
            return None
        pinned = residual_bound / sharpness
        error = error_within(model, pinned + (residual_bound + pinned) / weakest, x, 1 / lengths)
        return Optimum(x, error, ~free, [], True, 1) if error <= tol else None
    return None


def _sharpness(moves: Array, memory_bytes: int) -> float:
    """A lower bound on ‖moves δ‖ over the δ ≥ 0 that add up to one."""
    height, size = moves.shape
    if not size:
        return math.inf
    rows = frozen(np.vstack([moves, np.full(size, 1 / math.sqrt(size))]))
    model = Model(size, (WeightedOperator("moves", Matrix(rows)),), memory_bytes=memory_bytes)
    rhs = RightHandSide((np.append(np.zeros(height), 1.0),))
    stage = Stage(model, Weights((1.0,)), rhs, np.zeros(size), np.full(size, math.inf))
    y = moves @ follow_ridge(stage, None).x
    return float((y @ moves).min() / norm(y)) if y.any() else 0.0
