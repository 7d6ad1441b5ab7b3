"""Runs requests, and keeps what recent problems taught it within a memory budget."""

from __future__ import annotations

import gc
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

from lsqfront.errors import ProblemError
from lsqfront.requests import (
    AnyProblem,
    ChooseRequest,
    Options,
    Request,
    SolveRequest,
    SweepRequest,
)
from lsqfront.solution import Progress, Solution, Status
from lsqfront_server import machine
from lsqfront_server.engine.backend.memory import Room, as_memory_error, lacked_bytes, usual_bytes
from lsqfront_server.engine.backend.monitor import TIME, Monitor
from lsqfront_server.engine.linear.session import LinearSession
from lsqfront_server.engine.planning.sorted_series import sorted_series
from lsqfront_server.engine.session.job import Job, Session, unsolved
from lsqfront_server.engine.sweep.ordering import visiting_order
from lsqfront_server.shortage import NoRoomError, shortage_message

MAX_CACHED_PROBLEMS = 32
TRIMS_CACHE_FROM = 500_000
"""A new problem with this many unknowns first clears most of the cache, so peaks do not add up."""
STRETCH = 4
"""How many times too high a method's plan may be."""
SEARCH_SECONDS = 10.0
"""After this long, and two methods that ran out of memory, no third is tried."""
MANY_POINTS = 4
"""From this many points on, work that all weights share is worth doing first."""


class Host(Protocol):
    """A process that enforces the limit on memory, so that allocations beyond it fail."""

    setting: str
    """What its user calls the limit."""

    def make_room(self) -> bool:
        """Frees the caches, and says whether that left more room than the job has had."""


