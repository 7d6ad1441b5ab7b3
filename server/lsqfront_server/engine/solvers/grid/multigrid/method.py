"""Minimises λ Σ r(Dx − c)² + Σₖ λₖ Σ wₖ(x − bₖ)² for grid differences D, by multigrid inside CG.

The terms on single cells merge into one mass and target for each cell, so the normal equations
are (diag(mass) + DᵀRD) x = mass · target + DᵀRc: a screened Poisson equation (Trottenberg,
Oosterlee and Schüller, Multigrid, 2001). Cells that a constraint pins, or that a limit settles
before D has a say, get an infinite mass. Terms that come after D only choose the constant in x.
A few further constraints may involve any cells.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import GridDifferences, Identity
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.cg import EigenvalueMemory, Outcome
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Sharing, System
from lsqfront_server.engine.solvers.grid.multigrid.constraints import GridConstraints
from lsqfront_server.engine.solvers.grid.multigrid.equation import (
    Equation,
    Field,
    Sums,
    field_of,
    merged,
    overlaid,
)
from lsqfront_server.engine.solvers.grid.multigrid.layout import GridLayout
from lsqfront_server.engine.solvers.grid.multigrid.solver import Found, GridSolver, Solve
from lsqfront_server.engine.solvers.grid.multigrid.weighted import WeightedEquation, WeightedGrid
from lsqfront_server.engine.solvers.null_space import reduced_at_infinity
from lsqfront_server.engine.solvers.tagged import TaggedMethod

BYTES_PER_CELL, BYTES_PER_EDGE = 200, 80
"""The peak of the work arrays, and what row weights on the differences add."""
MULTIPLIER_SLACK = 10
"""Each constraint's multipliers are within this many times `tol`, wherever x's error lies."""


class Multigrid(TaggedMethod):
    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        model = self.cores
        self.smooth, differences = _find_differences(model)
        self.layout = GridLayout(differences)
        self.constraints = GridConstraints(model, self.layout)
        term = model.terms[self.smooth]
        heaviest = 1.0 if term.row_weights is None else float(term.row_weights.max())
        self.unit = self.layout.unit * heaviest
        """The weight of the strongest edge. The solvers' Laplacian is DᵀWD divided by it."""
        self.weighted = None
        if term.row_weights is not None:
            if self.constraints.rows.size or not 1e-200 < self.unit < 1e200:
                raise Unsuited("row weights need a moderate size, and constraints on single cells")
            needed = BYTES_PER_CELL * model.size + BYTES_PER_EDGE * term.rows
            require_fit(needed, model.memory_bytes, "its hierarchy")
            self.weighted = WeightedGrid(term, self.layout, self.unit)
        is_direct = self.layout.is_thin and self.weighted is None
        self.sharing = Sharing.NONE if is_direct else Sharing.STARTS
        self.solver = GridSolver(self.layout)
        self.eigenvalues = EigenvalueMemory()
        self._fields: WeakKeyDictionary[RightHandSide, dict[int, Field]] = WeakKeyDictionary()

    def cores_at(self, weights: Weights) -> System:
        edges = self.cores.terms[self.smooth].row_weights
        is_flat = weights.values[self.smooth] == math.inf and not self.cores.constraints
        if is_flat and edges is not None and not edges.all():  # Each piece has its own level.
            from lsqfront_server.engine.solvers.krylov.cg import ConjugateGradients

            if reduced := reduced_at_infinity(ConjugateGradients, self.cores, weights):
                return reduced
        return _GridSystem(self, weights)

    def gram_product(self, term: int, x: Array) -> Array:
        return self.rescaled(term, self.core_product(term, x))

    def core_product(self, term: int, x: Array) -> Array:
        if term == self.smooth and self.weighted is not None:
            return self.unit * self.weighted.laplacian(x)
        if term == self.smooth:
            return self.unit * self.layout.flatten(self.layout.laplacian(self.layout.spread(x)))
        return self.cores.terms[term].weigh(x)

    @property
    def nbytes(self) -> int:
        fields = 8 * self.cores.size * sum(map(len, self._fields.values()))
        held = self.solver, self.constraints, self.weighted
        return super().nbytes + fields + sum(part.nbytes for part in held if part is not None)

    def field(self, term: int, rhs: RightHandSide) -> Field:
        fields = self._fields.setdefault(rhs, {})
        if term not in fields:
            fields[term] = field_of(
                self.cores.terms[term].row_weights, rhs.terms[term], self.layout
            )
        return fields[term]


