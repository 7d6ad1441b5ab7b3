"""A model with limits as one scaled sparse matrix R, and each minimisation over its rows.

Every row is a measurement Rx ≈ t with a variance σ: one over the weight for a term, 0 for an
equality or an active limit, and infinite for a row that is absent. A ball ‖Fx − c‖ ≤ r has its
rows F, and a radial row nᵀF whose direction n the methods set. All scales are powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Differences, Identity, Operator
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex import row_kernels as kernels
from lsqfront_server.engine.convex.row_kernels import Rows
from lsqfront_server.engine.linalg.budget import FORMED_ENTRY
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.operators.residuals import exact_image
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.solvers.riccati.structure import Trajectory, trajectory_of

BYTES_PER_ENTRY, BYTES_PER_ROW = 32, 120
"""For R with its parts as given, and for the vectors of the interior point or the polish."""
WIDEST_COMB = 25
FAR_UNITS, SAMPLED = 1e3, 1000
"""The typical ratio of two parts' entries, and the shared columns that suffice to find it."""
LIGHTEST, RESTORED = 1e-20, 1e-16
"""Where a row is lighter than the first beside the heaviest, it gets the second as its weight.
The heaviest are then nearly exact rows."""


class Program:
    """The rows are the terms, equalities, inequalities, bounds, the balls' F, and radial rows.

    `parts` has the slice of each term, equality and limit, and `groups` the first row of each ball.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.size = model, model.size
        parts = [*model.parts, *(limit.part for limit in model.limits)]
        entries = sum(part.operator.entries for part in parts)
        height = sum(part.rows for part in parts) + model.size
        needed = BYTES_PER_ENTRY * entries + BYTES_PER_ROW * height
        require_fit(needed, min(model.memory_bytes, 16 << 32), "the rows of its operators")
        current().require_time(FORMED_ENTRY * entries)
        self._stack(parts)
        self.trajectory: Trajectory | None = trajectory_of(model)
        self._equilibrate()
        spans = [slice(0, model.size), *model.blocks]
        self.blocks = np.array([(span.start, span.stop) for span in spans])
        self.norm = slice(0, 0)
        """The rows of ‖x‖, in a program that `with_norm` has made."""

    @property
    def height(self) -> int:
        return len(self.row_scales)

    @property
    def exact_rows(self) -> kernels.ExactRows:
        return (*self.rows, self._lost)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.exact_rows, self.row_scales, self.scales))

    @cached_property
    def with_norm(self) -> Program:
        """The same with a last row for each unknown."""
        other = copy(self)
        vars(other).pop("relative_scales", None)
        other.rows = _stacked([self.rows, _selection(np.arange(self.size))])
        other.row_scales = np.concatenate([self.row_scales, 1 / self.scales])
        other.norm = slice(self.height, other.height)
        other.edges = np.append(self.edges, other.height)
        return other

    @cached_property
    def is_loss(self) -> Array:
        """Marks the rows of the limits that stand for a loss."""
        marks = np.zeros(self.height, bool)
        for limit, own in zip(self.model.limits, self.limits, strict=True):
            marks[self.rows_of(own)] = limit.part.loss is not None
        return marks

    @cached_property
    def has_negative_variances(self) -> bool:
        losses = (limit.part.loss for limit in self.model.limits)
        return any(loss and loss.kind != "max" and loss.groups is not None for loss in losses)

    @cached_property
    def relative_scales(self) -> Array:
        return np.asarray(self.scales / self.scales.max())

    @cached_property
    def families(self) -> Array:
        """The edges between runs of limits that share their units: by name, and bounds by block."""
        ends = self.bound_numbers.start + np.searchsorted(self.bounded, self.blocks.ravel())
        return np.unique([0, *(own.stop for own in self.limits), *ends])

    def matrix(self, rows: Array | slice = slice(None)) -> Sparse:
        indptr, indices, values = self.rows
        arrays = values, indices.view(np.int32), indptr.view(np.int32)
        return sp.csr_array(arrays, (self.height, self.size))[rows]

    def product(self, x: Array) -> Array:
        return np.asarray(kernels.product(self.rows, x))

    def adjoint(self, y: Array) -> Array:
        return np.asarray(kernels.adjoint(self.rows, y, self.size))

    def magnitudes(self, x: Array) -> Array:
        """|R||x|."""
        return np.asarray(kernels.product((*self.rows[:2], np.abs(self.rows[2])), np.abs(x)))

    def adjoint_magnitudes(self, y: Array) -> Array:
        rows = *self.rows[:2], np.abs(self.rows[2])
        return np.asarray(kernels.adjoint(rows, np.abs(y), self.size))

    def by_limit(self, values: Array) -> Array:
        """From a value for each row: each linear limit's own, and the length of each ball's."""
        squares = np.add.reduceat(values[self.spherical] ** 2, self.groups[:-1] - self.groups[0])
        return np.concatenate([values[self.linear], np.sqrt(squares)])

    def multipliers(self, y: Array) -> Iterator[Array | None]:
        """Each equality's and each limit's, in the caller's units, where it reports them."""
        model = self.model
        for part, rows in zip(model.constraints, self.parts[len(model.terms) :], strict=True):
            yield y[rows] * self.row_scales[rows] if part.reports_multipliers else None
        for limit, own in zip(model.limits, self.limits, strict=True):
            rows = self.rows_of(own)
            z = y[rows] * self.row_scales[rows] if limit.part.reports_multipliers else None
            if z is not None and limit.labels is not None:
                firsts = self.groups[own.start - self.bound_numbers.stop :][: own.stop - own.start]
                z = np.sqrt(np.add.reduceat(z**2, firsts - rows.start))
            yield z

    def variances(self, weights: Array | None) -> tuple[Array, float]:
        """Each row's, for these weights of the terms or else for ‖x‖², and the weight of σ = 1."""
        precision = np.zeros(self.height)
        precision[self.norm] = weights is None
        pairs = zip(self.parts, self.model.terms, () if weights is None else weights, strict=False)
        for rows, term, weight in pairs:
            precision[rows] = term.weigh(np.array(weight))
        precision /= self.row_scales
        precision /= self.row_scales
        unit = float(_power_of_two(precision.max(initial=0.0)))
        if (lightest := precision.min(initial=unit, where=precision > 0)) < LIGHTEST * unit:
            unit = float(_power_of_two(lightest / RESTORED))
        with np.errstate(divide="ignore"):
            variance = unit / precision
        variance[self.equalities] = 0.0
        return variance, unit

    def subproblem(self, rhs: RightHandSide, variance: Array, weight_unit: float) -> Subproblem:
        """It takes the `variances`, and leaves them unchanged."""
        target = np.zeros((2, self.height))
        for rows, side in zip(self.parts, rhs.terms + rhs.constraints, strict=False):
            if side is not None:
                target[0, rows] = side
        lower, upper, radius = self._limits(rhs, target[0])
        target[0] *= self.row_scales
        return Subproblem(self, variance, weight_unit, target, lower, upper, radius)

    def _limits(self, rhs: RightHandSide, target: Array) -> tuple[Array, Array, Array]:
        """The scaled sides and radii. The centres go into `target`."""
        model, scales = self.model, self.row_scales
        lower, upper = np.empty((2, self.bound_numbers.stop))
        radius = np.empty(self.groups.size - 1)
        limits = zip(model.limits, self.limits, self.orders, rhs.limits, strict=True)
        for limit, own, order, (one, other) in limits:
            if limit.labels is None:
                lower[own], upper[own] = one, other
            else:
                radius[own.start - lower.size : own.stop - lower.size] = one
                if other is not None:
                    target[self.rows_of(own)] = other[order]
        if model.bounds is not None:
            lower[self.bound_numbers], upper[self.bound_numbers] = self.bound_values
        lower *= scales[self.linear]
        upper *= scales[self.linear]
        return lower, upper, radius * scales[self.radial]

    def rows_of(self, limits: slice) -> slice:
        """The rows of a run of limits, which are numbered as in `limits`."""
        first, count = self.linear.start, self.linear.stop - self.linear.start
        if limits.stop <= count:
            return slice(first + limits.start, first + limits.stop)
        return slice(int(self.groups[limits.start - count]), int(self.groups[limits.stop - count]))

    def _stack(self, parts: list[WeightedOperator]) -> None:
        model, plain = self.model, len(self.model.parts)
        self.bounded, self.bound_values = np.zeros(0, np.int64), [np.zeros(0)] * 2
        if model.bounds is not None:
            self.bounded = np.flatnonzero(
                np.isfinite(model.bounds[0]) | np.isfinite(model.bounds[1])
            )
            self.bound_values = [side[self.bounded] for side in model.bounds]
        balls = [limit for limit in model.limits if limit.labels is not None]
        pieces = [*map(_rows_of, parts[: len(parts) - len(balls)]), _selection(self.bounded)]
        self.orders: list[Any] = [slice(None)] * (len(model.limits) - len(balls))
        """For each limit, its rows in the order in which they are stored."""
        radial, counts = [], []
        for ball in balls:
            labels = np.asarray(ball.labels)
            is_sorted = (labels[1:] >= labels[:-1]).all()
            self.orders.append(slice(None) if is_sorted else np.argsort(labels, kind="stable"))
            pieces.append(rows := _rows_of(ball.part, self.orders[-1]))
            counts.append(np.bincount(labels))
            if ball.part.loss and counts[-1].size == labels.size:  # A lone row is its own radius.
                radial.append((0 * rows[0], rows[1][:0], rows[2][:0]))
            else:
                radial.append((rows[0][np.append(0, counts[-1].cumsum())], *rows[1:]))
        self.rows = _stacked(pieces + radial)
        lost = list(map(_lost_shares, parts[: len(parts) - len(balls)], pieces))
        self._lost = np.zeros(0, np.float64)
        if any(shares.any() for shares in lost):
            pairs = zip(lost, pieces, strict=False)
            self._lost = np.concatenate([np.resize(each, rows[1].size) for each, rows in pairs])
        edges = list(accumulate((len(piece[0]) - 1 for piece in pieces + radial), initial=0))
        spans = [slice(*pair) for pair in pairwise(edges)]
        self.edges, self.parts = np.array(edges), spans[:plain]
        self.bounds = spans[len(parts) - len(balls)]
        self.equalities = slice(edges[len(model.terms)], edges[plain])
        self.linear = slice(edges[plain], self.bounds.stop)
        self.spherical = slice(self.bounds.stop, edges[len(pieces)])
        self.radial = slice(self.spherical.stop, edges[-1])
        self.groups = np.cumsum(np.concatenate([[self.spherical.start], *counts]))
        first, skipped = edges[plain], self.spherical.stop - self.spherical.start
        self.limits = [
            *(
                slice(s.start - first, s.stop - first)
                for s in spans[plain : len(parts) - len(balls)]
            ),
            *(
                slice(s.start - first - skipped, s.stop - first - skipped)
                for s in spans[len(pieces) :]
            ),
        ]
        """The numbers of each limit's rows or balls, among the linear rows and then the balls."""
        self.bound_numbers = slice(self.bounds.start - first, self.bounds.stop - first)

    def _first_scales(self, is_counted: Array) -> Array:
        """They follow the units of x. A part in units far from the others' is first brought near
        them, or the columns that it has alone would get its units too.
        """
        peaks = np.zeros(self.size)
        for first, stop in pairwise(self.edges):
            if first < stop and is_counted[first]:
                own = kernels.column_peaks(self.rows, first, stop, self.size)
                if (shared := np.flatnonzero(np.minimum(own, peaks) > 0)).size:
                    shared = shared[:: shared.size // SAMPLED + 1]
                    ratio = np.sort(own[shared] / peaks[shared])[shared.size // 2]
                    if not 1 / FAR_UNITS <= ratio <= FAR_UNITS:
                        own /= ratio
                np.maximum(peaks, own, out=peaks)
        return np.divide(1, peaks, out=np.ones(self.size), where=peaks > 0)

    def _equilibrate(self) -> None:
        is_counted = np.ones(self.edges[-1], bool)
        is_counted[self.bounds] = is_counted[self.radial] = False
        kernels.equilibrate(self.rows, is_counted, scales := self._first_scales(is_counted))
        scales = _power_of_two(scales)
        if trajectory := self.trajectory:  # The same at every time, as the Kalman filter needs.
            for block in trajectory.dynamics.layout.views(scales):
                block[:] = block[len(block) // 2]
        peaks = kernels.scale_columns(self.rows, scales)
        if self.groups.size > 1:
            shared = np.maximum.reduceat(peaks[: self.spherical.stop], self.groups[:-1])
            peaks[self.spherical] = np.repeat(shared, np.diff(self.groups))
            peaks[self.radial] = shared
        if trajectory:
            units = trajectory.dynamics.layout.read(scales, "state", slice(1))
            for part in trajectory.dynamics_part, trajectory.start_part:
                peaks[self.parts[part]].reshape(-1, units.size)[:] = units
        self.scales, self.row_scales = scales, 1 / _power_of_two(peaks)
        kernels.scale_rows(self.rows, self.row_scales)


@dataclass(frozen=True, eq=False)
class Subproblem:
    """One minimisation. The limits' rows have an infinite variance, unless they must be met."""

    program: Program
    variance: Array
    weight_unit: float
    target: Array
    """In extended precision. On the rows of a ball it is the centre."""
    lower: Array
    upper: Array
    radius: Array
    series: Array | None = None
    """With losses, a variance for each ball, as `cone_kernels.Cones` has them."""
    iterates: list[Array] = field(default_factory=list)
    """The latest x, for an answer at a limit."""

    def step(self, x: Array) -> None:
        """Counts an iteration that starts from x, or raises `LimitReached`."""
        self.iterates[:] = [x]
        current().require_step()

    def with_equalities(self) -> Subproblem:
        """The same, where a limit that leaves no room is an equality."""
        program, is_equal, is_point = self.program, self.lower == self.upper, self.radius == 0
        if self.series is not None:
            is_equal &= ~program.is_loss[program.linear]
            is_point &= ~program.is_loss[program.groups[:-1]]
        if not (np.count_nonzero(is_equal) or np.count_nonzero(is_point)):
            return self
        target = self.target.copy()
        target[0, program.linear][is_equal] = self.lower[is_equal]
        return replace(self.holding(np.append(is_equal, is_point)), target=target)

    def holding(self, is_held: Array) -> Subproblem:
        """With the rows of the marked limits as equalities, whose targets the caller sets."""
        program, variance = self.program, self.variance.copy()
        linear, balls = np.split(is_held, [self.lower.size])
        variance[program.linear][linear] = 0.0
        variance[program.spherical][np.repeat(balls, np.diff(program.groups))] = 0.0
        lower, upper = (
            np.where(linear, -math.inf, self.lower),
            np.where(linear, math.inf, self.upper),
        )
        radius = np.where(balls, math.inf, self.radius)
        return replace(self, variance=variance, lower=lower, upper=upper, radius=radius)

    @cached_property
    def is_term(self) -> Array:
        return np.asarray((self.variance > 0) & (self.variance < math.inf))

    @cached_property
    def has_cost(self) -> Array:
        return self.is_term if self.series is None else self.is_term | self.program.is_loss

    @cached_property
    def curvature(self) -> Array:
        """Of the terms that act on single unknowns."""
        program = self.program
        return np.asarray(kernels.diagonal_curvature(program.rows, self.variance, program.size))

    @cached_property
    def is_stiff(self) -> bool:
        """Whether some terms are nearly exact rows."""
        return bool(self.variance.min(initial=1.0, where=self.is_term) < 0.25)

    @cached_property
    def least_curvature(self) -> float:
        return float(self.curvature.min())

    @cached_property
    def data_size(self) -> float:
        """About the least that x could be for such data, or 0 if nothing pushes it from zero."""
        centres = self.target[0, self.program.spherical]
        return float(
            kernels.data_size(self.target[0], self.variance, self.lower, self.upper, centres)
        )


@dataclass(frozen=True, eq=False)
class Guess:
    """A point of a program, with a multiplier for each row and the limits that seem to hold."""

    x: Array
    y: Array
    sides: Array
    """For each limit: −1 at its lower side, 1 at its upper side or its radius, and else 0."""

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + self.y.nbytes

    @staticmethod
    def blank(program: Program) -> Guess:
        count = program.bound_numbers.stop + program.groups.size - 1
        return Guess(np.zeros(program.size), np.zeros(program.height), np.zeros(count, np.int8))


def _rows_of(part: WeightedOperator, order: Any = slice(None)) -> Rows:
    if isinstance(part.operator, Identity):
        return _selection(np.arange(part.rows)[order])
    matrix = part.operator.to_sparse()
    matrix = matrix if isinstance(order, slice) else matrix[order]
    return matrix.indptr, matrix.indices, matrix.data


def _lost_shares(part: WeightedOperator, rows: Rows) -> Array:
    """Rounded divided differences are not quite zero on polynomials, which a stiff curve feels.

    A comb of ones picks one exact entry from each row of a narrow band.
    """
    (indptr, indices, values), tags = rows, part.tags
    is_whole = isinstance(tags.core, Differences) and tags.core.positions is None
    if (is_whole and tags.core is part.operator) or not _has_differences(part.operator):
        return np.zeros(1)
    owners = np.repeat(np.arange(part.rows), np.diff(indptr))
    width = int(np.abs(indices - indices[indptr[owners]]).max(initial=0)) * 2 + 1
    shares = np.zeros(max(values.size, 1))
    for offset in range(width if width <= WIDEST_COMB else 0):
        comb = np.arange(part.operator.shape[1]) % width == offset
        own = np.flatnonzero(comb[indices] & (values != 0))
        exact = exact_image(part.operator, Pair.of(1.0 * comb))[owners[own]]
        shares[own] = ((exact.high - values[own]) + exact.low) / values[own]
    return shares


def _has_differences(operator: Operator) -> bool:
    return isinstance(operator, Differences) or any(map(_has_differences, operator.parts))


def _selection(columns: Array) -> Rows:
    return np.arange(columns.size + 1), columns, np.ones(columns.size)


def _stacked(pieces: list[Rows]) -> Rows:
    """In new arrays, with unsigned indices, which spare the kernels a check."""
    starts = accumulate((int(piece[0][-1]) for piece in pieces), initial=0)
    ends = [indptr[1:] + start for (indptr, _, _), start in zip(pieces, starts, strict=False)]
    indptr = np.concatenate([[0], *ends], dtype=np.uint32, casting="unsafe")
    indices = np.concatenate([piece[1] for piece in pieces], dtype=np.uint32, casting="unsafe")
    return indptr, indices, np.concatenate([piece[2] for piece in pieces])


def _power_of_two(values: Any) -> Array:
    """The largest that is no larger; 1 for zero."""
    return np.asarray(np.ldexp(0.5, np.frexp(np.where(values > 0, values, 1.0))[1]))
