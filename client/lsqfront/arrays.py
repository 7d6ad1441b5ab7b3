"""Turns arrays as people hold them into private, read-only, native float64 or complex128."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from lsqfront.errors import ProblemError

Array: TypeAlias = NDArray[Any]
Sparse: TypeAlias = Any  # scipy.sparse.csr_array, which has no type information
Instance = TypeVar("Instance")


def frozen(array: Array) -> Array:
    """Marks an array that nobody else holds as read-only, which spares it a later copy."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    return array


def snapshot(array: Array, dtype: Any) -> Array:
    """A C-ordered array that cannot change, so that caches and content hashes stay true."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    can_change = isinstance(owner, np.ndarray)
    if can_change or array.dtype != dtype or not array.flags.c_contiguous:
        return frozen(np.array(array, dtype=dtype, order="C"))
    return array


def as_numbers(values: Any, what: str) -> Array:
    """Numbers of any kind as float64 or complex128. Masked and missing entries become NaN."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return snapshot(values, np.float64)
    try:
        if np.ma.isMaskedArray(values):
            values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
        array = np.asarray(values.toarray() if sp.issparse(values) else values)
        if array.dtype == object and hasattr(values, "to_numpy"):
            array = values.to_numpy(dtype=np.float64, na_value=np.nan)
        if array.dtype.kind not in "biufcO":
            raise TypeError(f"its entries have type {array.dtype}")
        return snapshot(array, np.complex128 if array.dtype.kind == "c" else np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ProblemError(f"{what} is not an array of numbers: {error}") from error


def as_finite(values: Any, what: str) -> Array:
    """As `as_numbers`, refusing NaN and inf."""
    array = as_numbers(values, what)
    require_finite(array, what)
    return array


def as_real(values: Any, what: str) -> Array:
    """As `as_numbers`, refusing complex numbers."""
    array = as_numbers(values, what)
    if array.dtype.kind == "c":
        raise ProblemError(f"{what} must be real, not complex.")
    return array


def as_finite_real(values: Any, what: str) -> Array:
    """As `as_real`, refusing NaN and inf."""
    array = as_real(values, what)
    require_finite(array, what)
    return array


def require_finite(array: Array, what: str) -> None:
    finite = np.isfinite(array)
    if not finite.all():
        index = tuple(int(i) for i in np.unravel_index(np.argmin(finite), array.shape))
        place = index[0] if len(index) == 1 else index
        kind = "NaN" if np.isnan(array[index]) else "inf"
        raise ProblemError(f"{what} holds {kind} at index {place}; every entry must be finite.")


def as_count(value: Any, what: str, minimum: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise ProblemError(f"{what} must be a whole number, not {value!r}.") from None
    if count < minimum:
        raise ProblemError(f"{what} must be at least {minimum}, not {count}.")
    return count


def as_shape(sizes: Any, what: str) -> tuple[int, ...]:
    return tuple(as_count(size, what) for size in (sizes if np.iterable(sizes) else [sizes]))


def as_sparse(matrix: Any, what: str) -> Sparse:
    """Any scipy.sparse matrix as CSR with sorted indices and duplicates added up."""
    if matrix.ndim != 2:
        raise ProblemError(f"{what} must have two dimensions, not shape {matrix.shape}.")
    if matrix.format not in ("csr", "csc", "coo"):
        matrix = matrix.tocoo()
    # Widen before anything is added up: duplicates of small integers would wrap around.
    data = as_numbers(matrix.data, what)
    try:
        if matrix.format == "coo":
            result = sp.coo_array((data, matrix.coords), shape=matrix.shape).tocsr()
        else:
            layout = sp.csr_array if matrix.format == "csr" else sp.csc_array
            result = layout((data, matrix.indices, matrix.indptr), shape=matrix.shape)
            result.check_format(full_check=True)
            result = result.tocsr()
    except ValueError as error:
        raise ProblemError(f"{what} has broken sparse indices: {error}") from error
    if not result.has_canonical_format:
        result = result.copy()
        result.sum_duplicates()
    index_type = sp.get_index_dtype(maxval=max(*result.shape, result.nnz))
    result.data = frozen(result.data)
    result.indices = snapshot(result.indices, index_type)
    result.indptr = snapshot(result.indptr, index_type)
    finite = np.isfinite(result.data)
    if not finite.all():
        entry = int(np.argmin(finite))
        row = int(np.searchsorted(result.indptr, entry, side="right")) - 1
        kind = "NaN" if np.isnan(result.data[entry]) else "inf"
        raise ProblemError(
            f"{what} holds {kind} at index ({row}, {result.indices[entry]}); "
            "every entry must be finite."
        )
    return result


def assign(instance: object, **fields: Any) -> None:
    """Stores the checked form of a frozen dataclass's fields, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def changed(instance: Instance, **fields: Any) -> Instance:
    """As `dataclasses.replace`, for fields that are checked already. Cached values carry over."""
    other = object.__new__(type(instance))
    vars(other).update(vars(instance), **fields)
    return other
