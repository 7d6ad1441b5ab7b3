"""The Kalman filter as a factor of a trajectory's optimality conditions, and their residual.

With states s, inputs u, costates p and a multiplier z for each row c at time t, they are

    sₜ₊₁ − A sₜ − B uₜ = dₜ₊₁,  s₀ = d₀        R uₜ − Bᵀpₜ₊₁ = gₜ
    pₜ − Aᵀpₜ₊₁ + Σ c z = fₜ                    c·sₜ − slack z = v

A stack of matrices has one for each time, or one for all.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.extended import two_sum
from lsqfront_server.engine.backend.extended_kernels import times
from lsqfront_server.engine.backend.threads import exact_kernel, inlined, summing_kernel, unsigned

CANCELLED = 1e-11
"""A variance this far below those that it came from has too few digits left."""
BLAS_FROM = 8
"""With fewer states, a call to BLAS takes longer than the product."""

_two_sum = inlined(two_sum)


class TimedRows(NamedTuple):
    """Rows in order of time. Those at time t run from `first[t]` to `first[t + 1]`."""

    first: Array
    places: Array
    """Where each row's entries are in `C`."""
    C: Array
    slack: Array
    values: Array


class Factor(NamedTuple):
    covariances: Array
    """Of the state at each time, after that time's rows."""
    gains: Array
    precisions: Array
    """One over each row's variance; 0 for an exact row that no input moves."""


class Unknowns(NamedTuple):
    """They also hold a right-hand side: d, g, f and v, in this order."""

    s: Array
    u: Array
    p: Array
    z: Array


@inlined
def _at(stack: Array, time: int) -> int:
    return min(unsigned(time), unsigned(len(stack) - 1))  # type: ignore[return-value]


@summing_kernel
def _transform(left: Array, time: int, middle: Array, place: int, work: Array, out: Array) -> None:
    """Sets `out[0]` to M X Mᵀ, for M of the stack `left` and a symmetric X of `middle`."""
    height, width = left.shape[1:]
    t, k = _at(left, time), _at(middle, place)
    if height >= BLAS_FROM:
        np.dot(left[t], middle[k], work)
        np.dot(work, left[t].T, out[0])
        return
    for i in range(height):
        for j in range(width):
            total = 0.0
            for m in range(width):
                total += left[t, i, m] * middle[k, j, m]
            work[i, j] = total
        for j in range(i + 1):
            total = 0.0
            for m in range(width):
                total += work[i, m] * left[t, j, m]
            out[0, i, j] = total


@summing_kernel
def factorize(A: Array, B: Array, R_inverse: Array, rows: TimedRows, factor: Factor) -> bool:
    """Fills in the factor, given R⁻¹, and says whether it kept enough digits."""
    first, places, C, slack, _ = rows
    P, gains, precisions = factor
    n, m = B.shape[1:]
    carried, pushed = np.zeros((1, n, n)), np.zeros((1, n, n))
    square, oblong = np.empty((n, n)), np.empty((n, m))
    spread, peaks = np.empty(n), np.zeros(n)
    for t in range(len(P)):
        if t:
            _transform(A, t - 1, P, t - 1, square, carried)
            if t <= max(len(B), len(R_inverse)):
                _transform(B, t - 1, R_inverse, t - 1, oblong, pushed)
        for i in range(n):
            for j in range(i + 1):
                P[t, i, j] = P[t, j, i] = carried[0, i, j] + pushed[0, i, j]
            peaks[i] = max(peaks[i], P[t, i, i])
        for r in range(first[t], first[t + 1]):
            c, variance = places[r], slack[r]
            level, entries, only = 0.0, 0, 0
            for i in range(n):
                spread[i] = 0.0
            for j in range(n):
                entry = C[c, j]
                if entry:
                    level += entry * entry * peaks[j]
                    entries, only = entries + 1, j
                    for i in range(n):
                        spread[i] += entry * P[t, j, i]
            for i in range(n):
                variance += C[c, i] * spread[i]
            if not CANCELLED * level <= variance < np.inf:
                return False
            precision = 1 / variance if variance else 0.0
            precisions[r] = precision
            for i in range(n):
                gain = spread[i] * precision
                gains[r, i] = gain
                for j in range(n):
                    P[t, i, j] -= gain * spread[j]
            if entries == 1:  # What is left of this state's covariances needs no subtraction.
                for i in range(n):
                    P[t, only, i] = P[t, i, only] = gains[r, i] * slack[r] / C[c, only]
    return True


