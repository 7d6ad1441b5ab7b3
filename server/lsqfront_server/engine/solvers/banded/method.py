"""Minimises Σ wᵢ(xᵢ − yᵢ)² + λ Σ rᵢ(Dx − c)ᵢ² for a banded D, in linear time.

With differences for D this is the Whittaker smoother (Eilers, Anal. Chem. 75, 2003). A banded LDLᵀ
factor with refinement serves while the normal equations are well enough conditioned. A large
weight or a long gap goes to a state-space smoother, which takes only differences, and whose answer
is checked against a second run along the reversed series.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.differences import Differences
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.condition import inverse_norm
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.banded import band_kernels, smoother_kernels
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.tagged import TaggedMethod

MAX_CONDITION = 3e13
"""Beyond this a step of refinement may gain less than a digit."""
NEGLIGIBLE = 1e-20
"""A stiffness this far below every sample's weight gives the limit at zero."""
SHORT = 4000
"""Many series of up to this length are solved together; longer ones are quicker one by one."""
COMPLEX_STEP = 1e-20
"""So small that its square is lost, which makes the imaginary part an exact derivative."""
ERROR_GROWTH = 16
"""A solve errs by up to this many roundings times the estimate of the condition number."""
MAX_REFINEMENTS = 10
"""Each gains at least a digit below `MAX_CONDITION`, and the rounding there leaves nine."""
HARMLESS_CONDITION = 1e6
"""An upper bound this low costs no extra step of refinement, so it needs no better estimate."""


class _Samples:
    """The identity terms, each times its share, as one: `scale` · Σ weights (x − values)²."""

    def __init__(self, model: Model, shares: tuple[float, ...]) -> None:
        self.shares, self._terms = shares, [(k, t) for k, t in enumerate(model.terms) if shares[k]]
        self.weights = np.zeros(model.size)
        for k, term in self._terms:
            self.weights += shares[k] * (1.0 if term.row_weights is None else term.row_weights)
        self.scale = float(self.weights.max()) or 1.0
        self.weights /= self.scale
        self.known = self.weights > 0
        self.lightest = float(np.where(self.known, self.weights, 1.0).min())
        self._values: WeakKeyDictionary[RightHandSide, tuple[Array, float]] = WeakKeyDictionary()

    def values(self, rhs: RightHandSide) -> tuple[Array, float]:
        """The weighted mean of the terms' targets, and its size under the weights."""
        if rhs not in self._values:
            values = np.zeros(self.weights.size)
            for k, term in self._terms:
                if (target := rhs.terms[k]) is None:
                    continue
                portion = self.known
                if len(self._terms) > 1:
                    total = self.scale * np.where(self.known, self.weights, 1.0)
                    portion = term.weigh(self.shares[k] / total)
                values += portion * target
            self._values[rhs] = values, norm(self.weights * values)
        return self._values[rhs]


class _Curve(NamedTuple):
    x: Array
    error: float
    misfit: float
    roughness: float
    roughness_error: float = math.nan


