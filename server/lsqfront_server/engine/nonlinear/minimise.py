"""One start's search: descend, restart from a saddle, plateau or runaway, and say how it ended."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lsqfront.arrays import Array
from lsqfront.solution import Status
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.nonlinear import diagnosis, runaway
from lsqfront_server.engine.nonlinear.budget import SpentError
from lsqfront_server.engine.nonlinear.curvature import Curvature, may_be_saddle
from lsqfront_server.engine.nonlinear.degeneracy import Degeneracy, Kind
from lsqfront_server.engine.nonlinear.descent import CAUTION, Descent, Ending
from lsqfront_server.engine.nonlinear.restarts import Restarts
from lsqfront_server.engine.nonlinear.setting import Setting

_PATIENCE = 200
"""Steps after which a descent is suspected of running away. NIST's slowest takes about 150."""
_TRIAL_STEPS = 40
"""Steps granted to a restart, by which a good one has converged or is well ahead."""
_SADDLE_STEPS = 8
"""From beside a saddle the first few steps already fall below it."""
_MOST_RESTARTS = 4
"""Each restart along a runaway is a little lower than the last, so they must be counted."""
_VAGUE = 0.1
"""A relative error that leaves no digit of some unknown, so that no minimum has been located."""


@dataclass
class Outcome:
    descent: Descent
    x: Array
    status: Status
    error: float
    message: str


def minimise(setting: Setting) -> Outcome:
    """Raises `diagnosis.BadStartError` if the residual or Jacobian is not finite at first."""
    search, budget = _Search(setting), setting.budget
    try:
        return search.finish()
    except SpentError as spent:
        message = f"{spent} {search.finding or search.best.obstacle}".strip()
    except Unsuited as reason:
        message = f"No method could find a step: {reason}"
    best = search.best
    # The undamped step estimates the error only near a minimum, and is infinite elsewhere.
    is_estimated = best.ending is Ending.PAUSED and best.x is budget.best_x and not search.finding
    error = max(best.error, best.tol) if is_estimated else math.inf
    return Outcome(best, budget.best_x, Status.LIMIT, error, message)


