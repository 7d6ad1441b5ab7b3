"""Minimises ‖Ax − b‖² + λ xᵀRx at every λ from one Krylov space, where A holds too few rays.

R is a sum of grid differences and the identity, so the cosine transform inverts it. The minimiser
is x = R⁺Aᵀu with (K + λ)u = b and K = AR⁺Aᵀ. A Lanczos basis of K is the same for every λ, so the
smallest weight pays for all the others. If R cannot see a constant, that is fitted separately and
its image is projected out of K and b (Eldén, BIT, 1982).

With ρ the residual of u, the error has eᵀRe ≤ ‖ρ‖²/4λ, which R's least eigenvalue turns into a
bound on ‖e‖. So the check needs no estimate of the condition number.
"""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.convolution import fft_workers
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.rays import Rays
from lsqfront_server.engine.linalg.budget import require_room, traced_bytes
from lsqfront_server.engine.linalg.krylov_space import KrylovSpace
from lsqfront_server.engine.linalg.products import Products, error_within
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Targets, dot, norm
from lsqfront_server.engine.weights import Weights

MAX_STEPS = 3000
"""Each step is orthogonalised against all the earlier ones, so their cost is quadratic."""
STRIDE = 10
"""Steps between looks at the residual."""
WEAK_UP_TO = 0.5
"""With λR stronger than this, in units of `ray_strength`, conjugate gradients are quicker."""


