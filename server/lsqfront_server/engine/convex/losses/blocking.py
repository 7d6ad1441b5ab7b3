"""Least fuel or least peak over a long horizon, whose states matter only at a few times.

Move blocking (Cagienard and others, 2007) gives each run of steps one input, which leaves a short
trajectory for the interior point. Its multipliers give Lawden's primer vector p = Bᵀλ at every
step, and so a bound on the true minimum. Blocks are split where that bound is loose, and their
inputs turn as p does.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import Dynamics, Outputs
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.losses import blocking_kernels as kernels
from lsqfront_server.engine.convex.losses.method import LossInteriorPoint
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Limit, Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.solvers.riccati.structure import trajectory_of

FIRST_PIECES, PIECES = 8, 6
"""Into which the steps between two given times are split at first, and a loose block later."""
LEAST_GAIN = 8
"""With fewer steps for each block, the rounds together take as long as the whole problem."""
MAX_ROUNDS = 16
"""A block of a million steps is down to single ones in half as many."""
STRAIGHT = 1e-3
"""A block over which p loses less of its length by turning needs no split, only its headings."""


class MoveBlocking(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if (trajectory := trajectory_of(model)) is None or model.bounds is not None:
            raise Unsuited("it needs a trajectory from a given start, with no bounds")
        self.dynamics, self.dynamics_part = dynamics, _ = trajectory[:2]
        self.layout = layout = dynamics.layout
        parts = [*model.parts, *(limit.part for limit in model.limits)]
        times, running = [np.array([0, layout.steps])], []
        for number, outputs in enumerate(part.operator for part in parts):
            if not (isinstance(outputs, Outputs) and outputs.layout == layout):
                if outputs is not dynamics:
                    raise Unsuited(f"{parts[number].name!r} is not an Outputs of the trajectory")
            elif outputs.source == "state" and outputs.times is not None:
                times.append(outputs.times)
            else:
                running.append(number)
        self.times = np.unique(np.concatenate(times))
        if self.times.size * FIRST_PIECES * LEAST_GAIN > layout.steps:
            raise Unsuited("its states matter at too many of the steps")
        self.effort, self.cap = self._running(running, parts)
        self.root = cast(Outputs, parts[self.effort].operator).C
        self.A = np.ascontiguousarray(dynamics.A.reshape(-1, layout.states, layout.states)).copy()
        self.B = (dynamics.B @ np.linalg.inv(self.root)).reshape(-1, layout.states, layout.inputs)

    def at(self, weights: Weights) -> System:
        if not weights.values[self.effort]:
            raise Unsuited("the inputs have no cost")
        return _Rounds(self, weights)

    def _running(self, numbers: list[int], parts: list[WeightedOperator]) -> tuple[int, int | None]:
        """The term on the inputs' length, and among the limits the one on it, if any."""
        model, inputs = self.model, self.layout.inputs
        if not 0 < len(numbers) <= 2 or numbers[0] >= len(model.terms):
            raise Unsuited("it takes one running cost, and one running limit")
        term, first = parts[numbers[0]], parts[numbers[0]].operator
        assert isinstance(first, Outputs)
        loss, cap = term.loss, numbers[1] - len(model.parts) if numbers[1:] else None
        by_step = np.arange(term.rows) // inputs
        if not (
            loss
            and loss.kind != "huber"
            and term.row_weights is None
            and (first.source, first.C.shape) == ("input", (inputs, inputs))
            and first.times is None
            and np.array_equal(loss.labels(term.rows), by_step)
            and np.linalg.cond(first.C) < 1e6
        ):
            raise Unsuited("its running cost is not the sum or the peak of the inputs' lengths")
        if cap is not None:
            other = parts[numbers[1]].operator
            assert isinstance(other, Outputs)
            is_alike = other.source == "input" and other.times is None
            if not (cap >= 0 and is_alike and np.array_equal(other.C, first.C)) or not (
                np.array_equal(np.asarray(model.limits[cap].labels), by_step)
            ):
                raise Unsuited("its running limit is not on the same lengths")
        return numbers[0], cap


