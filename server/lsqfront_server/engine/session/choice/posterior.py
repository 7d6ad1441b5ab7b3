"""The weight of least expected error in x, from the spectrum of a small problem.

Cross-validation judges Ax, and so misses noise that an ill-posed A amplifies. In the basis that
makes both terms diagonal, with generalised singular values γ, the data's coefficients are taken
to have variance σ²(1 + (γ²/μ)ᵖ): the discrete Picard condition, as a prior. Restricted likelihood
fits σ, μ and p, and the weight is that whose x is nearest to the posterior mean.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.solvers.direct.pencil import Pencil

POWERS = (1.0, 1.25, 1.5, 2.0, 3.0)
"""At 1, x is as rough as the penalty supposes; the others are smoother."""
DECADES = 13
"""Eigenvalues of a Gram matrix further than this below the largest are mostly rounding."""
PER_DECADE = 8
"""Between these weights the error changes by well under 1% near its minimum."""
SPAN = 3
"""The decades on either side of μ in which the weight is sought."""


def resolved_modes(pencil: Pencil) -> Array:
    """Those in which the data term stands above rounding."""
    return np.asarray(pencil.values[0] > 10.0 ** -(DECADES + 1) * pencil.values[0].max(initial=0))


def posterior_errors(
    pencil: Pencil,
    fit: WeightedOperator,
    fit_weight: float,
    data: Array,
    sigma: float | None,
    balance: float,
) -> tuple[Array, Array, Array] | None:
    """Weights; the squared distance from the posterior mean at each, by column of the data; and
    each column's noise variance. None where the noise is too faint to measure so.

    `balance` is a weight at which the two terms are about equal.
    """
    first, second = pencil.values
    is_seen = resolved_modes(pencil)
    is_free = is_seen & (first > 10.0**DECADES * balance * second)
    matrix = fit.dense_or_csr()

    def coefficients(modes: Array, rows: Array) -> Array:
        projected = pencil.vectors[:, modes].T @ (matrix.T @ fit.weigh(rows.T).T)
        return np.asarray(fit_weight * projected / first[modes, None])

    # What the penalty leaves free, such as an offset, would drown the rest in the sums below.
    for _ in range(2):
        data = data - matrix @ (pencil.vectors[:, is_free] @ coefficients(is_free, data))
    modes = is_seen & ~is_free
    unweighted, ratios = coefficients(modes, data), first[modes] / second[modes]
    energies = first[modes, None] * unweighted**2 / fit_weight
    totals = np.sum(data * fit.weigh(data.T).T, axis=0)
    degrees = np.count_nonzero(fit.weight_diagonal()) - np.count_nonzero(is_free)
    if degrees < 2 or not modes.any() or not totals.all():
        return None

    weights = balance * np.logspace(-DECADES, DECADES, 2 * DECADES * PER_DECADE + 1)
    signals = np.vstack([(ratios / weights[::2, None]) ** power for power in POWERS])
    filters = signals / (1 + signals)
    left = np.maximum(totals - filters @ energies, 10.0**-DECADES * totals)
    misfits = degrees * np.log(left) if sigma is None else left / sigma**2
    best = np.argmin(misfits + np.log1p(signals).sum(axis=1, keepdims=True), axis=0)
    left, places = left[best, np.arange(len(best))], 2 * (best % len(weights[::2]))
    if places.min() < PER_DECADE or (left < 10.0 ** (1 - DECADES) * totals).any():
        return None

    reach = SPAN * PER_DECADE
    weights = weights[max(places.min() - reach, 0) : places.max() + reach + 1]
    own, vectors = ratios / (ratios + weights[:, None]), pencil.vectors[:, modes].T
    distances = [
        np.sum((((own - filters[k]) * column) @ vectors) ** 2, axis=1)
        for k, column in zip(best, unweighted.T, strict=True)
    ]
    return weights, np.transpose(distances), left / degrees
