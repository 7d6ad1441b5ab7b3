"""Shares a grid's slabs out among the cores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lsqfront_server.engine.backend.threads import THREADS, over_ranges

CELLS_PER_THREAD = 100_000
"""With fewer, waking a thread takes longer than the work that it saves."""


def over_slabs(work: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> list[Any]:
    """The results of `work(first, stop, *arguments)`. Each range starts at an even slab."""
    slabs = shape[0]
    threads = min(THREADS, slabs // 8, math.prod(shape) // CELLS_PER_THREAD)
    if threads < 2:
        return [work(0, slabs, *arguments)]
    parts = max(threads, min(2 * threads, slabs // 64))
    edges = [slabs * part // parts // 2 * 2 for part in range(parts)]
    return over_ranges(work, [*edges, slabs], *arguments)
