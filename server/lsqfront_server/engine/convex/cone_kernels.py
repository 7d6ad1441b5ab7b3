"""The algebra of the interior point's cones, with the scaling of Nesterov and Todd (1997).

A vector holds an entry for each finite side of a linear limit, and then for each ball its radius
and its rows. With E the map from rows to such vectors, the slack is s = h − ERx.

The radius of a loss's ball is an unknown with a price, so its multiplier stays at that price and
the rest of the ball is eliminated in terms of W². Huber's loss adds a variance in series with that.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, kernel, summing_kernel
from lsqfront_server.engine.convex.row_kernels import Rows, dot, set_radial_row

Cones: TypeAlias = tuple[Array, Array, Array, Array, Array, Array]
"""Each side's row and sign; each ball's first entry (and an end), first row, radial row, and
Huber's variance, which is 0 for an "l1" loss and negative where the radius has no price."""
Scaling: TypeAlias = tuple[Array, Array]
"""z / s on the sides, then the unit scaling point w of each ball; and each ball's 1 / η²."""

STIFF = 1e4
"""Times the heaviest term."""


@inlined
def _inner(left: Array, right: Array, head: int, stop: int) -> float:
    """Of the entries after the head."""
    total = 0.0
    for k in range(head + 1, stop):
        total += left[k] * right[k]
    return total


@inlined
def _determinant(u: Array, head: int, stop: int) -> float:
    length = np.sqrt(_inner(u, u, head, stop))
    return (u[head] - length) * (u[head] + length)


@summing_kernel
def scale(rows: Rows, cones: Cones, s: Array, z: Array, scaling: Scaling, variance: Array) -> None:
    """Sets the scaling, and adds W⁻² to the limits' rows, whose variances come in infinite."""
    (sides, _, heads, firsts, radials, series), (w, weights) = cones, scaling
    for k in range(sides.size):
        w[k] = z[k] / s[k]
        variance[sides[k]] = 1 / (1 / variance[sides[k]] + w[k])
    normal = np.empty(s.size - sides.size)
    for ball in range(firsts.size):
        head, stop, first = heads[ball], heads[ball + 1], firsts[ball]
        s_size, z_size = np.sqrt(_determinant(s, head, stop)), np.sqrt(_determinant(z, head, stop))
        cosine = (s[head] * z[head] + _inner(s, z, head, stop)) / (s_size * z_size)
        half = 1 / np.sqrt(2 + 2 * cosine)
        s_share, z_share = half / s_size, half / z_size
        w[head], weights[ball] = s[head] * s_share + z[head] * z_share, z_size / s_size
        for k in range(head + 1, stop):
            w[k] = normal[k - head - 1] = s[k] * s_share - z[k] * z_share
            variance[first + k - head - 1] = s_size / z_size + max(series[ball], 0.0)
        length = np.sqrt(_inner(w, w, head, stop))
        across, radial = variance[first], 2 * length**2 * s_size / z_size
        if series[ball] >= 0 and stop == head + 2:
            variance[first] += radial
            continue
        for k in range(stop - head - 1 if length else 0):
            normal[k] /= length
        set_radial_row(rows, first, first + stop - head - 1, radials[ball], normal)
        if series[ball] < 0:
            variance[radials[ball]] = 1 / (2 * weights[ball] * length**2)
        elif radial > 1e-16 * across:  # A negative variance takes precision away along the radius.
            variance[radials[ball]] = -across * (1 + across / radial)


@inlined
def _weigh(
    scaling: Scaling, ball: int, head: int, stop: int, u: Array, q: Array, out: Array
) -> None:
    """Sets `out` to q − W⁻²u on one ball."""
    w, weight = scaling[0], scaling[1][ball]
    along = 2 * (w[head] * u[head] - _inner(w, u, head, stop))
    out[head] = q[head] - weight * (along * w[head] - u[head])
    for k in range(head + 1, stop):
        out[k] = q[k] - weight * (u[k] - along * w[k])


