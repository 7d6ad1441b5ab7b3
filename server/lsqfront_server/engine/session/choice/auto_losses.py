"""`Auto` and `GCV` where some term has a loss other than the square.

| The fit                                | The estimate                                      |
|----------------------------------------|---------------------------------------------------|
| Squared, with noise given or measured  | Stein's unbiased estimate, ‖r‖² + 2 trace HΣ      |
| Squared, otherwise                     | Generalised cross-validation                      |
| Robust, or a series with skewed noise  | Its own loss, on rows that were left out          |

H is the derivative of the fitted values by the data (Stein, Ann. Statist. 9, 1981).
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from lsqfront.errors import ProblemError, SolveError
from lsqfront.parts import Equality, Term
from lsqfront.rules import GCV, Auto
from lsqfront.solution import Progress, Solution, Status
from lsqfront.solver import vouched
from lsqfront_server.engine.session.choice.auto import AutoChoice
from lsqfront_server.engine.session.choice.balance import FAINTEST, breakdown_weight, noise_weight
from lsqfront_server.engine.session.choice.descent import Descent
from lsqfront_server.engine.session.choice.fits import MEDIAN_DEVIATION
from lsqfront_server.engine.session.choice.noise import is_skewed, spike_share
from lsqfront_server.engine.session.choice.patches import by_patches
from lsqfront_server.engine.session.choice.pilot import USUAL, pilot
from lsqfront_server.engine.session.choice.resampling import (
    HeldOut,
    Probes,
    Reading,
    Sample,
    job_for,
)
from lsqfront_server.engine.session.choice.scan import LIMITS, Scan
from lsqfront_server.engine.session.choice.tiles import tiles_of

THOROUGH_UP_TO = 5000
"""Unknowns. Up to so many, solves are cheap, and estimates scatter enough to have local minima."""
STEP, ROBUST_STEP = 1.8, 1.4
"""Between weights. A robust fit gives way all at once, within a factor of 2 or 3."""
CAUTIONS = 1.5, 3.0
"""Where A amplifies noise, trace H counts as this many times its root more: in cross-validation,
and with the noise known. Without that, the estimate is so flat and noisy near an exact fit that
its least often lies there."""
ABOVE_BREAKDOWN, FOR_CLUSTERS = 1.55, 4.0
"""Times the weight that just rejects a lone outlier. The first also rejects pairs, and one on an
image's border. The second, times the share of outliers, is added for their clusters."""
WHITE_ENOUGH = 0.3
"""A correlation up to which a row that is left out does not follow from its neighbours' noise."""
LEAST_SHARE = 0.03
"""Of the degrees of freedom. With fewer left in the residuals, a probe cannot count them."""


def choose_with_losses(scan: Scan, fit: str, rule: Auto | GCV) -> Solution:
    problem = scan.job.session.problem
    if isinstance(rule, GCV):
        if (loss := problem.terms[fit].loss) != "squared":
            raise ProblemError(
                f"GCV needs a squared fit, and the loss of {fit!r} is {loss!r}; use Auto."
            )
        return LossChoice(scan, fit, Auto(), rule).solution()
    if rule.per_column and (problem.columns or 1) > 1:  # type: ignore[union-attr]
        return _column_by_column(scan, fit, rule)
    return LossChoice(scan, fit, rule).solution()


