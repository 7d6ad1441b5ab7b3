"""A bounded, fair queue for workers.

A free slot goes to the token that holds fewest. Among equals it goes round-robin, by token and
then by connection. One express slot takes only small jobs, so they never wait behind large ones.
`preemption` takes slots back.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from lsqfront_server.service import metrics
from lsqfront_server.service.errors import busy

RETRY_SECONDS = {True: 0.05, False: 0.25}
"""The hint for a small and for a large job that finds the queue full."""
EXPRESS_SECONDS = 0.05
"""A job that takes longer is not small."""
OVERRUN_PENALTY = 100
"""A token that delays others on the express slot is barred from it for this multiple of its
overrun, so that overruns fill at most a hundredth of the time."""
PENALTY_FORGIVEN_SECONDS = 20.0
"""Lets pass the overruns of a job that only had to load a module."""
LINGER_SECONDS = 1.0
"""A token is still active this long after a job, since a program sends one after another."""


class Flow(NamedTuple):
    """Jobs that are served in their order of arrival."""

    tenant: str
    connection: str
    small: bool


class Waiter(NamedTuple):
    flow: Flow
    since: float
    lost: float
    """The most seconds of work that this job has lost to a preemption."""
    backoff_until: float
    granted: asyncio.Future[bool]


class FairQueue:
    """`length` bounds the waiting jobs of each token, small and large ones apart."""

    def __init__(self, slots: int, length: int) -> None:
        self._slots, self._length = slots, length
        self._held: Counter[str] = Counter()
        self._is_express_held = False
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._waiting: dict[str, dict[Flow, deque[Waiter]]] = {}
        self._count = 0
        self._barred_until: dict[str, float] = {}
        self._capped: dict[str, tuple[int, float]] = {}
        # By kind of slot: when a token that is neither barred nor capped last needed one.
        self._last_needed = {True: -math.inf, False: -math.inf}
        metrics.JOBS_WAITING.set_function(lambda: self._count)
        metrics.JOBS_RUNNING.set_function(
            lambda: sum([*self._held.values(), self._is_express_held])
        )

    @property
    def idle(self) -> int:
        """Free slots, without the express one."""
        return max(self._slots - self._held.total(), 0)

    def held(self, tenant: str) -> int:
        return self._held[tenant]

    def resize(self, slots: int) -> None:
        self._slots = slots
        self.grant()

    @contextmanager
    def admitted(self, flow: Flow) -> Iterator[None]:
        """Counts a call against the bound for as long as it lasts, paused or not."""
        key = flow.tenant, flow.small
        if self._calls[key] >= self._slots + flow.small + self._length:
            raise busy("The server's queue is full.", RETRY_SECONDS[flow.small])
        self._calls[key] += 1
        try:
            yield
        finally:
            self._calls[key] -= 1

    @asynccontextmanager
    async def slot(
        self, flow: Flow, lost: float = 0.0, backoff_until: float = 0.0
    ) -> AsyncIterator[bool]:
        """Holds a slot, and says whether it is the express one."""
        granted = asyncio.get_running_loop().create_future()
        express = await self._wait(Waiter(flow, time.monotonic(), lost, backoff_until, granted))
        try:
            yield express
        finally:
            self._release(flow.tenant, express)

    def wanting(self, express: bool) -> set[str]:
        """The tokens with a waiting job that has no hope but a slot of this kind."""
        return {tenant for tenant in self._waiting if self._flows(tenant, express, only=True)}

    def claims(self) -> dict[str, list[Waiter]]:
        """For each token, the oldest of its jobs that need an ordinary slot and may have one."""
        claims = {}
        for tenant, queues in self._waiting.items():
            waiters = [w for flow in self._flows(tenant, False, only=True) for w in queues[flow]]
            if waiters:
                claims[tenant] = sorted(waiters, key=lambda waiter: waiter.since)[: self._slots]
        return claims

    def cap(self, tenant: str, slots: int, seconds: float) -> None:
        """Keeps a preempted token from the last free slot, which another needs for its next job."""
        self._capped[tenant] = slots, time.monotonic() + seconds
        self._last_needed[False] = time.monotonic()

    def charge_express(self, tenant: str, seconds: float) -> None:
        """Notes the time of a job on the express slot, as it ends."""
        overrun = seconds - EXPRESS_SECONDS
        if overrun > 0 and self.wanting(express=True) - {tenant}:
            forgiven = time.monotonic() - PENALTY_FORGIVEN_SECONDS
            since = max(self._barred_until.get(tenant, forgiven), forgiven)
            self._barred_until[tenant] = since + OVERRUN_PENALTY * overrun
            self._last_needed[True] = time.monotonic()

    def grant(self) -> None:
        """Gives out the free slots. Call it as time passes too, since bars and caps expire."""
        while self._count and not self._is_express_held and self._grant_one(express=True):
            pass
        while self._count and self.idle and self._grant_one(express=False):
            pass

    async def _wait(self, waiter: Waiter) -> bool:
        flow = waiter.flow
        self._waiting.setdefault(flow.tenant, {}).setdefault(flow, deque()).append(waiter)
        self._count += 1
        self.grant()
        try:
            return await asyncio.shield(waiter.granted)
        except asyncio.CancelledError:
            if waiter.granted.done():
                self._release(flow.tenant, waiter.granted.result())
            else:
                self._leave(waiter)
            raise

    def _grant_one(self, express: bool) -> bool:
        tenants = (
            list(self._waiting) if express else sorted(self._waiting, key=self._held.__getitem__)
        )
        flow = next((flow for tenant in tenants for flow in self._flows(tenant, express)), None)
        if flow is None:
            return False
        # Dicts keep their order, so this sends the token and the flow to the back.
        queues = self._waiting[flow.tenant] = self._waiting.pop(flow.tenant)
        queues[flow] = queues.pop(flow)
        waiter = queues[flow][0]
        self._leave(waiter)
        if express:
            self._is_express_held = True
        else:
            self._held[flow.tenant] += 1
        waiter.granted.set_result(express)
        return True

    def _flows(self, tenant: str, express: bool, only: bool = False) -> list[Flow]:
        """The token's flows that may have this kind of slot now; `only` that kind, if asked."""
        if self._is_kept_from(tenant, express):
            return []
        queues = self._waiting[tenant]
        if express or (only and not self._is_kept_from(tenant, express=True)):
            flows = [flow for flow in queues if flow.small == express]
        else:
            flows = list(queues)
        if not express and self._is_in_demand(express):
            return [flow for flow in flows if queues[flow][0].backoff_until < time.monotonic()]
        return flows

    def _is_kept_from(self, tenant: str, express: bool) -> bool:
        return self._is_limited(tenant, express) and self._is_in_demand(express)

    def _is_in_demand(self, express: bool) -> bool:
        is_scarce = express or self.idle <= 1
        return is_scarce and time.monotonic() < self._last_needed[express] + LINGER_SECONDS

    def _is_limited(self, tenant: str, express: bool) -> bool:
        if express:
            return time.monotonic() < self._barred_until.get(tenant, -math.inf)
        slots, until = self._capped.get(tenant, (0, -math.inf))
        return time.monotonic() < until and self._held[tenant] >= slots

    def _release(self, tenant: str, express: bool) -> None:
        if not self._is_limited(tenant, express):
            self._last_needed[express] = time.monotonic()
        if express:
            self._is_express_held = False
        else:
            self._held[tenant] -= 1
        self.grant()

    def _leave(self, waiter: Waiter) -> None:
        self._count -= 1
        flow = waiter.flow
        queues = self._waiting[flow.tenant]
        queues[flow].remove(waiter)
        if not queues[flow]:
            del queues[flow]
        if not queues:
            del self._waiting[flow.tenant]
