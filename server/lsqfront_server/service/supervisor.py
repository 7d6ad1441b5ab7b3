"""Takes workers back from jobs: for time, for fairness, and from readers that have stalled.

A job that loses its worker queues again for what is left. A sweep loses at most the point in
hand. Any other job starts over, so it is stopped only for another token's share.
"""

from __future__ import annotations

import time
from collections.abc import Collection

import structlog

from lsqfront_server.service import metrics
from lsqfront_server.service.jobs import Kind
from lsqfront_server.service.relay import Attempt, Run
from lsqfront_server.service.seat import CANCEL_SECONDS
from lsqfront_server.service.turns import EXPRESS_SECONDS, Turns, Waiter

STALL_SECONDS = 0.5
TURN_SECONDS = 10.0
"""How long a job keeps a worker that is wanted, where its token holds no more than its share."""
GRACE_SECONDS = 1.0
"""How long a token waits for its share, in case a job that is in the way ends by itself."""
TURN_GROWTH = 4
"""A job that has lost work gets a turn this many times as long, so that every job ends."""
UNWANTED_EXPRESS_SECONDS = 0.5
"""A job leaves the express worker after this long even if no other is waiting for it."""
EXPRESS_PATIENCE_SECONDS = 1.0
"""About what a new express worker takes to start, so killing it sooner gains nothing."""
OVERTIME_SECONDS, OVERTIME_SHARE = 2.0, 0.01
"""Past its time limit a job has this long to hand in its best x, before it is stopped."""

log = structlog.get_logger()


class Supervisor:
    def __init__(self, turns: Turns, max_seconds: float) -> None:
        self._turns = turns
        self.last_second = max_seconds * (1 + OVERTIME_SHARE) + OVERTIME_SECONDS
        """Of a job's time on workers."""

    def look(self, attempts: Collection[Attempt]) -> None:
        self._turns.grant()
        now, is_wanted = time.monotonic(), bool(self._turns.wanting(express=False))
        for attempt in attempts:
            if attempt.run.worked > self.last_second:
                attempt.interrupt(CANCEL_SECONDS)
            elif attempt.express:
                self._keep_express_quick(attempt, attempts, now)
            else:
                if now - attempt.began > UNWANTED_EXPRESS_SECONDS:
                    _mark_large(attempt.run)
                if is_wanted and _has_had_turn(attempt, now):
                    attempt.pause()
        if is_wanted:
            self._restore_shares([attempt for attempt in attempts if not attempt.express], now)

    def _keep_express_quick(
        self, attempt: Attempt, others: Collection[Attempt], now: float
    ) -> None:
        run, age = attempt.run, now - attempt.began
        if age < EXPRESS_SECONDS or attempt.stopping:
            return
        tenant, waiting = run.lane.tenant, self._turns.wanting(express=True)
        if age < UNWANTED_EXPRESS_SECONDS:
            # Its own token would gain little, if this job then waited behind a long one.
            must_leave = bool(waiting if self._turns.idle else waiting - {tenant})
        else:
            # A client's function may have sent this job, and holds its worker until this one ends.
            may_be_nested = any(a.run.order.replies and a.run.lane.tenant == tenant for a in others)
            must_leave = bool(waiting or self._turns.idle or not may_be_nested)
        if must_leave:
            _mark_large(run)
            attempt.interrupt(max(EXPRESS_PATIENCE_SECONDS + EXPRESS_SECONDS - age, CANCEL_SECONDS))

    def _restore_shares(self, attempts: list[Attempt], now: float) -> None:
        """Max-min fairness: the token with fewest workers takes from the one with most."""
        held: dict[str, list[Attempt]] = {}
        for attempt in sorted(attempts, key=lambda a: (a.stopping is Kind.CANCEL, a.began)):
            held.setdefault(attempt.run.lane.tenant, []).append(attempt)
        claims = self._turns.claims()
        owned = {tenant: self._turns.held(tenant) for tenant in claims}
        while claims := {tenant: waiters for tenant, waiters in claims.items() if waiters}:
            poorest = min(claims, key=lambda tenant: (owned[tenant], claims[tenant][0].since))
            waiter, richest = claims[poorest].pop(0), max(held.values(), key=len, default=[])
            if len(richest) >= owned[poorest] + 2:
                self._displace(richest.pop(), waiter, len(richest), now)
            elif not owned[poorest] and (overdue := _overdue(held, waiter, now)):
                held[overdue.run.lane.tenant].clear()
                self._displace(overdue, waiter, 0, now)
            else:
                claims[poorest].clear()
            owned[poorest] += 1

    def _displace(self, attempt: Attempt, waiter: Waiter, kept: int, now: float) -> None:
        """The attempt's token keeps so many workers."""
        run = attempt.run
        if run.order.can_take_turns:
            attempt.pause()
        if now - waiter.since > GRACE_SECONDS and attempt.stopping is not Kind.CANCEL:
            run.lost = max(run.lost, now - attempt.last_solved)
            self._turns.cap(run.lane.tenant, kept, TURN_SECONDS)
            if not kept:
                run.rests_until = 2 * now - _turn_began(attempt)
                # A lane of its own, or its connection's other jobs would wait behind it.
                run.lane = run.lane._replace(connection=run.order.job.id)
            metrics.PREEMPTIONS.inc()
            log.info("job preempted", job=run.order.job.id, for_tenant=waiter.lane.tenant)
            attempt.interrupt(CANCEL_SECONDS)


def _mark_large(run: Run) -> None:
    if run.lane.small:
        run.lane = run.lane._replace(small=False)
        log.info("job is not small", job=run.order.job.id)


def _has_had_turn(attempt: Attempt, now: float) -> bool:
    """Whether the client has stalled, or a sweep has had its time."""
    order = attempt.run.order
    if max(order.outbox.stalled_for(), now - attempt.asked) > STALL_SECONDS:
        return True
    # A resumed sweep repeats the work before its first point, so a turn must outweigh that.
    turn = max(TURN_SECONDS, attempt.first_solved - attempt.began)
    return order.can_take_turns and now - attempt.first_solved > turn


def _turn_began(attempt: Attempt) -> float:
    """A linear sweep is paused between points, so only a long point is interrupted."""
    return attempt.last_solved if attempt.run.order.can_take_turns else attempt.began


def _overdue(held: dict[str, list[Attempt]], waiter: Waiter, now: float) -> Attempt | None:
    """With more tokens than workers, they take turns. The job with least to lose goes."""
    overdue = []
    for attempt in (attempt for attempts in held.values() for attempt in attempts):
        turn = max(TURN_SECONDS, TURN_GROWTH * max(attempt.run.lost, waiter.lost))
        if attempt.stopping is Kind.CANCEL:
            return attempt
        if now - max(_turn_began(attempt), waiter.since) > turn:
            overdue.append(attempt)
    return max(overdue, key=lambda attempt: attempt.last_solved, default=None)
