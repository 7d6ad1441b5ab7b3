"""The method of `shifts` for ‖Ax − b‖² + λ xᵀRx, where A is rays or a wide matrix.

The cosine transform or one sparse factor inverts R. The minimiser is x = R⁺Aᵀu with (G + λ)u = b
and G = AR⁺Aᵀ. If R is zero on constants, the constant is fitted separately and its image is
projected out of G and b (Eldén, BIT, 1982).

The error has eᵀRe ≤ ‖ρ‖²/4λ, which R's least eigenvalue turns into a bound on ‖e‖. In the limit
λ → 0, eᵀRe ≤ ‖ρ‖²‖R‖/σ² for the least singular value σ of independent rows, which takes a probe.
"""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix, Rays
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.linalg.budget import require_room, traced_bytes
from lsqfront_server.engine.linalg.cg import CAUTION, probe_smallest
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal, Method, Sharing, System
from lsqfront_server.engine.solvers.krylov.drafts import by_products, drafted_first
from lsqfront_server.engine.solvers.krylov.dual import DualOperator
from lsqfront_server.engine.solvers.krylov.shifts import Equations, Iterate, Shifted, as_shift

MAX_STEPS = 3000
"""Each step is orthogonalised against all the earlier ones, so their cost is quadratic."""
FEW_RAYS, MOST_RAYS = 0.8, 3.0
"""For each cell. Between these, CG is quicker unless some directions are missing."""
WEAK_UP_TO = 0.002
"""With λR stronger than this, in units of `ray_strength`, one solve is quicker by CG."""
EVEN_FROM = 0.7
"""The `evenness` of beams that turn through 150°. Any less, and CG has no good preconditioner."""


class Lanczos(Method):
    sharing = Sharing.GROWS
    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require_room(model)
        self.terms = products_of(model)
        self.fit = max(range(len(self.terms)), key=self._rank_as_fit)
        fit = self.terms[self.fit]
        if model.constraints or not isinstance(fit.core, Rays | Matrix):
            raise Unsuited("it needs a term of rays or a matrix, and no constraints")
        self.rays = fit.core if isinstance(fit.core, Rays) else None
        density = fit.observed_rows / model.size
        if not 0 < density <= MOST_RAYS or (density > FEW_RAYS and self.evenness >= EVEN_FROM):
            raise Unsuited("there are enough rows to precondition")
        self.dual: DualOperator | None = None
        self._last_shares = np.zeros(len(self.terms))

    def at(self, weights: Weights) -> System:
        shift, shares = as_shift(weights, self.fit)
        build = partial(self._system, shift, shares)
        if self.rays or shift:
            return build()
        fit_alone = np.eye(len(shares))[self.fit]
        draft = by_products(self.model, fit_alone, FeasibleSet(self.model), MAX_STEPS)
        return drafted_first(self.model, MAX_STEPS, draft, build)

    def _system(self, shift: float, shares: Array) -> System:
        if not 0 < shift < math.inf:
            # The exact fit of least norm is quicker by `cgls`.
            is_ridge = all(self.model.terms[k].ridge_weight for k in np.flatnonzero(shares))
            if shift or is_ridge or not self.least_singular_value:
                raise Unsuited("it needs finite weights on the fit and on a penalty")
        return _Dual(self, shift, shares)

    def dual_for(self, shares: Array, is_forced: bool) -> DualOperator:
        if self.dual is None or not np.allclose(shares, self.dual.shares, 4 * EPS, 0):
            # A mixture of penalties is worth a basis only if the sweep keeps its proportions.
            previous, self._last_shares = self._last_shares, shares
            is_new = not np.allclose(shares, previous, 4 * EPS, 0)
            if np.count_nonzero(shares) > 1 and is_new and not is_forced:
                raise Postponed("the penalties changed their proportions")
            self.dual = DualOperator(self.model, self.fit, self.roots, shares, MAX_STEPS)
        return self.dual

    @cached_property
    def roots(self) -> Array:
        """Of the fit's row weights; 0 for an empty row of a matrix, which has no say in x."""
        part = self.terms[self.fit].part
        is_used = True if self.rays else abs(part.dense_or_csr()).sum(axis=1) > 0
        return np.asarray(np.sqrt(part.weight_diagonal()) * is_used)

    @cached_property
    def least_singular_value(self) -> float:
        """A lower bound for the fit's weighted rows; 0 if they may be dependent."""
        if self.rays:
            return 0.0
        roots, fit = self.roots, self.terms[self.fit].quick

        def product(u: Array) -> Array:
            return np.asarray(roots * fit.apply(fit.adjoint(roots * u)))

        noise = (roots > 0) * np.random.default_rng(0).standard_normal(roots.size)
        least = probe_smallest(product, lambda r: r, noise, MAX_STEPS, risk=1e-5)
        is_above_rounding = least * norm(noise) > 1e-10 * norm(product(noise))
        return math.sqrt(least / CAUTION) if is_above_rounding else 0.0

    @cached_property
    def ray_strength(self) -> float:
        """About the length of a ray, and more the fewer they are."""
        fit = self.terms[self.fit]
        scarcity = self.model.size / fit.observed_rows - 0.5
        return fit.strength * fit.core.entries / fit.part.rows * scarcity

    @cached_property
    def evenness(self) -> float:
        """1 where the rays run in all directions alike, and 0 where some direction has none."""
        if self.rays is None:
            return 1.0
        spans = self.rays.ends - self.rays.starts
        directions = spans / np.linalg.norm(spans, axis=1, keepdims=True).clip(1e-300)
        weighted = self.terms[self.fit].part.weigh(directions.T)
        moments = np.linalg.eigvalsh(weighted @ directions)
        return float(moments[0] / moments[-1]) if moments[-1] > 0 else 0.0

    @property
    def nbytes(self) -> int:
        return traced_bytes(self.model) + (self.dual.nbytes if self.dual else 0)

    def _rank_as_fit(self, index: int) -> tuple[bool, float]:
        """The fit is the term of rays, or else the one with the longest rows."""
        core = self.terms[index].core
        return isinstance(core, Rays), core.entries / max(core.shape[0], 1)


