"""Sparse approximate solvers for an augmented system, from the quickest to the sturdiest.

Each factors a regularised system, in which no row is infinitely heavy and no direction is flat.
Refinement against the exact system takes the regularisation back out.

A higher cap and a smaller shift converge faster, until their ratio exceeds what the factor can
resolve, which is twice as many digits for QR or a pivoted LU as for the normal equations. The
candidates place that range over the heaviest rows first, and then over the lightest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.memory import fits
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import cholesky
from lsqfront_server.engine.linalg.factors.border import Border, fills_in, long_row_length
from lsqfront_server.engine.linalg.factors.suitesparse import qr_triangle
from lsqfront_server.engine.linalg.factors.superlu import lu
from lsqfront_server.engine.linalg.null_probes import counted_nulls
from lsqfront_server.engine.solvers.direct import scaling
from lsqfront_server.engine.solvers.direct.augmented import AugmentedSystem, leaves_x_free

SHIFT = 2.0**-44
"""Of a unit diagonal: 256 rounding errors, which keeps a singular matrix's pivots positive."""
MAX_LU_FLOPS = 4e10
"""Of a symmetric factor of the same matrix; pivoting multiplies that many times."""
PIVOTING_SLOWDOWN = 100
"""That many times, at worst."""
MAX_QR_FLOPS = 1e12
"""Of a Cholesky factor of the same pattern. Beyond it, QR takes many minutes."""
QR_SLOWDOWN = 20
"""Beside a Cholesky factor of the same pattern, at worst."""
THIN = 400
"""Up to this many flops a column a factor is nearly banded, and pivoting costs little."""

Solve = Callable[[Array], Array]


class Regularised:
    """A solver that treats weights above `cap` as equal to it."""

    cap: float
    nbytes: int
    tolerates_null_space = True
    """Whether its shift outweighs rounding, so that x does not run off along a null vector."""
    tolerates_dependence = True
    """Whether its cap does the same for the multipliers of dependent rows."""

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        raise NotImplementedError


class Eliminated(Regularised):
    """Eliminates y, leaving (AᵀWA + E + shift) x with the long rows in a border."""

    def __init__(
        self, owner: Candidates, cap: float, shift: float, factor: Callable[..., tuple[Solve, int]]
    ) -> None:
        self.cap, self._short, self._long = cap, owner.short, owner.long
        weights = np.minimum(owner.system.all_weights, cap)
        self._weights = np.where(self._long, 0.0, weights)
        diagonal = self._short.power(2).T @ self._weights
        if self._long.any():
            shift *= 256  # The border loses the digits by which the rest is singular.
        added = shift * np.where(diagonal > 0, diagonal, min(owner.light, 1.0))
        if owner.system.curvature is not None:
            added = owner.system.curvature
        solve, nbytes = factor(sp.diags_array(np.sqrt(self._weights)) @ self._short, added)
        self._border = Border(solve, owner.system.matrix[self._long].toarray(), weights[self._long])
        self.nbytes = nbytes + self._border.nbytes

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        total = gradient + self._short.T @ (self._weights * target)
        x, long_y = self._border.solve(total, target[self._long])
        y = self._weights * (self._short @ x - target)
        y[self._long] = long_y
        return x, y


class Augmented(Regularised):
    """Factors [[−unit / W, A], [Aᵀ, (E + shift) / unit]]; `unit` steers the choice of pivots.

    With `lu_flops`, a bound on the work, the factor is a pivoted LU; otherwise it is symmetric.
    """

    def __init__(
        self,
        owner: Candidates,
        unit: float,
        cap: float,
        shift: float,
        lu_flops: float | None = None,
    ) -> None:
        self.cap, self._unit = cap, unit
        self.tolerates_null_space = shift > 1e-15 * unit
        self.tolerates_dependence = cap < 1e20 * unit
        system = owner.system
        curvature = system.curvature
        if curvature is None:
            curvature = np.full(system.matrix.shape[1], shift)
        diagonal = np.concatenate([-unit / np.minimum(system.all_weights, cap), curvature / unit])
        matrix = owner.off_diagonal() + sp.diags_array(diagonal)
        self._demotion = np.ones(diagonal.size)
        if lu_flops is not None:
            # A long row that became a pivot early would fill in all the rest.
            lengths = np.diff(matrix.indptr)
            self._demotion[lengths >= long_row_length(lengths, diagonal.size)] = 2.0**-30
            # Relaxed supernodes would make each solve with a thin factor three times slower.
            demoted = (sp.diags_array(self._demotion) @ matrix).tocsc()
            factor = lu(demoted, flops=lu_flops, panel_size=4, relax=1)
            self._solve, self.nbytes = factor.solve, 14 * factor.nnz
        else:
            symmetric = cholesky.factorize(matrix, True, owner.memory_bytes)
            self._solve, self.nbytes = symmetric.solve, symmetric.nbytes

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        both = self._solve(np.concatenate([target, gradient / self._unit]) * self._demotion)
        return both[target.size :], both[: target.size] * self._unit


