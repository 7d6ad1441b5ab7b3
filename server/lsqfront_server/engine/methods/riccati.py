"""Minimises weighted costs on the states and inputs of sₜ₊₁ = A sₜ + B uₜ, from a given start.

Weights multiply squared norms. Riccati steps eliminate everything between a few knots, which
include the times of the targets. What is left is a banded system, so the work is linear in the
number of targets, and for a time-invariant problem logarithmic in the time between them. Every
piece is tied at both ends, which keeps unstable dynamics accurate. x is filled in only if wanted.
"""

from __future__ import annotations

import math

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import Outputs
from lsqfront_server.engine.dynamics.doubling import Doubling
from lsqfront_server.engine.dynamics.knots import KnotSystem
from lsqfront_server.engine.dynamics.pieces import Pieces
from lsqfront_server.engine.dynamics.precision import definite_inverse, wide
from lsqfront_server.engine.dynamics.reach import Reach
from lsqfront_server.engine.dynamics.refinement import Refined, refine
from lsqfront_server.engine.dynamics.stepwise import Stepwise
from lsqfront_server.engine.dynamics.structure import Structure
from lsqfront_server.engine.method import Answer, Goal, Method, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets
from lsqfront_server.engine.weights import Weights

MAX_SIDE_WORK = 20_000_000
"""Work that takes a solve for each row is declined beyond this many rows times unknowns."""
TARGETS_NAMED = 8


