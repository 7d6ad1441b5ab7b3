"""Maps a model's structure to the methods worth trying, quickest first."""

from __future__ import annotations

import pkgutil

from lsqfront.errors import ProblemError
from lsqfront.ops import Convolution, Rays
from lsqfront_server.engine.method import Method
from lsqfront_server.engine.model import Model

METHODS = {
    "active-set": "active_set:ActiveSet",
    "interior-point": "interior_point:InteriorPoint",
    "riccati": "riccati:Riccati",
    "dct": "dct:CosineTransform",
    "multigrid": "multigrid:Multigrid",
    "banded": "banded:Banded",
    "spectral": "spectral:Spectral",
    "dense": "dense:Dense",
    "cholesky": "cholesky:Cholesky",
    "kkt": "kkt:KKT",
    "qr": "qr:SparseQR",
    "cg": "cg:ConjugateGradients",
    "lanczos": "lanczos:Lanczos",
    "lsqr": "lsqr:LSQR",
    "lsmr": "lsqr:LSMR",
}
BOUNDED = ["active-set", "interior-point"]
SMALL = 200
"""Up to this many unknowns, dense linear algebra beats setting up anything else."""
LARGE = 1000
"""Beyond this many unknowns, sparse QR beats dense QR, and iteration can beat a full factor."""
FULL_FACTOR_UP_TO = 5000
"""Up to this many unknowns a singular problem is worth a full factor, which also gives the rank."""


def plan(model: Model, many: bool = False, forced: str | None = None) -> list[str]:
    """The methods to try in turn, each of which may decline. `many` says that a sweep follows.

    - Bounds need a method that handles them.
    - Dynamics go to their own method at any size.
    - A sweep of a small or dense problem diagonalises its terms once.
    - A small problem goes to dense factors, which load no compiled kernels.
    - Other declared structure comes next: grids, then differences along one axis.
    - A blur, a projection or a tangled pattern fills a factor in, so Krylov methods go first.
      On a large image, no factor follows them.
    - Then Cholesky of the normal equations; the augmented system for constraints and bad
      conditioning; dense or sparse QR for low rank; and iteration where no factor fits.
    """
    if forced is not None:
        return [_checked(forced, model)]
    if model.bounds is not None:
        return list(BOUNDED)
    kinds = {type(operator).__name__ for operator in model.operators()}
    names = []
    if "Dynamics" in kinds:
        names += ["riccati"]
    if many and (model.size <= SMALL or any(term.is_dense for term in model.terms)):
        names += ["spectral"]
    if model.size <= SMALL:
        names += ["dense"]
    if "GridDifferences" in kinds:
        names += ["dct", "multigrid"]
    if "Differences" in kinds:
        names += ["banded"]
    if many and "Rays" in kinds:
        names += ["lanczos"]
    if kinds & {"Convolution", "Rays"} or (model.size > LARGE and model.is_tangled):
        names += ["cg"]
    if model.size > FULL_FACTOR_UP_TO and model.is_tangled:
        names += ["lsqr"]
    if _is_too_full_to_factor(model):
        return [*names, "lsqr"]
    is_sparse = model.size > LARGE and not any(part.is_dense for part in model.parts)
    names += ["cholesky", "kkt", *(["qr", "dense"] if is_sparse else ["dense", "qr"]), "cg", "lsqr"]
    return list(dict.fromkeys(names))


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    kind = pkgutil.resolve_name(f"lsqfront_server.engine.methods.{METHODS[name]}")
    method: Method = kind(model)
    return method


def _is_too_full_to_factor(model: Model) -> bool:
    """A wide blur or a projection on a large image would take minutes to factor."""
    return model.size > 20_000 and any(
        isinstance(operator, Convolution | Rays)
        and operator.entries > 30 * model.size
        and max(operator.grid) < model.size
        for operator in model.operators()
    )


def _checked(name: str, model: Model) -> str:
    if name not in METHODS:
        raise ProblemError(f"Unknown method {name!r}; the methods are {', '.join(METHODS)}.")
    if model.bounds is not None and name not in BOUNDED:
        raise ProblemError(f"Method {name!r} cannot keep bounds; use {' or '.join(BOUNDED)}.")
    return name
