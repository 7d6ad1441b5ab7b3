"""Random problems with closed-form answers, and the check of a server's answers against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array

TOLERANCE = 1e-8


class WrongAnswerError(Exception):
    """A point was wrong, lost or repeated."""


@dataclass(frozen=True)
class Case:
    problem: lf.Problem
    term: str
    exact: Callable[[float], Array]
    """The minimiser at a weight of `term`."""

    def check(self, points: Iterable[lf.Solution], weights: Iterable[float]) -> None:
        """Requires one right answer for each weight, and no others."""
        seen: Counter[float] = Counter()
        for point in points:
            weight = point.weights[self.term]
            seen[weight] += 1
            if point.status is not lf.Status.SOLVED:
                raise WrongAnswerError(f"The point at {weight} is {point.status.name}.")
            exact = self.exact(weight)
            error = np.linalg.norm(point.x - exact) / np.linalg.norm(exact)
            if not error <= TOLERANCE:
                raise WrongAnswerError(f"The point at {weight} is off by {error:.1e}.")
        asked = Counter(weights)
        if seen != asked:
            raise WrongAnswerError(f"Lost {list(asked - seen)}; repeated {list(seen - asked)}.")


def random_weights(random: np.random.Generator, count: int) -> list[float]:
    return list(10 ** random.uniform(-2, 2, count))


def ridge(random: np.random.Generator, size: int) -> Case:
    """A dense A = U diag(s) Vᵀ, so that x = V (s Uᵀb / (s² + λ))."""
    left, right = (np.linalg.qr(random.normal(size=(size, size))).Q for _ in range(2))
    values, target = random.uniform(0.1, 10, size), random.normal(size=size)
    projected = values * (target @ left)
    terms = {
        "fit": lf.Term(left * values @ right.T, target),
        "size": lf.Term(lf.ops.Identity(size)),
    }
    return Case(lf.Problem(terms), "size", lambda w: right @ (projected / (values**2 + w)))


def gains(random: np.random.Generator, size: int) -> Case:
    """A = diag(g), so that x = g b / (g² + λ). It takes 16 bytes an unknown to upload."""
    gain, target = random.uniform(0.5, 2, (2, size))
    terms = {"fit": lf.Term(lf.ops.Diagonal(gain), target), "size": lf.Term(lf.ops.Identity(size))}
    return Case(lf.Problem(terms), "size", lambda w: gain * target / (gain**2 + w))


def image(random: np.random.Generator, side: int) -> Case:
    """A sum of cosine waves. Smoothing divides each by 1 + λ times its roughness."""
    angles = np.pi / side * random.integers(side, size=(2, 1, 12))
    down, across = np.cos((np.arange(side)[:, None] + 0.5) * angles)
    roughness = (2 - 2 * np.cos(angles)).sum(axis=0)
    heights = random.normal(size=roughness.shape)

    def exact(weight: float) -> Array:
        return down * (heights / (1 + weight * roughness)) @ across.T

    return Case(lf.models.restore_image(exact(0)), "smooth", exact)
