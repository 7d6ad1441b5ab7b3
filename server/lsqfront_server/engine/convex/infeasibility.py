"""Proves that limits conflict, by Farkas's lemma, and finds how far they would have to move.

Multipliers with Rᵀy = 0 add the constraints up to 0 ≤ hᵀz + tᵀy, so a negative sum is a proof.
The elastic path finds those that show the most.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.convex import row_kernels
from lsqfront_server.engine.convex.interior_point import MAX_STEPS, Path
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

BACKWARD_ERROR = 1e-12
"""A proof is exact for constraints within this relative distance of the given ones."""
GAP = 1e-4
"""The relative accuracy of the distance that is reported."""
NEGLIGIBLE = 1e-3
"""A row or limit with a smaller share than this of the proof, beside its kin, is not named."""


class Infeasible(Exception):  # noqa: N818 - a finding about the problem, not a failure
    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self.answer = answer


class ConflictCheck:
    """Raises `Infeasible` on a proof. It does no work once it has found the limits to be met."""

    def __init__(self, sub: Subproblem, rhs: RightHandSide) -> None:
        self._sub, self._rhs = sub, rhs
        self._tried: list[Newton] = []
        self._is_feasible = False

    def __call__(self, newton: Newton, x: Array) -> None:
        if self._is_feasible or newton in self._tried:
            return
        if not self._tried:
            self._require_equalities()
        self._tried.append(newton)
        self._is_feasible = _require_feasible(self._sub, newton, x)

    def _require_equalities(self) -> None:
        """The methods without limits name the rows where the equalities alone conflict."""
        model = replace(self._sub.program.model, bounds=None, limits=())
        if model.constraints:
            weights = Weights((1.0,) * len(model.terms))
            answer = Chain(model).solve(weights, self._rhs, Goal(GAP, needs_x=False))
            if answer.conflicts is not None:
                raise Infeasible(
                    Answer(None, math.inf, conflicts=answer.conflicts, message=answer.message)
                )


def _require_feasible(sub: Subproblem, newton: Newton, x: Array) -> bool:
    """Raises `Infeasible` on a proof. Says whether it found a point within the limits instead."""
    program = sub.program
    scales = np.concatenate(
        [program.row_scales[program.linear], program.row_scales[program.radial]]
    )
    gives = scales.copy()
    for start, stop in pairwise(program.families):
        gives[start:stop] /= np.median(scales[start:stop]) if stop > start else 1.0
    path = Path(sub, newton, x, gives)
    for _ in range(MAX_STEPS):
        was_active = path.is_active
        if not path.step() or path.t < 0:
            break
        is_steady = np.count_nonzero(path.is_active != was_active) <= NEGLIGIBLE * was_active.size
        if path.gap <= GAP * path.t and is_steady and (excess := _proved_excess(path)):
            raise Infeasible(_finding(path, excess, scales))
        if path.gap <= BACKWARD_ERROR**2 * np.abs(path.x).max():
            break
    if path.t > 0 and (excess := _proved_excess(path)):
        raise Infeasible(_finding(path, excess, scales))
    return path.t < 0 and path.remaining < 1e-6


def _proved_excess(path: Path) -> float:
    """−(hᵀz + tᵀy), if that is far beyond what the rounding of the proof could explain; else 0."""
    sub, program, y = path.sub, path.sub.program, path.y
    magnitudes = (*program.rows[:2], np.abs(program.rows[2]))
    exact = np.where(sub.variance == 0, sub.target[0], 0.0)
    excess = -dot(path.h, path.z) - dot(exact, y)
    sizes = row_kernels.adjoint(magnitudes, np.abs(y), program.size)
    unbalanced, x = np.abs(program.adjoint(y)), np.abs(path.x)
    rounding = BACKWARD_ERROR * (
        dot(np.abs(path.h), np.abs(path.z)) + dot(np.abs(exact), np.abs(y))
    )
    is_balanced = unbalanced.max() <= BACKWARD_ERROR * sizes.max()
    return excess if is_balanced and excess > rounding + 1e3 * dot(unbalanced, x) else 0.0


def _finding(path: Path, excess: float, scales: Array) -> Answer:
    program, model = path.sub.program, path.sub.program.model
    forces = np.bincount(path.cones.limits, path.z[path.heads], scales.size)
    is_named = np.bincount(path.cones.limits, path.is_active, scales.size) > 0
    is_named &= forces > NEGLIGIBLE**2 * forces.max()
    held = np.where(path.sub.variance == 0, np.abs(path.y), 0.0)
    is_held = held > NEGLIGIBLE**2 * forces.max()
    is_named[: path.sub.lower.size] |= is_held[program.linear]
    is_named[path.sub.lower.size :] |= is_held[program.groups[:-1]]

    conflicts = [np.flatnonzero(is_held[rows]) for rows in program.parts[len(model.terms) :]]
    if program.trajectory:  # The dynamics take part in nearly every conflict, and say nothing.
        conflicts[program.trajectory.dynamics_part - len(model.terms)] = np.arange(0)
    conflicts += [np.flatnonzero(is_named[own]) for own in program.limits]
    spans = [slice(*pair) for pair in pairwise(program.families)]
    shares = [forces[own].sum() for own in spans]
    distances = [
        f"{_name(program, own, is_named)} by at least {excess / dot(forces[own], scales[own]):.4g}"
        for share, own in sorted(zip(shares, spans, strict=True), key=lambda pair: -pair[0])[:3]
        if share > NEGLIGIBLE * max(shares)
    ]
    message = f"To meet them, loosen {', or '.join(distances)}."
    return Answer(None, math.inf, conflicts=tuple(conflicts), message=message)


def _name(program: Program, own: slice, is_named: Array) -> str:
    for limit, span in zip(program.model.limits, program.limits, strict=True):
        if span == own:
            return repr(limit.part.name)
    first = program.bound_numbers.start
    unknowns = program.bounded[own.start - first + np.flatnonzero(is_named[own])]
    model = program.model
    for name, block in zip(model.block_names, model.blocks, strict=False):
        if unknowns.size and block.start <= unknowns[0] and unknowns[-1] < block.stop:
            return f"the bounds on {name!r}"
    if not 0 < unknowns.size <= 4:
        return "the bounds"
    return "the bounds on " + ", ".join(f"x[{index}]" for index in unknowns)
