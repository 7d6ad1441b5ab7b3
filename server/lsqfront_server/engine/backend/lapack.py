"""`scipy.linalg.lapack`, and other dense algebra, with the long calls in the `background`.

Many of SciPy's wrappers hold the GIL. For those, a long call goes straight to the same routine.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import blas, cython_blas, cython_lapack, lapack

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.backend.background import PRODUCT_SECONDS


def __getattr__(name: str) -> Any:
    globals()[name] = routine = getattr(lapack, name)
    return routine


def dpotrf(
    a: Array, lower: bool = False, clean: bool = True, overwrite_a: bool = False
) -> tuple[Array, int]:
    if not background.is_needed(_seconds(a) / 3):
        return lapack.dpotrf(a, lower=lower, clean=clean, overwrite_a=overwrite_a)
    a = _columns(a, overwrite_a)
    failed = _lapack("dpotrf", _triangle(lower), len(a), a, len(a))
    for k, line in enumerate((a if lower else a.T).T if clean else ()):
        line[:k] = 0
    return a, failed


def cho_factor(a: Array) -> tuple[Array, bool]:
    """For `scipy.linalg.cho_solve`, from the lower triangle. It may overwrite the matrix."""
    factor, failed = dpotrf(a, lower=True, clean=False, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return factor, True


def dposv(
    a: Array, b: Array, lower: bool = False, overwrite_a: bool = False
) -> tuple[Array, Array, int]:
    if not background.is_needed(_seconds(a) / 3):
        return lapack.dposv(a, b, lower=lower, overwrite_a=overwrite_a)
    factor, failed = dpotrf(a, lower, False, overwrite_a)
    return factor, b if failed else lapack.dpotrs(factor, b, lower=lower)[0], failed


def dpstrf(
    a: Array, tol: float = -1.0, lower: bool = False, overwrite_a: bool = False
) -> tuple[Array, Array, int, int]:
    if not background.is_needed(_seconds(a) / 3):
        return lapack.dpstrf(a, tol, lower=lower, overwrite_a=overwrite_a)
    a, size = _columns(a, overwrite_a), len(a)
    pivots, rank, work = np.zeros(size, np.intc), np.zeros(1, np.intc), np.empty(2 * size)
    failed = _lapack("dpstrf", _triangle(lower), size, a, size, pivots, rank, float(tol), work)
    return a, pivots, int(rank[0]), failed


def dsygst(a: Array, b: Array, lower: bool = False, overwrite_a: bool = False) -> tuple[Array, int]:
    if not background.is_needed(_seconds(a)):
        return lapack.dsygst(a, b, lower=lower, overwrite_a=overwrite_a)
    a, size = _columns(a, overwrite_a), len(a)
    return a, _lapack("dsygst", 1, _triangle(lower), size, a, size, _columns(b, True), size)


def dtrtri(a: Array, lower: bool = False) -> tuple[Array, int]:
    if not background.is_needed(_seconds(a) / 3):
        return lapack.dtrtri(a, lower=lower)
    a = _columns(a, False)
    return a, _lapack("dtrtri", _triangle(lower), "N", len(a), a, len(a))


def dgeqrf(a: Array, *arguments: Any, **named: Any) -> Any:
    return background.call(2 * _seconds(a), lapack.dgeqrf, a, *arguments, **named)


def dgeqp3(a: Array, *arguments: Any, **named: Any) -> Any:
    return background.call(8 * _seconds(a), lapack.dgeqp3, a, *arguments, **named)


def dgetrf(a: Array, **named: Any) -> Any:
    return background.call(_seconds(a), lapack.dgetrf, a, **named)


def dormqr(side: str, transpose: str, a: Array, tau: Array, block: Array, work: int) -> Any:
    seconds = 4 * PRODUCT_SECONDS * block.size * tau.size
    return background.call(seconds, lapack.dormqr, side, transpose, a, tau, block, work)


def dgesvd(a: Array, full_matrices: bool = True, overwrite_a: bool = False) -> Any:
    if not background.is_needed(seconds := 20 * _seconds(a)):
        return lapack.dgesvd(a, full_matrices=full_matrices, overwrite_a=overwrite_a)
    return *background.call(seconds, np.linalg.svd, a, full_matrices), 0


def back_substituted(lower: Array, block: Array) -> Array:
    """L⁻ᵀ times a block, which may be overwritten."""
    if not background.is_needed(_seconds(block)):
        return blas.dtrsm(1.0, lower, block, lower=True, trans_a=True, overwrite_b=True)
    block, size = _columns(block, True), len(block)
    given = 1.0, _columns(lower, True), size, block, size
    _call(cython_blas, "dtrsm", *"LLTN", *block.shape, *given)
    return block


def eigh(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """By divide and conquer, from the lower triangle."""
    if not background.is_needed(5 * _seconds(a)):
        return scipy.linalg.eigh(
            a, driver="evd", overwrite_a=overwrite_a, check_finite=check_finite
        )
    a, size = _columns(np.asarray_chkfinite(a), overwrite_a), len(a)
    floats, integers, _ = map(int, lapack.dsyevd_lwork(size))
    values, work = np.empty(size), (np.empty(floats), floats, np.empty(integers, np.intc), integers)
    if _lapack("dsyevd", "V", "L", size, a, size, values, *work):
        raise np.linalg.LinAlgError("The eigenvalues did not converge.")
    return values, a


def by_numpy(decompose: Any, a: Array, *arguments: Any, **named: Any) -> Any:
    """A function of `numpy.linalg`. Those release the GIL."""
    return background.call(10 * _seconds(a), decompose, a, *arguments, **named)


def _seconds(a: Array) -> float:
    return PRODUCT_SECONDS * a.size * min(a.shape)


def _columns(a: Array, may_share: bool) -> Array:
    return np.array(a, float, order="F", copy=None if may_share and a.flags.writeable else True)


def _triangle(lower: bool) -> str:
    return "L" if lower else "U"


def _lapack(name: str, *arguments: Any) -> int:
    info = np.zeros(1, np.intc)
    _call(cython_lapack, name, *arguments, info)
    return int(info[0])


def _call(library: Any, name: str, *arguments: Any) -> None:
    """A Fortran routine from SciPy's Cython interface. ctypes releases the GIL."""
    capsule, pointer = library.__pyx_capi__[name], ctypes.c_void_p
    named = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    opened = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, pointer)
    address = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, named(capsule))
    routine = ctypes.CFUNCTYPE(None, *[pointer] * len(arguments))(address)
    kinds: dict[type, Any] = {int: np.intc, float: float, str: "S1"}
    arrays = [np.asarray(argument, kinds.get(type(argument))) for argument in arguments]
    background.hand_over(lambda: routine(*(array.ctypes.data for array in arrays)))
