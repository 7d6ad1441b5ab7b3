"""Adds to a solution the statistics that its request asked for, in the user's own variables."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront.requests import Options
from lsqfront.solution import Solution, Status
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.linear import statistics
from lsqfront_server.engine.problem.lowering import Lowered
from lsqfront_server.engine.problem.weights import Weights


def with_statistics(
    solution: Solution, lowered: Lowered, weights: Weights, costs: Array, options: Options
) -> Solution:
    """`costs` holds the weighted cost of each of the lowered right-hand sides."""
    try:
        with current().interruptible():
            return _added(solution, lowered, weights, costs, options)
    except LimitReached:
        message = "x is within tol, but time_limit left too little time for its statistics."
        return replace(solution, status=Status.LIMIT, message=message)


def _added(
    solution: Solution, lowered: Lowered, weights: Weights, costs: Array, options: Options
) -> Solution:
    model, is_doubled = lowered.model, lowered.width == 2
    if options.null_space:
        basis = statistics.null_space(model, weights)
        if is_doubled and basis.size:
            basis = scipy.linalg.orth(basis[::2] + 1j * basis[1::2], rcond=0.1)
        basis = basis.reshape(model.size // lowered.width, -1)
        solution = replace(solution, null_space=basis, rank=len(basis) - basis.shape[1])
    if options.covariance is not None:
        pairs = lowered.width * options.covariance
        entries = statistics.covariance(model, weights, pairs)
        if is_doubled:
            below = pairs + np.array([1, 0])
            entries = entries + 1j * statistics.covariance(model, weights, below)
        solution = replace(solution, covariance=entries)
    if options.standard_errors:
        variances, rank = statistics.variances(model, weights)
        residual_dof = statistics.degrees_of_freedom(model, weights, rank)
        is_free = np.isinf(variances)
        roots = np.sqrt(
            np.where(is_free, 0.0, variances.clip(0))
            / (residual_dof if residual_dof > 0 else np.nan)
        )
        errors = np.abs(lowered.restored(np.outer(roots, np.sqrt(costs))))
        errors[is_free.reshape(-1, lowered.width).any(axis=1)] = np.inf
        errors = errors.reshape(lowered.x_shape)
        solution = replace(solution, standard_errors=errors, rank=rank // lowered.width)
    return solution
