"""Tries the planner's methods in turn, until one passes its check."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from lsqfront.errors import ProblemError
from lsqfront_server.engine import planner
from lsqfront_server.engine.method import Answer, Goal, Method, System, Unsuited
from lsqfront_server.engine.model import Model, Targets
from lsqfront_server.engine.weights import Weights


class Chain:
    """The methods prepared for one model, each with its latest system or reason to decline."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._plans: dict[tuple[bool, str | None], list[str]] = {}
        self._methods: dict[str, Method | str] = {}
        self._latest: dict[Method, tuple[Weights, System | str]] = {}

    def methods(
        self, many: bool = False, forced: str | None = None
    ) -> Iterator[tuple[str, Method]]:
        """The planned methods that accept the model, each prepared when it is first reached."""
        if (many, forced) not in self._plans:
            self._plans[many, forced] = planner.plan(self.model, many, forced)
        seen = set()
        for planned in self._plans[many, forced]:
            method = self._prepared(planned)
            if forced and isinstance(method, str):
                raise ProblemError(f"Method {forced!r} cannot solve this problem: {method}")
            quicker = () if forced or isinstance(method, str) else method.quicker(many)
            for name in (*quicker, planned):
                if name not in seen and isinstance(method := self._prepared(name), Method):
                    seen.add(name)
                    yield name, method

    def system(self, method: Method, weights: Weights) -> System:
        if method not in self._latest or self._latest[method][0] != weights:
            self._latest.pop(method, None)  # Two factors need not fit at once.
            try:
                self._latest[method] = weights, method.at(weights)
            except Unsuited as refusal:
                self._latest[method] = weights, str(refusal)
        if isinstance(system := self._latest[method][1], str):
            raise Unsuited(system)
        return system

    def solve(
        self,
        weights: Weights,
        targets: Targets,
        goal: Goal,
        many: bool = False,
        forced: str | None = None,
    ) -> Answer:
        """The first answer within `goal.tol` or proved infeasible; failing that, the best."""
        best = Answer(None, math.inf, method=forced or "none")
        reasons = []
        goal = replace(goal, is_forced=True) if forced else goal
        for name, method in self.methods(many, forced):
            try:
                answer = self._attempt(method, weights, targets, goal)
            except (Unsuited, MemoryError) as refusal:
                reasons.append(f"{name} declined ({refusal})")
                continue
            answer.method = name
            if answer.conflicts is not None or answer.error <= goal.tol:
                return answer
            detail = f" ({answer.message})" if answer.message else ""
            reasons.append(f"{name} reached {answer.error:.1e}{detail}")
            if best.x is None or answer.error < best.error:
                best = answer
        tried = "; ".join(reasons) or "no method fits in memory"
        best.message = f"The error estimate is not within tol = {goal.tol:.1e}: {tried}."
        return best

    @property
    def nbytes(self) -> int:
        methods = [method for method in self._methods.values() if isinstance(method, Method)]
        return sum(m.nbytes for m in methods) + sum(system.nbytes for system in self._systems())

    def _prepared(self, name: str) -> Method | str:
        """The method, or its reason for declining."""
        if name not in self._methods:
            try:
                self._methods[name] = planner.build(name, self.model)
            except (Unsuited, MemoryError) as refusal:
                self._methods[name] = str(refusal)
        return self._methods[name]

    def _systems(self) -> set[System]:
        return {system for _, system in self._latest.values() if isinstance(system, System)}

    def _attempt(self, method: Method, weights: Weights, targets: Targets, goal: Goal) -> Answer:
        return self.system(method, weights).solve(targets, goal)
