"""Failures that a client hears as a gRPC status. Bad input is a `ProblemError`."""

import asyncio
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from lsqfront.errors import ProblemError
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


def missing_array(handle: str) -> CallError:
    message = f"The array {handle[:64]!r} is not here; upload it and call again."
    return CallError(grpc.StatusCode.NOT_FOUND, message)


async def refuse_early_end(message: str) -> NoReturn:
    """A stream also ends when its client leaves, and gRPC then cancels the call a little later."""
    await asyncio.sleep(0.2)
    raise ProblemError(message)


def code_of(error: BaseException) -> grpc.StatusCode:
    if isinstance(error, CallError):
        return error.code
    is_bad_input = isinstance(error, ProblemError | DecodeError)
    return grpc.StatusCode.INVALID_ARGUMENT if is_bad_input else grpc.StatusCode.INTERNAL


class LimitError(Exception):
    """A job ran out of time or memory, and its worker cannot say so in a solution."""


class StartError(Exception):
    """The server cannot start. The message says what to change."""
