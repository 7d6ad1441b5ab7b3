"""Preconditioned conjugate gradients for Hx = g, stopped by an estimate of the error in x.

With preconditioner M and residual r, the error is (M⁻¹H)⁻¹ M⁻¹r. It is estimated as ‖M⁻¹r‖ over
the smallest eigenvalue of M⁻¹H, which the iteration's own Lanczos coefficients reveal (Saad,
Iterative Methods for Sparse Linear Systems, section 6.7.3). Every reported error is at least
that of a residual computed afresh, since the recurrence drifts.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm

Map = Callable[[Array], Array]

CAUTION = 2.0
"""Covers a Ritz value that is still too large, and M⁻¹H not being symmetric in the 2-norm."""


class Iteration(ABC):
    """The vector work of CG, which finds a correction to x. Subclasses may fuse its passes.

    All norms but the relative error are in any units that stay fixed between restarts.
    """

    reach = 1e-13
    """The reduction of the residual that the working precision allows before a restart."""

    @abstractmethod
    def restart(self, x: Array) -> None:
        """Computes the true residual r at x, and sets the correction to zero."""

    @abstractmethod
    def precondition(self) -> tuple[float, float]:
        """Sets z = M⁻¹r. Returns rᵀz, and the size of z relative to x plus the correction."""

    @abstractmethod
    def turn(self, beta: float) -> float:
        """Sets the direction p = z + beta p, where beta is 0 after a restart. Returns pᵀHp."""

    @abstractmethod
    def advance(self, alpha: float) -> None:
        """Adds alpha p to the correction, and takes alpha Hp from r."""

    @abstractmethod
    def corrected(self) -> Array:
        """A new array: x plus the correction."""


class PlainIteration(Iteration):
    """CG on callables, which may reuse their output arrays but must not change their input.

    `residual(x)` is g − Hx, as accurately as it can be had. `relative_error(change, x)` is
    usually `Model.relative_error`. `leakage`, given ‖z‖²/rᵀz, says by what factor the error may
    exceed what the size of z = M⁻¹r suggests.
    """

    def __init__(
        self,
        product: Map,
        precondition: Map,
        residual: Map,
        relative_error: Callable[[Array, Array], float],
        leakage: Callable[[float], float] | None = None,
    ) -> None:
        self._product, self._precondition = product, precondition
        self._leakage = leakage
        self._residual, self._relative_error = residual, relative_error

    def restart(self, x: Array) -> None:
        residual = self._residual(x)
        self._unit = norm(residual) or 1.0  # Keeps the inner products clear of overflow.
        self._start, self._x, self._r, self._steps = x, x, residual / self._unit, 0
        self._p, self._correction = np.zeros(x.size), np.zeros(x.size)

    def precondition(self) -> tuple[float, float]:
        self._z = self._precondition(self._r)
        energy = dot(self._r, self._z)
        # A restart measures the size afresh, so a long run may follow it roughly.
        if self._steps < 8 or self._steps % 8 == 0 or not energy > 0:
            if self._steps in (1, 2, 4) or (self._steps and self._steps % 8 == 0):
                self._x = self.corrected()
            size = self._unit * self._relative_error(self._z, self._x)
            if self._leakage and energy > 0:
                size *= self._leakage((length := norm(self._z)) / energy * length)
            self._measured = energy, size
            return self._measured
        return energy, self._measured[1] * math.sqrt(energy / self._measured[0])

    def turn(self, beta: float) -> float:
        self._p *= beta
        self._p += self._z
        self._q = self._product(self._p)
        return dot(self._p, self._q)

    def advance(self, alpha: float) -> None:
        self._correction += alpha * self._p
        self._r -= alpha * self._q
        self._steps += 1

    def corrected(self) -> Array:
        return self._start + self._unit * self._correction


@dataclass
class Outcome:
    x: Array
    """The start itself, if that passed the check."""
    error: float
    smallest: float | None
    """The smallest eigenvalue of M⁻¹H, as far as it is known."""
    iterations: int
    out_of_iterations: bool


@np.errstate(over="ignore", invalid="ignore")  # Either ends as an infinite error.
def conjugate_gradients(
    iteration: Iteration,
    start: Array,
    tol: float,
    smallest: float | None = None,
    max_iterations: int = 1000,
    overshoot: float = 0.5,
) -> Outcome:
    """Improves `start` until the estimated error is within `tol`, stops falling, or meets a limit.

    Given `smallest`, a good start costs one residual and one preconditioning. Without it, the
    iteration first runs long enough to measure it. A start that fails the check is taken to
    `overshoot * tol`. The last call to `iteration.restart` is at the x returned.

    An eigenvalue whose eigenvector is all but absent from the residual stays unseen. Where the
    preconditioner may leave such outliers, get `smallest` from `probe_smallest` or from theory.
    """
    x, iterations, previous, claim = start, 0, math.inf, None
    monitor = current()
    while True:
        iteration.restart(x)
        energy, size = iteration.precondition()
        error = max(_estimate(size, smallest), claim or 0.0)
        is_spent = iterations >= max_iterations or monitor.is_stopped
        if error <= tol or is_spent or (iterations and size > previous / 2):
            break
        lanczos = _Lanczos(smallest)
        steps_left = max_iterations - iterations
        claim = _iterate(iteration, lanczos, energy, size, overshoot * tol, steps_left)
        if not lanczos.steps:
            break
        x, smallest, previous = iteration.corrected(), lanczos.smallest(), size
        iterations += lanczos.steps
    return Outcome(x, error, smallest, iterations, error > tol and is_spent)


def unpreconditioned(
    product: Map, residual: Map, start: Array, tol: float, smallest: float | None, limit: int
) -> Outcome:
    """`conjugate_gradients` with M = I, which adds no null vector of H to the start."""
    iteration = PlainIteration(product, lambda r: r, residual, relative_size)
    return conjugate_gradients(iteration, start, tol, smallest, limit)


def relative_size(step: Array, x: Array) -> float:
    return norm(step) / size if (size := norm(x)) else math.inf


def probe_smallest(
    product: Map,
    precondition: Map,
    noise: Array,
    max_iterations: int = 1000,
    risk: float = 1e-3,
) -> float:
    """The smallest eigenvalue of M⁻¹H from a random right-hand side.

    The covariance of `noise` must be about M. It costs about one solve. The result is 0 if the
    iterations run out or H is singular. `risk` is about the chance that the noise is too small
    along a lone eigenvector to show it.
    """
    iteration = PlainIteration(product, precondition, lambda _: noise, lambda *_: math.inf)
    iteration.restart(np.zeros(noise.size))
    energy, size = iteration.precondition()
    # Each eigenvector holds about 1 of rᵀM⁻¹r, so none may be left once that is far below 1.
    iteration.reach = risk / math.sqrt(max(energy * dot(noise, noise), noise.size))
    lanczos = _Lanczos(None)
    with current().probing():
        claim = _iterate(iteration, lanczos, energy, size, 0.0, max_iterations)
    return 0.0 if claim is None else lanczos.smallest()


class EigenvalueMemory:
    """Smallest eigenvalues by weights, so that a start at nearby weights is checked at once."""

    def __init__(self, within: float = 10.0) -> None:
        self._within = math.log(within)
        self._seen: dict[tuple[float, ...], float] = {}

    def record(self, weights: Sequence[float], smallest: float | None) -> None:
        if smallest is not None:
            self._seen[tuple(weights)] = smallest

    def recall(self, weights: Sequence[float]) -> float | None:
        """The least value seen where every weight is within the set factor of these."""
        nearby = (
            smallest
            for other, smallest in list(self._seen.items())
            if all(self._is_near(*pair) for pair in zip(weights, other, strict=True))
        )
        return min(nearby, default=None)

    def _is_near(self, one: float, other: float) -> bool:
        if min(one, other) == 0 or one == other:
            return one == other
        return abs(math.log(one) - math.log(other)) <= self._within


class _Lanczos:
    """The tridiagonal matrix that CG's coefficients define, and its smallest eigenvalue."""

    def __init__(self, known: float | None) -> None:
        self.known = known
        self._alphas: list[float] = []
        self._betas: list[float] = []

    @property
    def steps(self) -> int:
        return len(self._alphas)

    def add(self, alpha: float, beta: float) -> None:
        self._alphas.append(alpha)
        self._betas.append(beta)

    def is_singular(self) -> bool:
        """No step is shorter than one over the largest eigenvalue."""
        return self.smallest() * min(self._alphas) < 100 * EPS

    def smallest(self) -> float:
        alphas, betas = np.array(self._alphas), np.array(self._betas[1:])
        diagonal = 1 / alphas
        diagonal[1:] += betas / alphas[:-1]
        subdiagonal = np.sqrt(betas) / alphas[:-1]
        ritz = diagonal[0]
        if subdiagonal.size:  # SciPy's wrapper would take ten times as long as the bisection.
            ritz = lapack.dstebz(diagonal, subdiagonal, 2, 0.0, 0.0, 1, 1, 0.0, "E")[1][0]
        return max(0.0, min(float(ritz), math.inf if self.known is None else self.known))


