"""The asyncio client: `Solver`'s interface, with `await` and `async for`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self, cast

import grpc

from lsqfront.remote.conversation import Conversation, Session
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.requests import (
    AnyProblem,
    ChooseRequest,
    Options,
    Request,
    SolveRequest,
    SweepRequest,
    sweep_axes,
)
from lsqfront.rules import Rule
from lsqfront.solution import Solution
from lsqfront.solver import OnProgress, vouched
from lsqfront.sweep import SweepRecord
from lsqfront.tradeoff.front import Front
from lsqfront.wire.schema import Evaluate

__all__ = ["AsyncSolver", "AsyncSweep", "connect"]


class AsyncSolver:
    """The tasks of one event loop may share it. Cancelling a task cancels its job."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._session = Session(endpoint)
        self._channel = endpoint.open(grpc.aio)
        self._stubs = Stubs(self._channel)

    async def solve(
        self,
        problem: AnyProblem,
        weights: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Solution:
        """As `Solver.solve`."""
        request = SolveRequest(problem, {} if weights is None else weights, Options(**options))
        return vouched(await _only(self.run(request, progress)))

    def sweep(
        self,
        problem: AnyProblem,
        term: str | Mapping[str, Any],
        weights: Any = None,
        fixed: Mapping[str, float] | None = None,
        solutions: bool = True,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> AsyncSweep:
        """As `Solver.sweep`."""
        axes = sweep_axes(term, weights)
        request = SweepRequest(problem, axes, fixed or {}, Options(**options), solutions)
        return AsyncSweep(request, lambda asked: self.run(asked, progress))

    async def choose(
        self,
        problem: AnyProblem,
        term: str,
        rule: Rule,
        fixed: Mapping[str, float] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Solution:
        """As `Solver.choose`."""
        request = ChooseRequest(problem, term, rule, fixed or {}, Options(**options))
        return vouched(await _only(self.run(request, progress)))

    async def run(
        self, request: Request, progress: OnProgress | None = None
    ) -> AsyncGenerator[Solution, None]:
        """Yields a request's solutions as they are ready. Closing the generator cancels it."""
        conversation = Conversation(self._session, request, progress)
        if not (conversation.is_small or self._session.has_packed(request.problem)):
            await asyncio.to_thread(self._session.packed, request.problem)  # It hashes the arrays.
        while not conversation.finished:
            async with aclosing(self._attempt(conversation)) as events:
                async for event in events:
                    if isinstance(event, Solution):
                        yield event
                    elif not conversation.finished:
                        await asyncio.sleep(conversation.recover(event))
                        break
                else:
                    return

    async def close(self) -> None:
        self._session.closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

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
        self._cancelled = False
        self._failure: BaseException | None = None
        self._front: Front | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Solution:
        # The step is a task of its own, so that `cancel` can interrupt it from another task.
        self._step = asyncio.ensure_future(anext(self._points, None))
        try:
            point = await self._step
        except BaseException as failure:
            if not self._cancelled or cast(asyncio.Task[Any], asyncio.current_task()).cancelling():
                self._failure = failure
                raise
            point = None
        if point is None:
            raise StopAsyncIteration
        self._record.add(point)
        return point

    async def cancel(self) -> None:
        """Stops the sweep. `front()` then holds the points that had arrived."""
        self._cancelled = True
        if self._step is not None and self._step.cancel():
            await asyncio.wait([self._step])
        await self._points.aclose()

    async def front(self) -> Front:
        """Waits for the points still to come, and returns them all, ordered by weight."""
        if self._failure is not None and not self._cancelled:
            raise RuntimeError("The sweep was cut short; cancel() accepts that.") from self._failure
        if self._front is None:
            async for _ in self:
                pass
            knee = None
            with suppress(ConnectionError):  # As in `Sweep.front`.
                if request := self._record.knee_request():
                    knee = await _only(self._run(request))
            self._front = self._record.front(knee)
        return self._front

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
