"""Minimises Σ λ‖Ax − b‖² subject to Cx = d and bounds, by guessing which bounds hold.

The guess comes from the nearest weight already solved, or from the answer without bounds, and
projected conjugate gradients improve it where there are no constraints. Pivoting then corrects and
proves it. That is quick when it works; when it stalls, the interior-point method takes over.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lsqfront.ops import Identity, Matrix
from lsqfront_server.engine.bounded.columns import is_explicit
from lsqfront_server.engine.bounded.descent import descend
from lsqfront_server.engine.bounded.faces import Face, Guess, Round
from lsqfront_server.engine.bounded.pivoting import Optimum, settle
from lsqfront_server.engine.bounded.rounds import BoundedMethod
from lsqfront_server.engine.method import Goal, Unsuited
from lsqfront_server.engine.planner import SMALL

PATIENCE = 3
STEPS_BESIDE_A_FACTOR = 500
STEPS_WITHOUT_A_FACTOR = 10_000


class ActiveSet(BoundedMethod):
    def minimise(self, round_: Round, goal: Goal) -> Optimum:
        model, start = round_.model, goal.start
        unpinned = np.zeros(model.size, np.int8)
        if model.constraints or model.size <= SMALL:
            guess = Guess(unpinned if start is None else round_.sides(start))
        else:
            is_plain = all(isinstance(term.operator, Matrix | Identity) for term in model.terms)
            if start is None and not is_plain:  # Structure makes the unbounded answer cheap.
                start = Face(round_, unpinned, replace(goal, tol=1e-3, polish=False)).x
            can_factor = all(map(is_explicit, model.terms))
            steps = STEPS_BESIDE_A_FACTOR if can_factor else STEPS_WITHOUT_A_FACTOR
            start = np.zeros(model.size) if start is None else start
            guess = descend(round_, start, max(1e-3 * goal.tol, 1e-15), steps)
        optimum = settle(round_, guess, goal, PATIENCE)
        if optimum is None:
            raise Unsuited("the set of active bounds did not settle")
        return optimum
