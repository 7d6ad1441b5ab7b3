"""Failures that a client hears as a gRPC status. Bad input is a `ProblemError`."""

import grpc

from lsqfront.remote.endpoint import RETRY_HINT


class CallError(Exception):
    def __init__(
        self, code: grpc.StatusCode, message: str, metadata: tuple[tuple[str, str], ...] = ()
    ) -> None:
        super().__init__(message)
        self.code, self.metadata = code, metadata


def busy(message: str, seconds: float) -> CallError:
    """Tells the client to come back after so many seconds."""
    hint = (RETRY_HINT, str(round(1000 * seconds)))
    return CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, (hint,))


class StartError(Exception):
    """The server cannot start. The message says what to change."""
