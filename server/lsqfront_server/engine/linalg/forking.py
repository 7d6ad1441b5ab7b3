"""Lets a forked child solve, though it has none of its parent's threads."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress

_OMP_PAUSE_SOFT = 1


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def dismiss_openmp_threads() -> None:
    """GNU OpenMP would wait for them in the child. The parent starts new ones when it needs them.

    CHOLMOD uses it, as do some builds of BLAS. Other runtimes, OpenBLAS's own threads and those
    of `scipy.fft` see to a fork themselves.
    """
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
