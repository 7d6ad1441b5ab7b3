"""The numerics. Nothing here knows of gRPC or processes."""

from importlib.util import find_spec

from lsqfront_server.engine.engine import Engine

__all__ = ["Engine", "describe"]


def describe() -> str:
    """Says which library factors sparse matrices."""
    if find_spec("sksparse"):
        return "sparse factors by CHOLMOD (scikit-sparse)"
    return "sparse factors by SuperLU; install scikit-sparse 0.5 or later for quicker ones"
