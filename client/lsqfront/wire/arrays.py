"""Dense arrays and sparse matrices as messages."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.errors import ProblemError
from lsqfront.v1 import array_pb2 as pb

Store: TypeAlias = Callable[[Array], str | None]
"""Keeps an array (C-ordered, little-endian) and returns its handle; None sends it inline."""
Load: TypeAlias = Callable[[str], Any]
"""Returns the bytes behind a handle: anything with the buffer protocol."""

_DTYPES: dict[int, np.dtype[Any]] = {
    pb.DTYPE_UNSPECIFIED: np.dtype("<f8"),
    pb.DTYPE_FLOAT64: np.dtype("<f8"),
    pb.DTYPE_COMPLEX128: np.dtype("<c16"),
    pb.DTYPE_INT32: np.dtype("<i4"),
    pb.DTYPE_INT64: np.dtype("<i8"),
    pb.DTYPE_BOOL: np.dtype(bool),
    pb.DTYPE_FLOAT32: np.dtype("<f4"),
    pb.DTYPE_COMPLEX64: np.dtype("<c8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_WIDEST = {"f": np.dtype("<f8"), "c": np.dtype("<c16"), "i": np.dtype("<i8"), "u": np.dtype("<i8")}
MAX_AXES = 32


def raw_bytes(array: Array) -> memoryview:
    """The bytes of a C-ordered array, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def write_array(message: Any, values: Any, store: Store | None, plain: bool) -> None:
    """`plain` writes inline entries as numbers in place of bytes."""
    array = np.asarray(values, order="C")
    if array.dtype not in _CODES:
        array = array.astype(_WIDEST[array.dtype.kind])
    message.dtype = _CODES[array.dtype]
    if array.ndim != 1:
        message.shape.extend(array.shape)
        message.scalar = array.ndim == 0
    if store is not None and (handle := store(array)) is not None:
        message.handle = handle
    elif plain:
        flat = array.ravel()
        numbers = flat.view(flat.real.dtype).astype(np.float64)
        message.values.extend(numbers.tolist())
    else:
        message.data = array.tobytes()


def read_array(message: Any, load: Load | None, writable: bool) -> Array:
    """An array behind a handle shares the bytes that `load` gives. `writable` is for the rest."""
    dtype = _DTYPES.get(message.dtype)
    if dtype is None:
        raise ProblemError(f"An array has the unknown dtype {message.dtype}.")
    data, handle, values = message.data, message.handle, message.values
    if bool(data) + bool(handle) + bool(values) > 1:
        raise ProblemError("An array takes only one of values, data and handle.")
    if values:
        flat = _from_numbers(np.array(values, dtype=np.float64), dtype)
    elif not handle:
        flat = _from_bytes(np.frombuffer(bytearray(data) if writable else data, np.uint8), dtype)
    elif load is None:
        raise ProblemError(f"The array {handle[:64]!r} is stored elsewhere, and was not given.")
    else:
        stored = load(handle)
        is_array = isinstance(stored, np.ndarray)
        flat = _from_bytes(stored if is_array else np.frombuffer(stored, np.uint8), dtype)
    shape = tuple(message.shape)
    if not shape and not message.scalar:
        return flat
    if (
        len(shape) > MAX_AXES
        or math.prod(shape) != flat.size
        or math.prod(filter(None, shape)) >> 48
    ):
        raise ProblemError(f"An array of shape {shape[:MAX_AXES]} holds {flat.size} entries.")
    return flat.reshape(shape)


def entry_count(message: Any, stored: Mapping[str, Array]) -> int:
    """The size of an array, without decoding or checking it."""
    if message.shape or message.scalar:
        return int(math.prod(message.shape))
    dtype = _DTYPES.get(message.dtype, _DTYPES[pb.DTYPE_FLOAT64])
    if message.values:
        return len(message.values) // (1 + (dtype.kind == "c"))
    nbytes = stored[message.handle].nbytes if message.handle else len(message.data)
    return nbytes // dtype.itemsize


def write_sparse(message: Any, matrix: Sparse, store: Store | None, plain: bool) -> None:
    matrix = matrix.tocsr()
    message.columns = matrix.shape[1]
    for name in ("indptr", "indices", "data"):
        write_array(getattr(message, name), getattr(matrix, name), store, plain)


def read_sparse(message: Any, load: Load | None, writable: bool) -> Sparse:
    """Checks every index first, since SciPy's compiled code trusts them."""
    parts = message.indptr, message.indices, message.data
    indptr, indices, data = (read_array(part, load, writable) for part in parts)
    indptr, indices, columns = _as_indices(indptr), _as_indices(indices), message.columns
    if data.ndim != 1 or data.size != indices.size:
        raise _broken(f"it has {indices.size} indices for data of shape {data.shape}")
    ends = indptr[[0, -1]].tolist() if indptr.size else None
    if ends != [0, data.size] or (indptr[1:] < indptr[:-1]).any():
        raise _broken(f"indptr must run from 0 to {data.size} and never fall")
    if columns >> 62 or (indices.size and not 0 <= indices.min() <= indices.max() < columns):
        raise _broken(f"indices must lie between 0 and {columns - 1}")
    return sp.csr_array((data, indices, indptr), shape=(indptr.size - 1, columns))


def _from_bytes(stored: Array, dtype: np.dtype[Any]) -> Array:
    if stored.nbytes % dtype.itemsize:
        raise ProblemError(f"An array of {dtype.name} cannot have {stored.nbytes} bytes.")
    octets = stored.reshape(-1).view(np.uint8)
    if dtype.kind == "b" and octets.max(initial=0) > 1:
        raise ProblemError("An array of booleans may hold only the bytes 0 and 1.")
    return octets.view(dtype)


def _from_numbers(numbers: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "c":
        return _from_bytes(numbers, _WIDEST["c"]).astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = numbers.astype(dtype)
    if dtype.kind != "f" and (converted != numbers).any():
        raise ProblemError(f"An array of {dtype.name} holds a number that is not of that type.")
    return converted


def _as_indices(array: Array) -> Array:
    if array.ndim == 1 and array.dtype.kind == "i":
        return array
    if array.ndim != 1 or array.dtype.kind != "f" or not (abs(array) < 2**53).all():
        raise _broken("indptr and indices must be flat lists of whole numbers")
    if (array != np.floor(array)).any():
        raise _broken("indptr and indices cannot hold fractions")
    return array.astype(np.int64)


def _broken(reason: str) -> ProblemError:
    return ProblemError(f"The matrix has broken sparse indices: {reason}.")
