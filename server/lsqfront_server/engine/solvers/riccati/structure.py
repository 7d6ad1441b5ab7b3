"""Reads a model as dynamics, a start, costs at every step, and rows at single times."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.dynamics import Dynamics, Outputs, apply_each
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.riccati.precision import Wide, wide


@dataclass(frozen=True, eq=False)
class Running:
    """A cost on the state or the input at every step. Its row weights have a row for each."""

    term: int
    source: str
    C: Array
    row_weights: Array | None = None
    is_identity: bool = False
    """Whether it is one half of a term on all of x."""

    @property
    def varies(self) -> bool:
        return self.C.ndim == 3 or self.row_weights is not None


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows c·sₜ, each at one time, as an array for each attribute."""

    times: Array
    C: Array

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Array) -> Rows:
        return Rows(self.times[chosen], self.C[chosen])


class Trajectory(NamedTuple):
    """With the numbers, in `Model.parts`, of the dynamics and of the start."""

    dynamics: Dynamics
    dynamics_part: int
    start_part: int


def trajectory_of(model: Model) -> Trajectory | None:
    constraints = list(enumerate((part.operator for part in model.constraints), len(model.terms)))
    found = [(index, each) for index, each in constraints if isinstance(each, Dynamics)]
    if len(found) != 1:
        return None
    ((dynamics_part, dynamics),) = found
    for index, outputs in constraints:
        if (
            isinstance(outputs, Outputs)
            and (outputs.layout, outputs.source) == (dynamics.layout, "state")
            and outputs.times is not None
            and np.array_equal(outputs.times, [0])
            and np.array_equal(outputs.C, np.eye(dynamics.layout.states))
        ):
            return Trajectory(dynamics, dynamics_part, index)
    return None


class Structure:
    """Parts are numbered as in `Model.parts`: terms, then constraints.

    Where a term repeats a time, its equal rows merge into one that aims at their weighted mean.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        if model.bounds is not None:
            raise Unsuited("it cannot keep bounds")
        numbered = list(enumerate(model.parts))
        if (trajectory := trajectory_of(model)) is None:
            raise Unsuited("it needs one Dynamics constraint, and one that fixes the whole start")
        self.dynamics, self.dynamics_part, self.start_part = trajectory
        self.layout = self.dynamics.layout
        if any(block not in self.layout.spans for block in model.blocks):
            raise Unsuited("the blocks are not the states and the inputs")

        self.running = self._whole_norm(len(model.terms))
        """The first two make up ‖x‖², as a term after the model's last."""
        self.places: dict[int, Array] = {}
        """For each part with rows at single times, where they lie among `rows`."""
        self._merged: set[int] = set()
        self.rows = Rows(np.zeros(0, np.int64), np.zeros((0, self.layout.states)))
        for index, part in numbered:
            if index not in (self.dynamics_part, self.start_part):
                self._read(index, part)
        self.owners = np.zeros(len(self.rows), np.int64)
        self.row_weights = np.zeros(len(self.rows))
        for index, places in self.places.items():
            self.owners[places] = index
            np.add.at(self.row_weights, places, model.parts[index].weigh(np.ones(len(places))))
        self.is_constraint = self.owners >= len(model.terms)

    def side(self, rhs: RightHandSide, part: int) -> Array:
        """The right-hand side of a part."""
        side = (rhs.terms + rhs.constraints)[part]
        return np.zeros(self.model.parts[part].rows) if side is None else side

    def values(self, rhs: RightHandSide) -> Array:
        """What each of `rows` aims at."""
        values = np.zeros(len(self.rows), Wide)
        for index, places in self.places.items():
            side = wide(self.side(rhs, index))
            values[places] = side
            if index not in self._merged:
                continue
            # Averaging the differences leaves a value that was merely repeated as it is.
            offsets = self.model.parts[index].weigh(side - values[places])
            totals = self.row_weights[places]
            np.add.at(values, places, offsets / np.where(totals > 0, totals, 1))
        return values

    def reference(self, cost: Running, rhs: RightHandSide) -> Array | None:
        """What a running cost aims at, with a row for each time."""
        side = (*rhs.terms, None)[cost.term]
        if side is None:
            return None
        if cost.is_identity:
            return self.layout.read(side, cost.source)
        return side.reshape(-1, cost.C.shape[-2])

    def running_costs(self, rhs: RightHandSide, states: Array, inputs: Array) -> Array:
        costs = np.zeros(len(self.running))
        for index, cost in enumerate(self.running):
            misfit = states if cost.source == "state" else inputs
            if not cost.is_identity:
                misfit = apply_each(cost.C, misfit)
            if (reference := self.reference(cost, rhs)) is not None:
                misfit = misfit - reference
            weighted = misfit if cost.row_weights is None else cost.row_weights * misfit
            costs[index] = np.vdot(misfit, weighted)
        return costs

    def is_uniform(self, rhs: RightHandSide) -> bool:
        """Whether every step is like every other, with no drift and no reference to track."""
        sides = (*rhs.terms, None)
        sources = [sides[cost.term] for cost in self.running]
        sources.append(rhs.constraints[self.dynamics_part - len(rhs.terms)])
        return (
            self.dynamics.A.ndim == self.dynamics.B.ndim == 2
            and not any(cost.varies for cost in self.running)
            and not any(side is not None and side.any() for side in sources)
        )

    def _whole_norm(self, term: int, weights: Array | None = None) -> list[Running]:
        costs = []
        for source, width in ("state", self.layout.states), ("input", self.layout.inputs):
            rows = None if weights is None else self.layout.read(weights, source)
            if rows is None or rows.any():
                costs.append(Running(term, source, np.eye(width), rows, is_identity=True))
        return costs

    def _read(self, index: int, part: WeightedOperator) -> None:
        outputs, weights = part.operator, part.row_weights
        is_term = index < len(self.model.terms)
        if is_term and isinstance(outputs, Identity):
            self.running += self._whole_norm(index, weights)
        elif not isinstance(outputs, Outputs) or outputs.layout != self.layout:
            raise Unsuited(f"{part.name!r} is not an Outputs of the trajectory")
        elif is_term and outputs.times is None:
            weights = None if weights is None else weights.reshape(outputs.count, -1)
            self.running.append(Running(index, outputs.source, outputs.C, weights))
        elif outputs.times is not None and outputs.source == "state":
            height, width = outputs.C.shape[-2:]
            C = np.broadcast_to(outputs.C, (outputs.count, height, width)).reshape(-1, width)
            if is_term and not np.diff(np.sort(outputs.times)).all():
                self._merged.add(index)
            self._add_rows(index, Rows(np.repeat(outputs.times, height), C))
        else:
            raise Unsuited(f"{part.name!r} is neither a running cost nor a target on the state")

    def _add_rows(self, index: int, rows: Rows) -> None:
        places = np.arange(len(rows))
        if index in self._merged:
            keys = np.column_stack([rows.times, rows.C])
            whole_rows = np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}").ravel()
            _, first, places = np.unique(whole_rows, return_index=True, return_inverse=True)
            rows = rows[first]
        self.places[index] = len(self.rows) + places
        self.rows = Rows(np.append(self.rows.times, rows.times), np.vstack([self.rows.C, rows.C]))
