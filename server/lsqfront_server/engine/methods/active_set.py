"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by guessing which bounds hold.

The guess comes from the nearest weight already solved. Where there are no constraints, and faces
have no fast method of their own, projected conjugate gradients improve it. Pivoting then corrects
and proves it. That is quick when it works; when it stalls, the interior-point method takes over.
"""

from __future__ import annotations

import numpy as np

from lsqfront_server.engine.bounded.box import Guess, Round, Route
from lsqfront_server.engine.bounded.columns import is_explicit
from lsqfront_server.engine.bounded.descent import descend
from lsqfront_server.engine.bounded.pivoting import Optimum, settle
from lsqfront_server.engine.bounded.rounds import BoundedMethod
from lsqfront_server.engine.method import Goal, Unsuited
from lsqfront_server.engine.planner import SMALL

PATIENCE = 3
STEPS_BESIDE_A_FACTOR = 500
STEPS_WITHOUT_A_FACTOR = 10_000


class ActiveSet(BoundedMethod):
    def minimise(self, round_: Round, goal: Goal) -> Optimum:
        optimum = settle(round_, _guess(round_, goal), goal, PATIENCE)
        if optimum is None:
            raise Unsuited("the set of active bounds did not settle")
        return optimum


def _guess(round_: Round, goal: Goal) -> Guess:
    model, start, route = round_.model, goal.start, round_.route()
    unpinned = np.zeros(model.size, np.int8)
    if model.constraints or model.size <= SMALL or route is Route.SPRINGS:
        return Guess(unpinned if start is None else round_.sides(start), route=route)
    can_factor = all(map(is_explicit, model.terms))
    steps = STEPS_BESIDE_A_FACTOR if can_factor else STEPS_WITHOUT_A_FACTOR
    start = np.zeros(model.size) if start is None else start
    return descend(round_, start, max(1e-3 * goal.tol, 1e-15), steps)
