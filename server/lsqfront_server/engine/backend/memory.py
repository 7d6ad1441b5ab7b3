"""What one problem's solves have learnt about the memory: what was refused, and what ran out.

Like the monitor, the record is ambient, since methods nest and each may be refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops import Matrix, Operator, Rays
from lsqfront.problem import Problem
from lsqfront.requests import AnyProblem
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.shortage import BYTES_PER_ROW

BYTES_PER_BOUND, BYTES_PER_PARAMETER, BYTES_PER_ENTRY = 600, 1000, 40
"""What is usually added by an unknown with bounds, one of a nonlinear fit, and a stored entry."""
BYTES_PER_LOSS_ROW = 1200
"""For the interior point. On an image, splitting takes no more than squares do."""
FIRST_ROWS_SHARE = 32
"""Rows that are set aside count against a worker's limit, so a basis starts with this share."""


@dataclass
class Room:
    limit: int = 8 << 30
    """What methods may plan for."""
    wanted: float = 0.0
    """The least limit that would have admitted something that was refused; 0 if nothing was."""
    lacked: float = 0.0
    """The same for the allocations that failed."""
    exhausted: frozenset[tuple[str, bool]] = frozenset()
    """The methods that ran out of memory, and whether only at a limit of the weights."""
    culprit: tuple[str, bool] | None = None
    """The method in which the latest `MemoryError` arose."""
    keeps_little: bool = False
    """Whether the bases and factors that points share must be few."""

    @property
    def is_short(self) -> bool:
        return bool(self.wanted or self.exhausted)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Room | None] = ContextVar("room", default=None)


def current_room() -> Room:
    return _current.get() or Room()


class TooLarge(Unsuited):
    """More memory would have let the method go on."""


def fits(needed: float, allowed: float) -> bool:
    """If not, and the solve then fails, it is put down to the memory."""
    if allowed < needed < math.inf:
        room = current_room()
        room.wanted = min(room.wanted or math.inf, room.limit * needed / max(allowed, 1))
    return needed <= allowed


def require_fit(needed: float, allowed: float, what: str) -> None:
    if math.isinf(needed):
        raise Unsuited(f"{what} cannot be stored")
    if not fits(needed, allowed):
        raise TooLarge(f"{what} would take {needed / 2**20:.0f} MiB")


def shared_bytes(allowed: int) -> int:
    """The budget from which bases and factors are kept for other points."""
    return allowed // 8 if current_room().keeps_little else allowed


def with_row(rows: Array, index: int, capacity: int) -> Array:
    """`rows`, or a copy with more rows of zeros if it lacks this one."""
    if index < len(rows):
        return rows
    first = current_room().limit // (FIRST_ROWS_SHARE * 8 * max(rows.shape[1], 1))
    longer = np.zeros((min(max(2 * index, first, 1), capacity), rows.shape[1]), rows.dtype)
    longer[: len(rows)] = rows
    return longer


@contextmanager
def as_memory_error() -> Iterator[None]:
    """SuperLU reports a failed allocation only in words."""
    try:
        yield
    except RuntimeError as error:
        if "malloc fail" in str(error).lower():
            raise MemoryError from None
        raise


def lacked_bytes(shortage: MemoryError, limit: int) -> int:
    """A guess at what would do. The array that could not be made is seldom the last of its size."""
    shape, dtype = getattr(shortage, "shape", (0,)), getattr(shortage, "dtype", "u1")
    return int(1.5 * limit + 4 * math.prod(shape) * np.dtype(dtype).itemsize)


def usual_bytes(problem: AnyProblem) -> int:
    """A rough estimate of a solve's peak, by a method that needs no large factor."""
    operators = [t.A for t in problem.terms.values()] + [
        c.operator for c in problem.constraints.values()
    ]
    rows = problem.size + data_rows(problem)
    needed = BYTES_PER_ROW * rows + BYTES_PER_BOUND * problem.size * (problem.bounds is not None)
    if isinstance(problem, Problem):
        if len(problem.shape or ()) < 2:
            losses = (term for term in problem.terms.values() if term.other_loss)
            needed += BYTES_PER_LOSS_ROW * sum(term.A.shape[0] for term in losses)
        needed *= (problem.columns or 1) * (1 + problem.is_complex)
    else:
        needed += BYTES_PER_PARAMETER * problem.size
    return int(needed + BYTES_PER_ENTRY * sum(map(_stored_entries, operators)))


def data_rows(problem: AnyProblem) -> int:
    """A method for a structure needs no vector for a penalty, which has no right-hand side."""
    return sum(term.A.shape[0] for term in problem.terms.values() if term.b is not None)


def _stored_entries(operator: Operator) -> float:
    if isinstance(operator, Matrix | Rays):
        return operator.entries
    return sum(map(_stored_entries, operator.parts))
