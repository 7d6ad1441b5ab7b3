"""The sweep driver: lets every method reuse, at one weight, the work done at the others."""

from __future__ import annotations

from dataclasses import replace

from lsqfront_server.engine.backend.memory import shared_bytes
from lsqfront_server.engine.linalg.nearby import Nearby
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System
from lsqfront_server.engine.sweep.basis import Basis
from lsqfront_server.engine.sweep.poles import MAX_RATIO, Pole

MAX_POLES = 8
"""Each serves three decades, so these cover any useful range of one weight."""
LARGE_BASIS, VECTORS_PER_ITERATION = 40, 12
"""A basis larger than the first takes a vector only if it saves more than it adds to each
projection. A pass over the second many vectors costs about one iteration."""
POLISH_UP_TO = 10_000
"""Up to this many unknowns a factor is cheap, so a single solve makes its own and polishes."""


class Driver(Chain):
    """A chain with a memory: a basis for each right-hand side, and the factors made so far."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._bases: dict[RightHandSide, Basis] = {}
        self._poles: Nearby[Pole] = Nearby()

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(basis.nbytes for basis in self._bases.values())

    def forget(self, rhs: RightHandSide) -> None:
        self._bases.pop(rhs, None)

    def iterates(self, name: str) -> bool:
        """Whether a method that has answered did so by iteration."""
        method = self._prepared(name)
        return isinstance(method, Method) and method.sharing.iterates

    def _systems(self) -> set[System]:
        return super()._systems() | {pole.system for pole in self._poles}

    def _attempt(self, method: Method, weights: Weights, rhs: RightHandSide, goal: Goal) -> Answer:
        uses_basis = method.sharing in (Sharing.STARTS, Sharing.FACTORS)
        if not uses_basis or weights.is_limit or not any(weights.values):
            return super()._attempt(method, weights, rhs, goal)
        if rhs not in self._bases:
            self._bases[rhs] = Basis(self.model, rhs)
        basis = self._bases[rhs]
        if method.sharing is Sharing.STARTS:
            answer = self._from_projection(method, basis, weights, rhs, goal)
        else:
            answer = self._from_pole(method, basis, weights, rhs, goal)
        if basis.is_empty and answer.x is not None and _passed(answer, goal):
            basis.seed(answer.x, goal.tol)
        return answer

    def _from_projection(
        self, method: Method, basis: Basis, weights: Weights, rhs: RightHandSide, goal: Goal
    ) -> Answer:
        system = self.system(method, weights)
        if basis.is_empty:
            return system.solve(rhs, goal)
        start = basis.project(weights.array, method)
        answer = system.solve(rhs, replace(goal, start=start))
        # Each vector slows all later passes, so a large basis takes only those that were expensive.
        is_expensive = basis.count < max(LARGE_BASIS, VECTORS_PER_ITERATION * answer.iterations)
        if (
            answer.x is not None
            and answer.x is not start
            and answer.conflicts is None
            and is_expensive
        ):
            basis.add(answer.x, minus=start)
        return answer

    def _from_pole(
        self, method: Method, basis: Basis, weights: Weights, rhs: RightHandSide, goal: Goal
    ) -> Answer:
        values = weights.array
        near = (match.value for match in self._poles.matches(values, MAX_RATIO))
        pole = next((pole for pole in near if pole.method is method), None)
        if pole is not None and (pole.weights == values).all():
            return pole.system.solve(rhs, goal)
        wants_own_factor = basis.is_empty or (goal.polish and self.model.size <= POLISH_UP_TO)
        if pole and not wants_own_factor and (answer := pole.solve(basis, values, rhs, goal)):
            return answer
        self._make_room()
        system = self.system(method, weights)
        answer = system.solve(rhs, goal)
        # Where x is not unique, a projection need not be the least-norm minimiser.
        if _passed(answer, goal) and answer.rank in (None, self.model.size):
            self._poles.add(values, Pole(method, values, system))
        return answer

    def _make_room(self) -> None:
        allowed = shared_bytes(self.model.memory_bytes) // 3
        sizes = [pole.system.nbytes for pole in self._poles]
        while len(sizes) >= MAX_POLES or sum(sizes) > allowed:
            self._poles.drop_oldest()
            del sizes[0]


def _passed(answer: Answer, goal: Goal) -> bool:
    return answer.conflicts is None and answer.error <= goal.tol