@summing_kernel
def set_targets(
    cones: Cones, scaling: Scaling, variance: Array, offset: Array, q: Array, v: Array, work: Array
) -> None:
    """Sets the limits' rows of v so that dy = Eᵀdz, for dz = q − W⁻²ds and ds = offset − ER dx."""
    (sides, signs, heads, firsts, radials, series), (w, weights) = cones, scaling
    for row in sides:
        v[row] = 0.0
    for k in range(sides.size):
        v[sides[k]] -= signs[k] * (q[k] - w[k] * offset[k]) * variance[sides[k]]
    for ball in range(firsts.size):
        head, stop = heads[ball], heads[ball + 1]
        if series[ball] >= 0:
            along, total = 2 * (w[head] * q[head] + _inner(w, q, head, stop)), 0.0
            for k in range(head + 1, stop):
                target = offset[k] - (q[k] + along * w[k]) / weights[ball]
                v[firsts[ball] + k - head - 1], total = target, total + w[k] * target
            is_used = variance[radials[ball]] < 0
            v[radials[ball]] = total / np.sqrt(_inner(w, w, head, stop)) if is_used else 0.0
            continue
        _weigh(scaling, ball, head, stop, offset, q, work)
        squared, along = _inner(w, w, head, stop), _inner(w, work, head, stop)
        share = 2 * along / (1 + 2 * squared)
        for k in range(head + 1, stop):
            v[firsts[ball] + k - head - 1] = (share * w[k] - work[k]) / weights[ball]
        v[radials[ball]] = (
            -along / (np.sqrt(squared) * (1 + 2 * squared) * weights[ball]) if along else 0.0
        )


@summing_kernel
def recover(
    rows: Rows, cones: Cones, scaling: Scaling, dx: Array, offset: Array, q: Array
) -> tuple[Array, Array]:
    """ds and dz, as in `set_targets`."""
    sides, signs, heads, firsts, _, series = cones
    ds, dz = np.empty(q.size), np.empty(q.size)
    for k in range(sides.size):
        ds[k] = offset[k] - signs[k] * dot(rows, sides[k], dx)
        dz[k] = q[k] - scaling[0][k] * ds[k]
    for ball in range(firsts.size):
        head, stop = heads[ball], heads[ball + 1]
        ds[head] = offset[head]
        for k in range(head + 1, stop):
            ds[k] = offset[k] - dot(rows, firsts[ball] + k - head - 1, dx)
        if series[ball] < 0:
            _weigh(scaling, ball, head, stop, ds, q, dz)
    return ds, dz


@kernel
def match_multipliers(
    cones: Cones, scaling: Scaling, variance: Array, dy: Array, q: Array, ds: Array, dz: Array
) -> None:
    """Takes a stiff limit's step from dy, since its weight would magnify the rounding of dx.

    It also finishes the steps of the balls with a price.
    """
    (sides, signs, heads, firsts, radials, series), (w, weights) = cones, scaling
    for k in range(sides.size):
        dy[sides[k]] -= signs[k] * dz[k]
    for k in range(sides.size):
        if w[k] > STIFF and w[k] * variance[sides[k]] > 0.5:
            dz[k] += signs[k] * dy[sides[k]]
            ds[k] = (q[k] - dz[k]) / w[k]
    for ball in range(firsts.size):
        head, stop, weight = heads[ball], heads[ball + 1], weights[ball]
        squared, radial = _inner(w, w, head, stop), dy[radials[ball]]
        share, along = radial / np.sqrt(squared) if radial else 0.0, w[head] * q[head]
        if series[ball] < 0:
            if squared > STIFF:
                for k in range(head + 1, stop):
                    share += w[k] * (dy[firsts[ball] + k - head - 1] - dz[k]) / squared
                dz[head] -= share * w[head]
                for k in range(head + 1, stop):
                    dz[k] += share * w[k]
            continue
        for k in range(head + 1, stop):
            dz[k] = dy[firsts[ball] + k - head - 1] + share * w[k]
            along += w[k] * (q[k] - dz[k])
        is_stiff = weight * max(series[ball], 1.0) > STIFF * (1 + 2 * squared)
        for k in range(head + 1, stop):
            if is_stiff:
                ds[k] = (q[k] - dz[k] + 2 * along * w[k]) / weight
            else:
                ds[k] += series[ball] * dz[k]
        ds[head] = (q[head] / weight + 2 * w[head] * _inner(w, ds, head, stop)) / (1 + 2 * squared)
        dz[head] = 0.0


