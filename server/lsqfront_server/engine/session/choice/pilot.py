"""The weight of a total variation under a blur, as the same problem in squares suggests it.

Squares are cheap to choose for, and their rule knows noise that fades with frequency.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lsqfront.errors import SolveError
from lsqfront.problem import Problem
from lsqfront.rules import Auto
from lsqfront_server.engine.session.choice.auto import AutoChoice
from lsqfront_server.engine.session.choice.balance import FAINTEST
from lsqfront_server.engine.session.choice.fits import term_cost
from lsqfront_server.engine.session.choice.resampling import job_for
from lsqfront_server.engine.session.choice.scan import Scan

USUAL = 3.0
"""Times the weight at which the loss costs what the square did. The best is usually 2 to 8."""
NOISELESS_DECADES = 7
"""Below the balance: the squared weight for noise as faint as `FAINTEST`."""


class Pilot(NamedTuple):
    weight: float
    sigma: float
    message: str
    is_final: bool
    """Whether the noise is of a kind for which cross-validation would pick far too light a one."""


def pilot(scan: Scan, fit: str) -> Pilot | None:
    job, swept = scan.job, scan.term
    assert job.linear is not None
    problem = job.linear.problem
    rough, data = problem.terms[swept], np.asarray(problem.terms[fit].b)
    terms = {fit: problem.terms[fit], swept: replace(rough, loss="squared", groups=None)}
    squared = job_for(job, Problem(terms, shape=problem.shape))
    options = replace(squared.options, tol=None, method=None)
    own = Scan(replace(squared, fixed={fit: job.fixed[fit]}, options=options), stops_at_limits=True)
    try:
        chosen = (choice := AutoChoice(own, fit, Auto())).solution()
        sigma, message = float(chosen.score or 0.0), chosen.message
        if is_noiseless := sigma <= FAINTEST * (np.std(data) or np.abs(data).max()):
            chosen = own.visit(own.weight(-NOISELESS_DECADES), needs_x=True)
            message = "The data show no noise, so the weight is the lightest that is of use."
    except SolveError as failure:
        if own.is_at_users_limit(failure.solution):
            raise SolveError(
                replace(failure.solution, weights=job.named([scan.candidate]))
            ) from None
        return None
    if not chosen.status.ok:
        return None
    cost = term_cost(rough, chosen.x)
    weight = USUAL * chosen.weights[swept] * chosen.costs[swept] / cost if cost else math.nan
    if not (np.ptp(data) and 0 < weight < math.inf):
        return Pilot(scan.candidate, sigma, message, True) if is_noiseless else None
    return Pilot(weight, sigma, message, is_noiseless or choice.is_coloured)
