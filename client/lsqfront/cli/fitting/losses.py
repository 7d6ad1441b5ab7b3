"""Robust and lasso fits: a linear model's terms, restated with other losses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.fitting.regression import Regression
from lsqfront.cli.job import Job
from lsqfront.models.scales import HUBER_SIGMAS, NORMAL_SIZES, robust_sigma

ROUGH_TOL = 1e-4
"""Enough for a fit that serves only to measure the scatter."""
LEAST_SCATTER = 1e-6
"""Of the data's spread, for a model that most rows meet exactly."""


def penalised(model: Regression, penalty: str, standardises: bool) -> Regression:
    """`size` under that loss. Standardised, each coefficient counts times its column's spread."""
    problem = model.problem
    if penalty == "squared" and not standardises:
        return model
    weights, notes = np.ones(problem.size), list(model.notes)
    # The columns of a moving average are one series, and so have one spread already.
    if standardises and isinstance(design := problem.terms["fit"].A, lf.ops.Matrix):
        weights = _spreads(design.values, model) ** (1 if penalty == "l1" else 2)
        spread = "standard deviation" if model.has_intercept else "root mean square"
        notes.append(
            f"In 'size', each parameter counts times the {spread} of its column. "
            "The values above are in the table's own units."
        )
    weights[: model.has_intercept] = 0
    size = lf.Term(lf.ops.Identity(problem.size), weight=0.0, row_weights=weights, loss=penalty)
    return replace(model, problem=problem.extended({"size": size}), notes=notes)


def robust(model: Regression, loss: str, scale: float | None, job: Job) -> Regression:
    """`fit` under that loss, of the residuals in units of their sigmas."""
    if loss == "squared":
        return model
    fit = model.problem.terms["fit"]
    if model.observations.sigma is not None:
        gains, is_used = np.sqrt(fit.row_weights), fit.row_weights > 0
        is_stored = isinstance(fit.A, lf.ops.Matrix)
        A = gains[:, None] * fit.A.values if is_stored else lf.ops.Diagonal(gains) @ fit.A
        fit = lf.Term(A, gains * fit.b, row_weights=None if is_used.all() else is_used).checked()
    if loss == "huber" and scale is None and not job.explain:
        scale = HUBER_SIGMAS * _scatter(fit, job)
    fit = replace(fit, loss=loss, loss_scale=scale or 1.0)
    return replace(model, problem=model.problem.extended({"fit": fit}))


def with_undetermined(solution: lf.Solution, model: Regression, job: Job) -> lf.Solution:
    """Marks in a robust fit, as least squares would, the parameters that the data do not fix."""
    problem = model.problem
    if not (isinstance(problem, lf.Problem) and problem.has_losses) or solution.weights["size"]:
        return solution
    squares = lf.Problem({"fit": replace(problem.terms["fit"], loss="squared")})
    with job.solver() as solver:
        try:
            plain = solver.solve(squares, standard_errors=True, time_limit=job.time_limit)
        except lf.SolveError:
            return solution
    if not (is_free := np.isinf(np.asarray(plain.standard_errors))).any():
        return solution
    return replace(solution, rank=plain.rank, standard_errors=np.where(is_free, np.inf, np.nan))


def _spreads(design: Array, model: Regression) -> Array:
    """A constant column gets its own size, so that the penalty leaves its job to the intercept."""
    sizes = np.sqrt(np.einsum("ij,ij->j", design, design) / len(design))
    if model.has_intercept:
        sizes = np.where(np.ptp(design, axis=0) > 0, design.std(axis=0), sizes)
    return np.where(sizes > 0, sizes, 1.0)


def _scatter(fit: lf.Term, job: Job) -> float:
    """Of the residuals of an l1 fit, which outliers do not drag along.

    That fit passes through as many rows as it has parameters, so those are left out (Hill and
    Holland, 1977). With too few rows for this, it is the scatter of the data themselves.
    """
    rows = slice(None) if fit.row_weights is None else fit.row_weights > 0
    parameters, data = fit.A.shape[1], fit.b[rows]
    spread = robust_sigma(data - np.median(data))
    if len(data) < 2 * parameters:
        return spread
    problem = lf.Problem({"fit": replace(fit, loss="l1")})
    with job.solver() as solver:
        try:
            x = solver.solve(problem, tol=ROUGH_TOL, time_limit=job.time_limit).x
        except lf.SolveError as error:
            x = error.solution.x
    misses = data - (np.median(data) if x is None else fit.A.apply(x)[rows])
    scatter = np.median(np.sort(abs(misses))[parameters:]) / NORMAL_SIZES[0.5]
    return max(float(scatter), LEAST_SCATTER * spread)
