"""Bounds by a quadratic penalty: an identity term, which leaves the operators their structure.

A huge penalty holds the variables of a face. A growing one finds that face (Nocedal and Wright,
Numerical Optimization, 17.1): where pivoting would move the edge of an active region by one
variable a step, it shrinks the region by a factor. That proves nothing, and may not converge.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.bounds.box import Guess, Stage
from lsqfront_server.engine.convex.bounds.columns import Restriction, magnitudes
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

PINNING = 1e20
"""The penalty that pins a variable, over the largest weighted entry of the terms."""
GROWTH = 4.0
"""Faster growth overshoots the face, and slower takes more solves."""
MAX_STEPS = 40
"""By then the penalties have grown past PINNING."""
TIGHT = 1e-9
"""The penalty on a violation this small, relative to x, grows no further."""
FEASIBLE = 1e-13
"""A smaller relative violation is rounding."""
ROUGH_TOL = 1e-5
"""These solves only guess the face."""


def with_penalty(model: Model, penalties: Array) -> Model:
    return replace(
        model,
        terms=(*model.terms, WeightedOperator("bound penalty", Identity(model.size), penalties)),
    )


class Penalised(Restriction):
    """Holds the pinned variables by a huge penalty."""

    def solve(self, weights: Weights, goal: Goal, step: RightHandSide | None = None) -> Answer:
        if self.free.size == 0:
            return super().solve(weights, goal, step)
        pairs = zip(weights.values, self._whole.terms, strict=True)
        stiffest = sum(weight * magnitudes(term).stiffest for weight, term in pairs)
        rhs = self.rhs if step is None else replace(step, terms=(*step.terms, None))
        answer = self._chain.solve(Weights((*weights.values, PINNING * stiffest)), rhs, goal)
        if answer.x is not None:
            x = answer.x[self.free]
            held = self.widened(x, self.base if step is None else 0 * self.base)
            error = answer.error + 4 * self.model.relative_error(answer.x - held, held)
            answer.x, answer.error = x, error * norm(held) / (norm(x) or 1e-300)
        return answer

    def _pin(self, model: Model, rhs: RightHandSide, pinned: Array) -> None:
        self.model = with_penalty(model, pinned)
        self.rhs = replace(rhs, terms=(*rhs.terms, self.base))


def follow_penalty(stage: Stage, x: Array, is_warm: bool) -> Guess:
    """Each variable beyond a bound has a penalty, which grows while it stays beyond."""
    model, sides = stage.model, stage.sides(x)
    if not sides.any():
        return Guess(sides, x)
    units = np.empty(model.size)
    for block in model.blocks or (slice(None),):
        units[block] = norm(x[block]) / math.sqrt(x[block].size) or norm(x) or 1.0
    energy = stage.weights.array @ model.costs(RightHandSide((None,) * len(model.terms)), x)
    level = (float(energy) / model.size or 1.0) * (GROWTH**2 if is_warm else 1.0)
    penalties, first = level / units**2 * (sides != 0), 0.0
    weights, targets = Weights((*stage.weights.values, 1.0)), stage.clipped(x)
    chain = Chain(with_penalty(model, penalties))
    for _ in range(MAX_STEPS):
        stage.step("penalty", x)
        rhs = replace(stage.rhs, terms=(*stage.rhs.terms, targets))
        reweighted = chain.like(chain.model.with_row_weights(-1, penalties))
        answer = reweighted.solve(weights, rhs, Goal(ROUGH_TOL, x))
        if answer.x is None or answer.conflicts is not None:
            raise Unsuited(answer.message or "the constraints conflict")
        x, held, before = answer.x, np.flatnonzero(sides), sides
        multipliers = penalties[held] * units[held] * np.abs(x[held] - targets[held])
        targets = stage.clipped(x)
        violation = (x - targets) / units
        sides = (violation > FEASIBLE).view(np.int8) - (violation < -FEASIBLE).view(np.int8)
        beyond = np.flatnonzero(sides)
        violation = np.abs(violation[beyond])
        first = first or violation.max(initial=0.0)
        is_tight = violation.max(initial=0.0) <= 1e-2 * first
        if is_tight and np.count_nonzero(sides != before) <= 1e-4 * beyond.size:
            break
        # A new penalty gives the mean multiplier; a larger one would push its neighbours out.
        level *= GROWTH
        fresh = np.minimum(
            level, (multipliers.mean() if multipliers.any() else math.inf) / violation
        )
        grown = penalties[beyond] * np.where(violation > TIGHT, GROWTH, 1.0)
        penalties = np.zeros(model.size)
        penalties[beyond] = np.where(
            before[beyond] == sides[beyond], grown, fresh / units[beyond] ** 2
        )
    return Guess(sides, targets)