@summing_kernel
def set_multipliers(cones: Cones, z: Array, y: Array) -> None:
    """Sets the limits' rows of y to Eᵀz."""
    sides, signs, heads, firsts, radials, _ = cones
    for row in sides:
        y[row] = 0.0
    for k in range(sides.size):
        y[sides[k]] += signs[k] * z[k]
    for ball in range(firsts.size):
        y[radials[ball]] = 0.0
        for k in range(heads[ball] + 1, heads[ball + 1]):
            y[firsts[ball] + k - heads[ball] - 1] = z[k]


@summing_kernel
def shrinkage(cones: Cones, u: Array, du: Array) -> float:
    """One over the longest step that stays within the cones."""
    sides, heads = cones[0], cones[2]
    worst = 0.0
    for k in range(sides.size):
        if -du[k] > worst * u[k]:
            worst = -du[k] / u[k]
    for ball in range(heads.size - 1):
        head, stop = heads[ball], heads[ball + 1]
        constant = _determinant(u, head, stop)
        linear = u[head] * du[head] - _inner(u, du, head, stop)
        square = du[head] ** 2 - _inner(du, du, head, stop)
        worst = max(worst, (np.sqrt(max(linear**2 - constant * square, 0.0)) - linear) / constant)
    return worst


@inlined
def _hyperbolic(
    w: Array, sign: float, factor: float, u: Array, head: int, stop: int, out: Array
) -> None:
    """Sets `out` to factor × W̄u for the unit scaling W̄, or to its inverse for a sign of −1."""
    along, first = sign * _inner(w, u, head, stop), u[head]
    out[head] = factor * (w[head] * first + along)
    share = sign * (first + along / (1 + w[head]))
    for k in range(head + 1, stop):
        out[k] = factor * (u[k] + share * w[k])


@summing_kernel
def corrector(
    cones: Cones,
    scaling: Scaling,
    s: Array,
    z: Array,
    ds: Array,
    dz: Array,
    aims: Array,
    weight: float,
) -> Array:
    """The q that aims at these products, with Mehrotra's term. Overwrites ds and dz."""
    sides, heads, w = cones[0], cones[2], scaling[0]
    q = np.empty(s.size)
    for k in range(sides.size):
        q[k] = (aims[k] - weight * ds[k] * dz[k]) / s[k] - z[k]
    for ball in range(heads.size - 1):
        head, stop = heads[ball], heads[ball + 1]
        root = np.sqrt(scaling[1][ball])
        _hyperbolic(w, -1.0, root, ds, head, stop, ds)
        _hyperbolic(w, 1.0, 1 / root, dz, head, stop, dz)
        first = aims[sides.size + ball] - weight * (
            ds[head] * dz[head] + _inner(ds, dz, head, stop)
        )
        for k in range(head + 1, stop):
            ds[k] = -weight * (ds[head] * dz[k] + dz[head] * ds[k])
        _hyperbolic(w, 1.0, 1 / root, z, head, stop, dz)  # λ, by which ds is now divided.
        ds[head] = (dz[head] * first - _inner(dz, ds, head, stop)) / _determinant(dz, head, stop)
        for k in range(head + 1, stop):
            ds[k] = (ds[k] - ds[head] * dz[k]) / dz[head]
        _hyperbolic(w, -1.0, root, ds, head, stop, q)
        for k in range(head, stop):
            q[k] -= z[k]
    return q


@summing_kernel
def is_closing(cones: Cones, s: Array, z: Array, ds: Array, dz: Array) -> Array:
    """Marks the cones whose slack falls faster than their multiplier: Tapia's indicator.

    A ball with a price is marked if its radius falls to zero.
    """
    sides, heads, series = cones[0], cones[2], cones[5]
    found = np.empty(sides.size + heads.size - 1, np.bool_)
    for k in range(sides.size):
        found[k] = ds[k] * z[k] < dz[k] * s[k]
    for ball in range(heads.size - 1):
        head, stop = heads[ball], heads[ball + 1]
        if series[ball] >= 0:
            change = -2 * _inner(z, dz, head, stop) - _inner(dz, dz, head, stop)
            found[sides.size + ball] = ds[head] * _determinant(z, head, stop) < change * s[head]
            continue
        change = 2 * (s[head] * ds[head] - _inner(s, ds, head, stop))
        change += ds[head] ** 2 - _inner(ds, ds, head, stop)
        found[sides.size + ball] = change * z[head] < dz[head] * _determinant(s, head, stop)
    return found
