"""The Kalman filter and smoother as a factor of a trajectory's Newton system.

Each row measures the state or the input at one time, and has the `phase` 2t or 2t + 1. The inputs
are the process noise, whose covariance is the inverse of their cost. A row that reaches back in
time measures copies of the earlier entries, which the state carries along. A stack of matrices has
one for each time, or one for all.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel, summing_kernel
from lsqfront_server.engine.convex.row_kernels import Rows

Schedule: TypeAlias = tuple[Array, Array]
"""Where each phase begins among the rows, and the rows in order of phase."""
Factor: TypeAlias = tuple[Array, Array, Array, Array]
"""The covariances of each state and input after its rows, and each row's gain and precision."""
Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""A zero for each state and each input, so that the compiler knows how many; or else empty."""

CANCELLED = 1e-13
"""A variance or pivot this far below those that it came from is rounding, and is raised to that."""
LEAST_VARIANCE, LEAST_COST = 1e-12, 1e-10
"""Stand in for a zero: in an exact row that no input moves, and for an input with no cost."""
BLAS_FROM = 8
"""With fewer states, a call to BLAS takes longer than the product."""


@kernel
def phases(rows: Rows, times: Array, components: Array, states: int, depths: Array) -> Array:
    """Each row's phase. Raises `depths` to the steps that the rows reach back for a component."""
    indptr, indices, _ = rows
    found = np.zeros(indptr.size - 1, np.int64)
    for row in range(found.size):
        earliest, latest = np.int64(1) << 62, np.int64(0)
        for entry in range(indptr[row], indptr[row + 1]):
            phase = 2 * np.int64(times[indices[entry]]) + (components[indices[entry]] >= states)
            earliest, latest = min(earliest, phase), max(latest, phase)
        if earliest < latest:
            latest += latest % 2
            for entry in range(indptr[row], indptr[row + 1]):
                component = components[indices[entry]]
                depths[component] = max(depths[component], latest // 2 - times[indices[entry]])
        found[row] = latest
    return found


@kernel
def slots(
    rows: Rows, phase: Array, times: Array, components: Array, states: int, copies: Array
) -> Array:
    """Each entry's place in the state or input. `copies` has each component's first copy."""
    indptr, indices, _ = rows
    found = np.empty(indices.size, np.uint16)
    for row in range(phase.size):
        for entry in range(indptr[row], indptr[row + 1]):
            component, lag = components[indices[entry]], phase[row] // 2 - times[indices[entry]]
            found[entry] = (
                copies[component] + lag - 1 if lag else component - phase[row] % 2 * states
            )
    return found


@kernel
def schedule(phase: Array, count: int) -> Schedule:
    """Leaves out the rows whose phase is negative."""
    first = np.zeros(count + 2, np.uint32)
    for own in phase:
        if own >= 0:
            first[own + 2] += 1
    for k in range(count):
        first[k + 2] += first[k + 1]
    order = np.empty(first[count + 1], np.uint32)
    for row in range(phase.size):
        if phase[row] >= 0:
            order[first[phase[row] + 1]] = row
            first[phase[row] + 1] += 1
    return first, order


@inlined
def _sandwich(
    left: Array, at: int, middle: Array, time: int, work: Array, out: Array, n: int, k: int
) -> None:
    """Sets `out` to M X Mᵀ, for the n × k matrix M of the stack `left` and X of `middle`."""
    if n >= BLAS_FROM:
        np.dot(left[at], middle[time], work)
        np.dot(work, left[at].T, out)
    else:
        for i in range(n):
            for j in range(k):
                total = 0.0
                for m in range(k):
                    total += left[at, i, m] * middle[time, j, m]
                work[i, j] = total
            for j in range(i + 1):
                total = 0.0
                for m in range(k):
                    total += work[i, m] * left[at, j, m]
                out[i, j] = total


@inlined
def _measure(
    rows: Rows, row: int, noise: float, P: Array, t: int, n: int, work: Array, gains: Array, k: int
) -> float:
    """Updates a covariance by one row, and returns its precision. `work[1]` holds the priors."""
    indptr, places, values = rows
    for i in range(n):
        work[0, i] = 0.0
    own = level = 0.0
    for entry in range(indptr[row], indptr[row + 1]):
        level += values[entry] ** 2 * work[1, places[entry]]
        for i in range(n):
            work[0, i] += values[entry] * P[t, places[entry], i]
    for entry in range(indptr[row], indptr[row + 1]):
        own += values[entry] * work[0, places[entry]]
    if noise < 0:
        noise = min(noise, -own * (1 + CANCELLED))
    elif not noise + own > CANCELLED * level:
        noise = max(10 * CANCELLED * level, abs(2 * own)) or LEAST_VARIANCE
    precision = 1 / (noise + own)
    for i in range(n):
        gains[k, i] = gain = work[0, i] * precision
        for j in range(n):
            P[t, i, j] -= gain * work[0, j]
    only = indptr[row]
    if indptr[row + 1] == only + 1 and values[only]:  # This entry's own need no subtraction.
        share = noise / values[only]
        for i in range(n):
            P[t, places[only], i] = P[t, i, places[only]] = gains[k, i] * share
    return precision


@inlined
def _invert(U: Array, t: int, m: int, work: Array) -> bool:
    """In place, by Gauss-Jordan sweeps. Says whether the matrix was safely definite."""
    is_definite = True
    for k in range(m):
        work[1, k] = U[t, k, k]
    for k in range(m):
        pivot = U[t, k, k]
        if not pivot > 1e3 * CANCELLED * work[1, k]:
            pivot, is_definite = LEAST_COST * (work[1, k] or 1.0), False
        inverse, U[t, k, k] = 1 / pivot, 1.0
        for j in range(m):
            U[t, k, j] *= inverse
        for i in range(m):
            factor = U[t, i, k]
            if i != k and factor:
                U[t, i, k] = 0.0
                for j in range(m):
                    U[t, i, j] -= factor * U[t, k, j]
    return is_definite


@summing_kernel
def factorize(
    A: Array,
    B: Array,
    rows: Rows,
    timing: Schedule,
    variance: Array,
    has_cost: Array,
    factor: Factor,
    sizes: Sizes,
) -> bool:
    """Says whether every input has a cost. `has_cost` marks the rows of terms and losses."""
    (indptr, places, values), (first, order), (P, U, gains, precisions) = rows, timing, factor
    n, m = len(sizes[0]) or B.shape[1], len(sizes[1]) or B.shape[2]
    carried, pushed = np.zeros((n, n)), np.zeros((n, n))
    square, oblong, work = np.empty((n, n)), np.empty((n, m)), np.empty((2, max(n, m)))
    is_definite = True
    for t in range(len(P)):
        for i in range(n):
            for j in range(i + 1):
                P[t, i, j] = P[t, j, i] = carried[i, j] + pushed[i, j]
            work[1, i] = P[t, i, i]
        for k in range(first[2 * t], first[2 * t + 1]):
            precisions[k], noise = 0.0, variance[order[k]]
            if noise < np.inf:
                precisions[k] = _measure(rows, order[k], noise, P, t, n, work, gains, k)
        if t == len(U):
            break
        for i in range(m):
            for j in range(m):
                U[t, i, j] = 0.0
        for k in range(first[2 * t + 1], first[2 * t + 2]):
            row, precisions[k] = order[k], 0.0
            if (has_cost[row] and variance[row]) or variance[row] < 0:
                # A negative precision marks a row of the prior, which has its weight for a gain.
                precisions[k], gains[k, 0] = -1.0, -1 / variance[row]
                for entry in range(indptr[row], indptr[row + 1]):
                    weighted = gains[k, 0] * values[entry]
                    for other in range(indptr[row], indptr[row + 1]):
                        U[t, places[entry], places[other]] -= weighted * values[other]
        is_definite &= _invert(U, t, m, work)
        for i in range(m):
            work[1, i] = U[t, i, i]
        for k in range(first[2 * t + 1], first[2 * t + 2]):
            noise = variance[order[k]]
            if not precisions[k] and noise < np.inf:
                precisions[k] = _measure(rows, order[k], noise, U, t, m, work, gains, k)
        _sandwich(A, min(t, len(A) - 1), P, t, square, carried, n, n)
        _sandwich(B, min(t, len(B) - 1), U, t, oblong, pushed, n, m)
    return is_definite


@inlined
def _filter(
    rows: Rows, row: int, k: int, factor: Factor, v: Array, dy: Array, mean: Array, t: int, n: int
) -> None:
    """Moves a mean by one row, and leaves the weighted innovation in dy."""
    indptr, places, values = rows
    innovation = -v[row]
    for entry in range(indptr[row], indptr[row + 1]):
        innovation += values[entry] * mean[t, places[entry]]
    for i in range(n):
        mean[t, i] -= factor[2][k, i] * innovation
    dy[row] = innovation * factor[3][k]


@inlined
def _smooth(rows: Rows, row: int, k: int, gains: Array, dy: Array, costate: Array, n: int) -> None:
    """Finishes one row's multiplier, and takes its share from the costate."""
    indptr, places, values = rows
    total = dy[row]
    for i in range(n):
        total += gains[k, i] * costate[i]
    dy[row] = total
    for entry in range(indptr[row], indptr[row + 1]):
        costate[places[entry]] -= values[entry] * total


@inlined
def _shift(mean: Array, P: Array, t: int, gradient: Array, n: int, out: Array) -> None:
    for i in range(n):
        total = mean[t, i]
        for j in range(n):
            total += P[t, i, j] * gradient[j]
        out[i] = total


@summing_kernel
def solve(
    A: Array,
    B: Array,
    rows: Rows,
    timing: Schedule,
    columns: Array,
    edges: tuple[int, int],
    factor: Factor,
    f: Array,
    v: Array,
    means: tuple[Array, Array, Array],
    dx: Array,
    dy: Array,
    sizes: Sizes,
) -> None:
    """`columns` has each component's first column and stride; `edges`, the first rows of the
    start and of the dynamics. `means` is room for each time's state, input and input's gradient.
    dy must come in as zeros.
    """
    (indptr, places, values), (first, order), (P, U, gains, precisions) = rows, timing, factor
    n, m = len(sizes[0]) or B.shape[1], len(sizes[1]) or B.shape[2]
    states = len(sizes[0]) or len(columns) - m
    s, u, g = means
    p, later, q, by_state, by_input = (
        np.zeros(n),
        np.zeros(n),
        np.empty(m),
        np.zeros(n),
        np.empty(m),
    )
    for t in range(len(P)):
        a, b = min(max(t - 1, 0), len(A) - 1), min(max(t - 1, 0), len(B) - 1)
        own = edges[1] + (t - 1) * states if t else edges[0]
        for i in range(n):
            total = v[own + i] if i < states else 0.0
            if t:
                for j in range(n):
                    total += A[a, i, j] * by_state[j]
                for j in range(m):
                    total += B[b, i, j] * by_input[j]
            s[t, i] = total
        for k in range(first[2 * t], first[2 * t + 1]):
            if precisions[k]:
                _filter(rows, order[k], k, factor, v, dy, s, t, n)
        if t == len(U):
            break
        for i in range(states):
            p[i] = f[columns[i, 0] + t * columns[i, 1]]
        _shift(s, P, t, p, n, by_state)
        for i in range(m):
            u[t, i], q[i] = 0.0, f[columns[states + i, 0] + t * columns[states + i, 1]]
        for k in range(first[2 * t + 1], first[2 * t + 2]):
            if precisions[k] > 0:
                _filter(rows, order[k], k, factor, v, dy, u, t, m)
            elif precisions[k]:
                row = order[k]
                for entry in range(indptr[row], indptr[row + 1]):
                    q[places[entry]] -= values[entry] * gains[k, 0] * v[row]
        for i in range(m):
            g[t, i] = q[i]
        _shift(u, U, t, q, m, by_input)
    for t in range(len(P) - 1, -1, -1):
        for i in range(n):
            later[i], p[i] = p[i], f[columns[i, 0] + t * columns[i, 1]] if i < states else 0.0
        if t < len(U):
            a, b = min(t, len(A) - 1), min(t, len(B) - 1)
            for i in range(m):
                q[i] = g[t, i]
            for j in range(n):
                for i in range(n):
                    p[i] += A[a, j, i] * later[j]
                for i in range(m):
                    q[i] += B[b, j, i] * later[j]
            _shift(u, U, t, q, m, by_input)
            for i in range(m):
                dx[columns[states + i, 0] + t * columns[states + i, 1]] = by_input[i]
            for k in range(np.int64(first[2 * t + 2]) - 1, np.int64(first[2 * t + 1]) - 1, -1):
                if precisions[k] > 0:
                    _smooth(rows, order[k], k, gains, dy, q, m)
                elif precisions[k]:
                    row = order[k]
                    miss = v[row]
                    for entry in range(indptr[row], indptr[row + 1]):
                        miss -= values[entry] * by_input[places[entry]]
                    dy[row] = gains[k, 0] * miss
        _shift(s, P, t, p, n, by_state)
        for k in range(np.int64(first[2 * t + 1]) - 1, np.int64(first[2 * t]) - 1, -1):
            if precisions[k]:
                _smooth(rows, order[k], k, gains, dy, p, n)
        own = edges[1] + (t - 1) * states if t else edges[0]
        for i in range(states):
            dx[columns[i, 0] + t * columns[i, 1]], dy[own + i] = by_state[i], p[i]
