"""Tries the planner's methods in turn, until one passes its check."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, Self

import numpy as np

from lsqfront.errors import ProblemError
from lsqfront_server.engine.backend.memory import TooLarge, current_room
from lsqfront_server.engine.backend.monitor import LimitReached, current, limit_message
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.planning import planner
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers import catalogue
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.shortage import NoRoomError


class Chain:
    """The methods prepared for one model, each with its latest system or reason to decline."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._plans: dict[tuple[bool, str | None], list[str]] = {}
        self._methods: dict[str, Method | Unsuited] = {}
        self._latest: dict[Method, tuple[Weights, System | str]] = {}
        self._used: set[Method] = set()

    def like(self, model: Model) -> Self:
        """A chain with this one's plans, for a model with other row weights: a Newton step."""
        other = type(self)(model)
        other._plans = self._plans
        return other

    def plan(self, many: bool, forced: str | None) -> None:
        if (many, forced) not in self._plans:
            self._plans[many, forced] = planner.plan(self.model, many, forced)

    def methods(
        self, many: bool = False, forced: str | None = None
    ) -> Iterator[tuple[str, Method]]:
        """The planned methods that accept the model, each prepared when it is first reached.

        They end early at a limit.
        """
        self.plan(many, forced)
        monitor, candidates = current(), self._candidates(many, forced)
        while True:
            try:
                with monitor.interruptible():
                    found = next(candidates, None)
            except LimitReached:
                if monitor.depth:
                    raise
                return
            if found is None:
                return
            monitor.announce(found[0])
            yield found

    def system(self, method: Method, weights: Weights) -> System:
        monitor = current()
        self._used.add(method)
        if method not in self._latest or self._latest[method][0] != weights:
            self._latest.pop(method, None)  # Two factors need not fit at once.
            try:
                with monitor.interruptible():
                    self._latest[method] = weights, method.at(weights)
            except Unsuited as refusal:
                self._latest[method] = weights, str(refusal)
            except LimitReached:
                if monitor.depth:
                    raise
                raise Unsuited(limit_message(monitor.limit)) from None
        if isinstance(system := self._latest[method][1], str):
            raise Unsuited(system)
        return system

    def solve(
        self,
        weights: Weights,
        rhs: RightHandSide,
        goal: Goal,
        many: bool = False,
        forced: str | None = None,
    ) -> Answer:
        """The first answer within `goal.tol` or proved infeasible; failing that, the best.

        At a limit, a solve that is nested in another raises `LimitReached` with that answer.
        """
        best = Answer(None, math.inf, method=forced or "none")
        reasons: dict[str, str] = {}
        monitor = current()
        goal = replace(goal, is_forced=True) if forced else goal
        with monitor.interruptible(), suppress(LimitReached):
            for name, answer in self._outcomes(weights, rhs, goal, many, forced):
                if isinstance(answer, Exception):
                    reasons[name] = f"declined ({answer})"
                else:
                    answer.method = name
                    if answer.conflicts is not None or goal.accepts(answer):
                        answer.attempts = self._attempts(name, reasons, many, forced)
                        return answer
                    detail = f" ({answer.message})" if answer.message else ""
                    reasons[name] = f"reached {answer.error:.1e}{detail}"
                    if best.x is None or answer.error < best.error:
                        best = answer
                monitor.check()
        best.attempts = self._attempts(best.method, reasons, many, forced)
        if monitor.limit:
            best = self._unfinished(best, rhs, goal, monitor.limit)
            if monitor.depth:
                raise LimitReached(best)
            return best
        tried = "; ".join(map(" ".join, reasons.items())) or "no method fits in memory"
        best.message = f"The error estimate is not within tol = {goal.tol:.1e}: {tried}."
        return best

    @property
    def nbytes(self) -> int:
        methods = [method for method in self._methods.values() if isinstance(method, Method)]
        held: list[Any] = [*methods, *self._systems(), *self.model.symbolic.values()]
        return sum(each.nbytes for each in held)

    def forget(self, rhs: RightHandSide) -> None:
        """Drops whatever is kept for this right-hand side."""

    def _build(self, name: str) -> Method:
        """A reduction solves its smaller models by chains of this one's own kind."""
        if name == "channels":
            from lsqfront_server.engine.planning.channels import SeparateChannels

            return SeparateChannels(self.model, type(self))
        if name == "levelled":
            from lsqfront_server.engine.planning.grounded import GroundedLaplacian

            return GroundedLaplacian(self.model, type(self))
        if name == "ldl":
            raise Unsuited("it does not serve within another method")
        return catalogue.build(name, self.model)

    def _candidates(self, many: bool, forced: str | None) -> Iterator[tuple[str, Method]]:
        seen = set()
        for planned in self._plans[many, forced]:
            current().check()
            method = self._prepared(planned)
            if forced and isinstance(method, Unsuited):
                kind = NoRoomError if isinstance(method, TooLarge) else ProblemError
                raise kind(f"Method {forced!r} cannot solve this problem: {method}")
            is_expensive = not forced and isinstance(method, Method) and method.is_expensive(many)
            for name in (planner.BEFORE_EXPENSIVE, planned) if is_expensive else (planned,):
                if name not in seen and isinstance(method := self._prepared(name), Method):
                    seen.add(name)
                    yield name, method

    def _attempts(
        self, last: str, reasons: dict[str, str], many: bool, forced: str | None
    ) -> tuple[tuple[str, str], ...]:
        """Those that declined the model itself, and those that were tried, in the planned order."""
        planned = self._plans.get((many, forced), [])
        earlier = takewhile(lambda name: name != last, planned if last in planned else ())
        outcomes = ((name, self._methods.get(name)) for name in earlier)
        declined = {
            name: f"declined ({why})" for name, why in outcomes if isinstance(why, Unsuited)
        }
        found = declined | reasons
        names = [name for name in dict.fromkeys([*planned, *found]) if name != last]
        return tuple((name, found[name]) for name in names if name in found)

    def _prepared(self, name: str) -> Method | Unsuited:
        """The method, or its reason for declining."""
        if name not in self._methods:
            try:
                with _answering_for_memory(name, is_limit=False):
                    self._methods[name] = self._build(name)
            except Unsuited as refusal:
                self._methods[name] = type(refusal)(str(refusal))  # Without its frames.
        return self._methods[name]

    def _systems(self) -> set[System]:
        return {system for _, system in self._latest.values() if isinstance(system, System)}

    def _outcomes(
        self, weights: Weights, rhs: RightHandSide, goal: Goal, many: bool, forced: str | None
    ) -> Iterator[tuple[str, Answer | Exception]]:
        """Each method's answer or refusal; then those that a new, forced method might better."""
        again = []
        for name, method in self.methods(many, forced):
            is_swayed = method.remembers and method in self._used
            attempt = partial(self._attempt, method, weights, rhs, goal)
            outcome = self._outcome(name, weights, attempt)
            is_spent = isinstance(outcome, Answer) and outcome.out_of_iterations
            if isinstance(outcome, Postponed) or (is_swayed and not is_spent):
                again.append(name)
            yield name, outcome

        def afresh(name: str) -> Answer:
            system = self._build(name).at(weights)
            return system.solve(rhs, replace(goal, is_forced=True))

        for name in again:
            current().announce(name)
            yield name, self._outcome(name, weights, partial(afresh, name))

    def _outcome(
        self, name: str, weights: Weights, attempt: Callable[[], Answer]
    ) -> Answer | Exception:
        monitor, is_whole = current(), False
        before = monitor.iterations
        try:
            with _answering_for_memory(name, weights.is_limit):
                answer = attempt()
            is_whole = not monitor.limit
        except Unsuited as refusal:
            is_whole = True
            return refusal.with_traceback(None)  # Its frames may hold a factor.
        except LimitReached:
            answer = Answer(None, math.inf)
        finally:
            if not is_whole and isinstance(method := self._methods.get(name), Method):
                self._latest.pop(method, None)  # It may have been building a part of itself.
        answer.iterations = monitor.iterations - before or answer.iterations
        return answer

    def _unfinished(self, best: Answer, rhs: RightHandSide, goal: Goal, limit: str) -> Answer:
        """The best answer so far, or else the start."""
        model = self.model
        if best.x is None and goal.needs_x:
            start = np.zeros(model.size) if goal.start is None else goal.start
            x = start if model.bounds is None else np.clip(start, *model.bounds)
            best = Answer(x, math.inf, iterations=best.iterations, method=best.method)
            if not x.any():  # The first product with an operator can take seconds.
                pairs = zip(model.terms, rhs.terms, strict=True)
                best.costs = np.array([0.0 if b is None else dot(b, t.weigh(b)) for t, b in pairs])
        # Methods measure against their own x, which may still be far longer than the answer.
        error = best.error / (1 - best.error) if best.error < 1 else math.inf
        return replace(best, error=error, out_of_iterations=True, message=limit_message(limit))

    def _attempt(self, method: Method, weights: Weights, rhs: RightHandSide, goal: Goal) -> Answer:
        return self.system(method, weights).solve(rhs, goal)


@contextmanager
def _answering_for_memory(name: str, is_limit: bool) -> Iterator[None]:
    """Names the innermost method that runs out, and leaves it out when the engine starts again."""
    room = current_room()
    if (name, is_limit) in room.exhausted:
        raise TooLarge("it ran out of memory")
    try:
        yield
    except MemoryError:
        room.culprit = room.culprit or (name, is_limit)
        raise
