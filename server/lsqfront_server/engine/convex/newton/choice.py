"""The factors worth trying for a program, from the quickest to the sturdiest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.newton.dense import Dense
from lsqfront_server.engine.convex.newton.kalman import Kalman
from lsqfront_server.engine.convex.newton.ldl import EXTENDED, PLAIN, PRODUCT_SECONDS, Ldl, Symbolic
from lsqfront_server.engine.convex.program import Program

QUICK_SECONDS, QUICK_PER_ENTRY = 0.02, 2e-7
"""A factor within either, in all or for each entry of R, beats the planner's set-up and checks."""
LAST_RESORT_SECONDS = 2.0
"""Dozens of slower factors in double-double would take longer than anyone waits."""
ONLY_RESORT_SECONDS = 20.0
"""The same in float64, for groups with a loss, which the planner's methods cannot take."""


class Factors:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._symbolic: Symbolic | None = None
        self._built: dict[object, Newton | None] = {}

    @property
    def symbolic(self) -> Symbolic:
        self._symbolic = self._symbolic or Symbolic(self.program)
        return self._symbolic

    @property
    def nbytes(self) -> int:
        return sum(newton.nbytes for newton in self._built.values() if newton)

    @property
    def is_quick(self) -> bool:
        """Whether a plain sparse factor is."""
        return self.takes_under(max(QUICK_SECONDS, QUICK_PER_ENTRY * self.program.rows[1].size))

    def takes_under(self, seconds: float) -> bool:
        """The analysis is skipped where even the pattern would take that long."""
        try:
            return PRODUCT_SECONDS * self.symbolic.products <= seconds >= self.symbolic.seconds
        except Unsuited:
            return False

    def spare(self) -> Newton:
        """Another of the quickest, which no other user factors."""
        for _, build in self._builders():
            with suppress(Unsuited):
                return build()
        raise Unsuited("no factor fits")

    def sturdier(self, newton: Newton) -> Newton:
        """The same factor in double-double, if it has one."""
        factors = iter(self)
        is_plain = newton is self._built.get(PLAIN) and newton in factors
        return next(factors, newton) if is_plain else newton

    def __iter__(self) -> Iterator[Newton]:
        for key, build in self._builders():
            if key not in self._built:
                try:
                    self._built[key] = build()
                except Unsuited:
                    self._built[key] = None
            if newton := self._built[key]:
                yield newton

    def _builders(self) -> Iterator[tuple[object, Callable[[], Newton]]]:
        if self.program.trajectory:
            yield Kalman, partial(Kalman, self.program)
        if self.is_quick:
            yield PLAIN, partial(Ldl, self.symbolic, PLAIN)
        else:
            from lsqfront_server.engine.convex.newton.planned import Planned

            yield Dense, partial(Dense, self.program)
            if not self.program.has_negative_variances:
                yield Planned, partial(Planned, self.program)
            elif self.takes_under(ONLY_RESORT_SECONDS):
                yield PLAIN, partial(Ldl, self.symbolic, PLAIN)
        if self.is_quick or self.takes_under(LAST_RESORT_SECONDS):
            for precision in EXTENDED:
                yield precision, partial(Ldl, self.symbolic, precision)
