"""The shape of a Cholesky factor, from a symmetric pattern and an order of elimination.

Row i of the factor is a subtree of the elimination tree. A root's parent is the number of nodes.
`order` lists the columns as eliminated, and `place` is its inverse.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel


@kernel
def elimination_tree(indptr: Array, indices: Array, order: Array, place: Array) -> Array:
    size = order.size
    parent = np.full(size, size)
    shortcut = np.full(size, size)
    for row in range(size):
        for entry in range(indptr[order[row]], indptr[order[row] + 1]):
            node = place[indices[entry]]
            while node < row:
                above = shortcut[node]
                shortcut[node] = row
                if above == size:
                    parent[node] = row
                node = above
    return parent


@kernel
def subtree_sums(parent: Array, values: Array) -> Array:
    """One for each node, and last the total."""
    sums = np.full(parent.size + 1, 0)
    for node in range(parent.size):
        sums[node] += values[node]
        sums[parent[node]] += sums[node]
    return sums


@kernel
def postorder(parent: Array) -> Array:
    size = parent.size
    descendants = subtree_sums(parent, np.full(size, 1))
    free = np.full(size + 1, 0)
    order = np.full(size, 0)
    for node in range(size - 1, -1, -1):
        free[node] = free[parent[node]]
        free[parent[node]] += descendants[node]
        order[free[node] + descendants[node] - 1] = node
    return order


@kernel
def column_counts(
    indptr: Array, indices: Array, order: Array, place: Array, parent: Array
) -> Array:
    """Entries in each column of the factor, in nearly linear time (Gilbert, Ng and Peyton, 1994).

    Each row adds one at its entries, and takes one off above its root and at the common ancestor
    of each two entries that follow one another. A sum over descendants then counts rows.
    """
    size = order.size
    changes = np.full(size + 1, 0)
    previous = np.full(size, -1)
    ancestor = np.arange(size + 1)
    for column in postorder(parent):
        for entry in range(indptr[order[column]], indptr[order[column] + 1]):
            row = place[indices[entry]]
            if row >= column:
                changes[column] += 1
                node = previous[row]
                if node >= 0:
                    while ancestor[node] != node:
                        ancestor[node] = ancestor[ancestor[node]]
                        node = ancestor[node]
                    changes[node] -= 1
                previous[row] = column
        changes[parent[column]] -= 1
        ancestor[column] = parent[column]
    return subtree_sums(parent, changes)[:size]


@kernel
def supernode_heads(parent: Array, counts: Array) -> Array:
    """The last column of each column's supernode. A few stored zeros buy a merge with a parent."""
    size = parent.size
    widths = np.full(size, 1)
    heads = np.arange(size)
    for node in range(size):
        above, below = parent[node], counts[node] - 1
        if above < size:
            zeros = widths[node] * (widths[above] + counts[above] - 1 - below)
            if zeros <= 12 + below + below * below // 64:
                widths[above] += widths[node]
                heads[node] = above
    for node in range(size - 1, -1, -1):
        heads[node] = heads[heads[node]]
    return heads


@kernel
def rows_below(
    indptr: Array,
    indices: Array,
    order: Array,
    place: Array,
    owner: Array,
    parent: Array,
    row_starts: Array,
    rows: Array,
) -> None:
    """Fills in the sorted rows under each supernode; `owner` is each column's supernode."""
    filled = row_starts.copy()
    latest = np.full(parent.size, -1)
    for row in range(order.size):
        latest[owner[row]] = row
        for entry in range(indptr[order[row]], indptr[order[row] + 1]):
            column = place[indices[entry]]
            if column < row:
                node = owner[column]
                while latest[node] != row:
                    latest[node] = row
                    rows[filled[node]] = row
                    filled[node] += 1
                    node = parent[node]


@kernel
def stack_offsets(parent: Array, shares: Array, sizes: Array) -> tuple[Array, int]:
    """Where each supernode, in postorder, keeps its update for its parent; and the room needed.

    Each share has two stacks, for odd and even depths, so that a supernode writes on one while
    its children's updates are read from the other.
    """
    count = parent.size
    stacks = np.full(count + 1, 0)
    for node in range(count - 1, -1, -1):
        stacks[node] = 2 * shares[node] + 1 - stacks[parent[node]] % 2
    tops = np.full(2 * shares[count - 1] + 3, 0)
    peaks = tops.copy()
    offsets, owed = np.full(count, 0), np.full(count + 1, 0)
    for node in range(count):
        stack = stacks[node]
        offsets[node] = tops[stack]
        tops[stack] += sizes[node]
        peaks[stack + 1] = max(peaks[stack + 1], tops[stack])
        tops[stack ^ 1] -= owed[node]
        if parent[node] < count and shares[parent[node]] == shares[node]:
            owed[parent[node]] += sizes[node]
    for stack in range(1, peaks.size):
        peaks[stack] += peaks[stack - 1]
    for node in range(count):
        offsets[node] += peaks[stacks[node]]
    return offsets, peaks[peaks.size - 1]
