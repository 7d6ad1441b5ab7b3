"""Minimises Σ λₖ‖Aₖx − bₖ‖² subject to Cx = d by LSQR on the stacked rows √λₖAₖ.

Paige and Saunders, ACM Transactions on Mathematical Software, 1982; or by LSMR, Fong and Saunders,
SIAM Journal on Scientific Computing, 2011. Both reach the least-norm minimiser from zero, so a
start is ignored. Their stopping rules say nothing of the error in x, so every run goes on to
rounding level, and the error is bounded from a measured least singular value. Unlike `cgls`, they
need no entries of A and do not square its condition number.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsmr, lsqr

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import iteration_limit, require_room, traced_bytes
from lsqfront_server.engine.linalg.feasible import Conflict, FeasibleSet
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import (
    Products,
    error_within,
    gradient_sizes,
    products_of,
    spoils_multipliers,
    weighted_gradient,
)
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System
from lsqfront_server.engine.solvers.krylov.drafts import by_products, drafted_first
from lsqfront_server.engine.solvers.krylov.limits import leading_weights

BACKWARD_ERROR = 4 * EPS
"""Going lower would let rounding errors feed the null space of a singular matrix."""
MAX_ROUNDS = 3
"""The first solve and its refinements. The last step measures the error."""
RAN_OUT = 7
"""SciPy's reason for stopping at the iteration limit."""


class Run(NamedTuple):
    y: Array
    ran_out: bool
    matrix_norm: float
    """The ‖A‖ that the stopping rule went by."""


class LSQR(Method):
    def __init__(self, model: Model, is_lsmr: bool = False) -> None:
        super().__init__(model)
        self._iterate = lsmr if is_lsmr else lsqr
        require_room(model)
        self.terms = products_of(model)
        self.feasible = FeasibleSet(model)

    def at(self, weights: Weights) -> System:
        model, limit = self.model, iteration_limit(self.model, weights)
        first, later = leading_weights(model, weights)
        build = partial(_Bidiagonalised, self, first, bool(later), limit)
        if not first.any() or self.feasible.is_point:
            return build()
        return drafted_first(model, limit, by_products(model, first, self.feasible, limit), build)

    def run(self, matrix: LinearOperator, b: Array, limit: int) -> Run:
        """With no damping, and no limit on the condition number."""
        result = self._iterate(matrix, b, 0, BACKWARD_ERROR, BACKWARD_ERROR, 0, limit)
        return Run(result[0], result[1] == RAN_OUT, result[5])

    @property
    def nbytes(self) -> int:
        return traced_bytes(self.model) + self.feasible.nbytes


