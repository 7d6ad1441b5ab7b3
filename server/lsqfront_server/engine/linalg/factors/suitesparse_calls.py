"""AMD and SuiteSparseQR, with the long calls in the `background`.

scikit-sparse never releases the GIL. So those go through ctypes, to the libraries that it loaded.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_size_t
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.memory import as_memory_error
from lsqfront_server.engine.backend.refusals import Unsuited

ORDERING_SECONDS = 3e-7
"""For each entry of a matrix."""
_COMMON_BYTES = 1 << 16
"""Ample for a `cholmod_common`, which has under 3,000."""
_LONG, _REAL, _BY_AMD = 2, 1, 5
"""CHOLMOD_LONG, CHOLMOD_REAL and SPQR_ORDERING_AMD."""


class _Matrix(ctypes.Structure):
    """A `cholmod_sparse`."""

    _fields_ = (
        *((name, c_size_t) for name in ("nrow", "ncol", "nzmax")),
        *((name, POINTER(c_int64)) for name in ("p", "i", "nz")),
        *((name, POINTER(c_double)) for name in ("x", "z")),
        *((name, c_int) for name in ("stype", "itype", "xtype", "dtype", "sorted", "packed")),
    )


def amd_order(matrix: Sparse) -> Array:
    """Approximate minimum degree, for a symmetric CSC matrix."""
    from sksparse import amd

    name = "amd_order" if matrix.indices.itemsize == 4 else "amd_l_order"
    if not (library := _direct(amd, name, ORDERING_SECONDS * matrix.nnz)):
        return np.asarray(amd.amd(matrix))
    order = np.empty(matrix.shape[0], matrix.indices.dtype)
    size = np.ctypeslib.as_ctypes_type(order.dtype)(order.size)
    arrays = [_pointer(array) for array in (matrix.indptr, matrix.indices, order)]
    if background.hand_over(lambda: library[name](size, *arrays, None, None)) < 0:
        raise MemoryError("There is no room to order the matrix.")
    return order


def qr_triangle(matrix: Sparse, seconds: float) -> tuple[Sparse, Array]:
    """R of a tall CSC matrix, and the order of its columns."""
    from sksparse import spqr

    if library := _direct(spqr, "SuiteSparseQR_C", seconds):
        return background.hand_over(lambda: _triangle(library, matrix))
    try:
        with as_memory_error():
            triangle, order = spqr.spqr(matrix, mode="r", order="amd", tol=0.0)
    except spqr.SPQRError as error:
        raise Unsuited(f"its QR factorisation failed: {error}") from None
    return triangle[: matrix.shape[1]].tocsc(), order


def _direct(module: ModuleType, name: str, seconds: float) -> Any:
    """None for a short call, and on Windows, where a module does not show its libraries' names."""
    library = ctypes.CDLL(module.__file__) if background.is_needed(seconds) else None
    return library if hasattr(library, name) else None


def _triangle(library: Any, matrix: Sparse) -> tuple[Sparse, Array]:
    size = matrix.shape[1]
    matrix.sum_duplicates()
    indptr, indices = (_pointer(a.astype(np.int64)) for a in (matrix.indptr, matrix.indices))
    arrays = indptr, indices, None, _pointer(matrix.data), None
    given = _Matrix(*matrix.shape, matrix.nnz, *arrays, 0, _LONG, _REAL, 0, True, True)
    common = (c_double * (_COMMON_BYTES // 8))()
    found, order = POINTER(_Matrix)(), POINTER(c_int64)()
    library.cholmod_l_start(common)
    try:
        inputs = _BY_AMD, c_double(0.0), c_int64(size), 0, byref(given), None, None
        outputs = None, None, byref(found), byref(order), None, None, None
        library.SuiteSparseQR_C(*inputs, *outputs, common)
        if not found:
            raise Unsuited("its QR factorisation failed")
        starts = _copied(found.contents.p, size + 1)
        index_type = sp.get_index_dtype(maxval=max(starts[-1], size))
        rows = _copied(found.contents.i, starts[-1], index_type)
        parts = _copied(found.contents.x, starts[-1]), rows, starts.astype(index_type)
        return sp.csc_array(parts, (size, size)), _copied(order, size) if order else np.arange(size)
    finally:
        library.cholmod_l_free_sparse(byref(found), common)
        library.cholmod_l_free(c_size_t(size), c_size_t(8), order, common)
        library.cholmod_l_finish(common)


def _pointer(array: Array) -> Any:
    """It keeps the array alive."""
    kind = np.ctypeslib.as_ctypes_type(array.dtype)
    return np.ascontiguousarray(array).ctypes.data_as(POINTER(kind))


def _copied(pointer: Any, count: int, dtype: Any = None) -> Array:
    return np.array(np.ctypeslib.as_array(pointer, (count,)), dtype)
