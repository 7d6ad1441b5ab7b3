"""Minimises λ‖Dx − c‖² + Σₖ λₖ Σᵢ wₖᵢ(xᵢ − bₖᵢ)² for grid differences D, by multigrid inside CG.

The terms on single cells merge into one mass and target for each cell, so the normal equations
are (diag(mass) + DᵀD) x = mass · target + Dᵀc. In a limit, cells that are settled before D has
a say get an infinite mass, and terms that come after it only choose the constant in x.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.grid import GridDifferences
from lsqfront_server.engine.linalg.cg import EigenvalueMemory, conjugate_gradients
from lsqfront_server.engine.linalg.multigrid.field import Equation, Field, merged, overlaid
from lsqfront_server.engine.linalg.multigrid.iteration import GridIteration, GridLayout
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets
from lsqfront_server.engine.weights import Weights

BYTES_PER_CELL = 100
MAX_ITERATIONS = 200
SINGLE_PRECISION_SIDE = 16_384
"""The condition number grows as the square of the longest side; beyond this it needs double."""


class Multigrid(Method):
    sharing = Sharing.STARTS

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.smooth, differences = _find_differences(model)
        self.layout = GridLayout(differences.grid, differences.diagonals)
        self.eigenvalues = EigenvalueMemory()
        self._idle: dict[type, list[GridIteration]] = defaultdict(list)
        self._fields: WeakKeyDictionary[Targets, dict[int, Field]] = WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        return _GridSystem(self, weights)

    def gram_product(self, term: int, x: Array) -> Array:
        if term == self.smooth:
            return self.layout.laplacian(x)
        return self.model.terms[term].weigh(x)

    @property
    def nbytes(self) -> int:
        held = sum(iteration.nbytes for idle in self._idle.values() for iteration in idle)
        return held + 8 * self.model.size * sum(map(len, self._fields.values()))

    def field(self, term: int, targets: Targets) -> Field:
        fields = self._fields.setdefault(targets, {})
        if term not in fields:
            size, spread = self.model.size, self.layout.spread
            weights, target = self.model.terms[term].row_weights, targets.terms[term]
            if target is None:
                target = np.zeros(size)
            elif weights is not None:
                target = target * (weights > 0)
            weights = np.ones(size, bool) if weights is None else weights
            fields[term] = Field(spread(weights), spread(target))
        return fields[term]

    def towards_zero(self) -> Field:
        """The field of ‖x‖²."""
        size, spread = self.model.size, self.layout.spread
        return Field(spread(np.ones(size, bool)), spread(np.zeros(size)))

    @contextmanager
    def borrowed(self, precision: type) -> Iterator[GridIteration]:
        """Work arrays that no other thread is using. Fresh memory costs as much as a solve."""
        try:
            iteration = self._idle[precision].pop()
        except IndexError:
            iteration = GridIteration(self.layout, precision)
        yield iteration
        self._idle[precision].append(iteration)


class _GridSystem(System):
    def __init__(self, method: Multigrid, weights: Weights) -> None:
        self._method, self._weights = method, weights

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        smooth = self._method.smooth
        tiers = iter(self._weights.tiers())
        pins: Field | None = None
        for tier in tiers:
            field, weight = self._merged(tier, targets)
            if tier[smooth]:
                scale = weight / float(tier[smooth])
                break
            if field is not None:
                pins = (field if pins is None else overlaid(pins, field, 1.0)).support()
        else:
            return self._settled(0.0 if pins is None else pins.target)

        if pins is None and field is None:
            later = (self._merged(tier, targets)[0] for tier in tiers)
            field = next(filter(None, later), None) or self._method.towards_zero()
        elif pins is not None and pins.weights.all():
            return self._settled(pins.target)
        elif pins is not None and field is not None:
            field, scale = overlaid(pins, field, scale), 1.0
        elif pins is not None:
            field, scale = pins, math.inf
        assert field is not None
        source = self._source(targets)
        if source is None and (scale == 0 or field.peak == 0):
            return self._settled(field.mean)
        return self._iterated(Equation(field, min(scale, 1e300), source), targets, goal)

    def _merged(self, tier: Array, targets: Targets) -> tuple[Field | None, float]:
        """The tier's terms on single cells as one field, and the weight of that field."""
        terms = [int(term) for term in np.flatnonzero(tier) if term != self._method.smooth]
        pairs = [(self._method.field(term, targets), float(tier[term])) for term in terms]
        pairs = [(field, weight) for field, weight in pairs if field.total > 0]
        return merged(pairs) if pairs else (None, 0.0)

    def _source(self, targets: Targets) -> Array | None:
        """Dᵀc, unless that is zero."""
        method = self._method
        slopes = targets.terms[method.smooth]
        source = None if slopes is None else method.model.terms[method.smooth].pull_back(slopes)
        return method.layout.spread(source) if source is not None and source.any() else None

    def _settled(self, cells: Array | float) -> Answer:
        """An x that is a weighted mean of the data, and so needs no iteration."""
        layout = self._method.layout
        return Answer(layout.flatten(np.full(layout.shape, cells)), 64 * EPS)

    def _iterated(self, equation: Equation, targets: Targets, goal: Goal) -> Answer:
        """Tries single precision and the given start, and falls back on double and its own."""
        is_long = max(self._method.layout.shape) > SINGLE_PRECISION_SIDE
        answer = self._descend(equation, targets, goal, np.float64 if is_long else np.float32)
        if answer.error <= goal.tol or (is_long and goal.start is None):
            return answer
        again = self._descend(equation, targets, Goal(goal.tol), np.float64)
        again.iterations += answer.iterations
        return again if again.error < answer.error else answer

    def _descend(self, equation: Equation, targets: Targets, goal: Goal, precision: type) -> Answer:
        method, layout = self._method, self._method.layout
        start = layout.flatten(equation.guess()) if goal.start is None else goal.start
        smallest = method.eigenvalues.recall(self._weights.values) or _assumed_eigenvalue(layout)
        with method.borrowed(precision) as iteration:
            iteration.pose(equation)
            outcome = conjugate_gradients(iteration, start, goal.tol, smallest, MAX_ITERATIONS)
            costs = self._costs(iteration, equation.field, targets, outcome.x)
        if outcome.iterations and outcome.error <= goal.tol:
            method.eigenvalues.record(self._weights.values, outcome.smallest)
        return Answer(
            outcome.x,
            outcome.error,
            costs,
            iterations=outcome.iterations,
            out_of_iterations=outcome.out_of_iterations,
        )

    def _costs(self, iteration: GridIteration, field: Field, targets: Targets, x: Array) -> Array:
        """Takes what it can from the sums of the last residual."""
        method = self._method
        costs = np.zeros(len(targets.terms))
        for index, (term, target) in enumerate(zip(method.model.terms, targets.terms, strict=True)):
            if target is None and term.row_weights is None:
                costs[index] = iteration.roughness if index == method.smooth else iteration.size
            elif index != method.smooth and method.field(index, targets) is field:
                costs[index] = iteration.fit
            else:
                misfit = term.misfit(x, target)
                costs[index] = misfit @ term.weigh(misfit)
        return costs


