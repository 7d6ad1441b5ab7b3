"""The direct methods by name, each imported on first use."""

from __future__ import annotations

from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.contract import Method


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    match name:
        case "spectral":
            from lsqfront_server.engine.solvers.direct.spectral import Spectral

            return Spectral(model)
        case "dense":
            from lsqfront_server.engine.solvers.direct.dense import Dense

            return Dense(model)
        case "cholesky" | "toeplitz":
            from lsqfront_server.engine.solvers.direct.cholesky import Cholesky

            return Cholesky(model, matrix_free=name == "toeplitz")
        case "kkt" | "qr":
            from lsqfront_server.engine.solvers.direct.kkt import KKT

            return KKT(model, any_rank=name == "qr")
    raise LookupError(name)
