"""The dense work of a multifrontal Cholesky factor, on a run of supernodes.

A supernode of `width` columns with `below` further rows stores a column-major panel of
width + below rows, and hands its parent the lower triangle of a below × below update.
Indices are unsigned, which spares a test for negative ones and lets the loops vectorise.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types, uint64
from numba.extending import get_cython_function_address

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import inlined, summing_kernel

_SMALL = 6000
"""Below this many multiplications a front, plain loops beat three calls into BLAS."""


def _routine(library: str, name: str, arguments: int) -> Any:
    """A Fortran routine from SciPy, linked by name so that its callers can be cached."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    binding.add_symbol(f"lsqfront_{name}", address)
    return types.ExternalFunction(f"lsqfront_{name}", types.void(*[types.uintp] * arguments))


_potrf = _routine("lapack", "dpotrf", 5)
_trsm = _routine("blas", "dtrsm", 11)
_syrk = _routine("blas", "dsyrk", 10)
_gemm = _routine("blas", "dgemm", 13)
_LETTERS = np.frombuffer(b"LRTN", dtype=np.uint8).copy()
_SCALARS = np.array([1.0, -1.0, 0.0])


@inlined
def _subtract(out: Array, at: int, factor: float, values: Array, start: int, count: int) -> None:
    for i in range(uint64(count)):
        out[uint64(at) + i] -= factor * values[uint64(start) + i]


@inlined
def _clear(values: Array, start: int, count: int) -> None:
    for i in range(uint64(count)):
        values[uint64(start) + i] = 0.0


@summing_kernel
def _eliminate_small(panel: Array, update: Array, width: int, below: int) -> bool:
    height = width + below
    for j in range(width):
        at = j * height + j
        for k in range(j):
            _subtract(panel, at, panel[k * height + j], panel, k * height + j, height - j)
        if not panel[at] > 0:
            return False
        scale = 1 / np.sqrt(panel[at])
        for i in range(uint64(height - j)):
            panel[uint64(at) + i] *= scale
    for j in range(below):
        _clear(update, j * below + j, below - j)
        for k in range(width):
            start = k * height + width + j
            _subtract(update, j * below + j, panel[start], panel, start, below - j)
    return True


@summing_kernel
def _eliminate_large(panel: Array, update: Array, width: int, below: int, sizes: Array) -> bool:
    sizes[0], sizes[1], sizes[2] = width, below, width + below
    k, u, m, info = [sizes.ctypes.data + uint64(4 * i) for i in range(4)]
    lower, right, transposed, plain = [_LETTERS.ctypes.data + uint64(i) for i in range(4)]
    one, minus_one, zero = [_SCALARS.ctypes.data + uint64(8 * i) for i in range(3)]
    top = panel.ctypes.data
    _potrf(lower, k, top, m, info)
    if below and not sizes[3]:
        rest = top + uint64(8 * width)
        _trsm(right, lower, transposed, plain, u, k, one, top, m, rest, m)
        _syrk(lower, plain, u, k, minus_one, rest, m, zero, update.ctypes.data, u)
    return bool(sizes[3] == 0)


@summing_kernel
def factor(
    first: int,
    stop: int,
    matrix: tuple[Array, Array, Array],
    layout: Any,
    panels: Array,
    updates: Array,
    is_wanted: Array,
) -> bool:
    """Factors these supernodes, whose children are done. False if a pivot is not positive.

    It also gives up once another thread has cleared the flag in `is_wanted`.
    """
    indptr, indices, values = matrix
    rows, row_starts, columns = layout.rows, layout.row_starts, layout.column_starts
    order, place, children = layout.order, layout.place, layout.children
    local = np.empty(order.size, np.uint32)
    mapped = np.empty(order.size, np.uint32)
    sizes = np.empty(4, np.int32)
    for node in range(first, stop):
        if not is_wanted[0]:
            return False
        start, width = columns[node], columns[node + 1] - columns[node]
        below = row_starts[node + 1] - row_starts[node]
        height = width + below
        panel, update = panels[layout.panel_starts[node] :], updates[layout.update_starts[node] :]
        for i in range(width):
            local[start + i] = i
        for i in range(below):
            local[rows[row_starts[node] + i]] = width + i
        _clear(panel, 0, width * height)
        for j in range(width):
            for entry in range(indptr[order[start + j]], indptr[order[start + j] + 1]):
                row = place[indices[entry]]
                if row >= start + j:
                    panel[j * height + local[row]] = values[entry]
        # The children add to the panel before it is eliminated, and to the update afterwards.
        for is_late in range(2):
            target, stride, skip = (update, below, width) if is_late else (panel, height, 0)
            for sibling in range(layout.child_starts[node], layout.child_starts[node + 1]):
                child = children[sibling]
                count = row_starts[child + 1] - row_starts[child]
                for i in range(count):
                    mapped[i] = local[rows[row_starts[child] + i]]
                for j in range(count):
                    if (mapped[j] >= width) == is_late:
                        to = uint64((mapped[j] - skip) * stride - skip)
                        source = uint64(layout.update_starts[child] + j * count)
                        for k in range(uint64(j), uint64(count)):
                            target[to + mapped[k]] += updates[source + k]
            if is_late:
                break
            if width * height * height < _SMALL:
                if not _eliminate_small(panel, update, width, below):
                    return False
            elif not _eliminate_large(panel, update, width, below, sizes):
                return False
    return True


