"""Holds a worker to its memory: beyond it an allocation fails, and Python raises `MemoryError`.

Linux's RLIMIT_DATA counts all private writable memory, touched or not, so it bounds the resident
part. The limit is set above what the libraries hold. They do not survive a failed allocation, so
it is lifted while one is imported or loads a kernel, and what they take is added, as are stacks.
"""

from __future__ import annotations

import gc
import importlib
import mmap
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lsqfront_server.engine.backend import libraries
from lsqfront_server.service import process

SLACK_BYTES = 8 << 20
"""For what libraries take as they run, such as plans of transforms."""
STACK_BYTES = 8 << 20
NEGLIGIBLE = 32
"""What is this many times smaller than the limit is not what fills it."""
EXACT_FROM = 256 << 10
"""Near the limit, arrays of this size get their own mappings, so freeing them leaves no holes."""


class MemoryLimit:
    """One for the process. It does nothing except on Linux."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._lock = threading.RLock()
        self._lifts = self._stacks = self._before_lift = self._inherited = 0
        self._is_enforced = self._is_exact = False
        self._given = resource.getrlimit(resource.RLIMIT_DATA)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if sys.platform == "linux" else None
        self._preparations: dict[str, Callable[[], None]] = {
            "scipy.fft": libraries.start_fft_threads,
            "numba": lambda: libraries.watch_compiler(self._lift, self._lower),
        }
        self._reserved_holes: list[process.Reservation] = []
        self._blas = libraries.BlasThreads()
        process.share_one_heap()
        threading.stack_size(STACK_BYTES)
        libraries.reserve_blas_buffers()
        self._prepare_libraries()
        self._libraries = self._live_bytes()
        self._watch_imports_and_threads()

    @contextmanager
    def enforced(self, threads: int) -> Iterator[None]:
        """For one job, with so many threads of BLAS."""
        self._blas.limit(threads, self.lifted)
        self._inherited = self._data_bytes() - self._exempt_bytes()
        self._enforce(True)
        try:
            yield
        finally:
            self._enforce(False)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a small allocation of the job's own that must not fail."""
        was_enforced = self._is_enforced
        self._enforce(False)
        try:
            yield
        finally:
            self._enforce(was_enforced)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """What is allocated in here and kept belongs to the libraries."""
        self._lift()
        try:
            yield
        finally:
            self._lower()

    def expect(self, job_bytes: int, is_retry: bool) -> None:
        """Reusing freed memory is quicker, but a job near the limit cannot spare the holes.

        OpenBLAS exits if it cannot allocate a table for its threads, so a retry does without them.
        """
        if is_retry and job_bytes > self._memory_bytes // NEGLIGIBLE:
            self._blas.limit(1, self.lifted)
        if (is_exact := job_bytes > self._memory_bytes // 2) == self._is_exact:
            return
        self._is_exact = is_exact
        if is_exact:
            process.reuse_freed_memory(EXACT_FROM)
            self._reserve_holes()
        else:
            process.reuse_freed_memory()

    def make_room(self) -> bool:
        """Hands freed memory back. Says whether the job so far had less room than it now will."""
        had_less_room = not self._is_exact or self._inherited > self._memory_bytes // NEGLIGIBLE
        gc.collect()
        self.expect(self._memory_bytes, is_retry=True)
        self._reserve_holes()
        return had_less_room

    def needs_restart(self, held_bytes: int) -> bool:
        """Whether only a new process would give jobs their room. Ask with nothing else held.

        A kernel that raises never frees its arguments, and a heap with many holes stays so.
        """
        leaked = self._live_bytes() - self._exempt_bytes() - held_bytes
        holes = sum(hole.size for hole in self._reserved_holes)
        return leaked > max(self._memory_bytes // 8, SLACK_BYTES) or holes > self._memory_bytes

    def _reserve_holes(self) -> None:
        """Holes in the heap count against the limit, though a large array cannot use them.

        So their pages are handed back, and they are reserved and exempt from the limit.
        """
        with self.suspended():
            while self._reserved_holes:
                self._reserved_holes.pop().release()
            process.return_freed_memory()
            size = process.free_heap_bytes()
            while size >= EXACT_FROM:
                before, hole = self._data_bytes(), process.Reservation(size)
                if hole.is_held and self._data_bytes() == before:
                    self._reserved_holes.append(hole)
                else:
                    hole.release()
                    size //= 2
            process.return_freed_memory()

    def _exempt_bytes(self) -> int:
        return self._libraries + sum(hole.size for hole in self._reserved_holes)

    def _enforce(self, is_enforced: bool) -> None:
        with self._lock:
            self._is_enforced = is_enforced
            self._set_limit()

    def _lift(self) -> None:
        with self._lock:
            self._lifts += 1
            if self._lifts == 1:
                self._set_limit()
                self._before_lift = self._live_bytes()

    def _lower(self) -> None:
        with self._lock:
            self._lifts -= 1
            if not self._lifts:
                # A collection in the meantime may have freed some of the job's memory.
                self._libraries += max(self._live_bytes() - self._before_lift, 0)
                self._set_limit()

    def _set_limit(self) -> None:
        soft, hard = self._given
        if self._is_enforced and not self._lifts:
            own = min(self._exempt_bytes() + SLACK_BYTES + self._memory_bytes, sys.maxsize)
            soft = own if soft == resource.RLIM_INFINITY else min(own, soft)
        if self._statm is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def _data_bytes(self) -> int:
        if self._statm is None:
            return 0
        return int(os.pread(self._statm, 200, 0).split()[5]) * mmap.PAGESIZE

    def _live_bytes(self) -> int:
        return self._data_bytes() - process.free_heap_bytes()

    def _prepare_libraries(self) -> None:
        for name in self._preparations.keys() & sys.modules.keys():
            self._preparations.pop(name)()

    def _watch_imports_and_threads(self) -> None:
        """Python has no hook around either, so the functions themselves are wrapped."""
        machinery: Any = importlib._bootstrap
        load, start = machinery._find_and_load, threading.Thread.start
        importing = threading.local()

        def lifted_load(name: str, *rest: Any) -> Any:
            if name in sys.modules or getattr(importing, "is_open", False):
                return load(name, *rest)
            with self.lifted():
                importing.is_open = True
                try:
                    module = load(name, *rest)
                    self._prepare_libraries()
                    return module
                finally:
                    importing.is_open = False

        def start_with_stack(thread: threading.Thread) -> None:
            # Measuring would also catch what the thread goes on to allocate for the job.
            with self._lock:
                if threading.active_count() > self._stacks:
                    self._stacks += 1
                    self._libraries += 0 if self._lifts else STACK_BYTES  # A lift counts it.
                    self._set_limit()
            start(thread)

        machinery._find_and_load = lifted_load
        threading.Thread.start = start_with_stack  # type: ignore[method-assign, assignment]
