"""The gRPC client. `conversation` holds its logic; `blocking` and `lsqfront.aio` do the I/O."""

from lsqfront.remote.blocking import RemoteSolver, connect
from lsqfront.remote.failures import ServerError

__all__ = ["RemoteSolver", "ServerError", "connect"]
