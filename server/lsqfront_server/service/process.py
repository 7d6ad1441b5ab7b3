"""Settings of the server's own processes that only Linux's C library offers."""

import ctypes
import platform
import signal
import sys

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("fordblks", ctypes.c_size_t),
        ("keepcost", ctypes.c_size_t),
    )


def die_with_parent() -> None:
    """Works even in the middle of a factorisation, when no Python code can run."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_freed_memory(below: int = 32 << 20) -> None:
    """By default glibc hands each freed chunk back, and faulting it in again costs more than
    copying it. Chunks of `below` bytes and more are still handed back."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, below)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * below)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class Reservation:
    """Memory from `malloc` that is never written. `is_held` is false if there was none."""

    def __init__(self, size: int) -> None:
        assert _GLIBC is not None
        _GLIBC.malloc.restype = ctypes.c_void_p
        self.size, self._address = size, ctypes.c_void_p(_GLIBC.malloc(ctypes.c_size_t(size)))
        self.is_held = bool(self._address)

    def release(self) -> None:
        assert _GLIBC is not None
        _GLIBC.free(self._address)


def share_one_heap() -> None:
    """A thread's own heap would keep its address space, which no other thread can use."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def free_heap_bytes() -> int:
    """What has been freed but not handed back; 0 where the library cannot say."""
    if (figures := getattr(_GLIBC, "mallinfo2", None)) is None:
        return 0
    figures.restype = _HeapFigures
    return int(figures().fordblks)


def exit_abruptly() -> None:
    """A library that calls `exit` when an allocation fails can hang in its own exit handlers."""
    if _GLIBC:
        _GLIBC["__cxa_atexit"](_GLIBC._exit, ctypes.c_void_p(1), None)
