"""Passes over a trajectory whose steps are joined in blocks, between the `edges`.

Within a block the input is uₜ = Rₜv, where Rₜ turns the heading of the block's middle step into
that of step t. Where either heading is zero, Rₜ is the identity.
"""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel


@inlined
def _turn(headings: Array, t: int, middle: int, R: Array) -> None:
    """By two reflections: across the middle heading, and across the bisector."""
    m, cosine = len(R), 0.0
    for i in range(m):
        cosine += headings[t, i] * headings[middle, i]
    share = 1 / (1 + cosine) if cosine > 0 else 0.0
    for i in range(m):
        for j in range(m):
            own, other = headings[t, i] + headings[middle, i], headings[t, j] + headings[middle, j]
            turned = 2 * headings[t, i] * headings[middle, j] - share * own * other
            R[i, j] = (i == j) + (turned if share else 0.0)


@kernel
def joined(A: Array, B: Array, headings: Array, edges: Array) -> Array:
    """Each block's own A and B, side by side."""
    n, m = B.shape[1:]
    found, R = np.zeros((edges.size - 1, n, n + m)), np.empty((m, m))
    old, new = np.empty((n, n + m)), np.empty((n, n + m))
    for block in range(edges.size - 1):
        new[:] = np.eye(n, n + m)
        for t in range(edges[block], edges[block + 1]):
            a, b, old, new = min(t, len(A) - 1), min(t, len(B) - 1), new, old
            _turn(headings, t, (edges[block] + edges[block + 1]) // 2, R)
            for i in range(n):
                for j in range(n + m):
                    total = 0.0
                    for k in range(n):
                        total += A[a, i, k] * old[k, j]
                    for k in range(m if j >= n else 0):
                        total += B[b, i, k] * R[k, j - n]
                    new[i, j] = total
        found[block] = new
    return found


@kernel
def costates(A: Array, B: Array, edges: Array, last: Array) -> tuple[Array, Array]:
    """The multipliers λ of the dynamics at each step, from those of each block's last; and Bᵀλ."""
    n, m = B.shape[1:]
    found, primers = np.zeros((edges[-1], n)), np.zeros((edges[-1], m))
    for block in range(edges.size - 1):
        found[edges[block + 1] - 1] = last[block]
        for t in range(edges[block + 1] - 1, edges[block] - 1, -1):
            a, b = min(t, len(A) - 1), min(t, len(B) - 1)
            for k in range(n):
                for i in range(m):
                    primers[t, i] += B[b, k, i] * found[t, k]
                for i in range(n if t > edges[block] else 0):
                    found[t - 1, i] += A[a, k, i] * found[t, k]
    return found, primers


@kernel
def simulated(
    A: Array, B: Array, headings: Array, edges: Array, coarse: Array, v: Array
) -> tuple[Array, Array, Array]:
    """The states, the inputs, and by how much each block misses the `coarse` state at its end."""
    n, m = B.shape[1:]
    states, inputs = np.zeros((edges[-1] + 1, n)), np.zeros((edges[-1], m))
    misses, R = np.empty((len(v), n)), np.empty((m, m))
    states[0] = coarse[0]
    for block in range(len(v)):
        for t in range(edges[block], edges[block + 1]):
            a, b = min(t, len(A) - 1), min(t, len(B) - 1)
            _turn(headings, t, (edges[block] + edges[block + 1]) // 2, R)
            for i in range(m):
                for j in range(m):
                    inputs[t, i] += R[i, j] * v[block, j]
            for i in range(n):
                total = 0.0
                for k in range(m):
                    total += B[b, i, k] * inputs[t, k]
                for k in range(n):
                    total += A[a, i, k] * states[t, k]
                states[t + 1, i] = total
        misses[block] = states[edges[block + 1]] - coarse[block + 1]
        states[edges[block + 1]] = coarse[block + 1]
    return states, inputs, misses
