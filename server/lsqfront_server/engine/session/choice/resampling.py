"""Measures how a fit depends on its data by solving again: with noise added, or rows left out.

With losses x is not linear in the data, so there is no hat matrix whose trace would say.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import SolveError
from lsqfront.losses import Loss
from lsqfront.problem import Problem
from lsqfront.solver import vouched
from lsqfront_server.engine.session.choice.fits import (
    fitted_costs,
    fitted_values,
    misfits,
    standardised,
)
from lsqfront_server.engine.session.choice.noise import Noise
from lsqfront_server.engine.session.choice.patches import local_sizes
from lsqfront_server.engine.session.choice.scan import Scan
from lsqfront_server.engine.session.job import Job, Session

PERTURBATION = 0.25
"""Of the noise. So large a step stands clear of a first-order method's error, and smooths over
the jumps in a count of zeros, while it adds only 3% to the noise that is being removed."""
PROBED_ROWS, MAX_PROBES = 5000, 6
"""Probes × rows. One probe scatters as much as the data's own noise does (Girard, 1989)."""
FOLDS, HELD_ROWS = 10, 3000
"""Each solve leaves out one row in the first; there are enough of them to predict the second."""


@dataclass(frozen=True, eq=False)
class Sample:
    """The problem, or a part that stands for it."""

    job: Job
    is_judged: Array | None = None
    """Which rows of the fit count, if not all."""
    grid: tuple[int, ...] = ()
    """On which those rows lie, if they do."""

    @property
    def problem(self) -> Problem:
        assert self.job.linear is not None
        return self.job.linear.problem


def job_for(job: Job, problem: Problem, shares_structure: bool = False) -> Job:
    session = job.session
    session = session.with_data(problem) if shares_structure else Session(problem, session.room)
    return replace(job, session=session, options=replace(job.options, x0=None))


def _fitted(scan: Scan, job: Job, fit: str, weight: float) -> Array:
    """Raises `SolveError`, without an x that belongs to other data."""
    if job is scan.job:
        point = vouched(scan.visit(weight, needs_x=True))
    elif not (point := job.solve((weight,))).status.ok:
        raise SolveError(replace(point, x=None))
    assert job.linear is not None
    return fitted_values(job.linear.problem.terms[fit], point.x)


class Reading(NamedTuple):
    residual: float
    """The mean square."""
    passed: float
    """The share of the noise's power that the fit follows: trace HΣ / trace Σ."""
    rows: int


class Probes:
    """Monte Carlo SURE (Ramani, Blu and Unser, IEEE Trans. Image Process. 17, 2008).

    The probes have the colour of the noise. Where that is unknown, they are white, and in
    proportion to the residuals.
    """

    def __init__(self, scan: Scan, fit: str, samples: list[Sample], seed: int) -> None:
        self._scan, self._fit, self._samples, self._seed = scan, fit, samples, seed
        rows = sum(s.problem.terms[fit].observed_rows * (s.problem.columns or 1) for s in samples)
        self._count = min(math.ceil(PROBED_ROWS / max(rows, 1)), MAX_PROBES)
        self._probes: dict[Sample, tuple[float, list[tuple[Array, Job]]]] = {}

    def at(self, weight: float, noise: Noise | None, sigma: float) -> Reading:
        """`sigma` is the noise's size, or 0 if that is unknown."""
        squares, followed, power, rows = 0.0, 0.0, 0.0, 0
        for sample in self._samples:
            term = sample.problem.terms[self._fit]
            fitted = _fitted(self._scan, sample.job, self._fit, weight)
            weights = np.ones(len(fitted)) if term.row_weights is None else term.row_weights
            weights = weights if sample.is_judged is None else weights * sample.is_judged
            own = float(np.sum(weights @ np.abs(misfits(term, fitted)) ** 2))
            count = int(np.count_nonzero(weights)) * fitted.shape[1]
            squares, rows = squares + own, rows + count
            size = PERTURBATION * (sigma or math.sqrt(own / count))
            for probe, job in self._about(sample, size, noise) if size else ():
                moved = _fitted(self._scan, job, self._fit, weight) - fitted
                unit = 1 / self._probes[sample][0] ** 2
                followed += unit * float(np.sum(weights @ (probe.conj() * moved).real))
                power += unit * float(np.sum(weights @ np.abs(probe) ** 2))
        return Reading(squares / rows, followed / power if power else 1.0, rows)

    def _about(self, sample: Sample, size: float, noise: Noise | None) -> list[tuple[Array, Job]]:
        """They are kept while their size is about right, so that their solves start warm."""
        if sample in self._probes and 1 / 3 < self._probes[sample][0] / size < 2:
            return self._probes[sample][1]
        problem, term = sample.problem, sample.problem.terms[self._fit]
        shape = term.A.shape[0], problem.columns or 1
        data = np.zeros(shape) if term.b is None else term.b.reshape(shape[0], -1)
        random, made = np.random.default_rng([self._seed, self._samples.index(sample)]), []
        levels: Array | float = 1.0
        if noise is not None and sample.grid:
            is_known = (
                np.ones(len(data), bool) if term.row_weights is None else term.row_weights > 0
            )
            levels = local_sizes(noise, *(a.reshape(*sample.grid, -1) for a in (data, is_known)))
        for _ in range(self._count):
            probe: Array = random.choice([-size, size], shape)
            if problem.is_complex:
                probe = (probe + 1j * random.choice([-size, size], shape)) / math.sqrt(2)
            elif noise is not None and sample.grid:
                probe = _coloured(probe.reshape(*sample.grid, -1), noise) * levels
                probe = probe.reshape(shape)
            if term.row_weights is not None:
                probe /= np.sqrt(np.where(term.row_weights > 0, term.row_weights, np.inf))[:, None]
            moved = data + probe if problem.columns else (data + probe)[:, 0]
            made.append((probe, job_for(sample.job, problem.with_data({self._fit: moved}), True)))
        self._probes[sample] = size, made
        return made


