"""Lets a forked child solve, though it has none of its parent's threads."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

_OMP_PAUSE_SOFT = 1

Lock = TypeVar("Lock")

unfinished: set[Future[Any]] = set()
"""Calls in the background. A fork waits for them, since OpenBLAS cannot fork in mid-call."""
_locks: list[Any] = []
_held: dict[int, list[Any]] = {}


def in_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def held_over_forks(lock: Lock) -> Lock:
    """A fork waits for this lock, so that no child finds it taken. Later locks are taken first."""
    _locks.append(lock)
    return lock


def _prepare() -> None:
    held = _held[threading.get_ident()] = []
    wait(list(unfinished))
    for lock in _locks[::-1]:
        lock.acquire()
        held.append(lock)
    # GNU OpenMP, as in CHOLMOD, would wait in the child for its threads. The parent starts new ones
    # when it needs them. Other runtimes, OpenBLAS and scipy.fft see to a fork themselves.
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _resume() -> None:
    for lock in _held.pop(threading.get_ident(), []):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=_resume, after_in_child=_resume)