class Engine:
    """`memory_bytes` bounds one job's factors and bases; `cache_bytes`, those kept afterwards."""

    def __init__(
        self,
        memory_bytes: int | None = None,
        cache_bytes: int | None = None,
        host: Host | None = None,
    ) -> None:
        self._memory_bytes, self._host = memory_bytes or _machine_bytes() // 2, host
        default_cache = min(2 << 30, self._memory_bytes // 2)
        self._cache_bytes = default_cache if cache_bytes is None else cache_bytes
        self._cache: dict[AnyProblem, tuple[Session, int]] = {}
        self._lock, self._process = threading.Lock(), os.getpid()

    def run(
        self,
        request: Request,
        progress: Callable[[Progress], None] | None = None,
        spent: float = 0.0,
    ) -> Generator[Solution, None, None]:
        """Yields each solution when it is ready. `spent` seconds of `time_limit` are gone.

        A failed allocation may leave anything half built, so the work then starts again from the
        problem, for the points that are left, in a way that needs less.
        """
        series = sorted_series(request.problem)
        if series and (reduced := series.request(request)):
            with closing(self.run(reduced, progress, spent)) as solutions:
                yield from map(series.restored, solutions)
            return
        began, report = time.monotonic() - spent, progress or (lambda _: None)
        self._settle_after_fork()
        with self._lock:
            session = self._cache.get(request.problem, (None, 0))[0]
            if session is None and request.problem.size >= TRIMS_CACHE_FROM:
                self._trim(self._cache_bytes // 16)
        room = session.room if session else Room(self._memory_bytes)
        sent: list[Mapping[str, float]] = []
        for attempt in itertools.count():
            detail, has_run_out = "", False
            try:
                session = session or Session(request.problem, room)
                for solution in _within(room, _solutions(session, request, report, began)):
                    if room.is_short and _is_failure(solution, request.options):
                        if self._may_stretch(room):
                            break
                        message = self._shortage(request, room, solution.message)
                        solution = replace(solution, status=Status.LIMIT, message=message)
                    yield solution
                    sent.append(solution.weights)
                else:
                    return
            except NoRoomError as refusal:
                if self._host is None and refusal.vectors > _machine_bytes():
                    raise ProblemError(f"{refusal} That is beyond this machine's memory.") from None
                room, detail = replace(room, wanted=refusal.needed or room.wanted), str(refusal)
            except KeyboardInterrupt:
                session = None  # It may have been stopped between any two statements.
                with self._lock:
                    self._cache.pop(request.problem, None)
                raise
            except MemoryError as shortage:
                room, has_run_out = replace(room, lacked=lacked_bytes(shortage, room.limit)), True
                has_shared, session = bool(session and session.longest_solve), None
            finally:
                if session is not None:
                    self._keep(session)
            request, sent, session = _without(request, sent), [], None
            has_freed = self._free_caches() if has_run_out or self._may_stretch(room) else False
            # Caches give way first, then what the points share, then the method that ran out.
            culprit, room.culprit = room.culprit, None
            if has_run_out and has_freed and not attempt:
                continue
            if has_run_out and has_shared and not room.keeps_little:
                room.keeps_little = True
            elif culprit and room.exhausted and time.monotonic() - began > spent + SEARCH_SECONDS:
                break
            elif culprit and culprit not in room.exhausted:
                room.exhausted |= {culprit}
            elif self._may_stretch(room):
                room = replace(room, limit=STRETCH * room.limit, wanted=0.0, keeps_little=True)
            else:
                break
        yield from _unsolved(request, self._shortage(request, room, detail))

    def clear(self) -> None:
        self._settle_after_fork()
        with self._lock:
            self._cache.clear()

    def warm_up(self) -> None:
        """Loads the compiled kernels, compiling them on the first run after an install."""
        from lsqfront_server.engine.session.warm_up import samples, solve_sample

        for request in samples():
            solve_sample(request)

    def _settle_after_fork(self) -> None:
        """Forgets the problems that the parent's other threads had in hand."""
        if self._process != os.getpid():
            self._lock, self._process = threading.Lock(), os.getpid()
            for problem, (session, _) in list(self._cache.items()):
                if session.lock.acquire(blocking=False):
                    session.lock.release()
                else:
                    del self._cache[problem]

    def _free_caches(self) -> bool:
        """Says whether that left more room than the job has had."""
        if self._host is not None:
            return self._host.make_room()
        had_any = bool(self._cache)
        self.clear()
        gc.collect()
        return had_any

    def _may_stretch(self, room: Room) -> bool:
        """Plans are cautious, so where the limit is enforced a near miss is tried after all."""
        is_near = 0 < room.wanted <= STRETCH * room.limit
        return is_near and self._host is not None and room.limit == self._memory_bytes

    def _shortage(self, request: Request, room: Room, detail: str) -> str:
        needed = max(room.lacked or room.wanted, usual_bytes(request.problem))
        setting = self._host.setting if self._host else "memory_bytes"
        return shortage_message(needed, self._memory_bytes, setting, detail)

    def _keep(self, session: Session) -> None:
        is_hampered = session.room.exhausted or session.room.keeps_little
        if is_hampered or not isinstance(session.solver, LinearSession):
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


_machine_bytes = cache(machine.memory_bytes)


def _is_failure(solution: Solution, options: Options) -> bool:
    """Whether it is unsolved, by no fault of the problem or of the request's own limits."""
    is_spent = solution.iterations >= (options.max_iterations or math.inf)
    is_unsolved = solution.status in (Status.INACCURATE, Status.LIMIT)
    return is_unsolved and not is_spent and TIME not in solution.message


def _within(room: Room, solutions: Iterator[Solution]) -> Iterator[Solution]:
    """The caller's own code, between the points, runs outside the room."""
    while True:
        with room.entered(), as_memory_error():
            solution = next(solutions, None)
        if solution is None:
            return
        yield solution


def _solutions(
    session: Session, request: Request, report: Callable[[Progress], None], began: float
) -> Iterator[Solution]:
    job_with = partial(Job, session, options=request.options, progress=report, began=began)
    if isinstance(request, SolveRequest):
        yield job_with(request.weights).solve()
    elif isinstance(request, ChooseRequest):
        from lsqfront_server.engine.session.choice.choosing import choose

        yield choose(job_with(request.fixed, swept=(request.term,), many=True), request)
    else:
        many = (request.count or MANY_POINTS) >= MANY_POINTS
        yield from _sweep(job_with(request.fixed, swept=request.terms, many=many), request)


def _without(request: Request, sent: list[Mapping[str, float]]) -> Request:
    """The rest of a sweep, after the points with these weights."""
    if not (sent and isinstance(request, SweepRequest)):
        return request
    points = [tuple(weights[term] for term in request.terms) for weights in sent]
    return replace(request, delivered=[*request.delivered_points().elements(), *points])


def _unsolved(request: Request, message: str) -> Iterator[Solution]:
    """Each point that is left. Where the solver was to pick the weights, one stands for all."""
    if isinstance(request, SolveRequest):
        yield unsolved(request.problem, request.weights, (), message)
        return
    swept = request.terms if isinstance(request, SweepRequest) else (request.term,)
    points = [[1.0]]
    if isinstance(request, SweepRequest) and request.count is not None:
        points = request.pending_points().tolist()
    elif isinstance(request, SweepRequest):
        points = [[_unsent_weight(request)]]
    for point in points:
        weights = {**request.fixed, **dict(zip(swept, point, strict=True))}
        yield unsolved(request.problem, weights, swept, message)


def _unsent_weight(request: SweepRequest) -> float:
    """Stands for the rest of a sweep whose weights the solver picks."""
    return min((w / 10 for (w,) in request.delivered_points() if 0 < w < math.inf), default=1.0)


def _sweep(job: Job, request: SweepRequest) -> Iterator[Solution]:
    if request.count is None:
        from lsqfront_server.engine.session.choice.spacing import automatic_points

        delivered = request.delivered_points()
        for point in automatic_points(job, request.solutions):
            if (point.exchange_rate,) not in delivered:
                yield point
            elif not point.status.ok and job.monitor().is_out_of_time:
                yield job.unsolved([_unsent_weight(request)])  # Or it would pass for complete.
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
