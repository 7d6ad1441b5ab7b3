"""Newton systems as least-squares problems, solved by whichever method suits the operators.

That serves dense matrices, large grids and random patterns, where a plain sparse factor is slow.
All the rows of one entry become one diagonal term, which also carries f.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity, Matrix
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal

LEAST_CURVATURE, LEAST_VARIANCE = 1e-10, 1e-9
"""As the floors of a factor in float64."""
STEP_TOL = 1e-6
"""Every method reaches this, and each step of refinement then gains as much."""
FEW_ROWS = 8
"""So few rows of several entries become constraints, which the methods for grids can take."""


class Planned:
    def __init__(self, program: Program) -> None:
        self._program, model = program, program.model
        self._is_single = np.diff(program.rows[0]) == 1
        self._singles = program.matrix(self._is_single)
        self._spans = [slice(*pair) for pair in pairwise(program.edges)]
        self._terms = dict(enumerate(model.terms))
        self._symbolic: dict[bool, object] = {}
        self._chain: Chain | None = None
        self._shapes: list[tuple[int, int]] = []

    @property
    def nbytes(self) -> int:
        return 24 * self._singles.nnz + (self._chain.nbytes if self._chain else 0)

    def factor(self, variance: Array, sub: Subproblem) -> None:
        program, scales = self._program, self._program.scales
        self._singles = program.matrix(self._is_single)
        self._variance = np.where(variance > 0, variance, LEAST_VARIANCE)
        curvature = self._singles.power(2).T @ (1 / self._variance[self._is_single])
        self._diagonal = np.maximum(curvature, LEAST_CURVATURE)
        weighted = [
            _uniform(
                WeightedOperator("diagonal", Identity(program.size)), self._diagonal / scales**2
            )
        ]
        is_joint = ~self._is_single & (variance < math.inf)
        self._rows: list[Array | slice] = []
        for index, term in self._terms.items():
            if is_joint[rows := self._spans[index]].any():
                precision = is_joint[rows] * program.row_scales[rows] ** 2 / self._variance[rows]
                weighted.append(_uniform(term, precision))
                self._rows.append(rows)
                is_joint[rows] = False
        self._exact = np.flatnonzero(is_joint & (variance == 0))
        if self._exact.size > FEW_ROWS:
            self._exact = self._exact[:0]
        is_joint[self._exact] = False
        if (rest := np.flatnonzero(is_joint)).size:
            precision = program.row_scales[rest] ** 2 / self._variance[rest]
            weighted.append(_uniform(self._part("limits", rest), precision))
            self._rows.append(rest)
        constraints = (self._part("active", self._exact),) if self._exact.size else ()
        terms, weights = zip(*weighted, strict=True)
        memory = program.model.memory_bytes
        model = Model(program.size, terms, constraints, None, (), memory, self._symbolic)
        known, self._shapes = self._shapes, [part.operator.shape for part in model.parts]
        is_alike = known == self._shapes
        self._chain = self._chain.like(model) if self._chain and is_alike else Chain(model)
        self._weights = Weights(weights)

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]:
        assert self._chain is not None
        program, single, exact = self._program, self._is_single, self._exact
        gradient = f + self._singles.T @ (v[single] / self._variance[single])
        targets = v / program.row_scales
        terms = (
            gradient / self._diagonal * program.scales,
            *(targets[rows] for rows in self._rows),
        )
        rhs = RightHandSide(terms, (targets[exact],) if exact.size else ())
        answer = self._chain.solve(self._weights, rhs, Goal(STEP_TOL, np.zeros(f.size)))
        if answer.x is None or answer.conflicts is not None:
            raise Unsuited(answer.message or "the active limits conflict")
        dx = answer.x / program.scales
        dy = (program.product(dx) - v) / self._variance
        if exact.size:
            dy[exact] = np.asarray(answer.multipliers[0]) / program.row_scales[exact]
        return dx, dy

    def sees_all(self, sub: Subproblem) -> bool:
        return sub.least_curvature > LEAST_CURVATURE

    def _part(self, name: str, rows: Array) -> WeightedOperator:
        """In the caller's units, as the terms are."""
        program = self._program
        matrix = program.matrix(rows) / program.row_scales[rows, None] / program.scales
        return WeightedOperator(name, Matrix(matrix))


def _uniform(part: WeightedOperator, precision: Array) -> tuple[WeightedOperator, float]:
    """The term and its weight, with no row weights where they would all be the same."""
    weight = float(precision.max())
    shares = None if precision.min() == weight else precision / weight
    is_same = np.array_equal(np.asarray(shares), np.asarray(part.row_weights))
    return part if is_same else replace(part, row_weights=shares), weight