class _Dual(Shifted):
    def __init__(self, method: Lanczos, shift: float, shares: Array) -> None:
        super().__init__(method.model, method.fit, shift, shares)
        self._method = method

    def equations(self, rhs: RightHandSide, b: Array, goal: Goal) -> Equations:
        method, shift = self._method, self._shift
        dual = method.dual_for(self._shares, goal.is_forced)
        is_lone = goal.polish and not goal.is_forced and rhs not in dual.spaces.kept
        suits_cg = is_lone and method.rays and method.evenness >= EVEN_FROM
        if suits_cg and shift * dual.penalty.peak >= WEAK_UP_TO * method.ray_strength:
            raise Postponed("conjugate gradients are quicker at one weight")
        b = dual.roots * b
        u, x = np.zeros(b.size), np.zeros(self._model.size)

        def add(step: Array) -> Iterate:
            """It adds to x too, since forming that afresh would bring its rounding back."""
            nonlocal u, x
            step = dual.deflated(step)
            u, x = u + step, x + dual.backward(step)
            misfit = b - dual.forward(x)
            x += dual.best_constant(misfit)
            misfit = dual.deflated(misfit)
            cost = dot(misfit, misfit) if method.rays else None  # Empty rows are missing.
            return Iterate(x, cost, misfit - shift * u, dual.rounding(x, u) + 100 * EPS * norm(x))

        if shift:
            gain = dual.error_gain / (2 * math.sqrt(shift))
        else:
            gain = dual.error_gain * math.sqrt(dual.penalty.peak) / method.least_singular_value
        g, size = dual.deflated(b), norm(b) / norm(dual.constant_image) * math.sqrt(x.size)
        solve = dual.spaces.solver(rhs, g, dual.product, shift)
        return Equations(g, solve, add, gain, size, goal.tol)
