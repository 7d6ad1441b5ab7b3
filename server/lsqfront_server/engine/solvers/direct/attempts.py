"""A system that falls back on sturdier ways to solve, each built only when it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Protocol

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.direct.stages import Stages


class Attempt(Protocol):
    @property
    def nbytes(self) -> int: ...

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer: ...


class Attempts(System):
    """Raises `Unsuited` if every builder does."""

    def __init__(self, builders: Iterable[Callable[[], Attempt]]) -> None:
        self._builders = iter(builders)
        self._built: list[Attempt] = []
        self._refusal = ""
        if not self._build_next():
            raise Unsuited(self._refusal)

    @property
    def stages(self) -> Stages:
        """The first attempt that works in stages."""
        while not (found := [attempt for attempt in self._built if isinstance(attempt, Stages)]):
            if not self._build_next():
                raise Unsuited(self._refusal)
        return found[0]

    @property
    def nbytes(self) -> int:
        return sum(attempt.nbytes for attempt in self._built)

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        answers: list[Answer] = []
        while len(answers) < len(self._built) or self._build_next():
            answers.append(answer := self._built[len(answers)].solve(rhs, goal))
            if answer.error <= goal.tol or answer.conflicts is not None:
                return answer
        return min(answers, key=lambda answer: answer.error)

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        return self.stages.solve_gradient(gradient, tol=1e-7)

    def restoring_step(self, residuals: RightHandSide) -> Array:
        return self.stages.restoring_step(residuals)

    def _build_next(self) -> bool:
        current().check()
        for build in self._builders:
            try:
                with np.errstate(all="ignore"):
                    self._built.append(build())
                return True
            except Unsuited as refusal:
                self._refusal = str(refusal)
            except BaseException:  # It was interrupted, so a later solve tries it again.
                self._builders = chain([build], self._builders)
                raise
        return False
