"""The optimality conditions at the knots: a banded system in costates, states and multipliers."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import lapack

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import apply_each
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.solvers.riccati.pieces import Pieces, pairs_of, runs
from lsqfront_server.engine.solvers.riccati.precision import Wide, coarse, wide
from lsqfront_server.engine.solvers.riccati.structure import Rows

DITHER = 0.6**0.5
"""A factor that gives round numbers, which would hide their rounding, a full set of digits."""


class KnotSystem:
    """Its vectors hold a path and then a multiplier z for each row, where c·s − slack z = value.

    A row's slack is the reciprocal of its weight, and 0 for an exact one. Exact rows must be
    independent.
    """

    def __init__(self, pieces: Pieces, rows: Rows, slack: Array, memory_bytes: int) -> None:
        self.pieces, self._rows, self._slack = pieces, rows, slack
        self._count, self._states = count, n = pieces.scales.shape
        self._knots = knots = np.searchsorted(pieces.times, rows.times)
        rows_at = np.bincount(knots, minlength=count)
        self._bandwidth = bandwidth = int(max(2 * n - 1, n + rows_at.max()))
        self.size = 2 * n * count + len(rows)
        require_fit(8 * self.size * (3 * bandwidth + 20), memory_bytes, "its banded factor")

        # In the band each knot has its costate, its rows' multipliers, and then its state.
        first_state = 2 * n * np.arange(count) + n + np.cumsum(rows_at)
        state = first_state[:, None] + np.arange(n)
        costate = state - n - rows_at[:, None]
        row = np.empty(len(rows), np.int64)
        row[np.argsort(knots, kind="stable")] = np.arange(len(rows))
        row += 2 * n * knots + n
        self._places = np.append(np.hstack([costate, state]), row)
        self._order = np.empty_like(self._places)
        self._order[self._places] = np.arange(self.size)

        scales = np.hstack([1 / pieces.scales, pieces.scales])
        C = rows.C * pieces.scales[knots]
        lengths = np.sqrt(wide(C * C).sum(axis=1) + slack)
        self._scales = np.append(scales, (1 / lengths).astype(float))

        band = np.zeros((self.size, 3 * bandwidth + 1))
        _put(band, costate, state, 1.0)
        _put(band, row[:, None], state[knots], C / lengths[:, None])
        _put(band, row, row, -slack / lengths**2)
        last = pieces.scales[-1]
        _put(band, state[-1, :, None], state[-1], last[:, None] * pieces.final_cost * last)
        down = band.strides[0]
        shape = (self.size - 2 * n + 1, 2 * n, 2 * n)
        squares = as_strided(band[:, 2 * bandwidth :], shape, (down, down - 8, 8))
        pair_scales = pairs_of(scales)
        for run in runs(count - 1, 4 * n * n):
            both = pair_scales[run, :, None] * pair_scales[run, None, :]
            squares[first_state[run]] = pieces.blocks(run) * both
        self._factor, self._pivots, failed = lapack.dgbtrf(
            band.T, bandwidth, bandwidth, overwrite_ab=True
        )
        if failed:
            raise Unsuited("the system at the knots is singular")

    def affords(self, solves: int) -> bool:
        """Whether this many further solves take no more than a second or so."""
        return solves * self.size <= 20_000_000

    def path(self, vector: Array) -> Array:
        return vector[: self.size - len(self._rows)].reshape(self._count, -1)

    def multipliers(self, vector: Array) -> Array:
        return vector[self.size - len(self._rows) :]

    def states(self, vector: Array, rows: Rows) -> Array:
        """The state at the time of each row."""
        return self.path(vector)[np.searchsorted(self.pieces.times, rows.times), self._states :]

    def side(self, start: Array, values: Array) -> Array:
        """The right-hand side for a start state and the values that the rows aim at."""
        forcing = self.pieces.forcing()
        forcing[0, : self._states] = start
        return np.append(forcing, values)

    def solve(self, sides: Array) -> Array:
        """One pass through the factor, for a right-hand side or a row for each of several."""
        ordered = np.take(sides.astype(float) * self._scales, self._order, axis=-1)
        solved, _ = lapack.dgbtrs(
            self._factor,
            self._bandwidth,
            self._bandwidth,
            ordered.T,
            self._pivots,
            overwrite_b=True,
        )
        return np.asarray(np.take(solved.T, self._places, axis=-1) * self._scales)

    def residual(self, side: Array, vector: Array, coarsely: bool = False) -> Array:
        n, path, z = self._states, self.path(vector), self.multipliers(vector)
        product = np.zeros_like(path)
        pairs_of(product)[:] = self.pieces.act(pairs_of(path), coarsely)
        rounded = coarse if coarsely else wide
        product[-1, n:] = rounded(self.pieces.final_cost) @ path[-1, n:]
        np.add.at(product[:, n:], self._knots, self._rows.C * z[:, None])
        product = rounded(product)
        product[:, :n] += path[:, n:]
        product[:, n:] += path[:, :n]
        reached = apply_each(self._rows.C[:, None], path[self._knots, n:])[:, 0]
        return side - np.append(product, reached - rounded(self._slack) * z)

    def coarse_error(self, side: Array, vector: Array) -> Array:
        """How far the solution would move if the pieces and the residual were rounded coarsely."""
        residual = self.residual(coarse(DITHER * side), coarse(DITHER * vector), coarsely=True)
        return self.solve(residual) / DITHER

    def combination(self, rows: Rows, factors: Array) -> Array:
        """Multiples of the exact rows that, given the dynamics, add up to factors @ rows."""
        side = np.zeros(self.size, Wide)
        knots = np.searchsorted(self.pieces.times, rows.times)
        np.add.at(self.path(side)[:, self._states :], knots, factors[:, None] * rows.C)
        vector = wide(self.solve(side))
        for _ in range(2):
            vector += self.solve(self.residual(side, vector))
        return self.multipliers(vector)

    def unexplained(self, chosen: Array) -> Array:
        """For these soft rows, one minus their diagonal entries of the hat matrix."""
        shares = np.empty(len(chosen))
        for run in runs(len(chosen), self.size):
            places = self.size - len(self._rows) + chosen[run]
            diagonal = np.arange(len(places)), places
            sides = np.zeros((len(places), self.size))
            sides[diagonal] = -self._slack[chosen[run]]
            shares[run] = self.solve(sides)[diagonal]
        return shares


def _put(band: Array, rows: Array, columns: Array, values: Array | float) -> None:
    """Sets entries of a symmetric matrix, held as the transpose of LAPACK's band for LU."""
    diagonal = 2 * (band.shape[1] // 3)
    band[columns, diagonal + rows - columns] = values
    band[rows, diagonal + columns - rows] = values
