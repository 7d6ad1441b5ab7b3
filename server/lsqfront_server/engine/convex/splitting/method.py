"""Minimises Σ λₖ lossₖ(Aₖx − bₖ) under any constraints, by products and fast transforms alone.

Each loss and constraint gets its own copy z of its rows, and ADMM brings the copies to agree
(Boyd and others, Distributed Optimization and Statistical Learning, 2011). On total variation
that is the split Bregman method (Goldstein and Osher, 2009), with a cosine transform as its solve.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.convex.splitting.admm import Admm
from lsqfront_server.engine.convex.splitting.blocks import DifferenceBlock
from lsqfront_server.engine.convex.splitting.form import Form
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.planning.planner import Case
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import may_overflow
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System

WARM_RATIO = 30.0
"""From weights further off than this, a start is no better than none."""
TIGHT, FACTORED_UP_TO = 1e-6, 100_000
"""Below this tolerance, and up to so many unknowns, the interior point's factors are quicker."""
TRIAL = 3000
"""At that size, so many steps take about as long as the interior point."""


class Splitting(Method):
    sharing = Sharing.PATH
    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if not model.has_losses:
            raise Unsuited("every cost is squared")
        vectors = 5 * model.size + sum(part.rows for part in model.parts)
        require_fit(budget.traced_bytes(model) + 8 * vectors, model.memory_bytes, "its vectors")
        self.form = Form(model)
        self.states: WeakKeyDictionary[RightHandSide, Admm] = WeakKeyDictionary()
        """Where each right-hand side's latest solve ended."""

    def at(self, weights: Weights) -> System:
        if weights.is_limit:
            raise Unsuited("it takes only finite weights")
        if not any(
            w and t.loss and t.rows for w, t in zip(weights.values, self.model.terms, strict=True)
        ):
            raise Unsuited("no term with a loss has any weight")
        return _AtWeights(self, weights.array)

    @cached_property
    def can_be_factored(self) -> bool:
        model = self.model
        return model.size <= FACTORED_UP_TO and not Case(model, False).is_beyond_factors

    @property
    def nbytes(self) -> int:
        return self.form.nbytes + sum(state.nbytes for state in self.states.values())


@dataclass(eq=False)
class _AtWeights(System):
    method: Splitting
    weights: Array

    @may_overflow
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        form, model = self.method.form, self.method.model
        tol, patience = max(goal.tol, goal.first_order_tol), budget.iteration_limit(model)
        may_hand_over = not goal.is_forced and self.method.can_be_factored
        if may_hand_over and tol < TIGHT:
            raise Postponed("a factor reaches so tight a tolerance sooner")
        admm = self._prepared(rhs, goal.start, tol)
        outcome = admm.run(tol, min(TRIAL, patience) if may_hand_over else patience)
        if is_solved := outcome.error <= tol:
            self.method.states[rhs] = admm
        x, split = form.basis.outward(outcome.best.x).astype(float, copy=False), admm.split
        costs, measured = outcome.best.costs, set()
        if split.bounds is None:
            measured = {block.term for block in split.blocks if isinstance(block, DifferenceBlock)}
        else:
            np.clip(x, *split.bounds, out=x)  # They may have been rounded.
        for index in set(range(costs.size)) - measured:
            costs[index] = form.cost(index, x, rhs.terms[index])
        return Answer(
            x,
            outcome.error,
            costs,
            form.multipliers(split) if is_solved else (),
            iterations=outcome.iterations,
            out_of_iterations=not (is_solved or may_hand_over) and outcome.iterations >= patience,
            is_first_order=True,
        )

    def _prepared(self, rhs: RightHandSide, start: Array | None, tol: float) -> Admm:
        form, weights = self.method.form, self.weights
        admm = self.method.states.pop(rhs, None)  # Only a solve that succeeds puts it back.
        if admm is not None and _is_near(admm.weights, weights):
            admm.reweigh(weights)
            return admm
        del admm  # Two need not fit at once.
        return Admm(form.basis, form.split(rhs, weights > 0), weights, start, tol)


def _is_near(one: Array, other: Array) -> bool:
    return bool(((one <= WARM_RATIO * other) & (other <= WARM_RATIO * one)).all())