class Riccati(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.structure = Structure(model)
        self._reach = Reach(self.structure.dynamics)
        self._independent: dict[bytes, Array] = {}
        self._doubling: tuple[Array, Doubling] | None = None

    def at(self, weights: Weights) -> System:
        return Steering(self, weights)

    def pieces(self, weights: Array, targets: Targets) -> Pieces:
        if not self.structure.is_uniform(targets):
            return Stepwise(self.structure, weights, targets)
        # The weights of targets change no piece, so a sweep over one reuses them all.
        running = weights[[cost.term for cost in self.structure.running]]
        latest = self._doubling
        if latest is None or not np.array_equal(latest[0], running):
            self._doubling = latest = running, Doubling(self.structure, weights)
        return latest[1]

    def dependent(self, exact: Array) -> Array:
        """Of the rows marked as exact, those that follow from the others."""
        if (key := exact.tobytes()) not in self._independent:
            self._independent[key] = self._reach.independent(self.structure.rows[exact])
        return np.flatnonzero(exact)[~self._independent[key]]


class Steering(System):
    """The first tier of weights that prices the inputs settles x. One tier of targets may precede
    it: those are held exactly, at the nearest values that can be reached together.
    """

    def __init__(self, method: Riccati, weights: Weights) -> None:
        self._method = method
        self._structure = structure = method.structure
        terms = len(method.model.terms)
        tiers = [np.append(tier, 0.0) for tier in weights.tiers()] + [np.eye(terms + 1)[terms]]
        running = [cost.term for cost in structure.running]
        main = next(index for index, tier in enumerate(tiers) if tier[running].any())
        if main > 1:
            raise Unsuited("two tiers of targets come before any cost on the inputs")
        self._unit = tiers[main][running].max()
        self._weights = wide(tiers[main]) / self._unit
        self._is_weightless = not weights.array[tiers[main][:terms] > 0].any()

        owners = np.minimum(structure.owners, terms)
        on_rows = np.where(structure.is_constraint, 0, structure.row_weights)
        self._priority = on_rows * tiers[0][owners] * main
        soft = on_rows * self._weights[owners]
        exact = structure.is_constraint | (self._priority > 0)
        self._dependent = method.dependent(exact)
        self._active = exact | (soft > 0)
        self._active[self._dependent] = False
        self._slack = np.divide(1, soft, out=np.zeros_like(soft), where=soft > 0)

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        if goal.needs_x and 8 * self._method.model.size > self._method.model.memory_bytes:
            raise Unsuited("x would not fit in memory")
        # An unstable state may overflow, which the error estimate reports.
        with np.errstate(all="ignore"):
            return self._solve(targets, goal)

    def freedom(self, term: int) -> float | None:
        structure, model = self._structure, self._method.model
        owned = structure.owners[self._active] == term
        if not owned.any() or not self._weights[term]:
            return None
        system = self._system(Targets((None,) * len(model.terms), (None,) * len(model.constraints)))
        if owned.sum() * system.size > MAX_SIDE_WORK:
            return None
        observed = np.count_nonzero(model.terms[term].weigh(np.ones(model.terms[term].rows)))
        return float(observed - owned.sum() + system.unexplained(np.flatnonzero(owned)).sum())

    def _system(self, targets: Targets) -> KnotSystem:
        pieces = self._method.pieces(self._weights, targets)
        rows, slack = self._structure.rows[self._active], self._slack[self._active]
        return KnotSystem(pieces, rows, slack, self._method.model.memory_bytes)

    def _solve(self, targets: Targets, goal: Goal) -> Answer:
        structure, active = self._structure, self._active
        system = self._system(targets)
        start, values = structure.side(targets, structure.start_part), structure.values(targets)
        shifts, blur = np.zeros_like(values), 0.0
        refined = refine(system, system.side(start, values[active]))
        gaps = self._gaps(system, refined, values)
        if gaps.any() and self._priority.any():
            shifts, blur = self._compromise(system, gaps)
            refined = refine(system, system.side(start, (values + shifts)[active]))
            if self._gaps(system, refined, values + shifts).any():
                raise Unsuited("it found no compromise between the targets")
        elif gaps.any():
            return self._infeasible(system, refined, gaps)

        z = np.zeros_like(values)
        z[active] = system.multipliers(refined.vector)
        reached = (structure.rows.C * system.states(refined.vector, structure.rows)).sum(axis=1)
        # A soft row's multiplier gives its miss without cancellation.
        misses = np.where(active, shifts + self._slack * z, reached - values)
        misses[self._dependent] = shifts[self._dependent]
        costs = self._costs(targets, refined, values, misses)
        answer = Answer(None, refined.error + blur, costs, iterations=refined.rounds)
        if goal.needs_x and math.isfinite(refined.error):
            answer.x = system.pieces.fill(system.path(refined.vector))
            answer.multipliers = self._multipliers(system, refined, z)
        return answer

    def _costs(self, targets: Targets, refined: Refined, values: Array, misses: Array) -> Array:
        structure, terms = self._structure, self._method.model.terms
        costs = np.bincount([cost.term for cost in structure.running], refined.running_costs)[:-1]
        for index, places in structure.places.items():
            if index < len(terms):
                misfit = misses[places] + (values[places] - structure.side(targets, index))
                costs[index] = misfit @ terms[index].weigh(misfit)
        return costs

    def _multipliers(
        self, system: KnotSystem, refined: Refined, z: Array
    ) -> tuple[Array | None, ...]:
        structure, model = self._structure, self._method.model
        path = system.path(refined.vector)

        def of(index: int) -> Array:
            if index == structure.dynamics_part:
                return system.pieces.costates(path)
            is_start = index == structure.start_part
            return path[0, : structure.layout.states] if is_start else z[structure.places[index]]

        unit = 0.0 if self._is_weightless else self._unit
        return tuple(
            (unit * of(index)).astype(float) if part.reports_multipliers else None
            for index, part in enumerate(model.constraints, len(model.terms))
        )

    def _gaps(self, system: KnotSystem, refined: Refined, values: Array) -> Array:
        """How far each dependent row is from its value; 0 where rounding explains it."""
        rows, aims = self._structure.rows[self._dependent], values[self._dependent]
        parts = rows.C * system.states(refined.vector, rows)
        start = system.path(refined.vector)[0, rows.C.shape[1] :]
        doubt = system.states(refined.doubt, rows) + 8 * EPS * np.abs(start)
        allowed = (64 * EPS * np.abs(parts) + 4 * np.abs(rows.C) * doubt).sum(axis=1)
        gaps = aims - parts.sum(axis=1)
        return np.where(np.abs(gaps) > allowed, gaps, 0)

    def _compromise(self, system: KnotSystem, gaps: Array) -> tuple[Array, float]:
        """The least shifts that make the first tier's values reachable, and their error."""
        structure, dependent = self._structure, self._dependent
        if len(self._method.dependent(structure.is_constraint)):
            raise Unsuited("both the constraints and the first tier have dependent rows")
        if len(dependent) * max(system.size, len(dependent) ** 2) > MAX_SIDE_WORK:
            raise Unsuited("too many targets of the first tier depend on others")
        relations = wide(np.zeros((len(dependent), len(structure.rows))))
        for relation, row in zip(relations, dependent, strict=True):
            relation[self._active] = system.combination(structure.rows[row[None]], np.ones(1))
            relation[row] = -1
        if (
            structure.is_constraint.any()
            and np.abs(relations[:, structure.is_constraint]).max() > EPS
        ):
            raise Unsuited("the first tier's targets conflict with constraints")
        give = np.divide(relations, self._priority, out=0 * relations, where=self._priority > 0)
        stiffness, blur = definite_inverse(relations @ give.T, "the first tier is ill-conditioned")
        return give.T @ (stiffness @ gaps), blur

    def _infeasible(self, system: KnotSystem, refined: Refined, gaps: Array) -> Answer:
        """Names the rows that miss, with those that they depend on."""
        structure, model = self._structure, self._method.model
        if not np.isfinite(refined.vector).all():
            raise Unsuited("the states overflow")
        missed = self._dependent[gaps != 0]
        peaks = np.abs(structure.rows.C).max(axis=1)
        # Unrelated factors keep the dependencies of two rows from cancelling.
        factors = np.random.default_rng(0).uniform(1, 2, len(missed))
        factors /= np.where(peaks[missed] > 0, peaks[missed], 1)
        guilty = np.zeros(len(structure.rows), bool)
        involved = system.combination(structure.rows[missed], factors)
        guilty[self._active] = np.abs(involved) * peaks[self._active] > 1e-12
        guilty[missed] = True
        conflicts, names = [], []
        for index, part in enumerate(model.constraints, len(model.terms)):
            places = structure.places.get(index, np.zeros(0, int))
            conflicts.append(np.flatnonzero(guilty[places]))
            if isinstance(part.operator, Outputs) and part.operator.times is not None:
                entries = np.unique(conflicts[-1] // part.operator.C.shape[-2])
                times = part.operator.times
                names += [f"{part.name}[{i}] at time {times[i]}" for i in entries]
        more = f" and {len(names) - TARGETS_NAMED} more" if len(names) > TARGETS_NAMED else ""
        message = (
            f"No inputs lead from the start through {', '.join(names[:TARGETS_NAMED])}{more}; "
            "move these targets, or make them soft with exact=False."
        )
        return Answer(None, math.inf, conflicts=tuple(conflicts), message=message)