class Banded(TaggedMethod):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        model = self.cores
        others = [k for k, t in enumerate(model.terms) if not isinstance(t.operator, Identity)]
        term = model.terms[others[0]] if len(others) == 1 else None
        if model.constraints or term is None or not term.rows:
            raise Unsuited("it needs identity terms, one banded term and no constraints")
        self.rough, self.order = others[0], model.size - term.rows
        self.differences = term.operator if isinstance(term.operator, Differences) else None
        if self.differences is None and term.stencils is None:
            raise Unsuited(f"{term.name!r} is not a band with a row for each run of samples")
        require_fit(8 * model.size * (4 * self.order + 12), model.memory_bytes, "the bands")
        self.takes_columns = model.size <= SHORT
        self.band = (0,) * self.order
        if (differences := self.differences) is None:
            self.stencils = np.asarray(term.stencils)
        else:
            is_even = differences.positions is None
            self.stencils = differences.stencils()[: 1 if is_even else None].copy()
        self.row_weights = np.ones(1) if term.row_weights is None else term.weight_diagonal()
        self.is_plain = differences is not None and term.row_weights is None
        """Whether only smooth curves cost little."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._squares = np.einsum("ij,ij->i", self.stencils, self.stencils)
            self.stiffest = float((self.row_weights * self._squares).max())
        if not 1e-250 < self.stiffest < 1e250:
            raise Unsuited(f"the rows of {term.name!r} are too extreme in size; rescale them")
        self._samples: _Samples | None = None
        self.spare: list[tuple[Array, Array, Array]] = []

    def cores_at(self, weights: Weights) -> System:
        levels = weights.lexicographic_levels()
        fitting = [k for k, level in enumerate(levels) if np.delete(level, self.rough).any()]
        smoothing = [k for k, level in enumerate(levels) if level[self.rough]]
        if len(fitting) != 1 or not smoothing:
            raise Unsuited(
                "it needs the differences, and identity terms that are minimised at once"
            )
        shares = levels[fitting[0]].copy()
        stiffness, shares[self.rough] = float(shares[self.rough]), 0.0
        largest = float(shares.max())
        samples, merged = self._samples, tuple(shares / largest)
        if samples is None or samples.shares != merged:
            samples = _Samples(self.cores, merged)
            if not self._is_fixed_by(samples.known):
                raise Unsuited("too few samples are known to fix the curve")
            self._samples = samples
        if smoothing[0] < fitting[0]:
            return _Smoother(self, samples, math.inf, largest)
        return _Smoother(self, samples, stiffness / largest / samples.scale, largest)

    def padded(self, *columns: int) -> Array:
        """An array with a row for each sample, between `order` rows of zeros."""
        array = np.empty((self.cores.size + 2 * self.order, *columns))
        array[: self.order] = array[-self.order :] = 0.0
        return array

    def work_arrays(self) -> tuple[Array, Array, Array]:
        """For a factor, a step and Dx. They go back to `spare`: fresh memory costs a solve."""
        try:
            return self.spare.pop()
        except IndexError:
            return self.padded(self.order + 1), self.padded(), self.padded()

    @cached_property
    def spacings(self) -> tuple[Array, Array]:
        """For the series and its reverse. Steps beyond the end only need a sensible size."""
        levels = range(1, self.order + 1)
        assert self.differences is not None
        if self.differences.positions is None:
            return np.ones((1, self.order)), np.ones((1, self.order))
        steps = [np.asarray(self.differences.spacing(level)) for level in levels]
        forwards, backwards = (
            np.column_stack([np.pad(steps[k - 1][::way], (0, k), "edge") for k in levels])
            for way in (1, -1)
        )
        return forwards, backwards

    def row_weights_along(self, way: int) -> Array:
        """For each sample of the series (0) or its reverse (1), or one for all."""
        if self.is_plain:
            return self.row_weights
        return np.pad(self.row_weights[:: 1 - 2 * way], (0, self.order), constant_values=1.0)

    def input_variances(self, way: int, stiffness: float, lightest: float) -> Array:
        """A row without weight gets one that is negligible, and not the same both ways."""
        weights = self.row_weights_along(way)
        weakest = min(stiffness * weights[weights > 0].min(), lightest / self._squares.max())
        with np.errstate(all="ignore"):
            return 1 / np.where(weights > 0, stiffness * weights, NEGLIGIBLE**2 * weakest * 2**way)

    @cached_property
    def gram_diagonal(self) -> Array:
        """Of DᵀRD."""
        diagonal, rows = np.zeros(self.cores.size), self.cores.size - self.order
        for k, entries in enumerate(self.stencils.T):
            diagonal[k : k + rows] += self.row_weights * entries**2
        return diagonal

    def _is_fixed_by(self, known: Array) -> bool:
        """Whether each gap can have a weighted row to itself, taking the first that is free.

        For differences that suffices, as in the Schoenberg-Whitney condition for splines.
        """
        if self.row_weights.all():
            return int(known.sum()) >= self.order
        gaps, rows = np.flatnonzero(~known), np.flatnonzero(self.row_weights)
        turns = np.arange(gaps.size)
        taken = turns + np.maximum.accumulate(np.searchsorted(rows, gaps - self.order) - turns)
        return bool((taken < rows.size).all() and (rows[taken] <= gaps).all())

    @property
    def nbytes(self) -> int:
        return super().nbytes + 3 * self.stencils.nbytes + 8 * (self.order + 5) * self.cores.size


class _Smoother(System):
    def __init__(self, method: Banded, samples: _Samples, stiffness: float, unit: float) -> None:
        self.method, self.samples, self.stiffness = method, samples, stiffness
        self.unit = unit * samples.scale
        self.model = method.cores
        self.least_stiffness = NEGLIGIBLE * samples.lightest / method.stiffest

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        rough = rhs.terms[self.method.rough]
        targets = np.zeros(0) if rough is None else rough.copy()
        values, size = self.samples.values(rhs)
        with np.errstate(all="ignore"):
            found = self._by_factor(values, size, targets, goal)
            is_solved = found is not None and found.error <= goal.tol
            if not is_solved and self.method.differences is not None:
                other = self._by_states(values, targets)
                found = other if found is None or not found.error <= other.error else found
        if found is None:
            raise Unsuited("the normal equations are too ill-conditioned")
        x, error, misfit, roughness, roughness_error = found
        costs = np.full(len(rhs.terms), self.samples.scale * misfit if self.stiffness else 0.0)
        for index, term in enumerate(self.model.terms if len(costs) > 2 else ()):
            if index != self.method.rough:
                misses = term.misfit(x, rhs.terms[index])
                costs[index] = dot(misses, term.weigh(misses))
        costs[self.method.rough] = roughness
        cost_errors = np.where(np.arange(len(costs)) == self.method.rough, roughness_error, np.nan)
        return Answer(x, error, costs, rank=self.model.size, cost_errors=cost_errors)

    @property
    def rank(self) -> int:
        return self.model.size

    def solve_columns(self, gradients: Array) -> Array:
        if self._factor is None:
            raise Unsuited("the normal equations are too ill-conditioned")
        return _solved(self._factor, np.divide(gradients, self.unit, order="C"))

    @cached_property
    def _factor(self) -> Array | None:
        method = self.method
        factor, x, probe = method.padded(method.order + 1), method.padded(), method.padded()
        condition = self._factor_and_solve(
            self.stiffness, np.zeros(self.model.size), factor, x, probe
        )
        return factor if ERROR_GROWTH * EPS * condition < 0.01 else None

    def _factor_and_solve(
        self, stiffness: float, values: Array, factor: Array, x: Array, probe: Array
    ) -> float:
        """Fills `factor` and x, and returns an estimate of the norm of H⁻¹ diag(H)."""
        method, samples = self.method, self.samples
        band = method.band, method.stencils, method.row_weights
        given = stiffness, samples.weights, values
        condition = float(band_kernels.factor_and_solve(*band, *given, factor, x, probe))
        if method.is_plain or not condition <= MAX_CONDITION:
            return condition
        # The kernel's probe is smooth, and here a weak direction may have any shape.
        diagonal = samples.weights + stiffness * method.gram_diagonal
        if diagonal.max() < HARMLESS_CONDITION * samples.weights.min():
            return max(condition, float(diagonal.max() / samples.weights.min()))
        noise = np.random.default_rng(0).standard_normal(diagonal.size)
        estimate = inverse_norm(partial(_solved, factor), np.sqrt(diagonal), noise)
        return float(np.max([condition, estimate]))

    def residual_dof(self, term: int) -> float | None:
        if self.method.differences is None:
            return None
        if term == self.method.rough or np.flatnonzero(self.samples.shares).tolist() != [term]:
            return None
        stiffness = max(self.stiffness, self.least_stiffness)
        zeros = np.zeros(self.model.size)
        noise = 1 + COMPLEX_STEP * 1j
        *_, change = self._filter(0, stiffness, noise, self.samples.weights, zeros, zeros)
        # Below the least stiffness, the degrees of freedom are in proportion to the weight.
        return change / COMPLEX_STEP * min(1.0, self.stiffness / self.least_stiffness)

    def _by_factor(self, values: Array, size: float, targets: Array, goal: Goal) -> _Curve | None:
        """None where the factor cannot be trusted."""
        method, order = self.method, self.method.order
        stiffness = max(self.stiffness, NEGLIGIBLE * self.least_stiffness)
        if stiffness * method.stiffest > MAX_CONDITION:
            return None
        x, (factor, step, rows) = method.padded(), method.work_arrays()
        shared = (stiffness, self.samples.weights, values, factor, x, step)
        condition = self._factor_and_solve(stiffness, values, factor, x, step)
        if not condition <= MAX_CONDITION:
            return None
        contraction = ERROR_GROWTH * EPS * condition
        floor = 2 * EPS * math.sqrt(condition)
        wanted = floor if goal.polish else max(floor, goal.tol / 2)
        inside = slice(order, -order)
        for _ in range(MAX_REFINEMENTS):
            misfit, roughness = band_kernels.refine(
                method.band, method.stencils, method.row_weights, *shared, rows, targets
            )
            left = contraction * self.model.relative_error(step[inside], x[inside])
            if left <= wanted:
                break
        # Rounding is in proportion to the data, which may be far larger than x or a block of it.
        rounding = floor * max(1.0, error_within(self.model, size, x[inside]))
        method.spare.append((factor, step, rows))
        return _Curve(x[inside], left + rounding, misfit, roughness)

    def _by_states(self, values: Array, targets: Array) -> _Curve:
        weights = self.samples.weights
        x, roughness = self._run(
            0, max(self.stiffness, self.least_stiffness), weights, values, targets
        )
        # Other units make the second run round differently even on a symmetric series, and
        # another floor shows whether the floor matters.
        unit = 0.7
        stiffness = unit * max(self.stiffness, 2 * self.least_stiffness)
        targets = unit * (-1) ** self.method.order * targets[::-1]
        mirrored, again = self._run(
            1, stiffness, unit * weights[::-1], unit * values[::-1], targets
        )
        error = 4 * self.model.relative_error(mirrored[::-1] / unit - x, x) + 4 * EPS
        # The states hold the differences themselves, so a tiny roughness does not cancel.
        apart = 4 * abs(np.divide(again / unit**2, roughness) - 1)
        return _Curve(x, error, float(weights @ (x - values) ** 2), roughness, apart)

    def _run(
        self, way: int, stiffness: float, weights: Array, values: Array, targets: Array
    ) -> tuple[Array, float]:
        gains, rows, _ = self._filter(way, stiffness, 1.0, weights, values, targets)
        x, method = np.empty(values.size), self.method
        return x, smoother_kernels.roll_forwards(
            method.band,
            method.spacings[way],
            method.row_weights_along(way),
            targets,
            gains,
            rows,
            x,
        )

    def _filter(
        self, way: int, stiffness: float, noise: Any, weights: Array, values: Array, targets: Array
    ) -> tuple[Array, Array, float]:
        method, order = self.method, self.method.order
        gains, rows = np.empty((values.size, order + 1)), np.zeros((order, order + 1), type(noise))
        change = smoother_kernels.filter_backwards(
            method.band,
            method.spacings[way],
            method.input_variances(way, stiffness, self.samples.lightest),
            noise,
            weights,
            values,
            targets,
            gains,
            rows,
        )
        return gains, rows, change


def _solved(factor: Array, sides: Array) -> Array:
    """Overwrites a contiguous vector, or each column, with its solution."""
    band_kernels.solve_columns(factor, sides.reshape(len(sides), -1))
    return sides