class _Search:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._restarts = setting, Restarts(setting)
        self.best = self._first = setting.descent(setting.start)
        self._problem = self.best.objective.problem
        self._restart_count = 0
        self.finding = ""
        """Words for why the best descent has not ended at a minimum."""
        setting.budget.record(self.best.x, self.best.length)

    def finish(self) -> Outcome:
        while True:
            best = self.best
            if best.ending is Ending.PAUSED:
                # Only on the way from the user's own start is an exception theirs to see.
                self._setting.callback.is_probing = best is not self._first
                best.run(_PATIENCE)
                self._setting.callback.is_probing = True
            has_ended = best.ending is not Ending.PAUSED
            degeneracy = Degeneracy(self._setting, best)
            # A restart may land on a plateau where the residual underflows, so it has no excuse.
            may_be_exact = degeneracy.lost and has_ended and best is self._first
            if may_be_exact and runaway.is_exact(self._setting, best):
                return self._success(degeneracy)
            self.finding = self._saturation(degeneracy)
            has_risen = best.is_plain and best.length > self._setting.budget.first_length
            if best.ending is Ending.DIVERGED or (has_risen and self.finding):
                self._after_divergence(degeneracy)
                has_ended = True
            elif self._restart_count >= _MOST_RESTARTS:
                # Restarts have kept finding lower plateaus, and this one is likely another.
                if not self.finding and degeneracy.lost and degeneracy.is_suspect:
                    self.finding = self._named(degeneracy)
            elif has_ended or best.steps <= _PATIENCE + _TRIAL_STEPS:
                self._restart(degeneracy)
            if self.best is not best or not has_ended:
                continue
            if self.finding or self._has_stalled(best):
                return self._failure()
            self._check_curvature(degeneracy)
            if self.best is best:
                return self._failure() if self.finding else self._success(degeneracy)

    def _check_curvature(self, degeneracy: Degeneracy) -> None:
        """Leaves a saddle. At a minimum that the undamped step misjudges, finds the true error."""
        setting, best = self._setting, self.best
        if not may_be_saddle(setting, best):
            return
        # A difference that is lost in rounding gives a zero step, which says nothing of the error.
        is_blind = degeneracy.kind is Kind.SINGULAR and not setting.callback.has_jacobian
        is_vague = (best.error > _VAGUE or (is_blind and not best.norms.all())) and (
            best.x.size <= SMALL
        )
        curvature = Curvature(setting, best, is_complete=is_vague)
        if (lower := curvature.lower_point()) is not None:
            self.finding = diagnosis.SADDLE
            self._try([lower])
        elif is_vague:
            best.error = CAUTION * curvature.newton_step()
            self.finding = diagnosis.VAGUE if best.error > _VAGUE else ""

    def _after_divergence(self, degeneracy: Degeneracy) -> None:
        """Undamped steps are not second-guessed, unless a start on a plateau threw them off."""
        setting = self._setting
        self.finding = diagnosis.diverged(self.finding or self.best.obstacle)
        if self.best is self._first:
            start = Degeneracy(setting, setting.descent(setting.start))
            if start.kind is Kind.SATURATED:
                self._try(self._new_starts(degeneracy))

    def _saturation(self, degeneracy: Degeneracy) -> str:
        """Words for the plateau or runaway that the best descent is on, if any."""
        if growing := runaway.running_away(self._setting, self.best):
            return diagnosis.runaway(growing, self._problem)
        return self._named(degeneracy) if degeneracy.kind is Kind.SATURATED else ""

    def _named(self, degeneracy: Degeneracy) -> str:
        named = degeneracy.idle or degeneracy.involved
        has_grown = runaway.has_grown(self._setting, self.best.x)
        if growing := [index for index in named if has_grown[index]]:
            return diagnosis.runaway(growing, self._problem, named)
        return diagnosis.plateau(named, self._problem)

    def _restart(self, degeneracy: Degeneracy) -> None:
        """Tries the new starts that suit the way in which the best descent ended."""
        stuck, callback = self.best, self._problem.callback
        # The likely cause of a stall under samples, or the user's own Jacobian, is those.
        is_trusted = callback is None or not callback.has_jacobian
        is_trusted &= self._setting.options.linearisation is None
        if self.finding or (is_trusted and stuck.x.size <= SMALL and self._has_stalled(stuck)):
            self._try(self._new_starts(degeneracy))
        elif degeneracy.kind is Kind.SINGULAR:
            self._try((point for point, _ in degeneracy.nearby), _SADDLE_STEPS)
            if self.best is stuck and degeneracy.is_suspect:
                self._try(self._new_starts(degeneracy))
        elif degeneracy.kind is Kind.REDUNDANT and degeneracy.is_suspect:
            points = list(self._new_starts(degeneracy))
            if degeneracy.is_restored_at(points):
                self.finding = self._named(degeneracy)
                self._try(points)

    def _new_starts(self, degeneracy: Degeneracy) -> Iterable[Array]:
        # A silent unknown is most often just unused, which is not worth moving the others for.
        best, is_thorough = self.best, bool(self.finding) or not degeneracy.silent
        return self._restarts.around(best.x, best.length, degeneracy.involved, is_thorough)

    def _try(self, points: Iterable[Array], steps: int = _TRIAL_STEPS) -> None:
        """Descends from each point and keeps the lowest, until that is a regular minimum."""
        setting, stuck = self._setting, self.best
        setting.budget.reports_best = True
        for point in points:
            try:
                trial = setting.descent(point)
            except diagnosis.BadStartError:
                continue
            trial.has_drifted = stuck.has_drifted
            trial.run(steps)
            (low, high), (best_low, best_high) = _bracket(trial), _bracket(self.best)
            if trial.ending is Ending.DIVERGED or low > best_high:
                continue
            is_done = trial.ending is Ending.CONVERGED and not Degeneracy(setting, trial).lost
            is_done = is_done and not runaway.running_away(setting, trial)
            if is_done or high < max(best_low, self.best.length / 2):
                self.best, self.finding = trial, ""
                if is_done:
                    break
        self._restart_count += self.best is not stuck

    def _has_stalled(self, descent: Descent) -> bool:
        is_loose = descent.ending is Ending.SETTLED and descent.error > descent.tol
        return is_loose and not descent.is_stationary(self._setting.typical(descent.x))

    def _success(self, degeneracy: Degeneracy) -> Outcome:
        best, message = self.best, ""
        if best.ending is Ending.SETTLED and best.error > best.tol:
            message = f"The cost has settled, but fixes x only to about {best.error:.0e}."
        if degeneracy.lost:
            message += " Other values of x fit as well: the Jacobian has low rank here."
        error = max(best.error, EPS) if best.cost else EPS
        return Outcome(best, best.x, Status.LOCAL_MINIMUM, error, message.strip())

    def _failure(self) -> Outcome:
        best = self.best
        message = self.finding or diagnosis.stalled(best.obstacle, self._problem)
        error = math.inf if self.finding else best.error
        return Outcome(best, best.x, Status.INACCURATE, error, message)


def _bracket(descent: Descent) -> tuple[float, float]:
    """Where the root of its cost lies, given rounding and the steps that it has not taken."""
    margin = 1e-8 * descent.length + 10 * descent.noise / descent.objective.unit
    return descent.length - margin, descent.length + margin
