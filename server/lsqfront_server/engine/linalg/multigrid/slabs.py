"""Runs a kernel on ranges of a grid's slabs, one range for each core."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

CELLS_PER_THREAD = 100_000
"""With fewer, waking a thread takes longer than the work that it saves."""

# Unlike Numba's own parallel loops, these threads never spin and may be shared by two solves.
_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_POOL = ThreadPoolExecutor(_THREADS, thread_name_prefix="slabs")

kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
summing_kernel = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"}
)
"""Lets the compiler reorder additions, which vectorises a sum but would spoil a difference."""
unsigned = np.uint64
"""For a computed index: the check for a negative one would stop the loop from vectorising."""


def over_slabs(work: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> list[Any]:
    """The results of `work(first, stop, *arguments)`. Each range starts at an even slab."""
    slabs = shape[0]
    parts = max(1, min(_THREADS, slabs // 8, math.prod(shape) // CELLS_PER_THREAD))
    edges = [slabs * part // parts // 2 * 2 for part in range(parts)] + [slabs]
    others = [_POOL.submit(work, edges[k], edges[k + 1], *arguments) for k in range(1, parts)]
    return [work(0, edges[1], *arguments)] + [other.result() for other in others]
