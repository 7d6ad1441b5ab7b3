"""The methods by name. Each is imported on first use, so a small problem never loads numba."""

from __future__ import annotations

from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.contract import Method


def build(name: str, model: Model) -> Method:
    """Prepares a method for a model, or raises `Unsuited`."""
    match name:
        case "toeplitz":
            from lsqfront_server.engine.solvers.direct.toeplitz import Toeplitz

            return Toeplitz(model)
        case "spectral":
            from lsqfront_server.engine.solvers.direct.spectral import Spectral

            return Spectral(model)
        case "dense":
            from lsqfront_server.engine.solvers.direct.dense import Dense

            return Dense(model)
        case "cholesky":
            from lsqfront_server.engine.solvers.direct.cholesky import Cholesky

            return Cholesky(model)
        case "qr":
            from lsqfront_server.engine.solvers.direct.qr import SparseQR

            return SparseQR(model)
        case "kkt":
            from lsqfront_server.engine.solvers.direct.kkt import KKT

            return KKT(model)
        case "cg":
            from lsqfront_server.engine.solvers.krylov.cg import ConjugateGradients

            return ConjugateGradients(model)
        case "cgls":
            from lsqfront_server.engine.solvers.krylov.cgls import CGLS

            return CGLS(model)
        case "lsqr":
            from lsqfront_server.engine.solvers.krylov.lsqr import LSQR

            return LSQR(model)
        case "lsmr":
            from lsqfront_server.engine.solvers.krylov.lsmr import LSMR

            return LSMR(model)
        case "lanczos":
            from lsqfront_server.engine.solvers.krylov.lanczos import Lanczos

            return Lanczos(model)
        case "ridge":
            from lsqfront_server.engine.solvers.krylov.ridge import Ridge

            return Ridge(model)
        case "least-norm":
            from lsqfront_server.engine.solvers.krylov.least_norm import LeastNorm

            return LeastNorm(model)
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
