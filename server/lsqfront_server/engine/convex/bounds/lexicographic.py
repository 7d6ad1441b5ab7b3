"""Limit weights and least norm within bounds, as one minimisation after another.

Each stage keeps what the one before it achieved: its strictly active bounds hold, and the
images of its terms become constraints. The last stage minimises ‖x‖, and runs only on a tie.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity, Matrix, Operator, Product
from lsqfront_server.engine.backend.monitor import LimitReached
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.bounds.box import Infeasible, Optimum, Stage
from lsqfront_server.engine.convex.bounds.columns import is_explicit, per_part, selection
from lsqfront_server.engine.convex.bounds.polynomials import bounded_polynomial
from lsqfront_server.engine.linalg.nearby import Starts
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.sweep.driver import Driver

REMEMBERED = 16
"""How many answers are kept as starts for other weights."""


class BoundedMethod(Method):
    """A method for bounds, which has only to say how it finds the optimum of one stage."""

    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if model.bounds is None:
            raise Unsuited("it is for problems with bounds")
        self.lower, self.upper = model.bounds
        self.constraints = tuple(replace(c, reports_multipliers=True) for c in model.constraints)
        self.unbounded = Driver(replace(model, bounds=None))
        self._starts: WeakKeyDictionary[RightHandSide, Starts[Array]] = WeakKeyDictionary()

    @abstractmethod
    def minimise(self, stage: Stage, goal: Goal) -> Optimum:
        """Raises `Infeasible`, or `Unsuited` if it gives up."""

    def at(self, weights: Weights) -> System:
        return _Stages(self, weights)

    def starts(self, rhs: RightHandSide) -> Starts[Array]:
        return self._starts.setdefault(rhs, Starts(REMEMBERED))

    @property
    def nbytes(self) -> int:
        return sum(starts.nbytes for starts in list(self._starts.values())) + self.unbounded.nbytes


class _Stages(System):
    def __init__(self, method: BoundedMethod, weights: Weights) -> None:
        self.method, self.weights = method, weights

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        iterates: dict[str, Array] = {}
        try:
            return self._solved(rhs, goal, iterates)
        except LimitReached:
            return self._unfinished(rhs, list(iterates.values()))

    def _unfinished(self, rhs: RightHandSide, iterates: list[Array]) -> Answer:
        """The cheapest iterate, moved within the bounds. Costs mislead beside constraints."""
        method, model = self.method, self.method.model
        latest = iterates[-1:] if model.constraints else iterates
        points = [np.clip(x, method.lower, method.upper) for x in latest if np.isfinite(x).all()]
        answers = [Answer(x, math.inf, model.costs(rhs, x)) for x in points]
        levels = self.weights.lexicographic_levels()
        return min(
            answers,
            key=lambda answer: [float(level @ np.asarray(answer.costs)) for level in levels],
            default=Answer(None, math.inf),
        )

    def _solved(self, rhs: RightHandSide, goal: Goal, iterates: dict[str, Array]) -> Answer:
        method, model = self.method, self.method.model
        nearest = method.starts(rhs).nearest(self.weights.values)
        if (start := nearest if goal.start is None else goal.start) is not None:
            iterates["start"] = start
        was_free = (
            nearest is not None and ((method.lower < nearest) & (nearest < method.upper)).all()
        )
        if (was_free or math.inf in self.weights.values) and (inside := self._unbounded(rhs, goal)):
            return inside
        if math.inf in self.weights.values and (
            curve := bounded_polynomial(model, self.weights, rhs, goal.tol)
        ):
            return curve
        levels = self.weights.lexicographic_levels()
        # The multipliers are those of the finite weights, which follow an infinite one.
        reporting = min(int(math.inf in self.weights.values), max(len(levels) - 1, 0))
        constraints = method.constraints
        stage = Stage(
            replace(model, terms=(), constraints=constraints, bounds=None),
            Weights(()),
            RightHandSide((), rhs.constraints),
            method.lower,
            method.upper,
            iterates,
        )
        answer = Answer(None, 0.0)
        for number, level in enumerate([*levels, None]):
            stage = _with_objective(stage, model, rhs, level)
            try:
                optimum = self._minimise(stage, replace(goal, start=start))
            except Infeasible as proof:
                if number:
                    raise Unsuited("it could not choose among the minimisers") from None
                message = "The constraints cannot hold within the bounds."
                return Answer(None, math.inf, conflicts=proof.conflicts, message=message)
            answer.error += optimum.error
            answer.iterations += optimum.faces
            if number == reporting:
                multipliers = optimum.multipliers[: len(constraints)]
                scale = 0.0 if level is None else level.max()
                answer.multipliers = tuple(scale * z for z in multipliers)
            if optimum.is_least_norm and number >= len(levels) - 1:
                answer.x = optimum.x
                method.starts(rhs).add(self.weights.values, optimum.x)
                return answer
            stage = _keeping(stage, optimum)
        raise Unsuited("it could not find the minimiser of least norm")

    def _unbounded(self, rhs: RightHandSide, goal: Goal) -> Answer | None:
        """The answer without bounds, if it keeps them. Such answers share their work."""
        method, goal = self.method, replace(goal, needs_x=True)
        answer = method.unbounded.solve(self.weights, rhs, goal, many=not goal.polish)
        if answer.x is None or answer.conflicts is not None or not answer.error <= goal.tol:
            return None
        if not ((method.lower <= answer.x) & (answer.x <= method.upper)).all():
            return None
        method.starts(rhs).add(self.weights.values, answer.x)
        return answer

    def _minimise(self, stage: Stage, goal: Goal) -> Optimum:
        """Sets aside the variables that nothing sees, which would make every face singular."""
        idle = ~np.any([stage.fixed, *map(_seen, stage.model.parts)], axis=0)
        if not idle.any():
            return self.method.minimise(stage, goal)
        smallest = stage.clipped(np.zeros(stage.model.size))
        lower, upper = (np.where(idle, smallest, side) for side in (stage.lower, stage.upper))
        optimum = self.method.minimise(replace(stage, lower=lower, upper=upper), goal)
        return replace(optimum, strictly_active=optimum.strictly_active & ~idle)


@per_part
def _seen(part: WeightedOperator) -> Array:
    """Marks the columns that have an entry in an observed row. Random factors do not cancel."""
    return np.asarray(part.weighted_adjoint(1 + np.random.default_rng(0).random(part.rows)) != 0)


def _with_objective(stage: Stage, model: Model, rhs: RightHandSide, level: Array | None) -> Stage:
    """The stage that minimises the terms with a weight in `level`, or else ‖x‖."""
    terms: tuple[WeightedOperator, ...] = (WeightedOperator("norm", Identity(model.size)),)
    values, term_targets = (1.0,), RightHandSide((None,)).terms
    if level is not None:
        used = np.flatnonzero(level)
        terms = tuple(model.terms[k] for k in used)
        values = tuple((level[used] / level.max()).tolist())
        term_targets = tuple(rhs.terms[k] for k in used)
    return replace(
        stage,
        model=replace(stage.model, terms=terms),
        weights=Weights(values),
        rhs=RightHandSide(term_targets, stage.rhs.constraints),
    )


def _keeping(stage: Stage, optimum: Optimum) -> Stage:
    """The stage's bounds and constraints, narrowed to its set of minimisers."""
    fixed, x = optimum.strictly_active.copy(), optimum.x
    constraints, images = list(stage.model.constraints), list(stage.rhs.constraints)
    for term in stage.model.terms:
        rows = np.flatnonzero(term.weight_diagonal())
        operator: Operator
        if is_explicit(term):
            # A row with one variable left only fixes it, which is cheaper said with bounds.
            matrix = term.dense_or_csr()[rows]
            touches = (matrix != 0).astype(float)
            counts = touches @ ~optimum.strictly_active
            fixed |= touches.T @ (counts == 1) > 0
            if not (counts > 1).any():
                continue
            operator = Matrix(matrix[np.flatnonzero(counts > 1)])
        else:
            operator = Product(Matrix(selection(rows, term.rows)), term.operator)
        constraints.append(WeightedOperator(term.name, operator))
        images.append(operator.apply(x))
    held = stage.clipped(x)
    if stage.model.relative_error((x - held) * fixed, x) > 4 * optimum.error:
        raise Unsuited("it could not choose among the minimisers")
    return replace(
        stage,
        model=replace(stage.model, constraints=tuple(constraints)),
        rhs=RightHandSide(stage.rhs.terms, tuple(images)),
        lower=np.where(fixed, held, stage.lower),
        upper=np.where(fixed, held, stage.upper),
    )
