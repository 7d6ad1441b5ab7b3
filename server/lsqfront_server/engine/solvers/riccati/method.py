"""Minimises weighted costs on the states and inputs of sₜ₊₁ = A sₜ + B uₜ, from a given start.

Weights multiply squared norms. Riccati steps eliminate everything between a few knots, which
include the times of the targets. What is left is a banded system, so the work is linear in the
number of targets, and for a time-invariant problem logarithmic in the time between them. Every
piece is tied at both ends, which keeps unstable dynamics accurate. x is filled in only if wanted.
For the recursion and its duality with filtering see Anderson and Moore, Optimal Filtering, 1979.

Where nearly every step would be a knot, as in any problem that varies in time, the Kalman filter of
`filtering` is tried first, being 4 to 30 times quicker. It does not pivot, so it leaves exact
targets that are dependent or close together to the system of `knots`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.riccati.dependent import DependentConstraints
from lsqfront_server.engine.solvers.riccati.doubling import Doubling
from lsqfront_server.engine.solvers.riccati.knots import KnotSystem
from lsqfront_server.engine.solvers.riccati.pieces import Pieces
from lsqfront_server.engine.solvers.riccati.precision import wide
from lsqfront_server.engine.solvers.riccati.reachability import Reachability
from lsqfront_server.engine.solvers.riccati.refinement import refine
from lsqfront_server.engine.solvers.riccati.stepwise import Stepwise
from lsqfront_server.engine.solvers.riccati.structure import Structure
from lsqfront_server.engine.solvers.tagged import TaggedMethod

FILTER_FROM = 1000
"""Knots times states, or states squared, from which the filter repays loading it."""
STEPS_PER_KNOT = 6
STEPS_PER_LEVEL = 150
"""How far the filter gets in the time that a knot takes, and a doubling of the pieces."""
STEP_SECONDS, FILL_SECONDS = 2e-8, 5e-8
"""Measured: for a pair of states in a step of the filter, and for filling in an entry of x."""


class Riccati(TaggedMethod):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.structure = Structure(self.cores)
        self._independent: dict[bytes, Array] = {}
        self._doubling: tuple[Array, Doubling] | None = None

    def cores_at(self, weights: Weights) -> System:
        return LinearQuadratic(self, weights)

    def pieces(self, weights: Array, rhs: RightHandSide) -> Pieces:
        if not self.structure.is_uniform(rhs):
            return Stepwise(self.structure, weights, rhs)
        # The weights of targets change no piece, so a sweep over one reuses them all.
        running = weights[[cost.term for cost in self.structure.running]]
        latest = self._doubling
        if latest is None or not np.array_equal(latest[0], running):
            self._doubling = latest = running, Doubling(self.structure, weights)
        return latest[1]

    def suits_filter(self, rhs: RightHandSide) -> bool:
        steps, states = self.structure.layout.steps, self.structure.layout.states
        knots = self._knots(rhs)
        is_quicker = steps <= STEPS_PER_KNOT * knots + STEPS_PER_LEVEL * steps.bit_length()
        return is_quicker and max(knots, 2 * states) * states >= FILTER_FROM

    def seconds(self, rhs: RightHandSide, needs_x: bool) -> float:
        layout = self.structure.layout
        steps = min(layout.steps, STEPS_PER_KNOT * self._knots(rhs))
        return STEP_SECONDS * steps * layout.states**2 + FILL_SECONDS * needs_x * self.cores.size

    def _knots(self, rhs: RightHandSide) -> int:
        is_uniform = self.structure.is_uniform(rhs)
        return self._fewest_knots if is_uniform else self.structure.layout.steps

    @cached_property
    def _fewest_knots(self) -> int:
        stops = np.sort(np.append([0, self.structure.layout.steps], self.structure.rows.times))
        return int(np.bitwise_count(np.diff(stops)).sum())

    def dependent(self, exact: Array) -> Array:
        """Of the rows marked as exact, those that follow from the others."""
        if (key := exact.tobytes()) not in self._independent:
            reachability = Reachability(self.structure.dynamics)
            self._independent[key] = reachability.independent(self.structure.rows[exact])
        return np.flatnonzero(exact)[~self._independent[key]]


class LinearQuadratic(System):
    """The first lexicographic level with a cost on the inputs settles x.

    One level of targets may precede it: those are held exactly, at the nearest values that can be
    reached together.
    """

    def __init__(self, method: Riccati, weights: Weights) -> None:
        self._method = method
        self._structure = structure = method.structure
        terms = len(method.cores.terms)
        levels = [np.append(level, 0.0) for level in weights.lexicographic_levels()]
        levels.append(np.eye(terms + 1)[terms])  # ‖x‖² comes last.
        running = [cost.term for cost in structure.running]
        main = next(index for index, level in enumerate(levels) if level[running].any())
        if main > 1:
            raise Unsuited("two levels of targets come before any cost on the inputs")
        self._unit = levels[main][running].max()
        self._weights = wide(levels[main]) / self._unit
        self._is_weightless = not weights.array[levels[main][:terms] > 0].any()

        owners = np.minimum(structure.owners, terms)
        on_rows = np.where(structure.is_constraint, 0, structure.row_weights)
        self._priority = on_rows * levels[0][owners] * main
        soft = on_rows * self._weights[owners]
        self._exact = structure.is_constraint | (self._priority > 0)
        self._used = self._exact | (soft > 0)
        self._slack = np.divide(1, soft, out=np.zeros_like(soft), where=soft > 0)

    @cached_property
    def _dependent(self) -> Array:
        return self._method.dependent(self._exact)

    @cached_property
    def _active(self) -> Array:
        """Marks the rows that enter the system at the knots."""
        active = self._used.copy()
        active[self._dependent] = False
        return np.asarray(active)

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        if goal.needs_x:
            require_fit(8 * self._method.cores.size, self._method.cores.memory_bytes, "x")
        current().require_time(self._method.seconds(rhs, goal.needs_x))
        # An unstable state may overflow, which the error estimate reports.
        with np.errstate(all="ignore"):
            if self._method.suits_filter(rhs):
                with suppress(Unsuited):
                    return self._by_filter(rhs, goal)
            return self._at_knots(rhs, goal)

    def residual_dof(self, term: int) -> float | None:
        structure, model = self._structure, self._method.cores
        owned = structure.owners[self._active] == term
        if not owned.any() or not self._weights[term]:
            return None
        system = self._system(
            RightHandSide((None,) * len(model.terms), (None,) * len(model.constraints))
        )
        if not system.affords(owned.sum()):
            return None
        observed = np.count_nonzero(model.terms[term].weight_diagonal())
        return float(observed - owned.sum() + system.unexplained(np.flatnonzero(owned)).sum())

    def _system(self, rhs: RightHandSide) -> KnotSystem:
        pieces = self._method.pieces(self._weights, rhs)
        rows, slack = self._structure.rows[self._active], self._slack[self._active]
        return KnotSystem(pieces, rows, slack, self._method.cores.memory_bytes)

    def _by_filter(self, rhs: RightHandSide, goal: Goal) -> Answer:
        from lsqfront_server.engine.solvers.riccati.filtering import by_filter

        structure, slack = self._structure, np.where(self._used, self._slack, math.inf)
        found = by_filter(structure, self._weights.astype(float), slack, rhs, goal)
        (states, inputs, costates, _), values = found.unknowns, structure.values(rhs)
        misses, unused = self._slack * found.z, structure.rows[~self._used]
        misses[~self._used] = (unused.C * states[unused.times]).sum(axis=1) - values[~self._used]
        running = structure.running_costs(rhs, states, inputs)
        costs = self._costs(rhs, running, values, misses)
        multipliers = self._multipliers(costates[0], costates[1:].ravel, found.z)
        return Answer(found.x, found.error, costs, multipliers, iterations=found.refinements)

    def _at_knots(self, rhs: RightHandSide, goal: Goal) -> Answer:
        structure, active = self._structure, self._active
        system = self._system(rhs)
        start, values = structure.side(rhs, structure.start_part), structure.values(rhs)
        shifts, inversion_error = np.zeros_like(values), 0.0
        refined = refine(system, system.side(start, values[active]))
        dependent = DependentConstraints(structure, system, active, self._dependent)
        gaps, tolerated = dependent.gaps(refined, values)
        if gaps.any() and not self._priority.any():
            return dependent.infeasible(gaps)
        if gaps.any():
            shifts, inversion_error = dependent.compromise(gaps, self._priority)
            refined = refine(system, system.side(start, (values + shifts)[active]))
            gaps, tolerated = dependent.gaps(refined, values + shifts)
            if gaps.any():
                raise Unsuited("it found no compromise between the targets")

        z = np.zeros_like(values)
        z[active] = system.multipliers(refined.vector)
        reached = (structure.rows.C * system.states(refined.vector, structure.rows)).sum(axis=1)
        # A soft row's multiplier gives its miss without cancellation.
        misses = np.where(active, shifts + self._slack * z, reached - values)
        misses[self._dependent] = shifts[self._dependent]
        costs = self._costs(rhs, refined.trace.running_costs, values, misses)
        answer = Answer(
            None, refined.error + inversion_error + tolerated, costs, iterations=refined.refinements
        )
        if goal.needs_x and math.isfinite(refined.error):
            answer.x = refined.trace.fill()
            path = system.path(refined.vector)
            first = path[0, : structure.layout.states]
            answer.multipliers = self._multipliers(first, lambda: system.pieces.costates(path), z)
        return answer

    def _costs(self, rhs: RightHandSide, running: Array, values: Array, misses: Array) -> Array:
        structure, terms = self._structure, self._method.cores.terms
        owners = [cost.term for cost in structure.running]
        costs = np.bincount(owners, running)[:-1]  # The last is ‖x‖².
        for index, places in structure.places.items():
            if index < len(terms):
                misfit = misses[places] + (values[places] - structure.side(rhs, index))
                costs[index] = misfit @ terms[index].weigh(misfit)
        return costs

    def _multipliers(
        self, first_costate: Array, costates: Callable[[], Array], z: Array
    ) -> tuple[Array | None, ...]:
        structure, model = self._structure, self._method.cores

        def of(index: int) -> Array:
            if index == structure.dynamics_part:
                return costates()
            return first_costate if index == structure.start_part else z[structure.places[index]]

        unit = 0.0 if self._is_weightless else float(self._unit)
        return tuple(
            (unit * of(index)).astype(float) if part.reports_multipliers else None
            for index, part in enumerate(model.constraints, len(model.terms))
        )