class _Stacked:
    """The weighted rows as one matrix of norm about 1, acting on y where x = scales × y."""

    def __init__(self, method: LSQR, weights: Array, scales: Array, limit: int) -> None:
        self._method, self.scales, self.limit = method, scales, limit
        self._used = [int(index) for index in np.flatnonzero(weights)]
        self._parts = [method.model.terms[index] for index in self._used]
        self._quick = [method.terms[index].quick for index in self._used]
        self._roots = [
            math.sqrt(weights[index]) * np.sqrt(part.weigh(np.ones(part.rows)))
            for index, part in zip(self._used, self._parts, strict=True)
        ]
        self._cuts = np.cumsum([part.rows for part in self._parts])
        self._noise = np.random.default_rng(0).standard_normal(scales.size)
        power = self._noise
        for _ in range(3):  # The power method, for a rough norm.
            image = self._forward(power / (norm(power) or 1.0))
            power = self._backward(image / (norm(image) or 1.0))
        self._roots = [root / (norm(power) or 1.0) for root in self._roots]
        project = method.feasible.project
        self.matrix = LinearOperator(
            (self._cuts[-1], scales.size),
            matvec=lambda y: self._forward(project(y)),
            rmatvec=lambda rows: project(self._backward(rows)),
            dtype=float,
        )
        self.ran_out, self.matrix_norm = False, 1.0
        """Of the probes, which are the same for every right-hand side."""

    def residual(self, x: Array, rhs: RightHandSide) -> Array:
        """b − Ax, weighted."""
        triples = zip(self._used, self._parts, self._roots, strict=True)
        return np.concatenate([-root * p.misfit(x, rhs.terms[k]) for k, p, root in triples])

    def solve(self, b: Array, limit: int, transposed: bool = False) -> Run:
        matrix, size = self.matrix.T if transposed else self.matrix, norm(b) or 1.0
        if norm(matrix.T @ (b / size)) <= BACKWARD_ERROR:
            # The iteration would start from rounding error.
            return Run(np.zeros(matrix.shape[1]), False, 1.0)

        def forward(vector: Array) -> Array:
            current().require_step()  # SciPy has no callback, but each iteration comes here once.
            return np.asarray(matrix.matvec(vector))

        counted = LinearOperator(matrix.shape, forward, matrix.rmatvec, dtype=float)
        with np.errstate(all="ignore"):
            run = self._method.run(counted, b / size, limit)
        return run._replace(y=size * run.y)

    def _probe(self, b: Array, transposed: bool = False) -> Array:
        with current().probing():
            run = self.solve(b, self.limit, transposed)
        self.ran_out |= run.ran_out
        self.matrix_norm = max(self.matrix_norm, run.matrix_norm)
        return run.y

    @cached_property
    def unrecovered(self) -> Array:
        """The part of a random y that cannot be recovered from its image: a null vector."""
        planted = self._method.feasible.project(self._noise)
        return np.asarray(planted - self._probe(self.matrix @ planted))

    @property
    def is_singular(self) -> bool:
        """A null direction holds about 1 of the noise, and under 1e-4 once in 10⁴ draws."""
        return norm(self.unrecovered) > 1e-4

    @cached_property
    def null(self) -> Array:
        """`unrecovered`, refined once."""
        return np.asarray(self.unrecovered - self._probe(self.matrix @ self.unrecovered))

    @property
    def has_clear_rank(self) -> bool:
        """Whether that direction is null to rounding, and not merely very weak."""
        change, size = norm(self.null - self.unrecovered), norm(self.unrecovered)
        return change <= 1e-7 * size and norm(self.matrix @ self.null) <= BACKWARD_ERROR * size

    @cached_property
    def condition(self) -> float:
        """One over the smallest singular value that is not zero, by inverse iteration."""
        recovered = self._method.feasible.project(self._noise) - self.unrecovered
        if norm(self.matrix @ recovered) == 0:
            return 1.0
        rows = self._probe(recovered, transposed=True)
        return 2 * norm(self._probe(rows)) / (norm(rows) or 1.0)

    def _forward(self, y: Array) -> Array:
        pairs = zip(self._roots, self._quick, strict=True)
        return np.concatenate([root * part.apply(self.scales * y) for root, part in pairs])

    def _backward(self, rows: Array) -> Array:
        triples = zip(self._quick, self._roots, np.split(rows, self._cuts[:-1]), strict=True)
        total = sum(part.adjoint(root * piece) for part, root, piece in triples)
        return np.asarray(self.scales * total)


