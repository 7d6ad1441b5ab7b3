"""Minimises λ‖Dx − c‖² + Σₖ λₖ Σᵢ wₖᵢ(xᵢ − bₖᵢ)² for grid differences D, by multigrid inside CG.

The terms on single cells merge into one mass and target for each cell, so the normal equations
are (diag(mass) + DᵀD) x = mass · target + Dᵀc. Cells that a constraint pins, or that a limit
settles before D has a say, get an infinite mass. Terms that come after D only choose the
constant in x. A few further constraints may involve any cells.
"""

from __future__ import annotations

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences, Identity
from lsqfront_server.engine.linalg.cg import EigenvalueMemory
from lsqfront_server.engine.linalg.multigrid.field import Equation, Field, Sums, merged, overlaid
from lsqfront_server.engine.linalg.multigrid.layout import GridLayout
from lsqfront_server.engine.linalg.multigrid.reading import (
    GridConstraints,
    acts_on_single_cells,
    field_of,
)
from lsqfront_server.engine.linalg.multigrid.solver import GridSolver
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

BYTES_PER_CELL = 200
MULTIPLIER_SLACK = 1e3
"""Multipliers may be this many times less accurate than x."""


class Multigrid(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.smooth, differences = _find_differences(model)
        self.layout = GridLayout(differences.grid, differences.diagonals)
        self.constraints = GridConstraints(model, self.layout)
        self.sharing = Sharing.NONE if self.layout.is_thin else Sharing.STARTS
        self.solver = GridSolver(self.layout)
        self.eigenvalues = EigenvalueMemory()
        self._fields: WeakKeyDictionary[Targets, dict[int, Field]] = WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        return _GridSystem(self, weights)

    def gram_product(self, term: int, x: Array) -> Array:
        if term == self.smooth:
            return self.layout.flatten(self.layout.bends(self.layout.spread(x)))
        part = self.model.terms[term]
        if isinstance(part.operator, Identity):
            return part.weigh(x)
        return super().gram_product(term, x)

    @property
    def nbytes(self) -> int:
        fields = 8 * self.model.size * sum(map(len, self._fields.values()))
        return self.solver.nbytes + self.constraints.nbytes + fields

    def field(self, term: int, targets: Targets) -> Field:
        fields = self._fields.setdefault(targets, {})
        if term not in fields:
            fields[term] = field_of(self.model.terms[term], targets.terms[term], self.layout)
        return fields[term]


class _GridSystem(System):
    def __init__(self, method: Multigrid, weights: Weights) -> None:
        self._method, self._weights = method, weights

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        posed = self._posed(targets)
        answer = self._solved(posed, targets, goal)
        stricter = self._strictness(answer, targets)
        if answer.error <= goal.tol < stricter * answer.error:
            tol = max(0.9 * goal.tol / stricter, 100 * EPS)
            closer = self._solved(posed, targets, replace(goal, tol=tol, start=answer.x))
            closer.iterations += answer.iterations
            answer = closer if closer.error < answer.error else answer
            stricter = self._strictness(answer, targets)
        answer.error *= stricter
        return answer

    def _posed(self, targets: Targets) -> Equation | Array | float:
        """The equation, or x itself where that is a weighted mean of the data."""
        method = self._method
        tiers = iter(self._weights.tiers())
        pins, has_rows = method.constraints.pins(targets), bool(method.constraints.rows.size)
        for tier in tiers:
            field, weight = self._merged(tier, targets)
            if tier[method.smooth]:
                scale = min(weight / float(tier[method.smooth]), 1e300)
                break
            if field is not None:
                pins = (field if pins is None else overlaid(pins, field, 1.0)).support()
        else:
            return 0.0 if pins is None else pins.target

        if pins is None and field is None:
            later = (self._merged(tier, targets)[0] for tier in tiers)
            field = next(filter(None, later), None) or self._towards_zero()
        elif pins is not None and pins.weights.all():
            return pins.target
        elif pins is not None and field is not None:
            field, scale = overlaid(pins, field, scale), 1.0
        elif pins is not None:
            field, scale = pins, 1e300
        assert field is not None
        source = self._source(targets)
        if source is None and not has_rows and (scale == 0 or field.peak == 0):
            return field.mean
        return Equation(field, scale, source)

    def _merged(self, tier: Array, targets: Targets) -> tuple[Field | None, float]:
        """The tier's terms on single cells as one field, and the weight of that field."""
        terms = [int(term) for term in np.flatnonzero(tier) if term != self._method.smooth]
        pairs = [(self._method.field(term, targets), float(tier[term])) for term in terms]
        pairs = [(field, weight) for field, weight in pairs if field.total > 0]
        return merged(pairs) if pairs else (None, 0.0)

    def _towards_zero(self) -> Field:
        return field_of(Part("norm", Identity(self._method.model.size)), None, self._method.layout)

    def _source(self, targets: Targets) -> Array | None:
        """Dᵀc, unless that is zero."""
        method = self._method
        slopes = targets.terms[method.smooth]
        source = None if slopes is None else method.model.terms[method.smooth].pull_back(slopes)
        return method.layout.spread(source) if source is not None and source.any() else None

    def _solved(self, posed: Equation | Array | float, targets: Targets, goal: Goal) -> Answer:
        method, layout, constraints = self._method, self._method.layout, self._method.constraints
        forces, sums = np.zeros(0), None
        if not isinstance(posed, Equation):
            if constraints.rows.size:
                raise Unsuited("no cell is left for the differences to move")
            x = layout.flatten(np.full(layout.shape, posed))
            return self._constrained(Answer(x, 64 * EPS), targets, forces)
        smallest = method.eigenvalues.recall(self._weights.values) or _assumed_eigenvalue(layout)
        if constraints.rows.size:
            rows = constraints.rows, constraints.sides(targets)
            outcome, forces = method.solver.solve_bordered(
                posed, rows, goal.start, goal.tol, smallest
            )
        else:
            outcome, sums = method.solver.solve(posed, goal.start, goal.tol, smallest)
        if outcome.iterations and outcome.error <= goal.tol:
            method.eigenvalues.record(self._weights.values, outcome.smallest)
        answer = Answer(
            outcome.x,
            outcome.error,
            iterations=outcome.iterations,
            out_of_iterations=outcome.out_of_iterations,
        )
        if sums is not None and not method.model.constraints:
            answer.costs = self._costs(sums, posed.field, targets, outcome.x)
        return self._constrained(answer, targets, forces)

    def _constrained(self, answer: Answer, targets: Targets, forces: Array) -> Answer:
        """Makes the pins exact, and adds the multipliers, which have no limit at infinite λ."""
        method, weights = self._method, self._weights.array
        if method.model.constraints and answer.x is not None:
            answer.x = method.constraints.with_pins(answer.x, targets)
            if (stiffness := weights[method.smooth]) < math.inf:
                finite = np.where(np.isinf(weights), 0.0, weights)
                gradient, answer.costs = method.model.descent(finite, targets, answer.x)
                answer.multipliers = method.constraints.multipliers(gradient, stiffness * forces)
        return answer

    def _strictness(self, answer: Answer, targets: Targets) -> float:
        """How much smaller the error of all x must be, for the blocks and multipliers."""
        method, model, weights = self._method, self._method.model, self._weights.values
        if answer.x is None or not (model.blocks or model.constraints):
            return 1.0
        size = norm(answer.x)
        blocks = [norm(answer.x[block]) for block in model.blocks if block.stop > block.start]
        factor = size / max(min(blocks, default=size), EPS * size) if size else 1.0
        if answer.multipliers and size:
            # A multiplier is λ times differences of x, which a heavy λ leaves tiny beside x.
            pull = sum(
                weight * method.field(term, targets).total / model.size
                for term, weight in enumerate(weights)
                if term != method.smooth and weight
            )
            force = method.constraints.typical_force(answer.multipliers)
            held = max(pull, force * math.sqrt(model.size) / size) if pull else math.inf
            factor = max(factor, weights[method.smooth] / held / MULTIPLIER_SLACK)
        return factor

    def _costs(self, sums: Sums, field: Field, targets: Targets, x: Array) -> Array:
        """Takes what it can from the sums of the last residual."""
        method = self._method
        costs = np.zeros(len(targets.terms))
        for index, (term, target) in enumerate(zip(method.model.terms, targets.terms, strict=True)):
            is_plain, is_identity = target is None, isinstance(term.operator, Identity)
            if index == method.smooth and is_plain:
                costs[index] = sums.roughness
            elif is_identity and is_plain and term.row_weights is None:
                costs[index] = sums.size
            elif is_identity and method.field(index, targets) is field:
                costs[index] = sums.fit
            else:
                misfit = term.misfit(x, target)
                costs[index] = np.einsum("i,i", misfit, term.weigh(misfit))
        return costs


def _assumed_eigenvalue(layout: GridLayout) -> float:
    """The smallest eigenvalue of the preconditioned operator, until CG measures less.

    The cycle only imitates diagonals, to within a factor of 3. A long grid gets the same margin,
    because a few smooth modes carry its error, and the cycle's step gauges those less surely.
    """
    *_, second, longest = sorted(layout.shape)
    return 0.4 / (3 if layout.diagonals else 1) / (3 if longest > 50 * second else 1)


def _find_differences(model: Model) -> tuple[int, GridDifferences]:
    """The one term that joins cells, if the model has the form that this method solves."""
    others = [k for k, term in enumerate(model.terms) if not acts_on_single_cells(term)]
    term = model.terms[others[0]] if len(others) == 1 else None
    if term is None or not isinstance(term.operator, GridDifferences):
        raise Unsuited("it needs one term of grid differences, and the rest on single cells")
    if term.row_weights is not None:
        raise Unsuited("the differences have row weights")
    if not 1 <= sum(side > 1 for side in term.operator.grid) <= 3:
        raise Unsuited("it needs a grid of one to three dimensions")
    if BYTES_PER_CELL * model.size > model.memory_bytes:
        raise Unsuited("its work arrays would not fit in memory")
    return others[0], term.operator