def _assumed_eigenvalue(layout: GridLayout) -> float:
    """The smallest eigenvalue of the preconditioned operator, until CG measures less.

    The cycle only imitates diagonals, to within a factor of 3. A thin grid gets the same margin,
    because a few smooth modes carry its error, and the cycle's step gauges those less surely.
    """
    *_, second, longest = sorted(layout.shape)
    return 0.4 / (3 if layout.diagonals else 1) / (3 if longest > 50 * second else 1)


def _find_differences(model: Model) -> tuple[int, GridDifferences]:
    """The one term that is no identity, if the model has the form that this method solves."""
    if model.constraints or model.blocks:
        raise Unsuited("it takes no constraints and no named blocks")
    others = [k for k, term in enumerate(model.terms) if not isinstance(term.operator, Identity)]
    term = model.terms[others[0]] if len(others) == 1 else None
    if term is None or not isinstance(term.operator, GridDifferences):
        raise Unsuited("it needs one term of grid differences, and identities for the rest")
    if term.row_weights is not None:
        raise Unsuited("the differences have row weights")
    if not 1 <= sum(side > 1 for side in term.operator.grid) <= 3:
        raise Unsuited("it needs a grid of one to three dimensions")
    if BYTES_PER_CELL * model.size > model.memory_bytes:
        raise Unsuited("its work arrays would not fit in memory")
    return others[0], term.operator
