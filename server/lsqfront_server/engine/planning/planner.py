"""Maps a model's structure to the methods worth trying, quickest first."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lsqfront.errors import ProblemError
from lsqfront.losses import Loss
from lsqfront.ops import (
    Channels,
    Convolution,
    Differences,
    Dynamics,
    GridDifferences,
    Lags,
    Operator,
    Rays,
)
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.budget import LARGE, SMALL, SMALL_ENTRIES
from lsqfront_server.engine.problem.model import Model

CHOLESKY_UP_TO, QR_UP_TO = 15_000, 5000
"""Up to this many unknowns, a full factor of each kind takes under a minute."""
SPLIT_FROM, SPLIT_WIDTH = 4096, 8
"""With losses, a grid of no more cells, or a thinner one, is factored within about a second."""
BEFORE_EXPENSIVE = "cg"
"""Goes first where a factor's analysis, too slow to plan with, shows it to be expensive."""


@dataclass(frozen=True)
class Case:
    """What a route may ask about the work. Every question is cheap beside a solve."""

    model: Model
    is_sweep: bool

    def has(self, *kinds: type[Operator]) -> bool:
        return any(isinstance(operator, kinds) for operator in self.model.operators())

    def has_high_fill_in(self, beyond: int = LARGE) -> bool:
        return self.model.size > beyond and self.model.has_high_fill_in

    def fills_in(self, beyond: int = LARGE) -> bool:
        return self.model.is_mostly_dense or self.has_high_fill_in(beyond)

    @cached_property
    def rows(self) -> int:
        return sum(part.rows for part in self.model.parts)

    @property
    def has_bounds_alone(self) -> bool:
        return self.model.bounds is not None and not self.model.limits

    @property
    def has_dense_term(self) -> bool:
        return any(term.is_dense for term in self.model.terms)

    @property
    def is_narrow(self) -> bool:
        return self.model.size <= SMALL

    @property
    def is_small(self) -> bool:
        has_few_entries = self.model.size * self.rows <= SMALL_ENTRIES
        return self.is_narrow and (has_few_entries or bool(self.model.constraints))

    @property
    def is_large_and_sparse(self) -> bool:
        parts = self.model.parts
        return self.model.size > CHOLESKY_UP_TO and all(part.is_sparse_matrix for part in parts)

    @property
    def has_divided_differences(self) -> bool:
        """From the third on, the rounding of their entries can move a stiff curve beyond `tol`."""
        found = (op for op in self.model.operators() if isinstance(op, Differences))
        return any(op.order > 2 and op.positions is not None for op in found)

    @property
    def is_limited_curve(self) -> bool:
        """Whether a curve has limits. Mere bounds count only if it is long and stiff."""
        if self.is_narrow:
            return self.has_divided_differences
        if not self.model.limits:
            orders = (op.order for op in self.model.operators() if isinstance(op, Differences))
            return max(orders, default=0) > 1
        limits = (limit.part.tags.core for limit in self.model.limits)
        return self.has(Differences) or any(isinstance(core, Differences) for core in limits)

    @property
    def is_spline(self) -> bool:
        """Whether the one loss is "l1" on first or second differences, with no constraints."""
        model = self.model
        match [(term.tags.core, term.loss) for term in model.terms if term.loss]:
            case [(Differences(order=1 | 2), Loss(kind="l1", groups=None))]:
                return not (model.constraints or model.has_limits)
        return False

    @property
    def suits_libraries(self) -> bool:
        """Bounds on their own, or on a dense or structured problem, have a quicker method."""
        model = self.model
        is_general = all(
            part.is_sparse_matrix or part.acts_on_single_unknowns for part in model.parts
        )
        return bool(model.limits) or (
            model.bounds is not None and bool(model.constraints) and is_general
        )

    @property
    def has_entries(self) -> bool:
        """Whether it is small, or all its operators are stored matrices."""
        parts = self.model.parts
        is_stored = all(
            p.is_sparse_matrix or p.is_dense or p.acts_on_single_unknowns for p in parts
        )
        return self.is_narrow or is_stored

    @property
    def is_lasso(self) -> bool:
        """Differences are left out: they make coordinate descent crawl, and a factor cheap."""
        terms = self.model.terms
        are_single = all(term.acts_on_single_unknowns for term in terms if term.loss)
        has_differences = any(isinstance(term.tags.core, Differences) for term in terms)
        return self.model.has_losses and are_single and self.has_entries and not has_differences

    @property
    def suits_splitting(self) -> bool:
        """An image that is no thumbnail or strip, or any problem whose factor is out of reach."""
        model = self.model
        if not model.has_losses or model.size <= LARGE or self.has(Dynamics):
            return False
        grids = [op.grid for op in model.operators() if isinstance(op, GridDifferences)]
        widths = (math.prod(grid) // max(grid) for grid in grids)
        is_image = model.size > SPLIT_FROM and max(widths, default=0) >= SPLIT_WIDTH
        return is_image or budget.spreads_widely(model) or self.is_beyond_factors

    @property
    def is_beyond_factors(self) -> bool:
        is_matrix_free = any(math.isinf(part.operator.entries) for part in self.model.parts)
        return is_matrix_free or self.has_expensive_factor

    @property
    def suits_ldl(self) -> bool:
        parts = self.model.parts
        is_sparse = all(part.is_sparse_matrix or part.acts_on_single_unknowns for part in parts)
        return is_sparse and bool(self.model.constraints) and not (self.is_sweep or self.is_narrow)

    @cached_property
    def has_wide_term(self) -> bool:
        """Whether a stored matrix with a full or small AAᵀ has fewer rows than columns."""
        return not self.is_narrow and any(
            term.is_dense
            or (term.is_sparse_matrix and (term.rows < LARGE or self.has_high_fill_in()))
            for term in self.model.terms
            if term.rows < self.model.size
        )

    @cached_property
    def ignores_constants(self) -> bool:
        """Whether each row adds up to zero, as in a graph's Laplacian or incidence matrix."""
        parts = self.model.parts
        if self.is_small or not all(part.is_sparse_matrix for part in parts):
            return False
        ones = np.ones(self.model.size)
        return all(norm(part.matrix @ ones) <= 1e-12 * norm(part.matrix.data) for part in parts)

    @property
    def is_banded(self) -> bool:
        """Whether one sparse matrix has a row for each run of unknowns, and alone couples them."""
        if self.model.constraints or len(self.model.terms) < 2:
            return False
        coupling = [term for term in self.model.terms if not term.acts_on_single_unknowns]
        return len(coupling) == 1 and coupling[0].stencils is not None

    @property
    def suits_spectral(self) -> bool:
        return self.is_sweep and (self.is_narrow or self.has_dense_term)

    @property
    def suits_lanczos(self) -> bool:
        return self.has_wide_term and self.fills_in()

    @property
    def suits_cg(self) -> bool:
        """A blur, a projection, a random pattern or a grid of four axes fills a factor in."""
        grids = (op.grid for op in self.model.operators() if isinstance(op, GridDifferences))
        has_many_axes = self.model.size > LARGE and any(sum(n > 1 for n in g) > 3 for g in grids)
        return has_many_axes or self.has(Convolution, Rays) or self.has_high_fill_in()

    @property
    def suits_cgls(self) -> bool:
        """A sweep of a general penalty is seldom singular, and can share an affordable factor."""
        model = self.model
        if model.size > LARGE and model.constraints_fill_in:
            return True
        return self.has_high_fill_in() and (
            not self.is_sweep
            or self.has_expensive_factor
            or any(t.ridge_weight for t in model.terms)
        )

    @property
    def suits_kkt(self) -> bool:
        """Whether there are sparse constraints, and rows enough to fix x."""
        model = self.model
        return bool(model.constraints) and self.rows >= model.size and not model.is_mostly_dense

    @cached_property
    def can_factor(self) -> bool:
        return budget.can_factor(self.model)

    @property
    def has_expensive_factor(self) -> bool:
        """Whether even several runs of LSQR to rounding level should come before a factor."""
        beyond = QR_UP_TO if self.model.constraints else CHOLESKY_UP_TO
        return (self.rows > beyond and self.has_high_fill_in(beyond)) or not self.can_factor

    @cached_property
    def ends_with_dense(self) -> bool:
        """Whether dense QR fits a dense problem, so that later methods would only be slower."""
        model = self.model
        fits = model.size <= QR_UP_TO and model.size * self.rows <= min(
            model.memory_bytes / 32, 5e7
        )
        return model.is_mostly_dense and fits and not self.is_small

    @cached_property
    def can_augment(self) -> bool:
        """Whether a sparse factor of the augmented system is worth its time."""
        is_slow = not (self.is_small or self.model.constraints) and budget.spreads_widely(
            self.model
        )
        return self.can_factor and not (self.ends_with_dense or is_slow)


class Route(NamedTuple):
    name: str
    reason: str
    suits: Callable[[Case], bool]


LOSS_ROUTES = (
    Route(
        "move-blocking",
        "a long trajectory's inputs may change seldom",
        lambda c: c.model.has_losses and c.has(Dynamics) and c.model.size > 5 * LARGE,
    ),
    Route("knots", "steps or kinks make a spline", lambda c: c.is_spline),
    Route("coordinate-descent", "an l1 term acts on single unknowns", lambda c: c.is_lasso),
    Route("splitting", "a factor for each step would be slow", lambda c: c.suits_splitting),
    Route("interior-point", "it takes any loss", lambda c: c.model.has_losses),
)
LIMITED_ROUTES = (
    Route(
        "channels",
        "the terms treat each channel apart",
        lambda c: c.has(Channels) and not c.model.limits,
    ),
    Route(
        "interior-point",
        "a trajectory has limits",
        lambda c: c.model.has_limits and c.has(Dynamics),
    ),
    Route(
        "interior-point", "a curve has limits", lambda c: c.model.has_limits and c.is_limited_curve
    ),
    Route("clarabel", "there is a norm limit", lambda c: c.model.has_norm_limits),
    Route(
        "piqp",
        "there are general linear limits",
        lambda c: c.suits_libraries and not c.model.has_norm_limits,
    ),
    Route(
        "active-set", "there are bounds", lambda c: c.has_bounds_alone and not c.model.constraints
    ),
    Route(
        "interior-point",
        "it is the sturdiest with limits",
        lambda c: c.model.has_limits and (c.has_entries or not c.model.constraints),
    ),
    Route("active-set", "there are bounds", lambda c: c.has_bounds_alone and not c.has_entries),
    Route("interior-point", "it is the sturdiest with limits", lambda c: c.model.has_limits),
)
ROUTES = (
    *LOSS_ROUTES,
    *LIMITED_ROUTES,
    Route("toeplitz", "a term holds the lags of a series", lambda c: c.has(Lags)),
    Route("riccati", "a constraint holds linear dynamics", lambda c: c.has(Dynamics)),
    Route("ridge", "a wide matrix has a small Gram matrix", lambda c: c.has_wide_term),
    Route(
        "ridge",
        "one Gram matrix may serve every weight",
        lambda c: c.is_sweep and c.has_high_fill_in(SMALL),
    ),
    Route("banded", "rounded stencils would not do", lambda c: c.has_divided_differences),
    # Dense factors load no compiled kernels, so a small problem skips the other structure.
    Route("spectral", "one decomposition serves every weight", lambda c: c.suits_spectral),
    Route("dense", "the problem is small", lambda c: c.is_small),
    Route("dct", "cosines diagonalise a grid's differences", lambda c: c.has(GridDifferences)),
    Route("multigrid", "a term holds a grid's differences", lambda c: c.has(GridDifferences)),
    Route("banded", "a term holds differences along one axis", lambda c: c.has(Differences)),
    Route("banded", "a sparse matrix is a narrow band", lambda c: c.is_banded),
    # Iteration, where a factor would fill in.
    Route("lanczos", "rays would fill a factor in", lambda c: c.has(Rays)),
    Route(
        "lanczos", "one Krylov space serves every weight", lambda c: c.is_sweep and c.suits_lanczos
    ),
    Route(
        "cgls",
        "a graph's factor would fill in",
        lambda c: c.has_high_fill_in() and c.ignores_constants,
    ),
    Route("cg", "a factor would fill in", lambda c: c.suits_cg),
    Route("cgls", "a factor would fill in, and the rank may be low", lambda c: c.suits_cgls),
    Route("lsqr", "a factor would be very slow or too large", lambda c: c.has_expensive_factor),
    # General factors, from the quickest to the sturdiest.
    Route(
        "levelled",
        "a grounded Laplacian has factors to share",
        lambda c: c.is_sweep and c.ignores_constants,
    ),
    Route("least-norm", "every term ignores a constant", lambda c: c.ignores_constants),
    Route("levelled", "a grounded Laplacian is nonsingular", lambda c: c.ignores_constants),
    Route(
        "cholesky",
        f"it is the quickest general factor; if that would fill in, {BEFORE_EXPENSIVE} goes first",
        lambda c: c.can_factor,
    ),
    Route("ldl", "sparse equalities seldom need pivoting", lambda c: c.suits_ldl),
    Route("least-norm", "the rank may be low", lambda c: c.can_factor and not c.suits_kkt),
    Route("lanczos", "a wide matrix would fill a factor in", lambda c: c.suits_lanczos),
    Route("dense", "a factor would be small or full", lambda c: c.is_narrow or c.fills_in(SMALL)),
    Route("qr", "LU would fill in more", lambda c: c.can_augment and c.has_high_fill_in()),
    Route("kkt", "the augmented system is better conditioned", lambda c: c.can_augment),
    Route(
        "dense", "it reveals the rank, at a size where it is quick", lambda c: c.model.size <= LARGE
    ),
    Route("qr", "it reveals the rank", lambda c: c.can_augment),
    Route("dense", "it is the sturdiest factor", lambda c: c.can_factor),
    # Iteration, where no factor fits.
    Route("cg", "it needs little memory", lambda c: not c.ends_with_dense),
    Route("cgls", "it needs little memory, at any rank", lambda c: c.is_large_and_sparse),
    Route("lsqr", "it needs only products, at any rank", lambda c: not c.ends_with_dense),
    Route("lsmr", "", lambda _: False),
)
"""A method is tried at the first of its routes that suits the case, and may still decline."""


def explain(model: Model, many: bool = False, forced: str | None = None) -> list[tuple[str, str]]:
    """The methods to try in turn, each with its reason. `many` says that a sweep follows."""
    if forced is not None:
        return [(_checked(forced, model), "it was asked for")]
    case, reasons = Case(model, many), {}
    routes = LOSS_ROUTES if model.has_losses else LIMITED_ROUTES if model.has_limits else ROUTES
    for route in routes:
        if route.name not in reasons and route.suits(case):
            reasons[route.name] = route.reason
    return list(reasons.items())


def plan(model: Model, many: bool = False, forced: str | None = None) -> list[str]:
    return [name for name, _ in explain(model, many, forced)]


def _checked(name: str, model: Model) -> str:
    if name not in (names := dict.fromkeys(route.name for route in ROUTES)):
        raise ProblemError(f"Unknown method {name!r}; the methods are {', '.join(names)}.")
    if model.has_losses:
        if name not in (takers := dict.fromkeys(route.name for route in LOSS_ROUTES)):
            raise ProblemError(
                f"Method {name!r} takes only squared costs; use {' or '.join(takers)}."
            )
        return name
    keeps_limits = name in ("interior-point", "piqp", "clarabel")
    if model.has_limits and not (
        keeps_limits or (not model.limits and name in ("channels", "active-set"))
    ):
        kind, able = "these limits" if model.limits else "bounds", " or ".join(plan(model))
        raise ProblemError(f"Method {name!r} cannot keep {kind}; use {able}.")
    return name