class Lanczos(Method):
    sharing = Sharing.STARTS
    """It needs no start, but its answers give one to whichever method serves the other weights."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require_room(model)
        self.terms = [Products(part) for part in model.terms]
        rays = [k for k, term in enumerate(self.terms) if isinstance(term.core, Rays)]
        if len(rays) != 1 or model.constraints:
            raise Unsuited("it needs one term of rays, and no constraints")
        self.fit = rays[0]
        fit = self.terms[self.fit]
        assert isinstance(fit.core, Rays)
        self.grid = fit.core.grid
        if not 0 < fit.observed_rows <= 0.8 * model.size:
            raise Unsuited("there are enough rays to precondition")
        self.pencil: _Pencil | None = None
        self._last_shares = np.zeros(len(self.terms))

    def at(self, weights: Weights) -> System:
        values = weights.array
        others = np.delete(values, self.fit)
        if weights.is_limit or not values[self.fit] or not others.any():
            raise Unsuited("it needs finite weights on the rays and on a penalty")
        weight = float(others.max() / values[self.fit])
        shares = np.insert(others / others.max(), self.fit, 0.0)
        if self.pencil is None or not np.allclose(shares, self.pencil.shares, 4 * EPS, 0):
            # A mixture of penalties is worth a basis only if the sweep keeps its proportions.
            previous, self._last_shares = self._last_shares, shares
            if np.count_nonzero(shares) > 1 and not np.allclose(shares, previous, 4 * EPS, 0):
                raise Unsuited("the penalties changed their proportions")
            self.pencil = _Pencil(self, shares)
        if not 0 < weight < math.inf:
            raise Unsuited("the weights are too far apart")
        return _Shifted(self, self.pencil, weight)

    def gram_product(self, term: int, x: Array) -> Array:
        return self.terms[term].gradient(x)[0]

    @property
    def nbytes(self) -> int:
        spaces = self.pencil.spaces.values() if self.pencil else ()
        return traced_bytes(self.model) + sum(space.nbytes for space in spaces)


class _Pencil:
    """K and its factors, for one mixture R of the penalties. A includes the roots of W."""

    def __init__(self, method: Lanczos, shares: Array) -> None:
        self.shares, self._grid = shares, method.grid
        self.spaces: WeakKeyDictionary[Targets, KrylovSpace] = WeakKeyDictionary()
        spectrum = np.zeros(self._grid)
        for index in np.flatnonzero(shares):
            spectrum += shares[index] * self._spectrum(method.terms[index])
        if np.count_nonzero(spectrum) < max(spectrum.size - 1, 1):
            raise Unsuited("the penalties are zero")
        self.peak = float(spectrum.max())
        self._gains = 1 / np.where(spectrum > 0, spectrum, np.inf)
        self._rays, part = method.terms[method.fit].quick, method.model.terms[method.fit]
        self.roots = np.sqrt(part.weight_diagonal())
        self.flat = self.forward(np.ones(spectrum.size))
        """The image of a constant."""
        if not self.flat.any():
            raise Unsuited("no ray crosses the grid")
        rays, self._flat_energy = np.count_nonzero(self.flat), dot(self.flat, self.flat)
        self.ray_strength = norm(self.flat) / math.sqrt(rays) * (spectrum.size / rays - 0.5)
        """About the length of a ray, and more the fewer they are."""
        self.reach = math.sqrt(self._gains.max())
        """The largest ‖e‖ for eᵀRe = 1."""
        self.is_singular = spectrum.flat[0] == 0
        if self.is_singular:
            pulled = self._rays.adjoint(self.roots * self.flat)
            self.reach *= math.sqrt(spectrum.size) * norm(pulled) / norm(self.flat) ** 2

    def forward(self, x: Array) -> Array:
        return np.asarray(self.roots * self._rays.apply(x))

    def backward(self, u: Array) -> Array:
        """R⁺Aᵀu."""
        options = {"norm": "ortho", "overwrite_x": True, "workers": fft_workers(self._gains.size)}
        waves = scipy.fft.dctn(self._rays.adjoint(self.roots * u).reshape(self._grid), **options)
        waves *= self._gains
        return np.asarray(scipy.fft.idctn(waves, **options)).ravel()

    def product(self, u: Array) -> Array:
        """Ku."""
        return self.deflated(self.forward(self.backward(self.deflated(u))))

    def level(self, rows: Array) -> float:
        """The constant whose image is nearest to these rows, if R leaves it free."""
        return dot(self.flat, rows) / self._flat_energy if self.is_singular else 0.0

    def deflated(self, rows: Array) -> Array:
        return rows - self.level(rows) * self.flat

    def _spectrum(self, term: Products) -> Array | float:
        core = term.core
        if term.part.row_weights is None:
            if isinstance(core, Identity):
                return term.strength
            if isinstance(core, GridDifferences) and core.grid == self._grid and not core.diagonals:
                return term.strength * core.spectrum()
        raise Unsuited(f"the cosine transform does not diagonalise {term.part.name!r}")


class _Shifted(System):
    def __init__(self, method: Lanczos, pencil: _Pencil, weight: float) -> None:
        self._method, self._model = method, method.model
        self._pencil, self._weight = pencil, weight
        self._magnification = pencil.reach / (2 * math.sqrt(weight))

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        pencil, fit = self._pencil, self._method.fit
        given = [targets.terms[index] for index in np.flatnonzero(pencil.shares)]
        if any(target is not None and target.any() for target in given):
            raise Unsuited("a penalty has a right-hand side")
        readings = targets.terms[fit]
        b = pencil.roots * (0.0 if readings is None else readings)
        space, steps, error = self._space(targets, b), 0, math.inf
        size = norm(b) / norm(pencil.flat) * math.sqrt(self._model.size)  # A first guess at ‖x‖.
        for _ in range(4):
            wanted, previous = 0.7 * goal.tol * size / self._magnification, error
            y, claimed = self._converged(space, steps, wanted)
            u = space.combined(y)
            x, miss, residual, error = self._checked(b, u)
            if error > goal.tol and len(y) and norm(residual) > 2 * claimed:
                u += space.correction(self._weight, len(y), residual)
                x, miss, residual, error = self._checked(b, u)
            if error <= goal.tol or len(y) == steps or error > previous / 2:
                break
            steps, size = len(y), size * goal.tol / error / 3
        costs = np.zeros(len(self._model.terms))
        for index, (part, target) in enumerate(zip(self._model.terms, targets.terms, strict=True)):
            misfit = miss if index == fit else part.misfit(x, target)
            costs[index] = dot(misfit, misfit if index == fit else part.weigh(misfit))
        return Answer(x, error, costs, iterations=len(y))

    def _checked(self, b: Array, u: Array) -> tuple[Array, Array, Array, float]:
        """The x of this u, its misfit b − Ax, the residual of u, and the bound on x's error."""
        pencil, u = self._pencil, self._pencil.deflated(u)
        x = pencil.backward(u)
        miss = b - pencil.forward(x)
        x += pencil.level(miss)
        miss = pencil.deflated(miss)
        residual = miss - self._weight * u
        bound = self._magnification * norm(residual) + 100 * EPS * norm(x)
        return x, miss, residual, error_within(self._model, bound, x)

    def _space(self, targets: Targets, b: Array) -> KrylovSpace:
        pencil = self._pencil
        if targets not in pencil.spaces:
            if self._weight * pencil.peak > WEAK_UP_TO * pencil.ray_strength:
                raise Unsuited("the penalty is strong enough to precondition with")
            room = (self._model.memory_bytes - self._method.nbytes) // (16 * b.size)
            capacity = max(min(MAX_STEPS, b.size, self._model.size, room), 1)
            pencil.spaces[targets] = KrylovSpace(pencil.deflated(b), capacity)
        return pencil.spaces[targets]

    def _converged(self, space: KrylovSpace, steps: int, residual: float) -> tuple[Array, float]:
        """`KrylovSpace.coefficients` of the fewest steps beyond `steps` to reach this residual."""
        while True:
            # Steps that exist already cost little, so they are taken in longer strides.
            steps = max(steps + STRIDE, min(steps * 5 // 4, space.steps))
            space.grow(self._pencil.product, steps)
            steps = min(steps, space.steps)
            y, reached = space.coefficients(self._weight, steps)
            if reached <= residual or steps == space.capacity:
                return y, reached
