"""The terms of a polynomial in one input, in the plainest basis that float64 can sum."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from lsqfront.arrays import Array

BASES = ("plain", "centred", "chebyshev")
MAX_CANCELLATION = 4e8
"""Terms this many times the range of y still add up to within 1e-7 of that range."""
LEAST_SHARE = 1e-3
"""Each degree counts for this share of that range, since unused terms must be independent too."""
MAX_DECADES = 60
"""Larger or smaller terms would overflow in the products of a solve."""
SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Polynomial:
    """In u = (x − centre) / scale. Without an intercept it is x times one of a degree less."""

    degree: int
    has_intercept: bool
    basis: str = "plain"
    centre: float = 0.0
    scale: float = 1.0

    def names(self, name: str) -> list[str]:
        if self.basis == "plain":
            return [name + f"^{k}" * (k > 1) for k in range(1, self.degree + 1)]
        sign = "-" if self.centre > 0 else "+"
        shift = (sign if name.isidentifier() else f" {sign} ") + str(abs(self.centre))
        u = f"({name}{shift.removesuffix('.0')})" if self.centre else name
        u = u if self.scale == 1 else f"({u}/{self.scale:g})"
        if self.basis == "centred":
            names = [u + f"^{k}" * (k > 1) for k in range(1, self.degree + 1)]
        else:
            names = [f"T{k}{f'({u})' if u == name else u}" for k in range(1, self.degree + 1)]
        return names if self.has_intercept else [name, *(f"{name}*{term}" for term in names[:-1])]

    def terms(self, x: Array) -> list[Array]:
        if self.basis == "plain":
            return [x, *(x**k for k in range(2, self.degree + 1))]
        u = (x - self.centre) / self.scale
        if self.basis == "centred":
            terms = [u**k for k in range(1, self.degree + 1)]
        else:
            terms = list(chebyshev.chebvander(u, self.degree).T[1:])
        return terms if self.has_intercept else [x, *(x * term for term in terms[:-1])]


def polynomial(
    x: Array, y: Array, degree: int, has_intercept: bool, basis: str | None
) -> Polynomial:
    """In the given basis, or else the first in which the terms do not cancel too far."""
    low, high = float(x.min()), float(x.max())
    middle, radius, largest = low / 2 + high / 2, high / 2 - low / 2, max(-low, high)
    if basis == "plain" or radius == 0 or degree + has_intercept < 2:
        return Polynomial(degree, has_intercept)
    if basis is None:
        step, order = -(-len(x) // SAMPLED_ROWS), degree - (not has_intercept)
        sample = (x[::step] - middle) / radius, y[::step], order
        is_in_range = degree == 1 or degree * abs(math.log10(largest)) < 2 * MAX_DECADES
        if is_in_range and _can_sum(*sample, (abs(middle) + largest) / radius):
            return Polynomial(degree, has_intercept)
        basis = "centred" if _can_sum(*sample, 1.0) else "chebyshev"
    decade = math.floor(math.log10(radius))
    if basis == "centred":
        scale = float(f"1e{decade}") if degree * abs(decade) > MAX_DECADES else 1.0
        return Polynomial(degree, has_intercept, basis, round(middle, 1 - decade), scale)
    return Polynomial(degree, has_intercept, basis, round(middle, 5 - decade), float(f"{radius:g}"))


def _can_sum(u: Array, y: Array, degree: int, ratio: float) -> bool:
    """Whether a fit on −1 ≤ u ≤ 1 survives expansion into powers whose sizes reach `ratio`.

    The terms of the Chebyshev polynomial Tₖ then add up to about |Tₖ(i × ratio)| in size.
    """
    growth = np.exp(np.minimum(np.arange(degree + 1) * math.asinh(ratio), 100)) / 2
    if growth[-1] < LEAST_SHARE * MAX_CANCELLATION or not np.ptp(y):
        return bool(LEAST_SHARE * growth[-1] < MAX_CANCELLATION)
    shares = np.linalg.lstsq(chebyshev.chebvander(u, degree), (y - y.mean()) / np.ptp(y))[0]
    # Shares above 1 come from gaps between the samples, where no basis would help.
    return bool(np.clip(abs(shares), LEAST_SHARE, 1) @ growth < MAX_CANCELLATION)
