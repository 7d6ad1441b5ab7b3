"""The dual active-set method of Goldfarb and Idnani (1983), for new data on the same matrices.

One factor, with no limit held, serves every solve. Each limit's effect on the others costs one pass
through it, and is kept. Holding or freeing a limit then changes only a small dense factor, as in
Arnström, Bemporad and Axehill (2022).
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.backend.threads import inlined, summing_kernel
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Guess, Subproblem
from lsqfront_server.engine.convex.row_kernels import Rows, dot

Effects: TypeAlias = tuple[Array, Array]
"""Those that are known, and each limit's place among them or −1."""
WorkingSet: TypeAlias = tuple[Array, Array, Array]
"""The Cholesky factor of the held limits' effects on each other; those limits; and how many
there are, and have been added."""

MAX_ACTIVE = 256
"""With more, a few factors of the whole problem are quicker than so many changes of one limit."""
KEPT_BYTES = 32 << 20
"""For the effects."""
DEPENDENT, SLACK = 1e-11, 1e-13
"""A relative pivot and a relative violation that count as zero. The polish has the last word."""
DONE, FAILED = -1, -2


class DualActiveSet:
    """It factors `newton`, which must be its own. It is itself a factor for its latest guess."""

    def __init__(self, sub: Subproblem, newton: Newton) -> None:
        program, count = sub.program, sub.lower.size
        self.variance, self._newton, self._program = sub.variance, newton, program
        newton.factor(sub.variance, sub)
        self._effects = np.empty((min(count, _room(sub)), count + program.size + program.height))
        """For a unit multiplier on a limit: the fall in every limit's row, in x and in y."""
        self._places, self._kept = np.full(count, -1), 0
        most = min(MAX_ACTIVE, len(self._effects)) + 1
        self._working = np.empty((most, most)), np.empty(most, np.int64), np.zeros(2, np.int64)
        self._no_f = np.zeros(program.size)

    @staticmethod
    def suits(sub: Subproblem, latest: Guess) -> bool:
        is_few = 2 * int(np.count_nonzero(latest.sides)) < min(MAX_ACTIVE, _room(sub))
        return is_few and sub.lower.size > 0 and not sub.radius.size

    @property
    def nbytes(self) -> int:
        return self._effects.nbytes + self._newton.nbytes

    def guess(self, sub: Subproblem) -> Guess | None:
        """None if the limits seem to conflict, or too many hold."""
        x, y = self._newton.solve(self._no_f, sub.target[0])
        limits = self._program.rows, self._program.linear.start, sub.lower, sub.upper
        z, sides = np.zeros(sub.lower.size), np.zeros(sub.lower.size, np.int8)
        self._working[2][:], self._is_factor = 0, True
        known = self._effects, self._places
        while (needed := _search(known, self._working, limits, x, y, z, sides)) >= 0:
            if self._kept == len(self._effects):
                self._places[:], self._kept = -1, 0
                return None
            self._add_effect(needed)
        return Guess(x, y, sides) if needed == DONE else None

    def factor(self, variance: Array, sub: Subproblem) -> None:
        if not self._is_factor:
            raise Unsuited("the limits that hold have changed")
        self._is_factor = False

    def solve(self, f: Array, v: Array) -> tuple[Array, Array]:
        dx, dy = self._newton.solve(f, v)
        known, program = (self._effects, self._places), self._program
        _hold(known, self._working, program.rows, program.linear.start, v, dx, dy)
        return dx, dy

    def sees_all(self, sub: Subproblem) -> bool:
        return self._newton.sees_all(sub)

    def _add_effect(self, limit: int) -> None:
        current().check()
        program, unit = self._program, np.zeros(self._program.height)
        unit[program.linear.start + limit] = 1.0
        x, y = self._newton.solve(program.adjoint(unit), np.zeros(program.height))
        self._effects[self._kept] = np.concatenate(
            [program.product(x)[program.linear], x, y - unit]
        )
        self._places[limit], self._kept = self._kept, self._kept + 1


def _room(sub: Subproblem) -> int:
    return KEPT_BYTES // (8 * (sub.lower.size + sub.program.size + sub.program.height))


@inlined
def _subtract(known: Effects, limit: int, multiplier: float, start: int, vector: Array) -> None:
    effect = known[0][known[1][limit], start : start + vector.size]
    for i in range(vector.size):
        vector[i] -= multiplier * effect[i]


