"""The numerics. Nothing here knows of gRPC or processes."""

from lsqfront_server.engine.backend import forking  # noqa: F401 - it registers its hooks
from lsqfront_server.engine.linalg.factors import suitesparse
from lsqfront_server.engine.session.engine import Engine

__all__ = ["Engine", "describe"]


def describe() -> str:
    """Says which libraries serve beside our own Cholesky factors."""
    if suitesparse.is_usable():
        return "sparse orderings by AMD, sparse QR by SuiteSparseQR"
    return f"sparse orderings by SuperLU, no sparse QR ({suitesparse.obstacle()})"
