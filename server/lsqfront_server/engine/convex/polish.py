"""From a guess to a checked minimiser, by the primal-dual active-set method.

Each step solves on a face, then frees the limits whose multipliers are negative and holds those
that are violated (Hintermüller, Ito and Kunisch, 2002). On balls it is also a Newton step. An
answer is a face on which nothing is wrong by more than the error of its refinement.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.convex.face import CONVERGED, Face

SMALL_MOVE = 1e-6
"""After a step this short, the signs that one pass through a factor gives cannot be trusted."""
PROGRESS = 0.8
"""A step gains little if it leaves over this share of the fewest wrong limits or least move."""
EARNED = 0.5
"""The patience that each other step earns. A long descent is likely to be near its end."""
FEW_WRONG, NEAR_END = 1e-4, 0.25
"""With this share of the limits wrong, a step uses only so much patience: a path takes dozens."""


@dataclass(frozen=True, eq=False)
class Optimum:
    face: Face
    error: float
    is_unique: bool


def polish(face: Face, tol: float, patience: float, is_careful: bool) -> Optimum | None:
    """None after more than `patience` steps that gain little. Raises `Unresolved`.

    Unless it `is_careful`, it pivots on unrefined solves while that makes progress.
    """
    fewest = shortest = previous = math.inf
    idle, seen = 0, set()
    while True:
        wrong = None if is_careful or face.moved < SMALL_MOVE else face.wrong()
        is_rough = wrong is not None and (wrong.any() or (face.is_curved and face.moved > tol / 10))
        if (wrong := wrong if is_rough else face.refine()) is None:
            return None
        count, moved = int(np.count_nonzero(wrong)), face.moved
        if not count and not face.is_curved:
            return _checked(face, face.error)
        # Newton's method converges quadratically, or at a degenerate point by halves.
        if not count and moved <= tol / 10 and moved <= max(0.6 * previous, CONVERGED):
            return _checked(face, 2 * moved)
        # A feasible point nearby bounds the error, whatever its own multipliers.
        if count and _is_barely_outside(face, wrong):
            is_stable = face.is_stable_under(wrong)
            if (wrong := face.refine()) is None:
                return None
            if is_stable and _is_barely_outside(face, wrong):
                return _checked(face, 10 * CONVERGED)
        # Where rounding in the data decides the signs, pivots no longer move x.
        idle = (
            idle + 1 if moved <= min(10 * CONVERGED, tol / 100) and face.is_rounding(wrong) else 0
        )
        if idle > 2:
            return _checked(face, 10 * max(moved, previous))
        if not is_careful and count and face.is_strained and moved > 0.5:
            return None
        is_nearer = face.is_curved and moved < PROGRESS * shortest
        if not (idle or is_nearer or 0 < count <= PROGRESS * fewest):
            patience -= NEAR_END if 0 < count <= FEW_WRONG * wrong.size else 1
            if patience < 0:
                return None
            if (key := face.sides.tobytes()) in seen and count:
                # One change at a time, in a fixed order, cannot cycle (Murty, 1974).
                wrong[wrong.argmax() + 1 :] = False
            seen.add(key)
        elif count:
            patience += EARNED
        fewest, shortest, previous = min(fewest, count or math.inf), min(shortest, moved), moved
        face.sub.step(face.x[0])
        face.pivot(wrong)


def ascend(face: Face, tol: float, steps: int) -> Optimum | None:
    """Pivots so that the dual cost only rises, which is slow but cannot cycle.

    It is Lawson and Hanson's method (1974) on the multipliers of linear limits.
    """
    multipliers = None
    for _ in range(steps):
        if (wrong := face.refine()) is None:
            return None
        is_negative = wrong & (face.sides != 0)
        if not is_negative.any() and (not wrong.any() or face.is_rounding(wrong)):
            if optimum := polish(face, tol, 0, is_careful=True):
                return optimum
            multipliers = None
            continue
        aim = np.where(face.sides, np.maximum(face.margins, 0.0), 0.0)
        if not is_negative.any():
            # Neighbours are often nearly the same limit, so only the worst of each run joins.
            slack = np.pad(np.where(wrong, face.margins, 0.0), 1)
            multipliers = aim
            wrong &= (slack[1:-1] <= slack[:-2]) & (slack[1:-1] <= slack[2:])
        elif multipliers is None:
            wrong = is_negative
        else:
            lengths = np.where(is_negative, multipliers / (multipliers - face.margins), math.inf)
            way = np.where(is_negative, face.margins, aim) - multipliers
            wrong = lengths == lengths.min()
            multipliers = np.maximum(multipliers + lengths.min() * way, 0.0) * ~wrong
        face.sub.step(face.x[0])
        face.pivot(wrong)
    return None


def _is_barely_outside(face: Face, wrong: Array) -> bool:
    return not face.is_curved and not face.sides[wrong].any() and face.is_rounding(wrong)


def _checked(face: Face, error: float) -> Optimum | None:
    return Optimum(face, error + EPS, face.is_only_minimiser()) if face.is_met() else None