class LossChoice(AutoChoice):
    def __init__(self, scan: Scan, fit: str, rule: Auto, plain: GCV | None = None) -> None:
        super().__init__(scan, fit, rule)
        self._plain, self._is_robust = plain, self._part.loss is not None
        if plain or self._is_robust:
            self._noise = None
        elif self._noise and self._layout and self._is_direct and rule.sigma is None:
            self._noise = by_patches(self._noise, np.asarray(self._given), self._layout)
        self._holds_out = self._is_robust or self._is_skewed_series()
        self._sigma = self._rule.sigma or 0.0
        if self._noise is not None and not self._sigma:
            measured = math.sqrt(np.mean(self._grouped(self._noise.variances)))
            self._sigma = max(measured, FAINTEST * float(np.std(np.asarray(self._given))))
        self._lightest = 0.0
        """Rows that are left out cannot show that x follows an outlier in a row that is not."""
        self._readings: dict[float, Reading] = {}
        self._values: dict[float, float] = {}
        self._medians: dict[float, float] = {}
        self._failures: list[SolveError] = []

    def solution(self) -> Solution:
        scan = self._scan
        if self._rule.sigma == 0 and not self._is_robust:
            return super().solution()
        if scan.job.fixed[self._fit] == math.inf and not self._plain:
            message = (
                f"{self._fit!r} is met as closely as it can be, so there is no noise to weigh."
            )
            return replace(vouched(scan.visit(scan.candidate, needs_x=True)), message=message)
        guess = None
        if self._is_guarded and self._layout and not (self._plain or self._is_robust):
            if (found := pilot(scan, self._fit)) and found.is_final:
                scan.candidate = found.weight
                solution = vouched(scan.visit(found.weight, needs_x=True))
                return replace(solution, score=found.sigma, message=found.message)
            if found:
                guess, self._lightest = found.weight, found.weight / (2 * USUAL)
        scan.candidate, side = self._search(guess)
        best = min(self._values, key=self._values.__getitem__)
        self._layout = None  # It holds a vector, and the last solve may need the memory.
        solution = vouched(scan.visit(scan.candidate, needs_x=True))
        if self._is_robust:
            sigma = self._medians[best] / MEDIAN_DEVIATION
            message = (
                "The weight best predicts rows that were left out. Outliers apart, their errors "
                f"have a standard deviation of {sigma:.3g}."
            )
            return replace(solution, score=sigma, message=message)
        if self._plain:
            end = side and f"GCV has no interior minimum: it levels off towards {LIMITS[side]:g}."
            return replace(solution, score=self._values[best], message=end or "")
        if self._holds_out:
            message = "The noise is skewed, so the weight best predicts rows that were left out."
            return replace(solution, score=self._sigma, message=message)
        residual, passed, _ = self._readings[best]
        share = max(1 - passed, LEAST_SHARE)
        solution = self._described(solution, np.array([residual / share]), share)
        note = f" Nothing that {scan.term!r} would remove stands out from that noise."
        return replace(solution, message=solution.message + note * (side > 0))

    def _is_skewed_series(self) -> bool:
        """Stein's estimate holds for Gaussian noise, and would keep the long tail as signal."""
        noise, layout = self._noise, self._layout
        if not (noise and layout and self._is_direct and len(layout.grid) == 1):
            return False
        is_white = noise.variances.all() and noise.correlations.max() < WHITE_ENOUGH
        return bool(is_white) and is_skewed(np.asarray(self._given), layout)

    def _search(self, guess: float | None) -> tuple[float, int]:
        scan, fit = self._scan, self._fit
        with scan.job.session.lock:
            if self._is_robust and self._is_direct and self._layout:
                breakdown = breakdown_weight(scan.job, self._part, self._layout.grid)
                share = spike_share(np.asarray(self._given), self._layout) if breakdown else 0
                self._lightest = (ABOVE_BREAKDOWN + FOR_CLUSTERS * share) * breakdown
            guess = guess or noise_weight(scan.job, self._sigma)
        scan.candidate = guess if guess > ROBUST_STEP * self._lightest else self._lightest
        grid = self._layout.grid if self._layout else ()
        samples = tiles_of(scan.job, fit) or [Sample(scan.job, None, grid)]
        trials: Probes | HeldOut
        if self._holds_out:
            if not (trials := HeldOut(scan, fit, samples)):
                raise ProblemError(f"Auto needs two or more rows of data in {fit!r}.")
        else:
            trials = Probes(scan, fit, samples, self._plain.seed if self._plain else 0)
        step = ROBUST_STEP if self._is_robust else STEP
        is_thorough = self._linear.model.size <= THOROUGH_UP_TO
        # Denoising is the cheapest to solve, and the most sensitive to its weight.
        is_fine = is_thorough or (self._is_direct and not self._is_robust)
        search = Descent(partial(self._at_weight, trials), step, is_thorough)
        found = search.minimum(scan.candidate, step**0.55 if is_fine else step**1.1)
        if math.isinf(min(self._values.values())) and self._failures:
            raise self._failures[0]
        return found

    def _at_weight(self, trials: Probes | HeldOut, weight: float) -> float:
        """Infinite where some solve fails, or the data are fitted too closely to judge."""
        scan = self._scan
        if weight < 0.999 * self._lightest:
            return math.inf
        try:
            if isinstance(trials, HeldOut):
                value, self._medians[weight] = trials.at(weight)
            else:
                value = self._risk(trials, weight)
        except SolveError as failure:
            point = failure.solution
            if scan.is_at_users_limit(point) or point.status is Status.INFEASIBLE:
                raise
            value = math.inf
            self._failures.append(failure)
        self._values[weight] = value
        scan.candidate = min(self._values, key=self._values.__getitem__)
        scan.job.progress(Progress("scanning weights", len(self._values)))
        return value

    def _risk(self, probes: Probes, weight: float) -> float:
        self._readings[weight] = reading = probes.at(weight, self._noise, self._sigma)
        residual, passed = reading.residual, max(reading.passed, 0.0)
        if not (self._is_direct or self._plain):
            passed += CAUTIONS[bool(self._sigma)] * math.sqrt(passed / reading.rows)
        if self._sigma or not residual:
            return residual + 2 * self._sigma**2 * passed
        return residual / (1 - passed) ** 2 if passed < 1 - LEAST_SHARE else math.inf


def _column_by_column(scan: Scan, fit: str, rule: Auto) -> Solution:
    assert scan.job.linear is not None
    problem, found = scan.job.linear.problem, []
    parts: list[tuple[str, Term | Equality]] = [*problem.terms.items(), *problem.equalities.items()]
    sides = {name: b for name, part in parts if np.ndim(b := part.right_hand_side) == 2}
    for column in range(problem.columns or 1):
        own = problem.with_data({name: b[:, column % b.shape[1]] for name, b in sides.items()})
        alone = Scan(job_for(scan.job, own, shares_structure=True), stops_at_limits=True)
        try:
            found.append(LossChoice(alone, fit, Auto(rule.sigma)).solution())
        except SolveError as failure:
            raise SolveError(replace(failure.solution, x=None)) from None
        finally:
            scan.candidate = alone.candidate
    weights = np.array([each.weights[scan.term] for each in found])
    middle = found[int(np.argsort(weights)[len(found) // 2])]
    return replace(
        middle,
        x=np.stack([np.asarray(each.x) for each in found], axis=-1),
        costs={name: sum(each.costs[name] for each in found) for name in middle.costs},
        multipliers={
            name: np.stack([each.multipliers[name] for each in found], axis=-1)
            for name in middle.multipliers
            if all(name in each.multipliers for each in found)
        },
        blocks=scan.job.linear.blocks,
        error=max(each.error for each in found),
        column_weights=weights,
        exchange_rate=None,
    )
