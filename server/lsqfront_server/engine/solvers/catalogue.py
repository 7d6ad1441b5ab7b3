"""The methods by name. Each is imported on first use, so a small problem never loads numba."""

from __future__ import annotations

from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.contract import Method
from lsqfront_server.engine.solvers.direct import catalogue as direct
from lsqfront_server.engine.solvers.krylov import catalogue as krylov


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    match name:
        case "toeplitz" | "spectral" | "dense" | "cholesky" | "qr" | "kkt":
            return direct.build(name, model)
        case "cg" | "cgls" | "lsqr" | "lsmr" | "lanczos" | "ridge" | "least-norm":
            return krylov.build(name, model)
        case "dct":
            from lsqfront_server.engine.solvers.grid.dct import CosineTransform

            return CosineTransform(model)
        case "multigrid":
            from lsqfront_server.engine.solvers.grid.multigrid.method import Multigrid

            return Multigrid(model)
        case "banded":
            from lsqfront_server.engine.solvers.banded.method import Banded

            return Banded(model)
        case "riccati":
            from lsqfront_server.engine.solvers.riccati.method import Riccati

            return Riccati(model)
    raise LookupError(name)