def _coloured(white: Array, noise: Noise) -> Array:
    """AR(1) along each axis but the last, which holds the channels, each at its own level."""
    for channel, correlation in enumerate(noise.correlations):
        for axis in range(white.ndim - 1) if correlation else ():
            from scipy.signal import lfilter

            gain = math.sqrt(1 - correlation**2)
            white[..., channel] = lfilter([gain], [1, -correlation], white[..., channel], axis)
    return np.asarray(white * np.sqrt(noise.variances / (noise.variances.mean() or 1.0)))


class HeldOut:
    """K-fold cross-validation by the fit's own loss, which outliers sway no more than the fit."""

    def __init__(self, scan: Scan, fit: str, samples: list[Sample]) -> None:
        self._scan, self._fit, self._folds = scan, fit, []
        rows = sum(s.problem.terms[fit].observed_rows * (s.problem.columns or 1) for s in samples)
        count = min(math.ceil(HELD_ROWS * FOLDS / max(rows, 1)), FOLDS)
        for sample in samples:
            term = sample.problem.terms[fit]
            labels = (term.other_loss or Loss("l1")).labels(term.A.shape[0])
            weights = np.ones(len(labels), bool) if term.row_weights is None else term.row_weights
            places = _folds_of(labels, weights > 0)
            for is_out in (places == fold for fold in range(count)):
                judged = weights * is_out * (True if sample.is_judged is None else sample.is_judged)
                if judged.any() and weights[~is_out].any():
                    rest = sample.problem.extended(
                        {fit: replace(term, row_weights=weights * ~is_out)}
                    )
                    held = replace(term, row_weights=judged, loss=term.loss.replace("max", "l1"))
                    self._folds.append((job_for(sample.job, rest), held))

    def __len__(self) -> int:
        return len(self._folds)

    def at(self, weight: float) -> tuple[float, float]:
        """The loss of the errors in prediction, and their median size."""
        total, sizes = 0.0, []
        for job, held in self._folds:
            fitted = _fitted(self._scan, job, self._fit, weight)
            total += float(fitted_costs(held, fitted).sum())
            sizes.append(standardised(held, fitted).ravel())
        return total, float(np.median(np.concatenate(sizes)))


def _folds_of(labels: Array, is_observed: Array) -> Array:
    """Each run of `FOLDS` groups is dealt out at random, so that no fold leaves a wide gap."""
    groups, places = np.unique(labels[is_observed], return_inverse=True)
    draws = np.random.default_rng(0).random((math.ceil(groups.size / FOLDS), FOLDS))
    folds = np.full(labels.size, -1)
    folds[is_observed] = draws.argsort(axis=1).ravel()[places]
    return folds
