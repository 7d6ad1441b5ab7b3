"""Minimises Σ λₖ‖Aₖx − bₖ‖² subject to Cx = d by conjugate gradients on the normal equations.

It needs only products with each Aₖ, and iterates in the null space of C by projection (Gould,
Hribar and Nocedal, SIAM Journal on Scientific Computing, 2001). The preconditioner M comes from the
operators' structure. An error can hide from the residual in any direction that M⁻¹H shrinks, so
before an answer is trusted a solve with a random right-hand side measures the smallest eigenvalue
of M⁻¹H. Where that solve fails x may not be unique, and the method declines. It also declines once
a factor would have been quicker.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.cg import (
    Map,
    PlainIteration,
    conjugate_gradients,
    probe_smallest,
)
from lsqfront_server.engine.linalg.feasible import Conflict, FeasibleSet, NormalEquations
from lsqfront_server.engine.linalg.nearby import Nearby
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import (
    error_within,
    gradient_sizes,
    may_overflow,
    products_of,
    spoils_multipliers,
)
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System
from lsqfront_server.engine.solvers.krylov.drafts import needs_draft
from lsqfront_server.engine.solvers.krylov.fourier import Fourier, grid_of
from lsqfront_server.engine.solvers.krylov.limits import leading_weights
from lsqfront_server.engine.solvers.krylov.preconditioning import Algebraic
from lsqfront_server.engine.solvers.null_space import reduced_at_infinity

OVERSHOOT = 0.2
"""A start that fails goes this far below the tolerance, which spares its neighbours."""
TINY = sys.float_info.min
"""A smaller product loses digits."""
PROBE_SPREAD = 12.0
"""A probe serves weights within this spread. Its bound is then about one digit too cautious."""
FAILURE_SPREAD = 1000.0
"""A failed probe is the costliest kind, so it is taken to speak for three decades."""


class ConjugateGradients(Method):
    sharing = Sharing.STARTS
    remembers = True

    @may_overflow
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        budget.require_room(model)
        self.terms = products_of(model)
        self.feasible = FeasibleSet(model)
        grid = grid_of(model)
        self.preconditioners = (
            Fourier(model, grid, self.terms) if grid else Algebraic(model, self.terms)
        )
        self.probes: dict[str, Nearby[float]] = defaultdict(Nearby)
        """The smallest eigenvalues found with each kind of preconditioner; 0 for a failure."""

    @may_overflow
    def at(self, weights: Weights) -> System:
        if reduced := reduced_at_infinity(ConjugateGradients, self.model, weights):
            return reduced
        first, _ = leading_weights(self.model, weights)  # It declines unless these fix x.
        if not first.any():
            raise Unsuited("no term has any weight")
        return _Iterated(self, first, budget.iteration_limit(self.model, weights))

    @property
    def nbytes(self) -> int:
        return budget.traced_bytes(self.model) + self.feasible.nbytes + self.preconditioners.nbytes


class _Iterated(System):
    def __init__(self, method: ConjugateGradients, weights: Array, limit: int) -> None:
        self._method, self._model, self._feasible = method, method.model, method.feasible
        self._unit = float(weights.max())
        self._weights = weights / self._unit
        self._used = [int(index) for index in np.flatnonzero(self._weights)]
        if len(self._used) < np.count_nonzero(weights):
            raise Unsuited("the weights are too far apart")
        rows = sum(self._method.terms[index].observed_rows for index in self._used)
        if rows + self._feasible.rows < self._model.size:
            raise Unsuited("there are fewer rows than unknowns, so x is not unique")
        self._equations = NormalEquations(method.terms, self._weights, method.feasible)
        self._limit = limit
        self._smallest = 0.0
        """A lower bound on the smallest eigenvalue of M⁻¹H, once M is chosen."""

    @may_overflow
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        start = np.zeros(self._model.size) if goal.start is None else goal.start
        try:
            moved = self._feasible.nearest(start, rhs)
        except Conflict as conflict:
            return Answer(np.zeros(start.size), math.inf, conflicts=conflict.rows)
        if moved is not start and self._model.relative_error(moved - start, start) > 100 * EPS:
            start = moved
        try:
            if not self._smallest:
                limit = self._choose_preconditioner(goal)
                if (known := self._known_smallest(limit)) is None and needs_draft(
                    self._model, limit
                ):
                    start = self._draft(start, rhs, goal.tol, limit)
                    current().check()
                self._smallest = self._probed(limit) if known is None else known
                if not self._smallest:
                    refusal = Postponed if limit < self._limit else Unsuited
                    raise refusal(f"x is not unique, or {limit} iterations are too few to find it")
        except LimitReached:
            return Answer(start, math.inf)
        smallest, limit = self._smallest, self._limit
        latest: list[Array] = []

        def residual(x: Array) -> Array:
            latest[:] = self._equations.gradient(x, rhs)
            return -self._feasible.project(latest[0])

        if self._feasible.is_point:
            residual(start)
            answer = Answer(start, self._feasible.error)
        else:
            iteration = self._iteration(residual)
            outcome = conjugate_gradients(iteration, start, goal.tol, smallest, limit, OVERSHOOT)
            # A start far larger than the answer can stall the iteration, as when x is zero.
            has_stalled = outcome.error > goal.tol and not current().limit
            if has_stalled and goal.start is not None and norm(start) > 2 * norm(outcome.x):
                return self.solve(rhs, replace(goal, start=None))
            error = max(outcome.error, self._rounding(outcome.x, rhs, *latest) / smallest)
            answer = Answer(outcome.x, error, iterations=outcome.iterations)
            answer.out_of_iterations = outcome.out_of_iterations
        gradient, costs = latest
        assert answer.x is not None
        for index in set(range(len(costs))) - set(self._used):
            costs[index] = self._method.terms[index].cost(answer.x, rhs.terms[index])
        answer.costs, answer.rank = costs, self._model.size  # A singular H was declined.
        if self._model.constraints:
            if goal.wants_multipliers(self._model) and answer.error <= goal.tol:
                gradient = self._balanced(gradient, goal.tol)
                if current().limit:  # The multipliers are part of the answer.
                    return Answer(answer.x, math.inf, costs)
                sizes = gradient_sizes(self._method.terms, self._weights, costs)
                if spoils_multipliers(400 * EPS * sizes.max(initial=0), gradient, sizes, goal.tol):
                    raise Unsuited("a stiff term's rounding would swamp the multipliers")
            answer.multipliers = self._feasible.multipliers(-self._unit * gradient)
        return answer

    def _balanced(self, gradient: Array, tol: float) -> Array:
        """The gradient at the minimiser itself, from that at x."""
        unbalanced, wanted = norm(self._feasible.project(gradient)), 10 * tol * norm(gradient)
        if unbalanced <= wanted or self._feasible.is_point:
            return gradient

        def after(step: Array) -> Array:
            return gradient + self._equations.gradient(step)[0]

        iteration = self._iteration(lambda step: -self._feasible.project(after(step)))
        start, reduction = np.zeros(gradient.size), wanted / unbalanced
        return after(
            conjugate_gradients(iteration, start, reduction, self._smallest, self._limit).x
        )

    def _iteration(self, residual: Map) -> PlainIteration:
        leakage = self._inverse.leakage if self._inverse.mismatch else None
        return PlainIteration(
            self._equations.product, self._precondition, residual, self._relative_size, leakage
        )

    def _precondition(self, residual: Array) -> Array:
        return self._feasible.project(self._inverse.apply(residual))

    def _choose_preconditioner(self, goal: Goal) -> int:
        """Returns the iterations that its probe may take."""
        is_sweep = not goal.polish
        trial = math.inf if goal.is_forced else budget.trial_iterations(self._model, is_sweep)
        if not trial:
            raise Postponed("a factor is quicker")
        self._inverse = inverse = self._method.preconditioners.at(self._weights)
        self._scales = np.sqrt(inverse.gain) if isinstance(inverse.gain, np.ndarray) else None
        return int(min(trial, self._limit, inverse.max_iterations))

    def _draft(self, start: Array, rhs: RightHandSide, tol: float, limit: int) -> Array:
        """Stops by its own Ritz values, which are too large if an eigenvalue is hidden."""
        iteration = self._iteration(lambda x: self._equations.residual(x, rhs))
        return conjugate_gradients(iteration, start, tol, 1.0, limit, OVERSHOOT).x

    def _known_smallest(self, limit: int) -> float | None:
        """What `_probed` would give, where the earlier probes tell.

        H and M are both linear in the weights, so the eigenvalue changes by at most their spread,
        and between two probes of two terms it is no less than at both.
        """
        if self._feasible.is_point:
            return 1.0
        probes = self._method.probes[self._inverse.kind].matches(self._weights, FAILURE_SPREAD)
        bounds = [probe.value / probe.spread for probe in probes if probe.spread <= PROBE_SPREAD]
        if len(self._used) == 2 and any(bounds):
            tilts = [(np.diff(probe.log_ratios)[0], probe.value) for probe in probes]
            sides = ([value for tilt, value in tilts if way * tilt >= 0] for way in (1, -1))
            bounds.append(min(max(side, default=0.0) for side in sides))
        if (bound := max(bounds, default=0.0) / self._inverse.slack) >= self._inverse.least:
            return bound
        has_alternative = limit < self._limit
        return 0.0 if has_alternative and probes and not probes[0].value else None

    def _probed(self, limit: int) -> float:
        """The smallest eigenvalue of M⁻¹H; 0 if it may be zero."""
        inverse, probes = self._inverse, self._method.probes[self._inverse.kind]
        noise = inverse.root(np.random.default_rng(0).standard_normal(self._model.size))
        noise = self._feasible.project(noise)
        smallest = probe_smallest(
            self._equations.product, self._precondition, noise, limit, inverse.risk
        )
        smallest = smallest if smallest >= inverse.least else 0.0
        probes.add(self._weights, smallest / inverse.slack)
        return smallest

    def _rounding(self, x: Array, rhs: RightHandSide, gradient: Array, costs: Array) -> float:
        """The relative size of M⁻¹ times the rounding error of the gradient, which x cannot see."""
        noise: float | Array = self._feasible.error * norm(gradient) / math.sqrt(x.size)
        has_underflowed = False
        for index in self._used:
            term, cost = self._method.terms[index], costs[index]
            is_in_range = 1e-280 < cost < 1e280
            misfit = math.sqrt(cost) if is_in_range else term.misfit_norm(x, rhs.terms[index])
            spread = np.sqrt(self._inverse.diagonals[index] / max(term.observed_rows, 1))
            gradient_size = self._weights[index] * misfit * spread
            has_underflowed |= misfit > 0 and np.max(gradient_size) < TINY
            noise = noise + 4 * EPS * gradient_size + TINY
        if not gradient.any() and not x.any():
            return math.inf if has_underflowed else 0.0
        change = np.broadcast_to(noise * self._inverse.gain, x.shape)
        return self._relative_size(change, x) + self._feasible.error

    def _relative_size(self, step: Array, x: Array) -> float:
        """Where columns differ in scale, (M⁻¹H)⁻¹ may turn any step towards the weakest."""
        if self._scales is None:
            return self._model.relative_error(step, x)
        return error_within(self._model, norm(step / self._scales), x, self._scales)