@summing_kernel
def forward(
    first: int, stop: int, layout: Any, panels: Array, x: Array, rhs: Array, shift: int
) -> None:
    """x = L⁻¹ rhs, from x = 0. A share's changes to the trunk land further on, in its own space."""
    rows, row_starts, columns = layout.rows, layout.row_starts, layout.column_starts
    work, trunk, order = np.empty(layout.tallest), layout.trunk_start, layout.order
    for node in range(first, stop):
        start, width = columns[node], columns[node + 1] - columns[node]
        below = row_starts[node + 1] - row_starts[node]
        height, at = width + below, layout.panel_starts[node]
        for i in range(uint64(width)):
            work[i] = x[uint64(start) + i] + rhs[order[uint64(start) + i]]
        _clear(work, width, below)
        for k in range(width):
            work[k] /= panels[at + k * height + k]
            _subtract(work, k + 1, work[k], panels, at + k * height + k + 1, height - k - 1)
        for i in range(uint64(width)):
            x[uint64(start) + i] = work[i]
        for i in range(uint64(below)):
            row = rows[uint64(row_starts[node]) + i]
            x[uint64(row + shift * (row >= trunk))] += work[uint64(width) + i]


@summing_kernel
def backward(first: int, stop: int, layout: Any, panels: Array, x: Array, out: Array) -> None:
    """Solves with Lᵀ in place, and writes x to `out` in the original order."""
    rows, row_starts, columns = layout.rows, layout.row_starts, layout.column_starts
    work, order = np.empty(layout.tallest), layout.order
    for node in range(stop - 1, first - 1, -1):
        start, width = columns[node], columns[node + 1] - columns[node]
        below = row_starts[node + 1] - row_starts[node]
        height, at = width + below, layout.panel_starts[node]
        for i in range(uint64(width)):
            work[i] = x[uint64(start) + i]
        for i in range(uint64(below)):
            work[uint64(width) + i] = x[rows[uint64(row_starts[node]) + i]]
        for k in range(width - 1, -1, -1):
            total, column = work[k], uint64(at + k * height)
            for i in range(uint64(k + 1), uint64(height)):
                total -= work[i] * panels[column + i]
            work[k] = total / panels[column + uint64(k)]
        for i in range(uint64(width)):
            x[uint64(start) + i] = out[order[uint64(start) + i]] = work[i]


@summing_kernel
def solve_columns(
    first: int, stop: int, layout: Any, panels: Array, rhs: Array, out: Array
) -> None:
    """Both solves, for these columns of `rhs`. To BLAS, each row of x is a column."""
    rows, row_starts, columns = layout.rows, layout.row_starts, layout.column_starts
    count, nodes = stop - first, columns.size - 1
    x, work = np.empty((len(rhs), count)), np.empty((layout.tallest, count))
    for i in range(len(rhs)):
        for c in range(uint64(count)):
            x[i, c] = rhs[layout.order[i], uint64(first) + c]
    sizes = np.empty(4, np.int32)
    k, u, m, n = [sizes.ctypes.data + uint64(4 * i) for i in range(4)]
    lower, right, transposed, plain = [_LETTERS.ctypes.data + uint64(i) for i in range(4)]
    one, minus_one, zero = [_SCALARS.ctypes.data + uint64(8 * i) for i in range(3)]
    for turn in range(2 * nodes):
        node = min(turn, 2 * nodes - 1 - turn)
        start, width = columns[node], columns[node + 1] - columns[node]
        below = row_starts[node + 1] - row_starts[node]
        sizes[0], sizes[1], sizes[2], sizes[3] = width, below, width + below, count
        top = panels.ctypes.data + uint64(8 * layout.panel_starts[node])
        rest, own = top + uint64(8 * width), x.ctypes.data + uint64(8 * start * count)
        under, others = rows[row_starts[node] :], work.ctypes.data
        if turn < nodes:
            _trsm(right, lower, transposed, plain, n, k, one, top, m, own, n)
            _gemm(plain, transposed, n, u, k, one, own, n, rest, m, zero, others, n)
            for i in range(below):
                for c in range(count):
                    x[under[i], c] -= work[i, c]
        else:
            for i in range(below):
                for c in range(count):
                    work[i, c] = x[under[i], c]
            _gemm(plain, plain, n, k, u, minus_one, others, n, rest, m, one, own, n)
            _trsm(right, lower, plain, plain, n, k, one, top, m, own, n)
    for i in range(len(rhs)):
        for c in range(uint64(count)):
            out[layout.order[i], uint64(first) + c] = x[i, c]
