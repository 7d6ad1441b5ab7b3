"""Minimises Σ λ loss(Ax − b) under any limits, by the interior point on the losses' epigraphs."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import LimitReached
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import row_kernels
from lsqfront_server.engine.convex.face import STALLED_FLOOR
from lsqfront_server.engine.convex.infeasibility import Infeasible
from lsqfront_server.engine.convex.losses.certificate import Objective
from lsqfront_server.engine.convex.losses.epigraph import Epigraph
from lsqfront_server.engine.convex.losses.finish import Point, polished, proved_by, refined
from lsqfront_server.engine.convex.losses.path import LossPath
from lsqfront_server.engine.convex.method import remembered
from lsqfront_server.engine.convex.newton.choice import Factors
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess, Subproblem
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System

REWEIGHTINGS = 2
"""Least-squares solves for a start. Each learns how large the losses' residuals are."""
NEARLY = 1e-7
"""Residuals this far below x suggest that the data can be fitted exactly."""
WARM_PATIENCE, FINAL_PATIENCE = 2, 1
"""Pivots that gain little, before a path and after one."""
POLISH_GAP, GAP_RATIO, LAST_GAP = 1e-7, 0.03, 1e-15
"""Shares of the cost: where exact zeros can be told, the fall between two checks, and the end."""


class LossInteriorPoint(Method):
    """`conflicts` gives an answer that says which constraints conflict, if some do."""

    def __init__(self, model: Model, conflicts: Callable[[RightHandSide], Answer | None]) -> None:
        super().__init__(model)
        self.epigraph, self.conflicts = Epigraph(model), conflicts
        self.factors = Factors(self.epigraph.program)
        self.starts = remembered(self.epigraph.program)

    def at(self, weights: Weights) -> System:
        return _Solver(self, weights)

    @property
    def nbytes(self) -> int:
        return self.epigraph.program.nbytes + self.factors.nbytes + self.starts.nbytes


