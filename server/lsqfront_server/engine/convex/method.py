"""Minimises Σ λ‖Ax − b‖² subject to equalities, inequalities, bounds and norm limits.

Each solve starts from the active set of the nearest answer. Limit weights and the least norm are
further minimisations, each among the minimisers of the one before, and run only on a tie.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import LimitReached
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.convex import row_kernels
from lsqfront_server.engine.convex.dual_active_set import DualActiveSet
from lsqfront_server.engine.convex.face import FLOOR, STALLED_FLOOR, Face
from lsqfront_server.engine.convex.infeasibility import ConflictCheck, Infeasible
from lsqfront_server.engine.convex.newton.choice import Factors
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.polish import Optimum
from lsqfront_server.engine.convex.program import Guess, Program, Subproblem
from lsqfront_server.engine.convex.search import Search, minimise, polished
from lsqfront_server.engine.linalg.nearby import Starts
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System

LIBRARY_SECONDS = 0.03
"""With a slower factor, a library would hold up Ctrl-C, and the planner's factors are quicker."""
REMEMBERED, REMEMBERED_BYTES = 16, 200 << 20
"""How many answers are kept as starts."""


def remembered(program: Program) -> Starts[Guess]:
    capacity = REMEMBERED_BYTES // (8 * (program.size + program.height))
    return Starts(min(max(capacity, 1), REMEMBERED))


class Workspace:
    """What the searches on one model share."""

    def __init__(self, model: Model) -> None:
        self.program = program = Program(model)
        self.factors = Factors(program)
        self.starts = remembered(program)
        self._latest: tuple[float, ...] = ()
        self._dual: DualActiveSet | None = None

    def minimise(self, sub: Subproblem, weights: tuple[float, ...], search: Search) -> Optimum:
        """From the nearest answer, or by the dual method if only the data have changed since."""
        is_repeat, self._latest = weights == self._latest, weights
        if start := self.starts.nearest(weights):
            start = Guess(start.x, start.y / sub.weight_unit, start.sides)
        if (
            start
            and is_repeat
            and DualActiveSet.suits(sub, start)
            and (dual := self._dual_for(sub))
        ):
            guess = dual.guess(sub)
            if guess and (
                optimum := polished(sub, [dual], guess, search._replace(on_doubt=_ignore), False)
            ):
                return optimum
            start = guess or start
        return minimise(sub, self.factors, start, search)

    def _dual_for(self, sub: Subproblem) -> DualActiveSet | None:
        known = self._dual and self._dual.variance
        if known is not sub.variance and not np.array_equal(np.asarray(known), sub.variance):
            self._dual = None
            with suppress(Unsuited):
                self._dual = DualActiveSet(sub, self.factors.spare())
        return self._dual

    @cached_property
    def norm_factors(self) -> Factors:
        return Factors(self.program.with_norm)

    @property
    def nbytes(self) -> int:
        parts = self.program, self.factors, self.starts, self._dual
        return sum(part.nbytes for part in parts if part is not None)


class Conic(Method):
    """`search` is "piqp", "clarabel" or "interior-point"; or "ldl" for equalities alone."""

    def __init__(self, model: Model, workspace: Callable[[], Workspace], search: str) -> None:
        super().__init__(model)
        if not model.has_limits and search != "ldl":
            raise Unsuited("it is for problems with bounds or other limits")
        if search == "piqp" and model.has_norm_limits:
            raise Unsuited("it cannot keep a norm limit")
        self.workspace, self.search = workspace(), search

    def at(self, weights: Weights) -> System:
        if self.search == "ldl" and weights.is_limit:
            raise Unsuited("a weight is a limit")
        return _Levels(self.workspace, self.search, weights)


