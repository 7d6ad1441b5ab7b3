"""The sweep driver: lets every method reuse, at one weight, the work done at the others."""

from __future__ import annotations

from dataclasses import replace

from lsqfront_server.engine.anchors import REACH, Anchor
from lsqfront_server.engine.basis import Basis
from lsqfront_server.engine.chain import Chain
from lsqfront_server.engine.memory import shared_bytes
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System
from lsqfront_server.engine.model import Model, Targets
from lsqfront_server.engine.weights import Weights

MAX_ANCHORS = 8
LARGE_BASIS = 40
VECTORS_PER_ITERATION = 12
POLISH_UP_TO = 10_000
"""Up to this many unknowns a factor is cheap, so a single solve makes its own and polishes."""


class Driver(Chain):
    """A chain with a memory: a basis for each right-hand side, and the factors made so far."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._bases: dict[Targets, Basis] = {}
        self._anchors: list[Anchor] = []

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(basis.nbytes for basis in self._bases.values())

    def forget(self, targets: Targets) -> None:
        self._bases.pop(targets, None)

    def iterates(self, name: str) -> bool:
        """Whether a method that has answered did so by iteration."""
        method = self._prepared(name)
        return isinstance(method, Method) and method.sharing.iterates

    def _systems(self) -> set[System]:
        return super()._systems() | {anchor.system for anchor in self._anchors}

    def _attempt(self, method: Method, weights: Weights, targets: Targets, goal: Goal) -> Answer:
        uses_basis = method.sharing in (Sharing.STARTS, Sharing.FACTORS)
        if not uses_basis or weights.is_limit or not any(weights.values):
            return super()._attempt(method, weights, targets, goal)
        if targets not in self._bases:
            self._bases[targets] = Basis(self.model, targets)
        basis = self._bases[targets]
        if method.sharing is Sharing.STARTS:
            answer = self._from_projection(method, basis, weights, targets, goal)
        else:
            answer = self._from_anchor(method, basis, weights, targets, goal)
        if basis.is_empty and answer.x is not None and _passed(answer, goal):
            basis.seed(answer.x, goal.tol)
        return answer

    def _from_projection(
        self, method: Method, basis: Basis, weights: Weights, targets: Targets, goal: Goal
    ) -> Answer:
        system = self.system(method, weights)
        if basis.is_empty:
            return system.solve(targets, goal)
        start = basis.project(weights.array, method)
        answer = system.solve(targets, replace(goal, start=start))
        # Each vector slows all later passes, so a large basis takes only those that were dear.
        is_dear = basis.count < max(LARGE_BASIS, VECTORS_PER_ITERATION * answer.iterations)
        if answer.x is not None and answer.x is not start and answer.conflicts is None and is_dear:
            basis.add(answer.x, minus=start)
        return answer

    def _from_anchor(
        self, method: Method, basis: Basis, weights: Weights, targets: Targets, goal: Goal
    ) -> Answer:
        values = weights.array
        anchors = [anchor for anchor in self._anchors if anchor.method is method]
        nearest = min(anchors, key=lambda anchor: anchor.distance(values), default=None)
        if nearest is not None and (nearest.weights == values).all():
            return nearest.system.solve(targets, goal)
        own_factor = basis.is_empty or (goal.polish and self.model.size <= POLISH_UP_TO)
        near = nearest is not None and nearest.distance(values) <= REACH
        if nearest is not None and near and not own_factor:
            answer = nearest.solve(basis, values, targets, goal)
            if answer is not None:
                return answer
        self._make_room()
        system = self.system(method, weights)
        answer = system.solve(targets, goal)
        # Where x is not unique, a projection need not be the least-norm minimiser.
        if _passed(answer, goal) and answer.rank in (None, self.model.size):
            self._anchors.append(Anchor(method, values, system))
        return answer

    def _make_room(self) -> None:
        def held() -> int:
            return sum(anchor.system.nbytes for anchor in self._anchors)

        while (
            len(self._anchors) >= MAX_ANCHORS or held() > shared_bytes(self.model.memory_bytes) // 3
        ):
            self._anchors.pop(0)


def _passed(answer: Answer, goal: Goal) -> bool:
    return answer.conflicts is None and answer.error <= goal.tol
