"""What a server's statuses mean to the caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from lsqfront import __version__
from lsqfront.errors import ProblemError
from lsqfront.remote.endpoint import JOB_TRAILER, Endpoint
from lsqfront.requests import AnyProblem
from lsqfront.solution import Status
from lsqfront.wire.schema import is_beyond_first_release

UNREACHABLE = frozenset({grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED})

_ERRORS: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.INVALID_ARGUMENT: ProblemError,
    grpc.StatusCode.UNAUTHENTICATED: PermissionError,
    grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
    **dict.fromkeys(UNREACHABLE, ConnectionError),
}
_STATUSES = frozenset(status.value for status in Status)


class ServerError(RuntimeError):
    """The server could not do a job, through no fault of the request."""


def explained(error: Any, endpoint: Endpoint) -> Exception:
    """The exception for a gRPC error."""
    code, details = error.code(), error.details()
    kind = _ERRORS.get(code, ServerError)
    if kind is ConnectionError:
        details = (
            f"Cannot reach a server at {endpoint.address}. Start one with `lsqfront serve`, "
            f"or check the address and the TLS settings. ({details})"
        )
    elif kind is TimeoutError:
        details = f"No answer within the timeout of {endpoint.timeout} s."
    elif code == grpc.StatusCode.UNIMPLEMENTED:
        details = (
            f"The server at {endpoint.address} lacks this call. It is older than this client, "
            f"lsqfront {__version__}, or is another kind of server. ({details})"
        )
    exception = kind(details or f"The call ended with {code.name}.")
    job_id = dict(tuple(error.trailing_metadata() or ())).get(JOB_TRAILER)
    if job_id and job_id not in str(exception):
        exception.add_note(f"This was job {job_id} on {endpoint.address}.")
    return exception


@contextmanager
def explaining(endpoint: Endpoint) -> Iterator[None]:
    """For a call that is made only once."""
    try:
        yield
    except grpc.RpcError as error:
        raise explained(error, endpoint) from None


def require_plain(problem: AnyProblem, endpoint: Endpoint) -> None:
    """For an answer from release 0.1, which alone ignores the fields that it does not know."""
    if is_beyond_first_release(problem):
        raise ServerError(
            f"The server at {endpoint.address} is older than this client, lsqfront {__version__}, "
            "and knows no losses, inequalities or norm limits. Upgrade the server."
        )


def explain_status(solution: Any) -> None:
    """Marks a Solution message as not to be trusted if its status is of a newer contract."""
    if solution.status not in _STATUSES:
        solution.message = (
            f"The server's status {solution.status} is unknown to this client, lsqfront "
            f"{__version__}, so it cannot vouch for x; upgrade the client. {solution.message}"
        ).strip()
        solution.status = Status.INACCURATE.value