class _Levels(System):
    def __init__(self, workspace: Workspace, search: str, weights: Weights) -> None:
        self._workspace, self._program = workspace, workspace.program
        self._search, self._weights = search, weights
        first, *self._later = weights.lexicographic_levels() or [0 * weights.array]
        self._variances = self._program.variances(first)

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        if not (goal.is_forced or self._is_quick()):
            raise Postponed("its factors would be slow")
        with np.errstate(all="ignore"):
            given = self._program.subproblem(rhs, *self._variances)
            try:
                return self._solved(given, rhs, goal.tol)
            except Infeasible as proof:
                return proof.answer
            except LimitReached:
                return Answer(
                    self._restored(given.iterates[0]) if given.iterates else None, math.inf
                )

    def _is_quick(self) -> bool:
        factors = self._workspace.factors
        if self._search == "ldl":
            return factors.is_quick
        if self._search != "interior-point":
            return factors.takes_under(LIBRARY_SECONDS)
        model = self._program.model  # `active-set` fits a bounded curve's limit as a polynomial.
        return bool(model.limits or model.constraints) or math.inf not in self._weights.values

    def _solved(self, given: Subproblem, rhs: RightHandSide, tol: float) -> Answer:
        workspace, values, sub = self._workspace, self._weights.values, given.with_equalities()
        optimum = workspace.minimise(
            sub, values, Search(self._search, tol, ConflictCheck(given, rhs))
        )
        face, found = optimum.face, optimum.face.guess()
        workspace.starts.add(values, Guess(found.x, found.y * sub.weight_unit, found.sides))
        # The multipliers are those of the finite weights, which follow an infinite one.
        is_awaited = math.inf in values and bool(self._later)
        is_infinite = face.is_strict if is_awaited else None
        answer = Answer(None, optimum.error, multipliers=self._multipliers(sub, found, None))
        for level in [*self._later, None]:
            if optimum.is_unique and not is_awaited:
                break
            factors = workspace.norm_factors if level is None else workspace.factors
            sub, start = _among_minimisers(face, factors.program, level)
            optimum = minimise(sub, factors, start, Search(self._search, tol, _ignore))
            face, answer.error = optimum.face, answer.error + optimum.error
            if is_awaited:
                answer.multipliers = self._multipliers(sub, face.guess(), is_infinite)
                is_awaited = False
        answer.x = self._restored(face.x[0], face, FLOOR * given.data_size)
        if self._search == "ldl" and face.sub.program is self._program:
            answer.rank = self._program.size
        answer.costs = self._costs(given, face.x)
        return answer

    def _restored(self, scaled: Array, face: Face | None = None, noise: float = 0.0) -> Array:
        """In the caller's units, and exactly on the bounds that hold."""
        program = self._program
        near = 0.0 if face is None else STALLED_FLOOR * face.x_size
        sides = np.zeros(0, np.int8) if face is None else face.sides[program.bound_numbers]
        bounds = program.bounded, *program.bound_values
        return np.asarray(row_kernels.restored(scaled, program.scales, noise, bounds, sides, near))

    def _costs(self, given: Subproblem, x: Array) -> Array:
        program = self._program
        misses = row_kernels.misses(
            program.exact_rows, given.target, program.row_scales, program.equalities.start, x
        )
        pairs = zip(program.model.terms, program.parts, strict=False)
        return np.array([dot(misses[rows], term.weigh(misses[rows])) for term, rows in pairs])

    def _multipliers(
        self, sub: Subproblem, found: Guess, is_infinite: Array | None
    ) -> tuple[Array | None, ...]:
        program, y = sub.program, found.y * sub.weight_unit
        linear = y[program.linear]
        linear[linear * found.sides[: linear.size] < 0] = 0.0
        found_all, count = list(program.multipliers(y)), len(program.model.constraints)
        for number, own in enumerate(program.limits):
            if is_infinite is not None and is_infinite[own].any():
                found_all[count + number] = None
        return tuple(found_all)


def _ignore(newton: Newton) -> None:
    """For a minimisation whose limits are known to leave room."""


def _among_minimisers(
    face: Face, program: Program, level: Array | None
) -> tuple[Subproblem, Guess]:
    """The next minimisation, in which the terms so far and the strictly active limits are held."""
    sub, is_strict, height = face.sub, face.is_strict, face.sub.program.height
    face.exhaust()
    image = row_kernels.extended_product(program.exact_rows, face.x)
    is_exact = sub.holding(is_strict).variance < math.inf
    variance, unit = program.variances(level)
    target = np.zeros((2, program.height))
    variance[:height][is_exact] = 0.0
    target[:, :height] = np.where(is_exact, image[:, :height], sub.target)
    reached, held = image[0, program.linear], sub.holding(is_strict)
    lower, upper = np.minimum(held.lower, reached), np.maximum(held.upper, reached)
    following = replace(
        held,
        program=program,
        variance=variance,
        weight_unit=unit,
        target=target,
        lower=lower,
        upper=upper,
    )
    return following, Guess(face.x[0], np.zeros(program.height), face.sides * ~is_strict)
