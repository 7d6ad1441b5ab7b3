"""The calls of SolverService. They take and give bytes, so that bulk is never parsed twice."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import DecodeError

from lsqfront import __version__
from lsqfront.errors import ProblemError
from lsqfront.remote.endpoint import JOB_TRAILER, SERVICE
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import parse_known_chunk
from lsqfront.wire.fields import UnknownFieldError, nested, require_known, require_numbers
from lsqfront_server.service import metrics
from lsqfront_server.service.access import Authenticator
from lsqfront_server.service.caller import Caller
from lsqfront_server.service.dispatch import Dispatcher
from lsqfront_server.service.errors import CallError, code_of, refuse_early_end
from lsqfront_server.service.inspection import Inspection, TooManyPartsError
from lsqfront_server.service.jobs import with_id
from lsqfront_server.service.limits import MAX_PARTS, MAX_RESPONSE_BYTES, Limits
from lsqfront_server.service.uploads import Uploads
from lsqfront_server.service.validation import SMALL_PARTS, ValidatedRequest

Handler: TypeAlias = Callable[[Any, Caller], Awaitable[bytes | None]]
"""Takes the request or stream of requests."""

_DETAIL_BYTES = 2000  # A status travels in a header, and clients refuse long ones.
_STREAMING = frozenset({"Solve", "Sweep", "Choose", "Explain", "Exchange"})

log = structlog.get_logger()


class SolverService:
    def __init__(
        self, dispatcher: Dispatcher, uploads: Uploads, authenticator: Authenticator, limits: Limits
    ) -> None:
        self._dispatcher, self._uploads = dispatcher, uploads
        self._authenticator, self._limits = authenticator, limits
        self._inspecting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def handler(self) -> Any:
        streaming, unary = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        calls: dict[str, tuple[Any, Handler]] = {
            "Solve": (streaming, partial(self._serve, pb.SolveRequest)),
            "SolveOnce": (unary, self._solve_once),
            "Sweep": (streaming, partial(self._serve, pb.SweepRequest)),
            "Choose": (streaming, partial(self._serve, pb.ChooseRequest)),
            "Explain": (streaming, partial(self._serve, pb.ExplainRequest)),
            "Exchange": (grpc.stream_stream_rpc_method_handler, self._exchange),
            "Upload": (grpc.stream_unary_rpc_method_handler, self._upload),
            "FindMissing": (unary, self._find_missing),
            "ListJobs": (unary, self._list_jobs),
            "CancelJob": (unary, self._cancel_job),
        }
        handlers = {name: kind(self._guarded(name, call)) for name, (kind, call) in calls.items()}
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _guarded(self, method: str, handler: Handler) -> Callable[..., Awaitable[bytes | None]]:
        """Adds what every call needs: the token check, statuses, metrics and a log line."""

        async def call(request: Any, context: Any) -> bytes | None:
            caller, code = Caller(context), None
            try:
                caller.identify(self._authenticator)
                response = await handler(request, caller)
                code = grpc.StatusCode.OK
                return response
            except (ProblemError, DecodeError, CallError) as error:
                code = _fail(method, caller, error)
            except grpc.aio.BaseError:
                raise  # The client has gone.
            except Exception as error:
                log.error("call failed", job=caller.job_id, traceback=traceback.format_exc())
                code = _fail(method, caller, error)
            finally:
                # The answer goes out first.
                ended = code or caller.code_on_leaving(), time.monotonic() - caller.began
                asyncio.get_running_loop().call_soon(_record, method, caller, *ended)
            return None if method in _STREAMING else b""

        return call

    async def _solve_once(self, serialized: bytes, caller: Caller) -> bytes:
        response = bytearray()

        async def gather(message: bytes) -> None:
            response.extend(message)  # Serialized messages merge when they are joined.
            if len(response) > MAX_RESPONSE_BYTES:
                raise ProblemError("The answer is too large for SolveOnce; call Solve.")

        number = pb.SolveOnceRequest.SOLVE_FIELD_NUMBER
        require_numbers(serialized, "SolveOnceRequest", [number])
        await self._serve(pb.SolveRequest, nested(serialized, number), caller, gather)
        return bytes(response)

    async def _exchange(self, stream: AsyncIterator[bytes], caller: Caller) -> None:
        replies = aiter(stream)
        first = require_known(pb.ExchangeRequest.FromString(await anext(replies, b"")))
        kind = first.WhichOneof("content")
        if kind not in ("solve", "sweep", "choose"):
            await refuse_early_end("An exchange begins with a solve, a sweep or a choose.")
        request = getattr(first, kind)
        await self._serve(type(request), request.SerializeToString(), caller, None, replies)

    async def _serve(
        self,
        kind: Any,
        serialized: bytes | memoryview,
        caller: Caller,
        write: Callable[[bytes], Awaitable[None]] | None = None,
        replies: AsyncIterator[bytes] | None = None,
    ) -> None:
        request = kind.FromString(serialized)
        try:
            inspection = Inspection.of(request, self._limits, SMALL_PARTS)
        except TooManyPartsError:
            # A long walk would hold up every other call.
            async with self._inspecting[caller.tenant]:
                inspection = await asyncio.to_thread(Inspection.of, request, self._limits)
        with self._uploads.using(caller.tenant, inspection.handles) as arrays:
            validated = ValidatedRequest.of(
                request, serialized, inspection, arrays, caller, replies
            )
            await self._dispatcher.serve(validated, write or caller.context.write)

    async def _upload(self, stream: AsyncIterator[bytes], caller: Caller) -> bytes:
        chunks = (parse_known_chunk(message, "UploadRequest") async for message in stream)
        await self._uploads.receive(caller.tenant, chunks)
        return b""

    async def _find_missing(self, serialized: bytes, caller: Caller) -> bytes:
        handles = require_known(pb.FindMissingRequest.FromString(serialized)).handles
        if len(handles) > MAX_PARTS:
            raise ProblemError(f"FindMissing takes at most {MAX_PARTS} handles.")
        missing = self._uploads.missing(caller.tenant, handles)
        return pb.FindMissingResponse(handles=missing).SerializeToString()

    async def _list_jobs(self, serialized: bytes, caller: Caller) -> bytes:
        require_known(pb.ListJobsRequest.FromString(serialized))
        jobs = [record.describe() for record in self._dispatcher.registry.visible(caller)]
        return pb.ListJobsResponse(jobs=jobs).SerializeToString()

    async def _cancel_job(self, serialized: bytes, caller: Caller) -> bytes:
        request = require_known(pb.CancelJobRequest.FromString(serialized))
        self._dispatcher.registry.cancel(request.id, caller)
        return b""


def _fail(method: str, caller: Caller, error: Exception) -> grpc.StatusCode:
    code, text = code_of(error), str(error)
    if isinstance(error, DecodeError):
        text = f"The message is not what {method} takes, or is nested too deep."
    elif isinstance(error, UnknownFieldError):
        text += (
            f" to this server, which is lsqfront {__version__}; the client is {caller.version}. "
            "Upgrade the server, or leave out what is new."
        )
    elif not isinstance(error, ProblemError | CallError):
        text = f"The server failed with {type(error).__name__}; its log has the details."
    text = text.encode()[:_DETAIL_BYTES].decode(errors="ignore")
    trailers = getattr(error, "metadata", ())
    if caller.job_id is not None:
        trailers += ((JOB_TRAILER, caller.job_id),)
        # A refusal reads the same as it does in the caller's own process.
        text = text if isinstance(error, ProblemError) else with_id(text, caller.job_id)
    caller.context.set_code(code)
    caller.context.set_details(text)
    caller.context.set_trailing_metadata(trailers)
    return code


def _record(method: str, caller: Caller, code: grpc.StatusCode, seconds: float) -> None:
    metrics.CALL_SECONDS.labels(method).observe(seconds)
    metrics.CALLS.labels(method, code.name).inc()
    about = {"tenant": caller.tenant or None, "job": caller.job_id}
    log.info("call", method=method, code=code.name, seconds=round(seconds, 6), **about)
