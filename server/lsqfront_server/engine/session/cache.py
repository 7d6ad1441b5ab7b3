"""The sessions of recent problems. Those of one structure share its plans and factors."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from lsqfront.problem import Problem
from lsqfront.requests import AnyProblem
from lsqfront_server.engine.session.job import Session

MAX_STRUCTURES = 32
"""Keeps the search for an equal one short, however small they are."""
MAX_DATA_SETS = 4
"""Of one structure. Each keeps its own basis, for a caller who goes back and forth between them."""
RECOUNT_SECONDS = 0.005
"""Little memory can be filled in less, and counting would be a tenth of a controller's step."""


@dataclass(eq=False)
class _Family:
    """One tenant's sessions on one structure, which have one lock. The latest comes last."""

    tenant: str
    sessions: dict[ref[AnyProblem], Session] = field(default_factory=dict)
    nbytes: int = 0
    counted: float = -math.inf

    @property
    def latest(self) -> Session:
        return next(reversed(self.sessions.values()))

    def add(self, problem: AnyProblem, session: Session) -> None:
        """Drops the sessions whose problems no caller holds any more, and then the oldest."""
        others = [(key, s) for key, s in self.sessions.items() if key() not in (None, problem)]
        self.sessions = dict([*others[1 - MAX_DATA_SETS :], (ref(problem), session)])


class SessionCache:
    """Holds about `max_bytes`. Tenants share nothing, so even timing tells one nothing."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._families: list[_Family] = []
        self._mutex, self._process = threading.RLock(), os.getpid()

    def __len__(self) -> int:
        return len(self._families)

    def own(self, problem: AnyProblem, tenant: str) -> Session | None:
        """The session of this very problem."""
        with self._lock:
            found = (f.sessions.get(ref(problem)) for f in self._families if f.tenant == tenant)
            return next(filter(None, found), None)

    def similar(self, problem: AnyProblem, tenant: str) -> Session | None:
        """A session on the same structure, with other data.

        Problems that only happen to be equal do not wait for each other's threads.
        """
        if not isinstance(problem, Problem):
            return None
        with self._lock:
            sessions = [f.latest for f in reversed(self._families) if f.tenant == tenant]
        known = [(s, p) for s in sessions if isinstance(p := s.problem, Problem)]
        for session, other in known:
            if other.structure is problem.structure and session.takes_data_of(problem):
                return session
        for session, other in known:
            is_alike = other.size == problem.size and _is_idle(session)
            is_equal = is_alike and problem.structure.equals(other.structure)
            if is_equal and session.takes_data_of(problem):
                return session
        return None

    def symbolic(self, size: int, tenant: str) -> dict[bool, Any]:
        """The latest analyses of this size. Other row weights may give the same pattern."""
        with self._lock:
            solvers = (f.latest.linear for f in reversed(self._families) if f.tenant == tenant)
            known = (dict(s.model.symbolic) for s in solvers if s and s.problem.size == size)
            return next(filter(None, known), {})

    def keep(self, problem: AnyProblem, session: Session, tenant: str) -> None:
        with session.lock:
            with self._lock:
                family = self._take(lambda f: f.latest.lock is session.lock) or _Family(tenant)
                family.add(problem, session)
                self._families.append(family)
            is_roomy = family.nbytes < self.max_bytes // 16
            if is_roomy and time.monotonic() < family.counted + RECOUNT_SECONDS:
                return
            family.nbytes, family.counted = _bytes(family), time.monotonic()
            if family.nbytes > self.max_bytes and len(family.sessions) > 1:
                family.sessions = {ref(problem): session}
                family.nbytes = _bytes(family)
        if family.nbytes > self.max_bytes:
            self.drop(session)
        self.trim(self.max_bytes)

    def drop(self, session: Session) -> None:
        """Forgets it, and all that share its structure."""
        with self._lock:
            self._take(lambda family: family.latest.lock is session.lock)

    def trim(self, budget: int) -> None:
        """Forgets the structures used longest ago."""
        with self._lock:
            families = self._families
            while len(families) > MAX_STRUCTURES or sum(f.nbytes for f in families) > budget:
                del families[0]

    def clear(self) -> None:
        with self._lock:
            self._families.clear()

    @property
    def _lock(self) -> threading.RLock:
        """After a fork it is a new one, and what the parent's other threads held is forgotten."""
        if self._process != os.getpid():
            self._mutex, self._process = threading.RLock(), os.getpid()
            self._families = [family for family in self._families if _is_idle(family.latest)]
        return self._mutex

    def _take(self, is_wanted: Callable[[_Family], bool]) -> _Family | None:
        if family := next(filter(is_wanted, self._families), None):
            self._families.remove(family)
        return family


def _is_idle(session: Session) -> bool:
    if is_free := session.lock.acquire(blocking=False):
        session.lock.release()
    return is_free


def _bytes(family: _Family) -> int:
    solvers = [session.linear for session in family.sessions.values() if session.linear]
    return solvers[-1].structure_bytes + sum(solver.data_bytes for solver in solvers)
