"""Splitting for any loss, by products and fast transforms alone."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.convex.splitting.admm import Admm
from lsqfront_server.engine.convex.splitting.blocks import DifferenceBlock
from lsqfront_server.engine.convex.splitting.form import Form
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import may_overflow
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System

WARM_RATIO = 30.0
"""From weights further off than this, a start is no better than none."""
TIGHT, FACTORED_UP_TO = 1e-6, 100_000
"""Below this tolerance, and up to so many unknowns, the interior point's factors are quicker."""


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

    @property
    def nbytes(self) -> int:
        return self.form.nbytes + sum(state.nbytes for state in self.states.values())


@dataclass(eq=False)
class _AtWeights(System):
    method: Splitting
    weights: Array

    @may_overflow
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        form, model, weights = self.method.form, self.method.model, self.weights
        tol = max(goal.tol, goal.first_order_tol)
        is_tight = tol < TIGHT and model.size <= FACTORED_UP_TO
        if is_tight and not goal.is_forced and budget.can_factor(model):
            raise Postponed("a factor reaches so tight a tolerance sooner")
        admm = self.method.states.pop(rhs, None)  # An interrupted state is of no use.
        if admm is not None and _is_near(admm.weights, weights):
            admm.reweigh(weights)
        else:
            del admm
            admm = Admm(form.basis, form.split(rhs, weights > 0), weights, goal.start, tol)
        patience = budget.iteration_limit(model)
        outcome = admm.run(tol, patience)
        if outcome.error <= tol:
            self.method.states[rhs] = admm
        x = form.basis.outward(outcome.best.x).astype(float)
        if admm.split.bounds is not None:
            np.clip(x, *admm.split.bounds, out=x)
        costs = outcome.best.costs.copy()
        measured = {b.term for b in admm.split.blocks if isinstance(b, DifferenceBlock)}
        for index in set(range(len(costs))) - measured:
            costs[index] = form.cost(index, x, rhs.terms[index])
        return Answer(
            x,
            outcome.error,
            costs,
            iterations=outcome.iterations,
            out_of_iterations=outcome.error > tol and outcome.iterations >= patience,
            is_first_order=True,
        )


def _is_near(one: Array, other: Array) -> bool:
    return bool(((one <= WARM_RATIO * other) & (other <= WARM_RATIO * one)).all())
