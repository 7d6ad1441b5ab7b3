"""The residual degrees of freedom, observed rows − trace H, that cross-validation divides by.

H maps the data to their fitted values. Its trace is exact where the method's structure gives it
or the problem is small, and otherwise the mean of pᵀHp over seeded signs (Hutchinson, 1989).
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import scipy.linalg

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import eigenvector_seconds, gram_seconds
from lsqfront_server.engine.problem.model import RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.session.choice.scan import Scan
from lsqfront_server.engine.solvers.contract import Goal, Sharing
from lsqfront_server.engine.solvers.direct.pencil import Pencil

EXACT_UP_TO, DENSE_EXACT_UP_TO = 1000, 4000
"""The unknowns up to which an eigendecomposition costs no more than probes or a dense sweep."""
PROBED_ENTRIES, MAX_PROBES = 100_000, 24
"""Probes × entries. One probe adds only as much scatter to the weight as the data's own noise
does (Girard, Numer. Math. 56, 1989), so more are taken only where they are cheap."""
PROBE_TOL = 1e-3
"""pᵀHp is a minimum of the probe's own objective, so its error is the square of that in x."""
RESOLVED_DECADES, TRACE_ERROR = 10, 0.05
"""This near the balance, rounding in a pencil's eigenvalues cannot show in the trace. Further out
it may move the trace by this much, which is far less than the scatter of the probes."""
BOUNDED_PROBES, PERTURBATION = 4, 1e-3
"""Under bounds each probe is a whole solve, of data moved by this share of their size."""

Probe: TypeAlias = tuple[Array, RightHandSide]
"""Random signs, with the right-hand side that they make."""


