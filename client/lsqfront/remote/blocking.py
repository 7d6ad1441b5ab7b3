"""The blocking client."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, cast

import grpc

from lsqfront.jobs import Job
from lsqfront.remote.conversation import Conversation, Session
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.remote.failures import explaining
from lsqfront.requests import ExplainRequest, Request
from lsqfront.solution import Explanation, Solution
from lsqfront.solver import OnProgress, Solver
from lsqfront.wire.schema import Evaluate


class RemoteSolver(Solver):
    """A solver behind a server. Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.address = endpoint.address
        self._session = Session(endpoint)
        # Reading replies in the caller's thread spares each call a thread of its own.
        self._channel = endpoint.open(grpc, ("SingleThreadedUnaryStream", 1))
        self._stubs = Stubs(self._channel)

    def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> Generator[Solution, None, None]:
        return _Answers(Conversation(self._session, request, progress), self._stubs)

    def jobs(self) -> list[Job]:
        """This token's running and waiting jobs, oldest first. An operator's token sees all."""
        with explaining(endpoint := self._session.endpoint):
            return list(self._stubs.list_jobs(b"", **endpoint.call_options))

    def cancel(self, job_id: str) -> None:
        """Stops one of `jobs()`. Its own call raises `ServerError`."""
        with explaining(endpoint := self._session.endpoint):
            self._stubs.cancel_job(job_id, **endpoint.call_options)

    def close(self) -> None:
        self._session.closed = True
        self._channel.close()

    def _explanation(self, request: Callable[[], ExplainRequest]) -> Explanation:
        (explanation,) = self.run(request())
        return cast(Explanation, explanation)


class _Answers(Generator[Solution, None, None]):
    """A generator that another thread may close while it waits, which cancels the call at once."""

    def __init__(self, conversation: Conversation, stubs: Stubs) -> None:
        self._exchange = _Exchange(conversation, stubs)
        self._solutions = self._exchange.solutions()

    def send(self, value: None) -> Solution:
        return self._solutions.send(value)

    def throw(self, *exception: Any) -> Solution:
        return self._solutions.throw(*exception)

    def close(self) -> None:
        self._exchange.cancel()
        with suppress(ValueError):  # It is running in another thread, and is about to end.
            self._solutions.close()


class _Exchange:
    """The calls of one request."""

    def __init__(self, conversation: Conversation, stubs: Stubs) -> None:
        self._conversation, self._stubs = conversation, stubs
        self._stream: Any = None

    def solutions(self) -> Generator[Solution, None, None]:
        conversation = self._conversation
        while not conversation.finished and (error := (yield from self._attempt(conversation))):
            if not conversation.finished:
                time.sleep(conversation.recover(error))

    def cancel(self) -> None:
        self._conversation.finished = True
        if self._stream is not None:
            self._stream.cancel()

    def _attempt(self, conversation: Conversation) -> Generator[Solution, None, Any]:
        """Makes one call, and returns its error if it has one."""
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        try:
            call = self._call(conversation, outbox)
        except grpc.RpcError as error:
            return error
        if isinstance(call, bytes):
            yield cast(Solution, conversation.hear(call))
            return None
        self._stream = call
        try:
            if conversation.finished:  # It was cancelled while the call was being made.
                return None
            if conversation.expects_bulk:
                conversation.prepare()
            while True:
                # Only the read is guarded: the user's own functions may raise RpcError too.
                try:
                    reply = next(call, None)
                except grpc.RpcError as error:
                    return error
                if reply is None:
                    return None
                event = conversation.hear(reply)
                if isinstance(event, Evaluate):
                    for message in conversation.answer(event):
                        outbox.put(message)
                elif event is not None:
                    yield event
        finally:
            call.cancel()
            outbox.put(None)

    def _call(self, conversation: Conversation, outbox: queue.SimpleQueue[bytes | None]) -> Any:
        """A stream of replies, or the only one."""
        opening, stubs, options = conversation.opening(), self._stubs, conversation.call_options
        if conversation.needs_upload:
            missing = stubs.find_missing(conversation.inventory(), **options())
            stubs.upload(conversation.uploads(missing), **options())
        if conversation.in_one_response:
            return stubs.solve_once(opening, **options())
        if conversation.callback is None:
            return stubs.streams[conversation.method](opening, **options())
        outbox.put(opening)
        return stubs.exchange(iter(outbox.get, None), **options())


def connect(address: str | None = None, **settings: Any) -> RemoteSolver:
    """A solver on the server at HOST:PORT. The settings are the fields of `Endpoint`:

    `token`, `tls`, `ca`, `cert`, `key`, `allow_plaintext_token`, `timeout` and `reconnect`.
    Nothing is sent until the first request.
    """
    return RemoteSolver(Endpoint(address or "", **settings))
