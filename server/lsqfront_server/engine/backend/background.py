"""Lets Ctrl-C through during a long call into compiled code.

Python handles a signal only between calls. So the main thread hands such a call to another and
waits; at Ctrl-C it moves on, and the call runs to its end unheeded. The call must release the GIL,
and write only to arrays that are its own.
"""

from __future__ import annotations

import atexit
import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

import numpy as np

from lsqfront_server.engine.backend.forking import unfinished

LONG_SECONDS = 0.75
"""A shorter call is not worth a move to another core and its cold caches."""
PRODUCT_SECONDS = 4e-11
"""For one multiplication in BLAS."""
POLL_SECONDS = 0.1
"""A wait does not end by itself on Windows, or where the signal lands on another thread."""

Result = TypeVar("Result")


def is_needed(seconds: float) -> bool:
    """Whether a call that may take this long would keep a signal from its handler."""
    return (
        seconds > LONG_SECONDS
        and threading.current_thread() is threading.main_thread()
        and callable(signal.getsignal(signal.SIGINT))
    )


def call(seconds: float, work: Callable[..., Result], *arguments: Any, **named: Any) -> Result:
    """`work(*arguments, **named)`, in the background if it `is_needed`."""
    if not is_needed(seconds):
        return work(*arguments, **named)
    return hand_over(lambda: work(*arguments, **named))


def matmul(left: Any, right: Any) -> Any:
    """The product of two matrices, either of them dense or sparse."""
    products = left.size * right.size / max(right.shape[0], 1)
    is_dense = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
    return call(products * PRODUCT_SECONDS * (1 if is_dense else 200), lambda: left @ right)


def hand_over(work: Callable[[], Result], afterwards: Callable[[], None] = lambda: None) -> Result:
    """Waits for `work` on a new thread, which then goes on to `afterwards`."""
    future: Future[Result] = Future()
    thread = threading.Thread(
        None, copy_context().run, "long call", daemon=True, args=(_run, [future, work], afterwards)
    )
    try:
        thread.start()
    except RuntimeError:  # A limit on memory or on threads allows no more.
        return work()
    try:
        while not future.done():
            wait([future], POLL_SECONDS)
        return future.result()
    finally:
        del future  # An exception would refer to this frame, and keep the arrays in a cycle.


def _run(task: list[Any], afterwards: Callable[[], None]) -> None:
    # SuperLU keeps a record here, which must outlast an exit or a fork that ends this thread.
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    _state = ctypes.cast(address, ctypes.py_object).value
    future, work = task
    task.clear()
    unfinished.add(future)
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    unfinished.discard(future)
    del future, work
    afterwards()
    del _state  # A traceback may keep this frame, and no other thread may free the record.


@atexit.register
def _leave_unfinished_calls() -> None:
    """OpenBLAS hangs if it is unloaded in mid-call, so the process ends just before that.

    Python has by then shut down as usual. Without glibc's `on_exit`, the calls are waited for.
    """
    if all(future.done() for future in list(unfinished)):
        return
    with suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        if not libc.on_exit(libc._exit, None):
            libc.fflush(None)
            return
    wait(list(unfinished))
