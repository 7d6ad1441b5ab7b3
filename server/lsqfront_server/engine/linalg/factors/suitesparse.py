"""AMD and SuiteSparseQR (Davis, 2011), from the libraries that scikit-sparse loads, if it is there.

Its own wrappers never release the GIL, and would hold up Ctrl-C. So the calls go through ctypes.
"""

from __future__ import annotations

import ctypes
import re
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_size_t
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import background

OLDEST = (0, 5)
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


def is_usable() -> bool:
    return not obstacle()


@cache
def obstacle() -> str:
    """Why scikit-sparse cannot be used, or nothing if it can."""
    try:
        import sksparse

        version = getattr(sksparse, "__version__", "of unknown version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
            return f"scikit-sparse {version} is too old: {OLDEST[0]}.{OLDEST[1]} or later is needed"
        _libraries()
    except Exception as error:  # A build for another NumPy raises ValueError, among others.
        if isinstance(error, ModuleNotFoundError) and error.name == "sksparse":
            return "scikit-sparse is absent"
        return f"scikit-sparse cannot be loaded: {error}"
    return ""


def amd_order(structure: Sparse) -> Array:
    """Approximate minimum degree, for a symmetric pattern."""
    order = np.empty(structure.shape[0], structure.indices.dtype)
    routine = _libraries()[0]["amd_order" if order.itemsize == 4 else "amd_l_order"]
    size = np.ctypeslib.as_ctypes_type(order.dtype)(order.size)
    arrays = [_pointer(array) for array in (structure.indptr, structure.indices, order)]
    if background.call(ORDERING_SECONDS * structure.nnz, routine, size, *arrays, None, None) < 0:
        raise MemoryError("There is no room to order the matrix.")
    return order


def qr_triangle(matrix: Sparse, seconds: float) -> tuple[Sparse, Array]:
    """R of a tall CSC matrix, and the order of its columns."""
    return background.call(seconds, _triangle, _libraries()[1], matrix)


@cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """AMD and SPQR. It fails on Windows, where a module does not show its libraries' names."""
    from sksparse import amd, spqr

    ordering, qr = ctypes.CDLL(amd.__file__), ctypes.CDLL(spqr.__file__)
    # SuiteSparse would print its warnings on standard output, where a command's results go.
    qr.SuiteSparse_config_printf_func_set(None)
    return ordering, qr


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
            raise MemoryError("There is no room for the QR factor.")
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
