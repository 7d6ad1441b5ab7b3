"""A piece for every step, for problems that vary in time, drift, or track a reference."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import apply_each
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.solvers.riccati.pieces import Pieces, Trace, block_of
from lsqfront_server.engine.solvers.riccati.precision import Wide, coarse, definite_inverse, wide
from lsqfront_server.engine.solvers.riccati.structure import Structure


class Stepwise(Pieces):
    """Here Φ = A, G = B R⁻¹Bᵀ and H = Q, which are applied factor by factor and never stored."""

    def __init__(self, structure: Structure, weights: Array, rhs: RightHandSide) -> None:
        self._layout = layout = structure.layout
        steps, n, m = layout.steps, layout.states, layout.inputs
        require_fit(
            8.0 * steps * (12 * n * n + 4 * m * m + 40 * n),
            structure.model.memory_bytes,
            "the pieces",
        )
        self._A, self._B = structure.dynamics.A, structure.dynamics.B
        self._drift = structure.side(rhs, structure.dynamics_part).reshape(steps, n)
        self._structure, self._rhs = structure, rhs

        costs = {"state": np.zeros((n, n), Wide), "input": np.zeros((m, m), Wide)}
        self._linear_costs = {
            "state": np.zeros((steps + 1, n), Wide),
            "input": np.zeros((steps, m), Wide),
        }
        for cost in structure.running:
            if weights[cost.term]:
                weighted = weights[cost.term] * cost.C.mT
                if cost.row_weights is not None:
                    weighted = weighted * cost.row_weights[:, None]
                costs[cost.source] = costs[cost.source] + weighted @ cost.C
                if (reference := structure.reference(cost, rhs)) is not None:
                    self._linear_costs[cost.source] += apply_each(weighted, reference)
        self._Q, self.final_cost = _at(costs["state"], slice(-1)), _at(costs["state"], -1)
        self._R_inverse, self.inversion_error = definite_inverse(
            costs["input"], "some input has no cost"
        )

        self.times = np.arange(steps + 1)
        input_units = np.sqrt(np.diagonal(self._R_inverse, axis1=-2, axis2=-1)).astype(float)
        units = _state_units(self._A, self._B * input_units[..., None, :])
        self.scales = np.broadcast_to(np.where(units > 0, units, 1.0), (steps + 1, n))

    def blocks(self, run: slice) -> Array:
        matrices = self._A, self._B, self._Q, self._R_inverse
        A, B, Q, R_inverse = (np.asarray(_at(matrix, run), float) for matrix in matrices)
        return block_of(A, B @ R_inverse @ B.mT, Q)

    def act(self, pairs: Array, coarsely: bool) -> Array:
        states, costates = np.hsplit(pairs, 2)
        rounded = coarse if coarsely else wide
        inputs = apply_each(rounded(self._R_inverse), rounded(apply_each(self._B.mT, costates)))
        on_states = apply_each(rounded(self._Q), states) - apply_each(self._A.mT, costates)
        return np.hstack([on_states, -apply_each(self._A, states) - apply_each(self._B, inputs)])

    def forcing(self) -> Array:
        pushed = self._drift + apply_each(
            self._B, apply_each(self._R_inverse, self._linear_costs["input"])
        )
        return np.hstack([np.pad(pushed, ((1, 0), (0, 0))), self._linear_costs["state"]])

    def norms(self, path: Array, is_change: bool) -> Array:
        costates, states = np.hsplit(np.asarray(path, float), 2)
        gradient = apply_each(self._B.mT, costates[1:]) + (
            0 if is_change else self._linear_costs["input"]
        )
        return self._block_norms(
            states, apply_each(self._R_inverse.astype(float), gradient.astype(float))
        )

    def trace(self, path: Array) -> Trace:
        costates, states = np.hsplit(path, 2)
        inputs = apply_each(
            self._R_inverse, apply_each(self._B.mT, costates[1:]) + self._linear_costs["input"]
        )
        sources = states.astype(float), inputs.astype(float)
        costs = self._structure.running_costs(self._rhs, *sources)
        sizes = self._block_norms(*sources)
        return Trace(sizes, 8 * EPS * sizes, costs, lambda: self._layout.joined(*sources))

    def costates(self, path: Array) -> Array:
        return path[1:, : self._layout.states].astype(float).ravel()

    def _block_norms(self, states: Array, inputs: Array) -> Array:
        groups = np.hsplit(states, np.cumsum(self._layout.groups)[:-1])
        return np.array([norm(block.ravel()) for block in (*groups, inputs)])


def _state_units(A: Array, B: Array) -> Array:
    """About how far unit inputs move each state in a few steps; 0 where they never do."""
    A, B = (np.abs(matrix).reshape(-1, *matrix.shape[-2:]).max(axis=0) for matrix in (A, B))
    A = A / max(np.abs(np.linalg.eigvals(A)).max(), 1.0)
    units = B.max(axis=1)
    for _ in range(len(A) - 1):
        units = np.maximum(units, (A * units).max(axis=1))
    return np.asarray(units)


def _at(matrices: Array, times: slice | int) -> Array:
    return matrices if matrices.ndim == 2 else matrices[times]
