"""Over-relaxed ADMM (Eckstein and Bertsekas, 1992), in ramps with a check after each."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.splitting.basis import Basis, rms
from lsqfront_server.engine.convex.splitting.form import Split
from lsqfront_server.engine.convex.splitting.gap import Candidate, Check, Verdict
from lsqfront_server.engine.convex.splitting.penalties import Penalties
from lsqfront_server.engine.convex.splitting.x_step import XStep

FIRST_RAMP, SHORTEST_RAMP, LONGEST_RAMP, GROWTH = 10, 6, 1000, 1.5
"""A check costs about three steps, and ramps that grow by half overshoot by a sixth on average."""
SINGLE_FROM, SINGLE_TOL, SINGLE_RANGE = 50_000, 1e-5, 1e8
"""Single precision halves the memory of so many unknowns, and its traffic. It serves tolerances
down to this, and numbers within this ratio of 1, whose squares it holds with room to spare."""
SINGLE_STEPS = 200
"""A solve that stalls after so many steps may be making ones too small for single precision."""
LONG_STRIDE = 0.1
"""Where the log of a weight changes by more, x mostly moves because the minimiser has."""


@dataclass
class Outcome:
    best: Candidate
    error: float
    iterations: int


class Admm:
    """The state for one right-hand side, which a sweep takes from each weight to the next."""

    def __init__(
        self, basis: Basis, split: Split, weights: Array, start: Array | None, tol: float
    ) -> None:
        self._basis, self.split = basis, split
        self._weigh(weights)
        x = split.first_guess(basis)
        spread, size = float(x.std()), rms(x)
        self._spread = spread if spread > 1e-12 * size else size or 1.0  # Not that of rounding.
        self._penalties = Penalties(split, weights, self._spread)
        x = x if start is None else basis.inward(start)
        is_single = self._allows_single(tol) and rms(x) < 100 * self._spread
        x = np.array(x, np.float32 if is_single else float, order="C")
        for block in split.blocks:
            block.start(x)
        self._step = XStep(basis, split, x, weights)
        self._length, self._is_cold, self._stride = FIRST_RAMP, True, 0.0
        self._error = 0.0
        self._single_error: float | None = None
        """What rounding to single precision would add to the error, as of the latest check.
        Once infinite, it stays so.
        """

    @property
    def nbytes(self) -> int:
        return self._step.nbytes + self._penalties.nbytes + sum(b.nbytes for b in self.split.blocks)

    def reweigh(self, weights: Array) -> None:
        """Moves to other weights, of which the same ones are positive."""
        before, lead = self.weights, self._penalties.lead
        self._weigh(weights)
        ratio = float(weights[lead.term] / before[lead.term])
        self._stride = abs(math.log(ratio))
        for block in self.split.blocks:
            block.scale_dual(ratio)
        self._penalties.scale(ratio)
        if any(weights[square.term] != before[square.term] for square in self.split.squares):
            self._step = XStep(self._basis, self.split, self._step.x, weights)

    def run(self, tol: float, patience: int) -> Outcome:
        monitor, check = current(), Check(self._basis, self.split, self.weights, tol)
        outcome, iterations, length = None, 0, self._length
        while True:
            self._choose_precision(tol)
            is_first = not iterations
            check.anchor(self._step, length, has_strode=is_first and self._stride > LONG_STRIDE)
            iterations += (taken := self._ramp(length))
            found, verdict = check.verdict(self._step, self._penalties, is_whole=taken == length)
            error = verdict.error
            if self._single_error != math.inf:
                self._single_error = verdict.single_error
            if outcome is None or (error, found.total) < (outcome.error, outcome.best.total):
                outcome = Outcome(found, error, 0)
            elif iterations > SINGLE_STEPS:
                self._single_error = math.inf
            self._penalties.adapt(
                found.gaps + found.total * found.violations, verdict.dual, verdict.moves
            )
            self._plan_next_solve(length, is_first, verdict, tol)
            is_spent = monitor.is_stopped or iterations >= patience
            if error <= tol or is_spent or not math.isfinite(found.total):
                if is_first:  # One ramp cannot show that it has shed the error it started with.
                    outcome.error = max(outcome.error, min(self._error, tol))
                outcome.iterations, self._is_cold, self._error = iterations, False, outcome.error
                return outcome
            is_near = is_first and verdict.likely < 10 * tol
            length = min(round(length / GROWTH if is_near else length * GROWTH), LONGEST_RAMP)

    def _ramp(self, length: int) -> int:
        """Returns the steps taken, which are fewer at a limit."""
        monitor, step, blocks = current(), self._step, self.split.blocks
        step.set_penalties(self._penalties.values)
        for taken, factor in enumerate(self._penalties.ramp(length)):
            if not monitor.step():
                return taken
            for block, penalty in zip(blocks, self._penalties.values.tolist(), strict=True):
                block.penalty = factor * penalty
            step.solve(factor)
            for block in blocks:
                block.update(step.x)
        return length

    def _plan_next_solve(self, length: int, is_first: bool, verdict: Verdict, tol: float) -> None:
        """Aims at one ramp for the next weight. Its error falls as about its length cubed."""
        if self._is_cold:
            self._length = max(round(length / GROWTH), FIRST_RAMP)
        elif is_first:
            change = min(max((verdict.likely / (0.7 * tol)) ** 0.35, 0.8), 1.4)
            self._length = min(max(round(length * change), SHORTEST_RAMP), LONGEST_RAMP)

    def _choose_precision(self, tol: float) -> None:
        if self._single_error is None:
            return
        was_single = self._step.x.dtype == np.float32
        room = tol * (0.35 if was_single else 0.3)  # So that it does not change to and fro.
        if was_single != (self._allows_single(tol) and self._single_error < room):
            x = self._step.x.astype(float if was_single else np.float32)
            for block in self.split.blocks:
                block.convert(x)
            self._step = XStep(self._basis, self.split, x, self.weights)

    def _allows_single(self, tol: float) -> bool:
        sizes = self._spread, *self._penalties.values, *self.weights[self.weights > 0]
        is_moderate = all(1 / SINGLE_RANGE < size < SINGLE_RANGE for size in sizes)
        return is_moderate and self._basis.size >= SINGLE_FROM and tol >= SINGLE_TOL

    def _weigh(self, weights: Array) -> None:
        self.weights = weights
        for block in self.split.blocks:
            block.weight = 1.0 if block.term is None else float(weights[block.term])
