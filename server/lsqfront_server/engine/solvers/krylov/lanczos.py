"""Minimises ‖Ax − b‖² + λ xᵀRx at every λ from one Krylov space, for rays or a wide matrix A.

The cosine transform or one sparse factor inverts R. The minimiser is x = R⁺Aᵀu with (K + λ)u = b
and K = AR⁺Aᵀ, and one Lanczos basis of K serves every λ. If R is zero on constants, the constant is
fitted separately and its image is projected out of K and b (Eldén, BIT, 1982).

With ρ the residual of u, the error has eᵀRe ≤ ‖ρ‖²/4λ, which R's least eigenvalue turns into a
bound on ‖e‖. So the check needs no estimate of the condition number, except in the limit λ → 0,
where eᵀRe ≤ ‖ρ‖²‖R‖/σ² for the least singular value σ of independent rows.
"""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix, Rays
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.linalg.budget import require_room, traced_bytes
from lsqfront_server.engine.linalg.cg import least_eigenvalue
from lsqfront_server.engine.linalg.feasible import FeasibleSet
from lsqfront_server.engine.linalg.krylov_space import KrylovSpace
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within, products_of
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System
from lsqfront_server.engine.solvers.krylov.drafts import by_products, drafted_first
from lsqfront_server.engine.solvers.krylov.dual import DualOperator
from lsqfront_server.engine.solvers.krylov.limits import as_shift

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
        return _Shifted(self, shares, shift)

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
        return math.sqrt(least_eigenvalue(product, noise, MAX_STEPS))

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


class _Shifted(System):
    def __init__(self, method: Lanczos, shares: Array, shift: float) -> None:
        self._method, self._model = method, method.model
        self._shares, self._shift = shares, shift

    @property
    def _error_gain(self) -> float:
        """The largest ‖e‖ for ‖ρ‖ = 1."""
        dual = self._dual
        if self._shift:
            return dual.error_gain / (2 * math.sqrt(self._shift))
        return dual.error_gain * math.sqrt(dual.penalty.peak) / self._method.least_singular_value

    @property
    def _suits_cg(self) -> bool:
        method = self._method
        if method.rays is None or method.evenness < EVEN_FROM:
            return False
        return self._shift * self._dual.penalty.peak >= WEAK_UP_TO * method.ray_strength

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        self._dual = self._method.dual_for(self._shares, goal.is_forced)
        dual, fit = self._dual, self._method.fit
        given = [rhs.terms[index] for index in np.flatnonzero(dual.shares)]
        if any(target is not None and target.any() for target in given):
            raise Unsuited("a penalty has a right-hand side")
        target = rhs.terms[fit]
        b = dual.roots * (0.0 if target is None else target)
        if goal.polish and not goal.is_forced and rhs not in dual.spaces.kept and self._suits_cg:
            raise Postponed("conjugate gradients are quicker at one weight")
        space, steps, error = dual.spaces.of(rhs, lambda: dual.deflated(b)), 0, math.inf
        # A first guess at ‖x‖.
        size = norm(b) / norm(dual.constant_image) * math.sqrt(self._model.size)
        for _ in range(4):  # Each pass knows ‖x‖ better, and so which residual will do.
            wanted, previous = 0.7 * goal.tol * size / self._error_gain, error
            y, claimed = self._converged(space, steps, wanted)
            x, misfit, residual, error = self._formed(space, y, claimed, b, goal.tol)
            is_stuck = len(y) == steps or residual > 2 * claimed or error > previous / 2
            if error <= goal.tol or is_stuck or current().limit:
                break
            steps, size = len(y), size * goal.tol / error / 3
        costs = [
            dot(misfit, misfit)
            if index == fit and self._method.rays
            else term.cost(x, rhs.terms[index])
            for index, term in enumerate(self._method.terms)
        ]
        return Answer(x, error, np.array(costs), rank=x.size, iterations=len(y))

    def _formed(
        self, space: KrylovSpace, y: Array, claimed: float, b: Array, tol: float
    ) -> tuple[Array, Array, float, float]:
        """The x of these coefficients, b − Ax, the norm of ρ, and the bound on x's error."""
        dual, step = self._dual, space.combined(y)
        u, x = np.zeros(b.size), np.zeros(self._model.size)
        # Corrections are added to x, since forming it afresh would bring its rounding back.
        for corrections_left in (2, 1, 0):
            step = dual.deflated(step)
            u += step
            x += dual.backward(step)
            misfit = b - dual.forward(x)
            x += dual.best_constant(misfit)
            misfit = dual.deflated(misfit)
            residual = misfit - self._shift * u
            floor = dual.rounding(x, u) + 100 * EPS * norm(x)
            error = error_within(self._model, self._error_gain * norm(residual) + floor, x)
            can_improve = norm(residual) > 1.2 * claimed and floor < tol * norm(x)
            if error <= tol or not (can_improve and corrections_left and y.size):
                break
            if self._shift:
                step = space.correction(self._shift, y.size, residual)
            else:  # The rounding outside the space matters too, and no quick method follows.
                fresh, wanted = dual.spaces.new(residual), norm(residual) * tol / error / 4
                step = fresh.combined(self._converged(fresh, 0, wanted)[0])
        return x, misfit, norm(residual), error

    def _converged(self, space: KrylovSpace, steps: int, residual: float) -> tuple[Array, float]:
        return space.solve(self._dual.product, self._shift, lambda _: residual, steps)
