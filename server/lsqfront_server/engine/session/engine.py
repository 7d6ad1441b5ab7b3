"""Runs requests, and keeps what recent problems taught it within a memory budget."""

from __future__ import annotations

import gc
import itertools
import math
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
    ExplainRequest,
    Options,
    Request,
    SolveRequest,
    SweepRequest,
)
from lsqfront.solution import Explanation, Progress, Solution, Status, unsolved
from lsqfront_server import machine
from lsqfront_server.engine.backend.memory import Room, as_memory_error, lacked_bytes, usual_bytes
from lsqfront_server.engine.backend.monitor import TIME, Monitor
from lsqfront_server.engine.planning.sorted_series import sorted_series
from lsqfront_server.engine.session.cache import SessionCache
from lsqfront_server.engine.session.explain import explain
from lsqfront_server.engine.session.job import Job, Session
from lsqfront_server.engine.sweep.ordering import visiting_order
from lsqfront_server.shortage import NoRoomError, shortage_message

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
        self._cache = SessionCache(default_cache if cache_bytes is None else cache_bytes)

    def run(
        self,
        request: Request,
        progress: Callable[[Progress], None] | None = None,
        spent: float = 0.0,
        tenant: str = "",
    ) -> Generator[Solution, None, None]:
        """Yields each solution when it is ready. `spent` seconds of `time_limit` are gone.

        A `tenant`'s requests reuse only what its own have left in the cache.

        A failed allocation may leave anything half built, so the work then starts again from the
        problem, for the points that are left, in a way that needs less.
        """
        series = sorted_series(request.problem)
        if series and (reduced := series.request(request)):
            with closing(self.run(reduced, progress, spent, tenant)) as solutions:
                yield from map(series.restored, solutions)
            return
        began, report = time.monotonic() - spent, progress or (lambda _: None)
        problem = request.problem
        session = self._cache.own(problem, tenant)
        similar = None if session else self._cache.similar(problem, tenant)
        symbolic = {} if session or similar else self._cache.symbolic(problem.size, tenant)
        if not (session or similar) and problem.size >= TRIMS_CACHE_FROM:
            self._cache.trim(self._cache.max_bytes // 16)
        room = session.room if session else similar.room if similar else Room(self._memory_bytes)
        sent: list[Mapping[str, float]] = []
        for attempt in itertools.count():
            detail, has_run_out = "", False
            try:
                if similar is not None:
                    session = similar.with_data(problem)
                session, similar = session or Session(problem, room), None
                while symbolic and session.linear:  # Emptied, so that a retry holds none of it.
                    session.linear.model.symbolic.setdefault(*symbolic.popitem())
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
                if stopped := session or similar:  # Perhaps between any two statements.
                    self._cache.drop(stopped)
                session = None
                raise
            except MemoryError as shortage:
                room, has_run_out = replace(room, lacked=lacked_bytes(shortage, room.limit)), True
                has_shared, session = bool(session and session.longest_solve), None
            finally:
                if session is not None:
                    self._keep(problem, session, tenant)
            request, sent, session, similar = _without(request, sent), [], None, None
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

    def explain(self, request: ExplainRequest, tenant: str = "") -> Explanation:
        series = sorted_series(request.problem)
        if series and isinstance(reduced := series.request(request), ExplainRequest):
            request = reduced
        session = self._cache.own(request.problem, tenant)
        return explain(session or Session(request.problem, Room(self._memory_bytes)), request)

    def clear(self) -> None:
        self._cache.clear()

    def warm_up(self) -> None:
        """Loads the compiled kernels, compiling them on the first run after an install."""
        from lsqfront_server.engine.session.warm_up import samples, solve_sample

        for request in samples():
            solve_sample(request)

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

    def _keep(self, problem: AnyProblem, session: Session, tenant: str) -> None:
        is_hampered = session.room.exhausted or session.room.keeps_little
        if session.linear is not None and not is_hampered:
            self._cache.keep(problem, session, tenant)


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
        yield unsolved(request.problem.default_weights, request.weights, (), message)
        return
    swept = request.terms if isinstance(request, SweepRequest) else (request.term,)
    points = [[1.0]]
    if isinstance(request, SweepRequest) and request.count is not None:
        points = request.pending_points().tolist()
    elif isinstance(request, SweepRequest):
        points = [[_unsent_weight(request)]]
    for point in points:
        weights = {**request.fixed, **dict(zip(swept, point, strict=True))}
        yield unsolved(request.problem.default_weights, weights, swept, message)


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
