"""Predicts the size of a Cholesky factor from its pattern, in nearly linear time.

Gilbert, Ng and Peyton (1994): row i of the factor is a subtree of the elimination tree. Adding
one at each of its entries, and taking one off at the common ancestor of each two that follow one
another in postorder and above its root, makes a sum over descendants count the rows in a column.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from lsqfront.arrays import Array


@njit(cache=True, nogil=True)
def column_counts(indptr: Array, indices: Array) -> Array:
    """Entries in each column of the factor of a symmetric pattern that includes its diagonal."""
    size = indptr.size - 1
    parent = _elimination_tree(indptr, indices)
    counts = np.zeros(size + 1, np.int64)
    previous = np.full(size, -1)
    ancestor = np.arange(size + 1)
    for column in _postorder(parent):
        for row in indices[indptr[column] : indptr[column + 1]]:
            if row >= column:
                counts[column] += 1
                node = previous[row]
                if node >= 0:
                    while ancestor[node] != node:
                        ancestor[node] = ancestor[ancestor[node]]
                        node = ancestor[node]
                    counts[node] -= 1
                previous[row] = column
        counts[parent[column]] -= 1
        ancestor[column] = parent[column]
    for column in range(size):
        counts[parent[column]] += counts[column]
    return counts[:size]


@njit(cache=True, nogil=True)
def _elimination_tree(indptr: Array, indices: Array) -> Array:
    """Each column's parent; that of a root is the matrix's size."""
    size = indptr.size - 1
    parent = np.full(size, size)
    shortcut = np.full(size, size)
    for row in range(size):
        for node in indices[indptr[row] : indptr[row + 1]]:
            while node < row:
                above = shortcut[node]
                shortcut[node] = row
                if above == size:
                    parent[node] = row
                node = above
    return parent


@njit(cache=True, nogil=True)
def _postorder(parent: Array) -> Array:
    size = parent.size
    descendants = np.ones(size + 1, np.int64)
    for node in range(size):
        descendants[parent[node]] += descendants[node]
    free = np.zeros(size + 1, np.int64)
    order = np.empty(size, np.int64)
    for node in range(size - 1, -1, -1):
        free[node] = free[parent[node]]
        free[parent[node]] += descendants[node]
        order[free[node] + descendants[node] - 1] = node
    return order
