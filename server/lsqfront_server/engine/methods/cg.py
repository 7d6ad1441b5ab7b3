"""Minimises Σ λₖ‖Aₖx − bₖ‖² subject to Cx = d by conjugate gradients on the normal equations.

It needs only products with each Aₖ, and iterates in the null space of C. The preconditioner M
comes from the operators' structure. An error can hide from the residual in any direction that
M⁻¹H shrinks, so before an answer is trusted a solve with a random right-hand side measures the
smallest eigenvalue of M⁻¹H. Where that fails x may not be unique, and the method declines.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.linalg.cg import PlainIteration, conjugate_gradients, probe_smallest
from lsqfront_server.engine.linalg.feasible import Conflict, FeasibleSet
from lsqfront_server.engine.linalg.flattened import Flattened, flat_directions
from lsqfront_server.engine.linalg.fourier import Fourier, grid_of
from lsqfront_server.engine.linalg.preconditioning import Algebraic
from lsqfront_server.engine.linalg.products import (
    Products,
    error_within,
    iteration_limit,
    require_room,
    traced_bytes,
    worth_of_a_factor,
)
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets, norm
from lsqfront_server.engine.weights import Weights

PROBE_REACH = 12.0
"""A probe serves weights whose ratios are within this factor of its own."""
OVERSHOOT = 0.2
"""A start that fails goes this far below the tolerance, which spares its neighbours."""


class ConjugateGradients(Method):
    sharing = Sharing.STARTS

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require_room(model)
        self.terms = [Products(part) for part in model.terms]
        self.feasible = FeasibleSet(model)
        grid = grid_of(model)
        self.preconditioners = Fourier(grid, self.terms) if grid else Algebraic(model, self.terms)
        self.probes: dict[str, list[tuple[Array, float]]] = {}
        """For each kind of preconditioner: weights, and the smallest eigenvalue found there."""

    def at(self, weights: Weights) -> System:
        tiers = weights.tiers()
        if not tiers:
            raise Unsuited("no term has any weight")
        if math.inf in weights.values:
            index = weights.values.index(math.inf)
            flat = flat_directions(self.terms[index])
            if flat is not None:
                return Flattened(ConjugateGradients, self.model, weights, index, flat)
        if weights.is_limit and self.feasible.rows and math.inf in weights.values:
            raise Unsuited("it cannot find the multipliers at an infinite weight")
        # Where the first tier alone fixes x, the later ones have no say.
        limit = min(iteration_limit(self.model, weights.is_limit), worth_of_a_factor(self.model))
        return _Iterated(self, tiers[0], limit)

    def gram_product(self, term: int, x: Array) -> Array:
        return self.terms[term].add_gradient(None, 1.0, x, None, False)[0]

    @property
    def nbytes(self) -> int:
        return traced_bytes(self.model) + self.feasible.nbytes + self.preconditioners.nbytes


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
        self._inverse = method.preconditioners.at(self._weights)
        self._means = np.array([np.mean(diagonal) for diagonal in self._inverse.diagonals])
        gain = self._inverse.gain
        self._scales = np.sqrt(gain) if isinstance(gain, np.ndarray) else None
        self._limit = min(limit, self._inverse.patience)

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        start = np.zeros(self._model.size) if goal.start is None else goal.start
        try:
            moved = self._feasible.nearest(start, targets)
        except Conflict as conflict:
            return Answer(np.zeros(start.size), math.inf, conflicts=conflict.rows)
        if moved is not start and self._model.relative_error(moved - start, start) > 100 * EPS:
            start = moved
        smallest = self._smallest
        if not smallest:
            raise Unsuited(f"x is not unique, or {self._limit} iterations are too few to find it")
        latest: list[Array] = []
        magnified = np.max(self._inverse.gain) * np.max(self._weights * self._means) / smallest
        is_rough = bool(1e4 * EPS * magnified < goal.tol)

        def residual(x: Array) -> Array:
            latest[:] = self._gradient(x, targets, is_rough)
            return -self._feasible.project(latest[0])

        if self._feasible.is_point:
            residual(start)
            answer = Answer(start, self._feasible.error)
        else:
            iteration = PlainIteration(
                self._product, self._precondition, residual, self._relative_size
            )
            outcome = conjugate_gradients(
                iteration, start, goal.tol, smallest, self._limit, OVERSHOOT
            )
            # A start far larger than the answer can stall the iteration, as when x is zero.
            if (
                outcome.error > goal.tol
                and goal.start is not None
                and norm(start) > 2 * norm(outcome.x)
            ):
                return self.solve(targets, replace(goal, start=None))
            error = max(outcome.error, self._rounding(outcome.x, *latest) / smallest)
            answer = Answer(outcome.x, error, iterations=outcome.iterations)
            answer.out_of_iterations = outcome.out_of_iterations
        gradient, costs = latest
        assert answer.x is not None
        for index in set(range(len(costs))) - set(self._used):
            part = self._model.terms[index]
            misfit = part.misfit(answer.x, targets.terms[index])
            costs[index] = misfit @ part.weigh(misfit)
        answer.costs = costs
        if self._model.constraints:
            answer.multipliers = self._feasible.multipliers(-self._unit * gradient)
        return answer

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        size = norm(gradient) or 1.0
        step = self._precondition(self._feasible.project(gradient / size)) * (size / self._unit)
        if not self._model.constraints:
            return step, ()
        return step, self._feasible.multipliers(gradient - self._unit * self._gradient(step)[0])

    def _gradient(
        self, x: Array, targets: Targets | None = None, is_rough: bool = False
    ) -> tuple[Array, Array]:
        """Half the gradient of the weighted cost, and the cost of each term in use."""
        total, costs = None, np.zeros(len(self._weights))
        for index in self._used:
            term, target = self._method.terms[index], targets.terms[index] if targets else None
            total, costs[index] = term.add_gradient(
                total, self._weights[index], x, target, is_rough
            )
        assert total is not None
        return total, costs

    def _product(self, x: Array) -> Array:
        return self._feasible.project(self._gradient(x)[0])

    def _precondition(self, residual: Array) -> Array:
        return self._feasible.project(self._inverse.apply(residual))

    @cached_property
    def _smallest(self) -> float:
        """The smallest eigenvalue of M⁻¹H, from probes here or nearby; 0 if it may be zero."""
        if self._feasible.is_point:
            return 1.0
        probes = self._method.probes.setdefault(self._inverse.kind, [])
        smallest = _bound_from(probes, self._weights)
        if smallest < self._inverse.least:
            noise = self._inverse.root(np.random.default_rng(0).standard_normal(self._model.size))
            noise = self._feasible.project(noise)
            smallest = probe_smallest(self._product, self._precondition, noise, self._limit)
            if smallest < self._inverse.least:
                return 0.0
            probes.append((self._weights, smallest))
        return smallest

    def _rounding(self, x: Array, gradient: Array, costs: Array) -> float:
        """The relative size of M⁻¹ times the rounding error of the gradient, which x cannot see."""
        if not gradient.any() and not x.any():
            return 0.0
        noise: float | Array = self._feasible.error * norm(gradient) / math.sqrt(x.size)
        for index in self._used:
            misfit = math.sqrt(costs[index] / max(self._method.terms[index].observed_rows, 1))
            spread = np.sqrt(self._inverse.diagonals[index])
            noise = noise + 4 * EPS * self._weights[index] * misfit * spread
        change = np.full(x.size, noise * self._inverse.gain)
        return self._relative_size(change, x) + self._feasible.error

    def _relative_size(self, step: Array, x: Array) -> float:
        """Where columns differ in scale, (M⁻¹H)⁻¹ may turn any step towards the weakest."""
        if self._scales is None:
            return self._model.relative_error(step, x)
        return error_within(self._model, norm(step / self._scales), x, self._scales)


def _bound_from(probes: list[tuple[Array, float]], weights: Array) -> float:
    """A lower bound on the smallest eigenvalue of M⁻¹H; 0 if no probe is near these weights.

    H and M are both linear in the weights. So the eigenvalue changes by no more than the spread
    of the weights' ratios, and between two probes on a line it is no less than at both.
    """
    used = weights > 0
    shifts, values = [], []
    for other, smallest in probes:
        if ((other > 0) == used).all():
            shift = np.log(other[used] / weights[used])
            shifts.append(shift - shift[0])
            values.append(smallest)
    spreads = [float(np.ptp(shift)) for shift in shifts]
    if min(spreads, default=math.inf) > math.log(PROBE_REACH):
        return 0.0
    bounds = [value * math.exp(-spread) for value, spread in zip(values, spreads, strict=True)]
    for axis in np.eye(used.sum()):
        line = axis - axis[0]
        sides = [0.0, 0.0]
        for shift, value in zip(shifts, values, strict=True):
            step = shift @ line / (line @ line or 1.0)
            if np.allclose(shift, step * line, rtol=0, atol=1e-9):
                sides[int(step > 0)] = max(sides[int(step > 0)], value)
        bounds.append(min(sides))
    return max(bounds)
