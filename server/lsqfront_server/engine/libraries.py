"""Lets a process that limits its memory tell the libraries' share from the job's."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

MOST_BUFFERS = 48
"""OpenBLAS has a table of at least 50."""


class NotCompiled(BaseException):
    """A kernel is not in the cache on disk. No fallback in the engine catches this."""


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

    event.register("numba:compiler_lock", _listener(on_start, on_end))


@contextmanager
def loading_only() -> Iterator[None]:
    """Raises `NotCompiled` where one of our kernels would have to be compiled."""
    from numba.core import event

    def refuse(dispatcher: Any) -> None:
        if dispatcher.__module__.startswith("lsqfront"):
            raise NotCompiled

    listener = _listener(lambda: None, lambda: None)
    listener.on_start = lambda started: refuse(started.data["dispatcher"])
    with event.install_listener("numba:compile", listener):
        yield


def _listener(start: Callable[[], None], end: Callable[[], None]) -> Any:
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, event: Any) -> None:
            start()

        def on_end(self, event: Any) -> None:
            end()

    return Listener()
