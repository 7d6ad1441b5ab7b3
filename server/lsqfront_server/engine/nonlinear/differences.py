"""Jacobians by finite differences: forward on the way, and central for the last steps.

Columns that share no row move together (Curtis, Powell and Reid, 1974). Each parameter's
increment follows its own size, and is searched for where rounding or curvature spoils it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.nonlinear.residual import CheckedCallback, Matrix, Residual, split_rows
from lsqfront_server.engine.nonlinear.steps.linearised import Domain, column_norms
from lsqfront_server.shortage import NoRoomError

_BATCH_ENTRIES = 1 << 22
"""32 MB of points and residuals in one call, or one round trip."""
_NO_SLOPE = 0.5
"""Secants that differ by this share span a kink or the edge of a plateau, and give no slope."""


class JacobianLayout:
    """A Jacobian's entries as a dense table with a row for each unknown."""

    def __init__(self, size: int) -> None:
        self.groups = np.arange(size)

    def entries(self, changes: Array) -> Array:
        """From a row of changes in the residuals for each group."""
        return changes

    def spread(self, per_column: Array) -> Array:
        return per_column[:, None]

    def matrix(self, entries: Array) -> Matrix:
        return entries.T


class SparseLayout(JacobianLayout):
    """The entries in the order of a CSR pattern."""

    def __init__(self, pattern: Sparse) -> None:
        self._pattern = pattern
        self._rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
        self.groups = _greedy_groups(pattern.tocsc())

    def entries(self, changes: Array) -> Array:
        return np.asarray(changes[self.spread(self.groups), self._rows])

    def spread(self, per_column: Array) -> Array:
        return np.asarray(per_column[self._pattern.indices])

    def matrix(self, entries: Array) -> Matrix:
        pattern = self._pattern
        return sp.csr_array((entries, pattern.indices, pattern.indptr), shape=pattern.shape)