class _Rounds(System):
    def __init__(self, method: MoveBlocking, weights: Weights) -> None:
        self._method, self._weights = method, weights
        loss = method.model.terms[method.effort].loss
        self._is_peak = loss is not None and loss.kind == "max"
        self._price = weights.values[method.effort] / 2

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, layout = self._method, self._method.layout
        place = method.dynamics_part - len(rhs.terms)
        radius, centre = (
            (np.array([math.inf]), None) if method.cap is None else rhs.limits[method.cap]
        )
        sides = rhs.terms[method.effort], rhs.constraints[place], centre
        if radius.size > 1 or any(side is not None for side in sides):
            raise Unsuited("its steps differ in their targets, drift or limits")
        edges = _split(method.times, np.ones(method.times.size - 1, bool), FIRST_PIECES)
        headings = np.zeros((layout.steps, layout.inputs))
        for _ in range(MAX_ROUNDS):
            model = self._coarse(edges, headings)
            system = LossInteriorPoint(model, lambda _: None).at(self._weights)
            answer = system.solve(rhs, Goal(goal.tol / 4))
            if answer.x is None or answer.costs is None or not answer.error <= goal.tol / 2:
                break
            dynamics = cast(Dynamics, model.constraints[place].operator)
            coarse = dynamics.layout
            last = np.reshape(np.asarray(answer.multipliers[place]), (coarse.steps, -1))
            costates, primers = kernels.costates(method.A, method.B, edges, last)
            lengths = np.sqrt(np.einsum("ij,ij->i", primers, primers))
            joined = np.linalg.norm(np.einsum("bij,bi->bj", dynamics.B, last), axis=1)
            cost = float(self._weights.array @ answer.costs) / 2
            losses, lost = self._losses(edges, lengths, joined, radius.item(), cost)
            error = (1 + answer.error) / (1 - lost) - 1 if lost < 1 else math.inf
            inputs = coarse.read(answer.x, "input")
            if error <= goal.tol:
                states = coarse.read(answer.x, "state")
                return self._expanded(
                    replace(answer, error=error),
                    edges,
                    headings,
                    states,
                    inputs,
                    (costates, primers),
                )
            edges, headings = self._refined(edges, primers, lengths, inputs, losses > goal.tol / 4)
            if edges.size * LEAST_GAIN > layout.steps:
                break
        raise Unsuited("its blocks did not settle")

    @np.errstate(divide="ignore", invalid="ignore")
    def _losses(
        self, edges: Array, lengths: Array, joined: Array, radius: float, cost: float
    ) -> tuple[Array, float]:
        """The share of the coarse dual bound that the fine one lacks: by block, and in all.

        A block's is scaled as if all were like it.
        """
        price, firsts = self._price, edges[:-1]
        if self._is_peak:
            each = (np.add.reduceat(lengths, firsts) - joined) / price
            return each * each.size, max(1 - price / lengths.sum(), 0.0)
        each = np.maximum.reduceat(lengths, firsts) / price - 1
        if radius == math.inf:
            return each, max(1 - 1 / (1 + each.max()), 0.0)
        excess = np.add.reduceat(np.maximum(lengths - price, 0.0), firsts)
        each = radius * (excess - np.maximum(joined - price * np.diff(edges), 0.0)) / cost
        return each * each.size, float(np.abs(each).sum())

    def _refined(
        self, edges: Array, primers: Array, lengths: Array, inputs: Array, is_loose: Array
    ) -> tuple[Array, Array]:
        """New edges and headings. Only an input that p drives to its peak or limit follows p."""
        firsts, sizes = edges[:-1], np.linalg.norm(inputs, axis=1)
        is_driven = sizes >= (1 - STRAIGHT) * sizes.max()
        along = np.linalg.norm(np.add.reduceat(primers, firsts), axis=1)
        is_straight = along >= (1 - STRAIGHT) * np.add.reduceat(lengths, firsts)
        least = np.maximum.reduceat(lengths, firsts) / 2 if self._is_peak else self._price
        is_straight &= np.minimum.reduceat(lengths, firsts) > least
        is_split = is_loose & ~(is_driven & is_straight)
        peaks = [
            a + lengths[a:b].argmax()
            for a, b in zip(firsts[is_split], edges[1:][is_split], strict=True)
        ]
        more = np.array([] if self._is_peak else peaks, np.int64)
        scales = np.repeat(is_driven, np.diff(edges)) / np.maximum(lengths, 1e-300)
        return np.unique(np.r_[_split(edges, is_split, PIECES), more, more + 1]), primers * scales[
            :, None
        ]

    def _coarse(self, edges: Array, headings: Array) -> Model:
        method, model, layout = self._method, self._method.model, self._method.layout
        A, B = np.split(
            kernels.joined(method.A, method.B, headings, edges), [layout.states], axis=2
        )
        if not np.isfinite(A).all() or not np.isfinite(B).all():
            raise Unsuited("its dynamics grow too fast")
        dynamics = Dynamics(A, B, edges.size - 1, layout.groups)

        def coarse(part: WeightedOperator) -> WeightedOperator:
            outputs = part.operator
            if not isinstance(outputs, Outputs):
                return replace(part, operator=dynamics, reports_multipliers=True)
            if outputs.times is not None:
                return replace(
                    part, operator=dynamics.outputs(outputs.C, edges.searchsorted(outputs.times))
                )
            loss = part.loss and replace(part.loss, groups=layout.inputs)
            shares = (
                np.repeat(1.0 * np.diff(edges), layout.inputs)
                if loss and not self._is_peak
                else None
            )
            operator = dynamics.outputs(np.eye(layout.inputs), source="input")
            return replace(part, operator=operator, row_weights=shares, loss=loss)

        by_block = np.repeat(np.arange(edges.size - 1), layout.inputs)
        limits = (
            Limit(coarse(limit.part), by_block if number == method.cap else limit.labels)
            for number, limit in enumerate(model.limits)
        )
        terms, constraints = (
            tuple(map(coarse, parts)) for parts in (model.terms, model.constraints)
        )
        size, memory = dynamics.layout.size, model.memory_bytes
        return Model(size, terms, constraints, memory_bytes=memory, limits=tuple(limits))

    def _expanded(
        self,
        answer: Answer,
        edges: Array,
        headings: Array,
        coarse: Array,
        v: Array,
        duals: tuple[Array, Array],
    ) -> Answer:
        method, model, (costates, primers) = self._method, self._method.model, duals
        states, inputs, misses = kernels.simulated(
            method.A, method.B, headings, edges, coarse, v.copy()
        )
        unmet = np.abs(misses).max(axis=0) / np.abs(states).max(axis=0).clip(1e-300)
        multipliers = list(answer.multipliers)
        place = method.dynamics_part - len(model.terms)
        multipliers[place] = (
            costates.ravel() if model.constraints[place].reports_multipliers else None
        )
        if (
            method.cap is not None
            and multipliers[own := len(model.constraints) + method.cap] is not None
        ):
            price = math.inf if self._is_peak else self._price
            multipliers[own] = np.maximum(np.linalg.norm(primers, axis=1) - price, 0.0)
        x = method.layout.joined(states, inputs @ np.linalg.inv(method.root).T)
        error = max(answer.error, unmet.max())
        return Answer(x, error, answer.costs, tuple(multipliers))


def _split(edges: Array, is_split: Array, pieces: int) -> Array:
    inner = (
        edges[:-1][is_split, None] + np.diff(edges)[is_split, None] * np.arange(pieces) // pieces
    )
    return np.union1d(edges, inner)
