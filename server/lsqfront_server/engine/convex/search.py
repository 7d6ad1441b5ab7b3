"""Finds and checks the minimiser of one subproblem.

The polish starts from a known active set, if there is one. Where that does not settle, a search
gives it a better one: PIQP, Clarabel or the interior point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import libraries
from lsqfront_server.engine.convex.face import Face, Unresolved
from lsqfront_server.engine.convex.interior_point import FEW_UNKNOWNS, Path
from lsqfront_server.engine.convex.newton.choice import Factors
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.newton.kalman import Kalman
from lsqfront_server.engine.convex.newton.ldl import Ldl
from lsqfront_server.engine.convex.polish import Optimum, ascend, polish
from lsqfront_server.engine.convex.program import Guess, Subproblem

WARM_PATIENCE, FINAL_PATIENCE = 2, 4
"""Pivots that gain little, before a search and after one."""
MAX_GUESSES = 5
"""Each follows a thousandfold fall in the gap."""
ASCENT_ENTRIES, MAX_ASCENT = 5_000_000, 500
"""The slow, sure pivots after a search: for so many entries of R in all, and at most."""
FAR, NEAR = 0.1, 1e-3
"""A face that moves x by more than the first is not the answer's. One that moves it by less than
the second is worth a sturdier factor."""
DAMPING = 1e-9
"""Rounding in the limits then moves their multipliers by no more than 1e-7."""
TINY_SECONDS = 2e-5
"""A few pivots on so small a factor take less time than calling a library."""
LIBRARIES = {"piqp": libraries.by_piqp, "clarabel": libraries.by_clarabel}


class Search(NamedTuple):
    method: str
    tol: float
    on_doubt: Callable[[Newton], None]
    """Called with a factor if the limits seem to conflict."""


def minimise(sub: Subproblem, factors: Factors, start: Guess | None, search: Search) -> Optimum:
    if start is None and (search.method not in LIBRARIES or factors.takes_under(TINY_SECONDS)):
        start = Guess.blank(sub.program)
    if start is not None and (optimum := polished(sub, factors, start, search, is_final=False)):
        return optimum
    if search.method == "ldl":
        raise Unsuited("its refinement stalls")
    if library := LIBRARIES.get(search.method):
        if (guess := library(sub)) and (optimum := polished(sub, factors, guess, search, True)):
            return optimum
        raise Unsuited("its answer failed the check")
    for newton in factors:
        with suppress(Unsuited):
            for guess in islice(Path(sub, newton).guesses(factors.sturdier), MAX_GUESSES):
                if guess and (optimum := polished(sub, factors, guess, search, is_final=True)):
                    return optimum
                search.on_doubt(newton)
    raise Unsuited("the set of active limits did not settle")


def polished(
    sub: Subproblem, factors: Iterable[Newton], guess: Guess, search: Search, is_final: bool
) -> Optimum | None:
    """By the first factor with which refinement converges."""
    for newton in factors:
        face = None
        try:
            face = Face(sub, newton, guess)
            if is_final and face.moved > FAR and guess.x.size > FEW_UNKNOWNS:
                continue
            is_adrift = is_final and face.is_adrift(guess)
            patience = FINAL_PATIENCE if is_final else WARM_PATIENCE
            if is_adrift:
                with suppress(Unresolved):
                    damped = Face(sub, newton, guess, DAMPING)
                    if optimum := polish(damped, search.tol, patience, is_final):
                        return optimum
                face = Face(sub, newton, guess)
            optimum = polish(face, search.tol, patience, is_final)
            if not optimum and face.is_strained and face.sides.size:
                search.on_doubt(newton)
            steps = min(ASCENT_ENTRIES // sub.program.rows[1].size, MAX_ASCENT)
            if (
                not optimum
                and is_final
                and not sub.radius.size
                and isinstance(newton, Ldl | Kalman)
            ):
                optimum = ascend(Face(sub, newton, guess), search.tol, steps)
            return optimum
        except Unresolved:
            if not is_final and face is not None and face.moved < NEAR:
                guess = face.guess()
            elif not is_final and (face is None or np.any(face.sides != guess.sides)):
                return None  # A poor guess is the likelier cause.
        except Unsuited:
            continue
    return None
