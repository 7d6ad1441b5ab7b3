"""Bounds as springs: a weighted identity term, which leaves the operators their structure.

Stiff springs hold the variables of a face. Soft ones find that face: where pivoting would move
the edge of a pinned region by one variable a step, springs that stiffen step by step shrink it
by a factor. That proves nothing, and on stiff curves it may not settle.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.box import Guess, Round
from lsqfront_server.engine.convex.columns import Restriction, magnitudes
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

RIGID = 1e20
"""How much stiffer than the terms a spring is that pins a variable."""
GROWTH = 4.0
MAX_STEPS = 40
TIGHT = 1e-9
"""A spring stretched this little, relative to x, grows no stiffer."""
SLACK = 1e-13
ROUGH_TOL = 1e-5


def with_springs(model: Model, stiffness: Array) -> Model:
    return replace(
        model, terms=(*model.terms, WeightedOperator("springs", Identity(model.size), stiffness))
    )


class Springs(Restriction):
    """Holds the pinned variables by rigid springs."""

    def solve(self, weights: Weights, goal: Goal, step: RightHandSide | None = None) -> Answer:
        if self.free.size == 0:
            return super().solve(weights, goal, step)
        pairs = zip(weights.values, self._whole.terms, strict=True)
        stiffest = sum(weight * magnitudes(term).stiffest for weight, term in pairs)
        rhs = self.rhs if step is None else replace(step, terms=(*step.terms, None))
        answer = self._chain.solve(Weights((*weights.values, RIGID * stiffest)), rhs, goal)
        if answer.x is not None:
            x = answer.x[self.free]
            held = self.widened(x, self.base if step is None else 0 * self.base)
            error = answer.error + 4 * self.model.relative_error(answer.x - held, held)
            answer.x, answer.error = x, error * norm(held) / (norm(x) or 1e-300)
        return answer

    def _pin(self, model: Model, rhs: RightHandSide, pinned: Array) -> None:
        self.model = with_springs(model, pinned)
        self.rhs = replace(rhs, terms=(*rhs.terms, self.base))


def stiffen(round_: Round, x: Array, is_warm: bool) -> Guess:
    """Each variable beyond a bound has a spring, which grows stiffer while it stays beyond."""
    model, sides = round_.model, round_.sides(x)
    if not sides.any():
        return Guess(sides, x)
    units = np.empty(model.size)
    for block in model.blocks or (slice(None),):
        units[block] = norm(x[block]) / math.sqrt(x[block].size) or norm(x) or 1.0
    energy = round_.weights.array @ model.costs(RightHandSide((None,) * len(model.terms)), x)
    level = (float(energy) / model.size or 1.0) * (GROWTH**2 if is_warm else 1.0)
    springs, first = level / units**2 * (sides != 0), 0.0
    weights, anchors = Weights((*round_.weights.values, 1.0)), round_.clipped(x)
    for _ in range(MAX_STEPS):
        round_.step("penalty", x)
        rhs = replace(round_.rhs, terms=(*round_.rhs.terms, anchors))
        answer = Chain(with_springs(model, springs)).solve(weights, rhs, Goal(ROUGH_TOL, x))
        if answer.x is None or answer.conflicts is not None:
            raise Unsuited(answer.message or "the constraints conflict")
        x, held, before = answer.x, np.flatnonzero(sides), sides
        forces = springs[held] * units[held] * np.abs(x[held] - anchors[held])
        anchors = round_.clipped(x)
        stretch = (x - anchors) / units
        sides = (stretch > SLACK).view(np.int8) - (stretch < -SLACK).view(np.int8)
        beyond = np.flatnonzero(sides)
        stretch = np.abs(stretch[beyond])
        first = first or stretch.max(initial=0.0)
        is_tight = stretch.max(initial=0.0) <= 1e-2 * first
        if is_tight and np.count_nonzero(sides != before) <= 1e-4 * beyond.size:
            break
        # A new spring starts with the usual force, or it would fling its neighbours out.
        level *= GROWTH
        fresh = np.minimum(level, (forces.mean() if forces.any() else math.inf) / stretch)
        grown = springs[beyond] * np.where(stretch > TIGHT, GROWTH, 1.0)
        springs = np.zeros(model.size)
        springs[beyond] = np.where(
            before[beyond] == sides[beyond], grown, fresh / units[beyond] ** 2
        )
    return Guess(sides, anchors)
