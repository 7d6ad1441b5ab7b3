"""A subproblem's limits as cones: an orthant, and a second-order cone for each ball."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.convex.program import Subproblem


class Cones:
    """The slack h − ERx lies in them. For each cone, `heads` has the place of its first entry in
    such a vector, and `limits` the number of its limit.
    """

    def __init__(self, sub: Subproblem) -> None:
        program, self._count = sub.program, sub.lower.size + sub.radius.size
        below, above = np.flatnonzero(sub.lower > -math.inf), np.flatnonzero(sub.upper < math.inf)
        balls, linear = np.flatnonzero(sub.radius < math.inf), below.size + above.size
        firsts, heights = program.groups[balls], np.diff(program.groups)[balls]
        self.ball_edges = edges = linear + np.append(0, np.cumsum(heights + 1))
        self.signs = np.repeat(np.array([-1, 1], np.int8), [below.size, above.size])
        self.limits = np.concatenate([below, above, sub.lower.size + balls])
        self.heads = np.append(np.arange(linear), edges[:-1])
        sides = (program.linear.start + self.limits[:linear]).astype(np.uint32)
        series = np.full(balls.size, -1.0) if sub.series is None else sub.series[balls]
        self.arrays = sides, self.signs, edges, firsts, program.radial.start + balls, series
        self._ball_rows = np.arange(linear, edges[-1]) + np.repeat(
            firsts - edges[:-1] - 1, heights + 1
        )
        self.h = np.concatenate(
            [-sub.lower[below], sub.upper[above], sub.target[0, self._ball_rows]]
        )
        self.h[edges[:-1]] = sub.radius[balls]

    def lift(self, height: int) -> Sparse:
        """E, for a program of so many rows."""
        values = np.append(self.signs, np.ones(self._ball_rows.size))
        values[self.ball_edges[:-1]] = 0.0
        places = np.flatnonzero(values)
        rows = np.append(self.arrays[0], self._ball_rows)[places]
        return sp.csr_array((values[places], (places, rows)), (values.size, height))

    def room(self, slack: Array) -> Array:
        """How far a slack lies inside each cone."""
        room, starts = slack[self.heads], self.ball_edges[:-1]
        if starts.size:
            squares = slack**2
            squares[starts] = 0.0
            room[self.signs.size :] -= np.sqrt(np.add.reduceat(squares, starts))
        return np.asarray(room)

    def sides(self, is_active: Array) -> Array:
        """As in a `Guess`, from a mark for each cone."""
        sides = np.zeros(self._count, np.int8)
        signs = np.append(self.signs, np.ones(self.ball_edges.size - 1, np.int8))
        sides[self.limits[is_active]] = signs[is_active]
        return sides
