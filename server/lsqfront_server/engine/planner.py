"""Maps a model's structure to the methods worth trying, quickest first."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lsqfront.errors import ProblemError
from lsqfront.ops import Convolution, Differences, Dynamics, GridDifferences, Operator, Rays
from lsqfront_server.engine.method import Method
from lsqfront_server.engine.model import Model

SMALL = 200
"""Up to this many unknowns, dense linear algebra beats setting up anything else."""
LARGE = 1000
"""Beyond this many unknowns, sparse QR beats dense QR, and iteration can beat a full factor."""
FULL_FACTOR_UP_TO = 5000
"""Up to this many unknowns a full factor is quicker than running LSQR to rounding level."""


@dataclass(frozen=True)
class Case:
    """What a route may ask about the work. Every question is cheap beside a solve."""

    model: Model
    is_sweep: bool

    def has(self, *kinds: type[Operator]) -> bool:
        return any(isinstance(operator, kinds) for operator in self.model.operators())

    @property
    def is_small(self) -> bool:
        return self.model.size <= SMALL

    @property
    def has_dense_term(self) -> bool:
        return any(term.is_dense for term in self.model.terms)

    @property
    def is_mostly_dense(self) -> bool:
        """Whether a quarter or more of the stacked rows were given as dense arrays."""
        parts = self.model.parts
        stored = sum(part.operator.entries for part in parts if part.is_dense)
        return 4 * stored >= self.model.size * sum(part.rows for part in parts)

    def is_tangled(self, beyond: int = LARGE) -> bool:
        return self.model.size > beyond and self.model.is_tangled

    @property
    def can_factor(self) -> bool:
        """A wide blur or a projection on a large image would take minutes to factor."""
        size = self.model.size
        return size <= 20_000 or not any(
            isinstance(operator, Convolution | Rays)
            and operator.entries > 30 * size
            and max(operator.grid) < size
            for operator in self.model.operators()
        )


class Route(NamedTuple):
    name: str
    path: str
    """The module in `engine.methods` and its class, which is imported on first use."""
    suits: Callable[[Case], bool] = lambda _: True
    keeps_bounds: bool = False


ROUTES = (
    Route("active-set", "active_set:ActiveSet", keeps_bounds=True),
    Route("interior-point", "interior_point:InteriorPoint", keeps_bounds=True),
    Route("riccati", "riccati:Riccati", lambda c: c.has(Dynamics)),
    # Dense factors load no compiled kernels, so a small problem skips the other structure.
    Route(
        "spectral", "spectral:Spectral", lambda c: c.is_sweep and (c.is_small or c.has_dense_term)
    ),
    Route("dense", "dense:Dense", lambda c: c.is_small),
    Route("dct", "dct:CosineTransform", lambda c: c.has(GridDifferences)),
    Route("multigrid", "multigrid:Multigrid", lambda c: c.has(GridDifferences)),
    Route("banded", "banded:Banded", lambda c: c.has(Differences)),
    # A blur, a projection or a tangled pattern fills a factor in, so iteration goes first.
    Route("lanczos", "lanczos:Lanczos", lambda c: c.is_sweep and c.has(Rays)),
    Route("cg", "cg:ConjugateGradients", lambda c: c.has(Convolution, Rays) or c.is_tangled()),
    Route("lsqr", "lsqr:LSQR", lambda c: c.is_tangled(FULL_FACTOR_UP_TO) or not c.can_factor),
    # General factors, from the quickest to the sturdiest.
    Route("cholesky", "cholesky:Cholesky", lambda c: c.can_factor),
    Route("dense", "dense:Dense", lambda c: c.is_mostly_dense),
    Route("kkt", "kkt:KKT", lambda c: c.can_factor),
    Route("dense", "dense:Dense", lambda c: c.model.size <= LARGE),
    Route("qr", "qr:SparseQR", lambda c: c.can_factor),
    Route("dense", "dense:Dense", lambda c: c.can_factor),
    # Iteration, where no factor fits.
    Route("cg", "cg:ConjugateGradients"),
    Route("lsqr", "lsqr:LSQR"),
    Route("lsmr", "lsqr:LSMR", lambda _: False),
)
"""A method is tried at the first of its routes that suits the case, and may still decline."""
_BY_NAME = {route.name: route for route in ROUTES}


def plan(model: Model, many: bool = False, forced: str | None = None) -> list[str]:
    """The names of the methods to try in turn. `many` says that a sweep follows."""
    if forced is not None:
        return [_checked(forced, model)]
    case, has_bounds = Case(model, many), model.bounds is not None
    routes = [route for route in ROUTES if route.keeps_bounds == has_bounds]
    return list(dict.fromkeys(route.name for route in routes if route.suits(case)))


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    kind = pkgutil.resolve_name(f"lsqfront_server.engine.methods.{_BY_NAME[name].path}")
    method: Method = kind(model)
    return method


def _checked(name: str, model: Model) -> str:
    if name not in _BY_NAME:
        raise ProblemError(f"Unknown method {name!r}; the methods are {', '.join(_BY_NAME)}.")
    if model.bounds is not None and not _BY_NAME[name].keeps_bounds:
        able = " or ".join(route.name for route in ROUTES if route.keeps_bounds)
        raise ProblemError(f"Method {name!r} cannot keep bounds; use {able}.")
    return name
