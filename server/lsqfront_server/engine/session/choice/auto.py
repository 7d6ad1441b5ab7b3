"""The recommended rule: the weight of least estimated error.

| The data                                | The estimate                                    |
|-----------------------------------------|-------------------------------------------------|
| A series or an image of x itself        | ‖r‖² + 2 trace HΣ, for the noise of `noise.py`  |
| Those of any other small problem        | The posterior error of `posterior.py`           |
| Any others                              | Cross-validation; with `sigma`, as in row one   |

The first is Mallows's unbiased estimate (Technometrics 15, 1973) for noise of covariance Σ.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.ops import GridDifferences
from lsqfront.rules import Auto
from lsqfront.solution import Solution
from lsqfront.solver import vouched
from lsqfront_server.engine.session.choice.fits import term_cost
from lsqfront_server.engine.session.choice.layout import core_of, layout_of
from lsqfront_server.engine.session.choice.noise import Noise, estimate_noise, passed_power
from lsqfront_server.engine.session.choice.picard import amplification_onset
from lsqfront_server.engine.session.choice.posterior import posterior_errors, resolved_modes
from lsqfront_server.engine.session.choice.residual_dof import ResidualDof
from lsqfront_server.engine.session.choice.risk import Risk, cross_validation
from lsqfront_server.engine.session.choice.scan import Scan

COLUMN_STEPS = 4
"""Weights a decade among which columns choose. That costs about 1% in error."""
CAUTION = 3.0
"""Where A amplifies noise, too small a weight is far the worse mistake, so trace H counts as this
many times its root more. That halves the choices that err by half again, and moves no large one."""
FEW_DEGREES, SOME_DEGREES, UNSEEN = 0.05, 0.5, 0.06
"""An answer looks like the data if its residuals have under the first share of the degrees of
freedom; or under the second, and a size under the third share of the data's spread."""


