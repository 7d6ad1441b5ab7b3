"""Lets a process that limits its memory tell the libraries' share from the job's."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

MOST_BUFFERS = 48
"""OpenBLAS has a table of at least 50."""


class NotCompiled(BaseException):
    """A kernel is not in the cache on disk. No fallback in the engine catches this."""


class BlasThreads:
    """Finding the libraries takes milliseconds, so it is done only when there may be new ones."""

    def __init__(self) -> None:
        self._libraries, self._modules = ThreadpoolController(), len(sys.modules)
        self._count = 0

    def limit(self, count: int, starting: Callable[[], AbstractContextManager[None]]) -> None:
        """`starting` surrounds the call that may start threads."""
        if self._modules != len(sys.modules):  # An import may have brought another BLAS.
            self._libraries, self._modules = ThreadpoolController(), len(sys.modules)
            self._count = 0
        if self._count != count:
            with starting():
                self._libraries.limit(limits=count)
            self._count = count


def reserve_blas_buffers() -> None:
    """One for each thread of kernels. OpenBLAS maps them on first use, and exits if it cannot."""
    callers = min(int(os.environ.get("NUMBA_NUM_THREADS", os.cpu_count() or 1)), MOST_BUFFERS)
    for found in ThreadpoolController().select(internal_api="openblas").lib_controllers:
        with suppress(AttributeError):
            take, give = found.dynlib.blas_memory_alloc, found.dynlib.blas_memory_free
            take.restype, give.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
            for buffer in [take(0) for _ in range(callers)]:
                give(buffer)


def start_fft_threads() -> None:
    import scipy.fft

    scipy.fft.rfft(np.zeros((64, 1024)), workers=-1)


def watch_compiler(on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
    """Calls these around each loading or compiling of a kernel."""
    from numba.core import event

    event.register("numba:compiler_lock", _listener(lambda _: on_start(), on_end))


def loading_only() -> AbstractContextManager[Any]:
    """Raises `NotCompiled` where one of our kernels would have to be compiled."""
    from numba.core import event

    def refuse(started: Any) -> None:
        if started.data["dispatcher"].__module__.startswith("lsqfront"):
            raise NotCompiled

    return event.install_listener("numba:compile", _listener(refuse, lambda: None))


def _listener(start: Callable[[Any], None], end: Callable[[], None]) -> Any:
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, event: Any) -> None:
            start(event)

        def on_end(self, event: Any) -> None:
            end()

    return Listener()