def find_layout(
    problem: NonlinearProblem, memory_bytes: int, rows: int, is_complex: bool
) -> JacobianLayout:
    if (pattern := problem.sparsity) is None:
        layout = JacobianLayout(problem.size)
    elif pattern.shape[0] == (count := rows // (1 + is_complex)):
        layout = SparseLayout(split_rows(pattern) if is_complex else pattern)
    else:
        raise ProblemError(f"The sparsity has {pattern.shape[0]} rows for {count} residuals.")
    if (needed := 48 * rows * (layout.groups.max() + 1.0)) > memory_bytes:
        raise NoRoomError(
            f"Differences for {rows:,} residuals and {problem.size:,} unknowns would not "
            "fit in memory. Give a jacobian or a sparser sparsity, or use a formula.",
            needed,
        )
    return layout


class Differenced(Residual):
    """`layout_for` takes the number of real rows, and whether they are pairs of complex parts."""

    def __init__(
        self,
        callback: CheckedCallback,
        layout_for: Callable[[int, bool], JacobianLayout],
        box: Domain,
    ) -> None:
        super().__init__(callback)
        self._layout_for, self._box = layout_for, box
        self._is_central = False
        self._increments = self._tuned_at = np.zeros(())
        self._tuned: Array | None = None

    @property
    def resolution(self) -> float:
        return float(self.precision**0.45)

    def sharpen(self) -> bool:
        was_forward, self._is_central = not self._is_central, True
        return was_forward

    def jacobian(self, x: Array, values: Array) -> Matrix:
        self._layout = self._layout_for(values.size, self.callback.is_complex)
        differences = self._central if self._is_central else self._forward
        return self._layout.matrix(differences(x, values))

    def _forward(self, x: Array, values: Array) -> Array:
        layout, root = self._layout, math.sqrt(self.precision)
        sizes = np.abs(x)
        increments = root * sizes
        if not increments.all():
            increments[increments == 0] = root
        for _ in range(12):
            offsets = self._offsets(x, increments)
            changes = self._changes(x, values, offsets)
            effects = column_norms(layout.matrix(changes))
            # Rounding is relative to the model's terms, which the largest effect stands for.
            visible = max(1e4 * self.precision * norm(values), 1e-5 * effects.max())
            if effects.min() > visible:
                break
            broken = ~np.isfinite(effects) & (increments > 0)
            largest = 1e-3 * np.maximum(sizes, 1.0)
            faint = (effects <= visible) & (abs(increments) < largest) & (offsets != 0)
            if not (faint.any() or broken.any()):
                break
            growth = np.where(
                effects > 0, 100 * visible / effects, np.maximum(1e4, root / increments)
            )
            grown = np.minimum(abs(increments) * growth, largest)
            increments = np.where(faint, np.copysign(grown, increments), increments)
            increments[broken] *= -1
        self._increments = np.abs(increments)
        changes /= layout.spread(np.where(offsets == 0, 1.0, offsets))
        return changes

    def _central(self, x: Array, values: Array) -> Array:
        if self._tuned is not None:
            if (abs(x - self._tuned_at) <= 0.01 * abs(x) + self._tuned).all():
                return self._three_point(x, values, self._tuned)[0]
            self._forward(x, values)  # Finds increments that suit the new place.
        layout = self._layout
        first = np.maximum(self._increments, self.precision ** (1 / 3) * np.abs(x))
        first = np.where(first > self._increments, first, 20 * first)
        entries, errors = self._three_point(x, values, first)
        self._tuned, self._tuned_at = first, x
        # The last few are for a feature far finer than its position: a peak in Unix time, say.
        for factor in (1 / 30, 30.0, 1e-3, 1e3, 3e-5, 1e-6, 3e-8, 1e-9):
            poor = errors > (20 * self.precision ** (1 / 3) if factor > 1e-5 else 1e-2)
            poor &= (factor > 1e-5) | (errors < np.inf)
            if not poor.any():
                break
            others, other_errors = self._three_point(x, values, factor * first)
            better = poor & (other_errors < np.minimum(errors, _NO_SLOPE))
            entries = np.where(layout.spread(better), others, entries)
            errors = np.where(better, other_errors, errors)
            self._tuned = np.where(better, factor * first, self._tuned)
        return entries

    def _three_point(self, x: Array, values: Array, increments: Array) -> tuple[Array, Array]:
        """The entries, and for each column how far its two secants disagree: inf if both are 0."""
        layout = self._layout
        near = self._offsets(x, increments)
        far = self._box.clip(x - near) - x
        if self._box.bounds is not None:
            far = np.where(abs(far) < abs(near) / 2, (x + near / 2) - x, far)
        is_held = (near == 0) | (far == 0) | (near == far)
        a, b = (
            layout.spread(np.where(is_held, 1.0, near)),
            layout.spread(np.where(is_held, 2.0, far)),
        )
        one, other = self._changes(x, values, near) / a, self._changes(x, values, far) / b
        np.copyto(one, other, where=~np.isfinite(one))
        np.copyto(other, one, where=~np.isfinite(other))
        gaps = one - other
        spreads = column_norms(layout.matrix(gaps))
        entries = np.add(one, np.multiply(a / (b - a), gaps, out=gaps), out=gaps)
        errors = spreads / column_norms(layout.matrix(entries))
        errors = np.where(np.isnan(errors), np.inf, np.minimum(errors, 1e300))
        if (is_abrupt := (errors > _NO_SLOPE) & (errors < np.inf)).any():
            # The minmod limiter: the gentler secant, or 0 if they differ in sign.
            gentler = np.clip(0, np.minimum(one, other), np.maximum(one, other))
            entries = np.where(layout.spread(is_abrupt), gentler, entries)
        return entries, errors

    def _offsets(self, x: Array, increments: Array) -> Array:
        """Increments that x can represent, turned round where a bound is in the way."""
        ahead = self._box.clip(x + increments) - x
        if self._box.bounds is None:
            return ahead
        behind = self._box.clip(x - increments) - x
        return np.where(abs(ahead) >= abs(behind) / 2, ahead, behind)

    def _changes(self, x: Array, values: Array, offsets: Array) -> Array:
        groups = self._layout.groups
        numbers = np.arange(groups.max() + 1)[:, None]
        batch = max(1, _BATCH_ENTRIES // (x.size + values.size))
        changes = np.empty((len(numbers), values.size))
        for first in range(0, len(numbers), batch):
            some = slice(first, first + batch)
            np.subtract(
                self.callback.residuals(x + (groups == numbers[some]) * offsets),
                values,
                changes[some],
            )
        return self._layout.entries(changes)


def _greedy_groups(pattern: Sparse) -> Array:
    """For each column of a CSC pattern, the first group that none of its rows has met."""
    met = [0] * pattern.shape[0]
    groups, rows, starts = [], pattern.indices.tolist(), pattern.indptr.tolist()
    for column in range(pattern.shape[1]):
        own, taken = rows[starts[column] : starts[column + 1]], 0
        for row in own:
            taken |= met[row]
        free = ~taken & (taken + 1)
        for row in own:
            met[row] |= free
        groups.append(free.bit_length() - 1)
    return np.array(groups)