class AutoChoice:
    def __init__(self, scan: Scan, fit: str, rule: Auto) -> None:
        linear = scan.job.linear
        assert linear is not None
        self._scan, self._fit, self._rule, self._linear = scan, fit, rule, linear
        self._groups = (linear.problem.columns or 1) if rule.per_column else 1
        if self._groups > 1 and scan.job.options.covariance is not None:
            raise ProblemError("covariance needs one weight for all columns; drop per_column.")
        names = list(linear.problem.terms)
        self._part, swept = (linear.model.terms[names.index(name)] for name in (fit, scan.term))
        self._data = linear.lowered.sides[names.index(fit)]
        self._given = linear.lowered.given_sides[names.index(fit)]
        height, columns = linear.lowered.heights[names.index(fit)], linear.problem.columns or 1
        self._parts = height * linear.lowered.count // columns
        """How many real numbers make one reading."""
        self._layout = layout_of(self._part, swept)
        self._is_direct = self._layout is not None and not self._layout.is_blurred
        is_picture = isinstance(core_of(swept.operator), GridDifferences)
        self._is_guarded = is_picture and not self._is_direct and rule.sigma is None
        self.is_coloured = False
        self._noise = self._known_noise()
        self._passed_powers: dict[float, tuple[Array, Array]] = {}

    def solution(self) -> Solution:
        scan = self._scan
        if self._rule.sigma == 0:
            list(scan.walk(-1, until=lambda: scan.has_saturated(-1)))
            return self._unsmoothed()
        with ResidualDof(scan, self._fit, seed=0) as dof:
            risk = Risk(scan, self._fit, dof, self._estimate, self._groups > 1)
            if (found := self._posterior(dof, risk)) is not None:
                weights, errors, variances = found
                return self._described(self._at(weights[errors.argmin(axis=0)]), variances, 1.0)
            if self._groups > 1 and len(grid := risk.bracket()) > 1:
                weights = self._column_weights(risk, grid)
                shares = np.array([risk.shares[w][k] for k, w in enumerate(weights)])
                shown = np.array([risk.residuals[w][k] for k, w in enumerate(weights)]) / shares
                return self._described(self._at(weights), shown, shares.max())
            return self._shared(risk)

    def _shared(self, risk: Risk) -> Solution:
        """At one weight for all columns."""
        scan = self._scan

        def onset() -> float | None:
            return amplification_onset(scan, risk, scan.candidate) if self._is_guarded else None

        if not (grid := risk.bracket(lambda: onset() is not None)):
            return self._unsmoothed()
        weight, direction = onset(), 0
        if weight is not None and np.isfinite(risk.at(weight)).all():
            self.is_coloured, self._noise = True, None
        else:
            weight, direction = risk.minimum(grid)
        solution = scan.at_end(direction, weight) if direction else scan.visit(weight, True)
        share = risk.shares[weight]
        return self._described(solution, risk.residuals[weight] / share, share.max())

    def _unsmoothed(self) -> Solution:
        """For data with no noise."""
        lightest = min(self._scan.finite_weights(), default=self._scan.weight(0))
        return self._described(self._scan.at_end(-1, lightest), np.zeros(1), 0.0)

    def _known_noise(self) -> Noise | None:
        """None where it is best left to the residuals, as white."""
        sigma, layout, noise = self._rule.sigma, self._layout, None
        if layout is not None and self._given is not None:
            noise = estimate_noise(self._given, layout)
        if sigma is None:
            return noise if self._is_direct or (noise and noise.correlations.any()) else None
        correlations = np.zeros(self._linear.lowered.count) if noise is None else noise.correlations
        return Noise(np.full(correlations.shape, sigma**2 / self._parts), correlations)

    def _grouped(self, values: Array) -> Array:
        """Means over the real columns of each group, per reading."""
        return self._parts * values.reshape(*values.shape[:-1], self._groups, -1).mean(axis=-1)

    def _posterior(self, dof: ResidualDof, risk: Risk) -> tuple[Array, Array, Array] | None:
        scan, sigma = self._scan, self._rule.sigma
        problem, fixed = self._linear.problem, scan.job.fixed
        others = [problem.terms[scan.term].b, *(c.d for c in problem.equalities.values())]
        is_plain = np.count_nonzero(list(fixed.values())) == 1 and not any(map(np.any, others))
        is_measured = self._noise is not None and (
            self._is_direct or self._noise.correlations.any()
        )
        if (
            is_measured
            or self._is_guarded
            or scan.is_clustered
            or not is_plain
            or self._data is None
            or dof.pencil is None
        ):
            return None
        sigma = sigma and sigma / math.sqrt(self._parts)
        found = posterior_errors(
            dof.pencil, self._part, fixed[self._fit], self._data, sigma, scan.weight(0)
        )
        if found is None:
            return None
        weights, errors, variances = found[0], self._grouped(found[1]), self._grouped(found[2])
        # Signal in directions that the Gram matrix has lost would pass for noise.
        has_lost = not resolved_modes(dof.pencil).all()
        if has_lost and risk.is_unpenalised_below(variances.mean(), cross_validation):
            return None
        return weights, errors, variances

    def _estimate(self, residuals: Array, share: Array) -> Array:
        """Of the mean squared error in predicting a new reading."""
        noise, layout, traces = self._noise, self._layout, np.maximum(1 - share, 0)
        rows = self._linear.problem.terms[self._fit].observed_rows
        margin = 0.0 if self._is_direct else CAUTION * np.sqrt(traces / rows)
        left_out = cross_validation(residuals, share) * (1 + 2 * margin)
        if noise is None:
            return left_out
        powers = noise.variances.copy()
        for correlation in set(noise.correlations.tolist()) - {0.0}:
            if correlation not in self._passed_powers and layout is not None:
                self._passed_powers[correlation] = passed_power(layout, correlation)
            columns = noise.correlations == correlation
            own = np.repeat(traces, len(powers) // len(traces))[columns]
            powers[columns] *= np.interp(own, *self._passed_powers[correlation])
        unbiased = residuals + 2 * self._grouped(powers) * (traces + margin)
        if layout is None or len(layout.grid) == 1 or layout.is_blurred or noise.correlations.any():
            return unbiased
        # An image's gaps are predicted from their neighbours, as a pixel that is left out is.
        known = rows / self._part.rows
        return known * unbiased + (1 - known) * left_out

    def _column_weights(self, risk: Risk, grid: list[float]) -> Array:
        """Refines the grid around each column's best."""
        for _ in range(COLUMN_STEPS.bit_length() - 1):
            best = set(np.argmin([risk.at(weight) for weight in grid], axis=0).tolist())
            gaps = {k for place in best for k in (place - 1, place) if 0 <= k < len(grid) - 1}
            grid = sorted(grid + [math.sqrt(grid[k]) * math.sqrt(grid[k + 1]) for k in gaps])
        return np.array(grid)[np.argmin([risk.at(weight) for weight in grid], axis=0)]

    def _at(self, weights: Array) -> Solution:
        """The solution with each group of columns at its own weight."""
        scan, problem = self._scan, self._linear.problem
        scan.candidate = middle = float(np.sort(weights)[len(weights) // 2])
        solution = vouched(scan.visit(middle, needs_x=True))
        if self._groups == 1:
            return solution
        for weight in set(weights.tolist()) - {middle}:
            solution = _merged(solution, vouched(scan.visit(weight, True)), weights == weight)
        costs = {name: term_cost(term, solution.x) for name, term in problem.terms.items()}
        return replace(solution, costs=costs, column_weights=weights, exchange_rate=None)

    def _described(self, solution: Solution, variances: Array, share: float) -> Solution:
        """Says what noise the choice rests on; `variances` are those that the residuals show."""
        noise, rule, term = self._noise, self._rule, self._scan.term
        sigma = math.sqrt(np.mean(variances if noise is None else self._grouped(noise.variances)))
        correlation = 0.0 if noise is None else float(np.median(noise.correlations))
        level = f"estimated at {sigma:.3g}" if rule.sigma is None else f"given as {sigma:.3g}"
        kind = "and taken to be white"
        if self.is_coloured:
            kind = "and is not white: lighter weights would fit it, and amplify it"
        elif correlation:
            kind = f"with a correlation of {correlation:.2g} between neighbours"
        notes = [f"The noise is {level}, {kind}."]
        if self._is_direct and self._is_unchanged(solution, share):
            notes.append(
                "The data are left all but unchanged: that noise is so faint beside their own "
                "detail that smoothing would add more error than it removes. If the noise is "
                f"larger, give its size as sigma. To see a trend, set the weight of {term!r} "
                "yourself, or sweep it and look at the report."
            )
        if solution.weights[term] == math.inf:
            notes.append(f"Nothing that {term!r} would remove stands out from that noise.")
        if rule.per_column and solution.column_weights is None:
            shared = np.full(self._groups, solution.weights[term])
            solution = replace(solution, column_weights=shared)
        message = " ".join(filter(None, [*notes, solution.message]))
        return replace(solution, score=sigma, message=message) if solution.status.ok else solution

    def _is_unchanged(self, solution: Solution, share: float) -> bool:
        if self._given is None or not FEW_DEGREES <= share < SOME_DEGREES:
            return share < SOME_DEGREES
        weights = self._part.weight_diagonal()
        deviations = self._given - weights @ self._given / weights.sum()
        return bool(solution.costs[self._fit] <= UNSEEN**2 * np.sum(weights @ deviations**2))


def _merged(solution: Solution, other: Solution, columns: Array) -> Solution:
    """With these columns taken from the other."""

    def mixed(own: Array | None, others: Array | None) -> Array | None:
        return None if own is None or others is None else np.where(columns, others, own)

    shared = [name for name in solution.multipliers if name in other.multipliers]
    return replace(
        solution,
        x=mixed(solution.x, other.x),
        standard_errors=mixed(solution.standard_errors, other.standard_errors),
        multipliers={
            name: np.where(columns, other.multipliers[name], solution.multipliers[name])
            for name in shared
        },
        error=max(solution.error, other.error),
    )
