"""The asyncio client: `Solver`'s interface, with `await` and `async for`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self, cast

import grpc

from lsqfront.jobs import Job
from lsqfront.remote.conversation import Conversation, Session
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.remote.failures import explaining
from lsqfront.requests import ExplainRequest, Request, SweepRequest
from lsqfront.solution import Explanation, Solution
from lsqfront.solver import Calls, OnProgress, vouched
from lsqfront.sweep import SweepRecord
from lsqfront.tradeoff.front import Front
from lsqfront.wire.schema import Evaluate

__all__ = ["AsyncSolver", "AsyncSweep", "connect"]


class AsyncSolver(
    Calls[Coroutine[Any, Any, Solution], "AsyncSweep", Coroutine[Any, Any, Explanation]]
):
    """The tasks of one event loop may share it. Cancelling a task cancels its job."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._session = Session(endpoint)
        self._channel = endpoint.open(grpc.aio)
        self._stubs = Stubs(self._channel)

    async def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> AsyncGenerator[Solution, None]:
        """Yields a request's solutions as they are ready. Closing the generator cancels it."""
        conversation, packer = Conversation(self._session, request, progress), self._session.packer
        if not (conversation.is_small or request.problem in packer):
            await asyncio.to_thread(packer.packed, request.problem)  # It hashes the arrays.
        while not conversation.finished:
            async with aclosing(self._attempt(conversation)) as events:
                async for event in events:
                    if not isinstance(event, grpc.RpcError):
                        yield event
                    elif not conversation.finished:
                        await asyncio.sleep(conversation.recover(event))
                        break
                else:
                    return

    async def jobs(self) -> list[Job]:
        """As `RemoteSolver.jobs`."""
        with explaining(endpoint := self._session.endpoint):
            return list(await self._stubs.list_jobs(b"", **endpoint.call_options))

    async def cancel(self, job_id: str) -> None:
        """As `RemoteSolver.cancel`."""
        with explaining(endpoint := self._session.endpoint):
            await self._stubs.cancel_job(job_id, **endpoint.call_options)

    async def close(self) -> None:
        self._session.closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _answer(
        self, request: Callable[[], Request], progress: OnProgress | None
    ) -> Solution:
        return vouched(await _only(self.run(request(), progress)))

    async def _explanation(self, request: Callable[[], ExplainRequest]) -> Explanation:
        return cast(Explanation, await _only(self.run(request())))

    def _points(self, request: SweepRequest, progress: OnProgress | None) -> AsyncSweep:
        return AsyncSweep(request, partial(self.run, progress=progress))

    async def _attempt(self, conversation: Conversation) -> AsyncGenerator[Any, None]:
        """Yields one call's solutions, and last its error if it has one."""
        try:
            call = await self._call(conversation)
        except grpc.RpcError as error:
            yield error
            return
        if isinstance(call, bytes):
            yield conversation.hear(call)
            return
        try:
            if conversation.expects_bulk:
                await asyncio.to_thread(conversation.prepare)
            while isinstance(reply := await _read(call), bytes):
                event = conversation.hear(reply)
                if isinstance(event, Evaluate):
                    await _write(call, await asyncio.to_thread(conversation.answer, event))
                elif event is not None:
                    yield event
            if reply is not grpc.aio.EOF:
                yield reply
        finally:
            call.cancel()

    async def _call(self, conversation: Conversation) -> Any:
        """A stream of replies, or the only one."""
        opening, stubs, options = conversation.opening(), self._stubs, conversation.call_options
        if conversation.needs_upload:
            missing = await stubs.find_missing(conversation.inventory(), **options())
            await stubs.upload(conversation.uploads(missing), **options())
        if conversation.in_one_response:
            return await stubs.solve_once(opening, **options())
        if conversation.callback is None:
            return stubs.streams[conversation.method](opening, **options())
        call = stubs.exchange(**options())
        await _write(call, [opening])
        return call


class AsyncSweep:
    """Use `async for` to get each point as soon as it is ready; then `await front()`."""

    def __init__(
        self, request: SweepRequest, run: Callable[[Request], AsyncGenerator[Solution, None]]
    ) -> None:
        self.count = request.count
        """How many points will come, or None where the solver picks them."""
        self._run, self._points = run, run(request)
        self._record = SweepRecord(request)
        self._step: asyncio.Future[Solution | None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Solution:
        # The step is a task of its own, so that `cancel` can interrupt it from another task.
        self._step = asyncio.ensure_future(anext(self._points, None))
        try:
            point = await self._step
        except BaseException as failure:
            reader = cast(asyncio.Task[Any], asyncio.current_task())
            if not self._record.cancelled or reader.cancelling():
                self._record.failure = failure
                raise
            point = None
        if point is None:
            raise StopAsyncIteration
        self._record.add(point)
        return point

    async def cancel(self) -> None:
        """Stops the sweep. `front()` then holds the points that had arrived."""
        self._record.cancelled = True
        if self._step is not None and self._step.cancel():
            await asyncio.wait([self._step])
        await self._points.aclose()

    async def front(self) -> Front:
        """Waits for the points still to come, and returns them all, ordered by weight."""
        self._record.require_whole()
        if self._record.front is not None:
            return self._record.front
        async for _ in self:
            pass
        knee = None
        with suppress(ConnectionError):  # As in `Sweep.front`.
            if request := self._record.knee_request():
                knee = await _only(self._run(request))
        return self._record.finish(knee)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.cancel()


def connect(address: str | None = None, **settings: Any) -> AsyncSolver:
    """As `lsqfront.connect`. Call it inside the event loop that will use it."""
    return AsyncSolver(Endpoint(address or "", **settings))


async def _only(solutions: AsyncGenerator[Solution, None]) -> Solution:
    (solution,) = [solution async for solution in solutions]
    return solution


async def _read(call: Any) -> Any:
    """A reply, EOF or the call's error, which is kept apart from those of the user's functions."""
    try:
        return await call.read()
    except grpc.RpcError as error:
        return error


async def _write(call: Any, messages: Any) -> None:
    with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The next read reports it.
        for message in messages:
            await call.write(message)
