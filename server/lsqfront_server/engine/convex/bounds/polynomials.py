"""An infinite weight on differences, which leaves a polynomial to be fitted within the bounds.

Few samples touch a bound. So the coefficients are fitted under the bounds of a few samples, and
the one that strays furthest joins them, until none strays.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial.legendre import legvander

from lsqfront.arrays import Array
from lsqfront.ops import Differences, Matrix
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.convex.driver import ConvexDriver
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

MAX_ORDER, MAX_SAMPLES = 8, 100
"""A polynomial touches its bounds about once for each degree, so these leave ample room."""


def bounded_polynomial(
    model: Model, weights: Weights, rhs: RightHandSide, tol: float
) -> Answer | None:
    """None for another kind of problem, or where no polynomial lies within the bounds."""
    basis = _polynomials(model, weights, rhs)
    if basis is None or model.bounds is None:
        return None
    (lower, upper), order = model.bounds, basis.shape[1]
    rows = [np.zeros((order + 1, order + 1))]
    for weight, term, target in zip(weights.values, model.terms, rhs.terms, strict=True):
        if 0 < weight < math.inf:
            columns = [
                *map(term.operator.apply, basis.T),
                np.zeros(term.rows) if target is None else target,
            ]
            rows.append((np.sqrt(weight * term.weight_diagonal()) * columns).T)
    triangle = np.linalg.qr(np.vstack(rows), mode="r")
    R, side = triangle[:order, :order], triangle[:order, order]
    condition, spread = np.linalg.cond(R), math.sqrt(np.linalg.cond(basis.T @ basis))
    if not condition < 1e6:
        return None
    held: list[int] = []
    fit = Answer(np.linalg.solve(R, side), 0.0)
    while fit.x is not None and fit.error <= tol and len(held) < MAX_SAMPLES:
        coefficients = fit.x[:order]
        curve = basis @ coefficients
        x = np.clip(curve, lower, upper)
        stray = np.abs(curve - x)
        stray[held] = 0.0
        if stray.max() > 4 * EPS * np.abs(coefficients).sum():
            held.append(int(stray.argmax()))
            fit = _fitted(R, side, basis[held], lower[held], upper[held], tol / 100)
            continue
        error = fit.error
        if size := norm(coefficients):
            error += 16 * EPS * condition**2 * (1 + norm(triangle[:, -1]) / norm(R @ coefficients))
            # Two neighbours on a bound fix a slope, which magnifies what rounding hides.
            error += (stray.max() / size + EPS) * model.size
        error = spread * error + EPS
        return Answer(x, error, iterations=len(held)) if error <= tol else None
    return None


def _polynomials(model: Model, weights: Weights, rhs: RightHandSide) -> Array | None:
    """Columns that span what the term of infinite weight does not see."""
    index = weights.values.index(math.inf)
    term, operator = model.terms[index], model.terms[index].operator
    is_plain = term.row_weights is None and rhs.terms[index] is None
    if model.constraints or model.blocks or not is_plain or not isinstance(operator, Differences):
        return None
    if operator.order > MAX_ORDER or operator.order >= model.size:
        return None
    times = np.arange(model.size) if operator.positions is None else operator.positions
    return legvander(2 * (times - times[0]) / (times[-1] - times[0]) - 1, operator.order - 1)


def _fitted(R: Array, side: Array, rows: Array, lower: Array, upper: Array, tol: float) -> Answer:
    """The coefficients, followed by the values of the held samples."""
    count, order = rows.shape
    unbounded = np.full(order, math.inf)
    model = Model(
        order + count,
        (WeightedOperator("fit", Matrix(np.hstack([R, np.zeros((order, count))]))),),
        (WeightedOperator("samples", Matrix(np.hstack([rows, -np.eye(count)]))),),
        (np.r_[-unbounded, lower], np.r_[unbounded, upper]),
        (slice(0, order),),
    )
    return ConvexDriver(model).solve(
        Weights((1.0,)), RightHandSide((side,), (None,)), Goal(tol, polish=True)
    )