class _Bidiagonalised(System):
    def __init__(self, method: LSQR, weights: Array, has_later_terms: bool, limit: int) -> None:
        self._model, self._feasible, self._terms = method.model, method.feasible, method.terms
        self._weights = weights
        self._rows: _Stacked | None = None
        if not weights.any() or self._feasible.is_point:
            return
        pairs = zip(self._weights / self._weights.max(), method.terms, strict=True)
        with np.errstate(over="ignore"):
            lengths = np.sqrt(sum(weight * term.diagonal for weight, term in pairs if weight))
        if not np.isfinite(lengths).all():
            raise Unsuited("the squares of its entries overflow")
        ones = np.ones(lengths.size)
        scales = 1 / np.where(lengths > 0, lengths, lengths.max() or 1.0)
        is_scaled = not self._feasible.rows and scales.max() > 4 * scales.min()
        self._rows = _Stacked(method, self._weights, scales if is_scaled else ones, limit)
        if not self._rows.is_singular:
            return
        if has_later_terms:
            raise Unsuited("it cannot find this limit, where the leading terms leave x open")
        if self._rows.ran_out:
            return
        spread = scales.max() / scales.min()
        # Without the scaling, the weakest direction may be weaker by the spread.
        if not self._rows.has_clear_rank or (is_scaled and spread * self._rows.condition > 1e11):
            raise Unsuited("it is too ill-conditioned to decide the rank")
        if is_scaled:  # Scaling would change which minimiser has the least norm.
            self._rows = _Stacked(method, self._weights, ones, limit)
        # Under constraints the columns were never scaled, so uneven ones may hide a direction.
        if spread > (10 if self._feasible.rows else 1e8) or not all(
            self._annihilates_null(method.terms[k]) for k in np.flatnonzero(weights)
        ):
            raise Unsuited("its rows or columns differ too much in size to decide the rank")

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        try:
            x = self._feasible.nearest(np.zeros(self._model.size), rhs)
        except Conflict as conflict:
            return Answer(np.zeros(self._model.size), math.inf, conflicts=conflict.rows)
        answer = (
            Answer(x, 0.0) if self._rows is None else self._minimised(self._rows, x, rhs, goal.tol)
        )
        answer.error += self._feasible.error
        if self._model.constraints:
            assert answer.x is not None
            gradient, costs = weighted_gradient(self._terms, self._weights, answer.x, rhs)
            if goal.wants_multipliers(self._model) and answer.error <= goal.tol:
                unbalanced = norm(self._feasible.project(gradient))
                sizes = gradient_sizes(self._terms, self._weights, costs)
                if spoils_multipliers(unbalanced, gradient, sizes, goal.tol) and len(sizes) > 1:
                    raise Unsuited("a stiff term's rounding would swamp the multipliers")
            answer.multipliers = self._feasible.multipliers(-gradient)
        return answer

    def _minimised(self, rows: _Stacked, x: Array, rhs: RightHandSide, tol: float) -> Answer:
        b = rows.residual(x, rhs)
        if not x.any() and not weighted_gradient(self._terms, self._weights, x, rhs)[0].any():
            return Answer(x, 0.0)
        monitor, matrix_norm = current(), 1.0
        for _ in range(MAX_ROUNDS):
            # An interrupted run loses its iterate, so it is told beforehand where to stop.
            left = monitor.max_iterations - monitor.iterations
            try:
                run = rows.solve(rows.residual(x, rhs), int(np.clip(left, 1, rows.limit)))
            except LimitReached:
                return Answer(x, math.inf)
            step = rows.scales * self._feasible.project(run.y)
            matrix_norm = max(matrix_norm, run.matrix_norm)
            # Rounding can send a run far across the constraints, and one projection leaves a trace.
            if self._feasible.rows:
                try:
                    step = self._feasible.nearest(x + step, rhs) - x
                except Conflict:
                    raise Unsuited("rounding took it off the constraints") from None
            x = x + step
            error = self._model.relative_error(step, x) if step.any() else 0.0
            if run.ran_out or rows.ran_out or error < 1e-3 * tol:
                break
        try:
            if run.ran_out and left <= rows.limit:
                monitor.require_step()
            condition = math.inf if run.ran_out or rows.ran_out else rows.condition
        except LimitReached:
            return Answer(x, math.inf)
        if run.ran_out or rows.ran_out:
            return Answer(x, math.inf, out_of_iterations=True, message="the iterations ran out")
        # The perturbation bound of least squares (Wedin, BIT, 1973), in the scaled variables.
        lost = BACKWARD_ERROR * max(matrix_norm, rows.matrix_norm) + self._feasible.error
        size = norm(x / rows.scales)
        bound = condition * ((lost if rows.is_singular else EPS) * size + EPS * norm(b))
        bound += condition**2 * lost * norm(rows.residual(x, rhs))
        error += error_within(self._model, bound, x, rows.scales)
        return Answer(x, error)

    def _annihilates_null(self, term: Products) -> bool:
        """Whether the supposed null vector is one for this term, whatever its weights."""
        assert self._rows is not None
        part, null = term.part, self._rows.null
        observed = part.weigh(np.ones(part.rows)) > 0
        noise = np.random.default_rng(2).standard_normal(null.size)
        usual = norm(observed * part.operator.apply(noise)) / norm(noise)
        return norm(observed * part.operator.apply(null)) <= 32 * EPS * usual * norm(null)