class _Solver(System):
    def __init__(self, method: LossInteriorPoint, weights: Weights) -> None:
        self._method, self._weights = method, weights
        self._epigraph, self._program = method.epigraph, method.epigraph.program

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        self._rhs, self._tol, self._is_feasible = rhs, goal.tol, False
        self._best: tuple[Objective, Point] | None = None
        data = self._epigraph.subproblem(rhs)
        iterates = data.iterates
        with np.errstate(all="ignore"):
            try:
                for newton in self._method.factors:
                    with suppress(Unsuited):
                        if self._search(data, newton):
                            break
                else:
                    self._require_feasible()
            except Infeasible as proof:
                return proof.answer
            except LimitReached:
                if iterates and not (self._best and self._best[1].error < 1):
                    return Answer(self._restored(iterates[0], 0.0, None), math.inf)
            if self._best is None:
                raise Unsuited("no factor fits, or none can take a first step")
            return self._answer(*self._best)

    def _search(self, data: Subproblem, newton: Newton) -> bool:
        factors, starts, weights = self._method.factors, self._method.starts, self._weights
        if (start := starts.nearest(weights.values)) and self._best is None:
            unit = start.y[-1]
            objective = self._objective(data, unit)
            guess = Guess(start.x, start.y[:-1], start.sides)
            variance = objective.sub.variance
            if self._passes(objective, polished(objective, newton, guess, variance, WARM_PATIENCE)):
                return True
        objective, x = self._first(data, newton)
        size = max(np.abs(x).max(), objective.sub.data_size)
        if objective.cost(objective.residuals(self._program.product(x))) <= objective.cost_at(
            NEARLY * size
        ):
            guess = Guess.blank(self._program)
            for term in objective.losses:
                guess.sides[term.limits] = 1
            if self._passes(
                objective, polished(objective, newton, guess, objective.sub.variance, 0)
            ):
                return True
        path, next_gap = LossPath(objective, newton, x), self._tol / 2
        if self._is_polyhedral(objective):
            next_gap = POLISH_GAP
        floor = objective.cost_at(NEARLY * size)
        for is_in_doubt in path.steps(factors.sturdier):
            if is_in_doubt:
                self._require_feasible()
            gap = path.gap / max(path.cost(), min(floor, path.first_gap * 1e-6))
            if gap <= next_gap and path.remaining < 1e-6:
                if self._finish(objective, path):
                    return True
                if (next_gap := min(GAP_RATIO * gap, self._tol / 2)) < LAST_GAP:
                    return False
        return path.remaining < 1 and self._finish(objective, path)

    def _finish(self, objective: Objective, path: LossPath) -> bool:
        guess, newton = path.guess(), path.newton
        point = polished(objective, newton, guess, path.variance, FINAL_PATIENCE)
        if point.is_stalled and (other := self._method.factors.sturdier(newton)) is not newton:
            point = polished(objective, other, guess, path.variance, FINAL_PATIENCE)
        if self._passes(objective, point):
            return True
        if path.gap > self._tol * path.cost():
            return False
        newton.factor(path.variance, objective.sub)
        dual = refined(objective, newton, guess)
        return self._passes(objective, proved_by(objective, point, dual)) or self._passes(
            objective, dual
        )

    def _passes(self, objective: Objective, point: Point) -> bool:
        if self._best is None or point.error < self._best[1].error:
            self._best = objective, point
        return point.error <= self._tol

    def _is_polyhedral(self, objective: Objective) -> bool:
        has_balls = self._epigraph.model.has_norm_limits
        return not has_balls and all(term.is_piecewise for term in objective.losses)

    def _objective(self, data: Subproblem, unit: float) -> Objective:
        sub, losses = self._epigraph.weighted(data, self._weights.array, unit)
        return Objective(replace(sub, iterates=data.iterates), losses)

    def _first(self, data: Subproblem, newton: Newton) -> tuple[Objective, Array]:
        """A start, and the objective in a unit in which its terms have variances about 1."""
        objective = self._objective(data, 1.0)
        sub, x = objective.sub, np.zeros(self._program.size)
        size = max(sub.data_size, np.abs(sub.target[0]).max()) or 1.0
        lengths = [np.full(term.weights.size, size) for term in objective.losses]
        for done in range(REWEIGHTINGS + 1):
            variance = sub.variance.copy()
            for term, own in zip(objective.losses, lengths, strict=True):
                share = own.size if term.loss.kind == "max" else 1
                typical = max(dot(term.prices, own) / term.prices.sum(), 1e-8 * size)
                variance[term.rows] = term.by_row(share * typical / term.prices + term.series)
            used = variance[(variance > 0) & (variance < math.inf)]
            middle = np.log2([used.min(initial=1e300), used.max(initial=1e-300)]).mean()
            unit = 2.0 ** -round(max(middle, -1000))
            if done == REWEIGHTINGS:
                break
            sub.step(x)
            newton.factor(variance * unit, sub)
            x = newton.solve(0 * x, np.where(variance < math.inf, sub.target[0], 0.0))[0]
            residuals = objective.residuals(self._program.product(x))
            lengths = [term.lengths(residuals) for term in objective.losses]
        return self._objective(data, unit), x

    def _require_feasible(self) -> None:
        if not self._is_feasible and (answer := self._method.conflicts(self._rhs)):
            raise Infeasible(answer)
        self._is_feasible = True

    def _answer(self, objective: Objective, point: Point) -> Answer:
        epigraph, sub = self._epigraph, objective.sub
        if point.sides is not None and point.error <= self._tol and self._is_polyhedral(objective):
            start = Guess(point.x[0], np.append(point.y, sub.weight_unit), point.sides)
            self._method.starts.add(self._weights.values, start)
        noise = self._noise(objective, point)
        residuals = np.where(np.abs(point.residuals) > noise, point.residuals, 0.0)
        x = self._restored(point.x[0], noise, point.sides)
        least, y = self._weights.array, point.share * point.y
        for term in objective.losses:
            least[term.number] *= min(term.overprice(y), 1.0) if term.kinks is None else 1.0
        return Answer(
            x,
            point.error,
            epigraph.costs(residuals),
            epigraph.multipliers(y * sub.weight_unit),
            least_weights=least if point.share else None,  # An exact fit has no multipliers.
        )

    def _noise(self, objective: Objective, point: Point) -> float:
        """Below this, entries of x and residuals become zero, provided that no cost feels it."""
        x, sizes = point.x[0], np.abs(point.residuals)
        noise = STALLED_FLOOR * max(np.abs(x).max(), objective.sub.data_size)
        lost = sizes * (sizes <= noise) + self._program.magnitudes(x * (np.abs(x) <= noise))
        is_felt = objective.cost(sizes + lost) > (1 + self._tol / 10) * objective.cost(sizes)
        return 0.0 if is_felt and point.share else float(noise)

    def _restored(self, scaled: Array, noise: float, sides: Array | None) -> Array:
        program = self._program
        sides = np.zeros(0, np.int8) if sides is None else sides[program.bound_numbers]
        bounds = program.bounded, *program.bound_values
        return np.asarray(row_kernels.restored(scaled, program.scales, noise, bounds, sides, noise))
