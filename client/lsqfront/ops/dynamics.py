"""Operators on a trajectory: states s₀ … s_T and inputs u₀ … u_(T−1), held in one flat x.

`groups` splits the state into runs of entries, such as position and velocity. x holds each group
as a (T + 1, size) array, and then the inputs as a (T, inputs) array.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import (
    Array,
    Sparse,
    as_count,
    as_finite_real,
    as_real,
    as_shape,
    assign,
    frozen,
)
from lsqfront.errors import ProblemError
from lsqfront.ops.base import Operator

MAX_STEPS = 10**12


@dataclass(frozen=True)
class Layout:
    """Where the states and inputs lie in x."""

    steps: int
    groups: tuple[int, ...]
    inputs: int

    @cached_property
    def states(self) -> int:
        return sum(self.groups)

    @cached_property
    def size(self) -> int:
        return (self.steps + 1) * self.states + self.steps * self.inputs

    @property
    def widths(self) -> tuple[int, ...]:
        """The entries for one time in each block: each group of states, then the inputs."""
        return *self.groups, self.inputs

    @property
    def spans(self) -> list[slice]:
        """The run of x that each block takes."""
        starts = [(self.steps + 1) * entries for entries in accumulate(self.groups, initial=0)]
        return [slice(start, stop) for start, stop in pairwise([*starts, self.size])]

    def views(self, x: Array) -> list[Array]:
        """Each block of x, with a row for each time."""
        return [x[span].reshape(-1, n) for span, n in zip(self.spans, self.widths, strict=True)]

    def read(self, x: Array, source: str, times: Array | slice = slice(None)) -> Array:
        """The states or the inputs, with a row for each of `times`."""
        *groups, inputs = self.views(x)
        return inputs[times] if source == "input" else np.hstack([g[times] for g in groups])

    def joined(self, states: Array, inputs: Array) -> Array:
        """The flat x that holds these states and inputs."""
        groups = np.split(states, np.cumsum(self.groups)[:-1], axis=1)
        return np.concatenate([part.ravel() for part in (*groups, inputs)])

    def columns(self, source: str, times: Array) -> Array:
        """The places in x of the states or the inputs, with a row for each of `times`."""
        *groups, inputs = zip(self.spans, self.widths, strict=True)
        blocks = [inputs] if source == "input" else groups
        return np.hstack([span.start + n * times[:, None] + np.arange(n) for span, n in blocks])


@dataclass(frozen=True, eq=False)
class Dynamics(Operator):
    """The rows sₜ₊₁ − A sₜ − B uₜ for each of `steps` steps, in order of time.

    A and B are matrices, or stacks with a matrix for each step.
    """

    A: Array
    B: Array
    steps: int
    groups: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        steps = as_steps(self.steps)
        A, B = as_matrices(self.A, "A", steps), as_matrices(self.B, "B", steps)
        states = A.shape[-1]
        if A.shape[-2] != states or B.shape[-2] != states:
            raise ProblemError(
                f"A has shape {A.shape} and B has shape {B.shape}; "
                "A must be square, and B needs a row for each state."
            )
        groups = as_shape(self.groups, "A group's size") or (states,)
        if sum(groups) != states:
            raise ProblemError(f"The groups {groups} must add up to the {states} states.")
        assign(self, A=A, B=B, steps=steps, groups=groups)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.steps, self.groups, self.B.shape[-1])

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.steps * self.layout.states, self.layout.size

    @property
    def entries(self) -> float:
        return self.shape[0] + _nonzeros(self.A, self.steps) + _nonzeros(self.B, self.steps)

    def outputs(self, C: Any, times: Any = None, source: str = "state") -> Outputs:
        """C times the state, or the input, of this trajectory at `times` or at every time."""
        return Outputs(C, self.steps, self.groups, self.layout.inputs, source, times)

    def apply(self, x: Array) -> Array:
        states, inputs = self.layout.read(x, "state"), self.layout.read(x, "input")
        return (states[1:] - apply_each(self.A, states[:-1]) - apply_each(self.B, inputs)).ravel()

    def adjoint(self, y: Array) -> Array:
        rows = y.reshape(self.steps, -1)
        states = np.pad(rows, ((1, 0), (0, 0)))
        states[:-1] -= apply_each(self.A.mT, rows)
        return self.layout.joined(states, -apply_each(self.B.mT, rows))

    def to_sparse(self) -> Sparse:
        times = np.arange(self.steps)
        following = self.outputs(np.eye(self.layout.states), times + 1).to_sparse()
        moved = self.outputs(self.A, times).to_sparse()
        return following - moved - self.outputs(self.B, source="input").to_sparse()


@dataclass(frozen=True, eq=False)
class Outputs(Operator):
    """The rows C sₜ, or C uₜ where `source` is "input", for each of `times` in the order given.

    With no `times`, every time counts. C is a matrix, or a stack with a matrix for each time.
    `Dynamics.outputs` fills in the fields that describe the trajectory.
    """

    C: Array
    steps: int
    groups: tuple[int, ...]
    inputs: int
    source: str = "state"
    times: Array | None = None

    def __post_init__(self) -> None:
        assign(self, steps=as_steps(self.steps), inputs=as_count(self.inputs, "inputs"))
        assign(self, groups=as_shape(self.groups, "A group's size"))
        if self.source not in ("state", "input"):
            raise ProblemError(f"The source must be 'state' or 'input', not {self.source!r}.")
        if self.times is not None:
            assign(self, times=as_times(self.times, self._all_times - 1))
        assign(self, C=as_matrices(self.C, "The output matrix", self.count))
        width = self.inputs if self.source == "input" else self.layout.states
        if self.C.shape[-1] != width:
            raise ProblemError(
                f"The output matrix has {self.C.shape[-1]} columns; "
                f"it needs {width}, one for each {self.source}."
            )

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.steps, self.groups, self.inputs)

    @cached_property
    def count(self) -> int:
        """The number of times."""
        return self._all_times if self.times is None else len(self.times)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.count * self.C.shape[-2], self.layout.size

    @property
    def entries(self) -> float:
        return _nonzeros(self.C, self.count)

    def apply(self, x: Array) -> Array:
        times = slice(None) if self.times is None else self.times
        return apply_each(self.C, self.layout.read(x, self.source, times)).ravel()

    def adjoint(self, y: Array) -> Array:
        pulled = apply_each(self.C.mT, y.reshape(self.count, -1))
        x = np.zeros(self.layout.size, pulled.dtype)
        np.add.at(x, self._columns().ravel(), pulled.ravel())
        return x

    def to_sparse(self) -> Sparse:
        height, width = self.C.shape[-2:]
        stack = self.C.reshape(-1, height, width)
        rows, columns = np.nonzero(stack.any(axis=0))
        values = np.broadcast_to(stack[:, rows, columns], (self.count, rows.size)).flatten()
        index_type = sp.get_index_dtype(maxval=max(*self.shape, values.size))
        lengths = np.tile(np.bincount(rows, minlength=height), self.count)
        starts = np.append(0, np.cumsum(lengths)).astype(index_type)
        indices = self._columns().astype(index_type)[:, columns].ravel()
        return sp.csr_array((values, indices, starts), shape=self.shape)

    @property
    def _all_times(self) -> int:
        return self.steps + (self.source == "state")

    def _columns(self) -> Array:
        times = np.arange(self.count) if self.times is None else self.times
        return self.layout.columns(self.source, times)


def apply_each(matrices: Array, rows: Array) -> Array:
    """Each row times its own matrix of a stack, or times the one matrix."""
    if matrices.ndim == 2:
        return np.dot(rows, matrices.T)
    return np.asarray(np.einsum("tij,tj->ti", matrices, rows))


def as_steps(value: Any) -> int:
    steps = as_count(value, "The number of steps")
    if steps > MAX_STEPS:
        raise ProblemError(f"There are {steps} steps; the limit is {MAX_STEPS}.")
    return steps


def as_times(values: Any, last: int = MAX_STEPS) -> Array:
    """Whole numbers of steps, from 0 to `last`."""
    times = np.atleast_1d(as_real(values, "times"))
    if times.ndim != 1 or times.size == 0:
        raise ProblemError(f"times must be a list of at least one time, not shape {times.shape}.")
    wrong = (times != np.round(times)) | (times < 0) | (times > last)
    if wrong.any():
        raise ProblemError(
            f"times holds {times[wrong][0]:g} at index {wrong.argmax()}; "
            f"a time is a whole number of steps from 0 to {last}."
        )
    return frozen(times.astype(np.int64))


def as_matrices(values: Any, what: str, count: int) -> Array:
    """One real matrix, or a stack of `count`."""
    matrices = as_finite_real(values, what)
    if matrices.ndim < 2 or matrices.size == 0 or matrices.shape[:-2] not in ((), (count,)):
        raise ProblemError(
            f"{what} has shape {matrices.shape}; give one matrix, or a stack of {count}."
        )
    return matrices


def _nonzeros(matrices: Array, times: int) -> float:
    return float(np.count_nonzero(matrices)) * (times if matrices.ndim == 2 else 1)