class ResidualDof:
    def __init__(self, scan: Scan, fit: str, seed: int) -> None:
        job, self._balance = scan.job, scan.balance
        assert job.linear is not None
        self._job, self._linear, self._seed = job, job.linear, seed
        self._model = job.linear.model
        self._fit = list(job.linear.problem.terms).index(fit)
        self._observed = products_of(self._model)[self._fit].observed_rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._job.session.lock:
            for _, probes in vars(self).get("_probes", ()):
                for _, rhs in probes:
                    self._linear.driver.forget(rhs)

    def shares(self, weight: float) -> Array:
        """As a share of the observed rows; NaN if a probe is not solved.

        One value serves all right-hand sides, unless bounds hold each in its own places.
        """
        weights = self._linear.weights(self._job.named((weight,)))
        with self._job.session.lock:
            dof = self._from_structure(weights, weight)
            if dof is None and self._from_pencil is not None and self._is_resolved(weight):
                dof = self._from_pencil(weight)
            if dof is not None:
                return np.array([dof / self._observed])
            return np.array([self._estimate(weights, *each) for each in self._probes])

    @cached_property
    def pencil(self) -> Pencil | None:
        """Of the other terms against the swept one, where that is cheap. Its vectors are x's."""
        model, fixed, fit = self._model, self._job.fixed, self._model.terms[self._fit]
        most = min(DENSE_EXACT_UP_TO, 2 * fit.rows) if fit.is_dense else 0
        is_plain = not model.has_limits and math.inf not in fixed.values()
        if model.size > max(EXACT_UP_TO, most) or not is_plain:
            return None
        seconds = gram_seconds(model.terms) + eigenvector_seconds(model.size)
        if time.monotonic() + seconds > self._job.deadline:
            return None
        grams = {t.name: t.dense_gram() for t in model.terms if fixed.get(t.name, 1.0)}
        swept = grams.pop(self._job.swept[0])
        rest = np.sum([fixed[name] * gram for name, gram in grams.items()], axis=0)
        if not model.constraints:
            return Pencil(rest, swept)
        rows = np.vstack([part.dense() for part in model.constraints])
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
        free = scipy.linalg.null_space(rows)
        pencil = Pencil(free.T @ rest @ free, free.T @ swept @ free)
        pencil.vectors = free @ pencil.vectors
        return pencil

    def _is_resolved(self, weight: float) -> bool:
        """Whether the eigenvalues that matter at this weight survive in Gram matrices."""
        if abs(math.log10(weight) - self._balance) <= RESOLVED_DECADES or self.pencil is None:
            return True
        values = self.pencil.values * [[1.0], [weight]]
        errors = EPS * values.max(axis=1, keepdims=True, initial=0)
        values = values[:, np.argsort(-values[0])[: self._observed]]
        low, high = np.maximum(values - errors, 0), values + errors
        spread = high[1] / (low[0] + high[1]) - low[1] / (high[0] + low[1])
        return bool(spread.sum() <= TRACE_ERROR)

    def _from_structure(self, weights: Weights, weight: float) -> float | None:
        driver, is_passed_on = self._linear.driver, False
        for name, method in driver.methods(True, self._job.options.method):
            if method.sharing is not Sharing.NONE or self._model.has_limits:
                break
            if name == "spectral" and not self._is_resolved(weight):
                is_passed_on = True
                continue
            with suppress(Unsuited):
                if (dof := driver.system(method, weights).residual_dof(self._fit)) is not None:
                    return dof
            if not is_passed_on:
                break
        return None

    @cached_property
    def _from_pencil(self) -> Callable[[float], float] | None:
        pencil, fixed, fit = self.pencil, self._job.fixed, self._model.terms[self._fit]
        if pencil is None:
            return None
        if np.count_nonzero(list(fixed.values())) == 1:
            return lambda weight: pencil.residual_dof(1.0, weight, self._observed)
        images = fit.dense_gram() @ pencil.vectors
        shares = fixed[fit.name] * np.sum(pencil.vectors * images, axis=0)
        return lambda weight: self._observed - float(np.sum(shares / pencil.spectrum(1.0, weight)))

    def _estimate(self, weights: Weights, data: RightHandSide, probes: list[Probe]) -> float:
        part, method = self._model.terms[self._fit], self._job.options.method
        goal, base = Goal(PROBE_TOL), np.zeros(self._model.size)
        if self._model.has_limits:
            goal = Goal(min(self._job.options.tolerance, 1e-8))
            own = self._linear.driver.solve(weights, data, goal).x
            base = base if own is None else own
        total = 0.0
        for probe, rhs in probes:
            answer = self._linear.driver.solve(weights, rhs, goal, True, method)
            if answer.x is None or not answer.error <= goal.tol:
                return math.nan
            weighted = part.weigh(probe)
            fitted = products_of(self._model)[self._fit].quick.apply(answer.x - base)
            total += dot(weighted, probe - fitted) / dot(weighted, probe)
        return total / len(probes)

    @cached_property
    def _probes(self) -> list[tuple[RightHandSide, list[Probe]]]:
        """Under bounds x is only piecewise linear in the data, so probes perturb each column."""
        model, part = self._model, self._model.terms[self._fit]
        entries = model.size + min(part.operator.entries, part.rows * model.size)
        count = min(MAX_PROBES, math.ceil(PROBED_ENTRIES / entries))
        if not model.has_limits:
            blank = RightHandSide((None,) * len(model.terms), (None,) * len(model.constraints))
            return [(blank, self._about(blank, count))]
        columns = self._linear.lowered.rhs
        count = math.ceil(min(count, BOUNDED_PROBES) / len(columns))
        return [(data, self._about(data, count)) for data in columns]

    def _about(self, base: RightHandSide, count: int) -> list[Probe]:
        part, data = self._model.terms[self._fit], base.terms[self._fit]
        size = np.ones(part.rows)
        if part.row_weights is not None:
            size = np.where(part.row_weights > 0, part.row_weights, np.inf) ** -0.5
        if data is not None:
            size *= PERTURBATION * (norm(data) / norm(size) or 1.0)
        random, probes = np.random.default_rng(self._seed), []
        for _ in range(count):
            probe = size * random.choice([-1.0, 1.0], part.rows)
            terms = list(base.terms)
            terms[self._fit] = probe if data is None else data + probe
            probes.append((probe, replace(base, terms=tuple(terms))))
        return probes
