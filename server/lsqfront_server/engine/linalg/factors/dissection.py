"""Nested dissection by level sets (George and Liu, 1978), which suits regular 3-D meshes.

A breadth-first search from a far node layers a part of the graph. The layer that is smallest for
the balance it gives is eliminated last, and the two sides are ordered in the same way.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.threads import kernel
from lsqfront_server.engine.linalg.factors.suitesparse import ORDERING_SECONDS

_LEAF = 16
"""The order within a part this small hardly changes the fill."""
_SEARCHES = 3
"""Each starts from the last node of the one before."""


def dissection_order(indptr: Array, indices: Array) -> Array:
    return np.asarray(background.call(ORDERING_SECONDS * indices.size, _order, indptr, indices))


@kernel
def _order(indptr: Array, indices: Array) -> Array:
    size = indptr.size - 1
    order, queue = np.arange(size), np.empty(size, np.int64)
    depth = np.zeros(size, np.int64)  # Negative for the nodes that a search may still enter.
    parts = [(0, size)]
    while parts:
        first, stop = parts.pop()
        nodes = order[first:stop]
        count = nodes.size
        if count <= _LEAF:
            continue
        for search in range(_SEARCHES):
            for node in nodes:
                depth[node] = -1
            reached = _search(indptr, indices, nodes[count - 1], depth, queue, 0)
            if search == 0 and reached < count:  # Each connected piece becomes a part.
                parts.append((first, first + reached))
                for node in nodes:
                    if depth[node] < 0:
                        start, reached = (
                            reached,
                            _search(indptr, indices, node, depth, queue, reached),
                        )
                        parts.append((first + start, first + reached))
                reached = 0
            for place in range(count):
                nodes[place] = queue[place]
            if not reached:
                break
        if not reached:
            continue
        start, end = _best_layer(nodes, depth)
        if end > start:
            for place in range(start, count):  # The layer moves to the end.
                nodes[place] = queue[start + (place - 2 * start + end) % (count - start)]
            parts.append((first, first + start))
            parts.append((first + start, stop - (end - start)))
    return order


@kernel
def _search(indptr: Array, indices: Array, root: int, depth: Array, queue: Array, at: int) -> int:
    """Appends the nodes that it reaches to the queue, and returns the queue's new length."""
    queue[at], depth[root], end = root, 0, at + 1
    while at < end:
        node = queue[at]
        at += 1
        for entry in range(indptr[node], indptr[node + 1]):
            other = indices[entry]
            if depth[other] < 0:
                queue[end], depth[other] = other, depth[node] + 1
                end += 1
    return end


@kernel
def _best_layer(nodes: Array, depth: Array) -> tuple[int, int]:
    """Its span among nodes in order of depth; empty unless each side gets a tenth of them."""
    count, best, span, start = nodes.size, np.inf, (0, 0), 0
    for end in range(1, count):
        if depth[nodes[end]] > depth[nodes[start]]:
            if 10 * min(start, count - end) >= count:
                score = (end - start) / (start * float(count - end))
                if score < best:
                    best, span = score, (start, end)
            start = end
    return span
