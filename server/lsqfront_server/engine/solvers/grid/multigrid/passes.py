"""The passes of CG over the finest grid, each fused so that it reads its arrays once."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel, summing_kernel

PINNED = 1e6
"""The equation of a heavier cell is scaled down to this mass, which keeps its solution."""


@kernel
def laplacian(first: int, stop: int, x: Array, links: Array, out: Array) -> None:
    row = np.empty(x.shape[2])
    for i in range(first, stop):
        for j in range(x.shape[1]):
            _laplacian_row(x, i, j, links, row)
            for k in range(row.size):
                out[i, j, k] = row[k]


@summing_kernel
def measure(
    first: int,
    stop: int,
    x: Array,
    links: Array,
    source: Array,
    target: Array,
    weights: Array,
    scale: float,
    per_unit: float,
    mass: Array,
    residual: Array,
) -> tuple[float, float, float, float, float]:
    """Sets the mass, scale · weights, and the residual of x in units of 1 / per_unit.

    Returns, in those units, Σw(target − x), Σw(target − x)², xᵀLx, xᵀx and Σresidual². The
    source is empty where there is none, and only then is the third sum of any use.
    """
    lx = np.empty(x.shape[2])
    level = x[0, 0, 0]  # L ignores a constant, and taking one off spares xᵀLx its cancellation.
    balance = fit = roughness = size = squares = 0.0
    for i in range(first, stop):
        for j in range(x.shape[1]):
            _laplacian_row(x, i, j, links, lx)
            if source.size:
                for k in range(lx.size):
                    lx[k] -= source[i, j, k]
            for k in range(lx.size):
                here, weight = x[i, j, k], np.float64(weights[i, j, k])
                heavy = scale * weight
                capped = heavy if heavy < PINNED else PINNED
                shrink = PINNED / (heavy if heavy > PINNED else PINNED)
                misfit = _scaled(target[i, j, k], here, per_unit)
                curvature, value = _scaled(lx[k], 0.0, per_unit), _scaled(here, 0.0, per_unit)
                remainder = capped * misfit - shrink * curvature
                mass[i, j, k], residual[i, j, k] = capped, remainder
                balance += weight * misfit
                fit += weight * misfit * misfit
                roughness += _scaled(here, level, per_unit) * curvature
                size += value * value
                squares += remainder * remainder
    return balance, fit, roughness, size, squares


@kernel
def _scaled(value: float, level: float, factor: float) -> float:
    """Compiled apart, so that a summing kernel cannot reorder it."""
    return (value - level) * factor


@kernel
def turn(
    first: int, stop: int, z: Array, width: int, links: Array, mass: Array, beta: float,
    p: Array, q: Array,
) -> float:  # fmt: skip
    """Sets p = z + beta p and q = Hz + beta q, which is Hp. Returns pᵀq."""
    lx = np.empty(width, z.dtype)
    kept = z.dtype.type(beta)
    curvature = 0.0
    for i in range(first, stop):
        for j in range(z.shape[1]):
            _laplacian_row(z, i, j, links, lx)
            if beta == 0:
                for k in range(width):
                    p[i, j, k] = z[i, j, k]
                    q[i, j, k] = mass[i, j, k] * z[i, j, k] + lx[k]
            else:
                for k in range(width):
                    p[i, j, k] = z[i, j, k] + kept * p[i, j, k]
                    q[i, j, k] = mass[i, j, k] * z[i, j, k] + lx[k] + kept * q[i, j, k]
            curvature += _row_dot(p, q, i, j)
    return curvature


@kernel
def advance(
    first: int, stop: int, alpha: float, p: Array, q: Array, is_first: bool, change: Array, r: Array
) -> float:
    """Adds alpha p to the change and takes alpha q from r. Returns change·change."""
    length = p.dtype.type(alpha)
    squares = 0.0
    for i in range(first, stop):
        for j in range(p.shape[1]):
            if is_first:
                for k in range(p.shape[2]):
                    change[i, j, k] = 0
            for k in range(p.shape[2]):
                change[i, j, k] += length * p[i, j, k]
                r[i, j, k] -= length * q[i, j, k]
            squares += _row_dot(change, change, i, j)
    return squares


@kernel
def add_change(
    first: int, stop: int, x: Array, change: Array, shift: float, unit: float, out: Array
) -> None:
    for i in range(first, stop):
        for j in range(x.shape[1]):
            for k in range(x.shape[2]):
                out[i, j, k] = x[i, j, k] + unit * (change[i, j, k] + shift)


@summing_kernel
def _row_dot(a: Array, b: Array, i: int, j: int) -> float:
    total = a.dtype.type(0)
    for k in range(a.shape[2]):
        total += a[i, j, k] * b[i, j, k]
    return float(total)


@kernel
def _laplacian_row(x: Array, i: int, j: int, links: Array, out: Array) -> None:
    """One row of Lx, as a sum of differences, which stays accurate where x is nearly flat."""
    slabs, rows, width = x.shape[0], x.shape[1], out.size
    # At the border a cell stands in for its missing neighbour, which adds nothing.
    before, after = max(i - 1, 0), min(i + 1, slabs - 1)
    above, below = max(j - 1, 0), min(j + 1, rows - 1)
    real = out.dtype.type
    by_slab, by_row, by_column = real(links[1, 0, 0]), real(links[0, 1, 0]), real(links[0, 0, 1])
    for k in range(width - 2):
        here = x[i, j, k + 1]
        along = (here - x[i, j, k]) + (here - x[i, j, k + 2])
        across = (here - x[before, j, k + 1]) + (here - x[after, j, k + 1])
        out[k + 1] = by_column * along + by_slab * across
    for end, inner in ((0, 1), (width - 1, width - 2)):
        here = x[i, j, end]
        across = (here - x[before, j, end]) + (here - x[after, j, end])
        out[end] = by_column * (here - x[i, j, inner]) + by_slab * across
    if rows > 1:
        for k in range(width):
            out[k] += by_row * ((x[i, j, k] - x[i, above, k]) + (x[i, j, k] - x[i, below, k]))
    if links[1, 0, 1] == 0:
        return
    for slab in range(before, after + 1):
        for row in range(above, below + 1):
            if slab == i and row == j:
                continue
            straight = real(links[abs(slab - i), abs(row - j), 0])
            slanted = real(links[abs(slab - i), abs(row - j), 1])
            if slab != i and row != j:
                for k in range(width):
                    out[k] += straight * (x[i, j, k] - x[slab, row, k])
            for k in range(width - 1):
                out[k] += slanted * (x[i, j, k] - x[slab, row, k + 1])
            for k in range(width - 1):
                out[k + 1] += slanted * (x[i, j, k + 1] - x[slab, row, k])