class _GridSystem(System):
    def __init__(self, method: Multigrid, weights: Weights) -> None:
        self._method, self._weights = method, weights

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, constraints = self._method, self._method.constraints
        if self._reports_multipliers(goal) and self._is_constant and not constraints.only_row_sum:
            raise Unsuited("it cannot find the multipliers at an infinite weight")
        posed = self._posed(rhs)
        if not isinstance(posed, Equation):
            if constraints.rows.size:
                raise Unsuited("no cell is left for the differences to move")
            x = method.layout.flatten(np.full(method.layout.shape, posed))
            return self._answer(Found(Outcome(x, 64 * EPS, None, 0, False)), rhs, goal)

        with self._prepared(posed, rhs) as solve:
            found = self._found(solve, goal.start, goal.tol)
            answer, x_error = self._answer(found, rhs, goal), found.outcome.error
            if x_error <= goal.tol < answer.error:
                # A small block or a multiplier needs all of x to be closer.
                tol = max(0.7 * goal.tol * x_error / answer.error, 100 * EPS)
                closer = self._answer(self._found(solve, answer.x, tol), rhs, goal)
                closer.iterations += answer.iterations
                return closer if closer.error < answer.error else answer
        if found.sums is not None and not method.cores.constraints:
            answer.costs = self._costs(found.sums, posed.field, rhs, found.outcome.x)
        return answer

    def _prepared(self, equation: Equation, rhs: RightHandSide) -> AbstractContextManager[Solve]:
        method, constraints = self._method, self._method.constraints
        if method.weighted is None:
            return method.solver.prepared(equation, constraints.rows, constraints.sides(rhs))
        term, slopes, sizes = method.cores.terms[method.smooth], rhs.terms[method.smooth], None
        if slopes is not None:
            sizes = abs(term.operator.to_sparse()).T @ term.weigh(np.abs(slopes)) / method.unit
        weighted = WeightedEquation(method.weighted, equation, sizes)
        return nullcontext(lambda start, tol, _: Found(weighted.solve(start, tol)))

    @property
    def _is_constant(self) -> bool:
        return self._weights.values[self._method.smooth] == math.inf

    def _reports_multipliers(self, goal: Goal) -> bool:
        return goal.needs_x and any(c.reports_multipliers for c in self._method.cores.constraints)

    def _posed(self, rhs: RightHandSide) -> Equation | Array | float:
        """The equation, or x itself where that is a weighted mean of the data."""
        method = self._method
        levels = iter(self._weights.lexicographic_levels())
        pins, has_rows = method.constraints.pins(rhs), bool(method.constraints.rows.size)
        for level in levels:
            field, weight = self._merged(level, rhs)
            if level[method.smooth]:
                scale = min(weight / float(level[method.smooth]) / method.unit, 1e300)
                break
            if field is not None:
                pins = (field if pins is None else overlaid(pins, field, 1.0)).support()
        else:
            return 0.0 if pins is None else pins.target

        if pins is None and field is None:
            later = (self._merged(level, rhs)[0] for level in levels)
            field = next(filter(None, later), None) or field_of(None, None, method.layout)
        elif pins is not None and pins.weights.all():
            return pins.target
        elif pins is not None and field is not None:
            field, scale = overlaid(pins, field, scale), 1.0
        elif pins is not None:
            field, scale = pins, 1e300
        assert field is not None
        source = self._source(rhs)
        equation = Equation(field, scale, source)
        if method.weighted is not None:
            method.weighted.require_unique(equation)
        is_mean = source is None and not has_rows and (scale == 0 or field.peak == 0)
        return field.mean if is_mean else equation

    def _merged(self, level: Array, rhs: RightHandSide) -> tuple[Field | None, float]:
        """The level's terms on single cells as one field, and the weight of that field."""
        terms = [int(term) for term in np.flatnonzero(level) if term != self._method.smooth]
        pairs = [(self._method.field(term, rhs), float(level[term])) for term in terms]
        pairs = [(field, weight) for field, weight in pairs if field.total > 0]
        return merged(pairs) if pairs else (None, 0.0)

    def _source(self, rhs: RightHandSide) -> Array | None:
        """DᵀRc, unless that is zero."""
        method = self._method
        slopes = rhs.terms[method.smooth]
        source = (
            None if slopes is None else method.cores.terms[method.smooth].weighted_adjoint(slopes)
        )
        if source is None or not source.any():
            return None
        return method.layout.spread(source / method.unit)

    def _found(self, solve: Solve, start: Array | None, tol: float) -> Found:
        method, weights = self._method, self._weights.values
        smallest = method.eigenvalues.recall(weights) or _assumed_eigenvalue(method.layout)
        found = solve(start, tol, smallest)
        if found.outcome.iterations and found.outcome.error <= tol:
            method.eigenvalues.record(weights, found.outcome.smallest)
        return found

    def _answer(self, found: Found, rhs: RightHandSide, goal: Goal) -> Answer:
        """With exact pins, and the error of x, its worst block or its multipliers."""
        model, outcome = self._method.cores, found.outcome
        x = self._method.constraints.with_pins(outcome.x, rhs)
        answer = Answer(x, outcome.error, iterations=outcome.iterations)
        answer.out_of_iterations = outcome.out_of_iterations
        wants_multipliers = self._reports_multipliers(goal)
        if not (model.blocks or wants_multipliers) or not outcome.error < math.inf:
            return answer
        distance = outcome.error * norm(x)
        answer.error = max(answer.error, error_within(model, distance, x))
        if wants_multipliers:
            answer.multipliers, sensitivities, answer.costs = self._multipliers(found, rhs, x)
            for part, z, gain in zip(
                model.constraints, answer.multipliers, sensitivities.tolist(), strict=True
            ):
                bound, size = gain * distance / MULTIPLIER_SLACK, norm(z)
                if part.reports_multipliers and not bound <= answer.error * size < math.inf:
                    answer.error = bound / size if 0 < size < math.inf else math.inf
                    answer.message = f"in the multipliers of {part.name!r}"
        return answer

    @np.errstate(over="ignore", invalid="ignore")  # Either ends as an infinite error.
    def _multipliers(
        self, found: Found, rhs: RightHandSide, x: Array
    ) -> tuple[tuple[Array, ...], Array, Array]:
        """Also how far a unit change in x can move those of each constraint, and the costs."""
        method, constraints, weights = self._method, self._method.constraints, self._weights.array
        smooth_weight, weights[method.smooth] = weights[method.smooth], 0.0
        sensitivities = smooth_weight * method.unit * constraints.sensitivities(found.schur_inverse)
        if (row_sum := constraints.only_row_sum) and np.isfinite(weights).all():
            # The differences' gradient sums to zero, so the others' sum gives the multiplier.
            masses = sum(w * method.field(k, rhs).weight_norm for k, w in enumerate(weights) if w)
            if self._is_constant or masses / abs(row_sum) < sensitivities.max():
                descent, costs = method.cores.descent(weights, rhs, x)
                rows = [part.rows for part in method.cores.constraints]
                multipliers = tuple(np.full(count, descent.sum() / row_sum) for count in rows)
                return multipliers, np.array(rows) * masses / abs(row_sum), costs
        weights[np.isinf(weights)], weights[method.smooth] = 0.0, smooth_weight
        descent, costs = method.cores.descent(weights, rhs, x)
        if (lacking := constraints.pin_rounding(rhs)) is not None:
            descent -= sum(w * method.core_product(k, lacking) for k, w in enumerate(weights) if w)
        of_rows = smooth_weight * method.unit * found.multipliers
        return constraints.multipliers(descent, of_rows), sensitivities, costs

    def _costs(self, sums: Sums, field: Field, rhs: RightHandSide, x: Array) -> Array:
        """Takes what it can from the sums of the last residual."""
        method = self._method
        costs = np.zeros(len(rhs.terms))
        for index, (term, target) in enumerate(zip(method.cores.terms, rhs.terms, strict=True)):
            is_plain, is_identity = target is None, index != method.smooth
            if index == method.smooth and is_plain:
                costs[index] = method.unit * sums.roughness
            elif is_identity and is_plain and term.row_weights is None:
                costs[index] = sums.size
            elif is_identity and method.field(index, rhs) is field:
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
    others = [k for k, term in enumerate(model.terms) if not isinstance(term.operator, Identity)]
    term = model.terms[others[0]] if len(others) == 1 else None
    if term is None or not isinstance(term.operator, GridDifferences):
        raise Unsuited("it needs one term of grid differences, and the rest on single cells")
    if not 1 <= sum(side > 1 for side in term.operator.grid) <= 3:
        raise Unsuited("it needs a grid of one to three dimensions")
    require_fit(BYTES_PER_CELL * model.size, model.memory_bytes, "its work arrays")
    return others[0], term.operator
