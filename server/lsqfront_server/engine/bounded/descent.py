"""Finds the face of a problem without equality constraints by projected conjugate gradients.

It needs only products, and it moves many variables on or off their bounds in each step. Once
the face stops changing it is plain conjugate gradients, scaled by the diagonal. It proves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix
from lsqfront_server.engine.bounded.box import Guess, Round, Route
from lsqfront_server.engine.bounded.columns import is_explicit
from lsqfront_server.engine.linalg.products import Products
from lsqfront_server.engine.model import Part, norm

REVIEW = 40
"""Steps between forecasts of how many more it will take."""


def descend(round_: Round, start: Array, tol: float, max_steps: int) -> Guess:
    """Stops at a scaled gradient of `tol` relative to x, or when that seems out of reach."""
    product, diagonal = _hessian(round_)
    scaling = 1 / np.where(diagonal > 0, diagonal, np.inf)
    lower, upper = round_.lower, round_.upper
    x = round_.clipped(start)
    pull = -round_.gradient(round_.misfits(x))
    direction, last, last_energy = np.zeros(x.size), np.zeros(x.size), math.inf
    sizes: list[float] = []
    for step in range(max_steps):
        low, high = x <= lower, x >= upper
        movable = ~((low & (pull <= 0)) | (high & (pull >= 0)))
        residual = pull * movable
        scaled = scaling * residual
        sizes.append(norm(scaled) / (norm(x) or 1e-300))
        if sizes[-1] <= tol:
            return Guess(round_.sides(x), x, route=Route.ITERATION)
        if step and step % REVIEW == 0 and step + _forecast(sizes, tol) > 2 * max_steps:
            break
        energy = float(residual @ scaled)
        direction *= max(0.0, (energy - float(scaled @ last)) / last_energy)
        direction += scaled
        direction *= movable & ~((low & (direction < 0)) | (high & (direction > 0)))
        if not (slope := float(pull @ direction)) > 0:
            direction, slope = scaled, energy
        change = product(direction)
        if not (0 < (curvature := float(direction @ change)) < math.inf and energy > 0):
            break
        last, last_energy = residual, energy
        unclipped = x + slope / curvature * direction
        moved = round_.clipped(unclipped)
        if np.array_equal(moved, unclipped):
            change *= slope / curvature
        else:
            shift = moved - x
            change = product(shift)
            gain, curvature = float(pull @ shift), float(shift @ change)
            if gain < curvature / 2:  # The projection spoilt the step: go only as far as helps.
                share = max(gain, 0.0) / curvature
                moved, change, last_energy = x + share * shift, share * change, math.inf
        x = moved
        pull -= change
    return Guess(round_.sides(x), x)


def _forecast(sizes: list[float], tol: float) -> float:
    """Steps still needed, at the rate of the later half so far."""
    half = len(sizes) // 2
    earlier, now = min(sizes[:half]), min(sizes)
    return half * math.log(now / tol) / math.log(earlier / now) if now < earlier else math.inf


def _hessian(round_: Round) -> tuple[Callable[[Array], Array], Array]:
    """The product with Σ λAᵀWA, and its diagonal. Small Gram matrices are added up in advance."""
    pairs = list(zip(round_.weights.values, round_.model.terms, strict=True))
    grams = [weight * term.gram for weight, term in pairs if _has_small_gram(term)]
    merged = sum(grams[1:], grams[0]) if grams else None
    others = [(weight, Products(term)) for weight, term in pairs if not _has_small_gram(term)]

    def product(x: Array) -> Array:
        total = np.zeros(x.size) if merged is None else np.asarray(merged @ x)
        for weight, term in others:
            total += weight * term.gradient(x)[0]
        return total

    diagonal = np.zeros(round_.model.size) if merged is None else merged.diagonal()
    return product, diagonal + sum(weight * _diagonal(term) for weight, term in others)


def _has_small_gram(term: Part) -> bool:
    if term.is_dense or not is_explicit(term):
        return False
    lengths = np.diff(term.matrix.indptr).astype(float)
    return bool(lengths @ lengths <= 4 * lengths.sum())


def _diagonal(term: Products) -> Array | float:
    """The diagonal of AᵀWA; only its mean where an estimate of each entry would add noise."""
    if isinstance(term.core, Matrix):
        return term.diagonal
    return float(np.mean(next(term.samples()) ** 2))
