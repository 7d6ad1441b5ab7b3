"""Proves that limits conflict, by Farkas's lemma, and finds how far they would have to move.

Multipliers with Rᵀy = 0 add the constraints up to 0 ≤ hᵀz + tᵀy, so a negative sum is a proof.
The elastic path finds those that show the most.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex import face_kernels
from lsqfront_server.engine.convex.interior_point import MAX_STEPS, Path
from lsqfront_server.engine.convex.newton.contract import Newton
from lsqfront_server.engine.convex.program import Program, Subproblem
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal

BACKWARD_ERROR = 1e-12
"""A proof is exact for constraints with each entry within this relative distance of the given."""
FARTHEST = 1e30
"""But for an imbalance that only an x this many times the data could make use of."""
GAP, ROUGH_GAP, MANY_ROWS = 1e-4, 2e-2, 20_000
"""The relative accuracy of the distance that is reported, below and above so many rows."""
PROJECTIONS = 12
"""Steps that balance a proof. Each gains about three digits."""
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

    def __call__(self, newton: Newton) -> None:
        if self._is_feasible or newton in self._tried:
            return
        self._tried.append(newton)
        program = self._sub.program
        scales = np.append(program.row_scales[program.linear], program.row_scales[program.radial])
        gives = scales.copy()
        for start, stop in pairwise(program.families):
            gives[start:stop] /= np.median(scales[start:stop]) if stop > start else 1.0
        try:
            path = Path(self._sub, newton, gives)
        except Unsuited:
            self._require_equalities()
            return
        if not path.meets_equalities:
            self._require_equalities()
        if proof := _follow(path):
            raise Infeasible(_finding(self._sub, proof, path.t[0] * gives / scales, scales))
        self._is_feasible = path.t[0] < 0 and path.remaining < 1e-6

    def _require_equalities(self) -> None:
        """The methods without limits name the rows where the equalities alone conflict."""
        model = replace(self._sub.program.model, bounds=None, limits=())
        if model.constraints and len(self._tried) == 1:
            weights = Weights((1.0,) * len(model.terms))
            answer = Chain(model).solve(weights, self._rhs, Goal(GAP, needs_x=False))
            if answer.conflicts is not None:
                raise Infeasible(
                    Answer(None, math.inf, conflicts=answer.conflicts, message=answer.message)
                )


def _follow(path: Path) -> _Proof | None:
    """Until the limits are met, or the least loosening is known."""
    program, proof = path.sub.program, None
    wanted, next_try = GAP if program.height < MANY_ROWS else ROUGH_GAP, 0.5
    progress = Progress(MAX_STEPS, reduction=2, window=5)
    while path.step() and path.t[0] > 0:
        progress.record(path.gap)
        # Rounding may spoil the last steps, so earlier ones are tried too.
        if (gap := path.gap / path.t[0]) <= max(next_try, wanted):
            if found := _proof(path):
                proof, next_try = found, gap / 30
            if found and gap <= wanted:
                break
        if progress.is_over or path.gap <= BACKWARD_ERROR**2 * np.abs(path.x).max():
            break
    return proof if path.t[0] > 0 else None


class _Proof(NamedTuple):
    y: Array
    forces: Array
    """The size of each limit's multiplier."""
    excess: float
    """By how much the constraints, added up with these multipliers, fail."""
    is_active: Array


def _proof(path: Path) -> _Proof | None:
    """From the path's multipliers, which the latest factor projects onto Rᵀy = 0."""
    sub, program, y = path.sub, path.sub.program, path.y.copy()
    farthest, variance = FARTHEST * _growth(program), path.variance.copy()
    for _ in range(PROJECTIONS):
        floor = np.abs(y).max() / farthest
        y[np.abs(y) < floor / 1e3] = 0.0
        unbalanced = program.adjoint(y)
        is_off = np.abs(unbalanced) > BACKWARD_ERROR * program.adjoint_magnitudes(y) + floor
        if not is_off.any():
            break
        y += np.where(
            sub.is_term, 0.0, path.newton.solve(-unbalanced * is_off, np.zeros(y.size))[1]
        )
        face_kernels.gather_radial(program.rows, program.groups, y)
        linear = y[program.linear]
        if (is_wrong := np.isinf(np.where(linear > 0, sub.upper, sub.lower)) & (linear != 0)).any():
            linear[is_wrong], variance[program.linear][is_wrong] = 0.0, math.inf
            path.newton.factor(variance, sub)
    else:
        return None
    forces = program.by_limit(y)
    sides = np.append(np.where(y[program.linear] > 0, sub.upper, sub.lower), sub.radius)
    parts = forces * np.where(np.isfinite(sides), sides, 0.0)
    excess = -parts.sum() - dot(sub.target[0], y)  # The equalities' sides and the balls' centres.
    rounding = BACKWARD_ERROR * (np.abs(parts).sum() + dot(np.abs(sub.target[0]), np.abs(y)))
    if not excess > rounding + 1e3 * dot(np.abs(unbalanced), np.abs(path.x)):
        return None
    gives = path.gives[0, path.heads]
    shares = gives * path.z[path.heads]
    is_active = path.cones.room(path.s) * shares.max() < shares * gives * path.t[0]
    return _Proof(y, np.abs(forces), excess, path.cones.sides(is_active) != 0)


def _growth(program: Program) -> np.float64:
    """About the most by which unstable dynamics can magnify a state."""
    if not program.trajectory:
        return np.float64(1.0)
    A, steps = program.trajectory.dynamics.A, program.trajectory.dynamics.steps
    radii = np.abs(np.linalg.eigvals(A if A.ndim == 2 else A[:: len(A) // 100 + 1])).max(axis=-1)
    return np.float64(np.exp(steps * np.log(np.maximum(radii, 1.0)).mean()))


def _finding(sub: Subproblem, proof: _Proof, moves: Array, scales: Array) -> Answer:
    """`moves` is how far all the limits would have to move together."""
    program, model, forces = sub.program, sub.program.model, proof.forces
    least = NEGLIGIBLE**2 * forces.max()
    is_named = proof.is_active & (forces > least)
    conflicts = [np.flatnonzero(abs(proof.y[r]) > least) for r in program.parts[len(model.terms) :]]
    if program.trajectory:  # The dynamics take part in nearly every conflict, and say nothing.
        conflicts[program.trajectory.dynamics_part - len(model.terms)] = np.arange(0)
    conflicts += [np.flatnonzero(is_named[own]) for own in program.limits]
    spans = [slice(*pair) for pair in pairwise(program.families) if is_named[slice(*pair)].any()]
    shares = [forces[own].sum() for own in spans]
    spans = [
        own for own, share in zip(spans, shares, strict=True) if share > NEGLIGIBLE * max(shares)
    ]
    names = [_name(program, own, is_named) for own in spans]
    together = (f"{_rounded_up(moves[own.start]):.3g}" for own in spans)
    message = "To meet them, loosen " + " and ".join(map("{} by {}".format, names, together))
    if len(spans) > 1:
        alone = (f"{proof.excess / dot(forces[own], scales[own]):.3g}" for own in spans)
        message += ". To loosen just one takes at least " + " or ".join(
            map("{} for {}".format, alone, names)
        )
    return Answer(None, math.inf, conflicts=tuple(conflicts), message=f"{message}." * bool(spans))


def _rounded_up(distance: float) -> float:
    """To three digits, ignoring what lies within the accuracy of the distance."""
    unit = 10.0 ** (math.floor(math.log10(distance)) - 2)
    return math.ceil(distance * (1 - 2 * GAP) / unit) * unit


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