class Rescaled(Regularised):
    """A solver for the system whose rows and columns are multiplied by these numbers."""

    def __init__(self, build: Callable[[], Regularised], rows: Array, columns: Array) -> None:
        self._inner, self._rows, self._columns = build(), rows, columns
        self.cap, self.nbytes = self._inner.cap, self._inner.nbytes

    def solve(self, target: Array, gradient: Array) -> tuple[Array, Array]:
        x, y = self._inner.solve(target * self._rows, gradient * self._columns)
        return x * self._columns, y * self._rows


def least_norm_candidates(
    system: AugmentedSystem, memory_bytes: int, use_qr: bool, cautious: bool
) -> Iterator[Callable[[], Regularised]]:
    """Solvers in the user's variables, where the curvature is even; then in the balanced ones."""
    assert system.curvature is not None
    light = float(system.curvature.min())
    columns = -(np.frexp(system.curvature)[1] // 2)
    matrix = scaling.scaled(system.matrix, np.zeros(system.fixed, dtype=np.int32), columns)
    rows = 1 - np.frexp(abs(matrix).max(axis=1).toarray())[1]
    matrix = scaling.scaled(system.matrix, rows, columns)
    even = AugmentedSystem(matrix, system.fixed, system.weights, np.ones(columns.size))
    for build in Candidates(even, 1.0, memory_bytes).builders(use_qr, cautious):
        yield partial(Rescaled, build, np.ldexp(1.0, rows), np.ldexp(1.0, columns))
    if light < 1e-2:
        yield from Candidates(system, light, memory_bytes).builders(use_qr, cautious)


class Candidates:
    """The solvers worth trying on one system. `light` is a typical light weight."""

    def __init__(
        self,
        system: AugmentedSystem,
        light: float,
        memory_bytes: int,
        known: dict[bool, cholesky.Symbolic] | None = None,
    ) -> None:
        self.system, self.light, self.memory_bytes = system, light, memory_bytes
        self.known = known
        matrix: Sparse = system.matrix
        size = matrix.shape[1]
        lengths = np.diff(matrix.indptr)
        self.long = lengths >= long_row_length(lengths, size)
        self.short = sp.diags_array(1.0 * ~self.long) @ matrix if self.long.any() else matrix
        lengths = np.diff(self.short.indptr).astype(float)
        products = min(lengths @ lengths, float(size) ** 2)
        self.analysis = None
        if not fills_in(lengths, size) and fits(40 * products, memory_bytes):
            pattern = self.short.astype(bool)
            self.analysis = cholesky.Analysis(pattern.T.tocsr() @ pattern, known=known)

    def off_diagonal(self) -> Sparse:
        matrix = self.system.matrix
        return sp.block_array([[None, matrix], [matrix.T.tocsr(), None]], format="csr")

    def builders(self, use_qr: bool, cautious: bool) -> Iterator[Callable[[], Regularised]]:
        """Constructors, which may raise `Unsuited`. A cautious one tolerates dependent rows.

        The numbers are each solver's cap and shift. A pass leaves about 1 / cap of a constraint's
        error and adds ε × cap, so the normal equations do best with a cap near 1e7.
        """
        light, analysis = self.light, self.analysis
        least_norm = self.system.curvature is not None
        if analysis is None:
            yield partial(Augmented, self, 1.0, 1e10, 1e-11)
            analysis = cholesky.Analysis(self.off_diagonal(), quasi_definite=True, known=self.known)
            yield from self._pivoted(analysis, cautious)
            return
        analysis.require_fit(self.memory_bytes)
        size = self.system.matrix.shape[1]
        is_thin = self.system.fixed > size / 4 and analysis.flops < THIN * size and not least_norm
        if is_thin:
            yield from self._pivoted(analysis, cautious)
        cap = 1e11 * light if least_norm else 1e7
        yield partial(Eliminated, self, cap, SHIFT, self.cholesky_solver)
        if light < 1e-6 and not least_norm:
            yield partial(Eliminated, self, 1e9 * light, SHIFT / 4, self.cholesky_solver)
        if (
            use_qr
            and analysis.flops < MAX_QR_FLOPS
            and fits(6 * analysis.nbytes, self.memory_bytes)
        ):
            orthogonal = partial(_orthogonal, QR_SLOWDOWN * analysis.seconds)
            yield partial(Eliminated, self, 1e22 * light if least_norm else 1e10, 1e-24, orthogonal)
            if light < 1e-6 and not least_norm:
                yield partial(Eliminated, self, 1e18 * light, 1e-26, orthogonal)
        if not is_thin:
            yield from self._pivoted(analysis, cautious)

    def _pivoted(
        self, cost: cholesky.Analysis, cautious: bool
    ) -> Iterator[Callable[[], Regularised]]:
        if cost.flops > MAX_LU_FLOPS or not fits(100 * cost.entries, self.memory_bytes):
            return
        pivoted = partial(Augmented, self, lu_flops=PIVOTING_SLOWDOWN * cost.flops)
        # The best unit is about the least singular value (Björck, 1967), which is not known.
        light, balanced = self.light, self.light**0.5
        if not cautious:
            yield partial(pivoted, balanced, 1e30 * balanced, 1e-40 * balanced)
        if self.system.curvature is not None:
            yield partial(pivoted, 1e11 * light, 1e23 * light, 0.0)
            return
        yield partial(pivoted, balanced, 1e13 * balanced, 1e-13 * balanced)
        yield partial(pivoted, 1e-10, 1e3, 1e-23)
        yield partial(pivoted, 1e6 * light, 1e19 * light, 1e-7 * light)

    def cholesky_solver(self, weighted: Sparse, added: Array) -> tuple[Solve, int]:
        assert self.analysis is not None
        factor = self.analysis.factor(weighted.T.tocsr() @ weighted + sp.diags_array(added))
        return factor.solve, factor.nbytes


def sparse_rank(matrix: Sparse, memory_bytes: int) -> int | None:
    """Counts the pivots of AᵀA + shift that stay as the shift grows; None without a clear gap."""
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T.tocsr()
    system = AugmentedSystem(tall, 0, Pair.of(np.ones(tall.shape[0])))
    owner = Candidates(system, 1.0, memory_bytes)
    if (analysis := owner.analysis) is None or owner.long.any():
        return None
    gram = tall.T.tocsr() @ tall
    unit = sp.diags_array(np.maximum(gram.diagonal(), 1.0) ** -0.5)
    gram, identity = unit @ gram @ unit, sp.eye_array(gram.shape[0])
    try:
        analysis.require_fit(memory_bytes / 2)
        # This declines if an eigenvalue is near enough to the shifts to be miscounted.
        leaves_x_free(system, Eliminated(owner, 1.0, 64 * SHIFT, owner.cholesky_solver))
        low, high = (analysis.factor(gram + k * SHIFT * identity).pivots() for k in (1, 16))
    except Unsuited:
        return None
    nullity = counted_nulls(high / low, 16)
    return None if nullity is None else int(tall.shape[1] - nullity)


def _orthogonal(seconds: float, weighted: Sparse, added: Array) -> tuple[Solve, int]:
    """Solves with RᵀR from SuiteSparseQR, which unlike a Cholesky factor errs only as A does."""
    stacked = sp.vstack([weighted, sp.diags_array(added**0.5)], format="csc")
    triangle, order = qr_triangle(stacked, seconds)
    # The LU factor of a triangular matrix is that matrix, with SuperLU's quick solves.
    upper = lu(triangle, 0.0, flops=0, permc_spec="NATURAL", relax=1, panel_size=1)

    def solve(rhs: Array) -> Array:
        x = np.empty(rhs.shape)
        x[order] = upper.solve(upper.solve(rhs[order], "T"))
        return x

    return solve, 14 * upper.nnz
