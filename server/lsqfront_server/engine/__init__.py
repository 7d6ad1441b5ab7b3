"""The numerics. Nothing here knows of gRPC or processes."""

from importlib.util import find_spec

from lsqfront_server.engine.engine import Engine

__all__ = ["Engine", "describe"]


def describe() -> str:
    """Says which libraries serve beside our own large Cholesky factors."""
    if find_spec("sksparse"):
        return "small and indefinite sparse factors by CHOLMOD, sparse QR by SuiteSparseQR"
    return "small and indefinite sparse factors by SuperLU, no sparse QR (scikit-sparse is absent)"
