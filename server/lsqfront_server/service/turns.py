"""A bounded, fair queue for workers.

Tokens take turns, and within a token so do connections. One express slot takes only small
jobs, so they never wait behind large ones.
"""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from lsqfront_server.service import metrics
from lsqfront_server.service.errors import busy

RETRY_SECONDS = {True: 0.05, False: 0.25}
"""The hint for a small and for a large job that finds the queue full."""


class Lane(NamedTuple):
    """Jobs that are served in their order of arrival."""

    tenant: str
    connection: str
    small: bool


class Turns:
    """`length` bounds the waiting jobs of each token, small and large ones apart."""

    def __init__(self, slots: int, length: int) -> None:
        self._slots, self._length = slots, length
        self._free = {False: slots, True: 1}  # By whether the slot is the express one.
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._waiting: dict[str, dict[Lane, deque[asyncio.Future[bool]]]] = {}
        self._counts: Counter[bool] = Counter()
        metrics.JOBS_WAITING.set_function(self._counts.total)
        metrics.JOBS_RUNNING.set_function(lambda: self._slots + 1 - sum(self._free.values()))

    @property
    def idle(self) -> int:
        """Free slots, without the express one."""
        return max(self._free[False], 0)

    def resize(self, slots: int) -> None:
        """Slots that are taken away while in use leave a debt, which releases pay off first."""
        added, self._slots = slots - self._slots, slots
        self._free[False] += min(added, 0)
        for _ in range(added):
            self._release(False)

    @contextmanager
    def admitted(self, lane: Lane) -> Iterator[None]:
        """Counts a call against the bound for as long as it lasts, paused or not."""
        key = lane.tenant, lane.small
        if self._calls[key] >= self._slots + lane.small + self._length:
            raise busy("The server's queue is full.", RETRY_SECONDS[lane.small])
        self._calls[key] += 1
        try:
            yield
        finally:
            self._calls[key] -= 1

    @asynccontextmanager
    async def turn(self, lane: Lane) -> AsyncIterator[bool]:
        """Holds a slot, and says whether it is the express one."""
        express = lane.small and self._free[True] > 0
        if self._free[express] > 0:
            self._free[express] -= 1
        else:
            express = await self._wait(lane)
        try:
            yield express
        finally:
            self._release(express)

    def wanted(self, express: bool) -> bool:
        """Whether a waiting job has no hope but a slot of this kind."""
        return self._counts[express] > 0

    async def _wait(self, lane: Lane) -> bool:
        granted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(lane.tenant, {}).setdefault(lane, deque()).append(granted)
        self._counts[lane.small] += 1
        try:
            return await asyncio.shield(granted)
        except asyncio.CancelledError:
            if granted.done():
                self._release(granted.result())
            else:
                self._leave(lane, granted)
            raise

    def _release(self, express: bool) -> None:
        lanes = (lane for tenant in self._waiting.values() for lane in tenant)
        lane = next((lane for lane in lanes if lane.small or not express), None)
        if lane is None or self._free[express] < 0:
            self._free[express] += 1
            return
        # Dicts keep their order, so this sends the token and the lane to the back.
        tenant = self._waiting[lane.tenant] = self._waiting.pop(lane.tenant)
        tenant[lane] = tenant.pop(lane)
        granted = tenant[lane][0]
        self._leave(lane, granted)
        granted.set_result(express)

    def _leave(self, lane: Lane, granted: asyncio.Future[bool]) -> None:
        self._counts[lane.small] -= 1
        tenant = self._waiting[lane.tenant]
        tenant[lane].remove(granted)
        if not tenant[lane]:
            del tenant[lane]
        if not tenant:
            del self._waiting[lane.tenant]