@summing_kernel
def solve(
    A: Array, B: Array, R_inverse: Array, rows: TimedRows, factor: Factor, side: Unknowns
) -> None:
    """Overwrites a right-hand side with its solution."""
    first, places, C, _, _ = rows
    P, gains, precisions = factor
    s, u, p, z = side
    n, m = B.shape[1:]
    by_state, by_input = np.empty(n), np.empty(m)
    for t in range(len(s)):
        for r in range(first[t], first[t + 1]):
            innovation = -z[r]
            for i in range(n):
                innovation += C[places[r], i] * s[t, i]
            for i in range(n):
                s[t, i] -= gains[r, i] * innovation
            z[r] = innovation * precisions[r]
        if t == len(u):
            break
        a, b, k = _at(A, t), _at(B, t), _at(R_inverse, t)
        for i in range(n):
            total = s[t, i]
            for j in range(n):
                total += P[t, i, j] * p[t, j]
            by_state[i] = total
        for i in range(m):
            total = 0.0
            for j in range(m):
                total += R_inverse[k, i, j] * u[t, j]
            by_input[i] = total
        for i in range(n):
            total = s[t + 1, i]
            for j in range(n):
                total += A[a, i, j] * by_state[j]
            for j in range(m):
                total += B[b, i, j] * by_input[j]
            s[t + 1, i] = total
    for done in range(len(s)):
        t = len(s) - 1 - done
        if done:
            a, b, k = _at(A, t), _at(B, t), _at(R_inverse, t)
            for i in range(m):
                by_input[i] = u[t, i]
            for j in range(n):
                later = p[t + 1, j]
                for i in range(n):
                    p[t, i] += A[a, j, i] * later
                for i in range(m):
                    by_input[i] += B[b, j, i] * later
            for i in range(m):
                total = 0.0
                for j in range(m):
                    total += R_inverse[k, i, j] * by_input[j]
                u[t, i] = total
        for i in range(n):
            total = s[t, i]
            for j in range(n):
                total += P[t, i, j] * p[t, j]
            s[t, i] = total
        for back in range(first[t + 1] - first[t]):
            r = first[t + 1] - unsigned(1) - back
            total = z[r]
            for i in range(n):
                total += gains[r, i] * p[t, i]
            z[r] = total
            for i in range(n):
                p[t, i] -= C[places[r], i] * total


@inlined
def _added(high: float, low: float, left: float, right: float) -> tuple[float, float]:
    """high + low + left × right, to about 32 digits."""
    term, lost = times(left, right, 0.0)
    total, carry = _two_sum(high, term)
    return total, low + (carry + lost)


@exact_kernel
def residual(
    A: Array, B: Array, on_states: TimedRows, on_inputs: TimedRows, x: Unknowns, out: Unknowns
) -> None:
    """Fills in `out`, whose `s` comes in as d. R and g are those of the rows on the inputs."""
    first, places, C, slack, values = on_states
    input_first, input_places, D, input_slack, input_values = on_inputs
    s, u, p, z = x
    d, g, f, v = out
    n, m = B.shape[1:]
    f_low, g_low = np.empty(n), np.empty(m)
    for i in range(n):
        d[0, i] -= s[0, i]
    for t in range(len(s)):
        for i in range(n):
            f[t, i], f_low[i] = -p[t, i], 0.0
        for r in range(first[t], first[t + 1]):
            high, low = _added(values[r], 0.0, slack[r], z[r])
            for i in range(n):
                entry = -C[places[r], i]
                if entry:
                    high, low = _added(high, low, entry, s[t, i])
                    f[t, i], f_low[i] = _added(f[t, i], f_low[i], entry, z[r])
            v[r] = high + low
        if t < len(u):
            a, b = _at(A, t), _at(B, t)
            for i in range(m):
                g[t, i] = g_low[i] = 0.0
            for r in range(input_first[t], input_first[t + 1]):
                high, low = input_values[r], 0.0
                for i in range(m):
                    entry = D[input_places[r], i]
                    if entry:
                        high, low = _added(high, low, -entry, u[t, i])
                weighted, lost = times(1 / input_slack[r], high, low)
                for i in range(m):
                    entry = D[input_places[r], i]
                    if entry:
                        g[t, i], g_low[i] = _added(
                            g[t, i], g_low[i] + entry * lost, entry, weighted
                        )
            for j in range(n):
                high, low = _two_sum(d[t + 1, j], -s[t + 1, j])
                later = p[t + 1, j]
                for i in range(n):
                    entry = A[a, j, i]
                    if entry:
                        high, low = _added(high, low, entry, s[t, i])
                        f[t, i], f_low[i] = _added(f[t, i], f_low[i], entry, later)
                for i in range(m):
                    entry = B[b, j, i]
                    if entry:
                        high, low = _added(high, low, entry, u[t, i])
                        g[t, i], g_low[i] = _added(g[t, i], g_low[i], entry, later)
                d[t + 1, j] = high + low
            for i in range(m):
                g[t, i] += g_low[i]
        for i in range(n):
            f[t, i] += f_low[i]
