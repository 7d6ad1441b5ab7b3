"""From a guess to a proved face, by block principal pivoting (Júdice and Pires, 1994).

Each step frees the variables whose multipliers are negative and pins those that cross a bound.
A face is proved when its minimiser is within the bounds and strictly complementary. A multiplier
lost in noise proves nothing, so such variables are freed too: if x stays put, they were harmless,
and if it moves at no cost, the minimiser is not unique.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.convex.bounds.box import Guess, Optimum, Stage
from lsqfront_server.engine.convex.bounds.faces import Face
from lsqfront_server.engine.solvers.contract import Goal


def settle(stage: Stage, guess: Guess, goal: Goal, patience: int) -> Optimum | None:
    """The optimum, or None after more than `patience` steps that make little progress."""
    sides, goal = guess.sides, goal if guess.x is None else replace(goal, start=guess.x)
    fewest, seen = math.inf, set()
    while True:
        face = Face(stage, sides, goal)
        if face.conflicts is not None:
            return None
        stage.iterates["pivoting"] = face.x
        seen.add(sides.tobytes())
        is_tied = _is_tied(face, guess.x)
        is_blunt = face.has_moved_targets or not face.is_strictly_complementary
        if is_blunt and not face.wrong.any() and (is_tied or not face.outside().any()):
            face.sharpen()
        wrong, outside = face.wrong, face.outside()
        if not wrong.any() and not outside.any():
            return _confirmed(face, goal, len(seen))
        if not wrong.any() and is_tied:
            return Optimum(
                face.x, face.error, face.strictly_active, face.multipliers, False, len(seen)
            )

        changing = wrong | outside
        count = int(np.count_nonzero(changing))
        patience -= count > 0.8 * fewest
        if patience < 0:
            return None
        fewest = min(fewest, count)
        proposed = np.where(outside, stage.sides(face.x), sides * ~wrong)
        if proposed.tobytes() in seen:  # One change at a time, in a fixed order, cannot cycle.
            proposed = np.where(np.arange(sides.size) == changing.argmax(), proposed, sides)
        stage.step("pivoting", face.x)
        sides, goal = proposed, replace(goal, start=stage.clipped(face.x))


def _is_tied(face: Face, near: Array | None) -> bool:
    """Whether the face's least-norm point is outside, but as good as a point that is inside."""
    if near is None or not face.outside().any():
        return False
    is_far = face.stage.model.relative_error(near - face.x, near) > 1e-5
    return is_far and face.stage.is_flat(face.x, near)


def _confirmed(face: Face, goal: Goal, faces: int) -> Optimum:
    """The optimum, from a face that is within the bounds and has no negative multiplier."""
    stage, model = face.stage, face.stage.model
    x = stage.clipped(face.x)
    error = face.error + 4 * model.relative_error(x - face.x, x)
    found = Optimum(x, error, face.strictly_active, face.multipliers, True, faces)
    if face.is_strictly_complementary:
        return found
    relaxed = Face(stage, face.sides * face.strictly_active, replace(goal, start=x))
    if relaxed.conflicts is not None:
        return replace(found, error=math.inf)
    if relaxed.has_moved_targets:
        relaxed.sharpen()
    error = max(error, relaxed.error)
    distance = 2 * model.relative_error(relaxed.x - x, x)
    if distance <= goal.tol / 2 or not stage.is_flat(relaxed.x, x):
        return replace(found, error=error + distance)
    if relaxed.outside().any():
        return replace(found, x=relaxed.x, error=error, is_least_norm=False)
    return replace(found, x=stage.clipped(relaxed.x), error=error)
