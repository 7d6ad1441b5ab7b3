"""Runs a formula's tape: first the steps for its residuals, then those for its Jacobian."""

from __future__ import annotations

import cmath
import math
import operator
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.callback import Callback
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.nonlinear.formula.derivatives import chain, differentiate
from lsqfront_server.engine.nonlinear.formula.functions import Kernel
from lsqfront_server.engine.nonlinear.formula.grammar import read
from lsqfront_server.engine.nonlinear.formula.tape import Tape
from lsqfront_server.engine.nonlinear.residual import Matrix

Step = tuple[Kernel, int, tuple[int, ...], tuple[int, ...]]
"""A kernel, its result's slot, its arguments' slots, and the slots that it is the last to read."""


class Formula(Callback):
    """Evaluates a formula as if it were a callable with a Jacobian."""

    def __init__(self, problem: NonlinearProblem, memory_bytes: int) -> None:
        tape = Tape(problem.size, memory_bytes)
        result = read(problem, tape)
        jacobian = differentiate(tape, result)
        self._shape = result.size, problem.size
        self._result, self._entries = result.slot, jacobian.entries.slot
        self._is_full = jacobian.columns.size == math.prod(self._shape)
        index_type = np.int32 if max(jacobian.columns.size, problem.size) < 2**31 else np.int64
        self._pattern = jacobian.columns.astype(index_type), jacobian.starts.astype(index_type)
        steps, used = _schedule(tape, {self._result, self._entries})
        self._constants = [node.value if node.slot in used else None for node in tape.nodes]
        self._value_steps = [step for step in steps if step[1] <= result.slot]
        self._careful_steps = steps[len(self._value_steps) :]
        # Plain products are quicker than `chain`, and differ from it only where they give NaN.
        self._quick_steps = [
            (operator.mul, *step[1:]) if step[0] is chain else step for step in self._careful_steps
        ]
        self._latest: tuple[bytes, list[Any]] = (b"", [])

    @property
    def has_jacobian(self) -> bool:
        return True

    def residuals(self, points: Array) -> Array:
        return np.array([self._evaluate(x)[self._result] for x in points])

    def jacobian(self, x: Array) -> Matrix:
        key, slots = self._latest
        if key != x.tobytes():
            slots = self._evaluate(x)
        entries = _run(self._quick_steps, slots.copy())[self._entries]
        if not cmath.isfinite(entries @ entries):
            entries = _run(self._careful_steps, slots.copy())[self._entries]
        if self._is_full:
            return entries.reshape(self._shape)
        return sp.csr_array((entries, *self._pattern), shape=self._shape)

    def _evaluate(self, x: Array) -> list[Any]:
        slots = self._constants.copy()
        slots[0] = x
        self._latest = x.tobytes(), _run(self._value_steps, slots)
        return slots


def _schedule(tape: Tape, results: set[int]) -> tuple[list[Step], set[int]]:
    """The steps that the results need, and every slot that they touch."""
    used, steps = set(results), []
    for kernel, slot, arguments in reversed(tape.steps):
        if slot in used:
            steps.append((kernel, slot, arguments, tuple(set(arguments) - used)))
            used.update(arguments)
    return steps[::-1], used


def _run(steps: list[Step], slots: list[Any]) -> list[Any]:
    fetch = slots.__getitem__
    for kernel, slot, arguments, spent in steps:
        slots[slot] = kernel(*map(fetch, arguments))
        for finished in spent:
            slots[finished] = None  # The next array reuses this memory while it is in the cache.
    return slots
