"""The orthonormal cosine transform (DCT-II) of many lines at once, one line to each SIMD lane.

SciPy takes its lines one at a time, at several times the cost. Here two real lines make one
complex Fourier transform of their own length (Makhoul, 1980), which works in place by decimation
in frequency. A buffer has a row for each cell of a line: the real lanes, and then the imaginary.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops.convolution import fft_workers
from lsqfront_server.engine.backend.lanes import WIDTH, interleaved, load, store
from lsqfront_server.engine.backend.threads import (
    even_edges,
    inlined,
    kernel,
    over_ranges,
    unsigned,
)

ROW = 2 * WIDTH
KERNELS_FROM = 4096
"""On fewer cells, the time goes on the call."""
LARGEST_RADIX, LONGEST = 400, 16_384
"""A prime factor p costs p operations a cell, and a longer line's buffers leave the cache."""


def cosine_transform(values: Array, axes: Iterable[int], inverse: bool = False) -> Array:
    """It may overwrite `values`."""
    for axis in axes:
        values = np.ascontiguousarray(values)
        length, stride = values.shape[axis], math.prod(values.shape[axis + 1 :])
        lines = values.size // length
        has_lanes = lines >= WIDTH and not 1 < stride < WIDTH and values.size >= KERNELS_FROM
        if not (has_lanes and 1 < length <= LONGEST and max(_radices(length)) <= LARGEST_RADIX):
            transform, workers = (
                scipy.fft.idct if inverse else scipy.fft.dct,
                fft_workers(values.size),
            )
            values = transform(values, axis=axis, norm="ortho", overwrite_x=True, workers=workers)
            continue
        batches = -(-lines // ROW) if stride == 1 else lines // stride * -(-stride // ROW)
        edges = even_edges(batches, values)
        over_ranges(
            _transform, edges, values.ravel(), stride, inverse, *_plan(length, values.dtype)
        )
    return values


@lru_cache(maxsize=32)
def _radices(length: int) -> tuple[int, ...]:
    radices = []
    for radix in (4, *range(2, math.isqrt(length) + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return (*radices, length) if length > 1 else tuple(radices)


@lru_cache(maxsize=32)
def _plan(length: int, precision: np.dtype) -> tuple[Array, ...]:
    """The radices; the row of each cell, and of each frequency; the roots of 1; the phases."""
    radices, cells = _radices(length), np.arange(length)
    folded = np.where(cells % 2, length - 1 - cells // 2, cells // 2)
    reversed_digits = cells.reshape(radices).T.ravel()
    roots = np.exp(-2j * np.pi * cells / length)
    phases = np.exp(0.5j * np.pi * cells / length) / np.sqrt(np.where(cells, 2, 4) * length)
    tables = (each.view(float).reshape(-1, 2).astype(precision) for each in (roots, phases))
    return np.array(radices), ROW * folded, ROW * reversed_digits, *tables


@inlined
def _pair(buffer: Array, start: int) -> tuple[Array, Array]:
    return load(buffer, start), load(buffer, start + WIDTH)


@inlined
def _put(buffer: Array, start: int, real: Array, imaginary: Array) -> None:
    store(buffer, start, real)
    store(buffer, start + WIDTH, imaginary)


@inlined
def _times(table: Array, k: int, real: Array, imaginary: Array) -> tuple[Array, Array]:
    c, s = table[k, 0], table[k, 1]
    return c * real - s * imaginary, s * real + c * imaginary


@inlined
def _put_turned(work: Array, at: int, roots: Array, k: int, real: Array, imaginary: Array) -> None:
    real, imaginary = _times(roots, k, real, imaginary)
    _put(work, at, real, imaginary)


@kernel
def _fourier(work: Array, spare: Array, radices: Array, roots: Array) -> None:
    length = block = len(roots)
    for radix in radices:
        span, turn = block // radix, length // block
        step = ROW * span
        for first in range(0, length, block):
            for j in range(span):
                at, k = ROW * (first + j), j * turn
                (ar, ai), (br, bi) = _pair(work, at), _pair(work, at + step)
                if radix == 4:
                    (cr, ci), (dr, di) = _pair(work, at + 2 * step), _pair(work, at + 3 * step)
                    ar, ai, cr, ci = ar + cr, ai + ci, ar - cr, ai - ci
                    br, bi, dr, di = br + dr, bi + di, bi - di, dr - br
                    _put(work, at, ar + br, ai + bi)
                    _put_turned(work, at + step, roots, k, cr + dr, ci + di)
                    _put_turned(work, at + 2 * step, roots, 2 * k, ar - br, ai - bi)
                    _put_turned(work, at + 3 * step, roots, 3 * k, cr - dr, ci - di)
                elif radix == 2:
                    _put(work, at, ar + br, ai + bi)
                    _put_turned(work, at + step, roots, k, ar - br, ai - bi)
                else:
                    _odd_butterfly(work, spare, at, step, radix, roots, k, span * turn)
        block = span


@inlined
def _odd_butterfly(
    work: Array, spare: Array, at: int, step: int, radix: int, roots: Array, k: int, angle: int
) -> None:
    """Mirrored rows share their cosines and sines, both going in and coming out."""
    ar, ai = total_r, total_i = _pair(work, at)
    for r in range(1, radix // 2 + 1):
        (br, bi), (cr, ci) = _pair(work, at + r * step), _pair(work, at + (radix - r) * step)
        _put(spare, ROW * r, br + cr, bi + ci)
        _put(spare, ROW * (radix - r), br - cr, bi - ci)
        total_r, total_i = total_r + (br + cr), total_i + (bi + ci)
    _put(work, at, total_r, total_i)
    for q in range(1, radix // 2 + 1):
        even_r, even_i, odd_r, odd_i, power = ar, ai, ar - ar, ai - ai, 0
        for r in range(1, radix // 2 + 1):
            power += q * angle
            power -= len(roots) * (power >= len(roots))
            cosine, sine = roots[unsigned(power), 0], roots[unsigned(power), 1]
            (br, bi), (cr, ci) = _pair(spare, ROW * r), _pair(spare, ROW * (radix - r))
            even_r, even_i = even_r + cosine * br, even_i + cosine * bi
            odd_r, odd_i = odd_r + sine * cr, odd_i + sine * ci
        _put_turned(work, at + q * step, roots, q * k, even_r - odd_i, even_i + odd_r)
        mirror = radix - q
        _put_turned(work, at + mirror * step, roots, mirror * k, even_r + odd_i, even_i - odd_r)


@kernel
def _copy_rows(
    source: Array, start: int, gap: int, target: Array, to: int, apart: int, rows: int, width: int
) -> None:
    for row in range(rows):
        if width == ROW:
            real, imaginary = _pair(source, start + row * gap)
            _put(target, to + row * apart, real, imaginary)
        else:
            for k in range(width):
                target[to + row * apart + k] = source[start + row * gap + k]


@kernel
def _copy_transposed(
    source: Array,
    start: int,
    gap: int,
    target: Array,
    to: int,
    apart: int,
    rows: int,
    width: int,
    spare: Array,
) -> None:
    """Two rounds of interleaving transpose a tile's rows in fours, and two more finish it."""
    for row in range(0, rows, WIDTH):
        for column in range(0, width, WIDTH):
            at, out = start + row * gap + column, to + column * apart + row
            if row + WIDTH <= rows and column + WIDTH <= width:
                _interleave_twice(source, at, gap, spare, 0, WIDTH)
                _interleave_twice(spare, 0, WIDTH, target, out, apart)
                continue
            for i in range(min(WIDTH, rows - row)):
                for k in range(min(WIDTH, width - column)):
                    target[out + k * apart + i] = source[at + i * gap + k]


@inlined
def _interleave_twice(source: Array, at: int, gap: int, target: Array, to: int, apart: int) -> None:
    for i in range(4):
        a, b = interleaved(load(source, at + i * gap), load(source, at + (i + 8) * gap))
        c, d = interleaved(load(source, at + (i + 4) * gap), load(source, at + (i + 12) * gap))
        (a, c), (b, d) = interleaved(a, c), interleaved(b, d)
        store(target, to + 4 * i * apart, a)
        store(target, to + (4 * i + 1) * apart, c)
        store(target, to + (4 * i + 2) * apart, b)
        store(target, to + (4 * i + 3) * apart, d)


@kernel
def _transform(
    first: int,
    stop: int,
    values: Array,
    stride: int,
    inverse: bool,
    radices: Array,
    cells: Array,
    frequencies: Array,
    roots: Array,
    phases: Array,
) -> None:
    """Some batches of `ROW` lines, whose cells are `stride` apart."""
    length, size = len(roots), ROW * max(len(roots), WIDTH)
    memory = np.empty(2 * size + WIDTH, values.dtype)
    aligned = -np.intp(memory.ctypes.data // values.itemsize) % WIDTH
    lines, work = memory[aligned : aligned + size], memory[aligned + size :]
    row = np.intp(ROW)  # A literal would be compiled for by itself.
    for batch in range(first, stop):
        if stride == 1:
            start, count = batch * ROW * length, min(ROW, values.size // length - batch * ROW)
        else:
            plane, column = divmod(batch, -(-stride // ROW))
            start, count = plane * length * stride + column * ROW, min(ROW, stride - column * ROW)
        zero = start - start
        if count < ROW:
            lines[:] = 0
        if stride == 1:
            _copy_transposed(values, start, length, lines, zero, row, count, length, work)
        else:
            _copy_rows(values, start, stride, lines, zero, row, length, count)
        for k in range(length):
            a, b = _pair(lines, ROW * k)
            if inverse:  # With the parts swapped, so that the forward transform serves.
                c, d = _pair(lines, ROW * (length - k) if k else 0)
                a, b = _times(phases, k, a + d, b - c) if k else _times(phases, k, a + a, b + b)
                _put(work, ROW * k, b, a)
            else:
                _put(work, cells[k], a, b)
        _fourier(work, lines, radices, roots)
        for k in range(length):
            if inverse:
                b, a = _pair(work, frequencies[cells[k] // ROW])
            else:
                a, b = _pair(work, frequencies[k])
                c, d = _pair(work, frequencies[length - k if k else 0])
                cosine, sine = phases[k, 0], phases[k, 1]
                a, b = cosine * (a + c) + sine * (b - d), cosine * (b + d) + sine * (c - a)
            _put(lines, ROW * k, a, b)
        if stride == 1:
            _copy_transposed(lines, zero, row, values, start, length, length, count, work)
        else:
            _copy_rows(lines, zero, row, values, start, stride, length, count)