def _iterate(
    iteration: Iteration, lanczos: _Lanczos, energy: float, size: float, tol: float, max_steps: int
) -> float | None:
    """Iterates until the recurrence claims `tol`, and returns the error that it claims.

    The result is 0 if the precision is used up first, and None if the steps are or CG fails.
    """
    first, beta, smallest, monitor = energy, 0.0, math.inf, current()
    while lanczos.steps < max_steps and monitor.step():
        curvature = iteration.turn(beta)
        if not (0 < curvature < math.inf and 0 < energy < math.inf):
            return None
        iteration.advance(energy / curvature)
        lanczos.add(energy / curvature, beta)
        before, size_before = energy, size
        energy, size = iteration.precondition()
        if energy <= iteration.reach**2 * first:
            return 0.0
        if lanczos.steps % (8 if lanczos.steps < 256 else 64) == 0 and lanczos.is_singular():
            return None  # H is singular to working precision, so going on would never end.
        beta = energy / before
        # The few smooth modes that fill ‖z‖ can cancel by chance, which rᵀz cannot.
        steady = max(size, size_before * math.sqrt(beta)) if size_before < math.inf else size
        # Ritz values fall towards the eigenvalue, so the first ones cannot be trusted.
        is_measured = lanczos.known is not None or energy <= 1e-8 * first
        if is_measured and _estimate(steady, smallest) <= tol:
            smallest = lanczos.smallest()
            if (claim := _estimate(steady, smallest)) <= tol:
                return claim
    return None


def _estimate(size: float, smallest: float | None) -> float:
    if size == 0:
        return 0.0
    return max(CAUTION * size / smallest, EPS) if smallest and size < math.inf else math.inf
