"""The calls of SolverService. They take and give bytes, so that bulk is never parsed twice."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import DecodeError

from lsqfront.errors import ProblemError
from lsqfront.remote.endpoint import SERVICE
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import parse_chunk
from lsqfront.wire.fields import nested
from lsqfront_server.service import metrics
from lsqfront_server.service.access import Gate
from lsqfront_server.service.dispatch import Dispatcher
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.limits import MAX_PARTS, MAX_RESPONSE_BYTES, Limits
from lsqfront_server.service.order import Order
from lsqfront_server.service.survey import Survey
from lsqfront_server.service.uploads import Uploads

Handler: TypeAlias = Callable[[Any, Any, str], Awaitable[bytes | None]]
"""Takes the request or stream of requests, the gRPC context and the tenant."""

_MALFORMED = "The message is not what {} takes, or is nested too deep."
_DETAIL_BYTES = 2000  # A status travels in a header, and clients refuse long ones.

log = structlog.get_logger()


class SolverService:
    def __init__(
        self, dispatcher: Dispatcher, uploads: Uploads, gate: Gate, limits: Limits
    ) -> None:
        self._dispatcher, self._uploads = dispatcher, uploads
        self._gate, self._limits = gate, limits

    def handler(self) -> Any:
        streaming = grpc.unary_stream_rpc_method_handler
        calls: dict[str, tuple[Any, Handler]] = {
            "Solve": (streaming, partial(self._serve, pb.SolveRequest)),
            "SolveOnce": (grpc.unary_unary_rpc_method_handler, self._solve_once),
            "Sweep": (streaming, partial(self._serve, pb.SweepRequest)),
            "Choose": (streaming, partial(self._serve, pb.ChooseRequest)),
            "Exchange": (grpc.stream_stream_rpc_method_handler, self._exchange),
            "Upload": (grpc.stream_unary_rpc_method_handler, self._upload),
            "FindMissing": (grpc.unary_unary_rpc_method_handler, self._find_missing),
        }
        handlers = {name: kind(self._guarded(name, call)) for name, (kind, call) in calls.items()}
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _guarded(self, method: str, handler: Handler) -> Callable[..., Awaitable[bytes | None]]:
        """Adds what every call needs: the token check, statuses, metrics and a log line."""

        async def call(request: Any, context: Any) -> bytes | None:
            start, code, tenant = time.monotonic(), grpc.StatusCode.CANCELLED, None
            try:
                tenant = self._gate.tenant(context)
                response = await handler(request, context, tenant)
                code = grpc.StatusCode.OK
                return response
            except (ProblemError, DecodeError, CallError) as error:
                code = getattr(error, "code", grpc.StatusCode.INVALID_ARGUMENT)
                text = _MALFORMED.format(method) if isinstance(error, DecodeError) else str(error)
                details = text.encode()[:_DETAIL_BYTES].decode(errors="ignore")
                context.set_code(code)
                context.set_details(details)
                context.set_trailing_metadata(getattr(error, "metadata", ()))
                return b"" if method in ("SolveOnce", "Upload", "FindMissing") else None
            finally:
                # The answer goes out first.
                seconds = time.monotonic() - start
                asyncio.get_running_loop().call_soon(_record, method, code.name, tenant, seconds)

        return call

    async def _solve_once(self, serialized: bytes, context: Any, tenant: str) -> bytes:
        response = bytearray()

        async def gather(message: bytes) -> None:
            response.extend(message)  # Serialized messages merge when they are joined.
            if len(response) > MAX_RESPONSE_BYTES:
                raise ProblemError("The answer is too large for SolveOnce; call Solve.")

        solve = nested(serialized, pb.SolveOnceRequest.SOLVE_FIELD_NUMBER)
        await self._serve(pb.SolveRequest, solve, context, tenant, gather)
        return bytes(response)

    async def _exchange(self, stream: AsyncIterator[bytes], context: Any, tenant: str) -> None:
        replies = aiter(stream)
        first = pb.ExchangeRequest.FromString(await anext(replies, b""))
        kind = first.WhichOneof("content")
        if kind not in ("solve", "sweep", "choose"):
            raise ProblemError("An exchange begins with a solve, a sweep or a choose.")
        request = getattr(first, kind)
        await self._serve(
            type(request), request.SerializeToString(), context, tenant, None, replies
        )

    async def _serve(
        self,
        kind: Any,
        serialized: bytes | memoryview,
        context: Any,
        tenant: str,
        write: Callable[[bytes], Awaitable[None]] | None = None,
        replies: AsyncIterator[bytes] | None = None,
    ) -> None:
        request = kind.FromString(serialized)
        survey = Survey.of(request, self._limits)
        with self._uploads.using(tenant, survey.handles) as arrays:
            order = Order.of(request, serialized, survey, arrays, (tenant, context.peer()), replies)
            await self._dispatcher.serve(order, write or context.write)

    async def _upload(self, stream: AsyncIterator[bytes], context: Any, tenant: str) -> bytes:
        await self._uploads.receive(tenant, (parse_chunk(message) async for message in stream))
        return b""

    async def _find_missing(self, serialized: bytes, context: Any, tenant: str) -> bytes:
        handles = pb.FindMissingRequest.FromString(serialized).handles
        if len(handles) > MAX_PARTS:
            raise ProblemError(f"FindMissing takes at most {MAX_PARTS} handles.")
        missing = self._uploads.missing(tenant, handles)
        return pb.FindMissingResponse(handles=missing).SerializeToString()


def _record(method: str, code: str, tenant: str | None, seconds: float) -> None:
    metrics.CALL_SECONDS.labels(method).observe(seconds)
    metrics.CALLS.labels(method, code).inc()
    log.info("call", method=method, code=code, tenant=tenant, seconds=round(seconds, 6))
