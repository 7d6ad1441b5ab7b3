"""Takes workers back from jobs: for time, for fairness, and from readers that have stalled.

A job that loses its worker queues again for what is left. A sweep loses at most the point in
hand. Any other job starts over, so it is stopped only for another token's share.
"""

from __future__ import annotations

import time
from collections.abc import Collection

import structlog

from lsqfront_server.service import metrics
from lsqfront_server.service.fair_queue import EXPRESS_SECONDS, FairQueue, Waiter
from lsqfront_server.service.jobs import Kind
from lsqfront_server.service.relay import Attempt, Run
from lsqfront_server.service.supervisor import CANCEL_SECONDS

STALL_SECONDS = 0.5
TIME_SLICE_SECONDS = 10.0
"""How long a job keeps a worker that is wanted, where its token holds no more than its share."""
GRACE_SECONDS = 1.0
"""How long a token waits for its share, in case a job that is in the way ends by itself."""
TIME_SLICE_GROWTH = 4
"""A job that has lost work gets a time slice this many times as long, so that every job ends."""
UNWANTED_EXPRESS_SECONDS = 0.5
"""A job leaves the express worker after this long even if no other is waiting for it."""
EXPRESS_PATIENCE_SECONDS = 1.0
"""About what a new express worker takes to start, so killing it sooner gains nothing."""
OVERTIME_SECONDS, OVERTIME_SHARE = 2.0, 0.01
"""Past its time limit a job has this long to hand in its best x, before it is stopped."""

log = structlog.get_logger()


class Preemptor:
    def __init__(self, queue: FairQueue, max_seconds: float) -> None:
        self._queue = queue
        self.last_second = max_seconds * (1 + OVERTIME_SHARE) + OVERTIME_SECONDS
        """Of a job's time on workers."""

    def check(self, attempts: Collection[Attempt]) -> None:
        self._queue.grant()
        now, is_wanted = time.monotonic(), bool(self._queue.wanting(express=False))
        for attempt in attempts:
            if attempt.run.worked > self.last_second:
                attempt.interrupt(CANCEL_SECONDS)
            elif attempt.express:
                self._keep_express_quick(attempt, attempts, now)
            else:
                if now - attempt.began > UNWANTED_EXPRESS_SECONDS:
                    _mark_large(attempt.run)
                if is_wanted and _has_used_time_slice(attempt, now):
                    attempt.pause()
        if is_wanted:
            self._restore_shares([attempt for attempt in attempts if not attempt.express], now)

    def _keep_express_quick(
        self, attempt: Attempt, others: Collection[Attempt], now: float
    ) -> None:
        run, age = attempt.run, now - attempt.began
        if age < EXPRESS_SECONDS or attempt.stopping:
            return
        tenant, waiting = run.flow.tenant, self._queue.wanting(express=True)
        if age < UNWANTED_EXPRESS_SECONDS:
            # Its own token would gain little, if this job then waited behind a long one.
            must_leave = bool(waiting if self._queue.idle else waiting - {tenant})
        else:
            # A client's function may have sent this job, and holds its worker until this one ends.
            may_be_nested = any(
                a.run.validated.replies and a.run.flow.tenant == tenant for a in others
            )
            must_leave = bool(waiting or self._queue.idle or not may_be_nested)
        if must_leave:
            _mark_large(run)
            attempt.interrupt(max(EXPRESS_PATIENCE_SECONDS + EXPRESS_SECONDS - age, CANCEL_SECONDS))

    def _restore_shares(self, attempts: list[Attempt], now: float) -> None:
        """Max-min fairness: the token with fewest workers takes from the one with most."""
        held: dict[str, list[Attempt]] = {}
        for attempt in sorted(attempts, key=lambda a: (a.stopping is Kind.CANCEL, a.began)):
            held.setdefault(attempt.run.flow.tenant, []).append(attempt)
        claims = self._queue.claims()
        owned = {tenant: self._queue.held(tenant) for tenant in claims}
        while claims := {tenant: waiters for tenant, waiters in claims.items() if waiters}:
            poorest = min(claims, key=lambda tenant: (owned[tenant], claims[tenant][0].since))
            waiter, richest = claims[poorest].pop(0), max(held.values(), key=len, default=[])
            if len(richest) >= owned[poorest] + 2:
                self._preempt(richest.pop(), waiter, len(richest), now)
            elif not owned[poorest] and (overdue := _overdue(held, waiter, now)):
                held[overdue.run.flow.tenant].clear()
                self._preempt(overdue, waiter, 0, now)
            else:
                claims[poorest].clear()
            owned[poorest] += 1

    def _preempt(self, attempt: Attempt, waiter: Waiter, kept: int, now: float) -> None:
        """The attempt's token keeps so many workers."""
        run = attempt.run
        if run.validated.is_pausable:
            attempt.pause()
        if now - waiter.since > GRACE_SECONDS and attempt.stopping is not Kind.CANCEL:
            run.lost = max(run.lost, now - attempt.last_solved)
            self._queue.cap(run.flow.tenant, kept, TIME_SLICE_SECONDS)
            if not kept:
                run.backoff_until = 2 * now - _time_slice_began(attempt)
                # A flow of its own, or its connection's other jobs would wait behind it.
                run.flow = run.flow._replace(connection=run.validated.job.id)
            metrics.PREEMPTIONS.inc()
            log.info("job preempted", job=run.validated.job.id, for_tenant=waiter.flow.tenant)
            attempt.interrupt(CANCEL_SECONDS)


def _mark_large(run: Run) -> None:
    if run.flow.small:
        run.flow = run.flow._replace(small=False)
        log.info("job is not small", job=run.validated.job.id)


def _has_used_time_slice(attempt: Attempt, now: float) -> bool:
    """Whether the client has stalled, or a sweep has had its time."""
    validated = attempt.run.validated
    if max(validated.outbox.stalled_for(), now - attempt.asked) > STALL_SECONDS:
        return True
    # A resumed sweep repeats the work before its first point, so a slice must outweigh that.
    time_slice = max(TIME_SLICE_SECONDS, attempt.first_solved - attempt.began)
    return validated.is_pausable and now - attempt.first_solved > time_slice


def _time_slice_began(attempt: Attempt) -> float:
    """A linear sweep is paused between points, so only a long point is interrupted."""
    return attempt.last_solved if attempt.run.validated.is_pausable else attempt.began


def _overdue(held: dict[str, list[Attempt]], waiter: Waiter, now: float) -> Attempt | None:
    """With more tokens than workers, they share time. The job with least to lose goes."""
    overdue = []
    for attempt in (attempt for attempts in held.values() for attempt in attempts):
        time_slice = max(TIME_SLICE_SECONDS, TIME_SLICE_GROWTH * max(attempt.run.lost, waiter.lost))
        if attempt.stopping is Kind.CANCEL:
            return attempt
        if now - max(_time_slice_began(attempt), waiter.since) > time_slice:
            overdue.append(attempt)
    return max(overdue, key=lambda attempt: attempt.last_solved, default=None)