@inlined
def _forward(L: Array, count: int, b: Array) -> None:
    for i in range(count):
        total = b[i]
        for j in range(i):
            total -= L[i, j] * b[j]
        b[i] = total / L[i, i]


@inlined
def _backward(L: Array, count: int, b: Array) -> None:
    for i in range(count - 1, -1, -1):
        b[i] = value = b[i] / L[i, i]
        for j in range(i):
            b[j] -= L[i, j] * value


@inlined
def _remove(L: Array, held: Array, count: int, gone: int) -> None:
    """Deletes a row of the Cholesky factor, and rotates what is left back to a triangle."""
    for i in range(gone, count - 1):
        held[i] = held[i + 1]
        for j in range(i + 2):
            L[i, j] = L[i + 1, j]
    for j in range(gone, count - 1):
        length = np.hypot(L[j, j], L[j, j + 1])
        cosine, sine = L[j, j] / length, L[j, j + 1] / length
        for i in range(j, count - 1):
            left, right = L[i, j], L[i, j + 1]
            L[i, j], L[i, j + 1] = cosine * left + sine * right, cosine * right - sine * left


@summing_kernel
def _hold(
    known: Effects, working: WorkingSet, rows: Rows, first: int, v: Array, dx: Array, dy: Array
) -> None:
    """Corrects a solution of the Newton system, so that the rows which are held meet v."""
    (L, held, counts), limits = working, known[1].size
    z = np.empty(counts[0])
    for i in range(z.size):
        z[i] = dot(rows, first + held[i], dx) - v[first + held[i]]
    _forward(L, z.size, z)
    _backward(L, z.size, z)
    for i in range(z.size):
        _subtract(known, held[i], z[i], limits, dx)
        _subtract(known, held[i], z[i], limits + dx.size, dy)


@summing_kernel
def _search(
    known: Effects,
    working: WorkingSet,
    limits: tuple[Rows, int, Array, Array],
    x: Array,
    y: Array,
    z: Array,
    sides: Array,
) -> int:
    """Returns `DONE`, `FAILED`, or a limit whose effect it needs before it can go on.

    x and y are the solution with no limit held, until it is done. z has the limits' multipliers.
    """
    (effects, places), (L, held, counts), (rows, first, lower, upper) = known, working, limits
    free, image = np.empty(z.size), np.empty(z.size)
    row, way = np.empty(held.size), np.empty(held.size)
    for k in range(z.size):
        free[k] = dot(rows, first + k, x)
    noise = SLACK * np.abs(free).max()
    while counts[0] < held.size and counts[1] < 8 * held.size:
        for k in range(z.size):
            image[k] = free[k]
        for k in held[: counts[0]]:
            _subtract(known, k, z[k], 0, image)
        new, excess = -1, noise
        for k in range(image.size):
            violation = max(image[k] - upper[k], lower[k] - image[k])
            if violation > excess and not sides[k]:
                new, excess = k, violation
        if new < 0:
            for k in held[: counts[0]]:
                _subtract(known, k, z[k], z.size, x)
                _subtract(known, k, z[k], z.size + x.size, y)
            return DONE
        if places[new] < 0:
            return new
        side, effect = 1 if image[new] > upper[new] else -1, effects[places[new]]
        while not sides[new]:
            count, pivot = counts[0], effect[new]
            for i in range(count):
                row[i] = effect[held[i]]
            _forward(L, count, row)
            for i in range(count):
                way[i], pivot = side * row[i], pivot - row[i] ** 2
            _backward(L, count, way)
            length, gone = excess / pivot if pivot > DEPENDENT * effect[new] else np.inf, -1
            for i in range(count):
                if sides[held[i]] * way[i] > 0 and z[held[i]] / way[i] < length:
                    length, gone = z[held[i]] / way[i], i
            if not length < np.inf:
                return FAILED
            for i in range(count):
                z[held[i]] -= length * way[i]
            z[new], excess = z[new] + side * length, excess - length * pivot
            if gone < 0:
                row[count] = np.sqrt(pivot)
                for i in range(count + 1):
                    L[count, i] = row[i]
                held[count], sides[new], counts[0] = new, side, count + 1
            else:
                z[held[gone]], sides[held[gone]], counts[0] = 0.0, 0, count - 1
                _remove(L, held, count, gone)
        counts[1] += 1
    return FAILED
