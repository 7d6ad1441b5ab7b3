"""Where a search over the weights begins."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.models.scales import HUBER_SIGMAS, SAMPLE, outlier_scale
from lsqfront.ops import Differences
from lsqfront_server.engine.backend.norms import dot, norm
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.session.job import Job

CLUSTER_SIZE = 8
"""The typical step is measured over this many samples, to pass over clusters of up to as many."""
SPIKE_GAP = 7
"""Spikes so far apart share no row of differences, up to the sixth."""
FAINTEST = 1e-4
"""Of the data's spread. Data with less noise than this are treated as if they had this much."""
ABOVE_BALANCE = 2.0
"""A weight that removes noise is about this many times the one that makes its costs equal."""


def clustering_decades(job: Job) -> int:
    """By how much the swept differences are stiffer than those at the typical step.

    A few short steps set the norm of the operator, but not the weight at which it smooths.
    """
    operators = [] if job.linear is None else [job.linear.problem.terms[job.swept[0]].A]
    while operators and not isinstance(operators[0], Differences):
        operators = list(operators[0].parts[:1])
    given = operators[0] if operators else None
    if not isinstance(given, Differences) or given.positions is None or not given.shape[0]:
        return 0
    span = min(CLUSTER_SIZE, given.size // 2)
    step = np.median(given.positions[span:] - given.positions[:-span]) / span
    probe = _probe(given.size)
    ratio = norm(given.apply(probe)) / norm(np.diff(probe, given.order))
    decades = 2 * (np.log10(ratio) + given.order * np.log10(step))
    return round(decades) if np.isfinite(decades) else 0


def _probe(size: int) -> Array:
    return np.random.default_rng(0).random(size) - 0.5


def balancing_decade(job: Job) -> int:
    """The power of ten at which the swept term and the rest stretch a random vector alike."""
    if job.linear is None:
        return 0
    model = job.linear.model
    if model.has_losses:
        return round(math.log10(noise_weight(job)))
    probe = _probe(model.size)
    sizes = {}
    for part, products in zip(model.terms, products_of(model), strict=True):
        if 0 < job.fixed.get(part.name, 1.0) < math.inf:
            image = products.quick.apply(probe)
            sizes[part.name] = norm(part.weigh(image)) ** 0.5 * norm(image) ** 0.5
    swept = sizes.pop(job.swept[0])
    rest = math.hypot(*(job.fixed[name] ** 0.5 * size for name, size in sizes.items()))
    if not (swept > 0 and rest > 0):
        return 0
    return int(np.clip(round(2 * (math.log10(rest) - math.log10(swept))), -270, 270))


def _rough_noise(data: Array) -> float:
    """From successive rows. If those are unrelated, as in a regression, it is the data's size."""
    data = data[max(len(data) - SAMPLE, 0) // 2 :][:SAMPLE]
    spread = float(np.std(data)) or float(np.abs(data).max(initial=0.0))
    return max(outlier_scale(data) / HUBER_SIGMAS, FAINTEST * spread)


@np.errstate(all="ignore")
def noise_weight(job: Job, sigma: float | None = None) -> float:
    """With losses: about the weight that keeps noise of this size out of x.

    Costs of different degrees balance only at a given size of x. That is taken to be the size of
    a random x that moves the first term with data by `sigma`.
    """
    assert job.linear is not None
    model, rest, swept = job.linear.model, 0.0, 0.0
    weights = [job.fixed.get(part.name, 1.0) for part in model.terms]
    dropped = {part for part, weight in zip(model.terms, weights, strict=True) if not weight}
    probe = _probe(model.size)
    for part, data in zip(model.parts, job.linear.lowered.sides, strict=True):
        if part not in dropped and data is not None and data.any():
            probe *= _size_for(part, data, probe, sigma)
            break
    for part, products, weight in zip(model.terms, products_of(model), weights, strict=True):
        if 0 < weight < math.inf:
            image = products.quick.apply(probe)
            if part.name not in job.fixed and clustering_decades(job) > 0:
                image = np.minimum(abs(image), np.median(abs(image)))
            loss = part.loss
            cost = loss.cost(image, part.row_weights) if loss else dot(image, part.weigh(image))
            rest, swept = (rest + weight * cost, swept) if part.name in job.fixed else (rest, cost)
    is_known = 0 < swept < math.inf and 0 < rest < math.inf
    return float(np.clip(ABOVE_BALANCE * rest / swept, 1e-270, 1e270)) if is_known else 1.0


def breakdown_weight(job: Job, fit: WeightedOperator, grid: tuple[int, ...]) -> float:
    """For a robust fit to x itself: the weight below which x follows a lone outlier all the way.

    It is 0 unless both costs grow in proportion to the outlier.
    """
    assert job.linear is not None
    model = job.linear.model
    swept = next(term for term in model.terms if term.name == job.swept[0])
    spikes = np.zeros((*grid, model.size // math.prod(grid)))
    spikes[(slice(SPIKE_GAP // 2, None, SPIKE_GAP),) * len(grid)] = 1.0
    spikes, slopes = spikes.ravel() * (fit.weight_diagonal() > 0), []
    for part in fit, swept:
        if part.loss is None or part.loss.kind == "max":
            return 0.0
        length = replace(part.loss, kind="l1").cost(part.operator.apply(spikes), part.row_weights)
        slopes.append(length * (2 * part.loss.scale if part.loss.kind == "huber" else 1))
    return job.fixed[fit.name] * slopes[0] / slopes[1] if slopes[1] else 0.0


def _size_for(part: WeightedOperator, data: Array, probe: Array, sigma: float | None) -> float:
    """The factor on `probe` that moves the observed rows by their noise."""
    observed = data if part.row_weights is None else data[part.row_weights > 0]
    image = part.operator.apply(probe)
    if not (squares := dot(image, part.weigh(image))):
        return 1.0
    return (sigma or _rough_noise(observed)) * math.sqrt(len(observed) / squares) or 1.0
