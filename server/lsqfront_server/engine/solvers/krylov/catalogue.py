"""The Krylov methods by name, each imported on first use."""

from __future__ import annotations

from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.contract import Method


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    match name:
        case "cg":
            from lsqfront_server.engine.solvers.krylov.cg import ConjugateGradients

            return ConjugateGradients(model)
        case "cgls":
            from lsqfront_server.engine.solvers.krylov.cgls import CGLS

            return CGLS(model)
        case "lsqr" | "lsmr":
            from lsqfront_server.engine.solvers.krylov.lsqr import LSQR

            return LSQR(model, is_lsmr=name == "lsmr")
        case "lanczos":
            from lsqfront_server.engine.solvers.krylov.lanczos import Lanczos

            return Lanczos(model)
        case "ridge":
            from lsqfront_server.engine.solvers.krylov.ridge import Ridge

            return Ridge(model)
        case "least-norm":
            from lsqfront_server.engine.solvers.krylov.least_norm import LeastNorm

            return LeastNorm(model)
    raise LookupError(name)
