"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by guessing which bounds hold.

The guess starts from the nearest weight already solved, and takes the way that suits the
operators: a ridge for dense ones, springs for those with a method of their own, and projected
conjugate gradients for the rest. Pivoting then corrects and proves it. That is quick when it
works; when it stalls, the interior-point method takes over.
"""

from __future__ import annotations

import numpy as np

from lsqfront_server.engine.bounded.box import Guess, Optimum, Round
from lsqfront_server.engine.bounded.columns import is_explicit
from lsqfront_server.engine.bounded.corners import exact_corner
from lsqfront_server.engine.bounded.dense_faces import fits_dense
from lsqfront_server.engine.bounded.faces import Face
from lsqfront_server.engine.bounded.pivoting import settle
from lsqfront_server.engine.bounded.ridge import follow_ridge
from lsqfront_server.engine.bounded.rounds import BoundedMethod
from lsqfront_server.engine.bounded.springs import stiffen
from lsqfront_server.engine.method import Goal, Unsuited
from lsqfront_server.engine.planner import SMALL

PATIENCE = 3
QUICK_ORDER = 1500
"""Up to this order, a few dozen dense factors take under a second."""
MAX_ORDER = 5000
GLANCE = 20
"""If this many steps of descent meet no bound, the problem may have no active ones."""
STEPS_BESIDE_A_FACTOR = 500
STEPS_WITHOUT_A_FACTOR = 10_000


class ActiveSet(BoundedMethod):
    def minimise(self, round_: Round, goal: Goal) -> Optimum:
        found = _search(round_, goal)
        optimum = found if isinstance(found, Optimum) else settle(round_, found, goal, PATIENCE)
        if optimum is None:
            raise Unsuited("the set of active bounds did not settle")
        return optimum


def _search(round_: Round, goal: Goal) -> Guess | Optimum:
    model, start = round_.model, goal.start
    if round_.is_structured:
        return stiffen(round_, start)
    is_dense = model.size <= SMALL or model.is_mostly_dense or any(t.is_dense for t in model.terms)
    if model.constraints:
        if fits_dense(model, MAX_ORDER if is_dense else SMALL):
            return follow_ridge(round_, start)
        return Guess(np.zeros(model.size, np.int8) if start is None else round_.sides(start))
    if not (is_dense and fits_dense(model, QUICK_ORDER)):
        found = _descend(round_, goal)
        if isinstance(found, Optimum) or not fits_dense(
            model, MAX_ORDER if is_dense else QUICK_ORDER
        ):
            return found
    found = follow_ridge(round_, start)
    assert found.x is not None
    return exact_corner(round_, found.x, goal.tol) or found


def _descend(round_: Round, goal: Goal) -> Guess | Optimum:
    from lsqfront_server.engine.bounded.descent import Descent

    can_factor = all(map(is_explicit, round_.model.terms))
    steps = STEPS_BESIDE_A_FACTOR if can_factor else STEPS_WITHOUT_A_FACTOR
    descent = Descent(round_, goal.start, steps)
    seems_free = not descent.run(1e-4, GLANCE) and not descent.guess.sides.any()
    if seems_free and (inside := Face(round_, descent.guess.sides, goal).as_optimum()):
        return inside
    return descent.optimum(goal.tol) or descent.guess
