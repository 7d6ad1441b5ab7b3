"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by guessing which bounds hold.

The guess starts from the nearest weight already solved, and takes the way that suits the
operators: a ridge for dense ones, a quadratic penalty for those with a method of their own, and
projected conjugate gradients for the rest. Pivoting then corrects and proves it. Where that
stalls, the interior-point method takes over.
"""

from __future__ import annotations

import numpy as np

from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.bounds.box import Guess, Optimum, Stage
from lsqfront_server.engine.convex.bounds.dense_faces import fits_dense
from lsqfront_server.engine.convex.bounds.exact_fit import exact_fit
from lsqfront_server.engine.convex.bounds.faces import unbounded_face
from lsqfront_server.engine.convex.bounds.lexicographic import BoundedMethod
from lsqfront_server.engine.convex.bounds.penalty import follow_penalty
from lsqfront_server.engine.convex.bounds.pivoting import settle
from lsqfront_server.engine.convex.bounds.ridge_path import follow_ridge
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.solvers.contract import Goal

PATIENCE = 3
"""Pivots that gain little, as Júdice and Pires allow, before the interior point takes over."""
QUICK_ORDER = 1500
"""Up to this order, a few dozen dense factors take under a second."""
DENSE_ORDER = 5000
"""The order up to which they are the best way left."""
CROWDED = 20
"""With more entries than this in each column, a factor is likely to fill in."""
GLANCE = 20
"""If these steps of descent, and a hundredth of those allowed, meet no bound, none may hold."""
STEPS_BESIDE_A_FACTOR, STEPS_WITHOUT_A_FACTOR = 500, 10_000
"""Of projected CG: about the cost of pivoting on a sparse factor, and on one that fills in."""


class ActiveSet(BoundedMethod):
    def minimise(self, stage: Stage, goal: Goal) -> Optimum:
        found = _search(stage, goal)
        optimum = found if isinstance(found, Optimum) else settle(stage, found, goal, PATIENCE)
        if optimum is None:
            raise Unsuited("the set of active bounds did not settle")
        return optimum


def _search(stage: Stage, goal: Goal) -> Guess | Optimum:
    """Picks the way to the face. Some ways prove their own answer."""
    model, start = stage.model, goal.start
    if stage.is_structured and start is not None:
        return follow_penalty(stage, start, is_warm=True)
    if stage.is_structured:
        unbounded = unbounded_face(stage, goal)
        return unbounded.as_optimum() or follow_penalty(stage, unbounded.x, is_warm=False)
    if model.constraints:
        return Guess(np.zeros(model.size, np.int8) if start is None else stage.sides(start))
    is_dense = model.size <= SMALL or model.is_mostly_dense or any(t.is_dense for t in model.terms)
    has_ridge = is_dense and fits_dense(model, DENSE_ORDER)
    if not (is_dense and fits_dense(model, QUICK_ORDER)):
        is_crowded = sum(part.operator.entries for part in model.parts) > CROWDED * model.size
        fills_in = (is_crowded or model.has_high_fill_in) and not has_ridge
        worth = model.size if model.size <= DENSE_ORDER else STEPS_WITHOUT_A_FACTOR
        found = _descend(stage, goal, max(worth * fills_in, STEPS_BESIDE_A_FACTOR))
        if isinstance(found, Optimum) or not has_ridge:
            return found
    guess = follow_ridge(stage, start)
    assert guess.x is not None
    return exact_fit(stage, guess.x, goal.tol) or guess


def _descend(stage: Stage, goal: Goal, steps: int) -> Guess | Optimum:
    from lsqfront_server.engine.convex.bounds.projected_cg import ProjectedCG

    descent = ProjectedCG(stage, goal.start, steps)
    seems_free = not descent.run(1e-4, GLANCE + steps // 100) and not descent.guess.sides.any()
    if seems_free and (inside := unbounded_face(stage, goal).as_optimum()):
        return inside
    return descent.optimum(goal.tol) or descent.guess
