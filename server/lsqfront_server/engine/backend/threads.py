"""Compiled kernels, and the one pool of threads that runs them on all cores.

Unlike Numba's own parallel loops, these threads never spin, and two solves may share them.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from lsqfront.arrays import Array
from lsqfront_server import machine
from lsqfront_server.engine.backend.forking import held_over_forks
from lsqfront_server.engine.backend.kernel_cache import cached
from lsqfront_server.engine.backend.pool import Pool

THREADS = int(os.environ.get("NUMBA_NUM_THREADS") or machine.cores())
THREADED_FROM = 1_600_000
"""On an array of fewer bytes, waking the threads takes as long as they save."""

_POOL = Pool()

log = logging.getLogger("lsqfront")


class _FirstCompilation(event.Listener):
    """Explains the pause of a first run."""

    def __init__(self) -> None:
        self._announced = False

    def on_start(self, event: Any) -> None:
        if not self._announced and event.data["dispatcher"].__module__.startswith("lsqfront"):
            self._announced = True
            log.info("Compiling the code for this kind of problem. Later runs skip this.")

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _FirstCompilation())

held_over_forks(global_compiler_lock)


def _compiler(fastmath: Any) -> Callable[[Callable[..., Any]], Any]:
    jit = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)
    return lambda function: cached(jit(function))


exact_kernel = _compiler(fastmath=False)
"""Rounds every operation as written."""
kernel = _compiler(fastmath={"contract"})
"""Lets the compiler fuse a multiplication and an addition."""
summing_kernel = _compiler(fastmath={"contract", "reassoc"})
"""Also lets it reorder additions, which vectorises a sum but would spoil a difference."""
inlined = numba.njit(inline="always")
"""For a helper that is copied into each kernel that calls it, and takes on its options."""
unsigned = np.uint64
"""For a computed index: the check for a negative one would stop a loop from vectorising."""

Result = TypeVar("Result")


def even_edges(count: int, array: Array) -> list[int]:
    """Shares out `count` equal pieces of one quick pass over this array."""
    parts = THREADS if array.nbytes >= THREADED_FROM else 1
    return [count * part // parts for part in range(parts + 1)]


def over_ranges(work: Callable[..., Result], edges: Sequence[int], *arguments: Any) -> list[Result]:
    """The results of `work(first, stop, *arguments)` between each two edges, in order.

    Threads take ranges as they come free, so a core that is busy elsewhere holds nothing up.
    """
    parts = len(edges) - 1
    results: dict[int, Result] = {}
    pending = iter(range(parts))

    def take_parts() -> None:
        for part in pending:
            results[part] = work(edges[part], edges[part + 1], *arguments)

    helpers = _POOL.offer(take_parts, min(THREADS, parts) - 1)
    try:
        take_parts()
    finally:
        list(pending)  # After Ctrl-C, the helpers finish their parts and take no more.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[part] for part in range(parts)]
