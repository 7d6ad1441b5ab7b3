"""Runs requests, and keeps what recent problems taught it within a memory budget."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial

import psutil

from lsqfront.requests import AnyProblem, ChooseRequest, Request, SolveRequest, SweepRequest
from lsqfront.solution import Progress, Solution
from lsqfront_server.engine.linear import LinearSession
from lsqfront_server.engine.monitor import Monitor
from lsqfront_server.engine.ordering import visiting_order
from lsqfront_server.engine.session import Job, Session

MAX_CACHED_PROBLEMS = 32
TRIMS_CACHE_FROM = 500_000
"""A new problem with this many unknowns first clears most of the cache, so peaks do not add up."""
MANY_POINTS = 4
"""From this many points on, work that all weights share is worth doing first."""


class Engine:
    """`memory_bytes` bounds one job's factors and bases; `cache_bytes`, those kept afterwards."""

    def __init__(self, memory_bytes: int | None = None, cache_bytes: int | None = None) -> None:
        self._memory_bytes = memory_bytes or psutil.virtual_memory().total // 2
        default_cache = min(2 << 30, self._memory_bytes // 2)
        self._cache_bytes = default_cache if cache_bytes is None else cache_bytes
        self._cache: dict[AnyProblem, tuple[Session, int]] = {}
        self._lock = threading.Lock()

    def run(
        self,
        request: Request,
        progress: Callable[[Progress], None] | None = None,
        spent: float = 0.0,
    ) -> Generator[Solution, None, None]:
        """Yields each solution when it is ready. `spent` seconds of `time_limit` are gone."""
        began = time.monotonic() - spent
        with self._lock:
            session, _ = self._cache.get(request.problem, (None, 0))
            if session is None and request.problem.size >= TRIMS_CACHE_FROM:
                self._trim(self._cache_bytes // 16)
        session = session or Session(request.problem, self._memory_bytes)
        report = progress or (lambda _: None)
        job_with = partial(Job, session, options=request.options, progress=report, began=began)
        try:
            if isinstance(request, SolveRequest):
                yield job_with(request.weights).solve()
            elif isinstance(request, ChooseRequest):
                from lsqfront_server.engine.tradeoff.choosing import choose

                yield choose(job_with(request.fixed, swept=(request.term,), many=True), request)
            else:
                many = (request.count or MANY_POINTS) >= MANY_POINTS
                yield from _sweep(job_with(request.fixed, swept=request.terms, many=many), request)
        finally:
            self._keep(session)

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def warm_up(self) -> None:
        """Loads the compiled kernels, compiling them on the first run after an install."""
        from lsqfront_server.engine.warm_up import samples

        for request in samples():
            for _ in Engine().run(request):
                pass

    def _keep(self, session: Session) -> None:
        if not isinstance(session.solver, LinearSession):
            return
        with session.lock:
            size = session.solver.nbytes
        with self._lock:
            cache = self._cache
            cache.pop(session.problem, None)
            if size <= self._cache_bytes:
                cache[session.problem] = session, size
            self._trim(self._cache_bytes)

    def _trim(self, budget: int) -> None:
        """Forgets the problems used longest ago."""
        cache = self._cache
        while len(cache) > MAX_CACHED_PROBLEMS or sum(size for _, size in cache.values()) > budget:
            del cache[next(iter(cache))]


def _sweep(job: Job, request: SweepRequest) -> Iterator[Solution]:
    if request.count is None:
        from lsqfront_server.engine.tradeoff.spacing import automatic_points

        delivered = request.delivered_points()
        for point in automatic_points(job, request.solutions):
            if (point.exchange_rate,) not in delivered:
                yield point
        return
    points = request.pending_points()
    if job.linear is None:
        # Each minimum starts the next, from the heaviest and so the smoothest one down.
        ordered = sorted(points.tolist(), reverse=True)
    else:
        with job.session.lock, Monitor(job.deadline).watching():
            sharing = job.linear.sharing(job.options, job.many)
        ordered = visiting_order(points, sharing).tolist()
    for weights in ordered:
        is_late = job.monitor().is_out_of_time
        yield job.unsolved(weights) if is_late else job.solve(weights, request.solutions)
